"""An attempt as a row of tasks.csv."""

from __future__ import annotations

from typing import Any

from flox.controller.acceptance import MAX_RESULT_ENTRIES
from flox.controller.dispatch.attempt import Attempt
from flox.core.arguments import is_finite_number
from flox.runs.cells import Row, column_name


def task_row(round_number: int, attempt: Attempt) -> Row:
    reply, outcome, kind = attempt.reply, attempt.outcome, attempt.task.request.kind
    queue_seconds, transfer_seconds = overheads(attempt)
    row: Row = {
        "round": round_number,
        "endpoint": attempt.member.name,
        "status": reply.status,
        "error": reply.error or None,
        "kind": kind,
        "attempt": attempt.number,
        "backend_task_id": attempt.backend_task_id or attempt.task.request.task_id,
        "submit_timestamp": attempt.submit_timestamp,
        "receive_timestamp": attempt.receive_timestamp,
        "queue_seconds": queue_seconds,
        "transfer_seconds": transfer_seconds,
        "bytes_sent": outcome.bytes_sent,
        "bytes_received": outcome.bytes_received,
        **attempt.notes,
    }
    if attempt.member.shares > 1:
        row["share"] = attempt.member.share
    result = dict(reply.result)
    result.pop("denominators", None)
    result.pop("counts" if kind == "evaluate" else "update_counts", None)
    metrics = result.pop("metrics", None)
    metrics = metrics if isinstance(metrics, dict) else {}
    if len(result) + len(metrics) <= MAX_RESULT_ENTRIES:
        # An endpoint's keys never replace the controller's.
        for prefix, entries in (("train_" if kind == "train" else "eval_", metrics), ("", result)):
            for key, value in entries.items():
                row.setdefault(column_name(prefix, key), value)
    return row


def overheads(attempt: Attempt) -> tuple[float | None, float | None]:
    """The time before the task ran, and the rest of the time in which it did not run.

    Both are differences of durations, so the endpoint's clock need not agree with ours.
    """
    runtime: Any = attempt.reply.result.get("task_runtime")
    if not is_finite_number(runtime):
        return attempt.seen_running and attempt.seen_running - attempt.submitted, None
    overhead = max(attempt.seconds - runtime, 0.0)
    if attempt.seen_running is None:
        return None, overhead
    queued = min(attempt.seen_running - attempt.submitted, overhead)
    return queued, overhead - queued
