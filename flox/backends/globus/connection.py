"""What all Globus backends with one login share: a sender, a poller and room for results."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from flox.backends.globus import limits
from flox.backends.globus.budget import budget_of
from flox.backends.globus.calls import Address, Answer, Call, Fault, Waiter
from flox.backends.globus.poller import Poller
from flox.backends.globus.sender import Registration, Sender
from flox.backends.globus.site import Site
from flox.core.errors import BackendError
from flox.workers.scratch import Scratch

if TYPE_CHECKING:
    from globus_compute_sdk import Client

    from flox.backends.globus.service import Service


class Account:
    """What outlasts a connection."""

    def __init__(self) -> None:
        self.registration = Registration()
        self.demanded_login: Any = None
        self.connection: Connection | None = None


class _DefaultClient:
    """Stands for the SDK's own login among the keys of `_accounts`."""


_accounts: WeakKeyDictionary[object, Account] = WeakKeyDictionary()
_opening = threading.Lock()


class Connection:
    """Open while any backend holds it. Thread-safe."""

    @classmethod
    def acquire(cls, client: Client | None) -> Connection:
        """The connection for `client`. StartState it may ask the user to log in."""
        try:
            from flox.backends.globus.service import Service
        except ImportError as error:  # The SDK does not export all that a raw request needs.
            raise BackendError(
                f"flox cannot work with this installation of globus-compute-sdk: {error}. "
                "Install globus-compute-sdk==4.19.0, which it has been tested with"
            ) from error

        with _opening:
            is_new = client is not None and client not in _accounts
            account = _accounts.setdefault(client or _DefaultClient, Account())
            if account.connection is None:
                account.connection = cls(account, Service(client, account.demanded_login))
            if is_new:  # The SDK asks the service for its version as it makes a client.
                with account.connection._lock:
                    account.connection._budget.common.charge()
            account.connection._holders += 1
            return account.connection

    def __init__(self, account: Account, service: Service) -> None:
        self._budget = budget = budget_of(service.url, limits.WINDOW)
        self.window = budget.window
        self.scratch = Scratch()
        self._account = account
        self._service = service
        self._holders = 0
        self._sites: dict[Address, Site] = {}
        self._lock = budget.lock
        self._poller = Poller(service, budget, self.scratch)
        self._sender = Sender(service, budget, account.registration, self._poller.add)
        self._threads = [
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
            self._account.connection = None
            self._account.demanded_login = self._service.demanded_login
        with self._lock:
            self._sender.stop()
            self._poller.stop()
            self._lock.notify_all()
        for thread in self._threads:
            thread.join(timeout=2)  # A request in flight cannot be interrupted, only left.
        self._service.close()
        self.scratch.close()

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
        """Try once, and wait for that for `patience` seconds at most."""
        with self._lock:
            self.send(call)
            self._lock.wait_for(lambda: call.id or call.result or call.trouble, patience)
            self.leave(call)

    def adopt(self, call: Call, task_id: str, waiter: Waiter) -> None:
        """Watch a task that an earlier controller submitted."""
        with self._lock:
            call.waiters.add(waiter)
            call.accepted(task_id)
            self._poller.add(call)
            self._lock.notify_all()

    def join(self, call: Call, waiter: Waiter) -> bool:
        """Wait for another's call too, if it is still under way and wanted."""
        with self._lock:
            if joined := call.result is None and call.wanted:
                call.waiters.add(waiter)
            return joined

    def leave(self, call: Call, waiter: Waiter | None = None) -> None:
        """Stop waiting for a call. If nobody else does, it is not sent, or no longer polled."""
        with self._lock:
            call.waiters -= {waiter}
            if call.waiters or call.leaving:
                return
            if call.result is None:
                (self._poller if call.id else self._sender).withdraw(call)
                call.end(Fault("aborted", "the controller gave the task up"))
                self._lock.notify_all()
            elif isinstance(call.result, Answer) and call.result.data:
                call.result.data.discard()
