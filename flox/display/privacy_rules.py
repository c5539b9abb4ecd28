"""The privacy rules under which updates left their sites, read from results and put into words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from flox.display.curves import is_drawable
from flox.runs.cells import Row

_SITE_KEYS = ("clip_norm", "noise_multiplier", "max_epsilon", "delta", "epsilon")
_DPSGD_COLUMNS = {
    "clip_norm": "dpsgd_clip_norm",
    "noise_multiplier": "dpsgd_noise_multiplier",
    "delta": "delta",
    "epsilon": "epsilon",
}
_SITE_COLUMNS = {"level": "site_privacy_level"} | {key: f"site_{key}" for key in _SITE_KEYS}
#: The columns of tasks.csv that `rules_of` reads.
RULE_COLUMNS = (*_SITE_COLUMNS.values(), *_DPSGD_COLUMNS.values())


class PrivacyRule(NamedTuple):
    """A site's `privacy` rule, or a trainer's DP-SGD. It holds none of an endpoint's own text."""

    #: "endpoint" or "record" for a site's rule of that level, "dpsgd", or "unrecorded".
    kind: str
    clip_norm: float | None
    noise_multiplier: float | None
    max_epsilon: float | None
    delta: float | None

    @classmethod
    def of(cls, kind: str, settings: Mapping[str, Any]) -> PrivacyRule:
        """The rule with those of the settings that are numbers. An endpoint may report anything."""
        return cls(
            kind, *(v if is_drawable(v := settings.get(k)) else None for k in cls._fields[1:])
        )

    @classmethod
    def of_site(cls, settings: Mapping[str, Any]) -> PrivacyRule:
        return cls.of("record" if settings.get("level") == "record" else "endpoint", settings)

    @property
    def title(self) -> str:
        titles = {"dpsgd": "DP-SGD", "unrecorded": "unknown"}
        return titles.get(self.kind, f"site rule, level {self.kind}")

    @property
    def effect(self) -> str:
        """What the rule does, as a clause."""
        norm, multiplier = self.clip_norm, self.noise_multiplier
        if self.kind == "unrecorded":
            return "the release of flox that ran these rounds did not record a site's rules"
        if self.kind == "record":
            limits = [f"a noise multiplier of at least {multiplier:g}"] if multiplier else []
            limits += [f"a clipping norm of at most {norm:g}"] if norm else []
            return "the trainer must use DP-SGD" + f", with {' and '.join(limits)}" * bool(limits)
        clipped = "clipped" if norm is None else f"clipped to a norm of at most {norm:g}"
        noise = "no noise"
        if norm and multiplier:
            noise = f"noise of deviation {float(norm) * multiplier:g} in each value"
            noise += f" (multiplier {multiplier:g})"
        if self.kind == "dpsgd":
            return f"each row's gradient is {clipped}, and each step's sum gets {noise}"
        return f"each update's change is {clipped}, and gets {noise}"

    def spending(self, epsilon: float | None) -> str:
        """The privacy that is spent, and the budget. Empty if neither is known."""
        most = self.max_epsilon
        if epsilon is None and most is None:
            return ""
        if epsilon is None:
            amount = f"a budget of epsilon {most:g}"
        else:
            amount = f"epsilon {epsilon:.4g}" + (
                "" if most is None else f" of a budget of {most:g}"
            )
        return amount + ("" if self.delta is None else f", at delta {self.delta:g}")


UNRECORDED = PrivacyRule.of("unrecorded", {})


def rules_of(task: Row) -> dict[PrivacyRule, Any]:
    """The rules under which a task's update left, each with the epsilon that it reports."""
    rules = {}
    if task.get("site_privacy_level") or is_drawable(task.get("site_clip_norm")):
        settings = {key: task.get(column) for key, column in _SITE_COLUMNS.items()}
        rules[PrivacyRule.of_site(settings)] = settings["epsilon"]
    if is_drawable(task.get("dpsgd_noise_multiplier")):  # Else `epsilon` is a user's own key.
        settings = {key: task.get(column) for key, column in _DPSGD_COLUMNS.items()}
        rules[PrivacyRule.of("dpsgd", settings)] = settings["epsilon"]
    return rules
