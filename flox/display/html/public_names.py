"""The names under which a shareable report shows the endpoints."""

from __future__ import annotations

import getpass
import platform
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

from flox.display.participation import Participation
from flox.display.wording import natural_order
from flox.runs.snapshot import Snapshot

# Words alone: no address, path or URL can be written without a dot, a colon, a slash or an @.
_PLAIN = re.compile(r"(?=.{1,40}\Z)[^\W_]+(?:[ _-][^\W_]+)*")
# An id such as Globus's, or an IP address with hyphens for its dots, as clouds name their hosts.
_ID = re.compile(r"(?=[a-f]*\d)[0-9a-f]{8}|(?:\d+[ _-]){3}\d", re.IGNORECASE)
#: A shorter host or user name counts only as a word of its own: "pi" is also in "hospital".
_SHORTEST_INSIDE_A_WORD = 4


def public_names(run: Snapshot, endpoints: Mapping[str, Participation]) -> dict[str, str]:
    """Each endpoint's own name if that can be told to be a mere label, and otherwise a number.

    A label is plain words, among which is no known host's or user's name. So an endpoint whose
    host is unknown gets a number, since it may be named after that.
    """
    listed = run.record["settings"]["endpoints"]
    located = {name for name, own in endpoints.items() if own.hosts or own.has_alias}
    located |= {name for name, own in listed.items() if _is_local(own)}
    private = {_words(text.partition(".")[0]) for text in _private_names(endpoints)} - {""}
    # In this order, an endpoint keeps its number when others are added or removed.
    names = sorted(endpoints, key=lambda name: (endpoints[name].first_round, natural_order(name)))
    return {
        name: name if name in located and _is_label(name, private) else f"site #{number}"
        for number, name in enumerate(names, 1)
    }


def _is_local(settings: dict[str, Any]) -> bool:
    return bool(settings.get("backend", {}).get("type") == "LocalBackend")


def _private_names(endpoints: Mapping[str, Participation]) -> Iterator[str]:
    yield from (host for own in endpoints.values() for host in own.hosts)
    yield from ("localhost", platform.node())
    with suppress(KeyError, OSError):  # In a container, the user may have no name.
        yield getpass.getuser()


def _is_label(name: str, private: Set[str]) -> bool:
    if not _PLAIN.fullmatch(name) or _ID.search(name):
        return False
    words = f" {_words(name)} "
    return not any(
        (one if len(one) >= _SHORTEST_INSIDE_A_WORD else f" {one} ") in words for one in private
    )


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))
