"""Makes a Globus worker take only JSON arguments, and send no traceback.

Python runs this file as it starts.

Globus's `allowed_serializers` must list a serializer for the function's source, and does not check
which part of a task uses it. An argument that is marked as source would be executed before flox's
function is called, and so outside the site's policy.
"""

from __future__ import annotations

import os
import sys
import traceback
from importlib.util import find_spec
from typing import Any

_ONLY_JSON = "this endpoint takes a task's arguments only as JSON"


def _accept_only_json() -> None:
    from globus_compute_sdk.serialize import ComputeSerializer, JSONData

    def unpack_and_deserialize(self: ComputeSerializer, packed_buffer: str) -> list[Any]:
        function, *arguments = self.unpack_buffers(packed_buffer)
        if not all(buffer.startswith(JSONData.identifier) for buffer in arguments):
            raise ValueError(_ONLY_JSON)
        return [self.deserialize(buffer) for buffer in (function, *arguments)]

    def serialize_from_list(data: Any, strategies: object) -> str:
        # The task chooses `strategies`, and Globus would import any module that they name.
        return ComputeSerializer(strategy_data=JSONData).serialize(data)

    _replace(ComputeSerializer, "unpack_and_deserialize", unpack_and_deserialize)
    _replace(ComputeSerializer, "serialize_from_list", staticmethod(serialize_from_list))


def _send_no_tracebacks() -> None:
    """Globus answers a task that fails outside flox with a traceback, which names site paths."""
    from globus_compute_endpoint import exception_handling  # type: ignore[import-untyped]

    def get_error_string(*, exc: BaseException | None = None, **_: object) -> str:
        error = exc or sys.exc_info()[1]
        if str(error) == _ONLY_JSON:
            return _ONLY_JSON
        return f"{type(error).__name__}. The details are in the log of the site's Globus worker"

    _replace(exception_handling, "get_error_string", get_error_string)


def _replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # A release of Globus that has renamed it must not start a worker.
    setattr(owner, name, replacement)


# A task's own child process may be another Python, which has no SDK and takes no tasks.
if __name__ == "sitecustomize" and find_spec("globus_compute_sdk"):
    try:
        _accept_only_json()
        if find_spec("globus_compute_endpoint"):
            _send_no_tracebacks()
    except Exception:  # Python would only print it, and go on.
        traceback.print_exc()
        os._exit(1)
