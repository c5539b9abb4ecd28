"""The contract of a statistic: what each site computes, and what the controller gets."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from flox.analysis.rows import Rows
from flox.core.errors import ProtocolError
from flox.core.weights import Array
from flox.tables.table import Kind, column_key

#: The module of each statistic. A site computes these and no others, and imports only the one.
_MODULES = {
    "CategoryNames": "flox.analysis.descriptive.levels",
    "CellCounts": "flox.analysis.descriptive.counts",
    "CoxLikelihood": "flox.analysis.models.cox",
    "FeatureSums": "flox.analysis.features",
    "GlmLikelihood": "flox.analysis.models.glm",
    "ModelColumns": "flox.analysis.models.design",
    "Moments": "flox.analysis.descriptive.moments",
    "RankCounts": "flox.analysis.descriptive.quantiles",
    "SurvivalCounts": "flox.analysis.models.kaplan_meier",
}


@dataclass(frozen=True)
class Statistic(ABC):
    """Arrays that each site computes from its rows, and that the controller needs only as sums.

    Its fields travel as JSON. The site does not trust them: whatever they are, `compute` must
    keep to `rows.limits`, by leaving a small group out or by raising `rows.limits.too_few`.
    """

    #: Whether a site may leave out a key, which then counts as zero.
    has_optional_keys: ClassVar[bool] = False

    @property
    def needs(self) -> Sequence[str]:
        """The columns in which a row must have a value to count. By default all rows count."""
        return ()

    @abstractmethod
    def compute(self, rows: Rows) -> Mapping[str, Any]:
        """This site's part. There may be no rows, but there are never too few."""


class Sums(dict[str, Array]):
    """The sums over all sites, by name.

    Attributes:
        attrs: What they rest on: `sites`, `rows` and `rows_by_site`.
    """

    def __init__(
        self,
        sums: Mapping[str, Array],
        basis: dict[str, Any],
        kinds: Mapping[str, Kind],
        parts: Mapping[str, Mapping[str, Array]] | None = None,
    ) -> None:
        super().__init__(sums)
        self.attrs = dict(basis)
        self._kinds, self._parts = kinds, parts or {}

    @property
    def rows(self) -> int:
        """The number of rows at all sites together."""
        return int(self.attrs["rows"])

    def kind(self, column: str) -> Kind:
        """The kind of a `column` that the sites used, on which they agree."""
        return self._kinds[column_key(column)]

    def sites_with(self, name: str, place: tuple[int, ...]) -> list[str]:
        """The sites whose part of the sum `name` is not zero at `place`. Masks hide them all."""
        return [site for site, part in self._parts.items() if part[name][place]]


#: Has every site compute a statistic, and raises unless all of them did.
Ask: TypeAlias = Callable[[Statistic], Sums]


def statistic_named(name: str, fields: dict[str, Any]) -> Statistic:
    if name not in _MODULES:
        raise ProtocolError(f"this endpoint's flox has no statistic {name!r:.80}")
    statistic: Statistic = pkgutil.resolve_name(f"{_MODULES[name]}:{name}")(**fields)
    return statistic
