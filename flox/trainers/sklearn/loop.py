"""The calls of `partial_fit` in one task, which continue those of earlier rounds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from flox.core.config import Config
from flox.core.errors import SettingsError, WeightsError
from flox.core.weights import Array
from flox.trainers.batches import batches
from flox.trainers.settings import TrainingSettings, setting
from flox.trainers.sklearn.estimators import is_mlp

_PASSIVE_AGGRESSIVE = ("pa1", "pa2")


class PartialFitLoop:
    """The batches and steps that train a fitted `estimator` on `rows` rows for one task."""

    def __init__(
        self, estimator: Any, settings: TrainingSettings, config: Config, rows: int
    ) -> None:
        self._estimator, self._settings, self._rows = estimator, settings, rows
        self._in_order = not getattr(estimator, "shuffle", True)
        changes: dict[str, Any] = {"random_state": np.random.RandomState(settings.seed)}
        if config.get("learning_rate") is not None:
            changes |= _constant_rate(estimator, settings.learning_rate)
        if is_mlp(estimator):
            # It would take each batch for an epoch, and with warm_start demand every class in it.
            changes |= {"n_iter_no_change": math.inf, "warm_start": False, "shuffle": False}
        known = estimator.get_params(deep=False)
        estimator.set_params(**{name: value for name, value in changes.items() if name in known})
        if _mlp_schedule(estimator) == "adaptive":
            raise SettingsError(
                "learning_rate='adaptive' needs the losses of earlier rounds, which a task does "
                "not have. Use 'constant' or 'invscaling', or give the config a learning_rate"
            )

        # The rate keeps decaying across rounds. Otherwise the default would restart at about 10.
        self._steps_a_pass = math.ceil(rows / settings.batch_size)
        steps = min(settings.most_passes * self._steps_a_pass, settings.local_steps or math.inf)
        rounds = setting(config, "round", 1) - 1
        self._earlier_steps = rounds * int(steps)
        estimator.t_ += (
            self._rows_in(self._earlier_steps)
            if self._in_order
            else rounds * self._rows_in(int(steps))
        )
        self._resumes_schedule = _mlp_schedule(estimator) == "invscaling" and estimator.t_ > 0

    def optimizer_settings(self) -> dict[str, list[object]]:
        """The estimator's rate, solver, momentum and weight decay, for `refuse_unused_keys`."""
        own = self._estimator.get_params(deep=False)
        solver = own.get("solver", "sgd")
        has_rate = is_mlp(self._estimator) or own.get("learning_rate") != "optimal"
        return {
            "learning_rate": [own.get("learning_rate_init", own.get("eta0"))] if has_rate else [],
            "optimizer": [solver],
            "momentum": [own.get("momentum", 0) if solver == "sgd" else 0],
            "weight_decay": [own.get("alpha", 0)],
        }

    def batches(self) -> Iterator[Array]:
        """The rows of each step. Without `shuffle`, they follow those of the round before."""
        size = self._settings.batch_size
        for step, rows in enumerate(batches(self._rows, self._settings), self._earlier_steps):
            start = step % self._steps_a_pass * size
            yield np.arange(start, min(start + size, self._rows)) if self._in_order else rows

    def step(self, x: Any, y: Any) -> None:
        if is_mlp(self._estimator):
            self._estimator.batch_size = len(y)
        try:
            if self._resumes_schedule:
                self._resume_schedule(x, y)
            else:
                self._estimator.partial_fit(x, y)
        except ValueError as error:
            if "overflow" in str(error) or "non-finite" in str(error):
                raise WeightsError(
                    "the weights diverged. Scale the features, or lower the learning_rate"
                ) from error
            raise

    def _rows_in(self, steps: int) -> int:
        passes, further = divmod(steps, self._steps_a_pass)
        return passes * self._rows + further * self._settings.batch_size

    def _resume_schedule(self, x: Any, y: Any) -> None:
        """Take the first step at the decayed rate: an MLP's new optimizer would start anew."""
        mlp, top = self._estimator, self._estimator.learning_rate_init
        mlp.learning_rate_init = top / (mlp.t_ + 1) ** mlp.power_t
        mlp.partial_fit(x, y)
        optimizer = getattr(mlp, "_optimizer", None)
        if optimizer is None or not hasattr(optimizer, "iteration_ends"):
            raise SettingsError(
                "with this release of scikit-learn, learning_rate='invscaling' cannot go on from "
                "round to round. Use 'constant'"
            )
        mlp.learning_rate_init = optimizer.learning_rate_init = top
        optimizer.iteration_ends(mlp.t_)
        self._resumes_schedule = False


def _constant_rate(estimator: Any, rate: float) -> dict[str, Any]:
    own = estimator.get_params(deep=False)
    has_rate = "eta0" in own or "learning_rate_init" in own
    if not has_rate or own.get("learning_rate") in _PASSIVE_AGGRESSIVE:
        raise SettingsError(
            f"the config has a learning_rate, but {estimator!r:.200} has none. Remove it"
        )
    return {"learning_rate": "constant", "eta0": rate, "learning_rate_init": rate}


def _mlp_schedule(estimator: Any) -> str | None:
    return estimator.learning_rate if is_mlp(estimator) and estimator.solver == "sgd" else None
