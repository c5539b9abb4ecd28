"""What a site has answered in one session. Each answer is written once, and never changed.

It lies outside endpoint state, whose version the controller chooses, and never in the run
directory, which the controller holds.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from typing import Any

from flox.client.folders import plain_name, policy_mark, state_root
from flox.core.errors import MaskingError
from flox.core.files.atomic import write_atomically
from flox.core.files.locks import lock
from flox.core.messages import Request
from flox.core.state_versions import SESSIONS_FOLDER, endpoint_folder, first_run_id
from flox.transfer.leftovers import DAY, remove_stale_folders

FORMAT_FOLDER = "v1"
#: The only record with secrets in it. Without it, the others are of no use to anyone.
SECRETS = "secrets"
LAST_STEP = "unmask"
#: Seconds after which an unfinished session is taken for one that its controller gave up.
_LIFETIME = 14 * DAY


class SessionFolder:
    def __init__(self, request: Request, session: str) -> None:
        self._runs = state_root(request.state_dir) / SESSIONS_FOLDER / FORMAT_FOLDER
        self._run = self._runs / plain_name(first_run_id(request.run_id))
        # No other policy may take a step in this one's sessions.
        own = endpoint_folder(request.config["endpoint"]) + policy_mark()
        self._path = self._run / own / plain_name(session)

    def begin(self) -> None:
        """Make the folder, and clear away those of finished and abandoned sessions."""
        with _explained():
            self._runs.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.utime(self._run)
        for finished in self._path.parent.glob(f"*/{LAST_STEP}"):
            if finished.parent != self._path:
                shutil.rmtree(finished.parent, ignore_errors=True)
        for folder in (self._runs, self._path.parent):
            remove_stale_folders(folder, seconds=_LIFETIME)

    def read(self, step: str) -> Any:
        with _explained():
            return json.loads((self._path / step).read_bytes())

    def once(self, step: str, compute: Callable[[], Any]) -> Any:
        """The step's record: the one that is there, or else a new one, which is saved first."""
        path = self._path / step
        with _explained(), FileIO(self._path / "lock", "a") as turn:
            lock(turn, wait=True)
            if not path.exists():
                if (self._path / LAST_STEP).exists():
                    raise MaskingError("this site has finished that session")
                write_atomically(path, [json.dumps(compute()).encode()], durable=True)
            return self.read(step)

    def erase_secrets(self) -> None:
        with suppress(FileNotFoundError):
            (self._path / SECRETS).unlink()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MaskingError(
            "this site has no record of the session's earlier steps, or has finished it. All its "
            "workers must see the same lasting state_dir"
        ) from None
    except OSError as error:
        raise MaskingError(f"the site cannot keep its session: {error.strerror}") from None
