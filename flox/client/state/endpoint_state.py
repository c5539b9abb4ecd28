"""Arrays that stay at an endpoint, in versions that never change.

A task reads the version that its request names and writes a new one. So a task that runs twice,
fails or comes late changes nothing, and a checkpoint can name the state that goes with it.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Literal, TypeAlias, get_args

import numpy as np

from flox.client.folders import POLICY_VARIABLE, policy_mark
from flox.client.state.folder import StateFolder
from flox.core.encoding import checksum, decode, encode, read_encoded
from flox.core.errors import FloxError, PolicyError, ProtocolError, WeightsError
from flox.core.messages import Request
from flox.core.state_versions import DISCARD_KEY, RESTARTED, StateVersion
from flox.core.weights import Weights, as_section, as_weights, section

StatePart: TypeAlias = Literal["user", "trainer", "strategy", "local_model", "privacy", "residual"]

_CHECKSUM_DIGITS = 32


class StateError(FloxError):
    """An endpoint's state is missing or damaged, or cannot be saved."""


class EndpointState:
    """An endpoint's state in one task: a dict of arrays for the user, and others for flox.

    It touches the disk only if the task uses it. With no request, it starts empty.
    """

    def __init__(self, request: Request | None = None) -> None:
        self._request = request
        self._parts: dict[StatePart, Weights] | None = None

    @property
    def parts(self) -> dict[StatePart, Weights]:
        if self._parts is None:
            name = self._request and self._request.state_version
            stored = _load(StateFolder(self._request), name) if self._request and name else {}
            self._parts = {part: section(stored, part) for part in get_args(StatePart)}
            if name and name.endswith(RESTARTED):
                self._parts["strategy"], self._parts["residual"] = {}, {}
        return self._parts

    def take_residual(self) -> Weights:
        """Remove and return what compression has left over.

        State that the task has not used stays as it is unless it has any, and may even be lost.
        """
        if self._parts is None and not self._has_stored_residual():
            return {}
        residual, self.parts["residual"] = self.parts["residual"], {}
        return residual

    def save(self) -> str | None:
        """Write a new version and name it, if the task used its state."""
        request = self._request
        if request is None or request.state_upkeep is None or self._parts is None:
            return None
        if not any(self._parts.values()) and not request.state_version:
            return None
        try:
            parts = (as_section(part, as_weights(arrays)) for part, arrays in self._parts.items())
            arrays = {name: array for part in parts for name, array in part.items()}
            if mark := policy_mark():  # The checksum leaves, and must confirm no guess.
                arrays["salt"] = np.frombuffer(os.urandom(16), np.uint8)
                arrays["policy"] = np.frombuffer(mark.encode(), np.uint8)
            chunks = encode(arrays)
        except WeightsError as error:
            raise StateError(f"current_task().state cannot be saved: {error}") from None
        upkeep, digest = request.state_upkeep, checksum(chunks)[:_CHECKSUM_DIGITS]
        version = _parsed(
            f"{request.config['round']}-{digest}-{upkeep['place']}-{upkeep['session']}"
        )
        folder = StateFolder(request)
        folder.prune(version, upkeep)  # First, for it may make the room.
        try:
            folder.write(version, chunks)
        except OSError as error:
            raise StateError(f"cannot save state in {folder.path}: {error.strerror}") from error
        return str(version)

    def _has_stored_residual(self) -> bool:
        if (request := self._request) and request.state_version and request.state_upkeep:
            with suppress(StateError, PolicyError):
                return bool(EndpointState(request).parts["residual"])
        return False


def _load(folder: StateFolder, name: str) -> Weights:
    version = _parsed(name)
    path = folder.find(version)
    advice = (
        f"Restore the file, or add `{DISCARD_KEY}: {version.round}` to this endpoint's config "
        "and run again: it then goes on with empty state"
    )
    try:
        content = read_encoded(path)
    except OSError as error:
        raise StateError(
            f"the state that this run saved here cannot be read: {path}: {error.strerror}. "
            "All of an endpoint's workers must see the same lasting state_dir, and a copy of "
            "a run directory, unlike a fork, loses its state when the original goes on. "
            f"{advice}"
        ) from None
    except WeightsError:
        content = bytearray()
    if checksum([content])[:_CHECKSUM_DIGITS] != version.checksum:
        raise StateError(f"the state that this run saved here is damaged: {path}. {advice}")
    arrays, mark = decode(content), policy_mark()
    # It rests on another study's data, and this policy could let out what that one would not.
    if mark and "policy" in arrays and arrays["policy"].tobytes() != mark.encode():
        raise PolicyError(
            POLICY_VARIABLE,
            "this run's state was saved under another policy file. Go back to that file, or add "
            f"`{DISCARD_KEY}: {version.round}` to this endpoint's config",
        )
    return arrays


def _parsed(name: str) -> StateVersion:
    if version := StateVersion.parse(name):
        return version
    raise ProtocolError(f"{name[:200]!r} is not a name that flox would have chosen")
