"""Telling the user of endpoints that failed."""

from __future__ import annotations

import textwrap
from collections import defaultdict

from flox.controller.dispatch.attempt import Attempt
from flox.controller.records.endpoint_scores import EndpointScores
from flox.controller.records.round_stats import RoundStats
from flox.core.errors import RoundError, warn
from flox.display.wording import counted, some_of
from flox.runs.cells import one_line
from flox.runs.directory import ERRORS, TASKS, RunDirectory

_MOST_CAUSES_SHOWN = 20


class FailureLog:
    """Writes errors.log, and words the warnings and errors about failed tasks."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        # For each endpoint: how many rounds it missed, and the last of them with its status.
        self._missed: dict[str, tuple[int, str]] = {}

    def log(self, round_number: int, attempt: Attempt) -> None:
        reply = attempt.reply
        heading = (
            f"{attempt.receive_timestamp} round {round_number}, attempt {attempt.number}, "
            f"endpoint {attempt.member.name!r}: {reply.status}: {reply.error}"
        )
        self._directory.log_error(_printable(f"{heading}\n{reply.traceback}"))

    def warn_of(self, stats: RoundStats) -> None:
        """Give one warning for a round that went on without some endpoints, or needed retries."""
        for name, reply in stats.failures.items():
            count, _ = self._missed.get(name, (0, ""))
            self._missed[name] = count + 1, f"round {stats.round}, {reply.status}"
        faults = {
            task["endpoint"]: f"endpoint {task['endpoint']!r} {_fate(task['endpoint'], stats)} "
            f"({task['status']}): {task['error']}"
            for task in stats.tasks
            if task["status"] not in ("ok", "aborted") and task["kind"] == "train"
        }
        if faults:
            message = f"round {stats.round}: {some_of(list(faults.values()), 5, '; ')}"
            warn(one_line(message))

    def of_evaluation(self, round_number: int, scores: EndpointScores) -> None:
        for attempt in scores.failed:
            self.log(round_number, attempt)
        if faults := scores.faults():
            warn(one_line(f"round {round_number}: {faults}"))

    def summary(self) -> str:
        told = [
            f"{name} missed {counted(count, 'round')} (last: {last})"
            for name, (count, last) in self._missed.items()
        ]
        return one_line(f"{some_of(told, 10, '; ')}. See {TASKS} and {ERRORS}.") if told else ""

    def too_few(self, stats: RoundStats, needed: str) -> RoundError:
        alike = defaultdict(list)
        for name, reply in sorted(stats.losses.items()):
            alike[reply.status, reply.error, reply.traceback, reply.foreseen].append(repr(name))
        causes, details = [], []
        for (status, error, traceback, foreseen), names in list(alike.items())[:_MOST_CAUSES_SHOWN]:
            whom = f"endpoint{'s' * (len(names) > 1)} {some_of(names, 50)}"
            causes.append(f"  {whom} ({status}): {error}")
            if traceback:
                indented = textwrap.indent(traceback.rstrip(), "  ")
                details.append((_printable(f"At {whom}:\n{indented}"), foreseen))
        if len(alike) > _MOST_CAUSES_SHOWN:
            causes.append(f"  and {len(alike) - _MOST_CAUSES_SHOWN:,} more, which {TASKS} lists")
        if any(reply.status == "skipped" for reply in stats.failures.values()):
            causes.append("A timeout for each task keeps a hung one from holding its worker.")
        good = len(stats.participants)
        asked = good + len(stats.failures)
        kept = f"model of round {stats.round - 1}" if stats.round > 1 else "initial model"
        summary = [
            f"round {stats.round} failed: {good} of {counted(asked, 'endpoint')} "
            f"succeeded, and it needs {needed}.",
            *causes,
            f"The {kept} is kept in {self._directory.path}; its {ERRORS} has the tracebacks.",
        ]
        return RoundError(_printable("\n".join(summary)), details)


def _fate(endpoint: str, stats: RoundStats) -> str:
    if endpoint not in stats.losses:
        return "needed a retry"
    return "lost an update" if endpoint in stats.participants else "gave no update"


def _printable(text: str) -> str:
    return "\n".join(map(one_line, text.split("\n")))
