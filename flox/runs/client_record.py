"""The file in which a run keeps its client's record, such as the encoding of a table."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from flox.core.files.atomic import write_atomically
from flox.runs.formats import CLIENT_FORMAT, read_versioned, versioned, writing_to

CLIENT_RECORD = "client_record.json"


def read_client_record(folder: Path) -> dict[str, Any] | None:
    if not os.path.lexists(path := folder / CLIENT_RECORD):
        return None
    return dict(read_versioned(path, CLIENT_FORMAT, {"record": dict})["record"])


def write_client_record(folder: Path, record: dict[str, Any]) -> None:
    with writing_to(folder):
        content = versioned({"record": record}, CLIENT_FORMAT)
        write_atomically(folder / CLIENT_RECORD, [content], durable=True)
