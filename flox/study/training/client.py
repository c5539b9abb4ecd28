"""The client that turns each endpoint's table into features and targets."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flox.client.client import Client
from flox.client.context import task_or_idle
from flox.client.tables import table_rows
from flox.core.arguments import check_kind
from flox.core.config import Config
from flox.core.errors import RunDirectoryError, SettingsError, TableError
from flox.core.weights import Array
from flox.runs.client_record import CLIENT_RECORD, read_client_record
from flox.runs.formats import DamagedError
from flox.study.training.encoding import (
    checked_encoding,
    features_of,
    first_difference,
    labelled_rows,
    names_of,
    placeholder_targets,
    targets_of,
)
from flox.study.training.fitting import checked_options, fit_to_rows
from flox.study.training.sources import FrameOrPath, checked_table_configs, config_with, local_rows
from flox.study.training.split import rows_of_split

if TYPE_CHECKING:
    from typing_extensions import Self

    from flox.runs.snapshot import Snapshot


class TableClient(Client):
    """A client that gives the trainer the same features from every endpoint's table.

    Get one from `Study.client`, `TableClient.from_table` or `TableClient.load`. It holds out a
    fixed fifth of each table for testing. The trainer gets float32 features, with class numbers
    shaped `(n,)` or with regression targets shaped `(n, 1)`.

    Args:
        encoding: The scales and categories, as in the result of `record_for_run`.
        tables: The tables' names and filters, as there. By default the config gives them.
    """

    def __init__(
        self, encoding: Mapping[str, Any], tables: Mapping[str, Any] | None = None
    ) -> None:
        self._encoding = checked_encoding(encoding)
        self._tables = checked_table_configs(tables)

    @classmethod
    def from_table(
        cls,
        table: FrameOrPath,
        target: str,
        features: str | Sequence[str] | None = None,
        *,
        sheet: str | None = None,
        **options: Any,
    ) -> Self:
        """Return a client whose encoding comes from a public table, so that no site is asked.

        The endpoints' tables must then be named in the controller's config, under "table".

        Args:
            table: A pandas frame, or the path of a file on this machine.
            target: The column to predict.
            features: The columns to predict it from. By default, all that are suitable.
            sheet: The sheet of an Excel file.
            **options: The further arguments of `Study.client`.
        """
        checked = checked_options(target, features, **options)
        return cls(fit_to_rows(local_rows(table, sheet), checked))

    @classmethod
    def load(cls, run: Snapshot | str | os.PathLike[str]) -> Self:
        """Return the client that a `run` was trained with. Give a `Run` or its directory."""
        place = run if isinstance(run, os.PathLike) else getattr(run, "path", run)
        check_kind("run", place, str | os.PathLike, "a flox.Run or its directory", optional=False)
        folder = Path(place).expanduser()  # type: ignore[arg-type]
        if (record := read_client_record(folder)) is None:
            raise RunDirectoryError(f"{folder} holds no run that was trained with a TableClient")
        try:
            return cls(record.get("encoding", {}), record.get("tables"))
        except SettingsError:
            raise DamagedError(f"{folder / CLIENT_RECORD} holds no whole encoding") from None

    @property
    def target(self) -> str:
        """The name of the column to predict."""
        return self._encoding["target"]["column"]

    @property
    def feature_names(self) -> list[str]:
        """The name of each feature, such as "age", "age is missing" or "stage=II"."""
        return [name for feature in self._encoding["features"] for name in names_of(feature)]

    @property
    def classes(self) -> list[Any] | None:
        """The label for each class number that the trainer sees. None for a regression."""
        return copy.copy(self._encoding["target"].get("levels"))

    def transform(self, frame: FrameOrPath, *, sheet: str | None = None) -> Array:
        """Return the features of every row, as float32.

        Args:
            frame: A pandas frame, or the path of a table. It needs no target.
            sheet: The sheet of an Excel file.
        """
        features = self._encoding["features"]
        return features_of(local_rows(frame, sheet, features), features)

    def labelled(self, frame: FrameOrPath, *, sheet: str | None = None) -> tuple[Array, Array]:
        """Return `(x, y)` for the rows that have a target, such as for a controller's `test_data`.

        Args:
            frame: A pandas frame, or the path of a table.
            sheet: The sheet of an Excel file.
        """
        target, features = self._encoding["target"], self._encoding["features"]
        rows = labelled_rows(local_rows(frame, sheet, [target, *features]), target)
        return features_of(rows, features), targets_of(rows, target)

    def decode(self, outputs: Any) -> Array:
        """Return each row's label, or its value in the target's own units.

        Args:
            outputs: A model's result: a score for each class, class numbers, or values.
        """
        given, target = np.asarray(outputs), self._encoding["target"]
        flat = given[:, 0] if given.shape[1:] == (1,) else given
        if (classes := self.classes) is None:
            if flat.ndim == 1:
                return np.asarray(flat.astype(float) * target["scale"] + target["centre"])
        elif given.shape[1:] == (len(classes),):
            return np.asarray(np.array(classes)[given.argmax(axis=1)])
        elif flat.ndim == 1 and np.isin(flat, range(len(classes))).all():
            return np.asarray(np.array(classes)[flat.astype(int)])
        wanted = f"a class number or {len(classes)} scores" if classes else "one value"
        raise SettingsError(f"outputs must have {wanted} for each row, but is shaped {given.shape}")

    def retrieve_local_data(self, config: Config) -> tuple[Array, Array]:
        target, features = self._encoding["target"], self._encoding["features"]
        own_config, is_test = config_with(self._tables, config), config.get("split") == "test"
        rows = table_rows(own_config)
        for column in (target, *features):
            if "levels" in column:
                rows.categories(column["column"])  # It refuses a column of identifiers.
        is_probe = task_or_idle().is_probe
        if is_probe and rows.limits.masks_counts and own_config["where"]:
            # The site has skipped the filters, so these rows hold values that no round will see.
            return self._placeholders(rows.count)
        rows = rows_of_split(labelled_rows(rows, target), self._encoding, is_test=is_test)
        name, side = Path(own_config["table"]).name, "test" if is_test else "training"
        if not rows.count:
            raise TableError(f"{name} has no {side} row with a value for {self.target!r}")
        if rows.limits.is_small(rows.count):
            raise rows.limits.too_few(f"the {side} part of {name} has")
        task_or_idle().sources.update(x=f"the features of {name}", y=f"{self.target!r} in {name}")
        x, y = features_of(rows, features), targets_of(rows, target)
        if rows.limits.has_privacy_rule and is_probe:
            # A trainer's complaint about a real value would tell of it for free.
            return self._placeholders(rows.count)
        return x, y

    def _placeholders(self, count: int) -> tuple[Array, Array]:
        x = np.zeros((count, len(self.feature_names)), np.float32)
        return x, placeholder_targets(count, self._encoding["target"])

    def record_for_run(self) -> dict[str, Any]:
        return copy.deepcopy({"encoding": self._encoding, "tables": self._tables})

    def conflict_with_run(self, record: dict[str, Any]) -> str | None:
        try:
            found = first_difference(checked_encoding(record.get("encoding")), self._encoding)
        except SettingsError:
            return "its record holds no whole encoding"
        return found and f"{found}. flox.TableClient.load(folder) gives the run's own client"

    def __repr__(self) -> str:
        classes = f"classes {self.classes!r:.200}" if self.classes else "a regression"
        return f"<TableClient for {self.target!r} ({classes}): {self.feature_names!r:.1000}>"
