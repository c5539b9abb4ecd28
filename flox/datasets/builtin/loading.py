"""An endpoint's share of a data set that Keras, torchvision or scikit-learn provides.

The first task on a machine has the library decode the set, and saves it shuffled as .npy files.
Later ones read their rows from those, and import no library.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from flox.core.config import Config
from flox.core.errors import DataError, SettingsError
from flox.core.files.atomic import draft_of, remove_abandoned_drafts
from flox.core.seeds import derive_seed
from flox.core.weights import Array
from flox.datasets.builtin.catalog import REGRESSIONS, TABULAR, BuiltInSet, find_set
from flox.datasets.builtin.libraries import BUNDLED, LabelledRows

_FORMAT_FOLDER = "v1"
_HELD_OUT = 0.2


def load_share(config: Config) -> LabelledRows:
    """The rows of `dataset_name` that fall to `endpoint_index`, as arrays of the caller's own."""
    dataset = find_set(config.get("dataset_name"))
    split = config.get("split", "train")
    if split not in ("train", "test"):
        raise SettingsError(f"split must be 'train' or 'test', not {split!r}")
    path_dir = Path(config["path_dir"]).expanduser() if config.get("path_dir") else None
    x, y = _read(_decoded(dataset, path_dir), split)

    index, count = config.get("endpoint_index", 0), config.get("endpoint_count", 1)
    if count > len(y):
        raise DataError(f"{dataset} has {len(y)} {split} rows, too few for {count} endpoints")
    rows = slice(len(y) * index // count, len(y) * (index + 1) // count)
    # Images are stored as bytes, which take a quarter of the room.
    share = np.divide(x[rows], 255, dtype=np.float32) if x.dtype == np.uint8 else np.array(x[rows])
    return np.asarray(share), np.array(y[rows])


def _decoded(dataset: BuiltInSet, path_dir: Path | None) -> Path:
    """The folder of the set's .npy files, which are made if they are missing."""
    cache = Path(os.environ.get("FLOX_STATE_DIR") or "~/.flox").expanduser() / "cache" / "datasets"
    place = Path(_FORMAT_FOLDER, dataset.library.name, dataset.name)
    if path_dir and (path_dir / "flox-datasets" / place).is_dir():
        return path_dir / "flox-datasets" / place
    # A data folder that a whole cluster shares is often read-only.
    folder = (path_dir / "flox-datasets" if path_dir and _can_write(path_dir) else cache) / place
    if not folder.is_dir():
        downloads = dataset.library.download_folder(path_dir, cache)
        lock = downloads / f".flox-{dataset.name}.lock"
        with nullcontext() if dataset.name in BUNDLED else _one_at_a_time(lock):
            if not folder.is_dir():
                _write(_prepared(dataset, downloads), folder)
    return folder


def _prepared(dataset: BuiltInSet, downloads: Path) -> dict[str, Array]:
    train, test = dataset.load(downloads)
    train = _shuffled(train)
    if test is None:
        cut = round(len(train[1]) * _HELD_OUT)
        train, test = (train[0][cut:], train[1][cut:]), (train[0][:cut], train[1][:cut])
    (x_train, y_train), (x_test, y_test) = train, _shuffled(test)

    if dataset.name in TABULAR:
        mean, deviation = x_train.mean(0, np.float64), x_train.std(0, np.float64)
        deviation[deviation == 0] = 1
        x_train, x_test = (((x - mean) / deviation).astype(np.float32) for x in (x_train, x_test))
    if dataset.name in REGRESSIONS:
        y_train, y_test = (y.astype(np.float32) for y in (y_train, y_test))
    else:
        y_train, y_test = (y.reshape(-1).astype(np.int64) for y in (y_train, y_test))
    return {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}


def _shuffled(examples: LabelledRows) -> LabelledRows:
    # RandomState, unlike Generator, gives the same numbers in every version of NumPy.
    x, y = examples
    order = np.random.RandomState(derive_seed("built-in data set")).permutation(len(y))
    return np.ascontiguousarray(x[order]), y[order]


def _write(arrays: dict[str, Array], folder: Path) -> None:
    remove_abandoned_drafts(folder.parent)
    draft = draft_of(folder)
    try:
        draft.mkdir(parents=True)
        for name, array in arrays.items():
            np.save(draft / name, array, allow_pickle=False)
        draft.rename(folder)
    except OSError as error:
        if not folder.is_dir():  # Where nothing can be locked, another worker may have been first.
            raise DataError(
                f"cannot save the data set in {folder}: {error.strerror or error}. "
                "Set path_dir to a folder that can take it"
            ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _read(folder: Path, split: str) -> LabelledRows:
    try:
        x, y = (np.load(folder / f"{part}_{split}.npy", mmap_mode="r") for part in "xy")
    except (OSError, ValueError, EOFError) as error:
        raise DataError(
            f"the saved data set in {folder} cannot be read: {error}. "
            "Delete that folder, and it is made again"
        ) from None
    return x, y


def _can_write(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


@contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    """Hold a lock, as the libraries download to the final name and others would read half."""
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # A read-only folder takes no download either.
                lock.parent.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held.enter_context(lock.open("a")), fcntl.LOCK_EX)
        yield
