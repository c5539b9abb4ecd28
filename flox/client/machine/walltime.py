"""When the job that this process runs in will end, and whether a task still fits into it."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import time
from dataclasses import dataclass

#: The job script sets this from the provider's walltime, in seconds since the epoch.
PLANNED_END_VARIABLE = "FLOX_JOB_END"

# A task may take longer than last time, and its update has to leave the node.
_MARGIN_FACTOR = 1.2
_MARGIN_SECONDS = 5.0
#: With this share of its time left, a job is as good as a new one.
_AS_GOOD_AS_NEW = 0.8


@dataclass(frozen=True)
class Walltime:
    """The time that a job has for tasks, by its node's clock."""

    start: float
    end: float

    def is_too_late_for(self, expected_seconds: float) -> bool:
        """Whether a task had better wait for a new job. One that fits no job gets a young one."""
        needed = expected_seconds * _MARGIN_FACTOR + _MARGIN_SECONDS
        return self.end - time.time() < min(needed, (self.end - self.start) * _AS_GOOD_AS_NEW)


def job_end() -> float | None:
    """When the job ends. Slurm is asked first, as it may have granted another time than asked."""
    planned = os.environ.get(PLANNED_END_VARIABLE, "")
    if not planned.isdecimal():
        return None
    return _slurm_job_end() or float(planned)


@functools.cache
def own_job_end() -> float | None:
    """When this process's job ends, even if flox did not submit it, as at a Globus endpoint."""
    return job_end() or _slurm_job_end()


def seconds_in(text: str) -> int | None:
    """The length of "[[days-]hours:]minutes:seconds". None for anything else, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())
    if match is None:
        return None
    days, hours, minutes, seconds = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def _slurm_job_end() -> float | None:
    if (granted := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():  # Not in Slurm 22.05.
        return float(granted)
    if "SLURM_JOB_ID" not in os.environ:
        return None
    query = ["squeue", "--noheader", "--format=%L", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    try:
        left = seconds_in(subprocess.run(query, capture_output=True, text=True, timeout=10).stdout)
    except (OSError, subprocess.SubprocessError):
        return None
    return None if left is None else time.time() + left
