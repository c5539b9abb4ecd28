"""Keeping a client's record with the run, and refusing a client that does not suit its model."""

from __future__ import annotations

from pathlib import Path

from flox.client.client import Client
from flox.core.config import as_json
from flox.core.errors import RunDirectoryError, warn
from flox.core.sources import WeightsSource, folders_around
from flox.core.trainer import overrides
from flox.runs.client_record import CLIENT_RECORD, read_client_record, write_client_record
from flox.runs.directory import RECORD
from flox.runs.formats import writing_to


def begin_record(client: Client, folder: Path, initial_weights: WeightsSource | None) -> None:
    """Save the record of a new run, in place of any that a run without rounds has left."""
    for source in folders_around(initial_weights):
        if (source / RECORD).exists() and (found := _conflict(client, source)):
            warn(f"initial_weights may not suit this client: {found}")
    with writing_to(folder):
        (folder / CLIENT_RECORD).unlink(missing_ok=True)
    save_record(client, folder)


def save_record(client: Client, folder: Path) -> None:
    if (record := client.record_for_run()) is not None:
        write_client_record(folder, as_json(record, "the client's record"))


def _conflict(client: Client, folder: Path) -> str | None:
    """In words, why the client would give the model of the run in `folder` other inputs."""
    record = read_client_record(folder) if overrides(client, Client, "conflict_with_run") else None
    found = None if record is None else client.conflict_with_run(record)
    return found and f"the model in {folder} was trained on other inputs: {found}"


def refuse_another_client(client: Client, folder: Path) -> None:
    if found := _conflict(client, folder):
        raise RunDirectoryError(f"{found}. For a new run, choose another output_dir")
