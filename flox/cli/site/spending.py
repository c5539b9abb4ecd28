"""What a site's ledger says, in figures and in words."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any

from flox.cli.site.records import logged, sent_a_model
from flox.client.policy.rules import Policy
from flox.client.privacy.budget import for_one_row
from flox.client.privacy.ledger import EndpointLedger, LedgerError
from flox.display.tables import grouped
from flox.display.wording import counted
from flox.privacy.accounting import NoisySteps, epsilon_of
from flox.runs.cells import one_line

_MOST_UPDATES_COUNTED = 10**6


class Spending:
    def __init__(self, policy: Policy) -> None:
        self._rule, self._budget = policy.privacy, policy.budget()
        try:
            self._charges = EndpointLedger(policy.ledger).charges()
        except LedgerError as error:
            raise LedgerError(f"{policy.ledger}: {error}") from None
        charged = {charge.line.get("id") for charge in self._charges}
        sent = filter(sent_a_model, logged(policy) if policy.audit_log else ())
        uncounted = [line for line in sent if line.get("id") not in charged]
        #: The models in the audit log that the ledger lacks, and those of them that it once had.
        self.uncounted = len(uncounted)
        self.lost = sum("site_privacy_level" in line.get("result", ()) for line in uncounted)

    def figures(self) -> dict[str, Any]:
        """An epsilon without a bound is None, as is a figure that the policy does not set."""
        budget = self._budget
        epsilon = budget.epsilon(self._charges) if budget else math.inf
        return {
            "level": budget and budget.level,
            "epsilon": epsilon if math.isfinite(epsilon) else None,
            "delta": budget and budget.delta,
            "max_epsilon": budget and budget.max_epsilon,
            "updates": len(self._charges),
            "updates_not_counted": self.uncounted,
            "updates_left": self._updates_left(),
        }

    def sentences(self) -> Iterator[str]:
        if (budget := self._budget) is None:
            yield "The policy has no privacy rule, so updates leave without noise or a budget."
            return
        figures = self.figures()
        spent = "an epsilon without a bound"
        if figures["epsilon"] is not None:
            spent = f"an epsilon of {figures['epsilon']:.4g} at delta {budget.delta:g}"
        yield f"So far, {counted(figures['updates'], 'update')} cost {spent}."
        if self.uncounted:
            yield (
                f"That LEAVES OUT {counted(self.uncounted, 'model')} that the audit log has and "
                "the ledger lacks."
            )
        if budget.max_epsilon is None:
            yield "There is NO limit. To set one, give privacy a max_epsilon."
            return
        yield f"The limit is {budget.max_epsilon:g}."
        if figures["epsilon"] is None:
            yield "Earlier updates had no noise at this level, so only a new ledger allows more."
            return
        if (left := figures["updates_left"]) is None:
            return
        more = "at least " * (left == _MOST_UPDATES_COUNTED) + counted(left, "more update")
        yield f"That allows {more}." if left else "No further update is within it."
        if self._charges or left:
            noise = [*(each for c in self._charges for each in c.noise), self._update(left)]
            for_rows = epsilon_of(map(for_one_row, noise), budget.delta)
            yield (
                "These figures compare the site's updates with no updates. Between any two sets of "
                f"rows, the whole budget is an epsilon of {for_rows:.4g}."
            )

    def by_run(self) -> Iterator[str]:
        for run, lines in grouped((str(c.line.get("run")), c.line) for c in self._charges).items():
            first, last = (str(line.get("time"))[:10] for line in (lines[0], lines[-1]))
            days = f"on {first}" if first == last else f"from {first} to {last}"
            yield one_line(f"Run {run}: {counted(len(lines), 'update')}, {days}.")

    def _updates_left(self) -> int | None:
        """Known only where the site adds the noise itself. DP-SGD's is the controller's choice."""
        budget = self._budget
        if budget is None or budget.max_epsilon is None or budget.level != "endpoint":
            return None
        return bisect_right(
            range(1, _MOST_UPDATES_COUNTED + 1),
            budget.max_epsilon,
            key=lambda count: budget.epsilon(self._charges, [self._update(count)]),
        )

    def _update(self, count: int) -> NoisySteps:
        return NoisySteps((self._rule and self._rule.noise_multiplier) or 0.0, count)
