"""One version of the global model, on its way to many endpoints."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import cached_property
from typing import Any, TypeVar, cast

from flox.core.encoding import checksum, encode, length_of
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.core.weights import Weights

T = TypeVar("T")


class Broadcast:
    """An encoded model that a backend writes or uploads once, however many tasks carry it."""

    def __init__(
        self,
        weights: Weights,
        made_in: int = 0,
        *,
        stands_for: Broadcast | None = None,
        parts: Sequence[Broadcast] = (),
    ) -> None:
        #: The round that made the model.
        self.made_in = made_in
        #: The whole model, if this is only what an endpoint lacks of it.
        self.stands_for = stands_for
        #: Others that have the same arrays between them. A shared disk gets only their files.
        self.parts = parts
        self._chunks = encode(weights)
        self.size = length_of(self._chunks)
        self._staged: dict[Hashable, Any] = {}
        # A lock for each place, so that a slow upload does not hold up a local write.
        self._staging: dict[Hashable, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        self._cleanup: ExitStack | None = ExitStack()

    @property
    def chunks(self) -> list[Bytes]:
        if not (chunks := self._chunks):
            raise BackendError("the round is over")
        return chunks

    @cached_property
    def digest(self) -> str:
        return checksum(self.chunks)

    def staged(self, place: Hashable, stage: Callable[[], AbstractContextManager[T]]) -> T:
        """What `stage()` yields. It is entered once for each `place`, and left at `close()`."""
        if (value := self._staged.get(place)) is not None:
            return cast(T, value)
        with self._lock:
            staging = self._staging[place]
        with staging, ExitStack() as entered:
            with suppress(KeyError):
                return cast(T, self._staged[place])
            value = entered.enter_context(stage())
            with self._lock:
                if self._cleanup is None:
                    raise BackendError("the round is over")
                self._cleanup.push(entered.pop_all())
                self._staged[place] = value
            return value

    def joined(self) -> bytes:
        """The model in one piece, for a backend that carries it in its own messages."""
        return self.staged(bytes, lambda: nullcontext(b"".join(self.chunks)))

    def close(self) -> None:
        with self._lock:
            cleanup, self._cleanup = self._cleanup, None
        if cleanup is not None:
            cleanup.close()
        # A task that never ends keeps this object alive, and must not keep the model too.
        self._chunks = []
        self._staged.clear()
