"""What flox puts into a job's script: its own pool command, and lines around `worker_init`."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD
from parsl.providers.base import ExecutionProvider
from zmq.auth import load_certificate

from flox.client.machine.walltime import PLANNED_END_VARIABLE, seconds_in
from flox.client.parsl import pool

# The pause lets the pool clean up: Slurm kills what is left of a job once its script has ended.
_SETUP = """\
trap 'touch {end_file} 2>/dev/null; sleep 0.2' EXIT
{exports}
cd {directory} 2>/dev/null
flox_python_before=$(command -v python3 || true)
{worker_init}
flox_status=$?
if [ $flox_status != 0 ]; then
    echo "flox: worker_init failed with exit code $flox_status" >&2
    exit $flox_status
fi
export FLOX_PYTHON={python}
if [ "$(command -v python3)" != "$flox_python_before" ] || [ ! -x "$FLOX_PYTHON" ]; then
    FLOX_PYTHON=$(command -v python3 || echo python3)
fi
"""


def launch_template(provider: ExecutionProvider, *, keep_logs: bool) -> str:
    """The executor's `launch_cmd`."""
    python = '"$FLOX_PYTHON"' if hasattr(provider, "worker_init") else shlex.quote(sys.executable)
    arguments = DEFAULT_LAUNCH_CMD.split()[1:]
    if not keep_logs:
        arguments.remove("--logdir={logdir}")
    return " ".join([python, "-m", pool.__name__, pool.software(), *arguments])


class JobScript:
    """The command and set-up lines of a job, for an executor that has started."""

    def __init__(self, executor: HighThroughputExecutor, stop_file: Path) -> None:
        self.stop_file = stop_file
        self._command = executor.launch_cmd
        self._worker_init = getattr(executor.provider, "worker_init", "") or ""
        self._directory = Path.cwd()
        self._exports = [f"export {pool.STOP_FILE_VARIABLE}={stop_file}"]
        if executor.cert_dir:  # Not in the command, which anyone on the node could read.
            self._exports.append(f"export {pool.KEYS_VARIABLE}={_keys(Path(executor.cert_dir))}")
        if seconds := seconds_in(str(getattr(executor.provider, "walltime", ""))):
            self._exports.append(f"export {PLANNED_END_VARIABLE}=$(($(date +%s) + {seconds}))")
        else:
            self._exports.append(f"unset {PLANNED_END_VARIABLE}")

    def command(self, job: str) -> str:
        return self._command.format(block_id=job)

    def setup(self, end_file: Path) -> str:
        """The provider's `worker_init` for a job that creates `end_file` when it ends."""
        return _SETUP.format(
            end_file=end_file,
            exports="\n".join(self._exports),
            directory=shlex.quote(str(self._directory)),
            worker_init=self._worker_init.strip() or ":",
            python=shlex.quote(sys.executable),
        )


def _keys(certificates: Path) -> str:
    server, _ = load_certificate(certificates / "server.key")
    public, secret = load_certificate(certificates / "client.key_secret")
    assert secret is not None
    return b" ".join([server, public, secret]).hex()
