"""The batches of a task, from whatever the client has loaded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sized
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import DataError
from flox.core.weights import Array
from flox.trainers.batches import batches
from flox.trainers.settings import TrainingSettings
from flox.trainers.torch.arrays import ArrayRows, holds_arrays
from flox.trainers.torch.streams import Stream, rebatched


class Feed(Protocol):
    #: The rows in one pass. A stream of unknown length counts them as they come.
    rows: int

    def training(self) -> Iterator[Any]:
        """A batch for each step, until the work is done or the task is aborted."""

    def one_pass(self) -> Iterator[Any]:
        """Every row once, unless the task is aborted."""

    def for_checking(self) -> Iterator[Any]:
        """The few batches that best show whether the model can take the data."""


def feed_of(data: Any, model: torch.nn.Module, config: Config) -> Feed:
    settings = TrainingSettings.from_config(config)
    if isinstance(data, DataLoader):
        size = None if config.get("batch_size") is None else settings.batch_size
        return Stream(rebatched(data, size or data.batch_size, data.drop_last), config)
    if isinstance(data, IterableDataset):
        return Stream(DataLoader(data, settings.batch_size), config)
    if holds_arrays(data):
        return _Indexed(ArrayRows(data, model), settings)
    is_dataset = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if not is_dataset or isinstance(data, str | np.ndarray | torch.Tensor):
        raise DataError(
            "the data must be a pair of arrays (x, y), a dict of arrays, a Dataset with a length, "
            f"an IterableDataset or a DataLoader, not {type(data).__name__}"
        )
    return _Indexed(_Samples(data), settings)


class _Samples:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, rows: Array) -> Any:
        if take_many := getattr(self._dataset, "__getitems__", None):
            return default_collate(take_many(rows.tolist()))
        return default_collate([self._dataset[row] for row in rows.tolist()])


class _Indexed:
    """Rows that can be read in any order, and so come in the same one as for other trainers."""

    def __init__(self, source: ArrayRows | _Samples, settings: TrainingSettings) -> None:
        self._source = source
        self._settings = settings
        self.rows = len(source)
        if not self.rows:
            raise DataError("the data set has no rows")

    def training(self) -> Iterator[Any]:
        return map(self._source.take, batches(self.rows, self._settings))

    def one_pass(self) -> Iterator[Any]:
        return self._in_batches(np.arange(self.rows))

    def for_checking(self) -> Iterator[Any]:
        yield from itertools.islice(self.one_pass(), 1)
        if isinstance(self._source, ArrayRows):
            yield from self._in_batches(self._source.extreme_rows())

    def _in_batches(self, rows: Array) -> Iterator[Any]:
        task, size = task_or_idle(), self._settings.batch_size
        for start in range(0, len(rows), size):
            if task.aborted:
                return
            yield self._source.take(rows[start : start + size])
