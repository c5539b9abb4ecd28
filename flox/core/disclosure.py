"""The parts of flox's own messages that quote a site's data, such as a cell or a file listing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_withheld: ContextVar[list[str] | None] = ContextVar("flox_withheld", default=None)


def confidential(text: str) -> str:
    """`text` for a message, or nothing if the message goes to another party."""
    if (withheld := _withheld.get()) is None:
        return text
    if text:
        withheld.append(text)
    return ""


@contextmanager
def withholding() -> Iterator[list[str]]:
    """Leave confidential text out of messages. It gathers in the list, for the site's log."""
    withheld: list[str] = []
    token = _withheld.set(withheld)
    try:
        yield withheld
    finally:
        _withheld.reset(token)
