"""Programs that the rig starts, and stops with all that they started."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

PATIENCE = 120.0


class Program:
    """Runs in a session of its own, by which we know even the children that it has orphaned."""

    def __init__(self, command, *, environment, log, **options):
        self.log = log
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
        self.pid = self._process.pid
        self._sessions = {self.pid}

    def wait_until(self, condition):
        """Wait for `condition()`. If the program ends or hangs first, raise with its output."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self._process.args[0]} failed:\n{self.log.read_text()}")
            time.sleep(0.05)

    def processes(self):
        if self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(self._process.pid).children(recursive=True)
                self._sessions |= {_session_of(child) for child in children} - {None}
        return [each for each in psutil.process_iter() if _session_of(each) in self._sessions]

    def stop(self):
        # SIGTERM comes first so that multiprocessing's trackers live to unlink their semaphores.
        self._signal_all(signal.SIGTERM)
        deadline = time.monotonic() + 5
        while self.processes():
            if time.monotonic() > deadline:
                self._signal_all(signal.SIGKILL)
            time.sleep(0.05)
        self._process.wait()
        self._sessions.clear()

    def _signal_all(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def _session_of(process):
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        if process.status() != psutil.STATUS_ZOMBIE:
            return os.getsid(process.pid)
    return None
