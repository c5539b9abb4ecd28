"""One round: the tasks that it gives out, the updates that it takes in, and where it ends."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Set

from flox.aggregation.weighted_mean import WeightedMean
from flox.controller.acceptance import accepted_update
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.lost_state import without_discarded_state
from flox.controller.records.failure_log import FailureLog
from flox.controller.records.needed_states import NeededStates
from flox.controller.records.round_stats import RoundStats
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.controller.stepping import ServerStep
from flox.controller.tasks import TaskMaker
from flox.core.config import Config
from flox.core.errors import RunDirectoryError, SettingsError, WeightsError
from flox.core.profiles import PROFILE_KEY
from flox.core.trainer import Update
from flox.datasets.rows import TOO_MANY_SHARES
from flox.runs.checkpoints import Checkpoint
from flox.runs.directory import RunDirectory

_MOST_EMPTY_SHARES = 100


class Round:
    """The round after `before`, as a schedule plays it. `orders` are keys for every task."""

    def __init__(
        self,
        federation: Federation,
        before: Checkpoint,
        *,
        tally: RoundStats,
        orders: Config,
        buffers: Set[str],
        needed_states: NeededStates,
        tasks: TaskMaker,
        directory: RunDirectory,
        complaints: FailureLog,
    ) -> None:
        self._federation = federation
        self._tasks = tasks
        self._directory = directory
        self._complaints = complaints
        self._config = federation.config_in(tally.round)
        self._orders = federation.strategy_config() | orders
        self._needed_states = needed_states
        self._saved_states = before.endpoint_states
        self._before = before = without_discarded_state(federation, before, self._config)
        self._sent: Counter[Member] = Counter()

        self.number = tally.round
        self.tally = tally
        self.schedule_state = dict(before.schedule_state)
        #: Whether the aggregator counts votes, of which nobody may then have two.
        self.is_vote = not isinstance(federation.strategy.aggregator, WeightedMean)
        self._step = ServerStep(federation.strategy, federation.schedule, before, buffers)
        extras = self._step.extras(federation.roster.task_count(self._config))
        self.handout = RoundModel(self.number, before.weights, extras)

    def choose(self, busy: Set[str] = frozenset()) -> list[Member]:
        """Those who train, in the order of asking. A selector passes `busy` endpoints over."""
        state = self._before.selector_state
        members = self._federation.chosen_for(self.number, self._config, state, busy)
        self._step.begin(selected=len(members))
        return members

    def config_for(self, member: Member) -> Config:
        return self._tasks.config_for(member, self._config, self.number) | self._orders

    def attempt(self, member: Member, plan: Config | None = None) -> Attempt:
        """A new task, with `plan` laid over its config."""
        label = member.label
        version = self.tally.state_versions.get(label, self._before.endpoint_states.get(label))
        self._sent[member] += 1
        return self._tasks.training(
            member,
            self.handout,
            self.config_for(member) | (plan or {}),
            state_version=version,
            upkeep=self._needed_states.upkeep(label, version, self._saved_states.get(label)),
            repeat=self._sent[member] - 1,
        )

    def absorb(self, attempt: Attempt, handout: RoundModel) -> None:
        """Record an attempt that began with `handout`, and fold its update in if that is good."""
        start, update = time.perf_counter(), None
        try:
            if attempt.reply.status == "ok":
                update = self._fold_in(attempt, handout)
                self.tally.aggregation_seconds += time.perf_counter() - start
        except WeightsError as error:
            attempt.reject(str(error))
        finally:
            attempt.discard_update()
        if profile := attempt.reply.result.pop(PROFILE_KEY, None):
            text = f"endpoint {attempt.member.label!r}\n{profile}"
            self._directory.write_profile(handout.round, f"endpoint-{attempt.member.index}", text)
        self.tally.add(attempt, update)
        if update is None:
            _stop_if_our_disk_is_full(attempt)
            _stop_if_many_shares_are_empty(attempt)
            self._complaints.log(self.number, attempt)

    def finish(self) -> Checkpoint:
        """Step the model. Raise if too few succeeded."""
        federation, tally, before = self._federation, self.tally, self._before
        if needed := federation.shortfall(len(tally.participants), tally.updates):
            self._directory.clear_journal()  # Running again must ask anew, not replay this.
            raise self._complaints.too_few(tally, needed)
        start = time.perf_counter()
        weights, state = self._step.result()
        tally.aggregation_seconds += time.perf_counter() - start
        return Checkpoint(
            self.number,
            weights,
            strategy_state=state,
            selector_state=federation.selector_state_after(tally.tasks, before.selector_state),
            schedule_state=self.schedule_state,
            endpoint_states=before.endpoint_states | tally.state_versions,
            config=self._config,
        )

    def _fold_in(self, attempt: Attempt, handout: RoundModel) -> Update:
        update = accepted_update(attempt.outcome, handout.weights, handout.extras)
        update.samples_count = self._federation.capped(attempt.member, update.samples_count)
        self._step.add(attempt.member.label, update, handout.weights, self.number - handout.round)
        return update


def _stop_if_many_shares_are_empty(attempt: Attempt) -> None:
    """If this share has no rows, nor have the later ones, and each would fail in every round."""
    member, error = attempt.member, attempt.reply.error
    if member.shares - member.share > _MOST_EMPTY_SHARES and TOO_MANY_SHARES in error:
        raise SettingsError(f"endpoint {member.name!r}: {error}. Ask for fewer tasks")


def _stop_if_our_disk_is_full(attempt: Attempt) -> None:
    """That is no fault of the endpoint, and a round without it would be another model."""
    if attempt.reply.disk_full and attempt.member.backend.shares_controller_disk:
        raise RunDirectoryError(
            f"a disk is full. Endpoint {attempt.member.name!r}: {attempt.reply.error}. What was "
            "saved before is whole. Make room, and run again to go on"
        )
