"""File systems that a test may fill. They exist only for one command and its children."""

import os
import shlex
import subprocess

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def with_small_disks(command, megabytes):
    """`command`, with a new tmpfs of the given size over each folder in `megabytes`."""
    mounts = [
        shlex.join(["mount", "-t", "tmpfs", "-o", f"size={size}m", "tmpfs", os.fspath(folder)])
        for folder, size in megabytes.items()
    ]
    try:
        subprocess.run([*_UNSHARE, "sh", "-c", mounts[0]], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this user may not mount a file system in a namespace of its own")
    return [*_UNSHARE, "sh", "-c", " && ".join([*mounts, f"exec {shlex.join(command)}"])]
