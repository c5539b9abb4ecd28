"""Weights cut into checksummed pieces, and the folder in which an endpoint keeps them.

The cuts fall at fixed offsets in the encoded weights, so a tensor may span any number of pieces.
"""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from flox.core.encoding import checksum
from flox.core.errors import BackendError
from flox.core.files.atomic import Bytes, write_atomically
from flox.transfer.leftovers import DAY, remove_stale_folders

FORMAT_FOLDER = "v1"
#: Seconds after which a set of pieces is taken for what a dead controller left behind.
LEFTOVER_AGE = DAY


def cut(chunks: Sequence[Bytes], piece_bytes: int) -> list[list[Bytes]]:
    """Each piece as views of `chunks`. All but the last have `piece_bytes`."""
    pieces: list[list[Bytes]] = []
    room = 0
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            if not room:
                pieces.append([])
                room = piece_bytes
            part, rest = rest[:room], rest[room:]
            pieces[-1].append(part)
            room -= len(part)
    return pieces


class PieceCache:
    """An endpoint's pieces: a folder for each set, with a file for each, named by its checksum.

    So writing a piece twice does no harm. The caller vouches that the names are plain.
    """

    def __init__(self, cache_dir: Path) -> None:
        self.folder = cache_dir / "pieces" / FORMAT_FOLDER

    def put(self, name: str, digest: str, piece: Sequence[Bytes]) -> None:
        try:
            (self.folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self.folder / name / digest, piece)
        except OSError as error:
            raise BackendError(
                f"cannot keep a piece of the weights in {self.folder}: {error.strerror}. "
                "Set the endpoint's state_dir to a folder with room, or give the backend a store"
            ) from error

    def holds(self, name: str, digest: str) -> bool:
        return (self.folder / name / digest).exists()

    def get(self, name: str, digest: str) -> bytes | None:
        """The piece, or None if it is absent or damaged."""
        try:
            piece = (self.folder / name / digest).read_bytes()
        except OSError:
            return None
        return piece if checksum([piece]) == digest else None

    def drop(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def drop_older(self, start: str, *, seconds: float) -> None:
        remove_stale_folders(self.folder, seconds=seconds, start=start)

    def sweep(self) -> None:
        remove_stale_folders(self.folder, seconds=LEFTOVER_AGE)
