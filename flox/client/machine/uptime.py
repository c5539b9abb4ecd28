"""How long the Globus user endpoint that owns this worker has been running."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path


def user_endpoint_uptime() -> float | None:
    """Seconds since it wrote `endpoint.json`, as it does at each start. None if that is unseen."""
    with suppress(OSError):
        # PBS and Kubernetes do not pass the variable on, but tasks run in a folder of its folder.
        folder = os.environ.get("GLOBUS_COMPUTE_ENDPOINT_DIR") or Path.cwd().parent
        return time.time() - Path(folder, "endpoint.json").stat().st_mtime
    return None
