"""Parsl's executor and its interchange, the process that passes tasks on to the nodes.

No `DataFlowKernel` is involved: one would set up logging, exit handlers and a `runinfo` folder,
and give up on its executor for good after one failed job.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from operator import attrgetter
from pathlib import Path
from typing import Any

import psutil
import zmq
from parsl.providers.base import ExecutionProvider

from flox.backends.parsl.options import new_executor
from flox.client.parsl.task import Answer, Order, run
from flox.core.errors import BackendError

_COMMAND_SECONDS = 60
_TESTED_PARSL = "2026.11.30"
# Parsl has no public way to hold one node, to give up on a command, or to end a failed start.
_PARTS_BEFORE_START = ("_hold_manager", "_result_queue_thread_exit.set", "interchange_proc")
_PARTS_AFTER_START = ("command_client.run", "command_client.zmq_socket", "outgoing_q.zmq_socket")

# Parsl's own command needs the environment's bin folder on PATH, dies of the Ctrl-C that is meant
# for the controller, and outlives a controller that is killed. It also takes seconds to import the
# clouds' libraries, of which it needs none.
_BOOTSTRAP = """
import os, runpy, sys, threading, time
os.setsid()
controller = int(sys.argv[1])
sys.path[:] = sys.argv[2:]
sys.modules.update(dict.fromkeys(["boto3", "globus_compute_sdk", "kubernetes"]))
def follow():
    while os.getppid() == controller:
        time.sleep(0.2)
    os._exit(0)
threading.Thread(target=follow, daemon=True).start()
runpy.run_module("parsl.executors.high_throughput.interchange", run_name="__main__")
"""


@dataclass(frozen=True)
class WorkerNode:
    """The pool of workers on one node of a job. Parsl calls it a manager."""

    id: str
    job: str
    slots: int
    tasks: int
    takes_tasks: bool


class Interchange:
    """Parsl's executor, used without a `DataFlowKernel`. It belongs to one thread at a time."""

    def __init__(self, provider: ExecutionProvider, options: dict[str, Any], folder: Path) -> None:
        command = [sys.executable, "-c", _BOOTSTRAP, str(os.getpid()), *map(str, sys.path)]
        self.executor = new_executor(provider, {"interchange_launch_cmd": command} | options)
        self.executor.run_dir, self.executor.run_id = str(folder), folder.name
        address = _bindable(options.get("address"), options.get("worker_port"))
        self.executor.address = address
        self.executor.all_addresses = {address} if address else own_addresses()

    def start(self) -> None:
        _require(self.executor, _PARTS_BEFORE_START)
        try:
            self.executor.start()  # type: ignore[no-untyped-call]
        except Exception as error:
            raise BackendError(f"Parsl's executor cannot start: {error}") from error
        _require(self.executor, _PARTS_AFTER_START)
        # Parsl words each command, so that its protocol may change. Only the waiting is ours.
        self.executor.command_client.run = self._ask  # type: ignore[method-assign,assignment]

    def submit(self, order: Order) -> Future[Answer]:
        """Submit a task. Never cancel the future: that ends the thread that delivers results."""
        return self.executor.submit(run, {}, order)

    def nodes(self) -> list[WorkerNode]:
        managers = self.executor.connected_managers()
        try:
            return [
                WorkerNode(
                    id=manager["manager"],
                    job=manager["block_id"],
                    slots=manager["worker_count"] + self.executor.prefetch_capacity,
                    tasks=manager["tasks"],
                    takes_tasks=manager["active"] and not manager["draining"],
                )
                for manager in managers
            ]
        except (KeyError, TypeError) as error:
            raise _unsupported(f"its list of managers has another form ({error!r})") from error

    def hold(self, node: WorkerNode) -> None:
        """Send the node no more tasks."""
        self.executor._hold_manager(node.id)

    def close(self) -> None:
        with suppress(AttributeError):  # `shutdown` skips this after a failed start.
            self.executor._result_queue_thread_exit.set()
        with suppress(AttributeError):  # Or a task that was never sent would block it for ever.
            self.executor.outgoing_q.zmq_socket.linger = 0
        self.executor.shutdown()

    def _ask(self, command: object, *_: object, **__: object) -> Any:
        """Send a command. Parsl's own `run` would wait for ever for an interchange that died."""
        channel = self.executor.command_client.zmq_socket
        self._wait_for(channel, zmq.POLLOUT)
        channel.send_pyobj(command)
        self._wait_for(channel, zmq.POLLIN)
        return channel.recv_pyobj()

    def _wait_for(self, channel: zmq.Socket[bytes], event: int) -> None:
        process = self.executor.interchange_proc
        for _ in range(_COMMAND_SECONDS * 10):
            if error := self.executor.executor_exception:
                raise BackendError(f"Parsl's interchange has stopped: {error}")
            if channel.poll(100, event):
                return
            if process and process.poll() is not None:
                raise BackendError(f"Parsl's interchange has exited with code {process.returncode}")
        raise BackendError("Parsl's interchange does not answer")


def _require(executor: object, parts: Iterable[str]) -> None:
    for part in parts:
        try:
            attrgetter(part)(executor)
        except AttributeError:
            raise _unsupported(f"its HighThroughputExecutor has no {part}") from None


def _unsupported(difference: str) -> BackendError:
    return BackendError(
        f"flox cannot work with Parsl {metadata.version('parsl')}: {difference}. Install "
        f"parsl=={_TESTED_PARSL}, which it has been tested with, here and at the workers"
    )


def own_addresses() -> set[str]:
    """The IPv4 address of each interface. A node uses the first on which it gets an answer."""
    interfaces = psutil.net_if_addrs().values()
    return {each.address for found in interfaces for each in found if each.family == socket.AF_INET}


def _bindable(address: str | None, port: int | None) -> str | None:
    """`address` as a number. Parsl would take two minutes to notice that it cannot listen there."""
    if not address and not port:
        return None
    family = socket.AF_INET6 if ":" in (address or "") else socket.AF_INET
    try:
        with socket.create_server((address or "", port or 0), family=family) as trial:
            return str(trial.getsockname()[0]) if address else None
    except OSError as error:
        raise BackendError(
            f"cannot listen for workers on {address or '*'}:{port or '*'}: {error.strerror}. "
            "The address must be one of this machine's, and worker_port must be free"
        ) from error
