"""A site's audit log, for a person. A controller wrote parts of it, so all of it is only text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from flox.client.guard import GROUP_SUM
from flox.client.policy.audit import read_lines
from flox.client.policy.reading import SPARE_LOG
from flox.client.policy.rules import Policy
from flox.core.errors import SettingsError
from flox.core.messages import GROUP_KIND
from flox.display.wording import counted, number, shortened, size, some_of
from flox.runs.cells import one_line

Line: TypeAlias = dict[str, Any]


def logged(
    policy: Policy,
    *,
    line_id: str | None = None,
    run_id: str | None = None,
    last: int | None = None,
) -> list[Line]:
    """The policy's lines, in order of arrival. The `last` ones come with their groups' lines."""
    try:
        lines = [
            line
            for line in all_lines(policy)
            if line_id in (None, line.get("id")) and run_id in (None, line.get("run"))
        ]
    except OSError as error:
        raise SettingsError(f"{error.filename} cannot be read: {error.strerror}") from None
    if not lines and policy.audit_log is None:
        raise SettingsError(f"{policy.path} has no audit_log, so no task has been recorded")
    if not lines and (line_id or run_id):
        raise SettingsError(f"{policy.audit_log} has no line for {line_id or run_id!r}")
    lines.sort(key=lambda line: str(line.get("time", "")))
    if not last:
        return lines
    # A group's task arrives before its members', and only its line says what left.
    groups = {line["sent_with"] for line in lines[-last:] if "sent_with" in line}
    return [line for line in lines[:-last] if line.get("id") in groups] + lines[-last:]


def all_lines(policy: Policy) -> Iterator[Line]:
    if policy.audit_log:
        yield from read_lines(policy.audit_log)
    if (spare := policy.path.parent / SPARE_LOG).resolve() != (
        policy.audit_log and policy.audit_log.resolve()
    ):
        yield from (line for line in read_lines(spare) if line.get("policy") == str(policy.path))


def in_brief(line: Line) -> str:
    if "damaged_line" in line:
        return f"Line {line['damaged_line']} of the log is damaged. --json shows it."
    task = f"{line.get('kind', 'message')} {line.get('status')}"
    if line.get("kind") == "statistic" and isinstance(line.get("arguments"), dict):
        task = f"statistic {line['arguments'].get('name')} {line.get('status')}"
    if "sent_with" in line:
        task += f" for {line.get('endpoint')!r}"
    if "run" in line:
        task = f"run {line['run']} round {line.get('round')}  {task}"
    time = str(line.get("time"))[:19].replace("T", " ")
    parts = [f"{time} UTC", str(line.get("id")), line.get("requester"), task]
    return one_line(f"{'  '.join(map(str, filter(None, parts)))}: {_outcome(line)}")


def in_full(line: Line) -> str:
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in line.items()}
    rows = (f"{key}: {text}".rstrip().split("\n") for key, text in texts.items())
    return "\n".join("\n    ".join(map(one_line, lines)) for lines in rows)


def totals(lines: list[Line]) -> str:
    groups = [
        line for line in lines if line.get("kind") == GROUP_KIND and line.get("update_digest")
    ]
    # A member's model has left only if its group passed it on, and a sum is one model.
    passed_on = {None, *(line.get("id") for line in groups if line.get("release") != GROUP_SUM)}
    updates = sum(line.get("release") == GROUP_SUM for line in groups)
    updates += sum(sent_a_model(line) and line.get("sent_with") in passed_on for line in lines)
    refused = sum(line.get("status") == "rejected" or bool(_refused_steps(line)) for line in lines)
    sent = sum(line.get("bytes_out") or 0 for line in lines)
    return (
        f"{counted(len(lines), 'task')}, of which {refused:,} refused. "
        f"{counted(updates, 'model')} left, and {size(sent)} in all."
    )


def _outcome(line: Line) -> str:
    if line.get("error"):
        return shortened(str(line["error"]), 200)
    parts = [counted(rows, "row")] if type(rows := line.get("samples_count")) is int else []
    if group_line := line.get("sent_with"):
        parts.append(f"given to the group's task {group_line}")
    else:
        parts.append(size(line.get("bytes_out") or 0))
        if digest := line.get("update_digest"):
            parts.append(f"{_arrays(line)} with SHA-256 {digest:.12}")
    if isinstance(metrics := line.get("metrics"), dict) and metrics:
        scores = [shortened(f"{name} {number(value)}", 60) for name, value in metrics.items()]
        parts.append(some_of(scores, 4))
    notes = (
        shortened(str(text), 200) for text in (*(line.get("withheld") or ()), *_refused_steps(line))
    )
    return "; ".join([", ".join(parts), *notes])


def _arrays(line: Line) -> str:
    if line.get("kind") == GROUP_KIND:
        names = line.get("members")  # A list that was too long for the line is none any more.
        whose = some_of(list(map(repr, names))) if isinstance(names, list) else "its members"
        what = "the sum of the updates" if line.get("release") == GROUP_SUM else "the results"
        return f"{what} of {whose}" if names else "its members' errors"
    what = "a model" if sent_a_model(line) else "sums"
    sites = line.get("masked_with")
    return f"{what}, masked among {counted(len(sites), 'site')}," if sites else what


def _refused_steps(line: Line) -> list[str]:
    """A call for keys may take one step, and refuse another."""
    refusals = line.get("result", {}).get("refusals", {}) if line.get("kind") == "keys" else {}
    return [f"{step} {cause}" for step, cause in refusals.items()]


def sent_a_model(line: Line) -> bool:
    """Whether the task released an endpoint's own model, if only to its group."""
    if line.get("kind") == GROUP_KIND:
        return False
    if "format" in line:
        return bool(line.get("update_digest")) and line.get("release") not in (
            "statistics",
            "scores",
        )
    return line.get("status") == "ok" and line.get("kind") in ("train", "initial", "local")
