"""Words for scores that do not cover all endpoints, because some of those withheld theirs."""

from __future__ import annotations

from collections.abc import Iterable

from flox.display.wording import natural_order, short_name, some_of
from flox.runs.cells import Row

ADVICE = (
    "Give the controller test_data to score the model there, or ask the site to list the metrics "
    "under `metrics` in its policy"
)
ADVICE_WITH_TEST_DATA = (
    "The test_* scores, from the controller's test_data or evaluate_fn, are not affected. A site "
    "can list under `metrics` in its policy those that may leave"
)


def withholding(tasks: Iterable[Row]) -> set[str]:
    """The endpoints that kept metrics of any of these tasks to themselves."""
    return {task["endpoint"] for task in tasks if task.get("metrics_withheld") is True}


def who_withholds(names: Iterable[str]) -> str:
    """The clause that names these endpoints as withholding their metrics."""
    listed = [repr(short_name(name, 60)) for name in sorted(names, key=natural_order)]
    if len(listed) == 1:
        return f"endpoint {listed[0]} withholds some or all of its metrics"
    return f"endpoints {some_of(listed, 10)} withhold some or all of their metrics"
