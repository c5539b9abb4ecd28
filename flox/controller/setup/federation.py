"""A controller's arguments, checked and with their defaults filled in."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from flox.client.cache.worker_cache import worker_cache
from flox.client.operations.fetch import BuiltModel
from flox.compression.compressor import Compressor
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.model_supply import ModelSupply
from flox.controller.roster import Member
from flox.controller.setup.compatibility import Combination
from flox.controller.setup.evaluator import Evaluator
from flox.controller.setup.memory import check_room
from flox.core.config import Config, as_json, checked_config
from flox.core.errors import SettingsError, WeightsError
from flox.core.seeds import derive_seed, shuffled
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Trainer, overrides
from flox.core.weight_checks import check_finite, check_structure
from flox.core.weights import Weights, as_weights, copy_of, size_in_bytes
from flox.display.watcher import Watcher
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint, Checkpoints
from flox.strategies.selectors.base import LearningSelector, SelectorState
from flox.strategies.server_step import ServerStep
from flox.transfer.code.program import Program

ConfigFn: TypeAlias = Callable[[int], Mapping[str, Any]]


@dataclass(frozen=True)
class Federation(Combination):
    """All that a controller was given, and what follows from it for any one round."""

    config: Config | ConfigFn
    initial_weights: WeightsSource | None
    evaluator: Evaluator
    checkpoints: Checkpoints
    seed: int
    max_samples_count: int | None
    #: The trainer's keys, which lie under those of `config`.
    default_config: Config = field(default_factory=dict)
    #: The trainer's initial model, if endpoints have built it.
    built: BuiltModel | None = None
    #: Marks what workers keep for this controller, which no other may use.
    controller_id: str = field(default_factory=lambda: os.urandom(12).hex())

    def check(self) -> None:
        """Raise `SettingsError` for what is known not to work, before anything runs."""
        self.check_parts()
        if self.evaluator.test_data is not None and not overrides(
            self.trainer, Trainer, "evaluate"
        ):
            raise SettingsError(
                f"test_data is given, but {type(self.trainer).__name__} has no evaluate method. "
                "Add one, or score the model with evaluate_fn"
            )
        if not callable(self.config):
            self.check_config(config := self.config_in(1))
            self.evaluating(config)

    def exchange(
        self, run_id: str, watcher: Watcher, run_dir: Path | None = None, **options: Any
    ) -> Exchange:
        """An exchange with the schedule's deadlines and retries, unless `options` has others."""
        limits = {
            key: getattr(self.schedule, key) for key in ("timeout", "round_timeout", "retries")
        }
        return Exchange(
            program=Program({"client": self.client, "trainer": self.trainer}),
            watcher=watcher,
            run_id=run_id,
            controller_id=self.controller_id,
            seed=self.seed,
            run_dir=run_dir,
            may_keep_output=not (self.trainer.record_privacy or self.aggregation.is_masked),
            masking={} if self.aggregation.is_masked else None,
            **(limits | options),
        )

    def compressor(self, buffers: Set[str]) -> Compressor | None:
        if self.compression is None:
            return None
        are_votes = self.aggregation.one_update_per_endpoint
        return Compressor(self.compression, buffers, self.strategy.extras_are_gradients, are_votes)

    def model_supply(self, buffers: Set[str], last_round: int) -> ModelSupply:
        return ModelSupply(
            self.compressor(buffers),
            seed=self.seed,
            last_round=last_round,
            trains_twice=(self.schedule.buffer_size or 0) > 1,
        )

    def server_step(self, before: Checkpoint, buffers: Set[str]) -> ServerStep:
        """The arithmetic of the round after `before`."""
        state = before.strategy_state
        return ServerStep(self.strategy, before.round + 1, before.weights, state, buffers)

    def task_config(
        self,
        member: Member,
        shared: Config,
        round_number: int,
        total_rounds: int,
        overlay: Config | None = None,
    ) -> Config:
        return self.roster.config_for(
            member,
            shared,
            overlay or {},
            round=round_number,
            total_rounds=total_rounds,
            seed=self.seed,
        )

    def capped(self, member: Member, samples_count: int) -> int:
        """What a task's rows count for in a mean."""
        most = self.max_samples_count
        return samples_count if most is None else min(samples_count, max(1, most // member.shares))

    def evaluating(self, config: Config) -> list[Member]:
        """The endpoints that score the model on their own test data, given the shared config."""
        members = self.roster.members.values()
        chosen = [m for m in members if m.endpoint.config.get("evaluate", config.get("evaluate"))]
        if chosen:
            self.check_endpoints_can_evaluate("the config sets evaluate")
        return chosen

    def config_in(self, round_number: int) -> Config:
        if callable(self.config):
            given, owner = self.config(round_number), "the config function's result"
            config = checked_config(given, owner, warn_of_typos=round_number == 1)
            self.check_config(config)
            return self.default_config | config
        return self.default_config | self.config

    def scores(self, done: Checkpoint, total_rounds: int) -> Row:
        """The `test_*` columns for the checkpoint's model."""
        reserved = {"round": done.round, "total_rounds": total_rounds, "split": "test"}
        config = {**done.config, **reserved, "seed": derive_seed(self.seed, done.round)}
        with worker_cache.used_by(self.controller_id):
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

    def foreseen_for(self, round_number: int) -> list[Member]:
        """A later round's endpoints, if it does no harm to ask for them early. Otherwise none."""
        if self.selector is None or getattr(self.selector, "is_repeatable", False):
            return self.chosen_for(round_number, {}, {}, frozenset())
        return []

    def selector_state_after(self, tasks: Sequence[Row], state: SelectorState) -> SelectorState:
        if not isinstance(self.selector, LearningSelector):
            return {}
        return dict(as_json(self.selector.learn(tasks, state), "the selector's state"))

    def initial_model(self) -> Weights:
        """The model before round 1. It is empty if it is to come from an endpoint."""
        return self.model_from(self.initial_weights, "initial_weights")

    def buffer_names(self) -> set[str]:
        with worker_cache.used_by(self.controller_id):
            return set(self.built.buffers if self.built else self.trainer.buffer_names())

    def model_from(self, weights: WeightsSource | None, argument: str) -> Weights:
        """A copy of `weights` in the trainer's names and order, or else the trainer's own."""
        source = f"{type(self.trainer).__name__}.initial_weights"
        try:
            with worker_cache.used_by(self.controller_id):
                own = self.built.weights if self.built else self.trainer.initial_weights(self.seed)
            model = as_weights(own)
            if weights is not None:
                source = argument
                given = weights_in(weights)
                if model and not self.trainer.fits_any_model:
                    if isinstance(given, Mapping) and not (self.built and _is_like(given, model)):
                        with worker_cache.used_by(self.controller_id):
                            given = self.trainer.import_weights(given)
                    given = as_weights(given, list(model))
                    check_structure(given, model, model_name="trainer")
                    given = {name: given[name] for name in model}
                elif self.trainer.fits_any_model and isinstance(given, Mapping):
                    given = self.trainer.import_weights(given)
                model = as_weights(given)
            if not model and not overrides(self.trainer, Trainer, "initial_weights_at_endpoint"):
                raise WeightsError("the model has no tensors; it must return a dict of arrays")
            check_finite(model)
        except WeightsError as error:
            raise WeightsError(f"{source}: {error}") from None
        check_room(model, size_in_bytes(model))
        return copy_of(model)


def _is_like(given: Mapping[str, Any], model: Weights) -> bool:
    """Whether weights are from a run of this model: they have its names, and flox's own values."""
    own = (name for name in model if name.startswith("flox."))
    return given.keys() == model.keys() and all(np.array_equal(given[n], model[n]) for n in own)
