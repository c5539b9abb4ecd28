"""The parts of flox's own messages that quote a site's data, such as a cell or a file listing."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# A variable, so that the threads and processes that a task starts withhold too.
_VARIABLE = "FLOX_WITHHOLDING"
# Libraries quote a value after a colon, in quotes or brackets, or as a number.
_PLAIN_WORDS = re.compile(r"(?:[A-Za-z][\w-]*(?:\.\w+)*[.,]?(?: |$|(?=[:\n])))*")
_WRONG_CALL = re.compile(r"[\w.<>]+\(\) (missing \d+ required|takes|got an unexpected) [\w ',:-]+")

_withheld: ContextVar[list[str] | None] = ContextVar("flox_withheld", default=None)
_lock = threading.Lock()
_holders = 0


def confidential(text: str) -> str:
    """`text` for a message, or nothing if the message goes to another party."""
    if not text or not is_withholding():
        return text
    if (kept := _withheld.get()) is None:
        print(f"flox withheld this from a message: {text}", file=sys.stderr)
    elif text not in kept:
        kept.append(text)
    return ""


def library_message(error: BaseException) -> str:
    """What a library's error says. Another party gets only the words before its first value."""
    text = str(error)
    if not is_withholding() or _WRONG_CALL.fullmatch(text):
        return text
    if isinstance(error, OSError) and error.errno:
        opening = os.strerror(error.errno)
    else:
        opening = words.group().strip() if (words := _PLAIN_WORDS.match(text)) else ""
    if opening == text.strip():
        return text
    confidential(text)
    return f"{opening} [...]".lstrip()


def is_withholding() -> bool:
    return _VARIABLE in os.environ or _withheld.get() is not None


def withheld() -> list[str]:
    """What this task has left out of its messages, for the site's log."""
    return _withheld.get() or []


@contextmanager
def withholding() -> Iterator[list[str]]:
    """Leave confidential text out of messages. It gathers in the list."""
    global _holders
    kept: list[str] = []
    token = _withheld.set(kept)
    with _lock:
        holds = _holders > 0 or _VARIABLE not in os.environ
        _holders += holds
        os.environ[_VARIABLE] = "1"
    try:
        yield kept
    finally:
        _withheld.reset(token)
        with _lock:
            _holders -= holds
            if holds and not _holders:
                os.environ.pop(_VARIABLE, None)
