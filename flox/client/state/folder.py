"""The files of one endpoint's state in one run, and which of them may be deleted."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from flox.client.folders import plain_name, state_root
from flox.core.atomic import DRAFTS, Bytes, remove_abandoned_drafts, write_atomically
from flox.core.config import SHARE_KEY
from flox.core.messages import Request
from flox.core.state_versions import StateVersion, Upkeep

STATE_FOLDER = "state"
FORMAT_FOLDER = "v1"
_SUFFIX = ".safetensors"
# Later rounds go into subfolders, so that a task need not list every version that is kept.
_ROUNDS_PER_FOLDER = 256


class StateFolder:
    def __init__(self, request: Request) -> None:
        endpoint = hashlib.sha256(ascii(request.config["endpoint"]).encode()).hexdigest()[:16]
        if share := request.config.get(SHARE_KEY):
            endpoint += f"-{share:d}"
        root = state_root(request.state_dir, request.run_dir)
        # All runs have their drafts in one folder, so that any of them clears the abandoned ones.
        self._drafts = root / STATE_FOLDER
        self.path = self._drafts / FORMAT_FOLDER / plain_name(request.run_id) / endpoint
        self._is_in_run = request.run_dir is not None and root == Path(request.run_dir)

    def find(self, version: StateVersion) -> Path:
        """Where the version is, or should be. A stored run may have all in the top folder."""
        path, on_top = self._file(version), self.path / f"{version}{_SUFFIX}"
        with suppress(OSError):
            if path != on_top and on_top.exists():
                return on_top
        return path

    def write(self, version: StateVersion, chunks: Sequence[Bytes]) -> None:
        path = self._file(version)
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
        for path in self._entries(self.path, span, new.round):
            old = StateVersion.parse(path.name.removesuffix(_SUFFIX))
            if old is None:
                is_spare = path.match(DRAFTS)
            else:
                is_spare = self._supersedes(new, old) and not (old in needed or old.round in span)
            if is_spare:
                with suppress(OSError):
                    path.unlink()

    def _supersedes(self, new: StateVersion, old: StateVersion) -> bool:
        # A copy of the run may share this folder, unless it lies in the run directory.
        if old.place != new.place:
            return self._is_in_run and old.round < new.round
        # A late task knows nothing of later rounds, nor of what a resumed run played again.
        return old.round < new.round and (old.session or 0) <= (new.session or 0)

    def _entries(self, folder: Path, span: range, before: int) -> Iterator[Path]:
        with suppress(OSError):
            for path in list(folder.iterdir()):
                if not path.name.isdecimal():
                    yield path
                    continue
                first = int(path.name)
                last = first + _ROUNDS_PER_FOLDER - 1
                if first not in span or last not in span:
                    yield from self._entries(path, span, before)
                    with suppress(OSError):
                        if last < before:
                            path.rmdir()

    def _file(self, version: StateVersion) -> Path:
        first = version.round - version.round % _ROUNDS_PER_FOLDER
        return self.path / str(first or "") / f"{version}{_SUFFIX}"
