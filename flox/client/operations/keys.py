"""The steps of secure aggregation that bring no model: keys, shares and signatures."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from flox.client.operations.base import Operation, Output, TaskInputs
from flox.core.errors import PolicyError, ProtocolError, WeightsError
from flox.core.weights import Weights

_STEPS = ("announce", "share", "confirm", "unmask")


@dataclass(frozen=True)
class ExchangeKeys(Operation[dict[str, Any]]):
    """Takes some steps of `SiteSession`: one of the present sum, and one of the next."""

    kind = "keys"
    release = "keys"
    runs_user_code = False

    #: For each step's name, its session and its arguments.
    steps: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)

    def perform(self, inputs: TaskInputs) -> Output:
        from flox.client.secure.session import SiteSession

        answers: dict[str, Any] = {}
        refusals: dict[str, str] = {}
        for step, (session_id, arguments) in self.steps.items():
            if step not in _STEPS:
                raise ProtocolError(f"secure aggregation has no step {step!r:.80}")
            session = SiteSession(inputs.request, session_id, inputs.secure_rule)
            try:
                answers[step] = getattr(session, step)(**arguments)
            except PolicyError as error:
                if len(refusals) + 1 == len(self.steps):
                    raise
                refusals[step] = str(error)  # It must not cost the other sum its answer.
        return Output({"answers": answers, "refusals": refusals})

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> dict[str, Any]:
        if not all(isinstance(result.get(key), dict) for key in ("answers", "refusals")):
            raise WeightsError("the reply has no answers to the steps")
        return result
