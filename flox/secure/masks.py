"""Adding masks to words, modulo 2^64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from flox.core.weights import Array
from flox.secure.words import WORD

#: A block and its mask stay in the processor's cache while all masks are added.
_BLOCK_WORDS = 2**14


def add_masks(words: Array, masks: Sequence[tuple[bytes, int]]) -> None:
    """Add or subtract, by its sign, the AES-CTR stream of each key. No key serves twice."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), sign) for key, sign in masks
    ]
    zeros, buffer = memoryview(bytes(8 * _BLOCK_WORDS)), bytearray(8 * _BLOCK_WORDS + 16)
    for start in range(0, words.size, _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        mask = np.frombuffer(buffer, WORD, block.size)
        for stream, sign in streams:
            stream.update_into(zeros[: block.nbytes], buffer)
            (np.add if sign > 0 else np.subtract)(block, mask, out=block)
