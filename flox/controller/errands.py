"""Tasks beside the training: scoring a model at the endpoints, and fetching one from them."""

from __future__ import annotations

from collections.abc import Iterable

from flox.controller.acceptance import accepted_weights
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.dispatcher import Dispatcher
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.controller.tasks import TaskMaker
from flox.core.errors import FloxError, WeightsError
from flox.core.messages import Kind
from flox.core.weights import Weights, copy_of
from flox.display.watcher import Watcher
from flox.display.wording import some_of
from flox.runs.cells import one_line
from flox.runs.checkpoints import Checkpoint
from flox.transfer.broadcast import Broadcast


class FetchError(FloxError):
    """An endpoint gave no weights."""


class Errands:
    """They have the schedule's deadlines and retries."""

    def __init__(
        self,
        federation: Federation,
        tasks: TaskMaker,
        watcher: Watcher,
        beside: Dispatcher | None = None,
    ) -> None:
        self._federation = federation
        self._tasks = tasks
        self._dispatcher = Dispatcher(watcher, retries=federation.schedule.retries, beside=beside)

    def evaluate(
        self, members: Iterable[Member], at: Checkpoint, model: Broadcast
    ) -> EndpointScores:
        """`model` on each member's test data."""
        ended = self._see_through(self._tasks.errand("evaluate", m, at, model) for m in members)
        board = EndpointScores(at.round, self._federation)
        for attempt in sorted(ended, key=lambda attempt: attempt.member.index):
            board.add(attempt)
        return board

    def initial_weights(self) -> Weights:
        """From the first endpoint, in the federation's order, that gives them."""
        before = Checkpoint(0, {}, config=self._federation.config_in(1))
        causes = []
        for member in self._federation.roster.members.values():
            try:
                return self._fetch("initial", member, before, "the trainer's model has no tensors")
            except FetchError as error:
                causes.append(str(error))
        raise FetchError(f"no endpoint gave the initial model: {some_of(causes, 10, '; ')}")

    def local_weights(self, member: Member, at: Checkpoint) -> Weights:
        none_kept = (
            "it has no saved model. An endpoint keeps one once it has trained with "
            "keep_local_model true in its config"
        )
        if member.name not in at.endpoint_states:
            raise FetchError(f"endpoint {member.name!r}: {none_kept}")
        return self._fetch("local", member, at, none_kept)

    def _fetch(self, kind: Kind, member: Member, at: Checkpoint, if_empty: str) -> Weights:
        last = self._see_through([self._tasks.errand(kind, member, at)])[-1]
        whom = f"endpoint {member.name!r}"
        try:
            if last.reply.status != "ok":
                raise FetchError(one_line(f"{whom} ({last.reply.status}): {last.reply.error}"))
            if weights := accepted_weights(last.outcome, at.weights):
                return copy_of(weights)
            raise FetchError(f"{whom}: {if_empty}")
        except WeightsError as error:
            raise FetchError(one_line(f"{whom} (rejected): {error}")) from None
        finally:
            last.discard_update()

    def _see_through(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        return self._dispatcher.see_through(attempts, self._federation.schedule.round_timeout)
