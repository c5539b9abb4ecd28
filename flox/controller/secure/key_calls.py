"""One call to each site, for its steps of the present sum and of the next."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from flox.client.operations.keys import ExchangeKeys
from flox.controller.dispatch.attempt import Attempt
from flox.controller.dispatch.exchange import Exchange
from flox.controller.dispatch.round_model import RoundModel
from flox.controller.roster import Member
from flox.controller.secure.key_exchange import KeyExchange, StepFor
from flox.core.messages import MAX_ERROR_CHARACTERS, Reply


class KeyCalls:
    def __init__(self, exchange: Exchange, members: Mapping[str, Member], round: int) -> None:
        self._exchange, self._members, self._round = exchange, members, round
        self.failed: list[Attempt] = []

    def ask(self, **steps: tuple[KeyExchange, StepFor]) -> list[dict[str, Any]]:
        """The answers to each step, by site. A site that gives none has left that session."""
        asked = {
            name: {step: takers[name] for step, (_, takers) in steps.items() if name in takers}
            for name in self._members
        }
        answers: dict[str, dict[str, Any]] = {step: {} for step in steps}
        with closing(RoundModel(0, {})) as model:
            attempts = (
                self._exchange.attempt(
                    ExchangeKeys(asked[name]),
                    member,
                    {"endpoint": name, "round": self._round},
                    model,
                )
                for name, member in self._members.items()
                if asked[name]
            )
            for attempt in self._exchange.ask(attempts):
                name, reply = attempt.member.name, attempt.reply
                if reply.status != "ok":
                    self.failed.append(attempt)
                for step in () if attempt.retried else asked[name]:
                    if reply.status != "ok":
                        steps[step][0].left[name] = reply
                    elif step in attempt.value["answers"]:
                        answers[step][name] = attempt.value["answers"][step]
                    else:
                        cause = str(attempt.value["refusals"].get(step))[:MAX_ERROR_CHARACTERS]
                        steps[step][0].left[name] = Reply("rejected", cause, foreseen=True)
        return list(answers.values())
