"""The one function that flox registers, and the reading of what comes back from it."""

from __future__ import annotations

import base64
import json
import shlex
from typing import Any

from flox.backends.globus.calls import CallError, CallResult
from flox.backends.globus.limits import RESULT_BYTES
from flox.backends.globus.service import advice
from flox.core.encoding import checksum
from flox.core.messages import MAX_TRACEBACK_CHARACTERS, Reply, Status
from flox.core.version import PROTOCOL_VERSION, __version__
from flox.workers.scratch import Scratch

NAME = "flox_task"
#: Text, because bytecode crashes another Python. Registrations outlive releases: never change it.
SOURCE = """\
def flox_task(message):
    try:
        from flox.client.globus_entry import answer
    except ImportError as error:
        import sys

        return {"unimportable": str(error), "module": error.name, "executable": sys.executable}
    return answer(message)
"""

#: How the SDK marks a result that its `JSONData` wrote. Any other would run code to be read.
_JSON_HEADER = "11\n"


def read_report(report: dict[str, Any], scratch: Scratch) -> CallResult:
    """The answer in the service's report of a task that has ended. Nothing in it is trusted."""
    if "result" not in report:
        raise _failure_in(report)
    text = report["result"]
    fields = _parsed(text)
    _check_installation(fields)
    if isinstance(failure := fields.get("failure"), str):
        reply = Reply.decode(failure)
        status: Status = "rejected" if reply.status == "rejected" else "error"
        raise CallError(status, reply.error, reply.traceback, foreseen=reply.foreseen)
    if "data" not in fields:
        return CallResult(fields, len(text))
    try:
        data = base64.b64decode(fields.pop("data"))
    except (ValueError, TypeError):  # Cut short. Its checksum will say so.
        data = b""
    encoded = scratch.keep(data) if data else None
    return CallResult(fields, len(text), encoded, len(data), checksum([data]))


def _parsed(text: object) -> dict[str, Any]:
    if not isinstance(text, str) or not text.startswith(_JSON_HEADER):
        raise CallError(
            "rejected",
            "the result is not JSON but a pickle or source code, which flox never decodes",
        )
    if len(text) > RESULT_BYTES:
        raise CallError(
            "rejected", f"the result has {len(text):,} characters, more than any may have"
        )
    try:
        fields = json.loads(text[len(_JSON_HEADER) :])
    except (ValueError, RecursionError):
        raise CallError("rejected", "the result is malformed JSON") from None
    if not isinstance(fields, dict) or not fields.keys() & {"protocol", "unimportable"}:
        raise CallError(
            "rejected",
            "the result is not an answer of flox. If function_id is set, it must be one that "
            "`flox endpoint register` printed",
        )
    return fields


def _check_installation(fields: dict[str, Any]) -> None:
    pip = f"{shlex.quote(str(fields.get('executable', 'python'))[:500])} -m pip"
    remedy = f"a checkout of flox {__version__} at the endpoint, run `{pip} install .`"
    if fields.get("module") == "flox.client":
        problem = (
            "the endpoint's package named flox is another one, such as the unrelated library on "
            f"PyPI. Remove it with `{pip} uninstall flox`"
        )
    elif fields.get("module") == "flox":
        problem = "flox is not installed at the endpoint"
    elif "unimportable" in fields:
        problem = f"flox cannot be imported at the endpoint: {fields['unimportable']!s:.300}"
    elif fields["protocol"] != PROTOCOL_VERSION:
        problem = (
            f"the endpoint has flox {fields.get('flox')!s:.40} "
            f"(protocol {fields['protocol']!s:.10}), which cannot talk to flox {__version__} "
            f"(protocol {PROTOCOL_VERSION})"
        )
    else:
        return
    raise CallError("error", f"{problem}. In {remedy}, then restart the endpoint")


def _failure_in(report: dict[str, Any]) -> CallError:
    """The error of a failed task, which the service passes on as text only."""
    if "exception" not in report:
        reason = str(report.get("reason", "no reason given"))[:300]
        return CallError("lost", f"the Globus service has no result for the task: {reason}")
    text = str(report["exception"]).strip()[-MAX_TRACEBACK_CHARACTERS:]
    if "ManagerLost" in text:
        reason = "the job that ran the task ended: pre-empted, cancelled or out of walltime"
        return CallError("lost", reason, text, preempted=True)
    if "WorkerLost" in text:
        return CallError("lost", "the worker died, perhaps for lack of memory", text)
    if "MaxResultSizeExceeded" in text:
        reason = f"the result, weights aside, is over the service's limit of {RESULT_BYTES:,} bytes"
        return CallError("rejected", reason, text)
    if known := advice.for_start_failure(text):
        return CallError("error", known, text)
    last_line = text.rpartition("\n")[2]
    reason = f"the endpoint could not run the task: {last_line[:1000]}"
    return CallError("error", reason, text, foreseen=False)
