"""The files behind a fingerprint, for a controller on the same disk to look at again."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flox.client.data_files.digests import Digester, Version, version_of
from flox.client.data_files.tree import files_under, listing
from flox.core.atomic import write_atomically
from flox.core.bounded import read_json

FOLDER = "data_files"
_FORMAT = 1


class Source(NamedTuple):
    """A file that was opened, or a folder that was searched for files."""

    #: The path as the task had it, which may be relative.
    name: str
    path: str
    is_folder: bool = False
    #: The files of a folder that count. With none, all do.
    suffixes: tuple[str, ...] = ()
    with_subfolder_names: bool = False
    with_subfolders: bool = False

    def digest(self, digester: Digester, version: Version | None = None) -> str | None:
        """None if it cannot be found. A file is taken in that `version`, if one is given."""
        if not self.is_folder:
            version = version or version_of(self.path)
            return version and digester.of_file(self.name, self.path, version)
        try:
            entries = listing(self.path)
            folders = [e.name for e in entries if self.with_subfolder_names and Path(e).is_dir()]
            found = [file.digest(digester) for file in self.files()]
        except OSError:
            return None
        return digester.of(self.name, folders, list(filter(None, found)))

    def files(self) -> list[Source]:
        """Those that it stands for."""
        if not self.is_folder:
            return [self]
        names = files_under(self.path, most_folders=None if self.with_subfolders else 1)
        wanted = (name for name in names if name.lower().endswith(self.suffixes or ""))
        return [Source(name, f"{self.path}/{name}") for name in wanted]


class Manifest(NamedTuple):
    key_folder: Path
    fingerprint: str
    digests: dict[Source, str | None]
    #: The paths that the task wrote to.
    written: list[str]

    @classmethod
    def take(
        cls, sources: Iterable[tuple[Source, Version | None]], written: list[str], key_folder: Path
    ) -> Manifest:
        digester = Digester(key_folder)
        digests = {source: source.digest(digester, version) for source, version in sources}
        fingerprint = f"k{digester.key_id}-{digester.of(*digests.values())}"
        return cls(key_folder, fingerprint, digests, written)

    def save(self, run_dir: Path) -> None:
        """Where the run is out of sight, its controller says that it cannot compare the data."""
        path = run_dir / FOLDER / f"{self.fingerprint}.json"
        with suppress(OSError):
            if not path.exists() and (run_dir / "run.json").exists():
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, [self._encoded()])

    def _encoded(self) -> bytes:
        sources = [{**source._asdict(), "digest": d} for source, d in self.digests.items()]
        stored = {"format_version": _FORMAT, "key_folder": str(self.key_folder), "sources": sources}
        return json.dumps(stored | {"written": self.written}).encode()

    @classmethod
    def load(cls, run_dir: Path, fingerprint: str) -> Manifest | None:
        try:
            stored = read_json(run_dir / FOLDER / f"{fingerprint}.json")
            digests = {}
            for entry in stored["sources"]:
                digest = entry.pop("digest")
                digests[Source(**entry | {"suffixes": tuple(entry["suffixes"])})] = digest
            if stored["format_version"] != _FORMAT:
                return None
            return cls(Path(stored["key_folder"]), fingerprint, digests, list(stored["written"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def follows_from(self, earlier: Manifest) -> bool:
        """Whether all that is new in it is what the earlier task wrote, such as a cache."""
        new = [s for s, digest in self.digests.items() if earlier.digests.get(s) != digest]
        written = set(map(Path, earlier.written))
        written |= {folder for path in written for folder in path.parents}
        return bool(new) and all(s not in earlier.digests and Path(s.path) in written for s in new)

    def changed_now(self) -> list[str] | None:
        """The names of the sources that have changed. None if that cannot be told from here."""
        digester = Digester(self.key_folder, make_key=False)
        if key_of(self.fingerprint) != f"k{digester.key_id}":
            return None
        # A relative name means what it means here, unless only the task's own path leads anywhere.
        now = {
            source: source._replace(path=source.name).digest(digester) or source.digest(digester)
            for source in self.digests
        }
        changed = [s.name for s, digest in now.items() if digest and digest != self.digests[s]]
        return changed if changed or all(now.values()) else None


def key_of(fingerprint: str) -> str:
    """Only fingerprints with the same key say anything about each other."""
    return fingerprint.partition("-")[0]
