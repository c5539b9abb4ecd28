"""Probing every endpoint, so that what would fail a round shows before the first one."""

from __future__ import annotations

import importlib.util
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.dispatcher import Dispatcher
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.controller.stepping import ServerStep
from flox.controller.tasks import TaskMaker
from flox.core.encoding import encode, length_of
from flox.core.messages import Kind
from flox.core.weights import Weights, structure_of, with_extras
from flox.display.check_report import CheckReport
from flox.display.live.views import exchange_watcher
from flox.display.watcher import Watcher
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint

_FACTS = {
    "host": "endpoint_platform_name",
    "python": "endpoint_python_version",
    "numpy": "endpoint_numpy_version",
    "flox": "endpoint_flox_version",
    "cores": "endpoint_available_cores",
    "memory": "endpoint_available_memory",
    "gpu": "endpoint_gpu",
    "state_folder": "state_folder",
    "policy": "policy",
}
_XARRAY_ADVICE = (
    "xarray is installed {where}. It takes any package named flox for an unrelated library, so "
    "its groupby fails there until you call xarray.set_options(use_flox=False)"
)


def check(federation: Federation, *, timeout: float, progress: bool) -> CheckReport:
    model, config = federation.initial_model(), federation.config_in(1)
    if model:
        evaluator = replace(federation.evaluator, evaluate_fn=None)
        replace(federation, evaluator=evaluator).scores(Checkpoint(0, model, config=config), 1)

    members = list(federation.roster.members.values())
    watcher = exchange_watcher("check", progress)
    with federation.roster.holding_backends(), closing(watcher):
        prober = _Prober(federation, timeout, watcher)
        # The first task needs none of the user's code, so it tells an endpoint that cannot be
        # reached from one that cannot train. It leaves a marker, which two more look for while
        # the probe keeps one worker busy.
        first = prober.ask(prober.echo(member, leave_marker=True) for member in members)
        reached = [member for member in members if first[member.name][0].reply.status == "ok"]
        probes = [prober.task(m, "probe", flox_structure=structure_of(model)) for m in reached]
        later = prober.ask([*probes, *(prober.echo(member) for member in reached * 2)])
        size = length_of(encode(with_extras(model, _first_extras(federation, model))))
        rows = [_row(member, first[member.name] + later[member.name], size) for member in members]

    places = ["on the controller"] if importlib.util.find_spec("xarray") else []
    places += [
        f"at endpoint {member.name!r}"
        for member in reached
        if first[member.name][0].reply.result.get("xarray")
        and not member.backend.shares_controller_disk
    ]
    advice = [_XARRAY_ADVICE.format(where=" and ".join(places))] if places else []
    return CheckReport(rows, advice)


def _first_extras(federation: Federation, model: Weights) -> Weights:
    buffers, before = federation.trainer.buffer_names(), Checkpoint(0, model)
    step = ServerStep(federation.strategy, federation.schedule, before, buffers)
    return step.extras(len(federation.roster.members))


class _Prober:
    def __init__(self, federation: Federation, timeout: float, watcher: Watcher) -> None:
        self._timeout = timeout
        self._config = federation.config_in(1) | federation.strategy_config()
        self._id = os.urandom(6).hex()
        self._tasks = TaskMaker(federation, self._id, total_rounds=1)
        self._dispatcher = Dispatcher(watcher, retries=0, cutoff_name="the check's timeout")

    def task(self, member: Member, kind: Kind, **orders: Any) -> Attempt:
        return self._tasks.errand(kind, member, Checkpoint(1, {}, config=self._config | orders))

    def echo(self, member: Member, *, leave_marker: bool = False) -> Attempt:
        marker = f"{self._id}-{member.index}"
        return self.task(member, "echo", flox_marker=marker, flox_leave_marker=leave_marker)

    def ask(self, attempts: Iterable[Attempt]) -> dict[str, list[Attempt]]:
        answers = defaultdict(list)
        for attempt in self._dispatcher.see_through(attempts, self._timeout):
            if not attempt.retried:
                answers[attempt.member.name].append(attempt)
        return answers


def _row(member: Member, attempts: list[Attempt], model_bytes: int) -> Row:
    answered = [attempt for attempt in attempts if attempt.reply.status == "ok"]
    echoes = [attempt for attempt in answered if attempt.task.request.kind == "echo"]
    facts = echoes[0].reply.result if echoes else {}
    found = next((a.reply.result for a in answered if a.task.request.kind == "probe"), {})
    if type(found.get("model_bytes")) is int:
        model_bytes = found["model_bytes"]
    round_trip = min((echo.seconds for echo in echoes), default=None)
    route = None if round_trip is None else member.backend.route(model_bytes, round_trip)
    shared = _shares_state([echo.reply.result for echo in echoes])

    problems = [attempt.reply.error for attempt in attempts if attempt.reply.status != "ok"]
    if route and route.needs_shared_folder and shared is False:
        cause = facts.get("folder_error") or "its workers do not all see it"
        problems.append(
            f"this model travels through the folder {facts.get('state_folder')}, but {cause}. "
            "Set state_dir to a folder that they share, or give the backend a store"
        )
    return {
        "endpoint": member.name,
        "backend": member.backend.describe()["type"],
        "ok": not problems,
        "problem": "; ".join(dict.fromkeys(problems)) or None,
        "reachable": any(attempt.reply.status in ("ok", "rejected") for attempt in attempts),
        "round_trip_seconds": round_trip,
        **{column: facts.get(key) for column, key in _FACTS.items()},
        "state_shared": shared,
        "data": found.get("data"),
        "samples_count": found.get("samples_count"),
        "transfer": route and route.description,
        "requests_per_round": route and route.requests,
        "seconds_per_round": route and route.seconds,
    }


def _shares_state(echoes: list[dict[str, Any]]) -> bool | None:
    """Whether all that answered saw the first one's marker. None if only one answered."""
    if not all(echo.get("marker_seen") for echo in echoes):
        return False
    return True if len(echoes) > 1 else None
