"""Fetching an update: from the task's result, in pieces from a cache, or from a store."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from flox.backends.base import Task
from flox.backends.globus import limits
from flox.backends.globus.calls import SMALL_ANSWER_BYTES, Call, CallError, CallResult
from flox.backends.globus.site import Site
from flox.backends.globus.tasks.monitor import CallMonitor
from flox.backends.task_log import log_task
from flox.transfer.encoded import EncodedWeights
from flox.transfer.store import Store
from flox.workers.scratch import Scratch

_log = logging.getLogger(__name__)


def unshared_folder(answer: CallResult, what: str) -> CallError:
    folder, host = (str(answer.fields.get(key))[:300] for key in ("folder", "host"))
    return CallError(
        "error",
        f"{what} in {folder}, but a worker on {host} does not find them there. The endpoint's "
        "workers must share that folder: set its state_dir to one that they do, or give the "
        "backend a store",
    )


class UpdateDownload:
    """Tells one call where to leave its update, and fetches it. The endpoint is not trusted."""

    def __init__(
        self, task: Task, scratch: Scratch, site: Site, store: Store | None, name: str | None
    ) -> None:
        request, model_bytes = task.request, task.update_size
        self._task = task
        self.name = name or f"{request.run_id}-update-{os.urandom(8).hex()}"
        self._scratch = scratch
        self._site = site
        self._store = store
        self._state_dir = request.state_dir
        self._model_bytes = model_bytes
        self._max_bytes = task.max_update_size
        # Whether there may be something to clean up. It is a guess until the answer has come.
        self._needs_cleanup = model_bytes > (0 if store else limits.PIECE_BYTES_BACK)

    @property
    def instructions(self) -> dict[str, Any]:
        way = {"name": self.name, "max_bytes": self._max_bytes}
        if self._store:
            return {**way, "store": self._store.url}
        return {**way, "state_dir": self._state_dir, "piece_bytes": limits.PIECE_BYTES_BACK}

    @property
    def answer_bytes(self) -> int:
        is_inline = not self._store and self._model_bytes <= limits.PIECE_BYTES_BACK
        return SMALL_ANSWER_BYTES + is_inline * limits.in_base64(self._model_bytes)

    def note_leftovers(self, answer: CallResult) -> None:
        self._needs_cleanup = ("digest" if self._store else "pieces") in answer.fields

    def fetch(self, monitor: CallMonitor, answer: CallResult) -> EncodedWeights | None:
        """The update that `answer` announces, or None if it came with it and was damaged."""
        size, digest = self._size_and_digest(answer)
        if self._store:
            monitor.note("fetching the update from the store")
            with self._new_file(size) as (file, encoded):
                self._store.read(f"{self.name}-{digest}", size, digest, file)
            monitor.bytes_received += size
            return encoded
        if "pieces" in answer.fields:
            with self._new_file(size) as (file, encoded):
                self._fetch_pieces(monitor, answer.fields["pieces"], size, file)
            return encoded
        if answer.data and answer.data_digest == digest and answer.data_bytes == size:
            return answer.take_data()
        return None

    def clean_up(self) -> None:
        if not self._needs_cleanup:
            return
        if self._store:
            self._store.remove(self.name)
        else:
            with self._site.lock:
                self._site.stale.add((self._state_dir, self.name))

    def _size_and_digest(self, answer: CallResult) -> tuple[int, str]:
        size, digest = answer.fields.get("size"), answer.fields.get("digest")
        if type(size) is not int or size <= 0 or not _is_digest(digest):
            raise CallError("rejected", "the result came without weights")
        if size > self._max_bytes:
            raise CallError(
                "rejected",
                f"the update has {size:,} bytes, and this model allows {self._max_bytes:,}",
            )
        return size, str(digest)

    def _fetch_pieces(
        self, monitor: CallMonitor, digests: object, size: int, file: BinaryIO
    ) -> None:
        step = limits.PIECE_BYTES_BACK
        count = math.ceil(size / step)
        if not (type(digests) is list and len(digests) == count and all(map(_is_digest, digests))):
            raise CallError("rejected", "the update's list of pieces is malformed")
        wanted = {number * step: digest for number, digest in enumerate(digests)}
        for _ in range(limits.TRANSFER_TRIES):
            gets = {start: monitor.send(self._get(digest)) for start, digest in wanted.items()}
            for start, get in gets.items():
                answer = monitor.wait_for(get, "fetching the update")
                is_whole = answer.data_bytes == min(step, size - start)
                if answer.data and is_whole and answer.data_digest == wanted[start]:
                    file.seek(start)
                    with answer.data.file() as piece:
                        file.write(piece.read())
                    answer.data.discard()
                    del wanted[start]
                    log_task(_log, self._task, "fetched piece %d of %d", start // step + 1, count)
                else:
                    failed = answer
                monitor.raise_if_aborted()
            if not wanted:
                return
        if "folder" in failed.fields:
            raise unshared_folder(failed, "the pieces of the update were left")
        tries = limits.TRANSFER_TRIES
        raise CallError("error", f"a piece of the update arrived short or corrupt {tries} times")

    def _get(self, digest: str) -> Call:
        message = {"op": "get", "state_dir": self._state_dir, "name": self.name, "digest": digest}
        return Call(self._site.address, message, answer_bytes=limits.RESULT_BYTES, slow=True)

    @contextmanager
    def _new_file(self, size: int) -> Iterator[tuple[BinaryIO, EncodedWeights]]:
        encoded = self._scratch.allocate(size)
        try:
            with encoded.file("r+b") as file:
                yield file, encoded
        except BaseException as error:
            encoded.discard()
            if isinstance(error, OSError):
                raise self._scratch.disk_error(error) from error
            raise


def _is_digest(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None
