import os
import sys

import numpy as np
import pytest

from flox.client.machine.hardware import gpu_names, peak_memory, reset_peak_memory


@pytest.mark.parametrize(
    ("visible", "names"),
    [(None, ["A100", "T4"]), ("1", ["T4"]), ("GPU-aa", ["A100"]), ("", []), ("-1", [])],
)
def test_gpus_follow_cuda_visible_devices(tmp_path, monkeypatch, visible, names):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-aa11, A100'\necho '1, GPU-bb22, T4'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_names() == names


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_is_that_of_one_task():
    reset_peak_memory()
    np.ones(100_000_000, np.uint8)
    heavy = peak_memory()
    reset_peak_memory()
    assert heavy - peak_memory() > 90_000_000
