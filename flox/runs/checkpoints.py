"""Checkpoints: a folder for each kept round, which appears whole or not at all."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flox.core.arguments import boolean, whole_number
from flox.core.atomic import DRAFTS, draft_of, sync_folder, write_file
from flox.core.encoding import checksum, decode, encode, read_bytes
from flox.core.errors import RunDirectoryError, WeightsError
from flox.core.sources import MODEL
from flox.core.weights import (
    Structure,
    Weights,
    as_weights,
    check_structure,
    structure_of,
    zeros_of,
)
from flox.runs.formats import CHECKPOINT_FORMAT, DamagedError, read_stamped, stamped, writing_to

MANIFEST = "checkpoint.json"
STRATEGY = "strategy.safetensors"


class Checkpoints:
    """When to save, and what to keep.

    `keep_total` counts round 0, the initial model, and None keeps all. The last round is always
    saved and always kept.
    """

    def __init__(
        self, *, every: int = 1, keep_total: int | None = 5, keep_first: bool = True
    ) -> None:
        self.every = whole_number("every", every)
        self.keep_total = None if keep_total is None else whole_number("keep_total", keep_total)
        self.keep_first = boolean("keep_first", keep_first)

    def surplus(self, rounds: list[int]) -> list[int]:
        """Which of the saved `rounds`, in rising order, are no longer wanted."""
        if self.keep_total is None:
            return []
        if self.keep_first and self.keep_total > 1 and rounds[:1] == [0]:
            return rounds[1 : 1 - self.keep_total]
        return rounds[: -self.keep_total]


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to go on exactly from the end of `round`."""

    round: int
    weights: Weights
    strategy_state: Weights = field(default_factory=dict, kw_only=True)
    selector_state: dict[str, Any] = field(default_factory=dict, kw_only=True)
    schedule_state: dict[str, Any] = field(default_factory=dict, kw_only=True)
    #: The version of its own state that each endpoint goes on from.
    endpoint_states: dict[str, str] = field(default_factory=dict, kw_only=True)
    #: The controller's config in this round.
    config: dict[str, Any] = field(default_factory=dict, kw_only=True)


class CheckpointManager:
    """Saves, lists and loads the checkpoints in `folder`, such as a run's `checkpoints/`.

    `rounds`, `save` and `load` are public. The other methods serve the run directory.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: Checkpoints | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self._keep = keep or Checkpoints(keep_total=None)
        #: Those that are whole, as far as this object has read and written them.
        self.manifests: dict[int, dict[str, Any]] = {}

    def rounds(self) -> list[int]:
        """The rounds that are saved, in rising order."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208  (quicker)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(int(name[6:]) for name in names if re.fullmatch(r"round-\d{6,}", name))

    def save(self, checkpoint: Checkpoint) -> None:
        """Refuses a round that is already saved, and a model of another structure."""
        with self.saving(checkpoint):
            pass

    def load(self, round: int | None = None, *, like: Weights | None = None) -> Checkpoint:
        """The checkpoint of `round`, by default the latest, which must be shaped `like` a model."""
        saved = self.rounds()
        number = saved[-1] if round is None and saved else round
        if number is None or number not in saved:
            wanted = "" if number is None else f" of round {number}"
            kept = f"; it has rounds {', '.join(map(str, saved))}" if saved else ""
            raise RunDirectoryError(f"{self.folder} has no checkpoint{wanted}{kept}")
        manifest = self._read_manifest(number)
        if like is not None:
            self._check_structure(structure_of(like), number, manifest)
        files = {name: self._read(number, name, sum) for name, sum in manifest["files"].items()}
        return Checkpoint(
            number,
            files[MODEL],
            strategy_state=files.get(STRATEGY, {}),
            selector_state=manifest["selector_state"],
            schedule_state=manifest["schedule_state"],
            endpoint_states=manifest["endpoint_states"],
            config=manifest["config"],
        )

    @contextmanager
    def saving(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Write the checkpoint out of sight, and let it appear if the block ends well."""
        number = whole_number("round", checkpoint.round, minimum=0)
        weights = as_weights(checkpoint.weights)
        saved = self.rounds()
        if number in saved:
            raise RunDirectoryError(f"{self.folder} already has a checkpoint of round {number}")
        structure = structure_of(weights)
        for other, manifest in list(self.read_manifests(saved).items())[-1:]:
            self._check_structure(structure, other, manifest)

        draft = draft_of(self.path(number))
        try:
            with writing_to(self.folder):
                draft.mkdir(parents=True)
                manifest = _write(
                    draft, replace(checkpoint, round=number, weights=weights), structure
                )
            yield
            with writing_to(self.folder):
                draft.rename(self.path(number))
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        with writing_to(self.folder):
            sync_folder(self.folder)
            self.manifests[number] = manifest
            for surplus in self._keep.surplus(sorted([*saved, number])):
                self.remove(surplus)

    def path(self, number: int) -> Path:
        return self.folder / f"round-{number:06}"

    def remove(self, number: int) -> None:
        manifest = self.manifests.pop(number, {"files": {}})
        with suppress(FileNotFoundError):
            # Renamed first, so that a crash cannot leave half a checkpoint under a real name.
            folder = self.path(number).rename(draft_of(self.path(number)))
            try:
                for name in (MODEL, MANIFEST, *manifest["files"].keys() & {STRATEGY}):
                    (folder / name).unlink()
                folder.rmdir()
            except OSError:
                shutil.rmtree(folder, ignore_errors=True)

    def set_aside(self, number: int) -> Path:
        self.manifests.pop(number, None)
        name = f"damaged-round-{number:06}-{os.urandom(2).hex()}"
        return self.path(number).rename(self.folder / name)

    def remove_drafts(self) -> None:
        for draft in self.folder.glob(DRAFTS):
            shutil.rmtree(draft, ignore_errors=True)

    def read_manifests(self, rounds: list[int]) -> dict[int, dict[str, Any]]:
        """Make `manifests` those of the saved `rounds`."""
        whole = {}
        for number in rounds:
            with suppress(DamagedError):
                whole[number] = self.manifests.get(number) or self._read_manifest(number)
        self.manifests = whole
        return whole

    def _read_manifest(self, number: int) -> dict[str, Any]:
        path = self.path(number) / MANIFEST
        manifest = read_stamped(path, CHECKPOINT_FORMAT)
        if manifest.pop("sha256", None) != _sum_of(manifest) or manifest["round"] != number:
            raise DamagedError(f"{path} does not match its checksum")
        return manifest

    def _read(self, number: int, name: str, expected_sum: str) -> Weights:
        path = self.path(number) / name
        try:
            content = read_bytes(path)
        except OSError as error:
            raise DamagedError(f"{path} cannot be read: {error.strerror}") from error
        if checksum([content]) != expected_sum:
            raise DamagedError(f"{path} does not match its checksum")
        return decode(content)

    def _check_structure(self, given: Structure, number: int, manifest: dict[str, Any]) -> None:
        if given == manifest["structure"]:
            return
        try:
            check_structure(
                zeros_of(given), zeros_of(manifest["structure"]), model_name="checkpoint"
            )
        except WeightsError as error:
            raise RunDirectoryError(
                f"{self.path(number)} holds a model of another structure: {error}"
            ) from None


def _write(folder: Path, checkpoint: Checkpoint, structure: Structure) -> dict[str, Any]:
    """Return the manifest."""
    files = {MODEL: checkpoint.weights}
    if checkpoint.strategy_state:
        files[STRATEGY] = as_weights(checkpoint.strategy_state)
    sums = {name: hashlib.sha256() for name in files}
    for name, arrays in files.items():
        write_file(folder / name, encode(arrays), durable=True, on_written=sums[name].update)
    manifest = {
        "round": checkpoint.round,
        "files": {name: digest.hexdigest() for name, digest in sums.items()},
        "structure": structure,
        "selector_state": checkpoint.selector_state,
        "schedule_state": checkpoint.schedule_state,
        "endpoint_states": checkpoint.endpoint_states,
        "config": checkpoint.config,
    }
    summed = stamped({**manifest, "sha256": _sum_of(manifest)}, CHECKPOINT_FORMAT, indent=None)
    write_file(folder / MANIFEST, [summed], durable=True)
    sync_folder(folder)
    return manifest


def _sum_of(manifest: dict[str, Any]) -> str:
    return checksum([json.dumps(manifest).encode()])
