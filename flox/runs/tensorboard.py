"""The rounds as a TensorBoard event file.

Every library that writes these brings protobuf and more into the core install, for five small
messages whose field numbers can never change. The tests read the file with TensorBoard itself.
"""

from __future__ import annotations

import functools
import itertools
import struct
import time
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path

from flox.core.files.atomic import write_file
from flox.runs.cells import Row, Value, as_value

_FLOAT32_MAX = 3.4e38


class EventFile:
    """The event file of one call of `run`, which replaces those of earlier calls."""

    def __init__(self, folder: Path) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.flox"

    def rewrite(self, hparams: Mapping[str, object], rows: Iterable[Row]) -> None:
        """Replace the folder's events, so that a round that is run again is there once."""
        self._path.parent.mkdir(exist_ok=True)
        for earlier in self._path.parent.glob("events.out.tfevents.*.flox"):
            earlier.unlink()
        now = time.time()
        opening = [
            _event(now, 0, _bytes(3, b"brain.Event:2")),
            _event(now, 0, _bytes(7, _integer(1, 1))),  # A start: a live TensorBoard begins anew.
            _event(now, 0, _summary([_hparams(hparams)])),
        ]
        whole = (row for row in rows if type(row.get("round")) is int)
        write_file(self._path, itertools.chain(opening, map(_scalars, whole)))

    def append(self, row: Row) -> None:
        write_file(self._path, [_scalars(row)], append=True)


def _scalars(row: Row) -> bytes:
    values = [
        _scalar_heading(name) + struct.pack("<f", value)
        for name, value in row.items()
        if name != "round" and isinstance(value, int | float) and not abs(value) > _FLOAT32_MAX
    ]
    try:
        finished = datetime.fromisoformat(row["finish_timestamp"]).timestamp()
    except (KeyError, TypeError, ValueError):  # A spreadsheet has saved it in its own way.
        finished = time.time()
    return _event(finished, row["round"], _summary(values))


@functools.lru_cache(maxsize=256)
def _scalar_heading(name: str) -> bytes:
    return _bytes(1, name.encode()) + _key(2, 5)


def _hparams(hparams: Mapping[str, object]) -> bytes:
    entries = (
        _bytes(1, _bytes(1, name.encode(errors="replace")) + _bytes(2, _hparam(as_value(value))))
        for name, value in hparams.items()
    )
    plugin = _bytes(1, b"hparams") + _bytes(2, _bytes(3, b"".join(entries)))
    empty_tensor = _bytes(8, _integer(1, 1) + _bytes(2, b"") + _bytes(5, bytes(4)))
    return _bytes(1, b"_hparams_/session_start_info") + _bytes(9, _bytes(1, plugin)) + empty_tensor


def _hparam(value: Value) -> bytes:
    if isinstance(value, bool):
        return _integer(4, value)
    if isinstance(value, int | float) and abs(value) <= _FLOAT32_MAX:
        return _double(2, value)
    return _bytes(3, str(value).encode())


def _summary(values: Iterable[bytes]) -> bytes:
    return _bytes(5, b"".join(_bytes(1, value) for value in values))


def _event(wall_time: float, step: int, content: bytes) -> bytes:
    """An Event message, framed as a TFRecord."""
    message = _double(1, wall_time) + _integer(2, step) + content
    length = struct.pack("<Q", len(message))
    return length + _masked_crc(length) + message + _masked_crc(message)


def _bytes(field: int, value: bytes) -> bytes:
    return _key(field, 2) + _varint(len(value)) + value


def _integer(field: int, value: int) -> bytes:
    return _key(field, 0) + _varint(value)


def _double(field: int, value: float) -> bytes:
    return _key(field, 1) + struct.pack("<d", value)


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC32C = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
