"""Getting arrays out of each library's `datasets` module."""

from __future__ import annotations

import os
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeAlias

import numpy as np

from flox.core.weights import Array

LabelledRows: TypeAlias = tuple[Array, Array]
#: The training examples, and the test examples if the set has any.
Splits: TypeAlias = tuple[LabelledRows, LabelledRows | None]

#: These are installed with scikit-learn, and need no download.
BUNDLED = ("digits", "iris", "wine", "breast_cancer", "diabetes", "linnerud")
_VOCABULARY = 10_000
_TEXT_LENGTH = 200


class DatasetLibrary(Protocol):
    """A library that downloads and decodes data sets."""

    name: str
    #: What to give `pip install`.
    requirement: str
    sets: tuple[str, ...]

    def download_folder(self, path_dir: Path | None, cache: Path) -> Path:
        """Where the library's own files are, found without importing it."""

    def load(self, datasets: ModuleType, name: str, downloads: Path) -> Splits:
        """The set's arrays. Only images that span 0 to 255 come as uint8. Classes count from 0."""


class SklearnSets(DatasetLibrary):
    name = "sklearn"
    requirement = "scikit-learn"
    sets = (*BUNDLED, "california_housing", "covtype", "olivetti_faces")

    def download_folder(self, path_dir: Path | None, cache: Path) -> Path:
        return path_dir or _folder_in("SCIKIT_LEARN_DATA", "~/scikit_learn_data")

    def load(self, datasets: ModuleType, name: str, downloads: Path) -> Splits:
        if name in BUNDLED:
            x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        else:
            x, y = getattr(datasets, f"fetch_{name}")(data_home=str(downloads), return_X_y=True)
        if name == "digits":
            x = (x / 16).astype(np.float32)
        return (x, y - 1 if name == "covtype" else y), None


class TorchvisionSets(DatasetLibrary):
    name = "torchvision"
    requirement = "torchvision"
    _grey = ("MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST", "USPS")
    sets = (*_grey, "CIFAR10", "CIFAR100", "SVHN", "STL10")

    def download_folder(self, path_dir: Path | None, cache: Path) -> Path:
        return path_dir or cache / self.name

    def load(self, datasets: ModuleType, name: str, downloads: Path) -> Splits:
        train, test = (self._split(datasets, name, downloads, split) for split in ("train", "test"))
        return train, test

    def _split(self, datasets: ModuleType, name: str, downloads: Path, split: str) -> LabelledRows:
        """The images as `ToTensor` would lay them out, taken in bulk and not one by one."""
        build = getattr(datasets, name)
        if name in ("SVHN", "STL10"):
            dataset = build(str(downloads), split=split, download=True)
            return dataset.data, dataset.labels
        options = {"split": "balanced"} if name == "EMNIST" else {}
        dataset = build(str(downloads), train=split == "train", download=True, **options)
        x, y = np.asarray(dataset.data), np.asarray(dataset.targets)
        channels_first = x[:, np.newaxis] if x.ndim == 3 else x.transpose(0, 3, 1, 2)
        return channels_first, y[:, 0] if name == "QMNIST" else y


class KerasSets(DatasetLibrary):
    name = "keras"
    requirement = "keras tensorflow"
    _texts = ("imdb", "reuters")
    _images = ("mnist", "fashion_mnist", "cifar10", "cifar100")
    sets = (*_images, "california_housing", "boston_housing", *_texts)

    def download_folder(self, path_dir: Path | None, cache: Path) -> Path:
        # Its loaders take no folder, and it reads the variable only once, when it is imported.
        return _folder_in("KERAS_HOME", "~/.keras") / "datasets"

    def load(self, datasets: ModuleType, name: str, downloads: Path) -> Splits:
        load_data = getattr(datasets, name).load_data
        if name not in self._texts:
            train, test = load_data()
            return train, test
        train, test = load_data(num_words=_VOCABULARY)
        return (_padded(train[0]), train[1]), (_padded(test[0]), test[1])


def _padded(texts: Array) -> Array:
    """The end of each text, with zeros in front of a short one."""
    rows = np.zeros((len(texts), _TEXT_LENGTH), np.int32)
    for row, words in zip(rows, texts, strict=True):
        kept = words[-_TEXT_LENGTH:]
        row[_TEXT_LENGTH - len(kept) :] = kept
    return rows


def _folder_in(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()
