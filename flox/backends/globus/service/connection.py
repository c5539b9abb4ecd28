"""What all Globus backends with one login share: a sender, a poller and room for results."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from flox.backends.globus import limits
from flox.backends.globus.calls import Address, Call, CallError, CallResult, Waiter
from flox.backends.globus.service.poller import Poller
from flox.backends.globus.service.rate_limit import limiter_of
from flox.backends.globus.service.restarts import RestartWatch
from flox.backends.globus.service.sender import Sender
from flox.backends.globus.site import Site
from flox.core.errors import BackendError
from flox.workers.scratch import Scratch

if TYPE_CHECKING:
    from globus_compute_sdk import Client

    from flox.backends.globus.service.api import Account, ServiceAPI


class _DefaultClient:
    """Stands for the SDK's own login among the keys of `_accounts`."""


_accounts: WeakKeyDictionary[object, Account] = WeakKeyDictionary()
_connections: dict[Account, Connection] = {}
_opening = threading.Lock()


class Connection:
    """The sender and poller of one login, open while any backend holds it. Thread-safe."""

    @classmethod
    def acquire(cls, client: Client | None) -> Connection:
        """The connection for `client`. Opening it may ask the user to log in."""
        try:
            from flox.backends.globus.service.api import Account, ServiceAPI
        except ImportError as error:  # The SDK does not export all that a raw request needs.
            raise BackendError(
                f"flox cannot work with this installation of globus-compute-sdk: {error}. "
                "Install globus-compute-sdk==4.19.0, which it has been tested with"
            ) from error

        with _opening:
            is_new = client is not None and client not in _accounts
            account = _accounts.setdefault(client or _DefaultClient, Account())
            connection = _connections.get(account) or cls(ServiceAPI(client, account))
            _connections[account] = connection
            if is_new:  # The SDK asks the service for its version as it makes a client.
                with connection._lock:
                    connection._limiter.common.charge()
            connection._holders += 1
            return connection

    def __init__(self, service: ServiceAPI) -> None:
        self._limiter = limiter = limiter_of(service.url, limits.WINDOW)
        self.window = limiter.window
        self.scratch = Scratch()
        self._service = service
        self._holders = 0
        self._sites: dict[Address, Site] = {}
        self._lock = limiter.lock
        self._poller = Poller(service, limiter, self.scratch)
        self._sender = Sender(service, limiter, self._poller.add)
        self._restarts = RestartWatch(limiter, self._poller, self.send, self.leave)
        self._threads = [
            threading.Thread(target=self._restarts.run, name="flox-globus-restarts", daemon=True),
            threading.Thread(target=self._sender.run, name="flox-globus-sender", daemon=True),
            threading.Thread(target=self._poller.run, name="flox-globus-poller", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def release(self) -> None:
        with _opening:
            self._holders -= 1
            if self._holders:
                return
            del _connections[self._service.account]
        with self._lock:
            self._restarts.stop()
            self._sender.stop()
            self._poller.stop()
            self._lock.notify_all()
        for thread in self._threads:
            thread.join(timeout=2)  # A request in flight cannot be interrupted, only left.
        self._service.close()
        self.scratch.close()

    def meet_login_demands(self, endpoint_id: str) -> None:
        """Ask the user to log in again, if the service has demanded that for this endpoint."""
        self._service.login.meet_demands(endpoint_id)

    def site(self, address: Address) -> Site:
        with self._lock:
            return self._sites.setdefault(address, Site(address))

    def send(self, call: Call, waiter: Waiter | None = None) -> None:
        """Queue a call. With no waiter, its result is never asked for."""
        with self._lock:
            if waiter:
                call.waiters.add(waiter)
            self._sender.add(call)
            self._lock.notify_all()

    def send_and_forget(self, call: Call, *, patience: float) -> None:
        """Try once to submit a call, and wait for that for `patience` seconds at most."""
        with self._lock:
            self.send(call)
            self._lock.wait_for(lambda: call.id or call.result or call.obstacle, patience)
            self.leave(call)

    def adopt(self, call: Call, task_id: str, accepted_at: float, waiter: Waiter) -> None:
        """Watch a task that an earlier controller submitted."""
        with self._lock:
            call.waiters.add(waiter)
            call.accepted(task_id, accepted_at)
            self._poller.add(call)
            self._lock.notify_all()

    def join(self, call: Call, waiter: Waiter) -> bool:
        """Wait for another task's call too. Return False if it has ended or is not wanted."""
        with self._lock:
            if joined := call.result is None and call.wanted:
                call.waiters.add(waiter)
            return joined

    def leave(self, call: Call, waiter: Waiter | None = None) -> None:
        """Stop waiting for a call. If nobody else does, it is not sent, or no longer polled."""
        with self._lock:
            call.waiters -= {waiter}
            if call.waiters or call.sending:
                return
            if call.result is None:
                (self._poller if call.id else self._sender).withdraw(call)
                call.end(CallError("aborted", "the controller gave the task up"))
                self._lock.notify_all()
            elif isinstance(call.result, CallResult) and call.result.data:
                call.result.data.discard()
