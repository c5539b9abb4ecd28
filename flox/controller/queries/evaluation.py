"""Scoring a model on the endpoints' own test data."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from flox.client.operations.evaluate import Evaluate
from flox.controller.changes.client import refuse_another_client
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.queries.built_model import with_built_model
from flox.controller.queries.stored_run import (
    holds_run,
    refuse_another_trainer,
    reopened,
    under_present_config,
)
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.records.withheld_notice import WithheldNotice
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.core.errors import FloxError, RunDirectoryError, WeightsError, warn
from flox.core.sources import WeightsSource, folders_around
from flox.core.state_versions import Upkeep
from flox.display.live.views import exchange_watcher
from flox.display.withheld import ADVICE, who_withholds, withholding
from flox.runs.cells import Row
from flox.runs.checkpoints import Checkpoint, CheckpointManager
from flox.runs.directory import CHECKPOINTS, read_record

#: Runs the tasks that its second argument makes, and puts what comes of them into the third.
Gathering: TypeAlias = Callable[[Exchange, Callable[[], Sequence[Attempt]], EndpointScores], None]


def gathering_for(federation: Federation, *, will_repeat: bool = False) -> Gathering:
    if not federation.aggregation.is_masked:
        return _one_by_one
    from flox.controller.secure.evaluation import MaskedEvaluation

    return MaskedEvaluation(federation, will_repeat=will_repeat).gather


def score_at_endpoints(
    federation: Federation,
    exchange: Exchange,
    members: Collection[Member],
    at: Checkpoint,
    total_rounds: int,
    gather: Gathering | None = None,
    upkeep: Mapping[str, Upkeep] | None = None,
) -> EndpointScores:
    """The checkpoint's model on each member's test data, with the state that goes with it.

    The endpoints that `upkeep` names save their state, and the others only read it.
    """

    def attempts() -> list[Attempt]:
        return [
            exchange.attempt(
                Evaluate(),
                member,
                federation.task_config(member, at.config, at.round, total_rounds),
                model,
                state_version=at.endpoint_states.get(member.name),
                upkeep=upkeep.get(member.name) if upkeep else None,
            )
            for member in members
        ]

    scores = EndpointScores(at.round, federation)
    with exchange.supply.for_scoring(at) as model:
        (gather or gathering_for(federation))(exchange, attempts, scores)
    return scores


def _one_by_one(
    exchange: Exchange, attempts: Callable[[], Sequence[Attempt]], scores: EndpointScores
) -> None:
    for attempt in exchange.ask(attempts()):
        try:
            scores.add(attempt)
        except WeightsError as error:
            exchange.reject(attempt, str(error))
            scores.add(attempt)


def evaluate(
    federation: Federation, folder: Path | None, weights: WeightsSource | None, *, progress: bool
) -> Row:
    """The `eval_*` columns for `weights`, or for the latest model of the run in `folder`."""
    federation.check_endpoints_can_evaluate("evaluate was called")
    members = federation.roster.members.values()
    with (
        federation.roster.holding_backends(),
        _opened(federation, folder, weights, progress) as (at, exchange),
    ):
        scores = score_at_endpoints(federation, exchange, members, at, at.round)
    columns, faults = scores.round_columns(), scores.faults()
    if (count := columns["eval_participants"]) < (least := federation.schedule.min_endpoints):
        names = withholding(scores.tasks)
        causes = filter(None, [faults, f"{who_withholds(names)}. {ADVICE}" if names else ""])
        raise FloxError(
            f"the evaluation failed: {count} of {len(members)} endpoints gave scores, and it needs "
            f"{least}: {'; '.join(causes)}"
        )
    if faults:
        warn(faults)
    WithheldNotice().see(scores.tasks)
    return columns


@contextmanager
def _opened(
    federation: Federation, folder: Path | None, weights: WeightsSource | None, progress: bool
) -> Iterator[tuple[Checkpoint, Exchange]]:
    """The model with the endpoint state that goes with it, and an exchange that can reach that."""
    if weights is None:
        if not holds_run(folder):
            where = f"{folder} holds no run" if folder else "there is no output_dir"
            raise RunDirectoryError(f"{where}: train first, or give the weights to evaluate")
        with reopened(federation, folder, "evaluation", progress) as (run, last, exchange):
            refuse_another_trainer(federation, run, last)
            yield last, exchange
        return
    given = with_built_model(federation, progress=progress).model_from(weights, "weights")
    at, run_id = Checkpoint(0, given), os.urandom(6).hex()
    if own := next(filter(holds_run, folders_around(weights)), None):
        refuse_another_client(federation.client, own)
    # No lock is taken, so that this works in a callback, and on a run that is going.
    if home := next(filter(holds_run, [own, folder]), None):
        saved, run_id = CheckpointManager(home / CHECKPOINTS), read_record(home)["run_id"]
        at = replace(saved.load(saved.round_with(given)), weights=given) if saved.rounds() else at
    at = under_present_config(federation, at)
    with closing(exchange_watcher("evaluation", progress)) as watcher:
        yield at, federation.exchange(run_id, watcher, home)
