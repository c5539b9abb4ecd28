"""The one place that refuses parts that do not work together. It reads only their traits."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from flox.aggregation.base import Aggregator, Traits, held_by, traits_of
from flox.aggregation.round_fold import RoundFold
from flox.aggregation.secure_mean import SumFold
from flox.client.client import Client
from flox.compression.base import Codec
from flox.controller.roster import Roster
from flox.controller.schedules.base import Schedule
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.correction import GradientRule
from flox.core.errors import SettingsError, warn
from flox.core.trainer import Trainer, overrides
from flox.privacy.accounting import PrivacyCost
from flox.secure.words import MAX_SITES
from flox.strategies.fedavg import FedAvg
from flox.strategies.selectors.base import LearningSelector, Selector


def strategy_for(trainer: Trainer, given: FedAvg | None) -> FedAvg:
    """The strategy, with the aggregator that the trainer requires in place of the default one."""
    strategy = FedAvg() if given is None else given
    if trainer.required_aggregator is not None and strategy.aggregator == FedAvg.aggregator:
        strategy = copy.copy(strategy)
        object.__setattr__(strategy, "aggregator", trainer.required_aggregator)  # It is frozen.
    return strategy


@dataclass(frozen=True)
class Combination:
    """The parts of a federation that must suit each other."""

    roster: Roster
    trainer: Trainer
    client: Client
    strategy: FedAvg
    selector: Selector | None
    schedule: Schedule
    compression: Codec | None

    @property
    def aggregation(self) -> Traits:
        return traits_of(self.strategy.aggregator)

    @property
    def fold_type(self) -> type[RoundFold]:
        return SumFold if self.aggregation.is_masked else self.schedule.fold_type(self.strategy)

    @property
    def least_in_a_sum(self) -> int:
        return max(self.aggregation.min_updates, self.schedule.min_endpoints)

    @property
    def needs_correction(self) -> bool:
        return any(isinstance(value, GradientRule) for value in self.strategy.config().values())

    def check_parts(self) -> None:
        """Raise `SettingsError` for what cannot work under any config."""
        trainer, strategy, schedule = self.trainer, self.strategy, self.schedule
        if schedule.min_endpoints > len(self.roster.members):
            raise SettingsError(
                f"min_endpoints is {schedule.min_endpoints}, but the federation has only "
                f"{len(self.roster.members)}"
            )
        if self.needs_correction and not trainer.corrects_gradients:
            raise SettingsError(
                f"{type(strategy).__name__} corrects the gradients of local training, which "
                f"{type(trainer).__name__} cannot do. MLPTrainer, TorchTrainer and "
                "KerasTrainer can, and so can a trainer of your own that sets corrects_gradients"
            )
        if trainer.required_aggregator is not None:
            self._check_required_aggregator()
        self._check_wrapping()
        if self.roster.groups and (obstacle := self.obstacle_to_groups()):
            member = next(member for member in self.roster.members.values() if member.group)
            raise SettingsError(
                f"a group returns one sum, and so cannot be used with {obstacle}. "
                f"Endpoint {member.name!r} is in the group {member.endpoint.group!r}"
            )
        if privacy := self.aggregation.privacy:
            self._check_privacy(privacy)
        if self.aggregation.is_masked:
            self._check_masking()
        if schedule.buffer_size:
            self._check_enough_updates(schedule.buffer_size)
        only_averages = self.fold_type.only_averages and not overrides(strategy, FedAvg, "step")
        if not trainer.knows_buffers and (privacy or self.compression or not only_averages):
            warn(
                f"{type(trainer).__name__} does not know which tensors are buffers, so a "
                "BatchNorm variance could turn negative under this strategy, schedule or "
                "compression. Give it buffers=[their places], or buffers=[] if there are none"
            )

    def check_config(self, config: Config) -> None:
        """Raise `SettingsError` for what cannot work under this shared config."""
        self.roster.check_task_count(config)
        shares = sorted(member.share_count(config) for member in self.roster.members.values())
        if self.aggregation.privacy and shares[-1] > 1:
            raise self._privacy_error(
                "tasks_per_endpoint, with which an endpoint counts many times"
            )
        if shares[-1] > 1:
            self.refuse_if_masked("tasks_per_endpoint, with which one site would pass for several")
        if not self.schedule.buffer_size:
            most_endpoints = getattr(self.selector, "max_endpoints", len(shares))
            self._check_enough_updates(sum(shares[-most_endpoints:]))

    def check_endpoints_can_evaluate(self, reason: str) -> None:
        can_evaluate = overrides(self.trainer, Trainer, "evaluate")
        if not can_evaluate and not overrides(self.client, Client, "run_evaluation"):
            raise SettingsError(
                f"{reason}, but {type(self.trainer).__name__} has no evaluate method"
            )

    def refuse_if_masked(self, what: str) -> None:
        if self.aggregation.is_masked:
            raise SettingsError(
                f"{type(self.strategy.aggregator).__name__} cannot be used with {what}"
            )

    def _needs_of_single_updates(self, *, is_read: bool) -> dict[str, object]:
        """The strategies and schedules that cannot work with a sum, and whether this has each.

        `is_read` is whether the strategy reads something that the sum lacks.
        """
        strategy, schedule, name = self.strategy, self.schedule, type(self.strategy).__name__
        return {
            f"{name}, which reads each update": is_read,
            f"{name}, which scales each update by its steps": strategy.fold_type.needs_steps,
            "balance, which scales each update by its steps": schedule.balance,
            "Asynchronous, which takes updates one by one": schedule.buffer_size,
        }

    def _check_required_aggregator(self) -> None:
        """Refuse each part that would calculate with updates that are no models."""
        strategy, traits, name = self.strategy, self.aggregation, type(self.strategy).__name__
        aggregator = type(strategy.aggregator).__name__
        needs = {
            f"{aggregator}, which adds noise to them": traits.privacy,
            f"{aggregator}, which masks and sums them": traits.is_masked,
            aggregator: not isinstance(strategy.aggregator, type(self.trainer.required_aggregator)),
            name: overrides(strategy, FedAvg, "step") or not strategy.fold_type.only_averages,
            "balance": self.schedule.balance,
            "Asynchronous": self.schedule.buffer_size,
            "compression": self.compression,
            "a group, which returns their sum": self.roster.groups,
        }
        for what, is_needed in needs.items():
            if is_needed:
                raise SettingsError(
                    f"the updates of {type(self.trainer).__name__} are not weights that can be "
                    f"averaged, so it cannot be used with {what}"
                )

    def obstacle_to_groups(self) -> str | None:
        """The part that could not work with a group's sum, if there is one."""
        aggregator = f"{type(self.strategy.aggregator).__name__}, which needs each update by itself"
        needs = self._needs_of_single_updates(is_read=not self.strategy.takes_partial_means)
        needs[aggregator] = not self.aggregation.takes_partial_means
        return next(filter(needs.get, needs), None)

    def _check_masking(self) -> None:
        """Refuse each part that needs to see a single endpoint's update or scores."""
        selected = min(len(self.roster.members), getattr(self.selector, "max_endpoints", 10**9))
        is_read = any(overrides(self.strategy, FedAvg, m) for m in ("observe", "check_update"))
        needs = self._needs_of_single_updates(is_read=is_read) | {
            f"{type(self.selector).__name__}, which chooses by what each endpoint reports": (
                isinstance(self.selector, LearningSelector)
            ),
            "compression, since masked words are random and do not compress": self.compression,
            f"more than {MAX_SITES} endpoints in a round": selected > MAX_SITES,
        }
        for what, is_needed in needs.items():
            if is_needed:
                self.refuse_if_masked(what)

    def _check_wrapping(self) -> None:
        """Refuse an aggregator that holds another, and would hide one of its traits."""
        outer, traits = self.strategy.aggregator, self.aggregation
        name = type(outer).__name__
        check_kind(f"{name}.wraps", getattr(outer, "wraps", None), Aggregator, "an aggregator")
        for inner in held_by(outer):
            needs = traits_of(inner)
            hides_changes = needs.takes_changes and not traits.takes_changes
            if needs.is_masked:
                raise SettingsError(
                    f"{name} holds a {type(inner).__name__}, under which there are no single "
                    "updates to pass on. Give that to the strategy itself"
                )
            if needs.privacy and needs.privacy != traits.privacy:
                lost = "the run would keep no privacy budget for it"
            elif hides_changes and not hasattr(outer, "takes_changes"):
                lost = "it would be given weights, though it takes changes"
            else:
                continue
            raise SettingsError(
                f"{name} holds a {type(inner).__name__}, and {lost}. Give each aggregator "
                "around it the attribute `wraps`, set to the one to which it passes updates on"
            )

    def _check_enough_updates(self, most: int) -> None:
        if most < (least := self.aggregation.min_updates):
            raise SettingsError(
                f"{self.strategy.aggregator} needs {least} updates in each round, "
                f"but a round has only {most}"
            )

    def _check_privacy(self, privacy: PrivacyCost) -> None:
        """Refuse each way in which an update could reach the model around the noise."""
        strategy, name, fold = self.strategy, type(self.strategy).__name__, self.fold_type
        selector = type(self.selector).__name__
        leaks = {
            f"{name}, which reads each update": overrides(strategy, FedAvg, "observe"),
            f"{name}, which scales by the endpoints' steps": strategy.fold_type.needs_steps,
            "balance, which scales by the endpoints' steps": fold.needs_steps,
            "Asynchronous, in which an endpoint may count many times": self.schedule.buffer_size,
            f"{selector}, which chooses by what endpoints report": isinstance(
                self.selector, LearningSelector
            ),
        }
        for leak, is_open in leaks.items():
            if is_open:
                raise self._privacy_error(leak)
        first = privacy.epsilon({privacy.noise_multiplier: 1})
        if privacy.max_epsilon is not None and first > privacy.max_epsilon:
            raise SettingsError(
                f"max_epsilon is {privacy.max_epsilon:g}, but one round already costs {first:.4g}. "
                "Raise it, or noise_multiplier"
            )

    def _privacy_error(self, cause: str) -> SettingsError:
        return SettingsError(f"PrivateMean cannot be used with {cause}: epsilon would not hold")
