"""The trainer for gradient-boosted trees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xgboost

from flox.client.context import task_or_idle
from flox.core.arguments import check_kind
from flox.core.config import Config, as_json, watched
from flox.core.errors import SettingsError
from flox.core.sources import WeightsSource, weights_in
from flox.core.trainer import Evaluation, Trainer, Update
from flox.core.weights import Array, Weights
from flox.trainers.meters import TrainingMeter
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.unused_keys import refuse_unused_keys
from flox.trainers.xgboost.bagging import TreeBagging
from flox.trainers.xgboost.boosters import booster_of, trees_in
from flox.trainers.xgboost.data import TreeData, outputs_of
from flox.trainers.xgboost.forest import Forest
from flox.trainers.xgboost.leaves import leaf_sums
from flox.trainers.xgboost.parameters import TreeParameters


class XGBoostTrainer(Trainer):
    """Boosts trees with XGBoost. In each round, every endpoint adds trees to the shared model.

    The data is `(x, y)`, where x may be sparse or hold NaN for missing values. The trees tell of
    the rows that they were grown on, and neither noise nor masks can be applied to them.

    Args:
        params: The parameters of `xgboost.train`. The objective is `reg:squarederror` (the
            default), `binary:logistic`, or `multi:softprob` or `multi:softmax` with `num_class`.
            With several endpoints, `subsample`, `min_child_weight` and `lambda` default lower.

    Config keys:
        epochs: Boosting iterations in each task. Default: 1.
        local_steps: The same, in place of `epochs`.
        learning_rate: The rate, in place of `eta` in `params`.
        auc: Whether to add AUC to the evaluation of a model with two classes.
    """

    reports_steps = True

    def __init__(self, params: Mapping[str, Any] | None = None) -> None:
        check_kind("params", params, Mapping, "a dict of XGBoost's parameters")
        self.params = as_json(params or {}, "params")
        self._parameters.check_with_library()

    @property
    def required_aggregator(self) -> TreeBagging:
        """It adds the endpoints' new trees, and sets the last round's leaves from all rows."""
        return TreeBagging(self._parameters)

    def initial_weights_at_endpoint(self, data: Any, config: Config) -> Weights:
        parameters = self._parameters
        rows = TreeData(data, parameters.classes)
        # All sites must start from one score. One site's classes may be far from typical.
        if (score := parameters.base_score) is None:
            score = 0.5 if parameters.classes else float(rows.y.mean(dtype=np.float64))
        model = Forest(parameters.objective, parameters.outputs, rows.x.shape[1], score, {})
        return model.as_weights()

    def fit(self, weights: Weights, data: Any, config: Config) -> Update:
        config, parameters = watched(config), self._parameters
        self._check_config(config)
        model, rows = parameters.checked_model(weights), TreeData(data, parameters.classes)
        params = parameters.for_task(model, config)
        refuse_unused_keys(config, {"learning_rate": [params.get("eta")]})
        matrix = rows.matrix(model, params["nthread"])
        booster, meter = xgboost.Booster(params, [matrix]), TrainingMeter()
        for step in range(TrainingSettings.from_config(config).most_passes):
            booster.update(matrix, step)
            losses, metrics = rows.scores(booster.predict(matrix, output_margin=True))
            meter.add_step(losses, rows.count, metrics)
            if task_or_idle().aborted:
                break
        trees = trees_in(booster, model).as_weights()
        update = Update(trees, rows.count, meter.metrics(rows.count), steps=meter.steps)
        if parameters.pools_leaves(config) and len(model.columns["round_trees"]):
            sums = leaf_sums(model, rows, matrix.get_base_margin(), parameters, params["nthread"])
            rate = np.array(parameters.rate_of(meter.steps, config), np.float32)
            update.extras = {"leaf_sums": sums, "rate": rate}
        return update

    def evaluate(self, weights: Weights, data: Any, config: Config) -> Evaluation:
        parameters = self._parameters
        self._check_config(config)
        model, rows = parameters.checked_model(weights), TreeData(data, parameters.classes)
        margins = rows.matrix(model, setting(config, "threads", 0)).get_base_margin()
        losses, metrics = rows.scores(margins)
        counts = rows.counts(margins, auc=bool(config.get("auc")))
        return Evaluation(rows.count, {"loss": float(losses.mean()), **metrics}, counts=counts)

    def check_data(self, weights: Weights, data: Any, config: Config) -> None:
        self._check_config(config)
        TreeData(data, self._parameters.classes)

    def load_model(self, source: WeightsSource) -> xgboost.Booster:
        """Return the model as an `xgboost.Booster`, with one iteration for each round.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
        """
        return booster_of(self._parameters.checked_model(weights_in(source)))

    def predict(self, source: WeightsSource, x: Any) -> Array:
        """Return the model's outputs for each row: a logit for each class, or the values.

        Args:
            source: A `Run`, a run's folder, a safetensors file or a dict of weights.
            x: The features. For a table, they are those of `client.transform(frame)`.
        """
        parameters = self._parameters
        return outputs_of(parameters.checked_model(weights_in(source)), x, parameters.classes)

    @property
    def _parameters(self) -> TreeParameters:
        return TreeParameters(self.params)

    def _check_config(self, config: Config) -> None:
        if config.get("auc") and (classes := self._parameters.classes) != 2:
            has = f"has {classes}" if classes else "is a regression"
            raise SettingsError(f"auc needs two classes, but this model {has}")
        if config.get("keep_local_model"):
            raise SettingsError(
                "keep_local_model cannot be used with trees: an endpoint has only its new ones"
            )
