"""Opening a stored run, to ask its endpoints about its latest model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from flox.controller.changes import history
from flox.controller.changes.client import refuse_another_client
from flox.controller.changes.fingerprints import Fingerprints
from flox.controller.changes.settings import settings_of
from flox.controller.dispatch.exchange import Exchange
from flox.controller.lost_state import without_discarded_state
from flox.controller.setup.federation import Federation
from flox.core.errors import RunDirectoryError
from flox.display.live.views import exchange_watcher
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import RECORD, RunDirectory


def holds_run(folder: Path | None) -> TypeGuard[Path]:
    return folder is not None and (folder / RECORD).exists()


def under_present_config(federation: Federation, stored: Checkpoint) -> Checkpoint:
    """The checkpoint with the controller's config, and without state that this gives up."""
    config = federation.config_in(max(stored.round, 1))
    return replace(without_discarded_state(federation, stored, config), config=config)


@contextmanager
def reopened(
    federation: Federation, folder: Path | None, title: str, progress: bool
) -> Iterator[tuple[RunDirectory, Checkpoint, Exchange]]:
    """The run's directory, its last checkpoint, and an exchange."""
    if not holds_run(folder):
        where = f"{folder} holds no run" if folder else "this controller has not run yet"
        raise RunDirectoryError(f"{where}: call run() first")
    with (
        RunDirectory.hold(folder, federation.checkpoints) as directory,
        federation.roster.holding_backends(),
        closing(exchange_watcher(title, progress)) as watcher,
    ):
        record = directory.read_record() or {}
        last = under_present_config(federation, directory.latest_whole(like=None))
        yield directory, last, federation.exchange(record["run_id"], watcher, folder)


def refuse_another_trainer(federation: Federation, run: RunDirectory, last: Checkpoint) -> None:
    """Raise if the trainer or its inputs have changed: the weights may then mean something else."""
    refuse_another_client(federation.client, run.path)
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
