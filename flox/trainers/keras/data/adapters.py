"""An endpoint's arrays, `tf.data.Dataset` or `PyDataset`, as the batches that a model takes."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

import keras
import numpy as np

from flox.client.context import task_or_idle
from flox.core.config import Config
from flox.core.errors import DataError, SettingsError
from flox.trainers.batches import batches
from flox.trainers.keras.cache import CachedModel
from flox.trainers.keras.data.batcher import NumpyBatch
from flox.trainers.keras.data.targets import fits
from flox.trainers.settings import TrainingSettings

_INFINITE = -1
_POSITION = "keras.next_batch"


def adapter_for(cached: CachedModel, data: Any, config: Config) -> DataAdapter:
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(data, tf.data.Dataset):
        return TfDatasetAdapter(cached, data, config)
    if isinstance(data, keras.utils.PyDataset):
        return PyDatasetAdapter(cached, data, config)
    return ArrayAdapter(cached, data, config)


class DataAdapter(ABC):
    """One kind of data, as batches for training, evaluation or a check."""

    #: The number of rows. Where the data has no length, read it after the batches.
    rows: int
    is_infinite = False

    def __init__(self, cached: CachedModel, config: Config) -> None:
        self._cached = cached
        settings = TrainingSettings.from_config(config)
        #: A stateful layer carries each row's state to the next batch, which fixes the size.
        self._fixed_size = size = cached.state.batch_size
        if size and config.get("batch_size") not in (None, size):
            raise SettingsError(
                f"batch_size is {config['batch_size']}, but the model has a stateful layer "
                f"that takes batches of {size}"
            )
        self._settings = replace(settings, batch_size=size or settings.batch_size)

    @abstractmethod
    def _pass(self, start: int = 0) -> Iterator[NumpyBatch]:
        """The batches in their own order, without the first `start`."""

    def one_pass(self) -> Iterator[NumpyBatch]:
        self._refuse_infinite("Take a part of it to evaluate on")
        return self._checked(self._pass())

    def for_checking(self) -> Iterator[NumpyBatch]:
        """One pass, or one batch where a pass may not end."""
        return self.one_pass()

    def for_training(self) -> Iterator[NumpyBatch]:
        """The batches in order. With `local_steps`, from where the last task stopped."""
        steps, task = self._settings.local_steps, task_or_idle()
        if steps is None:
            self._refuse_infinite("Set local_steps, or take a part of it")
        start = 0 if steps is None else int(task.state.get(_POSITION, 0))
        for place, batch in islice(self._passes(start), steps):
            if task.aborted:
                return
            if steps is not None:
                task.state[_POSITION] = np.array(place + 1)
            yield batch

    def _passes(self, start: int) -> Iterator[tuple[int, NumpyBatch]]:
        yield from enumerate(self._checked(self._pass(start)), start)
        for _ in range(self._settings.most_passes - 1):
            yield from enumerate(self._checked(self._pass()))
        yield from enumerate(islice(self._checked(self._pass()), start))

    def _checked(self, each: Iterable[NumpyBatch]) -> Iterator[NumpyBatch]:
        for batch in each:
            self._check_size(batch.rows)
            yield batch

    def _check_size(self, rows: int) -> None:
        if self._fixed_size and rows != self._fixed_size:
            raise DataError(
                f"the model has a stateful layer that takes batches of {self._fixed_size} rows, "
                f"but one batch has {rows}"
            )

    def _refuse_infinite(self, remedy: str) -> None:
        if self.is_infinite:
            raise DataError(f"the dataset is infinite. {remedy}")

    def _batch_of(self, element: Any) -> NumpyBatch:
        parts = element if isinstance(element, tuple) else (element,)
        return self._cached.batcher(parts).take(slice(None))


class ArrayAdapter(DataAdapter):
    """Batches of `(x, y)` or `(x, y, sample_weight)`, each an array, or a dict or tuple of them."""

    def __init__(self, cached: CachedModel, data: Any, config: Config) -> None:
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise DataError(
                "the data must be (x, y), (x, y, sample_weight), a tf.data.Dataset or a "
                f"keras.utils.PyDataset, not a {type(data).__name__}"
            )
        super().__init__(cached, config)
        self._batcher = cached.batcher(data)
        self.rows = self._batcher.rows
        if remainder := self.rows % self._settings.batch_size:
            self._check_size(remainder)

    def for_training(self) -> Iterator[NumpyBatch]:
        if self._fixed_size:
            return super().for_training()
        return map(self._batcher.take, batches(self.rows, self._settings))

    def _pass(self, start: int = 0) -> Iterator[NumpyBatch]:
        size = self._settings.batch_size
        starts = range(start * size, self.rows, size)
        return (self._batcher.take(slice(at, at + size)) for at in starts)


class TfDatasetAdapter(DataAdapter):
    """A `tf.data.Dataset`, in its own order. It keeps its batches unless `batch_size` is set."""

    def __init__(self, cached: CachedModel, dataset: Any, config: Config) -> None:
        super().__init__(cached, config)
        self._length = int(dataset.cardinality())  # Negative if it is infinite or unknown.
        self.is_infinite = self._length == _INFINITE
        self._is_batched = _is_batched(dataset, cached.model)
        if not self._is_batched:
            dataset = dataset.batch(self._settings.batch_size)
        elif config.get("batch_size") is not None:
            dataset = dataset.rebatch(self._settings.batch_size)
        self._dataset = dataset
        self._rows_seen: dict[int, int] = {}
        self._seen_whole = False

    @property
    def rows(self) -> int:  # type: ignore[override]
        """The dataset's rows, or the rows that were used if its length is unknown."""
        if self._seen_whole or self._length < 0 or task_or_idle().aborted:
            return sum(self._rows_seen.values())
        if not self._is_batched:
            return self._length
        return sum(len(keras.tree.flatten(batch)[0]) for batch in self._dataset)

    def for_checking(self) -> Iterator[NumpyBatch]:
        return islice(self._checked(self._pass()), 1 if self._length < 0 else None)

    def _pass(self, start: int = 0) -> Iterator[NumpyBatch]:
        dataset = self._dataset.skip(start) if start else self._dataset
        for place, element in enumerate(dataset.as_numpy_iterator(), start):
            batch = self._batch_of(element)
            self._rows_seen[place] = batch.rows
            yield batch
        if not start and not self._rows_seen:
            raise DataError("the tf.data.Dataset has no rows")
        self._seen_whole |= not start


class PyDatasetAdapter(DataAdapter):
    """A `keras.utils.PyDataset`, whose own batches are shuffled, as in `model.fit`."""

    def __init__(self, cached: CachedModel, dataset: Any, config: Config) -> None:
        super().__init__(cached, config)
        self._dataset = dataset
        self._length: int = dataset.num_batches or 0
        self.is_infinite = dataset.num_batches is None
        if not self._length and not self.is_infinite:
            raise DataError("the PyDataset has no batches")
        self._rows_seen: dict[int, int] = {}

    @property
    def rows(self) -> int:  # type: ignore[override]
        """The rows, taking unread batches other than the last to be as long as the first."""
        seen = self._rows_seen
        if self.is_infinite or len(seen) == self._length:
            return sum(seen.values())
        first, _ = (seen.get(at) or self._read(at).rows for at in (0, self._length - 1))
        return sum(seen.values()) + first * (self._length - len(seen))

    def for_checking(self) -> Iterator[NumpyBatch]:
        return islice(self._checked(self._pass()), self._length or 1)

    def for_training(self) -> Iterator[NumpyBatch]:
        if self.is_infinite or self._fixed_size:
            return super().for_training()
        singles = batches(self._length, replace(self._settings, batch_size=1))
        return self._in_epochs(int(place) for (place,) in singles)

    def _pass(self, start: int = 0) -> Iterator[NumpyBatch]:
        return self._in_epochs(count(start) if self.is_infinite else range(start, self._length))

    def _in_epochs(self, places: Iterable[int]) -> Iterator[NumpyBatch]:
        for step, place in enumerate(places):
            if step == 0 or (self._length and step % self._length == 0):
                getattr(self._dataset, "on_epoch_begin", lambda: None)()
            yield self._read(place)
            if self._length and (step + 1) % self._length == 0:
                self._dataset.on_epoch_end()

    def _read(self, place: int) -> NumpyBatch:
        element = self._dataset[place]
        batch = self._batch_of(tuple(element) if isinstance(element, list) else element)
        self._rows_seen[place] = batch.rows
        return batch


def _is_batched(dataset: Any, model: Any) -> bool:
    """Whether all parts of an element have a first axis, and agree on its length.

    An element whose x is just what the model takes for one row is no batch.
    """
    element = dataset.element_spec
    shapes = [spec.shape for spec in keras.tree.flatten(element)]
    x = keras.tree.flatten(element[0] if isinstance(element, tuple) else element)
    inputs: list[Any] = getattr(model, "inputs", None) or []
    if len(inputs) == len(x) == 1:
        row, shape = tuple(inputs[0].shape[1:]), x[0].shape
        if shape.rank is not None and fits(tuple(shape), row):
            return False
    lengths = {shape[0] if shape.rank else 0 for shape in shapes if shape.rank is not None}
    return 0 not in lengths and len(lengths - {None}) <= 1
