"""The service's unmet demands for a new login, kept on disk for the process that can meet them.

The tokens stay valid under such a demand, so nothing else tells a new process to prompt.
"""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from globus_compute_sdk.sdk.compute_dir import get_compute_dir
from globus_sdk import GlobusError
from globus_sdk.gare import GARE, GlobusAuthorizationParameters

from flox.core.files.atomic import write_atomically
from flox.core.files.bounded import read_json

#: The subject of a demand that came from a request to no endpoint.
SERVICE = "service"
_FORMAT_FOLDER = "flox-login-demands-v1"


class LoginDemands:
    """One file for each subject, an endpoint's id or `SERVICE`, beside the SDK's tokens.

    `client_id` is that of the app which logs in. Without one nobody can, so nothing is kept.
    """

    def __init__(self, client_id: str | None) -> None:
        self._folder = get_compute_dir() / _FORMAT_FOLDER / client_id if client_id else None

    def record(self, subject: str, requirements: GARE) -> None:
        if self._folder:
            parameters = requirements.authorization_parameters.to_dict()
            with suppress(OSError):
                self._folder.parents[1].mkdir(mode=0o700, exist_ok=True)
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(
                    self._folder / f"{subject}.json", [json.dumps(parameters).encode()]
                )

    def forget(self, subject: str) -> None:
        if self._folder:
            with suppress(OSError):
                (self._folder / f"{subject}.json").unlink()

    def unmet(self) -> dict[str, dict[str, Any]]:
        """The parameters of the login that each subject wants. A damaged file counts as absent."""
        files = sorted(self._folder.glob("*.json")) if self._folder else []
        return {file.stem: found for file in files if (found := _read(file)) is not None}


def _read(file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError, TypeError, AttributeError, GlobusError):
        return GlobusAuthorizationParameters.from_dict(read_json(file)).to_dict()
    return None
