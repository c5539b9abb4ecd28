"""Scoring a model on the endpoints' own test data."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from flox.client.operations.evaluate import Evaluate
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.queries.stored_run import holds_run, refuse_another_trainer, reopened
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.core.errors import FloxError, RunDirectoryError, WeightsError, warn
from flox.core.sources import WeightsSource
from flox.display.live.views import exchange_watcher
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint


def score_at_endpoints(
    federation: Federation,
    exchange: Exchange,
    members: Iterable[Member],
    at: Checkpoint,
    total_rounds: int,
) -> EndpointScores:
    """The checkpoint's model on each member's test data, with the state that goes with it."""
    scores = EndpointScores(at.round, federation)
    with closing(RoundModel(at.round, at.weights)) as model:
        attempts = [
            exchange.attempt(
                Evaluate(),
                member,
                federation.task_config(member, at.config, at.round, total_rounds),
                model,
                state_version=at.endpoint_states.get(member.name),
            )
            for member in members
        ]
        for attempt in exchange.ask(attempts):
            try:
                scores.add(attempt)
            except WeightsError as error:
                exchange.reject(attempt, str(error))
                scores.add(attempt)
    return scores


def evaluate(
    federation: Federation, folder: Path | None, weights: WeightsSource | None, *, progress: bool
) -> Row:
    """The `eval_*` columns for `weights`, or for the latest model of the run in `folder`."""
    federation.check_endpoints_can_evaluate("evaluate was called")
    given = None if weights is None else federation.model_from(weights, "weights")
    with ExitStack() as held:
        if holds_run(folder):
            run, at, exchange = held.enter_context(
                reopened(federation, folder, "evaluation", progress)
            )
            if given is None:
                refuse_another_trainer(federation, run, at)
        elif given is None:
            where = (
                f"{folder} holds no run" if folder else "there is no output_dir with a run in it"
            )
            raise RunDirectoryError(f"{where}: train first, or give the weights to evaluate")
        else:
            held.enter_context(federation.roster.holding_backends())
            watcher = held.enter_context(closing(exchange_watcher("evaluation", progress)))
            at = Checkpoint(0, given, config=federation.config_in(1))
            exchange = federation.exchange(os.urandom(6).hex(), watcher)
        at = at if given is None else replace(at, weights=given)
        members = federation.roster.members.values()
        scores = score_at_endpoints(federation, exchange, members, at, at.round)
    if len(scores.by_endpoint) < (least := federation.schedule.min_endpoints):
        raise FloxError(
            f"the evaluation failed: {len(scores.by_endpoint)} of {len(members)} endpoints gave "
            f"scores, and it needs {least}: {scores.faults()}"
        )
    if faults := scores.faults():
        warn(faults)
    return scores.round_columns()
