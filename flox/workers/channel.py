"""Messages over a pair of pipes: a line of JSON, then as many raw bytes as it announces."""

from __future__ import annotations

import json
from collections.abc import Sequence
from io import BufferedIOBase
from typing import IO, Any

from flox.core.encoding import length_of
from flox.core.files.atomic import Bytes

#: Ends whatever a worker's interpreter printed while it started.
GREETING = b"flox worker ready\n"
#: Up to this size, an update comes back through the worker's pipe, which is quicker than a file.
PIPE_LIMIT = 2**18


class Channel:
    def __init__(self, incoming: BufferedIOBase, outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send(self, message: dict[str, Any], payload: Sequence[Bytes] = ()) -> None:
        line = json.dumps({**message, "payload": length_of(payload)}).encode() + b"\n"
        self._outgoing.writelines([line, *payload])
        self._outgoing.flush()

    def receive(self) -> tuple[dict[str, Any], bytearray]:
        """The next message. Raises `EOFError` if the other side is gone."""
        line = self._incoming.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        message = json.loads(line)
        payload = bytearray(message["payload"])
        if payload and self._incoming.readinto(payload) < len(payload):
            raise EOFError
        return message, payload
