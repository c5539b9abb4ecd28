"""Files that are saved anew while flox uses them."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import flox
from flox.cli.federation_file import load
from flox.core.errors import DataError
from flox.datasets import mapped
from flox.datasets.mapped import WatchedFiles, detached
from flox.trainers import DeltaTrainer, MLPTrainer
from tests.trainers.contract import CLASSES, FEATURES, bits, blobs, save

X, Y = blobs(600)
Pair = namedtuple("Pair", "x y")


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return tmp_path / "x.npy"


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(mapped, "MAX_COPIED_BYTES", 0)
        monkeypatch.setattr("flox.datasets.npy.MAX_COPIED_BYTES", 0)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: Pair(np.asarray(x), Y), lambda data: data.x),
        (lambda x: [{"ids": x.T.T}, Y], lambda data: data[0]["ids"]),
        (lambda x: SimpleNamespace(dataset=SimpleNamespace(x=x)), lambda data: data.dataset.x),
        (lambda x: (pd.DataFrame(x, copy=False), Y), lambda data: data[0].to_numpy()),
        (lambda x: [x[row : row + 6] for row in range(0, len(x), 6)], np.concatenate),
    ],
)
def test_a_detached_array_keeps_its_rows_however_it_is_held(path, any_size, wrap, unwrap):
    given = wrap(np.load(path, mmap_mode="r"))
    kept = detached(given)
    np.save(path, X + 1)
    np.testing.assert_array_equal(unwrap(kept), X)
    np.testing.assert_array_equal(unwrap(given), X + 1)


def test_what_is_not_mapped_is_not_copied():
    data = SimpleNamespace(pair=(X, Y))
    data.itself = data
    assert detached(data) is data


def test_only_writing_over_a_mapped_file_is_a_change(path):
    files = WatchedFiles((np.load(path, mmap_mode="c")[::2], Y))
    np.save(path.with_name("new"), X + 1)
    with files.unchanged():
        path.with_name("new.npy").replace(path)
    files = WatchedFiles((np.load(path, mmap_mode="c")[::2], Y))
    with pytest.raises(DataError, match=f"{path} was written to"), files.unchanged():
        np.save(path, X[:9])


@pytest.mark.parametrize("rows", [600, 1], ids=["other rows", "a shorter file"])
def test_test_data_that_is_saved_anew_during_a_run(tmp_path, any_size, rows):
    save(save(tmp_path, X, Y), X, Y, "test")
    (tmp_path / "f.yaml").write_text(
        f"trainer: {{type: mlp, layers: [{FEATURES}, {CLASSES}]}}\n"
        "test_data: .\noutput_dir: run\nendpoints: [{name: a, path_dir: .}]"
    )
    run = load(tmp_path / "f.yaml").controller.run(
        2, callbacks=[lambda event: np.save(tmp_path / "x_test.npy", -X[:rows])], progress=False
    )
    expected = MLPTrainer([FEATURES, CLASSES]).evaluate(run.weights, (X, Y), {}).metrics
    assert run.rounds[-1]["test_accuracy"] == expected["accuracy"] > 0.8


def test_mapped_initial_weights_are_those_that_the_controller_was_given(path, shared_workers):
    controller = flox.Controller(
        [flox.Endpoint("a", backend=shared_workers)],
        DeltaTrainer(delta=1),
        initial_weights={"values": np.load(path, mmap_mode="r")},
        output_dir=path.parent / "run",
    )
    np.save(path, -X)
    np.testing.assert_array_equal(controller.run(1, progress=False).weights["values"], X + 1)


class SavesAnew(flox.Client):
    """Stands for a colleague who exports the site's data again while it trains."""

    def on_model_fit(self, model_trainer, config, training_data):
        np.save(f"{config['path_dir']}/x_train.npy", -X[: config["rows"]])
        return super().on_model_fit(model_trainer, config, training_data)


def train(client, folder, rows):
    trainer = MLPTrainer([FEATURES, CLASSES])
    config = {"weights": trainer.initial_weights(0), "path_dir": str(save(folder, X, Y))}
    return client.run_round(config | {"rows": rows}, trainer)["model_weights"]


@pytest.mark.parametrize("rows", [600, 1], ids=["other rows", "a shorter file"])
def test_a_task_trains_on_the_rows_that_it_read(tmp_path, rows):
    assert bits(train(SavesAnew(), tmp_path, rows)) == bits(train(flox.Client(), tmp_path, rows))


def test_a_task_whose_large_file_is_saved_anew_gives_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr("flox.datasets.npy.MAX_COPIED_BYTES", 0)
    with pytest.raises(DataError, match=r"x_train\.npy was written to while it was being read"):
        train(SavesAnew(), tmp_path, len(X))


def test_test_data_with_no_room_for_a_copy_is_never_scored_once_changed(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(mapped, "MAX_COPIED_BYTES", 0)
        patch.setattr(mapped.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        controller = flox.Controller(
            [flox.Endpoint("a", path_dir=save(path.parent, X, Y))],
            MLPTrainer([FEATURES, CLASSES]),
            test_data=(np.load(path, mmap_mode="r"), Y),
            output_dir=path.parent / "run",
        )
    np.save(path, -X)
    with pytest.raises(DataError, match=r"x\.npy was written to"):
        controller.run(1, progress=False)
