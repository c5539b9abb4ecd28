"""Running one task: sending the model, calling the function, and fetching the update."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from flox.backends.base import Outcome, Report, Task
from flox.backends.globus import limits
from flox.backends.globus.calls import Call, CallError, CallResult
from flox.backends.globus.service.connection import Connection
from flox.backends.globus.site import Site
from flox.backends.globus.tasks.download import UpdateDownload, unshared_folder
from flox.backends.globus.tasks.journal import Journal
from flox.backends.globus.tasks.monitor import CallMonitor
from flox.backends.globus.tasks.upload import PieceUpload, stored, upload_to_store
from flox.backends.task_log import log_task
from flox.client.entry import failure
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.core.messages import Reply
from flox.transfer.broadcast import Broadcast
from flox.transfer.code.package import Package
from flox.transfer.encoded import EncodedWeights
from flox.transfer.store import Store, public_url

_log = logging.getLogger(__name__)

ReplyAndUpdate = tuple[Reply, EncodedWeights | None]

#: For an echo, which must work even where the user's code cannot go.
_NO_CODE = Package("", {}, {}, [], None, {})


class TaskRunner:
    """Runs one task. `run` blocks until it has ended, so each runner has a thread of its own."""

    def __init__(
        self, task: Task, connection: Connection, site: Site, store: Store | None, report: Report
    ) -> None:
        self._task = task
        self._request = task.request
        self._connection = connection
        self._site = site
        self._store = store
        self.monitor = CallMonitor(task, connection, report)
        self._downloads: list[UpdateDownload] = []
        self._held = ExitStack()

    def run(self) -> Outcome:
        update, preempted = None, False
        with closing(self.monitor) as monitor, self._held:
            try:
                if self._task.model or self._task.update_size:
                    reply, update = self._move_weights()
                else:
                    reply = self._probe()
            except CallError as error:
                reply, preempted = error.reply, error.preempted
            except Exception as error:
                reply = failure(error)
        return Outcome(reply, update, monitor.bytes_sent, monitor.bytes_received, preempted)

    def _probe(self) -> Reply:
        message, monitor = self._message(), self.monitor
        if not self._store or not self._task.needs_code:
            return _reply_in(self._await_result(monitor.send(self._call(message))))
        name = f"{self._request.run_id}-trial-{os.urandom(8).hex()}"
        with stored(self._store, name, [b"trial"]) as trial:
            call = self._call({**message, "store_trial": trial})
            return _reply_in(self._await_result(monitor.send(call)))

    def _move_weights(self) -> ReplyAndUpdate:
        journal = Journal(self._task, [self._site.address, self._store and self._store.url])
        try:
            result = self._resume(journal) or self._run_anew(journal)
            if result[0].status != "ok":
                journal.erase()
            return result
        except Exception:
            if not self.monitor.aborted:
                journal.erase()
            raise
        finally:
            # An interrupted run comes back for its task, so the update stays while the entry does.
            kept_by = journal.entry if self.monitor.aborted else None
            for download in self._downloads:
                self._site.add_cleanup(download.clean_up, once_gone=kept_by)
            self._site.run_cleanups()

    def _resume(self, journal: Journal) -> ReplyAndUpdate | None:
        """The update of the same task under an earlier controller, if it is still to be had."""
        submitted, model = journal.submitted(), self._task.model
        if submitted is None or model is None:
            return None
        # Claiming the model's place has it cleaned with the round, as if we had filled it.
        if self._store:
            upload_to_store(self._store, self._request, model)
        elif model.size > limits.PIECE_BYTES_OUT:
            self._upload(model)
        download = self._download(submitted.update_name)
        if received := journal.received(self._connection.scratch):
            self.monitor.backend_task_id = submitted.task_id
            self.monitor.note("collected from the journal")
            return received

        call = Call(self._site.address, {}, answer_bytes=download.answer_bytes)
        with suppress(BackendError):  # It has expired, or failed for a cause that may be gone.
            self.monitor.adopt(call, submitted.task_id, submitted.accepted_at)
            answer = self._await_result(call)
            result = self._collect(answer, download, journal)
            if result and result[0].status == "ok":
                return result
        self.monitor.raise_if_aborted()
        return None

    def _run_anew(self, journal: Journal) -> ReplyAndUpdate:
        message, monitor, arrived = self._message(), self.monitor, False
        for tries_left in reversed(range(limits.TRANSFER_TRIES)):
            download = self._download()
            call, upload = self._call_with_model({**message, "update": download.instructions})
            call.answer_bytes = download.answer_bytes
            puts = upload.send_pieces(monitor) if upload else {}
            if puts:
                log_task(_log, self._task, "the model goes ahead of it in %d pieces", len(puts))
            record = partial(journal.record_submitted, download.name)
            answer = self._await_result(monitor.send(call), record)

            if not isinstance(missing := answer.fields.get("missing"), list):
                if result := self._collect(answer, download, journal):
                    return result
            elif upload and tries_left:
                arrived = upload.resend(monitor, missing, puts)
            elif upload and arrived:
                raise unshared_folder(answer, "the pieces of the model arrived")
        tries = limits.TRANSFER_TRIES
        raise CallError("error", f"the weights arrived short or corrupt {tries} times")

    def _call_with_model(self, message: dict[str, Any]) -> tuple[Call, PieceUpload | None]:
        """The model goes by the store if there is one, else in the task if it fits."""
        if (model := self._task.model) is None:
            return self._call(message), None
        if self._store:
            self.monitor.note(f"uploading the model to {public_url(self._store.url)}")
            source = upload_to_store(self._store, self._request, model)
            self.monitor.bytes_sent += model.size
            return self._call({**message, "model": source}), None
        whole = {**message, "model": {"digest": model.digest}}
        room = limits.SUBMIT_BYTES - self._call(whole).size
        if model.size <= limits.PIECE_BYTES_OUT and limits.in_base64(model.size) <= room:
            return self._call(whole, model.chunks), None
        upload = self._upload(model)
        return self._call({**message, "model": upload.source}, slow=True), upload

    def _collect(
        self, answer: CallResult, download: UpdateDownload, journal: Journal
    ) -> ReplyAndUpdate | None:
        """The end of a task that ran, or None if its update was damaged beyond fetching again."""
        download.note_leftovers(answer)
        self.monitor.raise_if_aborted()
        reply = _reply_in(answer)
        if reply.status != "ok" or not self._task.update_size:
            return reply, None
        if update := download.fetch(self.monitor, answer):
            journal.record_received(reply, update)
            return reply, update
        return None

    def _message(self) -> dict[str, Any]:
        return {"op": "run", "request": self._request.encode(), "code": self._package().to_json()}

    def _package(self) -> Package:
        program = self._task.program
        if not self._task.needs_code:
            return _NO_CODE
        return program.package(None if program.portable else self._python())

    def _python(self) -> tuple[int, int]:
        """The workers' version. One task asks for all, and every later answer keeps it fresh."""
        site = self._site
        with site.lock:
            if site.python:
                return site.python
            if not (site.version_call and self.monitor.join(site.version_call)):
                site.version_call = self.monitor.send(Call(site.address, {"op": "greet"}))
            version_call = site.version_call
        site.update_from(self.monitor.wait_for(version_call, "asking for its Python version"))
        if site.python is None:
            raise CallError("rejected", "the endpoint does not say which Python it has")
        return site.python

    def _call(
        self, message: dict[str, Any], data: Sequence[Bytes] = (), *, slow: bool = False
    ) -> Call:
        # Read only now: a round that is tried again has just taken its model off the list.
        with self._site.lock:
            stale = list(self._site.stale)
        call = Call(self._site.address, {**message, "drop": stale}, data, slow=slow)
        if call.size > limits.SUBMIT_BYTES:
            raise CallError(
                "error",
                f"the client, trainer and config take {call.size:,} bytes, and a Globus task "
                f"holds {limits.SUBMIT_BYTES:,}. Have the endpoint load large values from a file",
            )
        return call

    def _await_result(
        self, call: Call, on_accepted: Callable[[str], None] = lambda _: None
    ) -> CallResult:
        answer = self.monitor.wait_for(call, on_accepted=on_accepted)
        self._site.update_from(answer, dropped=call.message.get("drop", ()))
        return answer

    def _upload(self, model: Broadcast) -> PieceUpload:
        upload = PieceUpload.of(self._connection, self._site, self._request, model)
        return self._held.enter_context(upload)

    def _download(self, name: str | None = None) -> UpdateDownload:
        scratch = self._connection.scratch
        download = UpdateDownload(self._task, scratch, self._site, self._store, name)
        self._downloads.append(download)
        return download


def _reply_in(answer: CallResult) -> Reply:
    text = answer.fields.get("reply")
    return Reply.decode(text if isinstance(text, str) else "")
