"""Checkpoints: a folder for each kept round, which appears whole or not at all."""

from __future__ import annotations

import bisect
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flox.core.arguments import boolean, whole_number
from flox.core.encoding import checksum, encode
from flox.core.errors import RunDirectoryError, WeightsError
from flox.core.files.atomic import draft_of, remove_draft, sync_path, write_file
from flox.core.secrets import without_secrets
from flox.core.sources import MODEL
from flox.core.weights import Structure, Weights, as_weights, size_in_bytes, structure_of
from flox.runs.formats import DamagedError, writing_to
from flox.runs.manifest import JSON_FIELDS, MANIFEST, STRATEGY, SavedRound, check_same_structure

_log = logging.getLogger(__name__)


class Checkpoints:
    """When to save checkpoints, and which to keep. The last round is always saved and kept.

    Args:
        every: Save after every so many rounds.
        keep_total: How many to keep, counting round 0, the initial model. None keeps all.
        keep_first: Whether round 0 stays when older checkpoints are deleted.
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
    """All that is needed to go on exactly from the end of a round.

    Args:
        round: The round that has ended. 0 stands for the initial model.
        weights: The global model.
        strategy_state: The strategy's arrays, such as its momentum.
        selector_state: What the selector has learned, as JSON values.
        schedule_state: What the schedule has learned, as JSON values.
        endpoint_states: The version of its own state that each endpoint goes on from.
        config: The controller's config in this round.
    """

    round: int
    weights: Weights
    strategy_state: Weights = field(default_factory=dict, kw_only=True)
    selector_state: dict[str, Any] = field(default_factory=dict, kw_only=True)
    schedule_state: dict[str, Any] = field(default_factory=dict, kw_only=True)
    endpoint_states: dict[str, str] = field(default_factory=dict, kw_only=True)
    config: dict[str, Any] = field(default_factory=dict, kw_only=True)


class CheckpointManager:
    """Saves, lists and loads the checkpoints. Only `rounds`, `save` and `load` are public.

    Args:
        folder: Where the checkpoints are, such as a run's `checkpoints/`.
        keep: Which of them to keep when another is saved. By default, all.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: Checkpoints | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self._keep = keep or Checkpoints(keep_total=None)
        # As of `refresh` and this object's own changes, so that saving need not list the folder.
        self._saved: list[int] = []
        self._newest: tuple[Structure, Path] | None = None

    def rounds(self) -> list[int]:
        """The rounds that are saved, in rising order."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208  (quicker)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(int(name[6:]) for name in names if re.fullmatch(r"round-\d{6,}", name))

    def save(self, checkpoint: Checkpoint) -> None:
        """Save a checkpoint, which appears whole or not at all.

        Args:
            checkpoint: Its round must be new to the folder, and its model shaped like the others.
        """
        self.refresh()
        with self.saving(checkpoint):
            pass

    def load(self, round: int | None = None, *, like: Weights | None = None) -> Checkpoint:
        """Load a checkpoint, and verify its checksums.

        Args:
            round: A round that is saved. By default, the latest.
            like: A model whose names, shapes and dtypes the checkpoint's must have.
        """
        number = self._find(round)
        stored = SavedRound(self.path(number), number)
        if like is not None:
            check_same_structure(structure_of(like), stored.manifest["structure"], stored.folder)
        model, state = stored.read_arrays(MODEL), stored.read_arrays(STRATEGY)
        fields = {name: stored.manifest[name] for name in JSON_FIELDS}
        return Checkpoint(number, model, strategy_state=state, **fields)

    def load_weights(self, round: int) -> Weights:
        """Load only the model of `round`. A strategy's state may be several times as large."""
        number = self._find(round)
        return SavedRound(self.path(number), number).read_arrays(MODEL)

    def round_with(self, weights: Weights) -> int | None:
        """The last saved round whose model is `weights`, bit for bit."""
        digest = checksum(encode(weights))
        for number in reversed(self.rounds()):
            with suppress(RunDirectoryError):
                if SavedRound(self.path(number), number).manifest["files"][MODEL] == digest:
                    return number
        return None

    def refresh(self) -> None:
        """Read what the folder holds. Call it once before `saving`."""
        self._saved, self._newest = self.rounds(), None
        for number in reversed(self._saved):
            with suppress(DamagedError):
                stored = SavedRound(self.path(number), number)
                self._newest = stored.manifest["structure"], stored.folder
                return

    @contextmanager
    def saving(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Write `checkpoint` out of sight, and let it appear if the block ends well."""
        number = whole_number("round", checkpoint.round, minimum=0)
        weights = as_weights(checkpoint.weights)
        if self.path(number).exists():
            raise RunDirectoryError(f"{self.folder} already has a checkpoint of round {number}")
        structure = structure_of(weights)
        if self._newest:
            check_same_structure(structure, *self._newest)

        draft = draft_of(self.path(number))
        try:
            with writing_to(self.folder):
                draft.mkdir(parents=True)
                _write(draft, replace(checkpoint, round=number, weights=weights), structure)
            yield
            with writing_to(self.folder):
                draft.rename(self.path(number))
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        with writing_to(self.folder):
            sync_path(self.folder)
            _log.info("committed the checkpoint %s", self.path(number))
            bisect.insort(self._saved, number)
            self._newest = structure, self.path(number)
            for surplus in self._keep.surplus(self._saved):
                self.remove(surplus)

    def path(self, number: int) -> Path:
        """The folder of round `number`."""
        return self.folder / f"round-{number:06}"

    def remove(self, number: int) -> None:
        """Delete the checkpoint of round `number`."""
        with suppress(ValueError):
            self._saved.remove(number)
        with suppress(FileNotFoundError):
            # Renamed first, so that a crash cannot leave half a checkpoint under a real name.
            remove_draft(self.path(number).rename(draft_of(self.path(number))))

    def mark_damaged(self, number: int) -> None:
        """Rename the checkpoint of round `number`, so that it no longer counts."""
        self.path(number).rename(self.folder / f"damaged-round-{number:06}-{os.urandom(2).hex()}")

    def first_trained_round(self) -> int:
        """The oldest saved round after the initial model, or 0."""
        return next(filter(None, self._saved), 0)

    def endpoint_states(self) -> Iterator[tuple[int, dict[str, str]]]:
        """The round and the state versions of each readable checkpoint, oldest first."""
        for number in self.rounds():
            with suppress(DamagedError):
                yield number, SavedRound(self.path(number), number).manifest["endpoint_states"]

    def _find(self, round: int | None) -> int:
        saved = self.rounds()
        number = saved[-1] if round is None and saved else round
        if number is None or number not in saved:
            wanted = "" if number is None else f" of round {number}"
            kept = f"; it has rounds {', '.join(map(str, saved))}" if saved else ""
            raise RunDirectoryError(f"{self.folder} has no checkpoint{wanted}{kept}")
        return number


def _write(folder: Path, checkpoint: Checkpoint, structure: Structure) -> None:
    files = {MODEL: checkpoint.weights}
    if checkpoint.strategy_state:
        files[STRATEGY] = as_weights(checkpoint.strategy_state)
    sums = {name: hashlib.sha256() for name in files}
    for name, arrays in files.items():
        try:
            chunks = encode(arrays)
        except WeightsError as error:
            raise RunDirectoryError(
                f"{name} of round {checkpoint.round} cannot be saved: {error}"
            ) from None
        write_file(folder / name, chunks, durable=True, on_written=sums[name].update)
    manifest = {
        "round": checkpoint.round,
        "files": {name: digest.hexdigest() for name, digest in sums.items()},
        "structure": structure,
        "strategy_bytes": size_in_bytes(files.get(STRATEGY, {})),
        **{name: getattr(checkpoint, name) for name in JSON_FIELDS},
        "config": without_secrets(checkpoint.config),
    }
    write_file(folder / MANIFEST, [SavedRound.encode_manifest(manifest)], durable=True)
    sync_path(folder)
