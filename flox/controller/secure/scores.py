"""The pooled scores in a masked sum."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from flox.core.messages import plain_json
from flox.core.trainer import Trainer, summary_of
from flox.display.withheld import withholding
from flox.runs.cells import Row
from flox.secure.scores import from_named
from flox.secure.summands import Totals


def pooled_scores(
    totals: Totals, sites: int, trainer: Trainer, tasks: Iterable[Row], *, finite_only: bool
) -> dict[str, Any] | None:
    """As `PooledScores.result`. None if the sum had too little room for the scores' names."""
    if (named := totals.named()) is None:
        return None
    means, counts, sources = from_named(named, finite_only=finite_only)
    summary = dict(plain_json(summary_of(trainer, counts, means))) if counts else {}
    scores: dict[str, Any] = means | summary
    if not withholding(tasks):
        return scores
    widest = max(sources.values(), default=(0, 0))
    coverage = {
        "participants": widest[0],
        "samples_count": widest[1],
        "withheld": sites - widest[0],
    }
    for name in scores:
        if (own := sources.get(None if name in summary else name, widest)) != widest:
            coverage |= {f"participants/{name}": own[0], f"samples_count/{name}": own[1]}
    return scores | coverage
