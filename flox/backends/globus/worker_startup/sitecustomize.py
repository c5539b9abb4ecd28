"""Makes a Globus worker take only JSON arguments. Python runs this file as it starts.

Globus's `allowed_serializers` must list a serializer for the function's source, and does not check
which part of a task uses it. An argument that is marked as source would be executed before flox's
function is called, and so outside the site's policy.
"""

from __future__ import annotations

import os
import traceback
from importlib.util import find_spec
from typing import Any


def _accept_only_json() -> None:
    from globus_compute_sdk.serialize import ComputeSerializer, JSONData

    def unpack_and_deserialize(self: ComputeSerializer, packed_buffer: str) -> list[Any]:
        function, *arguments = self.unpack_buffers(packed_buffer)
        if not all(buffer.startswith(JSONData.identifier) for buffer in arguments):
            raise ValueError("this endpoint takes a task's arguments only as JSON")
        return [self.deserialize(buffer) for buffer in (function, *arguments)]

    def serialize_from_list(data: Any, strategies: object) -> str:
        # The task chooses `strategies`, and Globus would import any module that they name.
        return ComputeSerializer(strategy_data=JSONData).serialize(data)

    for name, replacement in {
        "unpack_and_deserialize": unpack_and_deserialize,
        "serialize_from_list": staticmethod(serialize_from_list),
    }.items():
        getattr(ComputeSerializer, name)  # An SDK that has renamed it must not start a worker.
        setattr(ComputeSerializer, name, replacement)


# A task's own child process may be another Python, which has no SDK and takes no tasks.
if __name__ == "sitecustomize" and find_spec("globus_compute_sdk"):
    try:
        _accept_only_json()
    except Exception:  # Python would only print it, and go on.
        traceback.print_exc()
        os._exit(1)
