"""The endpoint's part in a balanced round: what only it knows of its cores and its job."""

from __future__ import annotations

import time

from flox.client.machine.walltime import own_job_end
from flox.core.config import BALANCE_KEY, Config

_TRIAL_STEPS_PER_CORE = 8
_MOST_TRIAL_STEPS = 64


def plan_trial(config: Config) -> dict[str, int]:
    """Before any measurement, cores stand in for speed. Set `local_steps`, and return the plan."""
    if config.get(BALANCE_KEY) != "trial":
        return {}
    most = min(config.get("local_steps") or _MOST_TRIAL_STEPS, _MOST_TRIAL_STEPS)
    config["local_steps"] = min(_TRIAL_STEPS_PER_CORE * config["threads"], most)
    return {"planned_steps": config["local_steps"]}


def time_left(config: Config) -> dict[str, float]:
    if BALANCE_KEY not in config or (end := own_job_end()) is None:
        return {}
    return {"endpoint_walltime_left": end - time.time()}
