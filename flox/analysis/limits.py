"""The limits that keep a statistic from telling of single rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from flox.core.arguments import whole_number
from flox.core.config import Config
from flox.core.errors import PolicyError
from flox.core.weights import Array

#: Any text can pass for a table, with its first line as the header. So a site takes only these.
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
MIN_CELL_COUNT = 5
#: A column with more values than this is taken for identifiers.
MAX_CATEGORIES = 40


class DisclosureError(PolicyError):
    """A statistic would tell of too few rows. The message holds no cell."""

    def __str__(self) -> str:
        return "refused to protect single rows ({}): {}".format(*self.args)


@dataclass(frozen=True, kw_only=True)
class Limits:
    #: The fewest rows that any number may rest on, unless it rests on none.
    min_cell_count: int = MIN_CELL_COUNT
    max_categories: int = MAX_CATEGORIES
    #: The only columns that may be used. None allows all.
    columns: tuple[str, ...] | None = None
    #: The endings of the files that may be read as tables. None allows any.
    suffixes: tuple[str, ...] | None = None
    #: Row counts and failures leave exactly, so under such a rule no task may steer them.
    has_privacy_rule: bool = False
    #: Whether row counts leave only masked. A refusal is not, so no task may steer that either.
    masks_counts: bool = False

    def is_small(self, counts: Array | int) -> Array:
        """Whether groups of so many rows must stay hidden."""
        return np.logical_and(np.greater(counts, 0), np.less(counts, self.min_cell_count))

    def too_few(self, cause: str) -> DisclosureError:
        """The error for `cause`, which ends as if "fewer than 5 rows" came next."""
        return DisclosureError("min_cell_count", f"{cause} fewer than {self.min_cell_count} rows")

    def moments_expose(self, values: Array) -> bool:
        """Whether the count, sum and sum of squares of `values` would tell of a small group.

        They give the rows at each of up to three values, and the rest where most rows have one.
        """
        least = self.min_cell_count
        if len(values) < least or least == 1:
            return 0 < len(values) < least
        commonest = np.median(values[: 2 * least - 1])
        common = int(np.count_nonzero(values == commonest))
        if common >= least and self.is_small(len(values) - common):
            return True
        return has_few_values(values) and bool(
            self.is_small(np.unique(values, return_counts=True)[1]).any()
        )


def has_few_values(values: Array) -> bool:
    """Whether there are at most three, so that a count, a sum and a sum of squares count each."""
    if len(np.unique(values[:100])) > 3:  # Most columns end here, without a further pass.
        return False
    between = values[(values.min(initial=np.inf) < values) & (values < values.max(initial=-np.inf))]
    return bool((between == between[:1]).all())


def limits_for(config: Config, site: Limits | None = None) -> Limits:
    """The config's limits. At a `site` with a policy, they can only be stricter than its own.

    Under a privacy rule they do not count, since refusals at chosen limits would be statistics.
    """
    asked = {
        key: whole_number(key, config[key])
        for key in ("min_cell_count", "max_categories")
        if config.get(key) is not None
    }
    if site is None:
        return Limits(**asked)  # type: ignore[arg-type]
    if site.has_privacy_rule:
        return site
    stricter = replace(
        site,
        min_cell_count=max(site.min_cell_count, asked.get("min_cell_count", 1)),
        max_categories=min(site.max_categories, asked.get("max_categories", site.max_categories)),
    )
    if site.masks_counts and stricter != site:
        raise PolicyError("secure_aggregation", "a config cannot change this site's limits")
    return stricter
