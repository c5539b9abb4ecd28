"""Holding BLAS and OpenMP to a task's `threads`."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from threadpoolctl import ThreadpoolController

#: Libraries read these when they load, which may be in the middle of a task.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


class ThreadLimit:
    """The limit on the libraries' threads, which some apply to a thread and some to the process.

    So each task limits its own thread, and of the tasks that share a process, the first also
    imposes the limit on all of it and the last lifts that.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._undo = ExitStack()
        self._libraries: ThreadpoolController | None = None
        self._modules_seen = 0

    @contextmanager
    def of(self, count: int) -> Iterator[None]:
        with self._lock:
            libraries = self._loaded_libraries()
            if not self._holders:
                self._impose(libraries, count)
            self._holders += 1
        try:
            with nullcontext() if _all_have(libraries, count) else libraries.limit(limits=count):
                yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()

    def _loaded_libraries(self) -> ThreadpoolController:
        # Looking for libraries takes milliseconds, and only an import can have added one.
        if self._libraries is None or len(sys.modules) != self._modules_seen:
            self._libraries = ThreadpoolController()
            self._modules_seen = len(sys.modules)
        return self._libraries

    def _impose(self, libraries: ThreadpoolController, count: int) -> None:
        for name in THREAD_VARIABLES:
            if (setting := os.environ.get(name)) != str(count):
                os.environ[name] = str(count)
                self._undo.callback(_restore, name, setting)
        if threading.current_thread() is not threading.main_thread():
            limiter = _in_new_thread(lambda: libraries.limit(limits=count))
            self._undo.callback(_in_new_thread, limiter.restore_original_limits)


def _all_have(libraries: ThreadpoolController, count: int) -> bool:
    return all(library.num_threads == count for library in libraries.lib_controllers)


def _in_new_thread(action: Callable[[], Any]) -> Any:
    # threadpoolctl lets only the thread that limited OpenBLAS change it again, while that lives.
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(action).result()


def _restore(name: str, setting: str | None) -> None:
    if setting is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = setting


thread_limit = ThreadLimit()
