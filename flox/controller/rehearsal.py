"""Finding out before round 1 whether the user's own training does what the strategy asks."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

from flox.aggregation.changes import NO_STEPS
from flox.client.client import Client
from flox.controller.acceptance import steps_in
from flox.controller.dispatch.dispatcher import Dispatcher
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.controller.setup.federation import Federation
from flox.controller.stepping import ServerStep
from flox.controller.tasks import TaskMaker
from flox.core.clock import awake
from flox.core.config import BALANCE_KEY, REHEARSAL_KEY, WITHIN_EPOCHS_KEY, Config
from flox.core.errors import SettingsError
from flox.core.messages import Reply
from flox.core.trainer import overrides
from flox.core.weights import Weights
from flox.display.watcher import Watcher
from flox.runs.cells import one_line
from flox.runs.checkpoints import Checkpoint

#: Seconds for all of it. A long queue or a dead endpoint must not hold up round 1.
PATIENCE = 60.0
#: The endpoints that are tried in turn, while they fail for reasons of their own.
_MOST_TRIED = 3
_ORDERS: Config = {REHEARSAL_KEY: True, BALANCE_KEY: "trial", WITHIN_EPOCHS_KEY: True, "epochs": 1}


def is_in_doubt(federation: Federation) -> bool:
    """Whether something is asked of training that the code which will run has not promised."""
    trainer, client = federation.trainer, federation.client
    is_bypassed = any(overrides(client, Client, hook) for hook in ("on_model_fit", "run_round"))

    def is_promised(ability: str) -> bool:
        promiser = next(owner for owner in type(trainer).__mro__ if ability in vars(owner))
        return getattr(trainer, ability) and not (
            is_bypassed or (hasattr(promiser, "fit") and overrides(trainer, promiser, "fit"))
        )

    asked = {
        "reports_steps": federation.needs_steps,
        "corrects_gradients": federation.needs_correction,
    }
    return any(is_asked and not is_promised(ability) for ability, is_asked in asked.items())


def rehearse(federation: Federation, model: Weights, tasks: TaskMaker, watcher: Watcher) -> None:
    """Train briefly and throw that away. Raise if an endpoint falls short and none passes."""
    strategy, schedule, roster = federation.strategy, federation.schedule, federation.roster
    at = Checkpoint(1, model, config=federation.config_in(1))
    step = ServerStep(strategy, schedule, at, set(federation.trainer.buffer_names()))
    handout = RoundModel(at.round, model, step.extras(roster.task_count(at.config)))
    orders = federation.strategy_config() | _ORDERS
    dispatcher = Dispatcher(watcher, retries=0)
    deadline = awake.now() + min(PATIENCE, schedule.round_timeout or PATIENCE)

    def ask(members: Sequence[Member]) -> list[Reply]:
        attempts = [tasks.errand("train", m, at, handout.broadcast, orders) for m in members]
        dispatcher.see_through(attempts, deadline - awake.now())
        for attempt in attempts:
            attempt.discard_update()
        return [_judged(attempt.reply, federation) for attempt in attempts]

    members = [member.split(at.config)[0] for member in roster.members.values()]
    with closing(handout):
        for asked, member in enumerate(members[:_MOST_TRIED], 1):
            (reply,) = ask([member])
            if reply.status not in ("rejected", "error", "lost"):
                return  # It has passed, or time is up.
            # An error, or a site's refusal, says nothing of the trainer. Round 1 will report it.
            if reply.status != "rejected" or reply.foreseen:
                continue
            if any(other.status == "ok" for other in ask(members[asked:])):
                return
            asker = "balance=True" if schedule.balance else type(strategy).__name__
            raise SettingsError(
                f"{type(federation.trainer).__name__} failed its rehearsal for {asker}, at "
                f"endpoint {member.name!r}: {one_line(reply.error)}"
            )


def _judged(reply: Reply, federation: Federation) -> Reply:
    """The endpoint itself has rejected training that ignored the correction."""
    # So short a task may take no step at all, and still show that they are counted.
    counts_steps = steps_in(reply.result) is not None or reply.result.get("steps") == 0
    if reply.status == "ok" and federation.needs_steps and not counts_steps:
        return Reply("rejected", NO_STEPS)
    return reply
