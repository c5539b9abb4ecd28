"""Choosing the view that suits where flox runs: a notebook, a terminal, or a log."""

from __future__ import annotations

import os
import sys
from typing import Any, Protocol

from flox.display.plain import PlainView
from flox.display.tracker import RunTracker
from flox.display.watcher import Watcher


class View(Protocol):
    """Shows a board from the moment when it is made."""

    def close(self) -> None:
        """Leave the board's last state to be seen."""


def notebook_shell() -> Any:
    """IPython's shell, if it is a kernel whose front end can update HTML in place."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    is_notebook = getattr(shell, "kernel", None) and "spyder" not in type(shell).__module__
    return shell if is_notebook else None


def view_of(board: RunTracker) -> View:
    if shell := notebook_shell():
        from flox.display.notebook import NotebookView

        return NotebookView(board, shell)
    if _can_redraw():
        from flox.display.terminal import TerminalView

        return TerminalView(board)
    return PlainView(board)


def _can_redraw() -> bool:
    try:
        return sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    except (AttributeError, ValueError):  # It is None, closed, or a script's own writer.
        return False


def exchange_watcher(errand: str, progress: bool) -> Watcher:
    return _ExchangeTracker(errand) if progress else Watcher()


class _ExchangeTracker(RunTracker):
    """For work outside a round. Silent, unless an endpoint keeps it waiting."""

    def __init__(self, errand: str) -> None:
        super().__init__()
        self._view = PlainView(self, errand)

    def close(self) -> None:
        self._view.close()
