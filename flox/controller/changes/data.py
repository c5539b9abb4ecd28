"""Changes in the endpoints' data, from the fingerprints that their tasks report."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from flox.client.data_files.manifest import Manifest, is_only_a_new_cache, key_of
from flox.client.data_files.watch import DATA_FINGERPRINT
from flox.controller.changes.fingerprints import Comparison
from flox.controller.setup.federation import Federation
from flox.core.config import Config
from flox.display.wording import some_of
from flox.runs.directory import TASKS
from flox.runs.lines import parse, parse_header, read_lines

_WELL_FORMED = re.compile(r"k[0-9a-f]{8}-[0-9a-f]{16}")
_SIGNS_OF_PRIVACY = ("metrics_withheld", "site_clip_norm", "site_privacy_level", "dpsgd_clip_norm")
_COLUMNS = {"round", "status", "kind", "receive_timestamp", "endpoint", DATA_FINGERPRINT}
_COLUMNS |= set(_SIGNS_OF_PRIVACY)
_SPLITS = {"train": "training", "evaluate": "test"}

Change: TypeAlias = dict[str, Any]


class _DataReport(NamedTuple):
    """The fingerprint that one task reported, from its row of tasks.csv."""

    round: int
    time: str
    endpoint: str
    split: str
    fingerprint: str | None
    #: Whether a privacy rule may have kept the fingerprint at the site.
    is_private: bool

    @property
    def name(self) -> str:
        return f"endpoints.{self.endpoint}.{self.split}_data"

    @property
    def subject(self) -> str:
        return f"the {self.split} data of endpoint {self.endpoint!r}"


def data_changes(folder: Path, last_round: int, of_settings: Sequence[Change]) -> list[Change]:
    """The entries for run.json's `changes`, one for each round that saw other data."""
    # A fingerprint covers the files' names, so it says nothing of data that has moved.
    moves = defaultdict(list)
    for change in of_settings:
        for name in change["changed"]:
            moves[name].append(change["from_round"])
    latest: dict[tuple[str, str, int], _DataReport] = {}
    first_keys: dict[str, str | None] = {}
    rounds: dict[int, Comparison] = defaultdict(Comparison)
    times = {}
    unreported = set()
    for report in _reports(folder, last_round, if_any_fingerprint=True):
        if report.fingerprint is None:
            unreported |= {report.name} if report.is_private else set()
            continue
        now, key = report.fingerprint, key_of(report.fingerprint)
        moved = moves[f"endpoints.{report.endpoint}.path_dir"]
        series = report.name, key, bisect_right(moved, report.round)
        last, latest[series] = latest.get(series, report), report
        before, since = last.fingerprint or now, ""
        if report.name in unreported:  # It may have changed in any of the rounds between.
            since = f" since round {last.round}"
            unreported.remove(report.name)
        if before != now and not is_only_a_new_cache(folder, before, now):
            what = f"{report.subject} has changed{since}"
            rounds[report.round].add(report.name, before, now, what)
        elif first_keys.setdefault(report.name, key) not in (key, None):
            first_keys[report.name] = None  # Once is enough.
            what = f"{report.subject} may have changed: its state folder is another"
            rounds[report.round].add(report.name, None, now, what)
        times[report.round] = report.time
    return [
        {"from_round": number, "time": times[number], "changed": found.changed, "of_data": True}
        for number, found in rounds.items()
    ]


def opened_files(folder: Path, last_round: int) -> set[str]:
    """The paths of the files that each endpoint last read, where it has listed them."""
    reports = _reports(folder, last_round, if_any_fingerprint=True)
    latest = {report.name: report.fingerprint for report in reports if report.fingerprint}
    manifests = (Manifest.load(folder, found) for found in set(latest.values()) if found)
    sources = (source for manifest in manifests if manifest for source in manifest.digests)
    # As when the files are looked at again, a relative name may mean what it means here.
    places = (s._replace(path=path) for s in sources for path in {s.name, s.path})
    return {file.path for place in places for file in place.files()}


def compare_data(
    federation: Federation, folder: Path, last_round: int, config: Config, result: Comparison
) -> None:
    """Look again at the files that each endpoint last read, where they can be seen from here."""
    latest: dict[str, _DataReport] = {}
    for report in _reports(folder, last_round, if_any_fingerprint=False):
        # A fingerprint from before a privacy rule says nothing of what later rounds have read.
        if report.fingerprint or report.is_private or report.name not in latest:
            latest[report.name] = report
    unseen: dict[str, None] = {}
    for report in latest.values():
        if (member := federation.roster.members.get(report.endpoint)) is None:
            continue
        manifest = Manifest.load(folder, report.fingerprint) if report.fingerprint else None
        if files := manifest.changed_now() if manifest else None:
            what = f"{report.subject} has changed: {some_of(files)}"
            result.add(report.name, report.fingerprint, None, what)
        is_built_in = (config | member.endpoint.config).get("data_source") == "framework"
        has_data = report.fingerprint or (federation.trainer.needs_data and not is_built_in)
        if files is None and has_data:
            unseen[repr(report.endpoint)] = None
    if unseen:
        result.unknown.append(f"the data of endpoint {some_of(list(unseen))}")


def _reports(folder: Path, last_round: int, *, if_any_fingerprint: bool) -> Iterator[_DataReport]:
    """A report for each good task. With `if_any_fingerprint`, none from a table without those."""
    path = folder / TASKS
    if if_any_fingerprint and DATA_FINGERPRINT not in parse_header(
        next(read_lines(path), b""), path
    ):
        return
    for task in parse(read_lines(path), path, only=_COLUMNS):
        number, split = task.get("round"), _SPLITS.get(str(task.get("kind")))
        if (
            task.get("status") == "ok"
            and split
            and type(number) is int
            and 0 <= number <= last_round
        ):
            given = str(task.get(DATA_FINGERPRINT))
            yield _DataReport(
                number,
                task.get("receive_timestamp") or "",
                str(task.get("endpoint")),
                split,
                given if _WELL_FORMED.fullmatch(given) else None,
                is_private=any(map(task.get, _SIGNS_OF_PRIVACY)),
            )
