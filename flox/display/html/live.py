"""A board as HTML."""

from __future__ import annotations

from collections.abc import Iterator

from flox.display import palette
from flox.display.html.charts import line_chart, side_by_side
from flox.display.html.markup import Html, bar, coloured, legend, output, paragraph, table, tag
from flox.display.tracker import RunTracker, Standing
from flox.display.wording import counted, duration, short_name, shortened

_MOST_ENDPOINTS = 12


def live_view(board: RunTracker) -> Html:
    ending = board.ending
    done = board.rounds_done / board.total_rounds
    colour = palette.STATES[ending or "training"]
    heading = tag("b", f"Round {board.current_round:,} of {board.total_rounds:,}")
    state = tag("span", ending or "running", style=f"color:{colour};margin:0 12px")
    last_round = board.rounds_done if ending else min(board.total_rounds, _horizon(board))
    charts = (
        line_chart(measure, board.curves, last_round, as_image=bool(ending))
        for measure in board.curves.measures()[:2]
    )
    words = board.last_words or [board.first_words]
    return output(
        paragraph(heading, " ", state, " ", coloured(board.pace(), palette.GREY)),
        bar([(done, colour)]),
        side_by_side(charts),
        *_endpoints(board),
        *(paragraph(shortened(w, 500), colour=palette.ORANGE) for w in board.warnings),
        *(
            paragraph(shortened(line, 500), colour=colour if ending == "failed" else palette.GREY)
            for line in words
            if line
        ),
    )


def _horizon(board: RunTracker) -> int:
    """Far enough that the axis seldom moves, and near enough that the curves can be seen."""
    return max(32, 1 << board.rounds_done.bit_length())


def _endpoints(board: RunTracker) -> Iterator[Html]:
    standings, counts = board.standings(_MOST_ENDPOINTS)
    total = sum(counts.values())
    if board.ending and counts.keys() == {"idle"}:
        return
    if total > len(standings):
        states = [(f"{count:,} {state}", palette.STATES[state]) for state, count in counts.items()]
        heading = tag("b", counted(total, "endpoint"), style="margin-right:12px")
        yield paragraph(heading, " ", legend(states, "●"))
        yield bar((count / total, palette.STATES[state]) for state, count in counts.items())
        yield paragraph("The failed and the slowest:", colour=palette.GREY)
    longest = max(standing.seconds or 0 for standing in standings) or 1
    rows = (_cells(standing, longest) for standing in standings)
    yield table(["endpoint", "state", "time", "", ""], rows, numbers=[2])


def _cells(standing: Standing, longest: float) -> list[str]:
    colour, seconds = palette.STATES[standing.state], standing.seconds
    return [
        _sized(short_name(standing.endpoint, 40), "white-space:nowrap"),
        # Of fixed widths, or the columns would jump with each update.
        _sized(coloured(f"● {standing.state}", colour), "width:80px;white-space:nowrap"),
        _sized("" if seconds is None else duration(seconds), "width:56px"),
        _sized(bar([((seconds or 0) / longest, colour)], height=8, track=False), "width:100px"),
        _sized(shortened(standing.note, 240), "overflow-wrap:anywhere"),
    ]


def _sized(content: str, style: str) -> Html:
    return tag("div", content, style=style)
