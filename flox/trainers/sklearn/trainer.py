"""The trainer for scikit-learn estimators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor

from flox.client.context import task_or_idle
from flox.core.arguments import check_kind
from flox.core.config import Config, watched
from flox.core.errors import ArrayError, SettingsError
from flox.core.references import CallableOrName, resolved
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Weights, copy_of
from flox.datasets.rows import row_chunks
from flox.trainers.arrays import FloatRows, as_pair
from flox.trainers.meters import MetricMeans, TrainingMeter
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.sklearn import estimators
from flox.trainers.sklearn.classes import checked_classes, class_weight_by_label
from flox.trainers.sklearn.data import ClassificationData, EstimatorData, RegressionData, row_width
from flox.trainers.sklearn.loop import PartialFitLoop
from flox.trainers.unused_keys import refuse_unused_keys


class SklearnTrainer(Trainer):
    """Trains a scikit-learn linear model or MLP by calling its `partial_fit` on each batch.

    The data is `(x, y)`, where x may be sparse. The number of features is taken from it.

    Args:
        estimator: An `SGDClassifier`, `SGDRegressor`, `Perceptron`, `MLPClassifier` or
            `MLPRegressor`, or a class, function or `"module:name"` that makes one. A fitted one
            with `warm_start=True` is the initial model.
        classes: For a classifier, every label of any endpoint, or their count if they go from 0.
        parameters: Keyword arguments for the estimator.

    Config keys:
        epochs: Passes over the data in each task. Default: 1.
        local_steps: Exactly this many calls of `partial_fit`, in place of `epochs`.
        batch_size: Rows in a call. Default: an MLP's own if it is set, else 32.
        learning_rate: A constant rate, in place of the estimator's own rate and schedule.
        auc: Whether to add AUC to the evaluation of a classifier with two classes.
    """

    reports_steps = True

    # What an estimator with `warm_start` has learned, and from how many rows.
    _learned: Weights | None = None
    _rows_seen = 0

    def __init__(
        self,
        estimator: BaseEstimator | CallableOrName,
        *,
        classes: int | Iterable[Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        check_kind("parameters", parameters, Mapping, "a dict of the estimator's arguments")
        try:
            given, template = _given_and_template(estimator, parameters or {})
            # Not the estimator itself, whose state is tied to one release of scikit-learn.
            self.estimator = type(template)
            self.parameters = estimators.changed_parameters(template)
            self.classes = checked_classes(classes, template)
            if self.classes and isinstance(weights := self.parameters.get("class_weight"), Mapping):
                self.parameters["class_weight"] = class_weight_by_label(weights, self.classes)
            estimators.initialize(self._new_estimator(), self.classes, features=1)
            if getattr(template, "warm_start", False) and estimators.is_fitted(given):
                self._start_from(given)
        except SettingsError:
            raise
        except (TypeError, ValueError) as error:
            raise SettingsError(f"estimator: {error}") from error

    def initial_weights(self, seed: int) -> Weights:
        return copy_of(self._learned or {})

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        x, y = as_pair(data)
        estimator = self._new_estimator()
        if self.classes is None and row_width(y) != 1 and not estimators.is_mlp(estimator):
            raise ArrayError(
                "y", f"it has {row_width(y)} targets a row; a linear model predicts one"
            )
        estimators.initialize(
            estimator, self.classes, row_width(x), row_width(y), setting(config, "seed", 0)
        )
        return estimators.weights_of(estimator)

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        config = watched(config)
        estimator = self.load_model(weights)
        estimator.t_ += self._rows_seen
        dataset = self._checked_data(estimator, data)
        settings = TrainingSettings.from_config(config)
        own_size = self.parameters.get("batch_size")
        if isinstance(own_size, int | np.integer) and config.get("batch_size") is None:
            settings = replace(settings, batch_size=int(own_size))
        loop = PartialFitLoop(estimator, settings, config, dataset.count)
        refuse_unused_keys(
            config, {**loop.optimizer_settings(), "batch_size": [settings.batch_size]}
        )

        meter = TrainingMeter()
        # All is checked by now, and checking it again would be most of a step's time.
        with (
            config_context(assume_finite=True, skip_parameter_validation=True),
            np.errstate(all="ignore"),
        ):
            for rows in loop.batches():
                x = dataset.x[rows]
                losses, metrics = dataset.score(x, rows)
                meter.add_step(losses, len(rows), metrics)
                loop.step(x, dataset.targets(rows))
        trained = estimators.weights_of(estimator)
        trained = {name: trained[name].astype(w.dtype, copy=False) for name, w in weights.items()}
        return Update(trained, dataset.count, meter.metrics(dataset.count), steps=meter.steps)

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        estimator = self.load_model(weights)
        dataset = self._checked_data(estimator, data, auc=self._wants_auc(config))
        means, task = MetricMeans(), task_or_idle()
        features = min(estimator.n_features_in_, 1024)
        widest = max(estimators.layer_sizes(estimator, self.classes, features))
        for chunk in row_chunks(dataset.count, widest):
            if task.aborted:
                break
            rows = np.arange(*chunk.indices(dataset.count))
            losses, metrics = dataset.score(dataset.x[rows], rows)
            means.add({"loss": losses.mean(dtype=np.float64), **metrics}, len(rows))
        return Evaluation(dataset.count, means.result(), counts=dataset.counts())

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        estimator = self.load_model(weights or self.initial_weights_at_endpoint(data, config))
        dataset = self._checked_data(estimator, data, auc=self._wants_auc(config))
        if isinstance(dataset.x, FloatRows):
            dataset.x.check_all()
        if isinstance(dataset, RegressionData):
            dataset.y.check_all()

    def load_model(self, source: WeightsSource) -> Any:
        """Return a fitted estimator with the given weights.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
        """
        estimator = self._new_estimator()
        estimators.load_weights(estimator, self.classes, weights_in(source))
        return estimator

    def _new_estimator(self) -> Any:
        return self.estimator(**self.parameters)

    def _start_from(self, fitted: Any) -> None:
        if self.classes is not None and fitted.classes_.tolist() != self.classes:
            raise SettingsError(
                f"classes must be those that the estimator was fitted on, "
                f"{fitted.classes_.tolist()!r:.80}, since it has warm_start=True"
            )
        weights = estimators.weights_of(fitted)
        self._learned = {name: np.array(array, np.float32) for name, array in weights.items()}
        self._rows_seen = int(fitted.t_ - self.load_model(self._learned).t_)

    def _wants_auc(self, config: Config) -> bool:
        if config.get("auc") and len(self.classes or ()) != 2:
            has = f"has {len(self.classes)}" if self.classes else "is a regressor"
            raise SettingsError(f"auc needs two classes, but this {self.estimator.__name__} {has}")
        return bool(config.get("auc"))

    def _checked_data(self, estimator: Any, data: Any, *, auc: bool = False) -> EstimatorData:
        x, y = as_pair(data)
        if self.classes is None:
            return RegressionData(estimator, x, y)
        return ClassificationData(estimator, x, y, auc=auc)


def _given_and_template(estimator: Any, parameters: Mapping[str, Any]) -> tuple[Any, Any]:
    """The estimator as the user gave or built it, and one that has the `parameters`."""
    given = made = estimator
    if isinstance(estimator, BaseEstimator):
        made = clone(estimator).set_params(**parameters)
    elif isinstance(estimator, str) or callable(estimator):
        given = made = resolved("estimator", estimator)(**parameters)
    if not isinstance(made, BaseEstimator) or not (is_classifier(made) or is_regressor(made)):
        raise SettingsError(
            "estimator must be a scikit-learn classifier or regressor, or a function that "
            f"returns one, not {made!r:.80}"
        )
    estimators.check_supported(made)
    return given, made
