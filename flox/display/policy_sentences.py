"""A site's policy in words, from the summary that `check` gets. That may hold anything."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from flox.display.curves import is_drawable
from flox.display.privacy_rules import PrivacyRule
from flox.display.wording import counted, some_of

_IN_SENTENCES = ("privacy", "metrics", "expires", "secure_aggregation")


def short_rules(policy: object) -> list[str]:
    """The rules that `sentences` does not cover, each as its name and value."""
    rules = dict(policy) if isinstance(policy, dict) else {}
    if type(count := rules.get("data_roots")) is int:
        rules["data_roots"] = counted(count, "folder")
    return [f"{rule}: {value}" for rule, value in rules.items() if rule not in _IN_SENTENCES]


def sentences(policy: object) -> list[str]:
    """What the policy means for a study, in sentences that lack only their subject, the site."""
    if not isinstance(policy, dict):
        return []
    privacy, metrics = policy.get("privacy"), policy.get("metrics")
    told = [*_privacy(privacy), *_budget(privacy)] if isinstance(privacy, dict) else []
    match policy.get("secure_aggregation"):
        case {"min_sites": int(least), "peers": list(peers)}:
            told.append(
                f"sends only masked sums of at least {least} sites, and only with the "
                f"{counted(len(peers), 'peer')} whose keys it lists. That takes SecureMean, or "
                "Study(secure=True)."
            )
    if expires := policy.get("expires"):
        with suppress(ValueError):
            expires = f"{datetime.fromisoformat(str(expires)):%Y-%m-%d %H:%M %Z}".strip()
        told.append(f"refuses every task from {expires} on.")
    if isinstance(metrics, list) and metrics:
        told.append(f"sends only these metrics: {some_of(list(map(str, metrics)), 20)}.")
    elif privacy or metrics is not None:
        told.append(
            "sends no losses or metrics. To score the model, give the controller test_data."
        )
    return told


def _privacy(settings: dict[str, Any]) -> Iterator[str]:
    rule = PrivacyRule.of_site(settings)
    norm, multiplier = rule.clip_norm, rule.noise_multiplier
    if rule.kind == "record":
        yield f"protects each row (level record): {rule.effect}."
    elif norm is not None:
        noise = f", and adds noise of deviation {float(norm) * (multiplier or 0):g} to each value"
        yield (
            f"clips each update's change to a norm of {norm:g}{noise if multiplier else ''}. "
            "The rule is for whole updates (level endpoint), and the model is not the plain mean "
            "of what the sites trained."
        )


def _budget(settings: dict[str, Any]) -> Iterator[str]:
    rule = PrivacyRule.of_site(settings)
    if is_drawable(spent := settings.get("epsilon")):
        limit = ", and has set no budget" * (rule.max_epsilon is None)
        yield f"has spent {rule.spending(spent)}, over all its runs{limit}."
    elif rule.max_epsilon is not None:
        yield f"has {rule.spending(None)}, and did not say how much of it is spent."
