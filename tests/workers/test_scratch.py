import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from flox.core.encoding import encode
from flox.transfer import huge_pages
from flox.transfer.broadcast import Broadcast
from flox.transfer.encoded import map_weights
from flox.workers import scratch as scratch_module
from flox.workers.scratch import Scratch

ENCODED = b"".join(encode({"w": np.arange(100.0)}))


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Has room for two updates on the heap, and for two in shared memory."""
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(scratch_module, "SHARED_MEMORY", tmp_path / "shm")
    monkeypatch.setattr(scratch_module, "SHARED_MEMORY_BUDGET", 2 * len(ENCODED))
    monkeypatch.setattr(scratch_module, "SHARED_MEMORY_FILES", 2)
    monkeypatch.setattr(scratch_module, "HEAP_BUDGET", 2 * len(ENCODED))
    scratch = Scratch()
    yield scratch
    scratch.close()


def place(encoded):
    if not isinstance(encoded.content, Path):
        return "heap"
    return "shm" if encoded.content.parts[-3] == "shm" else "disk"


def test_waiting_updates_spill_past_each_budget_and_give_their_room_back(scratch):
    for _ in range(2):
        kept = [scratch.keep(ENCODED) for _ in range(5)]
        assert list(map(place, kept)) == ["heap", "heap", "shm", "shm", "disk"]
        opened = [encoded.open() for encoded in kept]
        for encoded in kept:
            encoded.discard()
        assert [weights["w"][99] for weights in opened] == [99] * 5
        assert list(scratch.folder().iterdir()) == []
        del opened


def test_without_shared_memory_files_go_to_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_module, "SHARED_MEMORY", tmp_path / "absent")
    scratch = Scratch()
    path, _ = scratch.write([ENCODED])
    assert path.parent == scratch.folder()
    scratch.close()
    assert not path.parent.exists()


def test_a_model_is_written_once_and_is_gone_after_its_round(scratch):
    model = Broadcast({"w": np.arange(100.0)})
    path = scratch.file_of(model)
    assert scratch.file_of(model) == path
    assert [file.read_bytes() for file in path.parent.iterdir()] == [ENCODED]
    model.close()
    assert not path.exists()


def test_a_file_is_used_again_but_only_once_nobody_holds_its_weights():
    def encoded_of(value):
        return scratch.write(encode({"w": np.full(1000, value)}))

    with closing(Scratch()) as scratch:
        first_path, first = encoded_of(1.0)
        held = first.open()["w"][:5]
        first.discard()
        assert encoded_of(2.0)[0] != first_path
        assert held.tolist() == [1] * 5
        del held
        path, third = encoded_of(3.0)
        assert (path, third.open()["w"][0]) == (first_path, 3)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no shared memory")
@pytest.mark.parametrize("size", [1000, 700_001])
def test_a_models_file_is_used_again_but_not_while_a_worker_holds_its_weights(size):
    def lend(value):
        with closing(Broadcast({"w": np.full(size, value)})) as model:
            path = scratch.file_of(model)
            return path, map_weights(path)["w"][-5:] if value == 2 else None

    with closing(Scratch()) as scratch:
        (first, _), (second, held), (third, _) = lend(1.0), lend(2.0), lend(3.0)
        assert first == second != third
        assert held.tolist() == [2] * 5 and not second.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are Linux's")
@pytest.mark.parametrize("huge_page", [huge_pages.page_size(), None])
@pytest.mark.parametrize("size", [2**21 - 128, 2**21, 5_000_001])
def test_a_large_file_keeps_its_bytes_whatever_a_reader_writes(monkeypatch, huge_page, size):
    monkeypatch.setattr(huge_pages, "page_size", lambda: huge_page)
    weights = {"w": np.random.default_rng(0).integers(1, 256, size, np.uint8)}
    with closing(Scratch()) as scratch:
        path, _ = scratch.write(encode(weights))
        mapped = map_weights(path)["w"]
        assert np.array_equal(mapped, weights["w"])
        mapped[:] = 0
        assert path.read_bytes() == b"".join(encode(weights))
        assert str(path) in [region.path for region in psutil.Process().memory_maps()]
        del mapped
        assert str(path) not in [region.path for region in psutil.Process().memory_maps()]
