"""A statistic's arrays as words. Their names and shapes may tell of the data, and are masked."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from flox.core.errors import WeightsError
from flox.core.weights import Array, Weights, is_integral
from flox.secure.named_numbers import NamedSum
from flox.secure.words import LIMBS, WORD, as_limbs, check_range, from_limbs


def as_words(
    arrays: Weights, labels: Mapping[str, Any], *, has_counts: bool
) -> tuple[dict[str, float], Array]:
    """Named numbers that describe the arrays, and the words of their values.

    With `has_counts`, an array of whole numbers is one at every site, and takes a word a value.
    """
    named, parts = {}, [np.zeros(0, WORD)]
    for name, array in sorted(arrays.items()):
        check_range(name, array)
        width = 1 if has_counts and is_integral(array) else LIMBS
        named[json.dumps([name, array.shape, width, labels.get(name)])] = float(
            not is_integral(array)
        )
        parts.append((array.astype(WORD) if width == 1 else as_limbs(array)).reshape(-1))
    return named, np.concatenate(parts)


def from_words(named: Mapping[str, NamedSum], words: Array, sites: int) -> Weights:
    """The sums of the arrays. Raises `WeightsError` unless all sites described them alike."""
    arrays, start = {}, 0
    try:
        slots = sorted(
            ((json.loads(text), each) for text, each in named.items()), key=lambda s: s[0][0]
        )
        for (name, shape, width, _), (floats, count) in slots:
            if count != sites:
                raise WeightsError(
                    f"only {count} of {sites} sites have {name!r:.200} with one shape and labels"
                )
            part = words[start : (start := start + math.prod(shape) * width)]
            summed = part.copy() if width == 1 else from_limbs(part, whole=not floats)
            arrays[name] = summed.reshape(shape)
    except WeightsError:
        raise
    except (IndexError, KeyError, OverflowError, TypeError, ValueError):
        raise WeightsError("the masked sum does not hold the arrays that it describes") from None
    return arrays
