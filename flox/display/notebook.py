"""The live view in a notebook: one HTML output, which the kernel replaces in place."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any

from flox.core.errors import FloxWarning
from flox.display.html.live import live_view
from flox.display.ticker import Ticker
from flox.display.tracker import RunTracker

_MOST_WARNINGS = 5
# The view has those already, each beside its endpoint.
_OF_A_FAILED_TASK = re.compile(r"round \d+: endpoint ")


class NotebookView:
    """Updates name the output that they replace, so they never land in another cell."""

    def __init__(self, board: RunTracker, shell: Any) -> None:
        self._board = board
        self._publisher = shell.display_pub
        self._id = os.urandom(16).hex()
        self._shown = ""
        self._draw()
        self._ticker = Ticker(self._draw, 0.5)

    def close(self) -> None:
        self._ticker.stop()
        self._draw()

    def _draw(self) -> None:
        board, html = self._board, live_view(self._board)
        if html != self._shown:
            heading = ", ".join(
                [f"round {board.current_round}/{board.total_rounds}", *board.scores]
            )
            bundle = {"text/html": str(html), "text/plain": "\n".join([heading, *board.last_words])}
            publish = partial(self._publisher.publish, bundle, transient={"display_id": self._id})
            if self._shown:
                # In no cell's context, it goes with the running cell, the only one that a
                # notebook run as a batch listens to.
                Context().run(publish, update=True)
            else:
                publish()
            self._shown = html


@contextmanager
def warnings_on(board: RunTracker) -> Iterator[None]:
    """Show this thread's FloxWarnings in the view, not in a pile below it or in another cell."""
    show_usual = warnings.showwarning
    thread: threading.Thread | None = threading.current_thread()

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if threading.current_thread() is not thread or not issubclass(category, FloxWarning):
            show_usual(message, category, *place, **more)
        elif not _OF_A_FAILED_TASK.match(str(message)):
            board.warnings = [*board.warnings, str(message)][-_MOST_WARNINGS:]

    warnings.showwarning = show
    try:
        yield
    finally:
        thread = None  # Another run may have taken over, and will put this function back.
        if warnings.showwarning is show:
            warnings.showwarning = show_usual
