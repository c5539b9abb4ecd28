"""Where a run starts: from the initial model, or from what its directory holds."""

from __future__ import annotations

import os
import platform
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from flox.controller.errands import Errands
from flox.controller.event import Plan
from flox.controller.federation import Federation
from flox.controller.fingerprints import FINGERPRINT
from flox.controller.rehearsal import is_in_doubt, rehearse
from flox.controller.settings import differences, flattened, settings_of
from flox.controller.tasks import TaskMaker
from flox.core.clock import utc_now
from flox.core.errors import RunDirectoryError, warn
from flox.core.version import __version__
from flox.core.weights import Weights
from flox.display.progress import errand_watcher
from flox.display.wording import some_of
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import RunDirectory

# With another of these, going on would be neither the old run nor a new one.
_FIXED_SETTINGS = ("seed", "strategy")
_FREE_SETTINGS = ("strategy.aggregator.max_epsilon",)
_NEW_FOLDER = "Choose another output_dir for a new run"


@dataclass(frozen=True)
class Opening:
    run_id: str
    #: The last round that is done, and its row.
    latest: Checkpoint
    row: Row | None = None
    finished: bool = False


def open_run(
    federation: Federation, plan: Plan, directory: RunDirectory, *, progress: bool
) -> Opening:
    """Make the directory ready for the next round."""
    record = directory.read_record()
    if record is not None and not plan.resume:
        raise RunDirectoryError(
            f"{directory.path} already holds a run, and resume is False. {_NEW_FOLDER}"
        )
    model = federation.initial_model()
    settings = settings_of(federation, model)
    if record is not None and directory.has_progress():
        return _go_on(federation, plan, directory, record, settings, model)

    # No round was finished here, so mended settings may simply replace the old ones.
    run_id = record["run_id"] if record else os.urandom(6).hex()
    if not model:
        with closing(errand_watcher("initial model", progress)) as watcher:
            tasks = TaskMaker(federation, run_id, plan.rounds)
            model = Errands(federation, tasks, watcher).initial_weights()
    if is_in_doubt(federation):
        with closing(errand_watcher("trying the trainer", progress)) as watcher:
            tasks = TaskMaker(federation, run_id, plan.rounds)
            rehearse(federation, model, tasks, watcher)
    initial = Checkpoint(0, model, config=settings["config"])
    record = {
        "run_id": run_id,
        "created": utc_now(),
        "versions": _versions(),
        "settings": settings,
        "initial_scores": federation.scores(initial, plan.rounds),
        "changes": [],
    }
    directory.write_record(record, _hparams(record))
    directory.begin(initial)
    plan.remind_callbacks([], directory.path)
    return Opening(record["run_id"], initial)


def _go_on(
    federation: Federation,
    plan: Plan,
    directory: RunDirectory,
    record: dict[str, Any],
    settings: dict[str, Any],
    model: Weights,
) -> Opening:
    changed = differences(record["settings"], settings)
    if record["versions"]["python"] != platform.python_version():  # It compiles to other code.
        changed = _without_fingerprints(changed)
    fixed = {
        name: values
        for name, values in changed.items()
        if name.split(".")[0] in _FIXED_SETTINGS and name not in _FREE_SETTINGS
    }
    if fixed := _without_fingerprints(fixed):
        raise RunDirectoryError(
            f"{directory.path} holds a run with another seed or strategy ({_listed(fixed)}). "
            f"{_NEW_FOLDER}"
        )
    last = directory.latest_whole(like=model or None)
    history = directory.rounds_until(last.round)
    finished = plan.remind_callbacks(history, directory.path) or last.round >= plan.rounds
    if finished:
        changed = differences(last.config, federation.config_in(last.round), "config") | changed
        if changed:
            raise RunDirectoryError(
                f"{directory.path} holds a run that has done {last.round} rounds with other "
                f"settings ({_listed(changed)}). {_NEW_FOLDER}, or ask for more rounds to go on "
                "with the new settings"
            )
        if last.round > plan.rounds:
            warn(
                f"{directory.path} has done {last.round} rounds, more than the {plan.rounds} that "
                "were asked for. The run's weights are the latest; weights_at gives earlier ones"
            )
    elif changed or record["versions"] != _versions():
        if "initial_weights" in changed and settings["initial_weights"]:
            warn(f"initial_weights is not used: the run goes on from round {last.round}")
        changed |= differences(record["versions"], _versions(), "versions")
        change = {"from_round": last.round + 1, "time": utc_now(), "changed": changed}
        record |= {"settings": settings, "versions": _versions()}
        record["changes"].append(change)
        directory.write_record(record, _hparams(record))
    directory.rewind(last.round)
    row = next((row for row in history[-1:] if row["round"] == last.round), None)
    return Opening(record["run_id"], last, row, finished)


def _hparams(record: dict[str, Any]) -> list[Row]:
    """A row for each stretch of rounds that had the same settings, worked out backwards."""
    settings = dict(flattened(record["settings"]))
    changes: list[Any] = [{"from_round": 1, "changed": {}}, *record["changes"]]
    rows: list[Row] = []
    for change in reversed(changes):
        given = _without_fingerprints({k: v for k, v in settings.items() if v is not None})
        shared = {k: v for k, v in given.items() if not k.startswith(("endpoints.", "versions."))}
        count = sum(name.startswith("endpoints.") and name.endswith(".index") for name in given)
        rows.insert(0, {"from_round": change["from_round"], "endpoints": count, **shared})
        settings |= {name: values["from"] for name, values in change["changed"].items()}
    return rows


def _versions() -> dict[str, str]:
    return {"flox": __version__, "python": platform.python_version(), "numpy": np.__version__}


def _without_fingerprints(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in settings.items() if not name.endswith(f".{FINGERPRINT}")}


def _listed(changed: dict[str, Any]) -> str:
    plain = _without_fingerprints(changed)
    told = [f"{name} was {v['from']!r:.80} and is {v['to']!r:.80}" for name, v in plain.items()]
    edited = (name.removesuffix(f".{FINGERPRINT}") for name in changed)
    return some_of(
        told or [f"the code of {name}, or a value that it reads, has changed" for name in edited],
        separator="; ",
    )
