"""Numbers under names that differ from site to site, such as metrics, in words that can be summed.

The words are an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011): each entry is
added to a few cells, and the sum is read by taking out, one by one, the entries that have a cell to
themselves. So the names are masked along with the numbers.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from flox.core.weights import Array
from flox.secure.words import LIMB_BITS, LIMBS, WORD, as_limbs, check_range, exact_number

_CELLS_PER_ENTRY = 5
#: An entry's key has the digest of its name, its number among that name's entries, and some text.
_DIGEST_BYTES, _NUMBER_BYTES, _TEXT_BYTES = 10, 2, 30
_LIMB_BYTES = LIMB_BITS // 8
_KEY_WORDS = (_DIGEST_BYTES + _NUMBER_BYTES + _TEXT_BYTES) // _LIMB_BYTES
#: A cell has the number of entries in it, and the sums of their checks, keys and values.
CELL_WORDS = 2 + _KEY_WORDS + LIMBS


class NamedSum(NamedTuple):
    total: Fraction
    #: How many sites have this name.
    sites: int


def cells_for(entries: int) -> int:
    """A size of table that nearly always holds so many entries."""
    return _CELLS_PER_ENTRY * (entries // 3 + 32)


def as_table(numbers: Mapping[str, float], cells: int, salt: str) -> tuple[Array, int]:
    """The table, and the number of its entries. A long name takes several."""
    table, entries = np.zeros((cells, CELL_WORDS), WORD), 0
    check_range("the result", values := np.array(list(numbers.values()), float))
    for name, limbs in zip(numbers, as_limbs(values), strict=True):
        for key in _keys_of(name):
            check, places = _hashed(key, cells, salt)
            table[places] += np.array([1, check, *_as_words(key), *limbs], WORD)
            entries += 1
    return table, entries


def from_table(table: Array, salt: str) -> dict[str, NamedSum] | None:
    """What a sum of tables holds, or None if it was too small for that."""
    table, pending = table.copy(), list(range(len(table)))
    pieces: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
    sums = {}
    for _ in range(len(table) * (_CELLS_PER_ENTRY + 1)):  # A site's false table could go round.
        if not pending:
            break
        cell = table[pending.pop()].copy()
        if (key := _only_key(cell)) is None:
            continue
        check, places = _hashed(key, len(table), salt)
        if check * int(cell[0]) == cell[1]:
            name, text = key[:_DIGEST_BYTES], key[_DIGEST_BYTES:]
            pieces[name][text[:_NUMBER_BYTES]] = text[_NUMBER_BYTES:]
            sums[name] = NamedSum(exact_number(cell[-LIMBS:]), int(cell[0]))
            table[places] -= cell
            pending += places
    if table.any():
        return None
    texts = (b"".join(text for _, text in sorted(each.items())) for each in pieces.values())
    names = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    return dict(sorted(zip(names, sums.values(), strict=True)))


def _keys_of(name: str) -> Iterator[bytes]:
    text = name.encode()
    digest = hashlib.sha256(text).digest()[:_DIGEST_BYTES]
    for number, start in enumerate(range(0, len(text), _TEXT_BYTES)):
        piece = text[start : start + _TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        yield digest + number.to_bytes(_NUMBER_BYTES, "big") + piece


def _hashed(key: bytes, cells: int, salt: str) -> tuple[int, list[int]]:
    """A key's check, and its cell in each part of the table."""
    stream = hashlib.shake_128(salt.encode() + key).digest(_LIMB_BYTES * (1 + _CELLS_PER_ENTRY))
    (check, *draws), part = _as_words(stream), cells // _CELLS_PER_ENTRY
    return check, [number * part + draw % part for number, draw in enumerate(draws)]


def _as_words(content: bytes) -> list[int]:
    starts = range(0, len(content), _LIMB_BYTES)
    return [int.from_bytes(content[start : start + _LIMB_BYTES], "big") for start in starts]


def _only_key(cell: Array) -> bytes | None:
    """The key, if the cell could hold nothing but some sites' entries for one."""
    if cell[0] <= 0:
        return None
    words, rests = np.divmod(cell[2:-LIMBS], cell[0])
    if rests.any() or (words >> LIMB_BITS).any():
        return None
    return b"".join(word.to_bytes(_LIMB_BYTES, "big") for word in words.tolist())
