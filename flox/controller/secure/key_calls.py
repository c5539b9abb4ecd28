"""One call to each site, for its steps of the present sum and of the next."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing

from flox.client.operations.keys import ExchangeKeys
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.controller.secure.key_exchange import KeyStep
from flox.core.messages import MAX_ERROR_CHARACTERS, Reply


class KeyCalls:
    def __init__(self, exchange: Exchange, members: Mapping[str, Member], round: int) -> None:
        self._exchange, self._members, self._round = exchange, members, round
        self.failed: list[Attempt] = []

    def take(self, *steps: KeyStep) -> None:
        """Have the sites take these steps, and put each site's answer or its failure into them."""
        with closing(RoundModel(0, {})) as model:
            attempts = []
            for name, member in self._members.items():
                own = {s.name: (s.session, s.arguments) for s in steps if name in s.sites}
                if own:
                    config = {"endpoint": name, "round": self._round}
                    attempts.append(
                        self._exchange.attempt(ExchangeKeys(own), member, config, model)
                    )
            for attempt in self._exchange.ask(attempts):
                if attempt.reply.status != "ok":
                    self.failed.append(attempt)
                for step in steps:
                    if attempt.member.name in step.sites and not attempt.retried:
                        _note(step, attempt)


def _note(step: KeyStep, attempt: Attempt) -> None:
    name = attempt.member.name
    if attempt.reply.status != "ok":
        step.left[name] = attempt.reply
    elif step.name in attempt.value["answers"]:
        step.answers[name] = attempt.value["answers"][step.name]
    else:
        cause = str(attempt.value["refusals"].get(step.name))[:MAX_ERROR_CHARACTERS]
        step.left[name] = Reply("rejected", cause, foreseen=True)
