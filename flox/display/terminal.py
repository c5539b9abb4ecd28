"""The live view in a terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any, TextIO, cast

from rich.cells import cell_len
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from flox.display.curves import Point
from flox.display.ticker import Ticker
from flox.display.tracker import RunTracker, Standing
from flox.display.wording import census, duration, headline_metrics, short_name, shortened

_STYLES = {"failed": "red", "training": "blue", "evaluating": "magenta", "waiting": "yellow"}
_STYLES |= {"done": "green", "finished": "green", "stopped": "yellow", "idle": "dim"}
_WIDTH = 40
_MOST_ENDPOINTS = 10
_OTHER_LINES = 11


class _Forgiving:
    """A stream that replaces what it cannot encode. Under the view, warnings go through it too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        return self._stream.write(text.encode(encoding, "replace").decode(encoding))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class TerminalView:
    def __init__(self, board: RunTracker) -> None:
        self._board = board
        self._console = console = Console(file=cast("TextIO", _Forgiving(sys.stdout)))
        self._bar, self._levels = ("━", "▁▂▃▄▅▆▇█")
        if not console.encoding.startswith("utf"):
            self._bar, self._levels = ("-", "_.-^")
        if board.first_words:
            self._say(board.first_words)
        self._live = Live(console=console, get_renderable=self._draw, auto_refresh=False)
        self._live.start(refresh=True)
        self._ticker = Ticker(self._live.refresh, 0.2)

    def close(self) -> None:
        try:
            self._ticker.stop()
        finally:
            self._live.stop()
        if self._board.ending != "failed":  # Or the error is about to say it all.
            for line in self._board.last_words:
                self._say(line)

    def _say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def _draw(self) -> Group:
        lines = [self._heading(), *self._curves(), *self._endpoints()]
        for line in lines:
            line.no_wrap, line.overflow = True, "crop"
        return Group(*lines)

    def _heading(self) -> Text:
        board = self._board
        filled = _WIDTH * board.rounds_done // board.total_rounds
        return Text.assemble(
            (f"round {board.current_round}/{board.total_rounds}".ljust(15) + " ", "bold"),
            (self._bar * filled, _STYLES[board.ending or "training"]),
            (self._bar * (_WIDTH - filled), "bright_black"),
            (f" {board.pace()}", "dim"),
        )

    def _curves(self) -> Iterator[Text]:
        curves = self._board.curves
        for column in headline_metrics(curves.latest.copy()):
            name, points = short_name(column, 15), curves.points.get(column)
            line = (self._sparkline(points) if points else "").ljust(_WIDTH)
            yield Text.assemble(f"{name:15} ", (line, "cyan"), f" {curves.last_score(column)}")

    def _sparkline(self, points: Sequence[Point]) -> str:
        last, count = len(points) - 1, min(len(points), _WIDTH)
        values = [points[index * last // max(count - 1, 1)][1] for index in range(count)]
        low, top = min(values), len(self._levels) - 1
        span = (max(values) - low) or 1
        return "".join(self._levels[round((value - low) / span * top)] for value in values)

    def _endpoints(self) -> Iterator[Text]:
        room = min(max(self._console.height - _OTHER_LINES, 2), _MOST_ENDPOINTS)
        standings, counts = self._board.standings(room)
        if self._board.ending:
            standings = [standing for standing in standings if standing.has_failed]
        else:
            yield Text(census(counts), style="dim")
        names = [short_name(standing.endpoint, 30) for standing in standings]
        width = max([13, *map(cell_len, names)])
        for name, standing in zip(names, standings, strict=True):
            yield self._endpoint(name + " " * (width - cell_len(name)), standing)

    def _endpoint(self, name: str, standing: Standing) -> Text:
        seconds = "" if standing.seconds is None else duration(standing.seconds)
        return Text.assemble(
            f"  {name} ",
            (f"{standing.state:10}", _STYLES[standing.state]),
            f"{seconds:>9}  ",
            (shortened(standing.note, 200), "dim"),
        )
