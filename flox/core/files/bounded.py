"""Reading files and JSON that may be damaged, in bounded time and memory."""

from __future__ import annotations

import errno
import json
import os
import stat
from pathlib import Path
from typing import Any, BinaryIO

#: As for a header in the safetensors library.
MAX_JSON_BYTES = 100_000_000
#: Parsed, a value may take thirty times the memory of its text.
MAX_JSON_VALUES = 5_000_000


def open_regular(path: Path) -> BinaryIO:
    """A pipe or a device in a file's place would never end."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # noqa: PTH116  (quicker)
        raise OSError(errno.EINVAL, "Not a regular file", str(path))
    return path.open("rb")


def check_json_size(text: bytes) -> None:
    """Raise `ValueError` for more than `parse_json` takes. Writers call it, so that all loads."""
    if len(text) > MAX_JSON_BYTES:
        raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes of JSON")
    if len(text) > MAX_JSON_VALUES and sum(map(text.count, b",:[{")) > MAX_JSON_VALUES:
        raise ValueError(f"it is over the limit of {MAX_JSON_VALUES:,} JSON values")


def parse_json(text: bytes) -> Any:
    """Whatever is wrong with `text` raises `ValueError`."""
    check_json_size(text)
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: Path) -> Any:
    with open_regular(path) as file:
        return parse_json(file.read(min(os.fstat(file.fileno()).st_size, MAX_JSON_BYTES + 1)))
