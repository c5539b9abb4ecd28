"""`best.safetensors`, and the earlier best models that a resumed run may have to go back to."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from flox.core.encoding import encode, read_weights
from flox.core.errors import SettingsError, WeightsError
from flox.core.files.atomic import write_atomically
from flox.core.weights import Weights
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint, CheckpointManager
from flox.runs.directory import BEST_MODELS, CHECKPOINTS
from flox.runs.formats import DamagedError, writing_to

BEST_MODEL = "best.safetensors"
# A run goes back to its newest checkpoint, or to the one before if that is damaged.
_CHECKPOINTS_COVERED = 2
# A round that is run again has the same number and may have another model.
_ROUND_ID = "finish_timestamp"


class BestModels:
    """The best models of a run, each stored with its round. `best.safetensors` is a copy of one."""

    def __init__(self, run: Path) -> None:
        self._file = run / BEST_MODEL
        self._checkpoints = CheckpointManager(run / CHECKPOINTS)
        self._stored = CheckpointManager(run / BEST_MODELS)

    def keep(self, row: Row, weights: Weights, *, also: int | None = None) -> None:
        """Make the round of `row`, which has just ended, the best. Round `also` may be so again."""
        if row["round"] in self._stored.rounds():
            raise SettingsError(f"only one KeepBest can write {self._file}, and there are several")
        self._store(row, weights)
        self._publish(weights)
        stored = self._stored.rounds()
        needed = {
            max((number for number in stored if number <= end), default=None)
            for end in (*self._checkpoints.rounds()[-_CHECKPOINTS_COVERED:], row["round"])
        }
        for number in set(stored) - needed - {also}:
            self._stored.remove(number)

    def migrate(self, row: Row) -> None:
        """Take a `best.safetensors` that has no stored round beside it for the model of `row`."""
        if not self._stored.folder.exists() and row["round"] not in self._checkpoints.rounds():
            with suppress(WeightsError):
                self._store(row, read_weights(self._file))

    def rewind(self, rounds: Sequence[Row]) -> set[int]:
        """Drop the models that are of none of `rounds`. Return the rounds whose model is kept."""
        identities = {row["round"]: row.get(_ROUND_ID) for row in rounds}
        for number in self._stored.rounds():
            with suppress(DamagedError):
                if self._stored.load(number).config[_ROUND_ID] == identities.get(number):
                    continue
            with writing_to(self._file.parent):
                self._file.unlink(missing_ok=True)
                self._stored.remove(number)
        return {*self._stored.rounds(), *self._checkpoints.rounds()} & identities.keys()

    def restore(self, row: Row) -> bool:
        """Make the round of `row` the best, if its model is whole."""
        is_stored = row["round"] in self._stored.rounds()
        if not is_stored and row["round"] not in self._checkpoints.rounds():
            return False
        try:
            weights = (self._stored if is_stored else self._checkpoints).load_weights(row["round"])
        except DamagedError:
            return False
        if not is_stored:
            self._store(row, weights)
        self._publish(weights)
        return True

    def publish_newest(self) -> None:
        """Make `best.safetensors` the newest stored model, or remove it if none is stored."""
        self._file.unlink(missing_ok=True)
        if stored := self._stored.rounds():
            self._publish(self._stored.load_weights(stored[-1]))

    def _store(self, row: Row, weights: Weights) -> None:
        self._stored.save(Checkpoint(row["round"], weights, config={_ROUND_ID: row.get(_ROUND_ID)}))

    def _publish(self, weights: Weights) -> None:
        with writing_to(self._file.parent):
            write_atomically(self._file, encode(weights), durable=True)
