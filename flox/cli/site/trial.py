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

from flox.cli.site.spending import Spending
from flox.client.client import Client
from flox.client.folders import state_root
from flox.client.operations.results import summary_of_data
from flox.client.policy.files import FileWatch
from flox.client.policy.rules import Policy
from flox.core.errors import DataError, FloxError
from flox.core.trainer import Trainer
from flox.core.weights import blocks
from flox.datasets.listing import names_in
from flox.display.wording import counted, some_of
from flox.privacy.accounting import NoisySteps, epsilon_of

#: A data root may hold a tree of images.
_MOST_FOLDERS_SEARCHED = 200


class SiteTrial:
    """What was found of the data, and what would make the site refuse or fail a task."""

    def __init__(self, policy: Policy, folders: Sequence[Path]) -> None:
        self.data: list[str] = []
        self.problems: list[str] = []
        self._policy = policy
        if closure := policy.closure():
            self.problems.append(f"Every task is {closure}.")
        self._try_files()
        self._try_budget()
        code = self._installed_code()
        for folder in folders:
            self._try_data(folder.expanduser().absolute())
        if not folders:
            self._try_roots(has_own_client=policy.allow_shipped_code or _has(code, Client))

    def _try_files(self) -> None:
        policy = self._policy
        written = {"The audit log": policy.audit_log, "The state folder": state_root(None)}
        for what, path in (written | {"The ledger": policy.privacy and policy.ledger}).items():
            if isinstance(path, Path) and not _is_writable(path):
                self.problems.append(f"{what} {path} cannot be written by {getpass.getuser()}.")

    def _try_budget(self) -> None:
        if (budget := self._policy.budget()) is None:
            return
        try:
            if budget.level == "record":  # Such steps need Opacus.
                epsilon_of([NoisySteps(1.0, 1, 0.01)], budget.delta)
            if budget.max_epsilon is None:
                budget.ledger.charges()
                return
            figures = Spending(self._policy).figures()
        except FloxError as error:
            self.problems.append(f"No update can leave: {error}")
            return
        is_spent = figures["epsilon"] is None or figures["epsilon"] >= budget.max_epsilon
        if is_spent or figures["updates_left"] == 0:
            self.problems.append("The privacy budget allows no further update.")

    def _installed_code(self) -> list[Any]:
        found = []
        for name in self._policy.allowed_code:
            try:
                found.append(pkgutil.resolve_name(name))
            except Exception as error:  # The site's own module may raise anything.
                self.problems.append(f"{name} is listed, but cannot be loaded: {error}")
        is_whole = len(found) == len(self._policy.allowed_code)
        if is_whole and not (self._policy.allow_shipped_code or _has(found, Trainer)):
            self.problems.append("allowed_code lists no trainer, so no task can train.")
        return found

    def _try_roots(self, *, has_own_client: bool) -> None:
        if self._policy.data_roots is None:
            self.data.append("None was tried. Name a folder: flox site check FOLDER.")
        for root in self._policy.data_roots or ():
            try:
                arrays = dict(islice(_arrays_under(root), _MOST_FOLDERS_SEARCHED))
            except OSError as error:
                self.problems.append(f"{error.filename} cannot be read: {error.strerror}.")
                continue
            for folder, names in arrays.items():
                if any(name.endswith(("_train.npy", ".npz")) for name in names):
                    self._try_data(folder)
                elif names:
                    self.data.append(
                        f"{folder} has no x_train.npy and y_train.npy, so a controller must name "
                        f"the files to train on. It has {some_of(names, 6)}."
                    )
            if not any(arrays.values()):
                missing = f"{root} has no .npy or .npz file, which is all that flox.Client reads."
                (self.data if has_own_client else self.problems).append(missing)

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
            if any("test" in name for name in names_in(folder) if name.endswith((".npy", ".npz"))):
                self.problems.append(str(error))
            else:
                self.data.append(f"{folder} has no test rows, so the site cannot evaluate.")
        except FloxError as error:
            self.problems.append(str(error))

    def _describe(self, folder: Path, split: str) -> int:
        """Load one split under the policy's rules for files, and return its number of rows."""
        config = {"path_dir": str(folder), "split": split}
        files = FileWatch(self._policy.data_roots, self._policy.own_files)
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


def _arrays_under(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder, nearest first, with the names of its array files."""
    folders = [root]
    for folder in folders:
        names = names_in(folder)
        folders += [folder / name for name in names if name.endswith("/")]
        yield folder, [name for name in names if name.lower().endswith((".npy", ".npz"))]


def _is_finite(part: Any) -> bool:
    if not isinstance(part, np.ndarray) or part.dtype.kind != "f":
        return True
    flat = part.ravel("K")
    return all(np.isfinite(flat[block]).all() for block in blocks(flat.size))
