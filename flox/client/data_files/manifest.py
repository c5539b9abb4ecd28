"""The files behind a fingerprint, for a controller on the same disk to look at again."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from flox.client.data_files.digests import Digester, FileVersion, version_of
from flox.client.data_files.listing import files_under, visible_entries
from flox.core.files.atomic import write_atomically
from flox.core.files.bounded import read_json

FOLDER = "data_files"
_FORMAT = 1


class DataSource(NamedTuple):
    """A file that was opened, or a folder that was searched for files."""

    #: The path as the task had it, which may be relative.
    name: str
    path: str
    is_folder: bool = False
    #: The files of a folder that count. With none, all do.
    suffixes: tuple[str, ...] = ()
    with_subfolder_names: bool = False
    with_subfolders: bool = False

    def digest(self, digester: Digester, version: FileVersion | None = None) -> str | None:
        """The source's digest, or None if it is gone. A file is taken in `version`, if given."""
        if not self.is_folder:
            version = version or version_of(self.path)
            return version and digester.of_file(self.name, self.path, version)
        try:
            entries = visible_entries(self.path)
            folders = [e.name for e in entries if self.with_subfolder_names and Path(e).is_dir()]
            found = [file.digest(digester) for file in self.files()]
        except OSError:
            return None
        return digester.of(self.name, folders, list(filter(None, found)))

    def files(self) -> list[DataSource]:
        """The files that the source stands for."""
        if not self.is_folder:
            return [self]
        names = files_under(self.path, most_folders=None if self.with_subfolders else 1)
        wanted = (name for name in names if name.lower().endswith(self.suffixes or ""))
        return [DataSource(name, f"{self.path}/{name}") for name in wanted]


class Manifest(NamedTuple):
    """The sources of one task's data, each with its digest, and the fingerprint of them all."""

    key_folder: Path
    fingerprint: str
    digests: dict[DataSource, str | None]
    #: The paths that the task wrote to.
    written: list[str]

    @classmethod
    def take(
        cls,
        sources: Iterable[tuple[DataSource, FileVersion | None]],
        written: list[str],
        key_folder: Path,
    ) -> Manifest:
        digester = Digester(key_folder)
        digests = {source: source.digest(digester, version) for source, version in sources}
        fingerprint = f"k{digester.key_id}-{digester.of(*digests.values())}"
        return cls(key_folder, fingerprint, digests, written)

    def save(self, run_dir: Path) -> None:
        """Write it into the run directory, if this machine can see that."""
        path = run_dir / FOLDER / f"{self.fingerprint}.json"
        with suppress(OSError):
            if not path.exists() and (run_dir / "run.json").exists():
                stored = {
                    "format_version": _FORMAT,
                    "key_folder": str(self.key_folder),
                    "sources": [{**s._asdict(), "digest": d} for s, d in self.digests.items()],
                    "written": self.written,
                }
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, [json.dumps(stored).encode()])

    @classmethod
    def load(cls, run_dir: Path, fingerprint: str) -> Manifest | None:
        try:
            stored = read_json(run_dir / FOLDER / f"{fingerprint}.json")
            digests = {}
            for entry in stored["sources"]:
                digest = entry.pop("digest")
                digests[DataSource(**entry | {"suffixes": tuple(entry["suffixes"])})] = digest
            if stored["format_version"] != _FORMAT:
                return None
            return cls(Path(stored["key_folder"]), fingerprint, digests, list(stored["written"]))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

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


def is_only_a_new_cache(run_dir: Path, before: str, now: str) -> bool:
    """Whether all that is new in a fingerprint is what the task of the one before it wrote."""
    earlier, later = Manifest.load(run_dir, before), Manifest.load(run_dir, now)
    if earlier is None or later is None:
        return False
    new = [s for s, digest in later.digests.items() if earlier.digests.get(s) != digest]
    written = set(map(Path, earlier.written))
    written |= {folder for path in written for folder in path.parents}
    return bool(new) and all(s not in earlier.digests and Path(s.path) in written for s in new)


def key_of(fingerprint: str) -> str:
    """The id of a fingerprint's key. Only fingerprints with the same key can be compared."""
    return fingerprint.partition("-")[0]
