"""Trying a site's policy, code and data as a task would, without changing anything."""

from __future__ import annotations

import getpass
import os
import pkgutil
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from flox.analysis.limits import TABLE_SUFFIXES
from flox.analysis.rows import Rows
from flox.cli.site.spending import Spending
from flox.client.client import Client
from flox.client.folders import state_root
from flox.client.operations.results import summary_of_data
from flox.client.policy.files import FileWatch
from flox.client.policy.rules import Policy
from flox.core.errors import DataError, FloxError, MissingExtraError
from flox.core.trainer import Trainer
from flox.core.weights import blocks
from flox.datasets.listing import names_in
from flox.display.wording import counted, some_of
from flox.privacy.accounting import NoisySteps, epsilon_of
from flox.tables.reading import open_table
from flox.tables.table import column_key

#: A data root may hold a tree of images.
_MOST_FOLDERS_SEARCHED, _MOST_FILES_IN_EACH = 200, 50
_ARRAYS = (".npy", ".npz")


class SiteTrial:
    """What was found of the data, and what would make the site refuse or fail a task."""

    def __init__(self, policy: Policy, folders: Sequence[Path]) -> None:
        self.data: list[str] = []
        self.problems: list[str] = []
        self._policy = policy
        self._has_arrays = False
        self._missing_extra: MissingExtraError | None = None
        if closure := policy.closure():
            self.problems.append(f"Every task is {closure}.")
        self._try_files()
        self._try_budget()
        self._try_key()
        code = self._installed_code()
        for folder in folders:
            self._try_given(folder.expanduser().absolute())
        if not folders:
            self._try_roots(has_own_client=policy.allow_shipped_code or _has(code, Client))
        if self._missing_extra and not (self._has_arrays or _has(code, Client)):
            self.problems.append(f"The site has only tables. {self._missing_extra}")

    def _try_files(self) -> None:
        policy = self._policy
        written = {"The audit log": policy.audit_log, "The state folder": state_root(None)}
        for what, path in (written | {"The ledger": policy.privacy and policy.ledger}).items():
            if isinstance(path, Path) and not _is_writable(path):
                problem = f"{what} {path} cannot be written by {getpass.getuser()}."
                if path in (policy.audit_log, policy.ledger) and not os.path.lexists(path):
                    problem += (
                        " Root must make it as an empty file, give it to that user with chown, and "
                        "make it append-only with chattr +a."
                    )
                self.problems.append(problem)

    def _try_budget(self) -> None:
        if (budget := self._policy.budget()) is None:
            return
        try:
            if budget.level == "record":  # Such steps need Opacus.
                epsilon_of([NoisySteps(1.0, 1, 0.01)], budget.delta)
            spending = Spending(self._policy)
            figures = spending.figures() if budget.max_epsilon else None
        except FloxError as error:
            self.problems.append(f"No update can leave: {error}")
            return
        if spending.lost:
            self.problems.append(
                f"The audit log has {counted(spending.lost, 'update')} that were charged, but that "
                f"{self._policy.ledger} lacks. Restore the ledger, or the budget is spent twice."
            )
        if figures and budget.max_epsilon:
            is_spent = figures["epsilon"] is None or figures["epsilon"] >= budget.max_epsilon
            if is_spent or figures["updates_left"] == 0:
                self.problems.append("The privacy budget allows no further update.")

    def _try_key(self) -> None:
        if self._policy.secure_aggregation is None:
            return
        try:
            from flox.client.secure.site_key import read_key

            if read_key(self._policy.key_file) is None:
                self.problems.append("The site has no key yet. Run `flox site key`.")
        except FloxError as error:
            self.problems.append(f"No masked sum can leave: {error}")

    def _installed_code(self) -> list[Any]:
        found = []
        for name in self._policy.allowed_code:
            try:
                found.append(pkgutil.resolve_name(name))
            except Exception as error:  # The site's own module may raise anything.
                self.problems.append(f"{name} is listed, but cannot be loaded: {error}")
        is_whole = len(found) == len(self._policy.allowed_code)
        if is_whole and not (self._policy.allow_shipped_code or _has(found, Trainer)):
            self.data.append(
                "allowed_code lists no trainer, so the site cannot train on any of it."
            )
        return found

    def _try_given(self, folder: Path) -> None:
        if os.access(folder, os.R_OK) and folder.is_dir() and (files := _data_files(folder)):
            self._try_folder(folder, files)
        else:
            self._try_data(folder)  # Its error says what is wrong.

    def _try_roots(self, *, has_own_client: bool) -> None:
        if self._policy.data_roots is None:
            self.data.append("None was tried. Name a folder: flox site check FOLDER.")
        for root in self._policy.data_roots or ():
            try:
                found = dict(islice(_files_under(root), _MOST_FOLDERS_SEARCHED))
            except OSError as error:
                self.problems.append(f"{error.filename} cannot be read: {error.strerror}.")
                continue
            for folder, names in found.items():
                self._try_folder(folder, names)
            if not any(found.values()):
                missing = f"{root} has no array file and no table, which is all that flox reads."
                (self.data if has_own_client else self.problems).append(missing)

    def _try_folder(self, folder: Path, files: list[str]) -> None:
        for name in files:
            if name.lower().endswith(TABLE_SUFFIXES):
                self._try_table(folder / name)
        names = [name for name in files if name.lower().endswith(_ARRAYS)]
        self._has_arrays |= bool(names)
        if any(name.endswith(("_train.npy", ".npz")) for name in names):
            self._try_data(folder)
        elif names:
            self.data.append(
                f"{folder} has no x_train.npy and y_train.npy, so a controller must name the "
                f"files to train on. It has {some_of(names, 6)}."
            )

    def _try_table(self, path: Path) -> None:
        try:
            self._files().admit_file(path, str(path))
            rows = Rows(open_table(path), self._policy.limits)
        except FloxError as error:  # It may be a note that lies with the data.
            self.data.append(f"{path} cannot serve as a table: {error}")
            if isinstance(error, MissingExtraError):
                self._missing_extra = error
            return
        usable = {column_key(c.name): f"{c.name} ({c.kind})" for c in rows.columns()}
        told = some_of(list(usable.values()), 100) or "none"
        self.data.append(f"{path} has {counted(rows.count, 'row')}. Columns for a study: {told}.")
        if absent := [name for name in rows.limits.columns or () if column_key(name) not in usable]:
            self.data.append(f"It lacks these listed columns: {some_of(absent, 20)}.")

    def _files(self) -> FileWatch:
        return FileWatch(self._policy.data_roots, self._policy.own_files)

    def _try_data(self, folder: Path) -> None:
        least = self._policy.min_samples
        try:
            rows = self._describe(folder, "train")
        except FloxError as error:
            self.problems.append(str(error))
            return
        if rows < least:
            self.problems.append(f"{folder} has fewer training rows than min_samples, {least:,}.")
        try:
            if self._describe(folder, "test") < least:
                self.data.append("Those are fewer than min_samples, so no evaluation is answered.")
        except DataError as error:
            if any("test" in name for name in names_in(folder) if name.endswith(_ARRAYS)):
                self.problems.append(str(error))
            else:
                self.data.append(f"{folder} has no test rows, so the site cannot evaluate.")
        except FloxError as error:
            self.problems.append(str(error))

    def _describe(self, folder: Path, split: str) -> int:
        """Load one split under the policy's rules for files, and return its number of rows."""
        config = {"path_dir": str(folder), "split": split}
        files = self._files()
        files.admit(config)
        with files.watching():
            data = Client().retrieve_local_data(config)
        summary = summary_of_data(data)
        rows = counted(summary["samples_count"], "training row" if split == "train" else "test row")
        self.data.append(f"{folder} has {rows}: {summary['data']}.")
        if not all(map(_is_finite, data)):
            self.data.append(
                "Some of their values are NaN or infinite, which most trainers refuse."
            )
        return int(summary["samples_count"])


def _has(code: list[Any], kind: type) -> bool:
    return any(isinstance(each, type) and issubclass(each, kind) for each in code)


def _is_writable(path: Path) -> bool:
    nearest = next(filter(os.path.exists, (path, *path.parents)))
    return os.access(nearest, os.W_OK) and (nearest == path or nearest.is_dir())


def _files_under(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, nearest first, with the names of its data files."""
    folders = [root]
    for folder in folders:
        folders += [folder / name for name in names_in(folder) if name.endswith("/")]
        yield folder, _data_files(folder)


def _data_files(folder: Path) -> list[str]:
    names = [name for name in names_in(folder) if name.lower().endswith(_ARRAYS + TABLE_SUFFIXES)]
    return names[:_MOST_FILES_IN_EACH]


def _is_finite(part: Any) -> bool:
    if not isinstance(part, np.ndarray) or part.dtype.kind != "f":
        return True
    flat = part.ravel("K")
    return all(np.isfinite(flat[block]).all() for block in blocks(flat.size))
