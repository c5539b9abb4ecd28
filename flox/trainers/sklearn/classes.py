"""A classifier's classes, as the user lists them and as each site's labels spell them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from flox.core.arguments import whole_number
from flox.core.config import as_json
from flox.core.errors import ArrayError, SettingsError
from flox.core.weights import Array
from flox.datasets.classes import one_label_per_row
from flox.datasets.listing import listed
from flox.trainers.arrays import class_numbers, is_numeric

MAX_CLASSES = 100_000


def checked_classes(classes: Any, estimator: Any) -> list[Any] | None:
    """The `classes` argument as a sorted list, as scikit-learn keeps it. None for a regressor."""
    name = type(estimator).__name__
    if not is_classifier(estimator):
        if classes is not None:
            raise SettingsError(f"{name} is a regressor, and takes no classes")
        return None
    if classes is None:
        raise SettingsError(
            f"{name} needs classes, such as range(10), since an endpoint may lack some of them"
        )
    if isinstance(classes, str | bytes) or not isinstance(classes, Iterable):
        return list(range(whole_number("classes", classes, minimum=2, limit=MAX_CLASSES)))
    if isinstance(classes, range):
        whole_number("the number of classes", len(classes), minimum=0, limit=MAX_CLASSES)
    labels = as_json([c.decode() if isinstance(c, bytes) else c for c in classes], "classes")
    is_uniform = any(all(isinstance(c, kind) for c in labels) for kind in (str, int | float))
    if not is_uniform or len(set(labels)) < 2:
        raise SettingsError(f"classes must be two or more numbers, or texts, not {labels!r:.80}")
    whole_number("the number of classes", len(set(labels)), limit=MAX_CLASSES)
    return sorted(set(labels))


def class_weight_by_label(class_weight: Mapping[Any, Any], classes: list[Any]) -> dict[Any, Any]:
    """`class_weight` keyed by the classes themselves, as a federation file's keys are all text."""
    known = {str(c): c for c in classes} | {c: c for c in classes}
    for key in class_weight:
        if key not in known:
            raise SettingsError(f"class_weight has {key!r}, which is not among {_listed(classes)}")
    return {known[key]: weight for key, weight in class_weight.items()}


def class_indices(y: Array, classes: Array) -> Array:
    """Where each row's label is in `classes`."""
    if y.size > len(y):
        return class_numbers(y, len(classes))
    labels = one_label_per_row(_as_text(y) if y.dtype.kind in "ST" else y)
    comparable = is_numeric(labels) if is_numeric(classes) else labels.dtype.kind == "U"
    known = np.isin(labels, classes) if comparable else np.zeros(len(labels), bool)
    if not known.all():
        row = int(known.argmin())
        were_words = classes.dtype == bool and not comparable
        hint = ". In YAML, put yes and no in quotes" if were_words else ""
        raise ArrayError(
            "y",
            f"a label is not among {_listed(classes.tolist())}{hint}",
            f"row {row} is {labels[row].item()!r}",
        )
    return np.searchsorted(classes, labels)


def _as_text(y: Array) -> Array:
    """Labels as Unicode strings. HDF5 and netCDF give them as bytes."""
    if y.dtype.kind == "T":
        return np.array(y.tolist(), str)
    distinct, where = np.unique(y.reshape(-1), return_inverse=True)
    try:
        return np.array([label.decode() for label in distinct.tolist()], str)[where]
    except UnicodeDecodeError as error:
        raise ArrayError(
            "y",
            "the labels are bytes that are not UTF-8 text. "
            "Decode them with their own encoding, as in numpy.char.decode(y, 'latin-1')",
            f"one is {error.object!r}",
        ) from None


def _listed(classes: list[Any]) -> str:
    return f"the classes, {listed(list(map(repr, classes)))}"
