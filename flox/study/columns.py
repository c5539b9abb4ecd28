"""The columns of a study's tables: their kinds at each site, and which to describe."""

from __future__ import annotations

from collections.abc import Iterable

import pandas as pd

from flox.core.errors import SettingsError
from flox.study.results import as_result
from flox.study.sites import Inquiry, disagreement, shared_kind
from flox.tables.table import column_key


def kinds_by_site(ask: Inquiry) -> pd.DataFrame:
    schemas = ask.schemas()
    kinds = {
        site: [found[site].kind if site in found else "absent" for found in schemas.values()]
        for site in ask.sites
    }
    result = as_result(pd.DataFrame(kinds, pd.Index(schemas, name="column")))
    odd = (found for found in schemas.values() if not shared_kind(found))
    result.attrs["notes"] = [f"Note that {disagreement(found)}." for found in odd]
    return result


def columns_to_describe(ask: Inquiry, names: Iterable[str] | None, by: str | None) -> list[str]:
    """These columns, or else all that any site has, but for `by`."""
    names = ask.schemas() if names is None else names
    if not (chosen := [name for name in names if column_key(name) != column_key(by or "")]):
        raise SettingsError("there is no column to describe")
    return chosen
