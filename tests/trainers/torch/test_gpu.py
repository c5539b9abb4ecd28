"""Training on a CUDA device, in real worker processes. Without one, all of this is skipped."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import flox
from flox.strategies import FedAvg, FedNova, FedProx, Scaffold
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, bits, blobs, flat
from tests.trainers.torch import gpu_models as models
from tests.trainers.torch.gpu_models import WORDS, Net, on_gpu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CPU = {"device": "cpu"}
TWO = {"a": blobs(spread=0.5), "b": blobs(77, seed=2, spread=0.5)}
MIXED = {"gpu": TWO["a"], "cpu": (*TWO["b"], CPU)}
TEST = blobs(90, seed=3, spread=0.5)


def images(rows=256):
    x = np.random.default_rng(0).normal(size=(rows, 3, 32, 32)).astype(np.float32)
    return x, np.arange(rows) % CLASSES


def on_both(sites, trainer, data, rounds=3, config=(), **options):
    """The same run on the GPU and on the CPU."""
    return [
        sites(trainer, data, folder=name, config=dict(config, device=name), **options).run(rounds)
        for name in ("cuda", "cpu")
    ]


def test_the_gpu_is_chosen_for_training_and_for_evaluation_everywhere(sites):
    trainer = TorchTrainer(Net, metrics_fn=on_gpu)
    run = sites(trainer, MIXED, config={"evaluate": True}, test_data=TEST).run(5)
    for kind, column in (("train", "train_on_gpu"), ("evaluate", "eval_on_gpu")):
        used = {(task["endpoint"], task[column]) for task in run.tasks if task["kind"] == kind}
        assert used == {("gpu", 1), ("cpu", 0)}
    last = run.rounds[-1]
    assert last["test_on_gpu"] == 1
    assert last["eval_f1"] > 0.9
    predicted = trainer.load_model(run)(torch.tensor(TEST[0])).argmax(1).numpy()
    assert np.mean(predicted == TEST[1]) == pytest.approx(last["test_accuracy"])


@pytest.mark.parametrize("loader", [{}, {"num_workers": 2, "pin_memory": True}])
def test_a_run_with_one_endpoint_gives_the_bits_of_a_plain_loop(sites, loader):
    trainer, (x, y) = TorchTrainer(Net), blobs()
    start = trainer.initial_weights(3)
    config = {"epochs": 2, "learning_rate": 0.05, "loader": loader}
    options = {"client": models.Loading(), "config": config, "initial_weights": start}
    run = sites(trainer, {"only": (x, y)}, **options).run(3)

    model = trainer.load_model(start).cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for rows in 6 * torch.arange(len(x)).split(16):
        optimizer.zero_grad()
        inputs, labels = (torch.tensor(part)[rows].cuda() for part in (x, y))
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert bits(run.weights) == bits({n: t.cpu().numpy() for n, t in model.state_dict().items()})


@pytest.mark.parametrize("strategy", [FedAvg(), FedProx(0.5), Scaffold(), FedNova()], ids=repr)
def test_a_strategy_gives_the_model_that_it_gives_on_the_cpu(sites, strategy):
    gpu, cpu = on_both(sites, TorchTrainer(Net), TWO, strategy=strategy)
    assert flat(gpu.weights) == pytest.approx(flat(cpu.weights), abs=1e-4)


def test_a_dataset_gives_the_model_that_it_gives_on_the_cpu(sites):
    gpu, cpu = on_both(sites, TorchTrainer(Net), TWO, client=models.Loading())
    assert flat(gpu.weights) == pytest.approx(flat(cpu.weights), abs=1e-4)


def test_dict_batches_reach_a_model_with_a_loss_of_its_own(sites):
    ids = np.arange(60) % WORDS
    data = {"a": (ids, ids % CLASSES)}
    gpu, cpu = on_both(sites, TorchTrainer(models.Words), data, client=models.InDicts())
    assert flat(gpu.weights) == pytest.approx(flat(cpu.weights), abs=1e-5)


@pytest.mark.parametrize("how", ["parameter", "memory"])
def test_tied_tensors_stay_tied(sites, how):
    ids = np.arange(60) % WORDS
    gpu, cpu = on_both(sites, TorchTrainer(partial(models.tied, how)), {"a": (ids, ids)})
    assert list(gpu.weights) == ["0.weight", "1.bias"]
    assert flat(gpu.weights) == pytest.approx(flat(cpu.weights), abs=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_each_precision_learns_with_corrected_gradients(sites, dtype):
    trainer = TorchTrainer(partial(models.net_in, dtype))
    run = sites(trainer, MIXED, strategy=Scaffold(), test_data=TEST).run(6)
    assert run.weights["head.weight"].dtype.name == dtype
    assert [row["participants"] for row in run.rounds] == [2] * 6
    assert run.rounds[-1]["test_accuracy"] > 0.9


@pytest.mark.parametrize("built_on", ["cpu", "cuda"])
def test_sites_on_the_cpu_and_the_gpu_agree_on_the_frozen_tensors(sites, built_on):
    trainer = TorchTrainer(partial(models.frozen_body, built_on), share_frozen=False)
    run = sites(trainer, MIXED, test_data=TEST, seed=7).run(6)
    assert {task["status"] for task in run.tasks} == {"ok"}
    assert "body.weight" not in run.weights
    assert run.rounds[-1]["test_accuracy"] > 0.9


def test_lora_on_a_hugging_face_model_learns_and_only_its_tensors_travel(sites):
    pytest.importorskip("peft")
    labels = np.arange(60) % CLASSES
    rows = np.stack([labels + 1] * 4, axis=1), labels
    adam = partial(torch.optim.Adam, lr=0.02)
    trainer = TorchTrainer(models.bert_with_lora, optimizer_fn=adam, share_frozen=False)
    options = {"client": models.InDicts(), "config": {"epochs": 10, "evaluate": True}}
    run = sites(trainer, {"gpu": rows, "cpu": (*rows, CPU)}, **options).run(3)
    assert {task["status"] for task in run.tasks} == {"ok"}
    assert all(re.search("lora|classifier|digest", name) for name in run.weights)
    assert run.rounds[-1]["eval_accuracy"] == 1


def test_private_tensors_go_on_from_round_to_round(sites):
    x, y = blobs(90, spread=0.5)
    disagreeing = {"a": (x, y), "b": (x, (y + 1) % CLASSES)}
    trainer = TorchTrainer(Net, private=["head", nn.BatchNorm1d])
    gpu, cpu = on_both(sites, trainer, disagreeing, rounds=4, config={"evaluate": True})
    assert gpu.rounds[-1]["eval_f1"] > 0.95
    assert gpu.rounds[-1]["eval_loss"] == pytest.approx(cpu.rounds[-1]["eval_loss"], rel=1e-3)


def test_a_seed_gives_the_same_bits_with_convolutions_and_dropout(sites):
    trainer, data = TorchTrainer(models.convolutional), {"a": images(), "b": images(200)}
    config = {"learning_rate": 0.01, "batch_size": 64}
    first = sites(trainer, data, config=config, folder="first").run(3)
    again = sites(trainer, data, config=config, folder="again", backend=flox.LocalBackend(1)).run(3)
    other = sites(trainer, data, config=config, folder="other", seed=1).run(3)
    assert bits(first.weights) == bits(again.weights) != bits(other.weights)


def test_the_callers_generator_and_cudnn_settings_are_put_back():
    def settings():
        return torch.cuda.get_rng_state().tolist(), torch.backends.cudnn.deterministic

    trainer, before = TorchTrainer(partial(Net, 0.5)), settings()
    trainer.fit(trainer.initial_weights(0), blobs(), {})
    assert settings() == before


def test_the_training_time_covers_work_that_the_gpu_had_only_queued():
    trainer = models.Busy(Net)
    trainer.fit(trainer.initial_weights(0), blobs(), {"local_steps": 1})
    assert torch.cuda.current_stream().query()


def test_balancing_plans_for_sites_on_the_gpu_and_the_cpu(sites):
    schedule = flox.Synchronous(balance=True)
    run = sites(TorchTrainer(Net), MIXED, schedule=schedule, config={"local_steps": 50}).run(5)
    assert len(run.tasks) == 10
    assert all(task["steps"] == task["planned_steps"] for task in run.tasks)
