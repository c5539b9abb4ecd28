"""Fetching models from endpoints: the initial one, and those that they trained last."""

from __future__ import annotations

from contextlib import closing

from flox.client.operations.base import Operation
from flox.client.operations.fetch import FetchInitialModel, FetchLocalModel
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.core.config import Config
from flox.core.errors import FloxError
from flox.core.weights import Weights, copy_of
from flox.display.wording import some_of
from flox.runs.cells import one_line
from flox.runs.checkpoints import Checkpoint


class FetchError(FloxError):
    """An endpoint gave no weights."""


def initial_model(federation: Federation, exchange: Exchange, total_rounds: int) -> Weights:
    """The model from the first endpoint, in the federation's order, that can build one."""
    shared, causes = federation.config_in(1), []
    for member in federation.roster.members.values():
        config = federation.task_config(member, shared, 0, total_rounds)
        try:
            if weights := _fetch(exchange, FetchInitialModel(), member, config, Checkpoint(0, {})):
                return weights
            causes.append(f"endpoint {member.name!r}: the trainer's model has no tensors")
        except FetchError as error:
            causes.append(str(error))
    raise FetchError(f"no endpoint gave the initial model: {some_of(causes, 10, '; ')}")


def local_model(
    federation: Federation, exchange: Exchange, member: Member, at: Checkpoint
) -> Weights:
    """The model that the endpoint had trained last when the run was `at` that checkpoint."""
    if member.name in at.endpoint_states:
        config = federation.task_config(member, at.config, at.round, at.round)
        if weights := _fetch(exchange, FetchLocalModel(), member, config, at):
            return weights
    raise FetchError(
        f"endpoint {member.name!r}: it has no saved model. An endpoint keeps one once it has "
        "trained with keep_local_model true in its config, unless its site has a privacy rule"
    )


def _fetch(
    exchange: Exchange, fetch: Operation[Weights], member: Member, config: Config, at: Checkpoint
) -> Weights:
    version = at.endpoint_states.get(member.name)
    with closing(RoundModel(at.round, at.weights)) as model:
        task = exchange.attempt(fetch, member, config, model, state_version=version)
        for attempt in exchange.ask([task]):
            reply = attempt.reply
            weights = copy_of(attempt.value) if reply.status == "ok" else None
    if weights is None:
        raise FetchError(one_line(f"endpoint {member.name!r} ({reply.status}): {reply.error}"))
    return weights
