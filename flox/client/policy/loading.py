"""Choosing a task's guard, by whether the site has a policy."""

from __future__ import annotations

import os

from flox.client.folders import POLICY_VARIABLE
from flox.client.guard import Guard


def new_guard() -> Guard:
    """The guard for one task. The policy is read each time, so an edit needs no restart."""
    if (name := os.environ.get(POLICY_VARIABLE)) is None:
        return Guard()
    from flox.client.policy.reading import read_policy
    from flox.client.policy.site_guard import SiteGuard

    return SiteGuard(read_policy(name))
