import os

import numpy as np
import pytest

from flox.core.files.atomic import write_file


@pytest.mark.parametrize("sizes", [[], [0, 1, 0], [3, 2**21, 5], [5, 5_000_001, 2**20, 2**20, 7]])
def test_chunks_of_any_size_arrive_whole_even_through_short_writes(tmp_path, monkeypatch, sizes):
    chunks, seen, write = list(map(np.random.default_rng(0).bytes, sizes)), bytearray(), os.write
    (path := tmp_path / "file").write_bytes(b"what was here before")
    monkeypatch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:700_000]))
    write_file(path, chunks, durable=True, on_written=seen.extend)
    write_file(path, [b"more"], append=True)
    assert seen == b"".join(chunks)
    assert path.read_bytes() == seen + b"more"
