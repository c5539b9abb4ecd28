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
from flox.display.live.refresh import RefreshThread
from flox.display.live.tracker import EndpointStatus, RunTracker
from flox.display.wording import counted, duration, headline_metrics, short_name, shortened

_STYLES = {"failed": "red", "training": "blue", "evaluating": "magenta", "waiting": "yellow"}
_STYLES |= {"done": "green", "finished": "green", "stopped": "yellow", "idle": "dim"}
_WIDTH = 40
_MOST_ENDPOINTS = 10
_OTHER_LINES = 11


class _ReplacingStream:
    """A stream that replaces what it cannot encode. Under the view, warnings go through it too."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        return self._stream.write(text.encode(encoding, "replace").decode(encoding))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class TerminalView:
    """A view that redraws a progress bar, sparklines and the endpoints in place."""

    def __init__(self, tracker: RunTracker) -> None:
        self._tracker = tracker
        self._console = console = Console(file=cast("TextIO", _ReplacingStream(sys.stdout)))
        self._bar, self._levels = ("━", "▁▂▃▄▅▆▇█")
        if not console.encoding.startswith("utf"):
            self._bar, self._levels = ("-", "_.-^")
        if tracker.start_message:
            self._print(tracker.start_message)
        self._live = Live(console=console, get_renderable=self._draw, auto_refresh=False)
        self._live.start(refresh=True)
        self._refresh = RefreshThread(self._live.refresh, 0.2)

    def close(self) -> None:
        try:
            self._refresh.stop()
        finally:
            self._live.stop()
        if self._tracker.ending != "failed":  # After a failure, the error says it.
            for line in self._tracker.end_messages:
                self._print(line)

    def _print(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def _draw(self) -> Group:
        lines = [self._heading(), *self._curves(), *self._endpoints()]
        for line in lines:
            line.no_wrap, line.overflow = True, "crop"
        return Group(*lines)

    def _heading(self) -> Text:
        tracker = self._tracker
        filled = _WIDTH * tracker.rounds_done // tracker.total_rounds
        return Text.assemble(
            (f"round {tracker.current_round}/{tracker.total_rounds}".ljust(15) + " ", "bold"),
            (self._bar * filled, _STYLES[tracker.ending or "training"]),
            (self._bar * (_WIDTH - filled), "bright_black"),
            (f" {tracker.time_summary()}", "dim"),
        )

    def _curves(self) -> Iterator[Text]:
        curves = self._tracker.curves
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
        statuses, counts = self._tracker.statuses(room)
        if self._tracker.ending:
            statuses = [status for status in statuses if status.has_failed]
        else:
            states = ", ".join(f"{count:,} {state}" for state, count in counts.items())
            yield Text(f"{counted(sum(counts.values()), 'endpoint')}: {states}", style="dim")
        names = [short_name(status.endpoint, 30) for status in statuses]
        width = max([13, *map(cell_len, names)])
        for name, status in zip(names, statuses, strict=True):
            yield self._endpoint(name + " " * (width - cell_len(name)), status)

    def _endpoint(self, name: str, status: EndpointStatus) -> Text:
        seconds = "" if status.seconds is None else duration(status.seconds)
        return Text.assemble(
            f"  {name} ",
            (f"{status.state:10}", _STYLES[status.state]),
            f"{seconds:>9}  ",
            (shortened(status.note, 200), "dim"),
        )
