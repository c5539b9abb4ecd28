"""Which endpoints contributed to which rounds of a whole run, and under which privacy rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flox.display.curves import is_score
from flox.display.privacy_rules import RULE_COLUMNS, UNRECORDED, PrivacyRule, rules_of
from flox.display.tables import grouped
from flox.display.wording import natural_order, short_name, some_of
from flox.runs.cells import Row
from flox.runs.snapshot import Snapshot

_HOST = "endpoint_platform_name"
_OUTCOME_COLUMNS = {"round", "endpoint", "kind", "status"}
_COLUMNS = {*_OUTCOME_COLUMNS, "error", "metrics_withheld", "site_alias", _HOST, *RULE_COLUMNS}
# A site's policy and a trainer's DPSGD begin their refusals alike.
_REFUSAL = "refused by the "
_MOST_NAMED = 10


@dataclass
class RuleUse:
    """The rounds to which an endpoint contributed under one rule, and the epsilon that it spent."""

    rounds: set[int] = field(default_factory=set)
    epsilon: float | None = None


@dataclass
class Participation:
    """One endpoint's part in a run. It contributed to a round if an update of its was averaged."""

    contributed: set[int] = field(default_factory=set)
    #: The rounds for which it was asked to train, and gave no update that could be used.
    missed: set[int] = field(default_factory=set)
    #: How its training tasks ended: their statuses, or "refused" by a rule at the site.
    outcomes: set[str] = field(default_factory=set)
    #: The key None stands for the updates that left under no rule.
    rules: dict[PrivacyRule | None, RuleUse] = field(default_factory=lambda: defaultdict(RuleUse))
    withheld_metrics: bool = False
    hosts: set[str] = field(default_factory=set)
    #: Whether its site gave a public name in place of its host's.
    has_alias: bool = False
    #: Each round from which a resumed run had the endpoint (True), or had it no longer (False).
    membership: list[tuple[int, bool]] = field(default_factory=list)

    @property
    def first_round(self) -> int:
        """The round from which the run first had the endpoint."""
        number, was_added = self.membership[0] if self.membership else (1, True)
        return number if was_added else 1

    @property
    def why_never(self) -> str:
        """Why the endpoint never contributed, in words that hold no error text. Empty if it did."""
        if self.contributed:
            return ""
        if not (faults := self.outcomes - {"ok", "aborted"}):
            return "selected, but not done in time" if self.outcomes else "never selected"
        if "refused" not in faults:
            return "always failed"
        return "always refused" if len(faults) == 1 else "always failed or refused"

    def add(self, task: Row, *, is_finished: bool, has_rules: bool) -> None:
        """Take in a training task, given whether its round was finished and recorded rules."""
        number, status = task["round"], task["status"]
        is_refused = status == "rejected" and _REFUSAL in (task.get("error") or "")
        self.outcomes.add("refused" if is_refused else status)
        if counts := is_finished and status == "ok":
            self.contributed.add(number)
        elif is_finished and status != "aborted":
            self.missed.add(number)
        rules = rules_of(task)
        for rule, epsilon in rules.items():  # An update that was not used has still been paid for.
            use = self.rules[rule]
            use.epsilon = max(epsilon, use.epsilon or 0) if is_score(epsilon) else use.epsilon
        for applied in (rules or [None if has_rules else UNRECORDED]) if counts else ():
            self.rules[applied].rounds.add(number)


def participation_in(run: Snapshot) -> dict[str, Participation]:
    """The part of each endpoint that the run has or ever had."""
    endpoints: dict[str, Participation] = defaultdict(Participation)
    endpoints.update((name, Participation()) for name in run.record["settings"]["endpoints"])
    for name, number, is_member in _roster_changes(run.record["changes"]):
        endpoints[name].membership.append((number, is_member))
    last_round = run.last_round
    # The first release recorded neither the fingerprints of its code nor a site's rules.
    stretches = run.record.get("fingerprints", [])
    rules_since = min((stretch["from_round"] for stretch in stretches), default=last_round + 1)
    for task in run.task_columns(_COLUMNS):
        own = endpoints[task["endpoint"]]
        own.withheld_metrics |= task.get("metrics_withheld") is True
        own.has_alias |= (is_alias := task.get("site_alias") is True)
        if not is_alias and (host := task.get(_HOST)):
            own.hosts.add(host)
        if task["kind"] == "train":
            number = task["round"]
            own.add(task, is_finished=number <= last_round, has_rules=number >= rules_since)
    for own in endpoints.values():
        own.missed -= own.contributed  # A retry, or another share, has succeeded.
    return dict(endpoints)


def have_all_contributed(run: Snapshot) -> bool:
    """Whether every endpoint has. As a rule, the first round's tasks are enough to tell."""
    former = (name for name, _, _ in _roster_changes(run.record["changes"]))
    awaited = {*run.record["settings"]["endpoints"], *former}
    for task in run.task_columns(_OUTCOME_COLUMNS):
        if (task["kind"], task["status"]) == ("train", "ok") and task["round"] <= run.last_round:
            awaited.discard(task["endpoint"])
            if not awaited:
                return True
    return False


def never_contributed(endpoints: Mapping[str, Participation]) -> str:
    """A sentence on the endpoints that are in no round's model. Empty if there are none."""
    names = sorted((name for name, own in endpoints.items() if own.why_never), key=natural_order)
    by_cause = grouped((endpoints[name].why_never, short_name(name, 60)) for name in names)
    told = [f"{some_of(some, _MOST_NAMED)} ({cause})" for cause, some in sorted(by_cause.items())]
    share = f"{len(names):,} of {len(endpoints):,} endpoints"
    return f"{share} never contributed: {'; '.join(told)}." if names else ""


def _roster_changes(changes: Iterable[dict[str, Any]]) -> Iterator[tuple[str, int, bool]]:
    """Each endpoint that was added or removed, the round, and whether it was added."""
    for change in changes:
        changed = change["changed"]
        for key, values in changed.items():
            stem = key.removesuffix(".index")
            # Names may hold dots, and a config may have an `index`. Only an endpoint has a backend.
            is_endpoint = stem.startswith("endpoints.") and f"{stem}.backend.type" in changed
            if is_endpoint and key != stem and None in (values["from"], values["to"]):
                yield stem.removeprefix("endpoints."), change["from_round"], values["from"] is None
