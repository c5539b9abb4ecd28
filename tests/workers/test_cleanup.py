"""One process removes the folders, kills the processes and cancels the jobs of a dead owner."""

import os
import signal
import subprocess
import sys

import pytest

from tests.rigs.processes import is_gone, wait_until, write_script

OWNER = """
    import ctypes, os, pathlib, signal, subprocess, sys
    from flox.workers.cleanup import CleanupProcess

    class Provider:
        padding = "x" * 200_000  # More than a pipe holds.

        def cancel(self, job_ids):
            import numpy  # As a provider imports Parsl, from site-packages.

            pathlib.Path("draft").write_text(" ".join(job_ids))
            pathlib.Path("draft").rename("cancelled")

    cleanup, folder = CleanupProcess(), pathlib.Path("folder").absolute()
    cleanup.watch_folder(folder)
    folder.mkdir()
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    cleanup.watch_group(worker.pid)
    cleanup.watch_jobs(Provider(), ["1", "2"])
    cleanup.watch_jobs(Provider(), ["2", "3"])
    fork = {"none": lambda: -1, "python": os.fork, "c": ctypes.PyDLL(None).fork}[sys.argv[1]]
    if fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print(worker.pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
    """


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize("surviving_fork", ["none", "python", "c"])
def test_a_killed_owner_leaves_nothing(tmp_path, surviving_fork):
    command = [*write_script(tmp_path, OWNER), surviving_fork]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as owner:
        worker = int(owner.stdout.readline())
        try:
            wait_until(lambda: is_gone(worker))
        finally:
            if not is_gone(worker):
                os.kill(worker, signal.SIGKILL)
        wait_until((tmp_path / "cancelled").exists)
        wait_until(lambda: not (tmp_path / "folder").exists())
    assert (tmp_path / "cancelled").read_text() == "2 3"
