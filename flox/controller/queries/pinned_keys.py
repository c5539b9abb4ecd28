"""Whether the keys that sites list for their peers fit a federation, from what `check` was told."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from flox.display.wording import some_of


def key_problems(name: str, policies: Mapping[str, Any]) -> Iterator[str]:
    """Why that site would refuse every masked sum. `policies` has those of all that answered."""
    keys = {
        site: each.get("key") if isinstance(each, dict) else None for site, each in policies.items()
    }
    match policies.get(name):
        case {"secure_aggregation": {"min_sites": int(least), "peers": list(peers)}}:
            if not keys.pop(name):
                yield "it has no key yet, which `flox site key` makes there"
            if unlisted := [
                f"{s!r} ({key or 'it has none'})" for s, key in keys.items() if key not in peers
            ]:
                yield f"its policy's peers lack the key of endpoint {some_of(unlisted)}"
            if least > len(policies):
                yield f"its policy's min_sites is {least}, and only {len(policies)} sites answered"
