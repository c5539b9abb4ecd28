"""One task, from the controller to an endpoint and back."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from flox.backends.base import Outcome, Task
from flox.backends.globus import limits
from flox.backends.globus.calls import Answer, Call, Fault
from flox.backends.globus.connection import Connection
from flox.backends.globus.escort import Escort
from flox.backends.globus.inbound import Pickup, unshared_folder
from flox.backends.globus.journal import Journal
from flox.backends.globus.outbound import Shipment, stored, upload
from flox.backends.globus.site import Site
from flox.client.entry import failure
from flox.core.atomic import Bytes
from flox.core.errors import BackendError
from flox.core.messages import Reply
from flox.transfer.broadcast import Broadcast
from flox.transfer.code.package import Package
from flox.transfer.encoded import EncodedWeights
from flox.transfer.store import Store, public_url

Ending = tuple[Reply, EncodedWeights | None]

#: For an echo, which must work even where the user's code cannot go.
_NO_CODE = Package("", {}, {}, [], None, {})


class Journey:
    """`travel` blocks until the task has ended, so each journey has a thread of its own."""

    def __init__(
        self, task: Task, connection: Connection, site: Site, store: Store | None, escort: Escort
    ) -> None:
        self._task = task
        self._request = task.request
        self._connection = connection
        self._site = site
        self._store = store
        self._escort = escort
        self._pickups: list[Pickup] = []
        self._held = ExitStack()

    def travel(self) -> Outcome:
        update, preempted = None, False
        with closing(self._escort) as escort, self._held:
            try:
                if self._task.model or self._task.update_size:
                    reply, update = self._move_weights()
                else:
                    reply = self._probe()
            except Fault as fault:
                reply, preempted = fault.reply, fault.preempted
            except Exception as error:
                reply = failure(error)
        return Outcome(reply, update, escort.bytes_sent, escort.bytes_received, preempted)

    def _probe(self) -> Reply:
        message, escort = self._message(), self._escort
        if not self._store or self._request.kind == "echo":
            return _reply_in(self._run(escort.send(self._call(message))))
        name = f"{self._request.run_id}-trial-{os.urandom(8).hex()}"
        with stored(self._store, name, [b"trial"]) as trial:
            return _reply_in(self._run(escort.send(self._call({**message, "store_trial": trial}))))

    def _move_weights(self) -> Ending:
        journal = Journal(self._task, [self._site.address, self._store and self._store.url])
        try:
            ending = self._resume(journal) or self._run_anew(journal)
            if ending[0].status != "ok":
                journal.erase()
            return ending
        except Exception:
            if not self._escort.aborted:
                journal.erase()
            raise
        finally:
            # An interrupted run comes back for its task, so the update stays while the entry does.
            claim = journal.entry if self._escort.aborted else None
            for pickup in self._pickups:
                self._site.add_chore(pickup.clean_up, once_gone=claim)
            self._site.do_chores()

    def _resume(self, journal: Journal) -> Ending | None:
        """The update of the same task under an earlier controller, if it is still to be had."""
        submitted, model = journal.submitted(), self._task.model
        if submitted is None or model is None:
            return None
        # Claiming the model's place has it cleaned with the round, as if we had filled it.
        if self._store:
            upload(self._store, self._request, model)
        elif model.size > limits.PIECE_BYTES_OUT:
            self._shipment(model)
        pickup = self._pickup(submitted.update_name)
        if received := journal.received(self._connection.scratch):
            self._escort.backend_task_id = submitted.task_id
            self._escort.note("collected from the journal")
            return received

        call = Call(self._site.address, {}, answer_bytes=pickup.answer_bytes)
        with suppress(BackendError):  # It has expired, or failed for a cause that may be gone.
            answer = self._run(self._escort.adopt(call, submitted.task_id))
            ending = self._collect(answer, pickup, journal)
            if ending and ending[0].status == "ok":
                return ending
        self._escort.check_not_aborted()
        return None

    def _run_anew(self, journal: Journal) -> Ending:
        message, escort, arrived = self._message(), self._escort, False
        for tries_left in reversed(range(limits.TRANSFER_TRIES)):
            pickup = self._pickup()
            call, shipment = self._call_with_model({**message, "update": pickup.instructions})
            call.answer_bytes = pickup.answer_bytes
            puts = shipment.dispatch(escort) if shipment else {}
            answer = self._run(escort.send(call), partial(journal.record_submitted, pickup.name))

            if not isinstance(missing := answer.fields.get("missing"), list):
                if ending := self._collect(answer, pickup, journal):
                    return ending
            elif shipment and tries_left:
                arrived = shipment.mend(escort, missing, puts)
            elif shipment and arrived:
                raise unshared_folder(answer, "the pieces of the model arrived")
        tries = limits.TRANSFER_TRIES
        raise Fault("error", f"the weights arrived short or corrupt {tries} times")

    def _call_with_model(self, message: dict[str, Any]) -> tuple[Call, Shipment | None]:
        """The model goes by the store if there is one, else in the task if it fits."""
        if (model := self._task.model) is None:
            return self._call(message), None
        if self._store:
            self._escort.note(f"uploading the model to {public_url(self._store.url)}")
            source = upload(self._store, self._request, model)
            self._escort.bytes_sent += model.size
            return self._call({**message, "model": source}), None
        whole = {**message, "model": {"digest": model.digest}}
        room = limits.SUBMIT_BYTES - self._call(whole).size
        if model.size <= limits.PIECE_BYTES_OUT and limits.in_base64(model.size) <= room:
            return self._call(whole, model.chunks), None
        shipment = self._shipment(model)
        return self._call({**message, "model": shipment.source}, slow=True), shipment

    def _collect(self, answer: Answer, pickup: Pickup, journal: Journal) -> Ending | None:
        """The end of a task that ran, or None if its update was damaged beyond fetching again."""
        pickup.learn(answer)
        self._escort.check_not_aborted()
        reply = _reply_in(answer)
        if reply.status != "ok" or not self._task.update_size:
            return reply, None
        if update := pickup.fetch(self._escort, answer):
            journal.record_received(reply, update)
            return reply, update
        return None

    def _message(self) -> dict[str, Any]:
        return {"op": "run", "request": self._request.encode(), "code": self._package().to_json()}

    def _package(self) -> Package:
        program = self._task.program
        if self._request.kind == "echo":
            return _NO_CODE
        return program.package(None if program.portable else self._python())

    def _python(self) -> tuple[int, int]:
        """The workers' version. One task asks for all, and every later answer keeps it fresh."""
        site = self._site
        with site.lock:
            if site.python:
                return site.python
            if not (site.greeting and self._escort.join(site.greeting)):
                site.greeting = self._escort.send(Call(site.address, {"op": "greet"}))
            greeting = site.greeting
        site.learn(self._escort.answer(greeting, "asking for its Python version"))
        if site.python is None:
            raise Fault("rejected", "the endpoint does not say which Python it has")
        return site.python

    def _call(
        self, message: dict[str, Any], data: Sequence[Bytes] = (), *, slow: bool = False
    ) -> Call:
        # Read only now: a round that is tried again has just taken its model off the list.
        with self._site.lock:
            litter = list(self._site.litter)
        call = Call(self._site.address, {**message, "drop": litter}, data, slow=slow)
        if call.size > limits.SUBMIT_BYTES:
            raise Fault(
                "error",
                f"the client, trainer and config take {call.size:,} bytes, and a Globus task "
                f"holds {limits.SUBMIT_BYTES:,}. Have the endpoint load large values from a file",
            )
        return call

    def _run(self, call: Call, on_accepted: Callable[[str], None] = lambda _: None) -> Answer:
        answer = self._escort.answer(call, on_accepted=on_accepted)
        self._site.learn(answer, dropped=call.message.get("drop", ()))
        return answer

    def _shipment(self, model: Broadcast) -> Shipment:
        shipment = Shipment.of(self._connection, self._site, self._request, model)
        return self._held.enter_context(shipment)

    def _pickup(self, name: str | None = None) -> Pickup:
        size = self._task.update_size
        pickup = Pickup(self._connection, self._site, self._store, self._request, size, name)
        self._pickups.append(pickup)
        return pickup


def _reply_in(answer: Answer) -> Reply:
    text = answer.fields.get("reply")
    return Reply.decode(text if isinstance(text, str) else "")
