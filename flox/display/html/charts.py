"""Line charts and timelines as SVG."""

from __future__ import annotations

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from unicodedata import east_asian_width

from flox.display import palette
from flox.display.curves import Curves, source_of, thinned
from flox.display.html.markup import Html, joined, legend, paragraph, tag
from flox.display.timeline import Timeline
from flox.display.wording import short_name

_WIDTH, _HEIGHT = 360, 150
_MOST_POINTS = 300
_TIMELINE_WIDTH, _LANE = 1120, 22
_CHARACTER = 6.5


@dataclass(frozen=True)
class _Axis:
    """An axis that puts the values from `low` to `high` at the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self, most: int, least_step: float = 0.0) -> list[tuple[float, str]]:
        """Round values: the pixel and the label of each."""
        rough = max((self.high - self.low) / most, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * times for times in (1, 2, 5, 10) if power * times >= rough)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self(count * step), f"{count * step:.6g}") for count in counts]


def line_chart(title: str, curves: Curves, last_round: int, *, as_image: bool = False) -> Html:
    """The curves of the measure `title`, under a legend that has each one's last score."""
    columns = curves.columns_of(title)
    drawn = {c: thinned(curves.points[c], _MOST_POINTS) for c in columns if c in curves.points}
    values = [value for points in drawn.values() for _, value in points]
    low, high = min(values), max(values)
    margin = max((high - low) / 12, abs(high) / 1000, 1e-12) if high > low else abs(high) / 10 + 0.1
    y = _Axis(max(low - margin, 0) if low >= 0 else low - margin, high + margin, _HEIGHT - 22, 6)
    rules = y.ticks(5)
    left = 10 + _CHARACTER * max(len(label) for _, label in rules)
    last = max(last_round, 2, *(points[-1][0] for points in drawn.values()))
    x = _Axis(1, last, left, _WIDTH - 18)

    parts = [_path((f"M{left} {at}H{x.end}" for at, _ in rules), stroke=palette.FAINT)]
    parts += [_text(label, left - 6, at + 4, "end") for at, label in rules]
    marks = [(at, label) for at, label in x.ticks(6, least_step=1) if at > left + 40]
    parts += [_text(label, at, _HEIGHT - 5) for at, label in marks]
    parts.append(_text("round 1", left - 22, _HEIGHT - 5, "start"))
    for column, points in drawn.items():
        colour, places = palette.colour_of(column), [(x(at), y(value)) for at, value in points]
        steps = ["M", " ".join(f"{across} {down}" for across, down in places)]
        parts.append(_path(steps, stroke=colour, stroke_width=1.8, stroke_linejoin="round"))
        parts.append(tag("circle", cx=places[-1][0], cy=places[-1][1], r=2.8, fill=colour))

    picture = _svg(f"{title} by round", _WIDTH, _HEIGHT, parts)
    latest = ((f"{source_of(c)} {curves.last_score(c)}", palette.colour_of(c)) for c in columns)
    heading = tag("b", short_name(title, 30), style="margin-right:12px")
    return tag(
        "div",
        paragraph(heading, " ", legend(latest, "●")),
        _image(picture, f"{title} by round") if as_image else picture,
        style=f"flex:1 1 280px;max-width:{_WIDTH}px;margin:0 12px 8px 0",
    )


def side_by_side(charts: Iterable[Html]) -> Html:
    return tag("div", *charts, style="display:flex;flex-wrap:wrap")


def timeline_chart(timeline: Timeline) -> Html:
    names = [short_name(name, 28) for name in timeline.lanes]
    left, top = 14 + max(map(_width, ["round", *names])), 20
    bottom = top + _LANE * len(names)
    x = _Axis(0, timeline.seconds or 1, left, _TIMELINE_WIDTH - 20)
    ends = (f"M{x(end)} 4V{bottom}" for _, _, end in timeline.rounds)
    parts = [_path([*ends, f"M{left} {bottom}H{x.end}"], stroke=palette.FAINT)]
    parts.append(_text("round", left - 8, 13, "end"))
    for number, start, end in timeline.rounds:
        if x(end) - x(start) > _CHARACTER * len(str(number)):
            parts.append(_text(str(number), x((start + end) / 2), 13))
    parts += [_text(f"{label} s", at, bottom + 16) for at, label in x.ticks(10)]

    bars = defaultdict(list)
    for index, (name, spans) in enumerate(zip(names, timeline.lanes.values(), strict=True)):
        y = top + _LANE * index + 3
        parts.append(_text(name, left - 8, y + 12, "end", fill="currentColor"))
        for start, seconds, phase in spans:
            # A task that failed at once must still be seen.
            end = max(x(start + seconds), x(start) + 3 * (phase == "failed"))
            bars[phase].append(f"M{x(start)} {y}H{end}v{_LANE - 6}H{x(start)}z")
    colours = [(phase, colour) for phase, colour in palette.PHASES.items() if phase in bars]
    parts += [_path(bars[phase], fill=colour) for phase, colour in colours]
    picture = _svg("What each endpoint did when", _TIMELINE_WIDTH, bottom + 22, parts)
    scrolling = tag("div", tag("div", picture, style="min-width:720px"), style="overflow-x:auto")
    return joined([paragraph(legend(colours)), scrolling])


def _width(text: str) -> float:
    """A text's width in pixels, guessed on the wide side, as only the browser knows its font."""

    def of(character: str) -> float:
        if character in "MWmw@%…" or east_asian_width(character) in "WF":
            return 11
        return 8.5 if character.isupper() else 7

    return sum(map(of, text))


def _text(text: str, x: float, y: float, anchor: str = "middle", fill: str = "") -> Html:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=fill)


def _path(steps: Iterable[str], fill: str = "none", **style: object) -> Html:
    return tag("path", d="".join(steps), fill=fill, **style)


def _svg(label: str, width: int, height: int, parts: Sequence[Html]) -> Html:
    return tag(
        "svg",
        *parts,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {width} {height}",
        width=width,
        height=height,
        role="img",
        aria_label=label,
        fill=palette.GREY,
        style="max-width:100%;height:auto;font:11px sans-serif",
    )


def _image(svg: Html, label: str) -> Html:
    """An SVG as an image, which a saved notebook keeps even if it is not trusted."""
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return tag("img", src=source, alt=label, style="margin:0;background-color:transparent")
