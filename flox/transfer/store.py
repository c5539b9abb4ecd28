"""A place for weights that controller and endpoints both reach through fsspec: S3, a disk."""

from __future__ import annotations

import hashlib
import re
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, BinaryIO

from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes
from flox.transfer.pieces import cut

#: Starts the name of every file of ours. No other file in the store is ever touched.
PREFIX = "flox-v1-"
#: Seconds after which a file is taken for what a dead controller left behind. A model may have
#: to outwait a cluster's queue, and the store may serve other runs, so it is long.
LEFTOVER_AGE = 7 * 24 * 3600
READ_TRIES = 3
_BLOCK_BYTES = 8 * 2**20
_SECRETS = re.compile(r"(?<=://).*@|[?#].*")


def public_url(url: str) -> str:
    """`url` without the parts that can hold a password or a token."""
    return _SECRETS.sub("", url)


class Store:
    """Files directly under `url`. The caller vouches that their names are plain."""

    def __init__(self, url: str) -> None:
        self.url = url

    def write(self, name: str, chunks: Sequence[Bytes]) -> None:
        with self._explaining("write to"):
            if "file" in self._files.protocol:  # On S3, this would try to create the bucket.
                self._files.makedirs(self._root, exist_ok=True)
            with self._files.open(self._path(name), "wb") as file:
                for block in cut(chunks, _BLOCK_BYTES):  # Or a whole tensor would be buffered.
                    file.write(b"".join(block))

    def read(self, name: str, size: int, digest: str, into: BinaryIO) -> None:
        """Copy a file, and never more than `size` bytes. A short or corrupt copy is made again."""
        for tries in range(READ_TRIES):
            time.sleep(0.2 * tries)
            into.seek(0)
            with self._explaining("read from"):
                if self._copy(name, size, into) == digest:
                    return
        raise BackendError(
            f"the weights in the store {public_url(self.url)} were short or corrupt "
            f"{READ_TRIES} times"
        )

    def remove(self, start: str) -> None:
        """Remove the files whose names start so. What cannot be removed is left for `sweep`."""
        with suppress(Exception):
            for path in self._listed(start):
                self._files.rm_file(path)

    def sweep(self) -> None:
        self.remove_older("", seconds=LEFTOVER_AGE)

    def remove_older(self, start: str, *, seconds: float) -> None:
        with suppress(Exception):
            for path in self._listed(start):
                if time.time() - self._files.modified(path).timestamp() > seconds:
                    self._files.rm_file(path)

    def _copy(self, name: str, size: int, into: BinaryIO) -> str:
        digest = hashlib.sha256()
        self._files.invalidate_cache()  # Another machine wrote the file.
        with self._files.open(self._path(name), "rb") as file:
            while size and (block := file.read(min(size, _BLOCK_BYTES))):
                into.write(block)
                digest.update(block)
                size -= len(block)
        return "" if size else digest.hexdigest()

    def _listed(self, start: str) -> list[str]:
        self._files.invalidate_cache()
        paths = self._files.ls(self._root, detail=False)
        return [path for path in paths if path.rpartition("/")[2].startswith(PREFIX + start)]

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{PREFIX}{name}"

    @property
    def _files(self) -> Any:
        return self._location[0]

    @property
    def _root(self) -> str:
        return self._location[1]

    @cached_property
    def _location(self) -> tuple[Any, str]:
        import fsspec

        files, root = fsspec.core.url_to_fs(self.url)
        return files, root

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        """Raise a `BackendError` for any file system's own errors, less the URL's secrets."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            missing = "s3fs" if self.url.startswith("s3") else getattr(error, "name", None)
            if isinstance(error, ImportError) and missing:
                cause = f"a package is missing. Run: {shlex.quote(sys.executable)} -m pip install "
                cause += missing
            for secret in _SECRETS.findall(self.url):
                cause = cause.replace(secret, "")
            where = public_url(self.url)
            raise BackendError(f"cannot {action} the store {where}: {cause}") from None
