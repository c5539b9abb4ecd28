"""Writing report.html: one file that needs no other, and no network."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from flox.core.files.atomic import write_atomically
from flox.display import palette
from flox.display.cross_evaluation import CrossEvaluation
from flox.display.curves import Curves, is_drawable
from flox.display.html import endpoints, settings
from flox.display.html.charts import line_chart, side_by_side, timeline_chart
from flox.display.html.markup import Html, joined, paragraph, tag
from flox.display.timeline import ROUNDS_SHOWN, seconds_until, timeline_of
from flox.display.wording import (
    counted,
    duration,
    headline_metrics,
    size,
)
from flox.runs.cells import Row
from flox.runs.directory import REPORT
from flox.runs.formats import DamagedError, writing_to
from flox.runs.snapshot import Snapshot

_MOST_CHARTS = 8
# Should text ever slip through as markup, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
:root { color-scheme: light dark; --page: #fff; --ink: #1d2228; --rule: #8884 }
@media (prefers-color-scheme: dark) { :root { --page: #15181c; --ink: #e2e6ea } }
body { background: var(--page); color: var(--ink); font: 14px/1.5 system-ui, sans-serif;
  max-width: 1120px; margin: 0 auto; padding: 24px 20px 48px }
h1 { font-size: 26px; margin: 0; overflow-wrap: anywhere }
h2 { font-size: 17px; margin: 32px 0 8px; padding-bottom: 4px;
  border-bottom: 1px solid var(--rule) }
table { font-size: 13px !important; font-variant-numeric: tabular-nums }
.flox { max-width: none !important }
th span { margin: 0 !important }
tbody tr { border-top: 1px solid #8882 }
dl { display: flex; flex-wrap: wrap; gap: 10px; margin: 18px 0 0 }
dl div { padding: 8px 16px; border: 1px solid var(--rule); border-radius: 8px }
dt { font-size: 12px; opacity: .7 }
dd { font-size: 20px; margin: 0 }
"""


def write_report(folder: Path) -> Path:
    run = Snapshot(folder, weights={})
    try:
        page = _page(run).encode()
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedError(
            f"the files in {folder} are not as flox wrote them: {type(error).__name__}: {error}"
        ) from error
    with writing_to(folder):
        write_atomically(folder / REPORT, [page])
    return folder / REPORT


def _page(run: Snapshot) -> str:
    tasks, are_all = run.recent_tasks()
    failed, failure_count = run.recent_failures()
    last_round = run.rounds[-1]["round"] if run.rounds else 0
    whole_rounds = range(tasks[0]["round"] + 1 if tasks and not are_all else 1, last_round + 1)
    curves, record = Curves(run.rounds), run.record
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    begun = str(record["created"])[:16].replace("T", " ")
    sample = [] if are_all else [_note(f"From the last {len(tasks):,} tasks.")]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{run.path.name}: a flox run"),
        tag("style", Html(_STYLE)),
    )
    body = tag(
        "body",
        tag("h1", run.path.name),
        _note(f"Begun {begun} UTC, with {versions}"),
        _summary(run, curves, failure_count),
        _section("Changes during the run", settings.changes(record["changes"])),
        _section("Privacy at the sites", endpoints.site_privacy(tasks), sample),
        _section("Learning curves", [side_by_side(_charts(run.rounds, curves))]),
        _section("Where the time goes", endpoints.times(tasks, whole_rounds), sample),
        _section("Timeline", _timeline(tasks, run.rounds, whole_rounds.start)),
        _section("Across sites", _cross_site(run.cross_site_rows())),
        _section("Failures", _failures(failed, failure_count)),
        _section("Hardware", endpoints.hardware(tasks), sample),
        _section("Settings", settings.settings_table(record["settings"])),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _section(title: str, parts: Iterable[Html], footnotes: Sequence[Html] = ()) -> str:
    content = joined(parts)
    return tag("section", tag("h2", title), content, *footnotes) if content else ""


def _note(text: str) -> Html:
    return paragraph(text, colour=palette.GREY)


def _summary(run: Snapshot, curves: Curves, failure_count: int) -> Html:
    def total(*columns: str) -> float:
        return sum(v for row in run.rounds for c in columns if is_drawable(v := row.get(c)))

    totals = {
        "rounds": f"{len(run.rounds):,}",
        "endpoints": f"{len(run.record['settings']['endpoints']):,}",
        "time": duration(max(seconds_until(run.rounds).values(), default=0)),
        "traffic": size(total("bytes_sent", "bytes_received")),
        "failed tasks": f"{failure_count:,}",
        **{name: curves.last_score(name) for name in headline_metrics(curves.latest)},
    }
    entries = (tag("div", tag("dt", name), tag("dd", value)) for name, value in totals.items())
    return tag("dl", *entries)


def _charts(rounds: Sequence[Row], curves: Curves) -> Iterator[Html]:
    if not rounds:
        yield paragraph("No round has finished.")
        return
    last_round = rounds[-1]["round"]
    for measure in curves.measures()[:_MOST_CHARTS]:
        yield line_chart(measure, curves, last_round)
    seconds = Curves(rounds, lambda column: column == "round_seconds")
    if seconds.points:
        yield line_chart("round_seconds", seconds, last_round)


def _timeline(tasks: Sequence[Row], rounds: Sequence[Row], first: int) -> Iterator[Html]:
    known = sorted({task["round"] for task in tasks})
    numbers = set([number for number in known if number >= first][-ROUNDS_SHOWN:] or known)
    timeline = timeline_of(tasks, rounds, numbers)
    if timeline.lanes:
        yield _note(f"{timeline.caption}. In the gaps, an endpoint has no task.")
        yield timeline_chart(timeline)


def _cross_site(rows: list[Row]) -> Iterator[Html]:
    if rows:
        yield _note(f"Scored after round {rows[0].get('round')}.")
        yield Html(CrossEvaluation(rows, {})._repr_html_())


def _failures(failed: Sequence[Row], count: int) -> Iterator[Html]:
    if not failed:
        yield paragraph("No task failed.")
        return
    if count > len(failed):
        yield _note(f"The last {len(failed):,} of {counted(count, 'failed task')}.")
    yield from endpoints.failures(failed)
