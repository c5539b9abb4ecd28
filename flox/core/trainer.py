"""What a trainer is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from flox.core.config import Config, TaskConfig
from flox.core.dpsgd import DPSGD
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

    Args:
        weights: The trained model.
        samples_count: The number of rows trained on, which is the update's weight in the mean.
        metrics: Means over those rows, such as the loss. They become `train_*` columns.
        steps: The number of optimizer steps taken.
        extras: Arrays of any shape for the strategy's `observe`.
        counts: Totals, such as true positives, which are summed over the endpoints.
            `Trainer.summarize` turns them into metrics that cannot be averaged, such as F1.
        denominators: For a metric that is a mean over something other than rows, such as
            tokens, how many of those there were.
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
    """A model's scores on some data.

    Args:
        samples_count: The number of rows that were scored.
        metrics: Means over those rows, such as the loss.
        counts: Totals, such as true positives, which are summed over the endpoints.
            `Trainer.summarize` turns them into metrics that cannot be averaged, such as F1.
        denominators: For a metric that is a mean over something other than rows, such as
            tokens, how many of those there were.
    """

    samples_count: int
    metrics: Mapping[str, float]
    _: KW_ONLY
    counts: Mapping[str, float] | None = None
    denominators: Mapping[str, float] | None = None


@dataclass(frozen=True, kw_only=True)
class ControllerDefaults:
    """What a trainer gives a controller that was not given its own."""

    #: Keys that lie under those of the controller's config.
    config: Config = field(default_factory=dict)
    selector: Any = None
    evaluate_fn: Any = None


class Trainer(ABC):
    """A model and the way to train it. Subclass it, and define `initial_weights` and `fit`.

    Each task gets a fresh copy of the trainer.
    """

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

    #: Whether endpoints may run `initial_weights` and `buffer_names` in the controller's place,
    #: because these load far more than what travels.
    builds_at_endpoints: bool = False

    #: Whether what a round's `evaluate` leaves in `current_task().state` lasts, as with `fit`.
    keeps_evaluation_state: bool = False

    #: The settings with which `fit` makes each row private, if it does. Its scores then stay at
    #: the endpoint, and it must announce its steps to the task's `plan_private_steps`.
    record_privacy: DPSGD | None = None

    #: The aggregator that replaces FedAvg's mean, if the updates are no models to average, as with
    #: trees. Whatever calculates with updates, such as noise, masks or momentum, is then refused.
    required_aggregator: Any = None

    def for_run(self, config: Config, seed: int, strategy: object) -> Trainer:
        """Return the trainer that a controller uses: this one, or a copy that is set up for it.

        Args:
            config: The controller's config in round 1.
            seed: The run's seed.
            strategy: The strategy that the controller was given, or None.
        """
        return self

    def controller_defaults(self, endpoint_count: int) -> ControllerDefaults:
        """Return the settings that come with the trainer from `for_run`, such as a Flower app's.

        Args:
            endpoint_count: The number of the controller's endpoints.
        """
        return ControllerDefaults()

    def initial_weights(self, seed: int) -> Weights:
        """Return the model before any training. Needed unless the controller is given one.

        Args:
            seed: The run's seed.
        """
        return {}

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        """Return the model before any training, where only an endpoint can build it.

        Args:
            data: What the client loaded: by default `(x, y)`.
            config: The task's config.
        """
        return {}

    def import_weights(self, weights: Mapping[str, Any]) -> Weights:
        """Return `weights` from elsewhere, such as a checkpoint, under this trainer's names."""
        return as_weights(weights)

    @abstractmethod
    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        """Train the model on one endpoint's data, and return an `Update`.

        Args:
            weights: The model, which may be changed in place.
            data: What the client loaded: by default `(x, y)`.
            config: The task's config. Take all randomness from its "seed".
        """

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        """Score the model, and return an `Evaluation`. Needed for any scores but the training's.

        Args:
            weights: The model.
            data: An endpoint's test data, or the controller's `test_data`.
            config: The task's config.
        """
        raise NotImplementedError

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Return metrics computed from `counts`, the sums of all endpoints' `Evaluation.counts`.

        By default these are the totals themselves, and precision, recall and F1 if it can.
        """
        totals = {
            name: total
            for name, total in counts.items()
            if not (name.startswith(OWN_COUNTS) or is_count_of_a_class(name))
        }
        return {**totals, **precision_recall_f1(counts), **self.summarize_own_counts(counts)}

    def summarize_own_counts(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        """Return the metrics from the `counts` named `flox/...`, whatever `summarize` does."""
        return auc(counts) | perplexity(counts)

    def buffer_names(self) -> set[str]:
        """Return the names of the tensors that no gradient trains, which are only averaged."""
        return set()

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:  # noqa: B027
        """Raise if `fit` could not use the data, without training. `Controller.check` calls it.

        Args:
            weights: Zeros in the model's structure.
            data: What the client loaded: by default `(x, y)`.
            config: The task's config.
        """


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
