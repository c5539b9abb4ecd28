"""Whether a person can be asked for a login. This needs no import of the SDK."""

from __future__ import annotations

import sys


def someone_can_answer() -> bool:
    ipython = sys.modules.get("IPython")
    if kernel := getattr(ipython and ipython.get_ipython(), "kernel", None):
        return bool(getattr(kernel, "_allow_stdin", True))  # False in a notebook run as a batch.
    return sys.stdin is not None and sys.stdin.isatty()
