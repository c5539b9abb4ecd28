"""An update's way back: in the task's result, in pieces from a cache, or by a store."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from flox.backends.globus import limits
from flox.backends.globus.calls import SMALL_ANSWER_BYTES, Answer, Call, Fault
from flox.backends.globus.connection import Connection
from flox.backends.globus.escort import Escort
from flox.backends.globus.site import Site
from flox.core.messages import Request
from flox.transfer.encoded import EncodedWeights
from flox.transfer.store import Store


def unshared_folder(answer: Answer, what: str) -> Fault:
    folder, host = (str(answer.fields.get(key))[:300] for key in ("folder", "host"))
    return Fault(
        "error",
        f"{what} in {folder}, but a worker on {host} does not find them there. The endpoint's "
        "workers must share that folder: set its state_dir to one that they do, or give the "
        "backend a store",
    )


class Pickup:
    """Where one call leaves its update, and the fetching of it. What it says is not trusted."""

    def __init__(
        self,
        connection: Connection,
        site: Site,
        store: Store | None,
        request: Request,
        model_bytes: int,
        name: str | None = None,
    ) -> None:
        self.name = name or f"{request.run_id}-update-{os.urandom(8).hex()}"
        self._scratch = connection.scratch
        self._site = site
        self._store = store
        self._state_dir = request.state_dir
        self._model_bytes = model_bytes
        # Room for a second set of tensors, and for a mistake that deserves a better message.
        self._max_bytes = 2 * model_bytes + 2**20
        # Whether there may be something to clean up. It is a guess until the answer has come.
        self._left_behind = model_bytes > (0 if store else limits.PIECE_BYTES_BACK)

    @property
    def instructions(self) -> dict[str, Any]:
        way = {"name": self.name, "max_bytes": self._max_bytes}
        if self._store:
            return {**way, "store": self._store.url}
        return {**way, "state_dir": self._state_dir, "piece_bytes": limits.PIECE_BYTES_BACK}

    @property
    def answer_bytes(self) -> int:
        rides_along = not self._store and self._model_bytes <= limits.PIECE_BYTES_BACK
        return SMALL_ANSWER_BYTES + rides_along * limits.in_base64(self._model_bytes)

    def learn(self, answer: Answer) -> None:
        self._left_behind = ("digest" if self._store else "pieces") in answer.fields

    def fetch(self, escort: Escort, answer: Answer) -> EncodedWeights | None:
        """The update that `answer` announces, or None if it came with it and was damaged."""
        size, digest = self._label(answer)
        if self._store:
            escort.note("fetching the update from the store")
            with self._new_file(size) as (file, parcel):
                self._store.read(f"{self.name}-{digest}", size, digest, file)
            escort.bytes_received += size
            return parcel
        if "pieces" in answer.fields:
            with self._new_file(size) as (file, parcel):
                self._fetch_pieces(escort, answer.fields["pieces"], size, file)
            return parcel
        if answer.data and answer.data_digest == digest and answer.data_bytes == size:
            return answer.take_data()
        return None

    def clean_up(self) -> None:
        if not self._left_behind:
            return
        if self._store:
            self._store.remove(self.name)
        else:
            with self._site.lock:
                self._site.litter.add((self._state_dir, self.name))

    def _label(self, answer: Answer) -> tuple[int, str]:
        size, digest = answer.fields.get("size"), answer.fields.get("digest")
        if type(size) is not int or size <= 0 or not _is_digest(digest):
            raise Fault("rejected", "the result came without weights")
        if size > self._max_bytes:
            raise Fault(
                "rejected",
                f"the update has {size:,} bytes, but the model has only {self._model_bytes:,}",
            )
        return size, str(digest)

    def _fetch_pieces(self, escort: Escort, digests: object, size: int, file: BinaryIO) -> None:
        step = limits.PIECE_BYTES_BACK
        count = math.ceil(size / step)
        if not (type(digests) is list and len(digests) == count and all(map(_is_digest, digests))):
            raise Fault("rejected", "the update's list of pieces is malformed")
        wanted = {number * step: digest for number, digest in enumerate(digests)}
        for _ in range(limits.TRANSFER_TRIES):
            gets = {start: escort.send(self._get(digest)) for start, digest in wanted.items()}
            for start, get in gets.items():
                answer = escort.answer(get, "fetching the update")
                is_whole = answer.data_bytes == min(step, size - start)
                if answer.data and is_whole and answer.data_digest == wanted[start]:
                    file.seek(start)
                    with answer.data.file() as piece:
                        file.write(piece.read())
                    answer.data.discard()
                    del wanted[start]
                else:
                    failed = answer
                escort.check_not_aborted()
            if not wanted:
                return
        if "folder" in failed.fields:
            raise unshared_folder(failed, "the pieces of the update were left")
        tries = limits.TRANSFER_TRIES
        raise Fault("error", f"a piece of the update arrived short or corrupt {tries} times")

    def _get(self, digest: str) -> Call:
        message = {"op": "get", "state_dir": self._state_dir, "name": self.name, "digest": digest}
        return Call(self._site.address, message, answer_bytes=limits.RESULT_BYTES, slow=True)

    @contextmanager
    def _new_file(self, size: int) -> Iterator[tuple[BinaryIO, EncodedWeights]]:
        parcel = self._scratch.allocate(size)
        try:
            with parcel.file("r+b") as file:
                yield file, parcel
        except BaseException as error:
            parcel.discard()
            if isinstance(error, OSError):
                raise self._scratch.disk_error(error) from error
            raise


def _is_digest(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None
