"""Numbers as words, against exact arithmetic, and the masks against AES itself."""

from fractions import Fraction

import numpy as np
import pytest
from Crypto.Cipher import AES
from hypothesis import given
from hypothesis import strategies as st

from flox.secure import named_numbers, words
from flox.secure.masks import add_masks, add_masks_in_parallel

SIZED = st.floats(1e-25, 1e40) | st.floats(-1e40, -1e-25) | st.just(0.0)


@given(st.lists(SIZED, min_size=1, max_size=20))
def test_a_sum_of_floats_is_rounded_only_once(numbers):
    total = words.as_limbs(np.array(numbers)).sum(0)
    assert words.from_limbs(total, whole=False).item() == float(sum(map(Fraction, numbers)))


@given(st.lists(st.integers(-(2**58), 2**58), min_size=1, max_size=20))
def test_a_sum_of_whole_numbers_is_exact(numbers):
    assert words.from_limbs(words.as_limbs(np.array(numbers)).sum(0), whole=True) == sum(numbers)


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=80)


@given(st.lists(st.dictionaries(NAMES | st.sampled_from("abc"), SIZED, max_size=20), max_size=5))
def test_named_numbers_come_back_as_their_sums(sites):
    entries = sum(named_numbers.as_table(site, 5, "")[1] for site in sites)
    cells = named_numbers.cells_for(entries)
    total = sum(named_numbers.as_table(site, cells, "salt")[0] for site in [{}, *sites])
    assert named_numbers.from_table(total, "salt") == {
        name: (sum(Fraction(s[name]) for s in sites if name in s), sum(name in s for s in sites))
        for site in sites
        for name in site
    }


def test_a_table_that_is_too_small_gives_nothing_rather_than_a_part():
    table, _ = named_numbers.as_table({str(n): n for n in range(300)}, 160, "salt")
    assert named_numbers.from_table(table, "salt") is None


@pytest.mark.parametrize("add", [add_masks, add_masks_in_parallel])
def test_a_mask_is_one_unbroken_aes_stream(add):
    key, vector = bytes(range(16)), np.ones(2_200_001, np.int64)
    add(vector, [(key, -1)])
    stream = AES.new(key, AES.MODE_CTR, nonce=b"").encrypt(bytes(vector.nbytes))
    assert (vector == 1 - np.frombuffer(stream, "<i8")).all()
