"""Showing flox's log, for `--verbose`."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The live view replaces `sys.stderr` while it runs, so that lines go above it.
        print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_to_stderr(verbosity: int) -> Iterator[None]:
    """Show nothing at 0, INFO at 1, and DEBUG from 2. Other libraries' logs stay as they are."""
    logger, handler = logging.getLogger("flox"), _ToStderr()
    level = logger.level
    if verbosity:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
