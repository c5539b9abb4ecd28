"""A small process that cleans up after this one, even after `kill -9`.

It reads from a pipe which process groups, folders and batch jobs its owner has. Once the owner is
gone, it kills, removes and cancels those that are still listed. Run as a script, this file is that
process, so it imports nothing of flox. If it is killed too, see `temporary.py`.
"""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

#: Seconds between the touches that show other machines that a folder's owner lives.
_HEARTBEAT = 30.0
#: Seconds between checks that the owner lives, in case a fork of it keeps the pipe open.
_OWNER_CHECK = 0.5
_EXIT_PATIENCE = 5.0


class CleanupProcess:
    """The owner's handle on the process, which starts when it is first needed. Thread-safe."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._has_jobs = False
        self._lock = threading.Lock()
        _instances.add(self)

    def watch_folder(self, folder: os.PathLike[str]) -> None:
        self._send(f"folder {os.fsencode(folder).hex()}")

    def watch_group(self, leader: int) -> None:
        self._send(f"group {leader}")

    def forget_group(self, leader: int) -> None:
        self._send(f"forget {leader}")

    def watch_jobs(self, provider: object, job_ids: list[object]) -> None:
        """Replace the list of jobs that are to be cancelled through a Parsl `provider`."""
        import cloudpickle

        # A provider that holds a connection cannot be pickled. Its jobs end by themselves later.
        with suppress(Exception):
            jobs = job_ids and (sys.path, cloudpickle.dumps(provider), job_ids)
            self._send(f"jobs {pickle.dumps(jobs).hex() if jobs else ''}")
            self._has_jobs = bool(job_ids)

    def close(self) -> None:
        """Have the process clean up what is still listed, and end."""
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            try:
                process.communicate(timeout=_EXIT_PATIENCE)
            except subprocess.TimeoutExpired:
                if not self._has_jobs:  # Someone has stopped it. Only a scheduler takes so long.
                    process.kill()
                    process.wait()

    def _send(self, line: str) -> None:
        with self._lock:
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    start_new_session=True,  # What kills the owner's group must spare it.
                )
            assert self._process.stdin is not None
            unsent = f"{line}\n".encode()
            with suppress(OSError):  # Losing this process is no reason to stop a run.
                while unsent:
                    unsent = unsent[self._process.stdin.write(unsent) :]


def kill_group(leader: int) -> None:
    """Kill a process that leads its own group, and all that it started."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def lock_file_of(folder: Path) -> Path:
    """The file that marks a folder as flox's. It is made before the folder and removed after it."""
    return folder.with_name(f".{folder.name}.lock")


def remove_folder(folder: Path) -> None:
    for _ in range(2):  # A dying worker may have been creating a file.
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        for semaphore in Path("/dev/shm").glob(f"sem.{folder.name}-*"):  # Of Parsl's pool.
            semaphore.unlink(missing_ok=True)
    with suppress(OSError):
        if not folder.exists():
            lock_file_of(folder).unlink()


def _disown_after_fork() -> None:
    # A forked child must neither keep its parent's pipe open nor write to it.
    for instance in _instances:
        process, instance._process, instance._lock = instance._process, None, threading.Lock()
        if process is not None and process.stdin is not None:
            process.stdin.close()
            process.returncode = 0


class _Resources:
    """What the owner has listed, as the clean-up process keeps it."""

    def __init__(self) -> None:
        self._folders: list[Path] = []
        self._groups: set[int] = set()
        self._pickled_jobs = b""

    def read_list(self) -> None:
        for line in os.fdopen(0, closefd=False):  # Not sys.stdin, whose lock would block the exit.
            match line.split() if line.endswith("\n") else None:  # Its owner may die in mid-line.
                case ["folder", path]:
                    self._folders.append(Path(os.fsdecode(bytes.fromhex(path))))
                case ["group", leader]:
                    self._groups.add(int(leader))
                case ["forget", leader]:
                    self._groups.discard(int(leader))
                case ["jobs", *jobs]:
                    self._pickled_jobs = bytes.fromhex("".join(jobs))

    def touch_folders(self) -> None:
        while True:
            time.sleep(_HEARTBEAT)
            for folder in self._folders:
                with suppress(OSError):
                    os.utime(lock_file_of(folder))

    def release(self) -> None:
        for group in list(self._groups):
            kill_group(group)
        for folder in self._folders:  # In threads, so that a hung disk leaves no job running.
            threading.Thread(target=remove_folder, args=[folder]).start()
        if self._pickled_jobs:
            site.main()  # Put off until now, to start quickly.
            sys.path[:], provider, job_ids = pickle.loads(self._pickled_jobs)
            pickle.loads(provider).cancel(job_ids)


def _main() -> None:
    # A scheduler or a shutdown signals every process, and the owner may die of it.
    for name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):  # Not SIG_IGN, which scancel would inherit.
            signal.signal(getattr(signal, name), lambda *_: None)
    resources, owner = _Resources(), os.getppid()
    threading.Thread(target=resources.touch_folders, daemon=True).start()
    reader = threading.Thread(target=resources.read_list, daemon=True)
    reader.start()
    while reader.is_alive() and os.getppid() == owner:
        reader.join(_OWNER_CHECK)
    reader.join(_OWNER_CHECK)  # For the owner's last lines.
    resources.release()


_instances: weakref.WeakSet[CleanupProcess] = weakref.WeakSet()

if __name__ == "__main__":
    _main()
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
