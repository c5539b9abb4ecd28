"""Telling a study's packages, which must be the same at a site, from libraries, which need not."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import decode_source
from pathlib import Path

from flox.transfer.code.origins import Origin, in_install_folder, record_of

#: A site may list their classes and functions, and still have another version than the controller.
_FRAMEWORKS = {
    *("__main__", "flox", "numpy", "scipy", "sklearn", "pandas", "flwr"),
    *("torch", "torchvision", "torchaudio", "transformers", "peft", "timm"),
    *("keras", "tf_keras", "tensorflow", "jax"),
}
_MOST_LIBRARY_FILES = 300


def is_framework(top: str) -> bool:
    return top in _FRAMEWORKS or top in sys.stdlib_module_names


def is_library(top: str, origin: Origin) -> bool:
    """Whether it was installed as a release. One from a checkout, or copied in, is not."""
    if is_framework(top):
        return True
    if record := record_for(top, origin):
        return _has_compiled_parts(record) or not _came_from_a_checkout(record)
    # A system's package manager keeps no RECORD.
    place = origin.folders[0] if origin.folders else origin.file
    return place is None or (
        in_install_folder(place)
        and any(top.lower() in entry.name.lower() for entry in place.parent.glob("*.*-info"))
    )


def record_for(top: str, origin: Origin) -> Path | None:
    """pip's list of the files of the distribution that holds a top-level module."""
    if origin.file:
        return record_of(top, origin)
    name, found = next(modules_in(top, origin), (top, origin))
    return record_of(name, found)


def release_of(top: str, origin: Origin) -> list[str] | None:
    """The version and a digest of a small pure-Python library, which may be a study's helper."""
    record = record_for(top, origin)
    if record is None or not origin.file or _has_compiled_parts(record):
        return None
    modules = sorted(modules_in(top, origin), key=lambda module: module[0])
    if len(modules) > _MOST_LIBRARY_FILES:
        return None
    files = "".join(f"{name} {file_digest(found.file)}\n" for name, found in modules)
    return [record.parent.stem.partition("-")[2], source_digest(files)]


def modules_in(name: str, origin: Origin) -> Iterator[tuple[str, Origin]]:
    """A module and all that it holds, as far as they are Python files."""
    if origin.file and origin.file.suffix == ".py":
        yield name, origin
    for folder in origin.folders:
        yield from modules_under(folder, f"{name}.")


def modules_under(folder: Path, prefix: str = "") -> Iterator[tuple[str, Origin]]:
    with suppress(OSError):
        for entry in sorted(os.listdir(folder)):  # noqa: PTH208  (pathlib is slow)
            stem = entry.removesuffix(".py")
            if not stem.isidentifier() or stem in ("__init__", "__pycache__"):
                continue
            path = folder / entry
            if stem != entry:
                yield prefix + stem, Origin(path)
            elif (file := path / "__init__.py").is_file():
                yield from modules_in(prefix + stem, Origin(file, (path,)))
            elif in_install_folder(folder):  # Elsewhere, such a folder may hold a data set.
                yield from modules_under(path, f"{prefix}{stem}.")


def source_digest(source: str) -> str:
    return hashlib.sha256(source.encode(errors="surrogatepass")).hexdigest()[:32]


def file_digest(file: Path | None) -> str | None:
    """That of the file's text, whatever its line endings. None if it has no readable text."""
    with suppress(OSError, SyntaxError, ValueError):
        if file is not None:
            status = file.stat()
            return _file_digest(file, status.st_ino, status.st_size, status.st_ctime_ns)
    return None


@functools.lru_cache(maxsize=8192)
def _file_digest(file: Path, *version: int) -> str:
    return source_digest(decode_source(file.read_bytes()))


@functools.cache
def _has_compiled_parts(record: Path) -> bool:
    suffixes = "|".join(map(re.escape, EXTENSION_SUFFIXES))
    return re.search(f"(?:{suffixes}),", _text(record)) is not None


def _came_from_a_checkout(record: Path) -> bool:
    source = _text(record.with_name("direct_url.json"))
    is_checkout = '"dir_info"' in source or '"vcs_info"' in source
    # conda builds each of its packages from a folder.
    return is_checkout and "conda" not in _text(record.with_name("INSTALLER"))


def _text(file: Path) -> str:
    with suppress(OSError):
        return file.read_text(errors="replace")
    return ""
