"""Sending a model that does not go in the task itself: in pieces, or through a store."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

from flox.backends.globus import limits
from flox.backends.globus.calls import Call, CallError, CallResult
from flox.backends.globus.service.connection import Connection
from flox.backends.globus.site import Site
from flox.backends.globus.tasks.monitor import CallMonitor
from flox.core.encoding import checksum
from flox.core.files.atomic import Bytes
from flox.core.messages import Request
from flox.transfer.broadcast import Broadcast
from flox.transfer.pieces import cut
from flox.transfer.store import Store


def model_name(request: Request, model: Broadcast) -> str:
    """The model's name in a cache or store. A resumed run gets the same, and so can clean up.

    It holds the round that made the model: a round evaluates its own, and trains the last one's.
    So a model that a round left unchanged has a new name, which the old one's clean-up spares.
    """
    return f"{request.run_id}-{model.made_in}-{model.digest[:16]}"


def upload_to_store(store: Store, request: Request, model: Broadcast) -> dict[str, Any]:
    """Put the model in the store until its round ends. Return where a task finds it."""

    def stage() -> AbstractContextManager[dict[str, Any]]:
        store.sweep()
        return stored(store, model_name(request, model), model.chunks)

    return model.staged((Store, store.url), stage)


@contextmanager
def stored(store: Store, name: str, chunks: list[Bytes]) -> Iterator[dict[str, Any]]:
    try:
        store.write(name, chunks)
        size = sum(map(len, chunks))
        yield {"store": store.url, "name": name, "size": size, "digest": checksum(chunks)}
    finally:
        store.remove(name)


class PieceUpload:
    """The pieces of one model for one site, shared by all the tasks that go there in a round."""

    @classmethod
    @contextmanager
    def of(
        cls, connection: Connection, site: Site, request: Request, model: Broadcast
    ) -> Iterator[PieceUpload]:
        """The model's upload to `site`, which is held for the length of a task."""
        upload = model.staged(site, lambda: closing(cls(connection, site, request, model)))
        upload._hold()
        try:
            yield upload
        finally:
            upload._release()

    def __init__(
        self, connection: Connection, site: Site, request: Request, model: Broadcast
    ) -> None:
        self._connection = connection
        self._site = site
        # Sites may share a home folder, and one must not drop what another still needs.
        name = f"{model_name(request, model)}-{checksum([ascii(site.address).encode()])[:8]}"
        self._place = {"state_dir": request.state_dir, "name": name}
        self._cache_key = request.state_dir, name
        self._pieces = cut(model.chunks, limits.PIECE_BYTES_OUT)
        self._digests = model.staged(
            PieceUpload, lambda: nullcontext([*map(checksum, self._pieces)])
        )
        self._puts: dict[int, Call] = {}
        self._holders = 0
        self._lock = threading.Lock()

    @property
    def source(self) -> dict[str, Any]:
        """Where a task finds the model."""
        return {**self._place, "pieces": self._digests, "patience": limits.PIECE_PATIENCE}

    def send_pieces(self, monitor: CallMonitor) -> dict[int, Call]:
        """Queue the pieces that have not gone yet. Return the call that carries each.

        Nobody waits for them. The task goes right behind, and says if one is missing.
        """
        with self._lock:
            monitor.raise_if_aborted()
            for number in range(len(self._pieces)):
                if number not in self._puts or isinstance(self._puts[number].result, CallError):
                    self._connection.send(put := self._new_put(number))
                    monitor.bytes_sent += put.size
            return dict(self._puts)

    def resend(self, monitor: CallMonitor, missing: list[object], before: dict[int, Call]) -> bool:
        """Send pieces again, unless another task has since `before`. Return whether all arrived."""
        with self._lock:
            monitor.raise_if_aborted()
            puts = []
            for number, put in self._puts.items():
                if number not in missing:
                    continue
                if put is before[number]:
                    puts.append(monitor.send(self._new_put(number)))
                elif monitor.join(put) or isinstance(put.result, CallResult):
                    puts.append(put)
        answers = [monitor.wait_for(put, "sending the model again") for put in puts]
        return all(answer.fields.get("kept") for answer in answers)

    def close(self) -> None:
        with self._lock:
            self._pieces = []  # A task that never ends keeps this object, but not the model.
        self._evict()

    def _hold(self) -> None:
        """Evict the site's idle models. In asynchronous rounds, other sites keep those open."""
        with self._site.lock:
            self._holders += 1
            idle = list(self._site.idle_models)
        for evict in idle:
            evict()
        with self._lock, self._site.lock:
            if self._pieces:
                self._site.stale.discard(self._cache_key)

    def _release(self) -> None:
        with self._lock, self._site.lock:
            self._holders -= 1
            if self._pieces and not self._holders:
                self._site.idle_models.add(self._evict)

    def _evict(self) -> None:
        """Have the site drop the pieces, unless a task needs them. A later one sends them anew."""
        with self._lock, self._site.lock:
            self._site.idle_models.discard(self._evict)
            if self._pieces and self._holders:
                return
            while self._puts:
                self._connection.leave(self._puts.popitem()[1])
            self._site.stale.add(self._cache_key)

    def _new_put(self, number: int) -> Call:
        message = {"op": "put", **self._place, "digest": self._digests[number]}
        self._puts[number] = Call(self._site.address, message, self._pieces[number], slow=True)
        return self._puts[number]
