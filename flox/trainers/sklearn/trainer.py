"""The trainer for scikit-learn estimators."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from flox.client.context import task_or_idle
from flox.core.arguments import check_kind, whole_number
from flox.core.config import Config, as_json
from flox.core.errors import ArrayError, SettingsError, WeightsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Weights
from flox.datasets.rows import row_chunks
from flox.trainers.batches import batches
from flox.trainers.meters import Means, TrainingMeter
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.sklearn import estimators
from flox.trainers.sklearn.examples import Classification, Regression, features_and_targets, width


class SklearnTrainer(Trainer):
    """Trains a linear model or an MLP by calling its `partial_fit` on each batch.

    `estimator` is one, or a class or function that makes one from the keywords in `parameters`.
    A classifier needs `classes`: every label that any endpoint has, or their number if they count
    from 0. The number of features is taken from an endpoint's data.
    """

    reports_steps = True

    def __init__(
        self,
        estimator: BaseEstimator | CallableOrName,
        *,
        classes: int | Iterable[Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        check_kind("parameters", parameters, Mapping, "a dict of the estimator's arguments")
        try:
            template = _made(estimator, parameters or {})
            # Not the estimator itself, whose state is tied to one release of scikit-learn.
            self.estimator = type(template)
            self.parameters = estimators.changed_parameters(template)
            self.classes = _checked_classes(classes, template)
            estimators.start(self._new(), self.classes, features=1)
        except SettingsError:
            raise
        except (TypeError, ValueError) as error:
            raise SettingsError(f"estimator: {error}") from error

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        x, y = features_and_targets(data)
        estimator = self._new()
        if self.classes is None and width(y) != 1 and not estimators.is_mlp(estimator):
            raise ArrayError("y", f"it has {width(y)} targets a row; a linear model predicts one")
        estimators.start(estimator, self.classes, width(x), width(y), setting(config, "seed", 0))
        return estimators.weights_of(estimator)

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        estimator = self.load_model(weights)
        examples = self._examples(estimator, data)
        if isinstance(own_size := self.parameters.get("batch_size"), int):
            config = {**config, "batch_size": setting(config, "batch_size", own_size)}
        settings = TrainingSettings.from_config(config)
        _configure(estimator, settings, config, examples.count)

        meter = TrainingMeter()
        # All is checked by now, and checking it again would be most of a step's time.
        with (
            config_context(assume_finite=True, skip_parameter_validation=True),
            np.errstate(all="ignore"),
        ):
            for rows in batches(examples.count, settings):
                x = examples.x[rows]
                losses, metrics = examples.score(x, rows)
                meter.add_step(losses, len(rows), metrics)
                _step(estimator, x, examples.targets(rows))
        trained = estimators.weights_of(estimator)
        trained = {name: trained[name].astype(w.dtype, copy=False) for name, w in weights.items()}
        return Update(trained, examples.count, meter.metrics(examples.count), steps=meter.steps)

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        estimator = self.load_model(weights)
        examples = self._examples(estimator, data)
        means, task = Means(), task_or_idle()
        for chunk in row_chunks(examples.count, min(estimator.n_features_in_, 1024)):
            if task.aborted:
                break
            rows = np.arange(*chunk.indices(examples.count))
            losses, metrics = examples.score(examples.x[rows], rows)
            means.add({"loss": losses.mean(dtype=np.float64), **metrics}, len(rows))
        return Evaluation(examples.count, means.result(), counts=examples.counts())

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        estimator = self.load_model(weights or self.initial_weights_at_endpoint(data, config))
        self._examples(estimator, data).check_all()

    def load_model(self, source: WeightsSource) -> Any:
        """A fitted estimator with the weights of a run, its folder, a file or a dict."""
        estimator = self._new()
        estimators.restore(estimator, self.classes, weights_in(source))
        return estimator

    def _new(self) -> Any:
        return self.estimator(**self.parameters)

    def _examples(self, estimator: Any, data: Any) -> Classification | Regression:
        kind = Regression if self.classes is None else Classification
        return kind(estimator, *features_and_targets(data))


def _made(estimator: Any, parameters: Mapping[str, Any]) -> Any:
    if isinstance(estimator, BaseEstimator):
        made = clone(estimator).set_params(**parameters)
    elif isinstance(estimator, str) or callable(estimator):
        made = resolved("estimator", estimator)(**parameters)
    else:
        made = estimator
    if not isinstance(made, BaseEstimator) or not (is_classifier(made) or is_regressor(made)):
        raise SettingsError(
            "estimator must be a scikit-learn classifier or regressor, or a function that "
            f"returns one, not {made!r:.80}"
        )
    estimators.check_supported(made)
    return made


def _checked_classes(classes: Any, estimator: Any) -> list[Any] | None:
    name = type(estimator).__name__
    if not is_classifier(estimator):
        if classes is not None:
            raise SettingsError(f"{name} is a regressor, and takes no classes")
        return None
    if classes is None:
        raise SettingsError(
            f"{name} needs classes, such as range(10), since an endpoint may lack some of them"
        )
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        return list(range(whole_number("classes", classes, minimum=2)))
    labels = as_json(list(classes), "classes")
    is_uniform = any(all(isinstance(c, kind) for c in labels) for kind in (str, int | float))
    if not is_uniform or len(set(labels)) < 2:
        raise SettingsError(f"classes must be two or more numbers, or texts, not {labels!r:.80}")
    return sorted(set(labels))


def _configure(estimator: Any, settings: TrainingSettings, config: Config, rows: int) -> None:
    changes: dict[str, Any] = {"random_state": np.random.RandomState(settings.seed)}
    if config.get("learning_rate") is not None:
        rate = settings.learning_rate
        changes |= {"learning_rate": "constant", "eta0": rate, "learning_rate_init": rate}
    if estimators.is_mlp(estimator):
        # It would take each batch for an epoch, and with warm_start demand every class in it.
        changes |= {"n_iter_no_change": math.inf, "warm_start": False, "shuffle": False}
    known = estimator.get_params(deep=False)
    estimator.set_params(**{name: value for name, value in changes.items() if name in known})

    # A falling rate goes on from round to round. The default would else start each at about 10.
    steps, size = settings.local_steps, min(settings.batch_size, rows)
    rows_a_round = steps * size if steps else settings.epochs * rows
    estimator.t_ += (setting(config, "round", 1) - 1) * rows_a_round


def _step(estimator: Any, x: Any, y: Any) -> None:
    if estimators.is_mlp(estimator):
        estimator.batch_size = len(y)
    try:
        estimator.partial_fit(x, y)
    except ValueError as error:
        if "overflow" in str(error) or "non-finite" in str(error):
            raise WeightsError(
                "the weights diverged. Scale the features, or lower the learning_rate"
            ) from error
        raise
