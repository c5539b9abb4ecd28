"""Sending a batch to its worker, and reading the outcomes that come back."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from flox.backends.base import RUNNING, STARTING, Outcome, Task
from flox.backends.local.batch_queue import QueuedTask
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply
from flox.transfer.broadcast import Broadcast
from flox.transfer.encoded import EncodedWeights
from flox.workers.channel import PIPE_LIMIT
from flox.workers.process import WorkerProcess
from flox.workers.scratch import Scratch

#: Up to this size, a model goes out with its tasks, which is quicker than mapping it.
INLINE_LIMIT = 2**15


class BatchTransfer:
    """The transfer of tasks with the code and model of `first`. A large update goes alone."""

    def __init__(self, first: Task, scratch: Scratch) -> None:
        self._scratch = scratch
        self._package = first.program.package()
        self._working_folder = first.program.working_folder
        self._model = self._model_of(first)
        self._requests: dict[QueuedTask, str] = {}
        self._update_file: Path | None = None
        self._update: EncodedWeights | None = None
        if first.update_size > PIPE_LIMIT:
            self._update_file, self._update = scratch.reserve(first.update_size)

    def send(self, entries: Sequence[QueuedTask], worker: WorkerProcess, *, isolated: bool) -> None:
        self._requests = {entry: entry.task.request.encode() for entry in entries}
        if not worker.has_built(self._package):
            entries[0].report(STARTING)
        worker.send(
            list(self._requests.values()),
            self._package,
            self._model,
            update_file=self._update_file,
            on_start=partial(entries[0].report, RUNNING),
            spare_model=partial(_chunks_of, entries[0].task.model),
            fresh_process=isolated,
            working_folder=self._working_folder,
        )

    def outcome_of(self, entry: QueuedTask, worker: WorkerProcess) -> Outcome:
        text, piped = worker.receive(on_start=lambda: entry.report(RUNNING))
        reply, model = Reply.decode(text), entry.task.model
        sent, received = len(self._requests[entry]) + (model.size if model else 0), len(text)
        if reply.status == "ok" and self._update and not piped:
            return Outcome(reply, self._update, sent, received + self._update.size())
        if self._update:
            self._update.discard()
        update = self._scratch.keep(piped) if piped else None
        return Outcome(reply, update, sent, received + len(piped))

    def _model_of(self, task: Task) -> Path | list[Bytes]:
        if task.model is None:
            return []
        is_tiny = task.model.size <= INLINE_LIMIT
        return [task.model.joined()] if is_tiny else self._scratch.file_of(task.model)


def _chunks_of(model: Broadcast | None) -> list[Bytes]:
    with suppress(BackendError):  # Its round is over.
        return model.chunks if model else []
    return []
