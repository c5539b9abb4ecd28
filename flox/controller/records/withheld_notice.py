"""Telling the user which endpoints withhold their metrics."""

from __future__ import annotations

from collections.abc import Iterable

from flox.core.errors import warn
from flox.display.withheld import ADVICE, who_withholds, withholding
from flox.runs.cells import Row


class WithheldNotice:
    """Warns of the first endpoints that withhold metrics, and at the end of any further ones.

    Under a selector, a warning for each new endpoint would come in nearly every round.
    """

    def __init__(self, advice: str = ADVICE) -> None:
        self._advice = advice
        self._named: set[str] = set()
        self._seen: set[str] = set()

    def see(self, tasks: Iterable[Row]) -> None:
        self._seen |= withholding(tasks)
        if not self._named:
            self.warn_of_new()

    def warn_of_new(self) -> None:
        if new := self._seen - self._named:
            self._named |= new
            warn(
                f"{who_withholds(new)}, as DPSGD or a site's policy demands. Each train_* and "
                f"eval_* score covers only the endpoints that gave it. {self._advice}"
            )
