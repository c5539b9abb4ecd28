"""The files in a `path_dir` that no task was seen to open.

Compiled code or another program may have read them for the user's hook, or they may have nothing
to do with the run. So a change between two calls of `run` is neither an error nor passed over.
"""

from __future__ import annotations

import os
from collections import defaultdict
from itertools import islice
from pathlib import Path

from flox.client.data_files import loads_with_own_code
from flox.client.data_files.digests import Digester
from flox.client.data_files.manifest import Source
from flox.client.data_files.tree import files_under
from flox.client.folders import state_root
from flox.controller.changes.data import opened_files
from flox.controller.federation import Federation
from flox.display.wording import some_of

_MOST_FILES = 20_000
#: Notes, logs and plots, if they lie directly in the folder.
_DOCUMENTS = (".md", ".txt", ".log", ".out", ".err", ".html", ".pdf", ".png", ".svg")


class UnopenedFiles:
    """A digest for each `path_dir` on this machine, as it is at this moment."""

    def __init__(self, federation: Federation, run: Path, last_round: int) -> None:
        self.digests: dict[str, str] = {}
        self._endpoints: dict[str, list[str]] = defaultdict(list)
        if not loads_with_own_code(federation.client, federation.trainer):
            return
        config = {} if callable(federation.config) else federation.config
        for name, member in federation.roster.members.items():
            given = member.endpoint.path_dir or (config | member.endpoint.config).get("path_dir")
            if isinstance(given, str) and os.path.isdir(os.path.expanduser(given)):  # noqa: PTH111, PTH112
                self._endpoints[given].append(repr(name))
        if self._endpoints:
            opened, digester = opened_files(run, last_round), Digester(state_root(None))
            for given in self._endpoints:
                self.digests[given] = _digest(Path(given).expanduser(), opened, digester)

    def changed_since(self, stored: dict[str, str]) -> list[str]:
        """In words, for what cannot be compared."""
        folders = [given for given, now in self.digests.items() if stored.get(given, now) != now]
        names = some_of([name for given in folders for name in self._endpoints[given]])
        what = f"the data of endpoint {names}, in whose path_dir a file has changed that compiled"
        return [f"{what} code may have read"] if folders else []


def _digest(folder: Path, opened: set[str], digester: Digester) -> str:
    names = islice(files_under(str(folder)), _MOST_FILES)
    paths = (str(folder / n) for n in names if "/" in n or not n.lower().endswith(_DOCUMENTS))
    return digester.of([Source(p, p).digest(digester) for p in paths if p not in opened])
