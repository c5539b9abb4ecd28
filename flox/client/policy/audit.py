"""A site's audit log: a line of JSON for each task, with what was asked and what left."""

from __future__ import annotations

import getpass
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from flox.client.folders import state_root
from flox.client.guard import GROUP_LINE_VARIABLE, task_names
from flox.core.encoding import checksum, length_of
from flox.core.errors import PolicyError
from flox.core.files.appending import append, open_to_append
from flox.core.files.atomic import Bytes
from flox.core.messages import Request
from flox.core.secrets import without_secrets
from flox.core.system.clock import utc_now

#: Lines from before formats were numbered have fewer keys, and are read in the same way.
FORMAT = 1
#: The variables that say who asked. An endpoint's template sets the first, and Globus the second.
_VARIABLES = {"requester": "FLOX_REQUESTER", "globus_task": "GC_TASK_UUID"}
#: Of a config or of arguments. A controller must not be able to fill the disk with a few tasks.
_MOST_CHARACTERS = 20_000


class AuditLine:
    """One task's line, which is filled in as the task goes on. With no `path` it is not kept."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.id = os.urandom(8).hex()
        self.fields: dict[str, Any] = {"format": FORMAT, "time": utc_now(), "id": self.id}
        self.fields |= {key: os.environ.get(name) for key, name in _VARIABLES.items()}
        if group_line := os.environ.get(GROUP_LINE_VARIABLE):
            self.fields["sent_with"] = group_line
        with suppress(OSError, KeyError, RuntimeError):  # There may be no such user, or no home.
            self.fields["state_folder"] = str(state_root(None).absolute())
            self.fields["user"] = getpass.getuser()

    def note_request(self, request: Request) -> None:
        self.fields |= task_names(request)
        self.fields |= {"config": bounded(request.config), "arguments": bounded(request.arguments)}
        if isinstance(request.masking, dict) and isinstance(
            shares := request.masking.get("shares"), dict
        ):
            self.fields["masked_with"] = bounded(sorted(shares))

    def note_reply(self, text: str, update: list[Bytes]) -> None:
        """Take what left from the very text and bytes that are sent.

        A member's go to its group's task, whose own line counts what leaves.
        """
        reply = json.loads(text)
        result = reply["result"]
        self.fields |= {
            "status": reply["status"],
            "bytes_out": 0 if "sent_with" in self.fields else len(text) + length_of(update),
            "samples_count": result.pop("samples_count", None),
            "metrics": result.pop("metrics", None) or {},
            "result": result,
            "update_digest": checksum(update) if update and self._path else None,
        }
        if reply["error"]:
            self.fields |= {
                "error_sent": reply["error"],
                "traceback_sent": bool(reply["traceback"]),
            }

    def check_writable(self) -> None:
        self._append(b"")

    def write(self) -> None:
        self._append(json.dumps(self.fields).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        if self._path is None:
            return
        try:
            with open_to_append(self._path) as log:
                append(log, line)
        except OSError as error:
            raise PolicyError("audit_log", f"it cannot be written: {error.strerror}") from None


def bounded(value: Any) -> Any:
    """JSON from a task, without its credentials. If it is too long, its start and its digest."""
    value = without_secrets(value)
    if len(text := json.dumps(value)) <= _MOST_CHARACTERS:
        return value
    return {"start": text[:_MOST_CHARACTERS], "digest": checksum([text.encode()])}


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The log's lines. One that is damaged, as by a full disk, has only its number and its text."""
    with suppress(FileNotFoundError), path.open("rb") as log:
        for number, text in enumerate(log, 1):
            try:
                yield dict(json.loads(text))
            except (TypeError, ValueError):
                if text.strip():
                    yield {"damaged_line": number, "text": text.decode(errors="replace")}
