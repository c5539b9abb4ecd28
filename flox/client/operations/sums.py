"""A study's operations on the endpoint's table: reading its schema, and its part of a sum."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from flox.client.operations.base import Operation, Output, ReplySize, TaskInputs
from flox.core.encoding import checksum
from flox.core.errors import TableError, WeightsError
from flox.core.trainer import MAX_SAMPLES_COUNT
from flox.core.weights import Weights
from flox.tables.table import Column, Kind

if TYPE_CHECKING:
    from flox.analysis.base import Statistic
    from flox.analysis.rows import Rows

MAX_SUM_BYTES = 2**28


class SitePart(NamedTuple):
    """One site's answer about its table."""

    arrays: Weights
    #: None if it is masked.
    rows: int | None
    columns: list[Column]
    #: It differs once the file has changed.
    version: str
    #: For each array that was a pandas object, a digest of its labels.
    labels: dict[str, Any]


@dataclass(frozen=True)
class _TableOperation(Operation[SitePart]):
    def perform(self, inputs: TaskInputs) -> Output:
        from flox.client.tables import table_rows

        rows, values = self._compute(table_rows(inputs.task.config), inputs)
        version = f"{inputs.request.run_id} {rows.version}"
        result = {
            "samples_count": rows.count,
            "columns": list(rows.used.values()),
            "version": "" if inputs.task.is_private else checksum([version.encode()])[:16],
            "labels": {
                name: _labels(v) for name, v in (values or {}).items() if hasattr(v, "axes")
            },
        }
        return Output(result, None if values is None else _arrays(values))

    @abstractmethod
    def _compute(self, rows: Rows, inputs: TaskInputs) -> tuple[Rows, Mapping[str, Any] | None]:
        """The rows that the answer rests on, and its values."""

    def accept(self, result: dict[str, Any], arrays: Weights, model: Weights) -> SitePart:
        return site_part(result, arrays)


@dataclass(frozen=True)
class ReadSchema(_TableOperation):
    """The names and kinds of the columns that may be used."""

    kind = "schema"
    release = "data summary"

    def _compute(self, rows: Rows, inputs: TaskInputs) -> tuple[Rows, None]:
        rows.used.clear()  # So that they come in the table's order.
        for column in rows.columns():
            rows.column(column.name)
        return rows, None


@dataclass(frozen=True)
class _Sum(_TableOperation):
    release = "statistics"

    def reply_size(self, model: Weights, extras: Weights) -> ReplySize:
        return ReplySize(2**16, MAX_SUM_BYTES)


@dataclass(frozen=True)
class SumStatistic(_Sum):
    """The site's part of a built-in statistic, which brings no code with it."""

    kind = "statistic"

    name: str
    fields: dict[str, Any] = field(default_factory=dict)

    def statistic(self) -> Statistic:
        from flox.analysis.base import statistic_named

        return statistic_named(self.name, self.fields)

    def _compute(self, rows: Rows, inputs: TaskInputs) -> tuple[Rows, Mapping[str, Any]]:
        statistic = self.statistic()
        complete = rows.complete(statistic.needs)
        if rows.count and complete.count < rows.limits.min_cell_count:
            names = ", ".join(map(repr, statistic.needs))
            raise rows.limits.too_few(f"the columns {names:.500} all have a value in")
        return complete, statistic.compute(complete)


@dataclass(frozen=True)
class SumFunction(_Sum):
    """What the user's function returns for the site's rows."""

    kind = "sum"

    #: The frame's columns, as the controller spells them.
    columns: Sequence[str] = ()

    def _compute(self, rows: Rows, inputs: TaskInputs) -> tuple[Rows, Mapping[str, Any]]:
        values = inputs.objects["function"](rows.frame(self.columns), inputs.task.config)
        if not isinstance(values, Mapping):
            raise TableError(
                f"the function must return a dict of arrays, not {type(values).__name__}"
            )
        for name, value in values.items():
            if rows.count and np.shape(value)[:1] == (rows.count,) and rows.limits.is_small(1):
                raise rows.limits.too_few(
                    f"the function's {name!r:.80} has an entry for each row, and so each rests on"
                )
        return rows, values


#: A reply that may hold arrays must hold one, and a site may have no category to name.
ALWAYS_THERE = "flox/"


def site_part(result: dict[str, Any], arrays: Weights) -> SitePart:
    match {"samples_count": None, "labels": {}} | result:
        case {
            "samples_count": int() | None as rows,
            "columns": list(columns),
            "version": str(version),
            "labels": dict(labels),
        } if 0 <= (rows or 0) <= MAX_SAMPLES_COUNT and all(map(_is_column, columns)):
            arrays = {name: a for name, a in arrays.items() if name != ALWAYS_THERE}
            return SitePart(arrays, rows, [Column(*c) for c in columns], version, labels)
    raise WeightsError("the reply does not describe a table")


def _arrays(values: Mapping[str, Any]) -> Weights:
    arrays = {ALWAYS_THERE: np.zeros(0)}
    for name, value in values.items():
        array = np.asarray(value)
        if not isinstance(name, str) or array.dtype.kind not in "biuf":
            raise TableError("each value to be summed must be numbers, under a name that is text")
        arrays[name] = array
    return arrays


def _labels(labelled: Any) -> str:
    return checksum([ascii([axis.tolist() for axis in labelled.axes]).encode()])[:16]


def _is_column(column: object) -> bool:
    match column:
        case [str(), kind, bool()]:
            return kind in get_args(Kind)
    return False
