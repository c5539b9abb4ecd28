"""After training: the endpoints' own models, and how each does on the others' data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from flox.controller.changes import history
from flox.controller.changes.fingerprints import Fingerprints
from flox.controller.changes.settings import settings_of
from flox.controller.errands import Errands, FetchError
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.setup.federation import Federation
from flox.controller.tasks import TaskMaker
from flox.core.atomic import write_atomically
from flox.core.errors import RunDirectoryError, SettingsError, suggest, warn
from flox.core.weights import Weights
from flox.display.cross_evaluation import CrossEvaluation
from flox.display.live.views import exchange_watcher
from flox.runs.cells import Row, column_name
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import CROSS_EVALUATION, RECORD, RunDirectory
from flox.runs.formats import writing_to
from flox.runs.lines import read_lines
from flox.transfer.broadcast import Broadcast


def cross_evaluate(
    federation: Federation, folder: Path | None, *, progress: bool
) -> CrossEvaluation:
    federation.check_endpoints_can_evaluate("cross_evaluate was called")
    members = federation.roster.members
    with _reopened(federation, folder, "cross-site evaluation", progress) as (run, last, errands):
        _refuse_another_trainer(federation, run, last)

        def scored(name: str, weights: Weights) -> list[Row]:
            with closing(Broadcast(weights)) as model:
                return _rows(name, errands.evaluate(members.values(), last, model))

        global_name = "global"
        while global_name in members:
            global_name += "*"
        rows, missing = scored(global_name, last.weights), {}
        for name, member in members.items():  # One at a time, so that one is in memory.
            try:
                rows += scored(name, errands.local_weights(member, last))
            except FetchError as error:
                missing[name] = str(error)
        _save(run, [{"round": last.round, **row} for row in rows])
    return CrossEvaluation(rows, missing)


def _refuse_another_trainer(federation: Federation, run: RunDirectory, last: Checkpoint) -> None:
    """Its model may take the run's weights and mean something else by them."""
    past = history.as_of(run.read_record() or {}, last.round, run.path)
    fingerprints = Fingerprints(federation)
    settings = settings_of(replace(federation, initial_weights=None), {})
    found = history.compare(past, federation, settings, fingerprints, None)
    if changed := {n: v for n, v in found.changed.items() if n.split(".")[0] == "trainer"}:
        raise RunDirectoryError(
            f"{run.path} holds a run that has done {last.round} rounds with other settings "
            f"({history.listed(changed)}), so the scores would not be those of its models. Undo "
            "the change, or choose another output_dir for a new run"
        )
    if "trainer" not in found.identical or fingerprints.is_partly_unreadable("trainer"):
        history.warn_of_unknown(found, run.path)


def _save(run: RunDirectory, rows: list[Row]) -> None:
    """Other scores of the same models, such as on other test data, do not replace the first."""
    path = run.path / CROSS_EVALUATION
    with writing_to(run.path):
        old = b"".join(read_lines(path))
        if old.partition(b"\n")[2].startswith(b"%d," % rows[0]["round"]):
            names = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            write_atomically(kept, [old], durable=True)
            run.write_cross_evaluation(rows)
            if path.read_bytes() == old:
                kept.unlink()
            else:
                warn(f"these scores differ from those that were saved, which are kept as {kept}")
        else:
            run.write_cross_evaluation(rows)


def local_weights(
    federation: Federation, folder: Path | None, name: str, *, progress: bool
) -> Weights:
    members = federation.roster.members
    if name not in members:
        raise SettingsError(f"there is no endpoint {name!r}. {suggest(name, list(members)[:50])}")
    with _reopened(federation, folder, "local model", progress) as (_, last, errands):
        return errands.local_weights(members[name], last)


@contextmanager
def _reopened(
    federation: Federation, folder: Path | None, errand: str, progress: bool
) -> Iterator[tuple[RunDirectory, Checkpoint, Errands]]:
    if folder is None or not (folder / RECORD).exists():
        where = f"{folder} holds no run" if folder else "this controller has not run yet"
        raise RunDirectoryError(f"{where}: call run() first")
    with (
        RunDirectory.hold(folder, federation.checkpoints) as directory,
        federation.roster.holding_backends(),
        closing(exchange_watcher(errand, progress)) as watcher,
    ):
        record = directory.read_record() or {}
        last = directory.latest_whole(like=None)
        last = replace(last, config=federation.config_in(max(last.round, 1)))
        tasks = TaskMaker(federation, record["run_id"], last.round, folder)
        yield directory, last, Errands(federation, tasks, watcher)


def _rows(model: str, board: EndpointScores) -> list[Row]:
    rows = []
    for name, task in {task["endpoint"]: task for task in board.tasks}.items():
        row = {"model": model, "endpoint": name, "status": task["status"], "error": task["error"]}
        for metric, value in board.by_endpoint.get(name, {}).items():
            row.setdefault(column_name("", metric), value)
        rows.append(row)
    return rows
