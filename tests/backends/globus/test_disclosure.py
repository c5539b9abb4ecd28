"""What a controller keeps of the errors at another party's endpoint."""

import numpy as np
import pytest

import flox
from flox.trainers import MLPTrainer


def test_no_cell_and_no_listing_reaches_the_run_directory_or_a_check(globus, endpoint, tmp_path):
    labels, scans = tmp_path / "labels", tmp_path / "scans"
    for folder in (labels, scans):
        folder.mkdir()
    np.save(labels / "x_train.npy", np.ones((4, 2)))
    np.save(labels / "y_train.npy", np.array(["died, record 00007"] * 4))
    (scans / "record 00007.dcm").touch()
    controller = globus.controller(
        dict.fromkeys(["labels", "scans"], endpoint),
        MLPTrainer([2, 2]),
        configs={folder.name: {"path_dir": str(folder)} for folder in (labels, scans)},
        schedule=flox.Synchronous(retries=0),
    )
    problems = str(controller.check().rows)
    with pytest.raises(flox.FloxError) as raised:
        controller.run(1)

    report = (tmp_path / "run" / "report.html").read_text()
    kept = b"".join(file.read_bytes() for file in tmp_path.glob("run/*.*")).decode("latin-1")
    for text in (problems, str(raised.value), report, kept):
        assert "y_train.npy: the labels are strings" in text
        assert "x_train.npy does not exist" in text
        assert "record 00007" not in text
