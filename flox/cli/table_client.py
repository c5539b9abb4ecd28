"""A federation file's `client: {type: table}`, and the sizes that its trainer takes from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flox
from flox.cli.components import type_word
from flox.controller.endpoint import Endpoint
from flox.controller.schedules.base import Schedule
from flox.core.config import Config
from flox.core.errors import suggest
from flox.core.sources import folders_around
from flox.core.yaml.entry import Entry
from flox.runs.checkpoints import Checkpoints
from flox.runs.client_record import read_client_record
from flox.runs.directory import RECORD, RunDirectory

if TYPE_CHECKING:
    from flox.study.training.client import TableClient

_FEATURES, _CLASSES = "n_features", "n_classes"


@dataclass(frozen=True)
class EncodingSources:
    """What a table client's encoding may come from."""

    endpoints: Sequence[Endpoint]
    config: Config | None
    schedule: Schedule | None
    #: Whether the run masks its sums. Those for the encoding must then be masked too.
    is_secure: bool
    scored_weights: Path | None
    output_dir: Path | None
    initial_weights: Path | None

    def stored_run(self) -> Path | None:
        """The run whose encoding the model needs. One that has done no round may start anew."""
        folders, own = folders_around(self.scored_weights), self.output_dir
        if own and (own / RECORD).exists() and RunDirectory(own, Checkpoints()).has_progress():
            folders.append(own)
        folders += folders_around(self.initial_weights)
        runs = (folder for folder in folders if (folder / RECORD).exists())
        return next((run for run in runs if read_client_record(run) is not None), None)


def is_table_client(entry: Entry) -> bool:
    keys = {"type": entry} if isinstance(entry.value, str) else entry.mapping()
    if "type" not in keys:
        return "target" in keys
    return type_word(keys["type"].text()) in ("table", "tableclient")


def read_table_client(entry: Entry, folder: Path, sources: EncodingSources) -> TableClient:
    """The file's config names the tables, so the client carries only the encoding."""
    keys = {} if isinstance(entry.value, str) else entry.mapping(["type", *_OPTIONS, *_ORIGINS])
    if "target" not in keys:
        raise entry.error("the key 'target' is missing")
    if keys.keys() >= set(_ORIGINS):
        raise entry.error("give from_table or from_endpoints, not both")
    given = {key: reader(keys[key]) for key, reader in _OPTIONS.items() if key in keys}
    with entry.blamed():
        client_type = flox.TableClient  # It says so if the extra is missing.
        from flox.study.training.fitting import checked_options

        options = vars(checked_options(**given))
        if run := sources.stored_run():
            encoding = client_type.load(run).record_for_run()["encoding"]
            for key, value in options.items():
                if (stored := encoding["options"].get(key)) != value:
                    raise keys.get(key, entry).error(
                        f"the model in {run} was trained with {key} {stored!r:.300}. Undo the "
                        "change, or start a new run"
                    )
            return client_type(encoding)
        if "from_table" in keys:
            return client_type.from_table(keys["from_table"].path(folder), **given)
        endpoints = _chosen(keys.get("from_endpoints"), sources.endpoints)
        study = flox.Study(
            endpoints, config=sources.config, schedule=sources.schedule, secure=sources.is_secure
        )
        with study:
            return client_type(study.client(**given).record_for_run()["encoding"])


def fill_in_sizes(entry: Entry, client: TableClient) -> None:
    """Put numbers in place of the words `n_features` and `n_classes`, at any depth."""
    if isinstance(entry.value, dict | list):
        for part in entry.value.values() if isinstance(entry.value, dict) else entry.value:
            fill_in_sizes(part, client)
    elif entry.value in (_FEATURES, _CLASSES):
        counted = client.feature_names if entry.value == _FEATURES else client.classes
        if counted is None:
            raise entry.error(
                f"{client.target!r} is a regression target, and has no classes. Write 1 for the "
                "model's output, or give the client `task: classification`"
            )
        entry.value, entry.typed = len(counted), str(len(counted))


def _chosen(entry: Entry | None, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
    if entry is None:
        return endpoints
    names, known = _texts(entry), [endpoint.name for endpoint in endpoints]
    for name in set(names) - set(known):
        raise entry.error(f"there is no endpoint {name!r:.200}. {suggest(name, known[:50])}")
    if not names:
        raise entry.error("the list is empty")
    return [endpoint for endpoint in endpoints if endpoint.name in names]


def _texts(entry: Entry) -> list[str]:
    """Names stay as they were typed, such as `no` or `2024`."""
    return [item.text() for item in (entry.value if isinstance(entry.value, list) else [entry])]


def _labels(entry: Entry) -> list[Any]:
    """Numbers if all are, and otherwise the words as they were typed."""
    items = entry.items()
    are_numbers = all(type(i.value) in (int, float) and str(i.value) == i.typed for i in items)
    return entry.plain() if are_numbers else _texts(entry)


_OPTIONS: dict[str, Any] = {
    "target": Entry.text,
    "features": _texts,
    "categorical": _texts,
    "task": Entry.text,
    "classes": _labels,
    "scale_target": Entry.plain,
    "split_by": Entry.text,
}
_ORIGINS = ("from_endpoints", "from_table")
