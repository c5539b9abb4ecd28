"""DP-SGD in whole runs, on real workers."""

import json
import sys
from functools import partial

import numpy as np
import pytest
from torch import nn

import flox
from flox.cli.federation_file import load
from flox.controller.changes import first_release
from flox.controller.changes.settings import describe
from flox.strategies import FedAdam, FedNova, FedProx, Scaffold
from flox.trainers import DPSGD, TorchTrainer
from tests.trainers.torch.dpsgd.steps import X, Y, dense
from tests.trainers.torch.dpsgd.test_epsilon import by_opacus

pytestmark = pytest.mark.filterwarnings("ignore:.*some or all of .* metrics")

CONFIG = {"batch_size": 50, "learning_rate": 0.5}
MODEL = "tests.trainers.torch.dpsgd.steps:dense"


def blobs(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    return 3 * np.eye(4)[y] + rng.normal(size=(rows, 4)) / 2, y


def saved(folder, x, y):
    folder.mkdir()
    for split in ("train", "test"):
        np.save(folder / f"x_{split}.npy", x)
        np.save(folder / f"y_{split}.npy", y)
    return folder


@pytest.fixture
def controller(shared_workers, tmp_path):
    folders = [saved(tmp_path / name, *blobs(200, seed)) for seed, name in enumerate("ab")]

    def build(privacy, kind=TorchTrainer, **options):
        endpoints = [flox.Endpoint(f.name, backend=shared_workers, path_dir=f) for f in folders]
        options = {
            "config": CONFIG,
            "test_data": blobs(100, 9),
            "output_dir": tmp_path / "run",
        } | options
        return flox.Controller(endpoints, kind(dense, privacy=privacy), **options)

    return build


def tasks_of(run, endpoint="a"):
    return [task for task in run.tasks if task["endpoint"] == endpoint]


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": FedProx(0.1)},
        {"strategy": Scaffold()},
        {"strategy": FedNova()},
        {"strategy": FedAdam(0.2)},
        {"schedule": flox.Synchronous(balance=True)},
    ],
    ids=lambda options: type(*options.values()).__name__,
)
def test_a_federation_learns_and_its_epsilon_is_that_of_its_steps(controller, options):
    run = controller(DPSGD(1, 1.5), **options).run(8)
    assert run.rounds[-1]["test_accuracy"] > 0.8
    tasks = tasks_of(run)
    steps = sum(task["steps"] for task in tasks)
    assert tasks[-1]["epsilon"] == pytest.approx(by_opacus([(1.5, 0.25, steps)]), rel=0.01)
    assert {task["samples_count"] for task in tasks} == {200}
    assert all(task.get("train_loss") is None for task in tasks)


def test_a_resumed_run_may_change_the_settings_and_its_epsilon_covers_both(controller):
    with pytest.warns(flox.FloxWarning, match="budget"):  # It covers two rounds.
        controller(DPSGD(1, 2, max_epsilon=by_opacus([(2, 0.25, 9)]))).run(3)
    run = controller(DPSGD(0.5, 1, max_epsilon=50)).run(3)
    expected = by_opacus([(2, 0.25, 8), (1, 0.25, 4)])
    assert tasks_of(run)[-1]["epsilon"] == pytest.approx(expected, rel=0.01)
    assert run.record["changes"][0]["changed"]["trainer.privacy.max_epsilon"]["to"] == 50


@pytest.mark.parametrize(
    ("first", "then", "word"), [(DPSGD(1, 2), None, "with"), (None, DPSGD(1, 2), "without")]
)
def test_a_resumed_run_cannot_add_or_drop_it(controller, first, then, word):
    controller(first).run(1)
    with pytest.raises(flox.FloxError, match=f"holds a run {word} DPSGD"):
        controller(then).run(2)


class Subclass(TorchTrainer):
    rate = 2


@pytest.mark.filterwarnings("ignore:.*cannot compare")
@pytest.mark.parametrize("kind", [TorchTrainer, Subclass])
def test_a_record_without_the_attribute_is_of_a_run_without_it(controller, kind, tmp_path):
    controller(None, kind).run(1)
    path, old = tmp_path / "run" / "run.json", kind(dense)
    record = json.loads(path.read_text())
    del old.privacy, record["fingerprints"]
    record["settings"]["trainer"] = describe(old, digest=first_release._fingerprint)
    path.write_text(json.dumps(record))
    with pytest.raises(flox.FloxError, match="holds a run without DPSGD"):
        controller(DPSGD(1, 2), kind).run(2)
    assert controller(None, kind).run(2).record["changes"] == []


def test_a_federation_file_gives_the_settings_as_a_mapping(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (path := tmp_path / "federation.yaml").write_text(
        f"trainer: {{type: torch, model_fn: '{MODEL}', privacy: "
        "{clip_norm: 1, noise_multiplier: 2, delta: 1e-6}}\nrounds: 1\nendpoints: [{name: a}]"
    )
    trainer = load(path, output_dir=tmp_path / "run").controller._federation.trainer
    assert trainer.record_privacy == DPSGD(1, 2, delta=1e-6)


def test_no_row_decides_whether_a_locked_down_site_answers(tmp_path, monkeypatch):
    """The label of 3 is no class of the model, which a check or an evaluation would say."""
    folder = saved(tmp_path / "data", X, np.array([*Y[:-1], 3]))
    (policy := tmp_path / "policy.yaml").write_text(
        f"data_roots: [{folder}]\nallow_shipped_code: false\nprivacy: {{level: record}}\n"
        f"allowed_code: [flox.trainers:TorchTrainer, '{MODEL}', torch.nn:CrossEntropyLoss]\n"
    )
    monkeypatch.setenv("FLOX_SITE_POLICY", str(policy))
    loss_fn = partial(nn.CrossEntropyLoss, label_smoothing=0.1)
    trainer = TorchTrainer(dense, loss_fn=loss_fn, privacy=DPSGD(1, 4))
    with flox.LocalBackend(1) as backend:
        endpoints = [flox.Endpoint("ward", backend=backend, path_dir=folder)]
        options = {"config": {"evaluate": True}, "output_dir": tmp_path / "run"}
        controller = flox.Controller(endpoints, trainer, **options)
        assert controller.check().ok
        training, evaluation = controller.run(1).tasks
    assert (training["status"], evaluation["status"]) == ("ok", "ok")
    assert training["site_epsilon"] == pytest.approx(by_opacus([(4, 1.0, 1)]), rel=0.01)
    with pytest.raises(flox.FloxError, match="outside the model's 3 classes"):
        trainer.evaluate(trainer.initial_weights(0), (X, Y + 1), {})
