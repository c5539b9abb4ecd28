"""A tiny process that cleans up after this one, even after `kill -9`.

It reads orders from a pipe. When the pipe closes, its owner is gone, so it kills the process
groups and removes the folders that are still listed. Run as a script, this file is that process.
If it is killed too, the next run finds the folders: see `temporary.py`.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

#: Seconds between the touches that show other machines that a folder's owner lives.
_HEARTBEAT = 30.0
_EXIT_PATIENCE = 5.0


class Janitor:
    """Starts on the first order."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        _janitors.add(self)

    def watch_folder(self, folder: os.PathLike[str]) -> None:
        self._order(f"folder {os.fsencode(folder).hex()}")

    def watch_group(self, leader: int) -> None:
        self._order(f"group {leader}")

    def forget_group(self, leader: int) -> None:
        self._order(f"forget {leader}")

    def dismiss(self) -> None:
        """Have the janitor clean up what is left, and end."""
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            try:
                process.communicate(timeout=_EXIT_PATIENCE)
            except subprocess.TimeoutExpired:  # Someone has stopped it.
                process.kill()
                process.wait()

    def _order(self, line: str) -> None:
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
            with suppress(OSError):  # Losing the janitor is no reason to stop a run.
                self._process.stdin.write(f"{line}\n".encode())


def kill_group(leader: int) -> None:
    """Kill a process that leads its own group, and all that it started."""
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(leader, signal.SIGTERM)
        else:
            os.killpg(leader, signal.SIGKILL)


def lock_file_of(folder: Path) -> Path:
    """It is made before the folder and removed after it, and says that the folder is flox's."""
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
    # A forked child that kept the pipe open would hide its parent's death.
    for janitor in _janitors:
        process, janitor._process, janitor._lock = janitor._process, None, threading.Lock()
        if process is not None and process.stdin is not None:
            process.stdin.close()
            process.returncode = 0


def _keep_fresh(folders: list[Path]) -> None:
    while True:
        time.sleep(_HEARTBEAT)
        for folder in folders:
            with suppress(OSError):
                os.utime(lock_file_of(folder))


def _serve() -> None:
    # A scheduler or a shutdown signals every process, and the owner may die of it.
    for name in ("SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    folders: list[Path] = []
    groups = set()
    threading.Thread(target=_keep_fresh, args=[folders], daemon=True).start()
    for line in sys.stdin:
        match line.split():
            case ["folder", path]:
                folders.append(Path(os.fsdecode(bytes.fromhex(path))))
            case ["group", leader]:
                groups.add(int(leader))
            case ["forget", leader]:
                groups.discard(int(leader))
    for group in groups:
        kill_group(group)
    for folder in folders:
        remove_folder(folder)


_janitors: weakref.WeakSet[Janitor] = weakref.WeakSet()

if __name__ == "__main__":
    _serve()
elif hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
