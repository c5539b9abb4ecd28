"""The reply for a task that raised an error."""

from __future__ import annotations

import errno
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from flox.core.disclosure import is_withholding, library_message
from flox.core.errors import FloxError, PolicyError
from flox.core.messages import Reply
from flox.transfer.code.origins import in_install_folder
from flox.transfer.code.package import missing_package_hint

#: Their messages are about code or the machine.
_WITHOUT_DATA = (ImportError, NameError, MemoryError, RecursionError)


def failure(error: BaseException) -> Reply:
    if isinstance(error, PolicyError):
        return Reply("rejected", str(error), foreseen=True)
    if isinstance(error, FloxError):
        cause = _message(error)
    elif isinstance(error, ModuleNotFoundError):
        cause = missing_package_hint(error)
    else:
        cause = _last_line(error)
    system_error = getattr(error.__cause__, "errno", None)
    return Reply(
        "error",
        cause,
        _traceback(error),
        foreseen=isinstance(error, FloxError | ModuleNotFoundError),
        disk_full=isinstance(error, FloxError) and system_error in (errno.ENOSPC, errno.EDQUOT),
    )


def _traceback(error: BaseException) -> str:
    if not is_withholding():
        return "".join(traceback.format_exception(error))
    return "\nThat led to:\n\n".join(
        "Traceback (most recent call last):\n"
        f"{''.join(traceback.format_tb(link.__traceback__))}{_last_line(link)}\n"
        for link in reversed(list(_chain(error, hidden_too=False)))
    )


def _last_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}".removesuffix(": ")


def _message(error: BaseException) -> str:
    """`str(error)`, less what a library that flox called may have quoted, if that is withheld."""
    text = str(error)
    if is_withholding():
        for link in _chain(error, hidden_too=True):
            if _may_quote_data(link):
                for said in (whole := str(link).strip(), whole.partition("\n")[0]):
                    if said and said in text:
                        text = text.replace(said, library_message(link))
    return text


def _chain(error: BaseException | None, *, hidden_too: bool) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        shows_context = hidden_too or not error.__suppress_context__
        error = error.__cause__ or (error.__context__ if shows_context else None)


def _may_quote_data(error: BaseException) -> bool:
    """Whether it arose in a call that flox made. The user's code answers for its own calls."""
    if isinstance(error, (FloxError, *_WITHOUT_DATA)):
        return False
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _package_of(frame) == "flox":
            return True
        if not _is_library(frame):
            return False
    return True


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_library(frame: FrameType) -> bool:
    file = Path(frame.f_globals.get("__file__") or frame.f_code.co_filename)
    return in_install_folder(file) or _package_of(frame) in sys.stdlib_module_names
