"""Which nodes a `ServerApp` asks and how it scores, as the defaults of flox's controller."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from flox.core.arguments import real_number
from flox.core.config import Config
from flox.core.trainer import ControllerDefaults
from flox.core.weights import Weights
from flox.strategies import RandomSelector
from flox.trainers.flower.configs import with_flower_names
from flox.trainers.flower.conversion import as_parameters, as_record


@dataclass(frozen=True)
class ServerSettings:
    """The arguments of Flower's strategies that concern the controller, under today's names."""

    fraction_train: float = 1.0
    min_train_nodes: int = 1
    fraction_evaluate: float = 0.0
    #: A function of (weights, round), as the controller takes it.
    evaluate_fn: Callable[[Weights, int], Config] | None = None

    @classmethod
    def from_run_config(cls, run_config: Config) -> ServerSettings:
        """The usual keys, for an app that has no strategy to ask."""
        given = with_flower_names(run_config)
        train, evaluate = (
            real_number(f"the run config's {key}", given.get(key, getattr(cls, key)))
            for key in ("fraction_train", "fraction_evaluate")
        )
        return cls(fraction_train=train, fraction_evaluate=evaluate)

    @classmethod
    def from_strategy(cls, strategy: Any, evaluate_fn: Any = None) -> ServerSettings:
        """Those of a strategy of either of Flower's APIs. Today's gives `start` the function."""
        while hasattr(strategy, "strategy"):  # The wrappers for differential privacy.
            strategy = strategy.strategy

        def argument(name: str, older_name: str) -> Any:
            return getattr(strategy, name, getattr(strategy, older_name, 1))

        if evaluate_fn:
            evaluate_fn = partial(_scores, evaluate_fn)
        elif older_fn := getattr(strategy, "evaluate_fn", None):
            evaluate_fn = partial(_older_scores, older_fn)
        return cls(
            argument("fraction_train", "fraction_fit"),
            argument("min_train_nodes", "min_fit_clients"),
            getattr(strategy, "fraction_evaluate", 1.0),
            evaluate_fn,
        )

    def as_defaults(self, endpoint_count: int) -> ControllerDefaults:
        count = max(int(endpoint_count * self.fraction_train), self.min_train_nodes, 1)
        return ControllerDefaults(
            config={"evaluate": True} if self.fraction_evaluate > 0 else {},
            selector=RandomSelector(count) if count < endpoint_count else None,
            evaluate_fn=self.evaluate_fn,
        )


def _scores(evaluate_fn: Any, weights: Weights, round: int) -> Config:
    return dict(evaluate_fn(round, as_record(weights)) or {})


def _older_scores(evaluate_fn: Any, weights: Weights, round: int) -> Config:
    if (result := evaluate_fn(round, as_parameters(weights), {})) is None:
        return {}
    loss, metrics = result
    return {**metrics, "loss": loss}
