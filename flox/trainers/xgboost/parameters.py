"""XGBoost's parameters, checked for what a federation can do with them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgboost

from flox.client.context import task_or_idle
from flox.core.arguments import real_number, whole_number
from flox.core.config import Config
from flox.core.errors import SettingsError, WeightsError, suggest
from flox.core.seeds import derive_seed
from flox.core.weights import Array, Weights
from flox.trainers.settings import setting
from flox.trainers.xgboost.forest import MAX_CLASSES, MAX_DEPTH, OBJECTIVES, Forest

_DEFAULT_DEPTH = 6
_DEFAULT_RATE = 0.3
#: On all its rows, a site would choose the same splits again in every round, even those that only
#: fit its own noise, and the model would stall.
_SUBSAMPLE_AMONG_SITES = 0.8
#: Leaves that are not pooled keep that noise, so that a long run would even get worse.
_SUBSAMPLE_WITH_OWN_LEAVES = 0.5
#: With other values, the model would be more than a sum of trees with one number in each leaf.
_FIXED = {"booster": "gbtree", "multi_strategy": "one_output_per_tree", "process_type": "default"}
_ROUND_COUNTS = ("n_estimators", "num_boost_round", "num_round")
#: Parameters that XGBoost takes, but does not list in every configuration.
_UNLISTED = ("eval_metric", "verbosity", "validate_parameters", "scale_pos_weight")


class TreeParameters:
    """The user's parameters, and what follows from them for the model and for each task."""

    def __init__(self, params: Config) -> None:
        self._params = params = {key: value for key, value in params.items() if value is not None}
        if isinstance(signs := params.get("monotone_constraints"), list):
            params["monotone_constraints"] = tuple(signs)  # It travels as JSON.
        self.objective = params.get("objective", OBJECTIVES[0])
        if self.objective not in OBJECTIVES:
            raise SettingsError(
                f"params: objective must be one of {', '.join(OBJECTIVES)}, "
                f"not {self.objective!r:.80}"
            )
        self.outputs = self._outputs()
        #: None for a regression.
        self.classes = None if self.objective.startswith("reg:") else max(self.outputs, 2)
        depth = params.get("max_depth", _DEFAULT_DEPTH)
        depth = whole_number("params: max_depth", depth, minimum=0, limit=MAX_DEPTH)
        self.max_depth = depth or MAX_DEPTH
        self.base_score = params.get("base_score")
        if self.base_score is not None:
            real_number("params: base_score", self.base_score)
        for key, value in _FIXED.items():
            if params.get(key, value) != value:
                raise SettingsError(f"params: {key} must be {value!r}, not {params[key]!r:.80}")
        for key in params.keys() & _ROUND_COUNTS:
            raise SettingsError(
                f"params has {key}, but the run's rounds set the number of trees. Each endpoint "
                "boosts once in a round, or as often as the config's epochs says"
            )

    def check_with_library(self) -> None:
        """Raise for a value that XGBoost refuses, and for a name of which it would only warn."""
        trial = self._params | {"device": "cpu", "num_feature": 1}  # There may be no GPU here.
        try:
            with xgboost.config_context(verbosity=0):
                described = json.loads(xgboost.Booster(trial).save_config())
        except (ValueError, TypeError) as error:  # XGBoostError is a ValueError.
            cause = str(error).partition("\nStack trace")[0].strip()
            raise SettingsError(f"params: {cause}") from None
        known = {*_keys_in(described), *_UNLISTED}
        for key in sorted(self._params.keys() - known):
            raise SettingsError(f"params: XGBoost has no parameter {key!r}. {suggest(key, known)}")

    def checked_model(self, weights: Weights) -> Forest:
        try:
            model = Forest.from_weights(weights)
        except WeightsError as error:
            raise WeightsError(f"the model is not one of XGBoostTrainer's: {error}") from None
        if (model.objective, model.outputs) != (self.objective, self.outputs):
            found, wanted = (
                each.objective + f" with {each.outputs} classes" * (each.outputs > 1)
                for each in (model, self)
            )
            raise SettingsError(f"the model is for {found}, but params asks for {wanted}")
        return model

    def for_task(self, model: Forest, config: Config) -> Config:
        params = {"nthread": setting(config, "threads", 0)} | self._params
        if self.pools_leaves(config):
            # XGBoost's defaults of 1 are meant for all the rows, of which a tree sees only a part.
            part = float(params.setdefault("subsample", _SUBSAMPLE_AMONG_SITES)) / _tasks(config)
            params.setdefault("min_child_weight", part)
            params.setdefault("reg_lambda" if "reg_lambda" in params else "lambda", part)
        elif _tasks(config) > 1:
            params.setdefault("subsample", _SUBSAMPLE_WITH_OWN_LEAVES)
        if rows := fewest_rows():
            asked = float(params.get("min_child_weight", 1))
            params["min_child_weight"] = max(asked, rows * self._largest_hessian())
        own_seed = params.pop("seed", params.pop("random_state", 0))
        # With one seed throughout, each round would sample the same rows and columns.
        params["seed"] = derive_seed(setting(config, "seed", 0), own_seed)
        if (rate := config.get("learning_rate")) is not None:
            params |= {"eta": rate, "learning_rate": rate}
        return params | {"base_score": model.base_score}

    def pools_leaves(self, config: Config) -> bool:
        """Whether all sites' rows set the leaves. Such leaves could break a monotone constraint."""
        return _tasks(config) > 1 and not self._params.get("monotone_constraints")

    def rate_of(self, iterations: int, config: Config) -> float:
        """The part of the error that so many iterations correct, if each takes its own part."""
        own = self.number("learning_rate", "eta", default=_DEFAULT_RATE)
        return 1 - (1 - min(float(setting(config, "learning_rate", own)), 1)) ** iterations

    def derivatives(self, margins: Array, y: Array) -> tuple[Array, Array]:
        """XGBoost's gradient and hessian of the loss, for each row and output."""
        if self.outputs > 1:
            p = np.exp(margins - np.logaddexp.reduce(margins, axis=1, keepdims=True))
            return p - (y[:, None] == np.arange(self.outputs)), 2 * p * (1 - p)
        weight = np.where(y == 1, self.number("scale_pos_weight", default=1), 1.0)[:, None]
        if not self.classes:
            return weight * (margins - y[:, None]), weight
        p = np.exp(-np.logaddexp(0, -margins))
        return weight * (p - y[:, None]), weight * p * (1 - p)

    def leaf_values(self, gradients: Array, hessians: Array) -> Array:
        """XGBoost's values, before the rate, for leaves that have these sums."""
        l1 = self.number("reg_alpha", "alpha", default=0)
        curvatures = hessians + self.number("reg_lambda", "lambda", default=1)
        slopes = gradients.clip(-l1, l1) - gradients
        values: Array = slopes / np.where(curvatures > 0, curvatures, np.inf)
        most = self.number("max_delta_step", default=0) or np.inf
        return values.clip(-most, most)

    def number(self, *names: str, default: float) -> float:
        """The user's value of a parameter, under any of its names."""
        return float(next((self._params[name] for name in names if name in self._params), default))

    def _largest_hessian(self) -> float:
        """The most that one row adds to a leaf's weight."""
        if self.outputs > 1:
            return 0.5
        return max(self.number("scale_pos_weight", default=1), 1) / (4 if self.classes else 1)

    def _outputs(self) -> int:
        classes = self._params.get("num_class")
        if not self.objective.startswith("multi:"):
            if classes is not None:
                raise SettingsError("params has num_class, which needs objective multi:softprob")
            return 1
        if classes is None:
            raise SettingsError("params needs num_class, since an endpoint may lack some classes")
        return whole_number("params: num_class", classes, minimum=2, limit=MAX_CLASSES)


def fewest_rows() -> int:
    """The fewest rows that a leaf or its sums may rest on: the site's `min_cell_count`, or 0."""
    limits = task_or_idle().table_limits
    return limits.min_cell_count if limits and limits.min_cell_count > 1 else 0


def _tasks(config: Config) -> int:
    return int(setting(config, "endpoint_count", 1) * setting(config, "tasks_per_endpoint", 1))


def _keys_in(described: Any) -> Iterator[str]:
    if isinstance(described, dict):
        yield from described
        described = list(described.values())
    for part in described if isinstance(described, list) else ():
        yield from _keys_in(part)
