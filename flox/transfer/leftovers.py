"""Clearing an endpoint's cache of what no controller will come back for."""

from __future__ import annotations

import shutil
import time
from contextlib import suppress
from pathlib import Path

DAY = 24 * 3600


def remove_stale_folders(parent: Path, *, seconds: float, start: str = "") -> None:
    """Remove each folder in `parent` that has not been touched for so long, if it can be."""
    for folder in parent.glob(f"{start}*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > seconds:
                shutil.rmtree(folder)
