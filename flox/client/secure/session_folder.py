"""What a site has answered in one session. Each answer is written once, and never changed.

It lies outside endpoint state, whose version the controller chooses, and never in the run
directory, which the controller holds.
"""

from __future__ import annotations

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from flox.client.folders import plain_name, policy_mark, state_root
from flox.core.errors import MaskingError
from flox.core.files.atomic import write_atomically
from flox.core.files.locks import lock
from flox.core.messages import Request
from flox.core.state_versions import SESSIONS_FOLDER, endpoint_folder, first_run_id
from flox.transfer.leftovers import DAY

FORMAT_FOLDER = "v1"
#: The only record with secrets in it. Without it, the others are of no use to anyone.
SECRETS = "secrets"
LAST_STEP = "unmask"
#: Seconds after which an unfinished session is taken for one that its controller gave up.
_LIFETIME = 14 * DAY


class SessionFolder:
    """Use it only within `locked`."""

    def __init__(self, request: Request, session: str) -> None:
        # No other policy may take a step in this one's sessions.
        own = endpoint_folder(request.config["endpoint"]) + policy_mark()
        name = f"{plain_name(first_run_id(request.run_id))}-{plain_name(session)}"
        self._path = state_root(request.state_dir) / SESSIONS_FOLDER / FORMAT_FOLDER / own / name

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep all other steps of this endpoint out, in any session.

        One of those could otherwise remove this session and begin it anew, so that a step which
        has read the old secrets finds no record of what they were used for.
        """
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileIO(self._path.parent / "lock", "a") as turn:
                lock(turn, wait=True)
                yield
        except FileNotFoundError:
            raise MaskingError(
                "this site has no record of the session's earlier steps, since it has finished or "
                "purged it, or another worker took them. All its workers must see the same "
                "lasting state_dir"
            ) from None
        except OSError as error:
            raise MaskingError(f"the site cannot keep its session: {error.strerror}") from None

    def begin(self) -> None:
        """Make the folder, and clear away those of finished and abandoned sessions."""
        for other in filter(Path.is_dir, list(self._path.parent.iterdir())):
            is_over = (
                other / LAST_STEP
            ).exists() or time.time() - other.stat().st_mtime > _LIFETIME
            if is_over and other != self._path:
                (other / SECRETS).unlink(missing_ok=True)  # First, in case this is killed.
                shutil.rmtree(other, ignore_errors=True)
        self._path.mkdir(mode=0o700, exist_ok=True)

    def read(self, step: str) -> Any:
        return json.loads((self._path / step).read_bytes())

    def once(self, step: str, compute: Callable[[], Any]) -> Any:
        """The step's record: the one that is there, or else a new one, which is saved first."""
        if not (self._path / step).exists():
            # New secrets must not join the records of old ones.
            if (self._path / ("share" if step == SECRETS else LAST_STEP)).exists():
                raise MaskingError("this site has finished that session")
            write_atomically(self._path / step, [json.dumps(compute()).encode()], durable=True)
        return self.read(step)

    def erase_secrets(self) -> None:
        with suppress(FileNotFoundError):
            (self._path / SECRETS).unlink()
