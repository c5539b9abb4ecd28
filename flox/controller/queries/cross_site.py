"""After training: the endpoints' own models, and how each does on the others' data."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path

from flox.controller.queries.endpoint_models import FetchError, local_model
from flox.controller.queries.evaluation import score_at_endpoints
from flox.controller.queries.stored_run import refuse_another_trainer, reopened
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.setup.federation import Federation
from flox.core.errors import SettingsError, suggest, warn
from flox.core.files.atomic import write_atomically
from flox.core.weights import Weights
from flox.display.cross_evaluation import CrossEvaluation
from flox.runs.cells import Row, column_name
from flox.runs.directory import CROSS_EVALUATION, RunDirectory
from flox.runs.formats import writing_to
from flox.runs.lines import read_lines


def cross_evaluate(
    federation: Federation, folder: Path | None, *, progress: bool
) -> CrossEvaluation:
    federation.refuse_if_masked("cross_evaluate, which shows each endpoint's model and scores")
    federation.check_endpoints_can_evaluate("cross_evaluate was called")
    members = federation.roster.members
    with reopened(federation, folder, "cross-site evaluation", progress) as (run, last, exchange):
        refuse_another_trainer(federation, run, last)

        def scored(name: str, weights: Weights) -> list[Row]:
            at = replace(last, weights=weights)
            return _rows(
                name, score_at_endpoints(federation, exchange, members.values(), at, at.round)
            )

        global_name = "global"
        while global_name in members:
            global_name += "*"
        rows, missing = scored(global_name, last.weights), {}
        for name, member in members.items():  # One at a time, so that one is in memory.
            try:
                rows += scored(name, local_model(federation, exchange, member, last))
            except FetchError as error:
                missing[name] = str(error)
        _save(run, [{"round": last.round, **row} for row in rows])
    return CrossEvaluation(rows, missing)


def _save(run: RunDirectory, rows: list[Row]) -> None:
    """Write the scores. Other scores of the same models, as on other test data, are kept too."""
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
    federation.refuse_if_masked("an endpoint's local model, which is its update")
    members = federation.roster.members
    if name not in members:
        raise SettingsError(f"there is no endpoint {name!r}. {suggest(name, list(members)[:50])}")
    with reopened(federation, folder, "local model", progress) as (_, last, exchange):
        return local_model(federation, exchange, members[name], last)


def _rows(model: str, scores: EndpointScores) -> list[Row]:
    rows = []
    for name, task in {task["endpoint"]: task for task in scores.tasks}.items():
        row = {"model": model, "endpoint": name, "status": task["status"], "error": task["error"]}
        if task.get("metrics_withheld") is True:
            row["metrics_withheld"] = True
        for metric, value in scores.by_endpoint.get(name, {}).items():
            row.setdefault(column_name("", metric), value)
        rows.append(row)
    return rows
