"""The files of one endpoint's state in a run and its forks, and which of them may be deleted."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from flox.client.folders import plain_name, state_root, state_roots
from flox.core.files.atomic import DRAFTS, Bytes, remove_abandoned_drafts, write_atomically
from flox.core.messages import Request
from flox.core.state_versions import (
    STATE_FOLDER,
    StateVersion,
    Upkeep,
    endpoint_folder,
    first_run_id,
)

_log = logging.getLogger(__name__)

FORMAT_FOLDER = "v1"
_SUFFIX = ".safetensors"
# Later rounds go into subfolders, so that a task need not list every version that is kept.
_ROUNDS_PER_FOLDER = 256


class StateFolder:
    def __init__(self, request: Request) -> None:
        endpoint = endpoint_folder(request.config["endpoint"], request.share)
        run = plain_name(first_run_id(request.run_id))
        self._request, self._subfolder = request, Path(STATE_FOLDER, FORMAT_FOLDER, run, endpoint)
        root = state_root(request.state_dir, request.run_dir)
        # All runs have their drafts in one folder, so that any of them clears the abandoned ones.
        self._drafts = root / STATE_FOLDER
        self.path = root / self._subfolder
        self._is_in_run = not request.state_dir and str(root) == request.run_dir

    def find(self, version: StateVersion) -> Path:
        """Where the version is, or should be. A stored run may have all in the top folder."""
        for root in state_roots(self._request.state_dir, self._request.run_dir):
            folder = root / self._subfolder
            for path in (folder / _file_name(version), folder / f"{version}{_SUFFIX}"):
                if os.path.exists(path):  # noqa: PTH110  (it is false for a folder that is closed)
                    return path
        return self.path / _file_name(version)

    def write(self, version: StateVersion, chunks: Sequence[Bytes]) -> None:
        path = self.path / _file_name(version)
        for is_last_try in (False, True):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                return write_atomically(path, chunks, durable=True, drafts_in=self._drafts)
            except FileNotFoundError:  # This worker stalled, and its draft passed for abandoned.
                if is_last_try:
                    raise
        return None

    def prune(self, new: StateVersion, upkeep: Upkeep) -> None:
        """Delete what came before `new` and is not needed."""
        remove_abandoned_drafts(self._drafts)
        needed = set(map(StateVersion.parse, upkeep["needed"]))
        ends = [end.round for end in map(StateVersion.parse, upkeep["needed_span"]) if end]
        span = range(ends[0], ends[-1] + 1) if ends else range(0)
        for path in self._files(self.path, span):
            old = StateVersion.parse(path.name.removesuffix(_SUFFIX))
            if old and (old in needed or old.round in span):
                continue
            if self._supersedes(new, old) if old else path.match(DRAFTS):
                with suppress(OSError):
                    path.unlink()
                    _log.debug("pruned the state %s", path)
                    if path.parent != self.path:  # Only now, for a fork may be about to fill it.
                        path.parent.rmdir()

    def _supersedes(self, new: StateVersion, old: StateVersion) -> bool:
        # A fork or a copy of the run may share this folder, unless it lies in the run directory.
        if old.place != new.place:
            return self._is_in_run and old.round < new.round
        # A late task knows nothing of later rounds, nor of what a resumed run has redone.
        return old.round < new.round and (old.session or 0) <= (new.session or 0)

    def _files(self, folder: Path, span: range) -> Iterator[Path]:
        with suppress(OSError):
            for path in list(folder.iterdir()):
                if not path.name.isdecimal():
                    yield path
                elif not span.start <= int(path.name) <= span.stop - _ROUNDS_PER_FOLDER:
                    yield from self._files(path, span)


def _file_name(version: StateVersion) -> Path:
    first = version.round - version.round % _ROUNDS_PER_FOLDER
    return Path(str(first or ""), f"{version}{_SUFFIX}")
