"""What flox can learn from Slurm that Parsl's provider does not pass on."""

from __future__ import annotations

import os
import re
import shlex
from functools import partial
from typing import Any

from parsl.utils import execute_wait

from flox.backends.parsl.jobs.scheduler import JobStatus, Scheduler
from flox.backends.parsl.jobs.script import JobScript
from flox.core.errors import BackendError
from flox.workers.cleanup import CleanupProcess

_QUEUED = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"}
_INTERRUPTED = {"CANCELLED", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = {"COMPLETED", "FAILED", "TIMEOUT", "DEADLINE", "OUT_OF_MEMORY", "REVOKED", "UNKNOWN"}
#: By default Slurm accepts a job that breaks a limit, and leaves it in the queue for ever.
_NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|Invalid(Account|QOS)|.*Max\w*PerJob.*"
)
#: The grant of the job that the controller runs in, which sbatch would pass on to a new one.
_INHERITED = re.compile(r"(SLURM|SRUN)_(CPUS_PER_TASK|TRES_PER_TASK|MEM_PER_\w+|CPU_BIND\w*)")
_NO_OUTPUT = "#SBATCH --output=/dev/null\n#SBATCH --error=/dev/null\n"


class SlurmScheduler(Scheduler):
    def __init__(
        self, provider: Any, script: JobScript, label: str, cleanup: CleanupProcess
    ) -> None:
        super().__init__(provider, script, label, cleanup)
        if inherited := [name for name in os.environ if _INHERITED.fullmatch(name)]:
            provider.execute_wait = partial(_execute_without, inherited, provider.cmd_timeout)
        self._output_kept = True

    def poll(self) -> dict[str, JobStatus]:
        """Also turn off the output of later jobs, if one failed because it could not write it."""
        statuses = super().poll()
        for job, status in statuses.items():
            if self._output_kept and "FAILED" in status.reason and not self._error_files(job):
                self._output_kept = False
                self._provider.scheduler_options += _NO_OUTPUT
                statuses[job] = JobStatus("interrupted", status.reason)
        return statuses

    def error_output(self, job: str) -> str:
        if self._output_kept:
            return super().error_output(job)
        return "the nodes cannot write to shared_dir, so what jobs print is discarded"

    def end_reason(self, job: str) -> str:
        found = re.search(r"\*\*\* JOB \S+ ON \S+ (.*) \*\*\*", self.error_output(job))
        return found[1] if found else ""

    def _query(self, job_ids: list[Any]) -> list[JobStatus]:
        # Parsl asks sacct, which gives no reason, and takes a job that is not yet listed as ended.
        query = ["squeue", "--noheader", "--states=all", "--format=%i|%T|%r"]
        query.append(f"--jobs={','.join(job_ids)}")
        if self._provider.clusters:
            query.append(f"--clusters={self._provider.clusters}")
        code, listing, stderr = self._provider.execute_wait(shlex.join(query))
        if code and "Invalid job id" not in stderr:
            raise BackendError(stderr)
        rows = (line.split("|", 2) for line in listing.splitlines() if line.count("|") >= 2)
        listed = {job_id: (state, reason) for job_id, state, reason in rows}
        return [_status_of(*listed.get(job_id, ("UNKNOWN", "None"))) for job_id in job_ids]


def _status_of(state: str, reason: str) -> JobStatus:
    reason = "" if reason == "None" else reason
    if state in _QUEUED:
        return JobStatus("stuck" if _NEVER_STARTS.fullmatch(reason) else "queued", reason)
    if state in _INTERRUPTED:
        return JobStatus("interrupted", state)
    if state in _ENDED:
        return JobStatus("ended", f"{state}, {reason}" if reason else state)
    return JobStatus("running")


def _execute_without(
    variables: list[str], default_timeout: int, command: str, timeout: int | None = None
) -> tuple[int, str, str]:
    return execute_wait(f"unset {' '.join(variables)}; {command}", timeout or default_timeout)
