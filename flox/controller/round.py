"""One round of training: whom it selects, the updates that it aggregates, and its step."""

from __future__ import annotations

import logging
import time
from collections.abc import Set
from typing import Any

from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.event import Plan
from flox.controller.groups.packing import Summing
from flox.controller.lost_state import check_discards_are_past, without_discarded_state
from flox.controller.records.recorder import Recorder
from flox.controller.records.round_stats import RoundStats
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.controller.setup.training_plan import TrainingPlan
from flox.core.config import Config
from flox.core.errors import RunDirectoryError, SettingsError, WeightsError
from flox.core.seeds import derive_seed
from flox.core.state_versions import Upkeep
from flox.core.system.profiles import PROFILE_KEY
from flox.core.trainer import MAX_SAMPLES_COUNT, Update
from flox.datasets.rows import TOO_MANY_SHARES
from flox.runs.checkpoints import Checkpoint

_log = logging.getLogger(__name__)
_MOST_EMPTY_SHARES = 100


class Round:
    """The round that follows the checkpoint `before`. To a schedule it is an `OpenRound`."""

    def __init__(
        self,
        federation: Federation,
        plan: Plan,
        before: Checkpoint,
        exchange: Exchange,
        recorder: Recorder,
        buffers: Set[str],
        stats: RoundStats,
    ) -> None:
        self.number = before.round + 1
        self.stats = stats
        self._federation = federation
        self._exchange = exchange
        self._recorder = recorder
        self._buffers = buffers
        self._options = {"profile": True} if plan.is_profiled(self.number) else {}
        self._config = federation.config_in(self.number)
        self._saved_states = before.endpoint_states
        check_discards_are_past(federation, before, self._config)
        self._before = before = without_discarded_state(federation, before, self._config)
        self._training = TrainingPlan(federation, before, self._config, plan.rounds)
        self._step = federation.server_step(before, buffers)
        self._sent: dict[tuple[int, int], int] = {}

        self.schedule_state = dict(before.schedule_state)
        self.one_update_per_endpoint = True
        #: What a masked sum lacked, if it failed.
        self.needed: str | None = None
        extras = self._step.extras(federation.roster.task_count(self._config))
        self.model = exchange.supply.for_training(before, extras)

    @property
    def updates(self) -> int:
        return self.stats.updates

    def select(self, busy: Set[str]) -> list[Member]:
        """Choose who trains, in the order of asking. A selector passes `busy` endpoints over."""
        federation, state = self._federation, self._before.selector_state
        members = federation.chosen_for(self.number, self._config, state, busy)
        traits = self._step.begin(federation.fold_type, selected=len(members))
        self.one_update_per_endpoint = traits.one_update_per_endpoint
        self._min_updates = traits.min_updates
        _log.info("round %d: tasks selected: %d", self.number, len(members))
        return members

    def config_for(self, member: Member) -> Config:
        return self._training.config_for(member)

    def attempt(self, member: Member, local_steps: int | None = None, **plan: Any) -> Attempt:
        config = self.config_for(member)
        if local_steps:
            config["local_steps"] = local_steps
        name = f"{self.number}-{member.index}"
        if repeat := self._sent.get(key := (member.index, member.share), 0):
            config["seed"] = derive_seed(config["seed"], repeat)
        self._sent[key] = repeat + 1
        version, upkeep = self._state_of(member)
        attempt = self._exchange.attempt(
            self._training.operation(**self._options, **plan),
            member,
            config,
            self.model,
            state_version=version,
            upkeep=upkeep,
            name=f"{name}-{member.share}-{repeat}" if member.share or repeat else name,
        )
        attempt.most_samples = self._federation.capped(member, MAX_SAMPLES_COUNT)
        return attempt

    def grouped(self, attempts: list[Attempt]) -> list[Attempt]:
        summing = Summing(
            buffers=sorted(self._buffers),
            checks_overflow=self._step.checks_overflow,
            extras_weights=self._step.extras_weights,
            state_of=self._state_of,
        )
        return self._exchange.grouped(attempts, summing)

    def aggregate(self, attempt: Attempt) -> None:
        """Fold an attempt's update in, if it has a good one, and note how the attempt ended."""
        if attempt.reply.status == "ok" and attempt.value is not None:
            self._fold_in(attempt)
        self.stats.add_state(attempt)
        for own in attempt.by_endpoint():
            self.note(own)

    def aggregate_mean(self, mean: Update) -> None:
        """Take the mean from a masked sum, whose attempts have been noted."""
        self._step.add_mean(mean)

    def note(self, attempt: Attempt) -> None:
        if profile := attempt.reply.result.pop(PROFILE_KEY, None):
            text, name = f"endpoint {attempt.member.label!r}\n{profile}", attempt.member.index
            self._recorder.directory.write_profile(
                attempt.model.made_in + 1, f"endpoint-{name}", text
            )
        self.stats.add(attempt)
        if attempt.reply.status != "ok":
            _stop_if_our_disk_is_full(attempt)
            _stop_if_many_shares_are_empty(attempt)
            self._recorder.failures.log(self.number, attempt)

    def step(self) -> Checkpoint:
        """The next model, with all the state that goes with it. Raises if too few succeeded."""
        federation, stats, before = self._federation, self.stats, self._before
        if needed := self.shortfall():
            self._recorder.directory.clear_journal()  # Running again must ask anew, not replay.
            raise self._recorder.failures.too_few(stats, needed)
        start = time.perf_counter()
        weights, state = self._step.result()
        stats.aggregator_columns = self._step.columns
        del self._step  # Its sums take as much memory as the model, which scoring may need.
        stats.aggregation_seconds += time.perf_counter() - start
        return Checkpoint(
            self.number,
            weights,
            strategy_state=state,
            selector_state=federation.selector_state_after(stats.tasks, before.selector_state),
            schedule_state=self.schedule_state,
            endpoint_states=before.endpoint_states | stats.state_versions,
            config=self._config,
        )

    def evaluation_upkeep(self, busy: Set[str]) -> dict[str, Upkeep]:
        """For each endpoint that saves state as it scores the round's model: what it must keep.

        A `busy` one does not, since its training has begun from the same version.
        """
        if not self._federation.trainer.keeps_evaluation_state:
            return {}
        members = self._federation.evaluating(self._config)
        return {m.name: self._state_of(m)[1] for m in members if m.name not in busy}

    def _state_of(self, member: Member) -> tuple[str | None, Upkeep]:
        label, needed = member.label, self._recorder.needed_states
        version = self.stats.state_versions.get(label, self._before.endpoint_states.get(label))
        return version, needed.upkeep(label, version, self._saved_states.get(label))

    def _fold_in(self, attempt: Attempt) -> None:
        self._recorder.free_older_model()
        start, update, model = time.perf_counter(), attempt.value, attempt.model
        update.samples_count = min(update.samples_count, attempt.most_samples)
        staleness = self._before.round - model.made_in
        try:
            self._step.add(attempt.member.label, update, model.weights, staleness)
        except WeightsError as error:
            self._exchange.reject(attempt, str(error))
        else:
            self.stats.aggregation_seconds += attempt.check_seconds + time.perf_counter() - start

    def shortfall(self) -> str | None:
        """What the round needs, if it has less."""
        if self.needed:
            return self.needed
        if len(self.stats.participants) < (least := self._federation.schedule.min_endpoints):
            return str(least)
        if self.updates < self._min_updates:
            return f"{self._min_updates} updates for {self._federation.strategy.aggregator}"
        return None


def _stop_if_many_shares_are_empty(attempt: Attempt) -> None:
    # If this share has no rows, nor have the later ones, and each would fail in every round.
    member, error = attempt.member, attempt.reply.error
    if member.shares - member.share > _MOST_EMPTY_SHARES and TOO_MANY_SHARES in error:
        raise SettingsError(f"endpoint {member.name!r}: {error}. Ask for fewer tasks")


def _stop_if_our_disk_is_full(attempt: Attempt) -> None:
    # That is no fault of the endpoint, and a round without it would be another model.
    if attempt.reply.disk_full and attempt.member.backend.shares_controller_disk:
        raise RunDirectoryError(
            f"a disk is full. Endpoint {attempt.member.name!r}: {attempt.reply.error}. What was "
            "saved before is whole. Make room, and run again to resume"
        )
