"""What a trainer is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from flox.core.config import Config, TaskConfig
from flox.core.errors import SettingsError
from flox.core.metrics.auc import auc
from flox.core.metrics.confusion import is_count_of_a_class, precision_recall_f1
from flox.core.metrics.perplexity import perplexity
from flox.core.weights import Weights, as_weights

#: The prefix of the counts that flox keeps for its own metrics.
OWN_COUNTS = "flox/"
#: No endpoint has more rows, or takes more steps.
MAX_SAMPLES_COUNT = 10**12


@dataclass
class Update:
    """The outcome of training at one endpoint.

    `samples_count` is the number of rows trained on, and the update's weight in the mean.
    `steps` is the number of optimizer steps taken. `extras` are arrays for the strategy.
    `counts` and `denominators` are as in `Evaluation`.
    """

    weights: Weights
    samples_count: int
    metrics: Mapping[str, Any] | None = None
    _: KW_ONLY
    steps: int | None = None
    extras: Weights | None = None
    counts: Mapping[str, float] | None = None
    denominators: Mapping[str, float] | None = None


@dataclass
class BoundedUpdate(Update):
    """An update with the bound that `check_finite` found, which saves a second pass over it."""

    bound: float = math.inf


def is_within(update: Update, limit: float) -> bool:
    """Whether it is known, without a look, that no value of the update is beyond `limit`."""
    return isinstance(update, BoundedUpdate) and update.bound <= limit / 2


@dataclass
class Evaluation:
    """A model's scores on `samples_count` rows.

    `metrics` are means over those rows. For one that is a mean over something else, such as
    tokens, `denominators` says how many of those there were. `counts` are totals, such as true
    positives, that `Trainer.summarize` turns into metrics that cannot be averaged, such as F1.
    """

    samples_count: int
    metrics: Mapping[str, float]
    _: KW_ONLY
    counts: Mapping[str, float] | None = None
    denominators: Mapping[str, float] | None = None


class Trainer(ABC):
    """A model and the way to train it. Each task gets a fresh copy of the trainer."""

    #: Whether the endpoint loads data for this trainer. If not, `data` is None.
    needs_data: bool = True

    #: Whether the controller's `initial_weights` may have another structure than the trainer's.
    fits_any_model: bool = False

    #: Whether `fit` applies `current_task().correction`, as FedProx and Scaffold need.
    corrects_gradients: bool = False

    #: Whether `fit` is sure to give `Update.steps`. If not, FedNova and balancing try it first.
    reports_steps: bool = False

    #: False if the model may have buffers that `buffer_names` does not give.
    knows_buffers: bool = True

    def initial_weights(self, seed: int) -> Weights:
        """The model before any training. Needed unless the controller is given one."""
        return {}

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        """In place of `initial_weights`, for a model that only an endpoint can build."""
        return {}

    def import_weights(self, weights: Mapping[str, Any]) -> Weights:
        """Weights from elsewhere, such as a library's checkpoint, under this trainer's names."""
        return as_weights(weights)

    @abstractmethod
    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        """Train `weights`, which may be changed in place, on one endpoint's data."""

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        """Score `weights` on `data`. Needed for `test_data` and `config["evaluate"]`."""
        raise NotImplementedError

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Metrics computed from the summed `Evaluation.counts`.

        By default these are the totals themselves, and precision, recall and F1 if it can.
        """
        totals = {
            name: total
            for name, total in counts.items()
            if not (name.startswith(OWN_COUNTS) or is_count_of_a_class(name))
        }
        return {**totals, **precision_recall_f1(counts), **self.summarize_own_counts(counts)}

    def summarize_own_counts(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """The metrics from the counts named `flox/...`, which no override of `summarize` loses."""
        return auc(counts) | perplexity(counts)

    def buffer_names(self) -> set[str]:
        """The tensors that no gradient trains, which are only ever averaged."""
        return set()

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:  # noqa: B027
        """Raise if `fit` could not use `data`, without training. `Controller.check` calls it."""


def overrides(instance: object, base: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is not getattr(base, method)


def evaluate_with(trainer: Trainer, weights: Weights, data: Any, config: Config) -> Evaluation:
    config = TaskConfig(config)
    evaluation = trainer.evaluate(weights, data, config)
    if not isinstance(evaluation, Evaluation):
        raise SettingsError(
            f"{type(trainer).__name__}.evaluate must return a flox.Evaluation, "
            f"not {type(evaluation).__name__}"
        )
    if "auc" not in config.read and config.get("auc"):
        raise SettingsError(
            f"the config has auc: true, but {type(trainer).__name__}.evaluate does not read it. "
            "Add the counts of a flox.LogitHistogram to its Evaluation, or remove the key"
        )
    return evaluation


def summary_of(
    trainer: Trainer, counts: Mapping[str, float] | None, metrics: Collection[str] = ()
) -> dict[str, float]:
    """All the metrics that come from `counts`. A mere total replaces none of `metrics`."""
    theirs = {name: n for name, n in (counts or {}).items() if not name.startswith(OWN_COUNTS)}
    summary = trainer.summarize(theirs) if theirs else {}
    own = trainer.summarize_own_counts(counts or {})
    if overrides(trainer, Trainer, "summarize"):
        return {**own, **summary}
    taken = theirs.keys() & metrics
    return {**{name: n for name, n in summary.items() if name not in taken}, **own}
