"""A model stays in its worker, and is always as a new build would be."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import flox
from flox.client.cache.worker_cache import worker_cache
from flox.client.context import TaskContext, running
from flox.core.config import TaskConfig
from flox.core.errors import SettingsError
from flox.strategies import FedAvg, SecureMean
from flox.trainers import TorchTrainer
from flox.trainers.torch.model import resident
from flox.trainers.torch.model.weights import FederatedModel
from tests.rigs.other_python import CHECKOUT
from tests.trainers.contract import bits, blobs
from tests.trainers.torch import stateful_models as models
from tests.trainers.torch.stateful_models import Adapted, Drawing, Editing, counted

TASKS = 4
SITES = {"a": blobs(), "b": blobs(40, seed=2), "c": blobs(50, seed=3)}


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "builds").touch()
    yield path
    worker_cache.release("kept")


def builds(log):
    """How often each process has built the model since this was last asked."""
    counts = Counter(map(int, log.read_text().split()))
    log.write_text("")
    return counts


def trainer_of(log, *build, kind=TorchTrainer, **options):
    return kind(partial(counted, log, *build), share_frozen=False, **options)


def outcomes(trainer, controller_id, before=lambda index, task: None, data=None):
    """The bits of tasks at different endpoints, which train and evaluate in turn."""
    with running(TaskContext(config=TaskConfig())):
        weights, found = trainer.initial_weights(0), []
    for index in range(TASKS):
        task = TaskContext(config=TaskConfig(seed=index, batch_size=16, threads=1))
        before(index, task)
        rows = data or blobs(32, seed=index)
        with running(task), worker_cache.used_by(controller_id):
            if index % 2:
                found.append(trainer.evaluate(weights, rows, task.config).metrics["loss"])
            else:
                weights = trainer.fit(weights, rows, task.config).weights
                found.append(bits(weights))
    return found


def builds_for_same_bits(log, trainer, *arguments, **options):
    fresh = outcomes(trainer, "", *arguments, **options)
    assert builds(log).total() == 1 + TASKS
    assert outcomes(trainer, "kept", *arguments, **options) == fresh
    return builds(log).total() - 1


@pytest.mark.parametrize(
    ("build", "count"),
    [
        ([models.Counting], 1),
        ([models.Recurrent], 1),
        ([models.with_closure], 1),
        ([models.with_local_class], 1),
        ([models.parametrized], 1),
        ([models.hooked, torch.fx.symbolic_trace], TASKS),
        ([models.hooked, torch.compiler.disable], 1),
        ([models.Stepping], 1),
        ([models.with_object, models.Scaler], 1),
        ([models.with_object, models.SlottedScaler], TASKS),
        ([models.with_ids], TASKS),
        ([Drawing, "global"], 1),
        ([Editing, "replace"], 1),
        ([Editing, "unfreeze"], 1),
        ([Editing, "data"], 2),
        ([Editing, "numpy"], 2),
        ([Editing, "swap"], 2),
        ([Editing, "kept array"], TASKS),
        ([Drawing, "own"], TASKS),
        ([models.with_tensor_hook], TASKS),
        ([models.in_double], TASKS),
    ],
    ids=lambda value: "-".join(getattr(v, "__name__", str(v)) for v in np.ravel(value)),
)
def test_hidden_state_reaches_no_other_task(log, build, count):
    assert builds_for_same_bits(log, trainer_of(log, *build)) == count


def padded(build, *arguments):
    model = build(*arguments)
    model.register_buffer("padding", torch.zeros(2**18))
    return model


@pytest.mark.parametrize(
    ("build", "count"),
    [
        ([models.Counting], 1),
        ([models.Recurrent], 1),
        ([models.with_closure], 1),
        ([models.with_local_class], 1),
        ([models.parametrized], 1),
        ([Editing, "data"], 1),
        ([Editing, "kept array"], TASKS),
        ([Drawing, "own"], TASKS),
        ([models.in_double], TASKS),
    ],
    ids=lambda value: "-".join(getattr(v, "__name__", str(v)) for v in np.ravel(value)),
)
def test_a_model_that_travels_whole_is_kept_too(log, build, count):
    assert builds_for_same_bits(log, TorchTrainer(partial(counted, log, padded, *build))) == count


def test_a_tiny_model_is_built_for_each_task(log):
    assert builds_for_same_bits(log, TorchTrainer(partial(counted, log, Adapted))) == TASKS


def test_a_whole_model_that_differs_by_endpoint_gets_one_snapshot(log, monkeypatch):
    snapshot = Mock(wraps=resident.ModelSnapshot)
    monkeypatch.setattr(resident, "ModelSnapshot", snapshot)
    trainer = TorchTrainer(partial(counted, log, padded, models.from_config))
    count = builds_for_same_bits(log, trainer, lambda index, task: task.config.update(scale=index))
    assert (count, snapshot.call_count) == (TASKS, 1)


def test_what_a_step_adds_reaches_no_other_task(log):
    assert builds_for_same_bits(log, trainer_of(log, Adapted, kind=models.Meddling)) == 1


@pytest.mark.filterwarnings("ignore:.*merged")
@pytest.mark.parametrize(("kind", "count"), [(TorchTrainer, 1), (models.Merging, 2)])
def test_lora_is_built_again_only_after_a_merge(log, kind, count):
    data = models.Tokens().retrieve_local_data({"seed": 0})
    assert builds_for_same_bits(log, trainer_of(log, models.lora, kind=kind), data=data) == count


@pytest.mark.parametrize("source", ["config", "state", "global", "variable", "file", "safetensors"])
def test_a_change_in_what_model_fn_reads_builds_it_anew(log, source, monkeypatch, tmp_path):
    def set_scale(index, task):
        task.config["scale"] = scale = 1 + index // 2
        task.state.update({"more": np.zeros(1)} if scale > 1 else {})
        monkeypatch.setitem(models.SETTINGS, "scale", scale)
        monkeypatch.setenv("SCALE", str(scale))
        if index % 2 == 0:
            (tmp_path / "scale.txt").write_text(str(scale))
            save_file({"scale": np.array([scale])}, tmp_path / "scale.safetensors")

    set_scale(0, TaskContext())
    paths = {"file": [tmp_path / "scale"], "safetensors": [str(tmp_path / "scale.safetensors")]}
    trainer = trainer_of(log, getattr(models, f"from_{source}"), *paths.get(source, ()))
    assert builds_for_same_bits(log, trainer, set_scale) == (TASKS if source == "state" else 2)


def test_a_model_that_a_global_holds_is_still_refused():
    model = Adapted()
    trainer = TorchTrainer(lambda: model, share_frozen=False)
    with worker_cache.used_by("kept"):
        trainer.buffer_names()
        with pytest.raises(SettingsError, match="the same model twice"):
            trainer.buffer_names()


def test_a_loaded_model_shares_nothing_with_the_kept_one(log):
    trainer = trainer_of(log, Adapted)
    with worker_cache.used_by("kept"):
        weights = trainer.initial_weights(0)
        first, second = trainer.load_model(weights), trainer.load_model(weights)
    first.base.weight.data += 1
    assert torch.equal(first.base.weight, second.base.weight + 1)


def kept_base(log):
    """A weak reference to the memory of a base that is now kept."""
    with worker_cache.used_by("kept"):
        model = trainer_of(log, Adapted)._federated().model
    return model.base.weight.untyped_storage()


def test_an_idle_worker_frees_the_model(log, monkeypatch):
    monkeypatch.setenv("FLOX_CACHE_SECONDS", "0.05")
    weakref.finalize(kept_base(log), (freed := threading.Event()).set)
    assert freed.wait(10)


def test_another_controller_frees_the_model(log):
    base = weakref.ref(kept_base(log))
    gc.collect()
    assert base() is not None
    with worker_cache.used_by("another"):
        assert base() is None


def test_a_site_can_keep_nothing_and_hears_of_a_bad_time(log, monkeypatch):
    monkeypatch.setenv("FLOX_CACHE_SECONDS", "0")
    assert builds_for_same_bits(log, trainer_of(log, Adapted)) == TASKS
    monkeypatch.setenv("FLOX_CACHE_SECONDS", "5m")
    with pytest.raises(SettingsError, match="FLOX_CACHE_SECONDS must be a number"):
        kept_base(log)


@pytest.mark.filterwarnings("ignore:.*builds, which changed during the run")
def test_each_worker_builds_lora_once_and_the_controller_never(federate, log):
    options = {"client": models.Tokens(), "config": {"evaluate": True}}
    controller = federate(trainer_of(log, models.lora), "abc", **options)
    assert controller.check().ok
    controller.run(1)
    run = controller.run(3)
    assert controller.evaluate(run)["eval_loss"] == run.rounds[-1]["eval_loss"]
    assert {task["status"] for task in run.tasks} == {"ok"}
    counts = builds(log)
    assert set(counts.values()) == {1}
    assert os.getpid() not in counts


@pytest.mark.parametrize("seed", [0, 5])
def test_a_controller_that_scores_builds_once_and_trains_the_same_model(sites, log, seed):
    trainer = trainer_of(log, models.Counting)
    scored = sites(trainer, SITES, test_data=blobs(), seed=seed, folder="scored").run(2)
    assert builds(log)[os.getpid()] == 1 + bool(seed)
    assert bits(sites(trainer, SITES, seed=seed).run(2).weights) == bits(scored.weights)
    # The workers keep nothing for a later controller.
    assert builds(log).total() == 2 + 2 * bool(seed)


def base_for_endpoint():
    model = Adapted()
    with contextlib.suppress(flox.FloxError):
        model.base.bias.data += flox.current_task().config.get("shift", 0)
    return model


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")
def test_a_first_endpoint_with_another_base_does_not_decide_the_model(sites):
    data = SITES | {"a": (*blobs(), {"shift": 1})}
    run = sites(TorchTrainer(base_for_endpoint, share_frozen=False), data).run(1)
    assert {t["endpoint"] for t in run.tasks if t["status"] == "ok"} == {"b", "c"}


@pytest.mark.parametrize(
    "options",
    [{"strategy": FedAvg(aggregator=SecureMean())}, {"compression": flox.Quantization()}],
    ids=["secure", "compressed"],
)
def test_the_controller_builds_nothing_under_masks_or_compression(sites, log, options):
    run = sites(trainer_of(log, Adapted), SITES, **options).run(2)
    assert [row["participants"] for row in run.rounds] == [3, 3]
    counts = builds(log)
    assert set(counts.values()) == {1}
    assert os.getpid() not in counts


def test_the_kept_model_is_moved_to_its_device_once(log, monkeypatch):
    moves, move_to = [], FederatedModel.move_to

    def noted(federated, device):
        moves.extend([str(device)] if device != federated.device else [])
        move_to(federated, device)

    monkeypatch.setattr(FederatedModel, "move_to", noted)
    trainer = trainer_of(log, Adapted)
    with worker_cache.used_by("kept"):
        weights = trainer.initial_weights(0)
        for _ in range(3):
            trainer.fit(weights, blobs(), {"device": "cpu"})
    assert (moves, builds(log).total()) == (["cpu"], 1)


@pytest.fixture(params=["threads", "parsl"])
def one_worker(request):
    if request.param == "parsl":
        from parsl.providers import LocalProvider

        yield flox.ParslBackend(LocalProvider(), address="127.0.0.1", max_workers_per_node=1)
        return
    with ThreadPoolExecutor(1) as executor:
        yield flox.ExecutorBackend(executor)


def test_other_backends_build_once(sites, log, one_worker):
    trainer = trainer_of(log, models.with_closure)
    run = sites(trainer, SITES, backend=one_worker, config={"evaluate": True}).run(2)
    assert builds(log).total() == 1
    assert bits(run.weights) == bits(sites(trainer, SITES, folder="local").run(2).weights)


SCRIPT = """
import sys
from flox.trainers import TorchTrainer
from tests.trainers.torch.stateful_models import Adapted, counted
from flox.client.cache.worker_cache import worker_cache
from flox.transfer.code.program import Program
from tests.trainers.contract import bits, blobs

ACTIVATIONS = []

class Net(Adapted):
    pass

def make():
    model = counted(sys.argv[1], Net)
    model.head.register_forward_hook(lambda module, inputs, outputs: ACTIVATIONS.append(outputs))
    return model

def make_and_set():
    global LOADED
    LOADED = True
    return make()

class Penalized(TorchTrainer):
    def training_step(self, model, batch):
        assert isinstance(model, Net) and (self.model_fn is make or LOADED)
        return super().training_step(model, batch) + ACTIVATIONS.pop().square().mean()

LOADED = False
programs = [Program({"trainer": Penalized(f, share_frozen=False)}) for f in (make, make_and_set)]
for package in [program.package(python) for program in programs for python in (None, (3, 99))]:
    found = []
    for controller_id in ("", "kept", "kept", "kept"):
        trainer = package.build(None)["trainer"]
        with worker_cache.used_by(controller_id):
            found.append(bits(trainer.fit(trainer.initial_weights(0), blobs(), {}).weights))
    worker_cache.release("kept")
    assert all(each == found[0] for each in found)
    with open(sys.argv[1], "r+") as log:
        print(package.route, len(log.readlines()) - 2)
        log.truncate(0)
"""


def test_a_kept_model_uses_the_script_s_classes_and_variables_of_each_task(log, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": CHECKOUT}
    lines = subprocess.check_output([sys.executable, script, log], env=variables, text=True)
    assert lines.splitlines() == ["cloudpickle 1", "source 1", "cloudpickle 3", "source 3"]
