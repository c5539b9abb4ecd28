"""A controller's arguments, checked and with their defaults filled in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

from flox.aggregation.base import LearningSelector, Selector, SelectorState
from flox.aggregation.private_mean import PrivateMean
from flox.client.client import Client
from flox.controller.records.budget import check_private
from flox.controller.roster import Member, Roster
from flox.controller.schedules.base import Schedule
from flox.controller.setup.evaluator import Evaluator
from flox.core.config import PROXIMAL_KEY, VARIATES_KEY, Config, as_json, checked_config
from flox.core.errors import SettingsError, WeightsError, warn
from flox.core.seeds import derive_seed, shuffled
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Trainer, overrides
from flox.core.weights import Weights, as_weights, check_finite, check_structure, copy_of
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint, Checkpoints
from flox.strategies import FedAvg, OortSelector, RandomSelector
from flox.transfer.code.program import Program

ConfigFn: TypeAlias = Callable[[int], Mapping[str, Any]]


@dataclass(frozen=True)
class Federation:
    roster: Roster
    trainer: Trainer
    client: Client
    strategy: FedAvg
    selector: Selector | None
    schedule: Schedule
    config: Config | ConfigFn
    initial_weights: WeightsSource | None
    evaluator: Evaluator
    checkpoints: Checkpoints
    seed: int
    max_samples_count: int | None

    def __post_init__(self) -> None:
        if self.schedule.min_endpoints > len(self.roster.members):
            raise SettingsError(
                f"min_endpoints is {self.schedule.min_endpoints}, but the federation has only "
                f"{len(self.roster.members)}"
            )
        if self.evaluator.test_data is not None and not self._can_evaluate:
            raise SettingsError(
                f"test_data is given, but {type(self.trainer).__name__} has no evaluate method. "
                "Add one, or score the model with evaluate_fn"
            )
        if self.needs_correction and not self.trainer.corrects_gradients:
            raise SettingsError(
                f"{type(self.strategy).__name__} corrects the gradients of local training, which "
                f"{type(self.trainer).__name__} cannot do. MLPTrainer, TorchTrainer and "
                "KerasTrainer can, and so can a trainer of your own that sets corrects_gradients"
            )
        if not self.trainer.knows_buffers and not self._only_averages:
            warn(
                f"{type(self.trainer).__name__} does not know which tensors are buffers, so a "
                "BatchNorm variance could turn negative under this strategy or schedule. Give it "
                "buffers=[their places], or buffers=[] if there are none"
            )
        most_updates = self.schedule.buffer_size
        if not callable(self.config):
            self.roster.check_task_count(self.config)
            self.evaluating(self.config)
            self._check_private(self.config)
            most_updates = most_updates or self._most_tasks(self.config)
        if most_updates and most_updates < self._min_updates:
            raise SettingsError(
                f"{self.strategy.aggregator} needs {self._min_updates} updates in each round, "
                f"but a round has only {most_updates}"
            )

    @property
    def needs_correction(self) -> bool:
        return bool(self.strategy_config().keys() & {PROXIMAL_KEY, VARIATES_KEY})

    @property
    def needs_steps(self) -> bool:
        return self.strategy.normalizes_steps or self.schedule.balance

    @property
    def _only_averages(self) -> bool:
        strategy, schedule = self.strategy, self.schedule
        takes_steps = overrides(strategy, FedAvg, "step") or self.needs_steps
        adds_noise = isinstance(strategy.aggregator, PrivateMean)
        return not (takes_steps or adds_noise or schedule.buffer_size)

    def _most_tasks(self, config: Config) -> int:
        shares = sorted(member.share_count(config) for member in self.roster.members.values())
        if isinstance(self.selector, RandomSelector | OortSelector):
            return sum(shares[-self.selector.count :])
        return sum(shares)

    def _check_private(self, config: Config) -> None:
        if isinstance(mean := self.strategy.aggregator, PrivateMean):
            has_shares = self.roster.task_count(config) > len(self.roster.members)
            check_private(mean, self.strategy, self.selector, self.schedule, has_shares=has_shares)

    def capped(self, member: Member, samples_count: int) -> int:
        """What a task's rows count for in a mean."""
        most = self.max_samples_count
        return samples_count if most is None else min(samples_count, max(1, most // member.shares))

    @property
    def _min_updates(self) -> int:
        return getattr(self.strategy.aggregator, "min_updates", 1)

    def shortfall(self, endpoints: int, updates: int) -> str | None:
        """What a round needs, if it has less."""
        if endpoints < self.schedule.min_endpoints:
            return str(self.schedule.min_endpoints)
        if updates < self._min_updates:
            return f"{self._min_updates} updates for {self.strategy.aggregator}"
        return None

    def strategy_config(self) -> Config:
        return dict(as_json(self.strategy.config(), "the strategy's config"))

    @property
    def _can_evaluate(self) -> bool:
        return overrides(self.trainer, Trainer, "evaluate")

    def evaluating(self, config: Config) -> list[Member]:
        """The endpoints that score the model on their own test data, given the shared config."""
        members = self.roster.members.values()
        chosen = [m for m in members if m.endpoint.config.get("evaluate", config.get("evaluate"))]
        if chosen:
            self.check_endpoints_can_evaluate("the config sets evaluate")
        return chosen

    def check_endpoints_can_evaluate(self, reason: str) -> None:
        if not self._can_evaluate and not overrides(self.client, Client, "run_evaluation"):
            raise SettingsError(
                f"{reason}, but {type(self.trainer).__name__} has no evaluate method"
            )

    def program(self) -> Program:
        return Program({"client": self.client, "trainer": self.trainer})

    def config_in(self, round_number: int) -> Config:
        if callable(self.config):
            given, owner = self.config(round_number), "the config function's result"
            config = checked_config(given, owner, warn_of_typos=round_number == 1)
            self.roster.check_task_count(config)
            self._check_private(config)
            return config
        return self.config

    def scores(self, done: Checkpoint, total_rounds: int) -> Row:
        reserved = {"round": done.round, "total_rounds": total_rounds, "split": "test"}
        config = {**done.config, **reserved, "seed": derive_seed(self.seed, done.round)}
        return self.evaluator.scores(done.weights, config)

    def chosen_for(
        self, round_number: int, config: Config, state: SelectorState, busy: Set[str]
    ) -> list[Member]:
        """The round's endpoints, in the order in which they are asked and averaged."""
        names = list(self.roster.members)
        if self.selector is not None:
            names = [name for name in names if name not in busy] or names
            seed = derive_seed(self.seed, round_number, 0)
            names = list(self.selector.select(names, seed, state))
            known = self.roster.members.keys() & names
            if len(known) != len(names) or len(known) < self.schedule.min_endpoints:
                raise SettingsError(
                    f"the selector must choose at least min_endpoints "
                    f"({self.schedule.min_endpoints}) of the endpoints, each once, "
                    f"but it chose {names!r:.200}"
                )
        names = shuffled(names, derive_seed(self.seed, round_number, 1))
        return [share for name in names for share in self.roster.members[name].split(config)]

    def selector_state_after(self, tasks: Sequence[Row], state: SelectorState) -> SelectorState:
        if not isinstance(self.selector, LearningSelector):
            return {}
        return dict(as_json(self.selector.learn(tasks, state), "the selector's state"))

    def initial_model(self) -> Weights:
        """The trainer's own weights, or the given ones in the trainer's order.

        Empty if they are to come from an endpoint.
        """
        source = f"{type(self.trainer).__name__}.initial_weights"
        try:
            model = as_weights(self.trainer.initial_weights(self.seed))
            if self.initial_weights is not None:
                source, given = "initial_weights", weights_in(self.initial_weights)
                if model and not self.trainer.fits_any_model:
                    if isinstance(given, Mapping):
                        given = self.trainer.import_weights(given)
                    given = as_weights(given, list(model))
                    check_structure(given, model, model_name="trainer")
                    given = {name: given[name] for name in model}
                model = as_weights(given)
            if not model and not overrides(self.trainer, Trainer, "initial_weights_at_endpoint"):
                raise WeightsError("the model has no tensors; it must return a dict of arrays")
            check_finite(model)
        except WeightsError as error:
            raise WeightsError(f"{source}: {error}") from None
        return copy_of(model)
