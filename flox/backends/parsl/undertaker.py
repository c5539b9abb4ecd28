"""A tiny process that cancels the jobs of a controller that was killed.

Each line on its standard input is a pickled provider with its open jobs. When the controller is
gone, the last line counts. Run as a script, this file is that process.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import subprocess
import sys
from contextlib import suppress


class Undertaker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", __file__, str(os.getpid()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # What kills the controller's group must spare it.
        )

    def entrust(self, provider: object, job_ids: list[object]) -> None:
        import cloudpickle

        assert self._process.stdin is not None
        # A provider that holds a connection cannot be pickled. Its jobs end by themselves later.
        with suppress(Exception):
            line = cloudpickle.dumps((provider, job_ids)).hex() if job_ids else ""
            self._process.stdin.write(f"{line}\n".encode())
            self._process.stdin.flush()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def _serve(controller: int) -> None:
    # A scheduler or a shutdown signals every process, and the controller may die of it.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # Not SIG_IGN, which scancel would inherit.
    last, unfinished = b"", b""
    while True:
        if select.select([0], [], [], 0.5)[0]:
            if not (received := os.read(0, 2**16)):
                break
            *_, last, unfinished = [last, *(unfinished + received).split(b"\n")]
        elif os.getppid() != controller:  # A child that it forked may keep the pipe open.
            break
    if last:
        provider, job_ids = pickle.loads(bytes.fromhex(last.decode()))
        provider.cancel(job_ids)


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    _serve(int(sys.argv[1]))
