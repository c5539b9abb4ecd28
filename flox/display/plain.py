"""Progress for a log."""

from __future__ import annotations

import sys
import time
from contextlib import suppress

from flox.display.ticker import Ticker
from flox.display.tracker import RunTracker
from flox.display.wording import duration, scores
from flox.runs.cells import Row

_LONGEST_SILENCE = 1800.0


class PlainView:
    """One line for each round, and a rare one in a round that takes long."""

    FIRST_REMINDER = 10.0

    def __init__(self, board: RunTracker, errand: str = "") -> None:
        self._board = board
        self._errand = errand
        self._watched: int | None = None
        self._due = 0.0
        if board.first_words:
            _say(board.first_words)
        board.listeners.append(self._tell)
        self._ticker = Ticker(self._remind, self.FIRST_REMINDER / 10)

    def close(self) -> None:
        self._ticker.stop()
        self._board.listeners.remove(self._tell)
        if self._board.ending != "failed":  # Or the error is about to say it all.
            for line in self._board.last_words:
                _say(line)

    def _tell(self, row: Row) -> None:
        asked = row["participants"] + row["failures"]
        parts = [f"{row['participants']}/{asked} endpoints", duration(row["round_seconds"])]
        self._say_of_round(row["round"], ", ".join(parts + scores(row)))

    def _remind(self) -> None:
        board = self._board
        if self._watched != board.round:
            usual_seconds = board.last_row.get("round_seconds") or 0
            self._watched, self._due = board.round, max(self.FIRST_REMINDER, 2 * usual_seconds)
        elapsed = time.monotonic() - board.round_start
        if elapsed >= self._due and (whom := board.holding_up()):
            self._say_of_round(board.round, f"after {duration(elapsed)}, {whom}")
            self._due = elapsed + min(2 * elapsed, _LONGEST_SILENCE)

    def _say_of_round(self, number: int, text: str) -> None:
        subject = self._errand or f"round {number}/{self._board.total_rounds}"
        _say(f"{subject}: {text}")


def _say(line: str) -> None:
    # A log that is not UTF-8, is closed, or whose reader has gone, is no reason to end a run.
    if sys.stdout is not None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):
            sys.stdout.write(line.encode(encoding, "replace").decode(encoding) + "\n")
            sys.stdout.flush()
