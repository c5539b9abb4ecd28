"""The names of the versions of an endpoint's state: `round-checksum-place-session`.

The place stands for the run directory, which a copy does not share, and the session for the call
of `run`. A name from format 1's first release ends after the place.
"""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple, TypedDict

STATE_FOLDER = "state"
#: Beside it: what DP-SGD has spent, which has no versions because it must never be rewound.
LEDGERS_FOLDER = "ledgers"
#: Beside it too: what the endpoint has answered in each masked sum.
SESSIONS_FOLDER = "sessions"
#: After a name, it asks the endpoint to read that version without the strategy's part.
RESTARTED = "_restarted"
#: The config key with which a user gives up the state saved in rounds up to its value.
DISCARD_KEY = "discard_state_until"

_NAME = re.compile(r"([0-9]{1,18})-([0-9a-f]{1,64})-([0-9a-f]{1,16})(?:-([0-9]{1,20}))?")


class StateVersion(NamedTuple):
    round: int
    checksum: str
    place: str
    session: int | None

    @classmethod
    def parse(cls, name: str) -> StateVersion | None:
        if not (found := _NAME.fullmatch(name.removesuffix(RESTARTED))):
            return None
        return cls(int(found[1]), found[2], found[3], int(found[4]) if found[4] else None)

    def __str__(self) -> str:
        return "-".join(str(part) for part in self if part is not None)


class Upkeep(TypedDict):
    """How a task names the version that it writes, and which versions it must leave."""

    place: str
    session: int
    needed: list[str]
    #: The first and last of any older versions that are needed, so that a request stays small.
    needed_span: list[str]


def endpoint_folder(endpoint: str, share: int | None = None) -> str:
    """The name of the folder that holds the versions of an endpoint, or of one of its shares."""
    digest = hashlib.sha256(ascii(endpoint).encode()).hexdigest()[:16]
    return f"{digest}-{share:d}" if share else digest


def new_fork_id(run_id: str) -> str:
    """An id for a fork of that run. It begins with the id under which their state is kept."""
    return f"{first_run_id(run_id)}_{os.urandom(6).hex()}"


def first_run_id(run_id: str) -> str:
    """The id of the run from which a fork descends. Any other run's id is returned as it is."""
    return run_id.partition("_")[0]
