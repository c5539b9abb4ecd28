"""What each kind of task does, once its code is built and its model has arrived."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from flox.client.client import Client, load_data, naming_files
from flox.client.context import current_task
from flox.client.correction import Correction, renew_variates
from flox.client.pacing import plan_trial, time_left
from flox.client.probe import described, probe_data
from flox.client.state.endpoint_state import EndpointState
from flox.core.config import Config
from flox.core.errors import WeightsError
from flox.core.messages import Kind
from flox.core.trainer import Trainer
from flox.core.weights import Weights, as_weights, with_extras

#: The result dict, and the weights that go back with it, if any do.
Done: TypeAlias = tuple[dict[str, Any], Weights | None]


@dataclass(frozen=True)
class Job:
    client: Client
    trainer: Trainer
    config: Config
    state: EndpointState
    correction: Correction | None


def _train(job: Job) -> Done:
    names = list(job.config["weights"])
    planned = plan_trial(job.config)
    returned = job.client.run_round(job.config, job.trainer)
    if not isinstance(returned, dict) or "model_weights" not in returned:
        raise WeightsError("run_round must return a dict with the key 'model_weights'")
    result = {**returned, **planned, **time_left(job.config)}
    weights = as_weights(result.pop("model_weights"), names)
    if job.config.get("keep_local_model"):
        job.state.parts["local_model"] = weights
    return result, with_extras(weights, _extras(job, result.get("steps")))


def _extras(job: Job, steps: object) -> Weights:
    task = current_task()
    # An override of `fit` or of a hook can bypass a trainer that would have obeyed.
    if job.correction and not task.correction_seen:
        raise WeightsError(
            "the strategy asks for corrected gradients, but this training never read "
            "current_task().correction"
        )
    if job.correction and job.correction.offsets:
        return renew_variates(job.correction, steps, job.state)
    return as_weights(task.update.extras or {}) if task.update else {}


def _evaluate(job: Job) -> Done:
    result = job.client.run_evaluation(job.config, job.trainer)
    if not isinstance(result, dict):
        raise WeightsError(f"run_evaluation must return a dict, not {type(result).__name__}")
    return result, None


def _initial(job: Job) -> Done:
    with naming_files():
        data = load_data(job.client, job.config, job.trainer)
        weights = job.trainer.initial_weights_at_endpoint(data, job.config)
    return described(data), as_weights(weights)


def _local(job: Job) -> Done:
    return {}, job.state.parts["local_model"]


def _probe(job: Job) -> Done:
    return probe_data(job.client, job.trainer, job.config), None


JOBS: dict[Kind, Callable[[Job], Done]] = {
    "train": _train,
    "evaluate": _evaluate,
    "initial": _initial,
    "local": _local,
    "probe": _probe,
}
