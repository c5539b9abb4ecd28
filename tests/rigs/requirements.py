"""What a test needs of the machine."""

import os
import sys

import pytest


def require(present, what):
    """Skip on a user's machine that lacks `what`. In CI, where nothing may be missing, fail."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def require_flower():
    if sys.version_info < (3, 11):
        pytest.skip("the flower extra needs Python 3.11", allow_module_level=True)
