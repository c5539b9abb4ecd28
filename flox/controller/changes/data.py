"""Changes in the endpoints' data, from the fingerprints that their tasks report."""

from __future__ import annotations

import csv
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
from flox.runs.cells import from_cell
from flox.runs.directory import TASKS
from flox.runs.lines import altered, read_lines

_WELL_FORMED = re.compile(r"k[0-9a-f]{8}-[0-9a-f]{16}")
_ROUND = re.compile("[0-9]{1,18}")
_SPLITS = {"train": "training", "evaluate": "test"}

Change: TypeAlias = dict[str, Any]


class _DataReport(NamedTuple):
    """The fingerprint that one task reported, from its row of tasks.csv."""

    round: int
    time: str
    endpoint: str
    split: str
    fingerprint: str | None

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
    latest: dict[tuple[str, str, int], str] = {}
    first_keys: dict[str, str | None] = {}
    rounds: dict[int, Comparison] = defaultdict(Comparison)
    times = {}
    for report in _reports(folder, last_round, with_fingerprint=True):
        assert report.fingerprint is not None
        now, key = report.fingerprint, key_of(report.fingerprint)
        moved = moves[f"endpoints.{report.endpoint}.path_dir"]
        series = report.name, key, bisect_right(moved, report.round)
        before, latest[series] = latest.get(series, now), now
        if before != now and not is_only_a_new_cache(folder, before, now):
            rounds[report.round].add(report.name, before, now, f"{report.subject} has changed")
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
    latest = {r.name: r.fingerprint for r in _reports(folder, last_round, with_fingerprint=True)}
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
    for report in _reports(folder, last_round, with_fingerprint=False):
        if report.fingerprint or report.name not in latest:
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


def _reports(folder: Path, last_round: int, *, with_fingerprint: bool) -> Iterator[_DataReport]:
    columns = ("round", "status", "kind", "receive_timestamp", "endpoint", DATA_FINGERPRINT)
    rows = _cells(folder / TASKS, columns, only_if_whole=with_fingerprint)
    for number, status, kind, time, name, given in rows:
        if status == "ok" and kind in _SPLITS and _ROUND.fullmatch(number):
            fingerprint = given if _WELL_FORMED.fullmatch(given) else None
            if int(number) <= last_round and (fingerprint or not with_fingerprint):
                endpoint = str(from_cell(name, text_column=True))
                yield _DataReport(int(number), time, endpoint, _SPLITS[kind], fingerprint)


def _cells(path: Path, columns: Sequence[str], *, only_if_whole: bool) -> Iterator[list[str]]:
    """Some columns of a table, as text. Parsing every cell of a large run's tasks takes seconds."""
    rows = csv.reader(line.decode("utf-8-sig", "replace") for line in read_lines(path))
    try:
        header = next(rows, [])
        if only_if_whole and not set(header).issuperset(columns):
            return
        wanted = [header.index(name) if name in header else len(header) for name in columns]
        for row in rows:
            yield [row[index] if index < len(row) else "" for index in wanted]
    except csv.Error as error:
        raise altered(path, str(error)) from None
