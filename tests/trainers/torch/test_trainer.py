"""The contract, the training loop against one in plain PyTorch, and the arguments."""

import copy
from collections import UserDict
from functools import partial

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import flox
from flox.client.context import TaskContext, running
from flox.core.correction import Correction
from flox.trainers import TorchTrainer
from flox.trainers.torch.data.batch import on_device, tensors_in
from flox.trainers.torch.devices import choose_device
from tests.trainers.contract import CLASSES, FEATURES, ROWS, TrainerContract, bits, blobs, save


def dense():
    return nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Linear(16, CLASSES))


def normalized():
    return nn.Sequential(
        nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, CLASSES)
    )


def dataset(x, y):
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y))


def fit(trainer, data=None, **config):
    data = blobs() if data is None else data
    return trainer.fit(trainer.initial_weights(0), data, {"threads": 1, **config})


class TestArrays(TrainerContract):
    @pytest.fixture
    def trainer(self):
        return TorchTrainer(dense)

    @pytest.fixture
    def stateful_trainer(self):
        return TorchTrainer(normalized, optimizer_fn=partial(torch.optim.SGD, momentum=0.9))

    def predict(self, trainer, source, x):
        return trainer.load_model(source)(torch.from_numpy(x)).argmax(1).numpy()


class TestDataLoader(TestArrays):
    def present(self, x, y):
        return DataLoader(dataset(x, y), batch_size=5, shuffle=True), {}

    # Only a loader's first batch is checked, and a federation loads arrays.
    test_check_data_passes_good_data_and_refuses_an_unknown_label = None
    test_a_federation_learns_and_its_model_loads = None


class Penalized(TorchTrainer):
    def training_step(self, model, batch):
        return super().training_step(model, batch) + 0.1 * model[0].weight.square().sum()


def test_an_overridden_step_is_corrected_too():
    TrainerContract().test_gradients_are_corrected_as_the_strategy_asks_or_the_trainer_says_not(
        Penalized(dense)
    )


# Against plain PyTorch.


def plain_loop(model, batches, optimizer, penalty=lambda: 0):
    model.train()
    with threadpool_limits(1):
        for x, y in batches:
            optimizer.zero_grad()
            (functional.cross_entropy(model(x), y) + penalty()).backward()
            optimizer.step()
    return bits({name: tensor.numpy() for name, tensor in model.state_dict().items()})


class InOrder(flox.Client):
    def on_data_process(self, data, config):
        return DataLoader(dataset(*data), batch_size=16)


def convolutional():
    return nn.Sequential(
        nn.Unflatten(1, (2, 4)),
        nn.Conv1d(2, 6, 3),
        nn.BatchNorm1d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(12, CLASSES),
    )


def test_a_run_with_one_endpoint_gives_the_bits_of_a_plain_loop(shared_workers, tmp_path):
    trainer, (x, y) = TorchTrainer(convolutional), blobs()
    start = trainer.initial_weights(3)
    run = flox.Controller(
        [flox.Endpoint("only", backend=shared_workers, path_dir=save(tmp_path, x, y))],
        trainer,
        client=InOrder(),
        config={"epochs": 2, "learning_rate": 0.05, "threads": 1, "device": "cpu"},
        initial_weights=start,
        output_dir=tmp_path / "run",
    ).run(3, progress=False)

    model = convolutional()
    model.load_state_dict({name: torch.tensor(array) for name, array in start.items()})
    six_epochs = 6 * list(DataLoader(dataset(x, y), batch_size=16))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    assert bits(run.weights) == plain_loop(model, six_epochs, optimizer)
    assert run.weights["2.num_batches_tracked"] == 24


def test_an_overridden_step_is_what_is_minimized():
    trainer, loader = Penalized(dense), DataLoader(dataset(*blobs()), batch_size=16)
    model = trainer.load_model(trainer.initial_weights(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    expected = plain_loop(model, loader, optimizer, lambda: 0.1 * model[0].weight.square().sum())
    assert bits(fit(trainer, loader, device="cpu").weights) == expected


def test_a_step_that_gives_each_rows_loss_has_the_exact_utility():
    class ByRow(TorchTrainer):
        def training_step(self, model, batch):
            x, y = batch
            return functional.cross_entropy(model(x), y, reduction="none")

    default = fit(TorchTrainer(dense)).metrics
    del default["accuracy"]
    assert fit(ByRow(dense)).metrics == pytest.approx(default)


def test_an_overridden_forward_serves_training_and_evaluation():
    class Autoencoding(TorchTrainer):
        def forward(self, model, batch):
            return model(batch[0]), batch[0]

    trainer = Autoencoding(lambda: nn.Linear(FEATURES, FEATURES), loss_fn=nn.MSELoss)
    trained = fit(trainer, epochs=100).weights
    assert trainer.evaluate(trained, blobs(), {}).metrics == {"loss": pytest.approx(0, abs=0.02)}


# The optimizer.


@pytest.mark.parametrize(("config", "rate"), [({}, 0.003), ({"learning_rate": 0.02}, 0.02)])
def test_the_optimizers_own_rate_stands_unless_the_config_gives_one(config, rate):
    trainer = TorchTrainer(dense, optimizer_fn=partial(torch.optim.Adam, lr=0.003))
    step = fit(trainer, local_steps=1, **config).weights["2.bias"]
    step -= trainer.initial_weights(0)["2.bias"]
    assert np.abs(step) == pytest.approx(rate, rel=1e-3)  # Adam's first step is its rate.


def test_groups_of_parameters_keep_the_ratio_of_their_rates():
    class Grouped(TorchTrainer):
        def make_optimizer(self, model):
            slow = {"params": model[0].parameters(), "lr": 0.1}
            return torch.optim.Adam([slow, {"params": model[2].parameters()}], lr=1.0)

    start = (trainer := Grouped(dense)).initial_weights(0)
    trained = fit(trainer, local_steps=1, learning_rate=0.01).weights
    steps = [np.abs(trained[name] - start[name]).max() for name in ("0.bias", "2.bias")]
    assert steps == pytest.approx([0.001, 0.01], rel=1e-3)


def test_only_shared_trained_tensors_are_corrected_even_unused_or_sparse_ones():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(CLASSES, CLASSES, sparse=True)
            self.unused = nn.Parameter(torch.zeros(2))
            self.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
            self.personal = nn.Parameter(torch.zeros(2))

        def forward(self, ids):
            return self.table(ids)

    trainer, (_, y) = TorchTrainer(Branching, private="personal"), blobs()
    offsets = {name: np.ones_like(w) for name, w in trainer.initial_weights(0).items()}
    with running(TaskContext(correction=Correction(0.0, offsets))) as task:
        weights = fit(trainer, (y, y), local_steps=1).weights
    assert weights["unused"] == pytest.approx([-0.1, -0.1])
    assert not weights["frozen"].any()
    assert not task.state["torch/personal"].any()
    assert task.correction.gradient_sums.keys() == {"table.weight", "unused"}


# The machine.


def test_threads_and_the_generator_are_the_tasks_own_and_are_put_back():
    def threads(outputs, targets):
        return {"threads": torch.get_num_threads()}

    before = torch.get_num_threads(), torch.get_rng_state().tolist()
    assert fit(TorchTrainer(normalized, metrics_fn=threads), threads=3).metrics["threads"] == 3
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("device", ["cuda:99", "gpu", 1.5])
def test_a_device_that_is_not_here_is_named(device):
    with pytest.raises(flox.FloxError, match=f"device {device!r} cannot be used on this machine"):
        fit(TorchTrainer(dense), device=device)


@pytest.mark.parametrize(
    ("cuda", "mps", "dtype", "chosen"),
    [
        (True, True, torch.float32, "cuda"),
        (False, True, torch.float32, "mps"),
        (False, True, torch.float64, "cpu"),
        (False, False, torch.float32, "cpu"),
    ],
)
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, dtype, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_device({}, dtype).type == chosen


def test_every_tensor_of_a_batch_goes_to_the_device():
    batch = [{"ids": torch.zeros(2), "text": ["a", "b"]}, (torch.zeros(2),)]
    moved = on_device(batch, torch.device("meta"))
    assert [tensor.is_meta for tensor in tensors_in(moved)] == [True, True]
    assert moved[0]["text"] == ["a", "b"]


def test_a_batch_keeps_its_class_on_the_device():
    class Encoding(UserDict):
        pass

    batch = Encoding(ids=torch.zeros(2))
    moved = on_device(batch, torch.device("meta"))
    assert (type(moved), moved["ids"].is_meta, batch["ids"].is_meta) == (Encoding, True, False)


@pytest.mark.parametrize("benchmark", [False, True])
def test_cudnn_is_deterministic_for_a_task_unless_it_benchmarks(monkeypatch, benchmark):
    def deterministic(outputs, targets):
        return {"deterministic": torch.backends.cudnn.deterministic}

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", benchmark)
    metrics = fit(TorchTrainer(dense, metrics_fn=deterministic)).metrics
    assert metrics["deterministic"] == (not benchmark)
    assert not torch.backends.cudnn.deterministic


# Arguments.

_ONE_MODEL = dense()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model_fn": _ONE_MODEL}, "model_fn must build the model"),
        ({"model_fn": lambda: _ONE_MODEL}, "the same model twice"),
        ({"model_fn": lambda: None}, "must return a torch.nn.Module, not NoneType"),
        ({"model_fn": lambda: nn.LazyLinear(3)}, "lazy layers"),
        ({"model_fn": nn.ReLU}, "no tensor to share"),
        ({"model_fn": lambda: dense().requires_grad_(False)}, "no parameter that requires"),
        ({"optimizer_fn": torch.optim.SGD(_ONE_MODEL.parameters())}, "must build the optimizer"),
        ({"optimizer_fn": "torch.optim:Adamw"}, "Did you mean 'AdamW'"),
        ({"optimizer_fn": len}, "must return an optimizer"),
        ({"loss_fn": lambda outputs, targets: 1.0}, "loss_fn must give the loss as a tensor"),
        ({"loss_fn": lambda outputs, targets: outputs.detach().sum()}, "no gradient"),
        ({"metrics_fn": lambda outputs, targets: 1.0}, "metrics_fn must return a dict of numbers"),
        ({"private": [3]}, "private must list names"),
        ({"private": ["2.bais"]}, "no tensor matches '2.bais'. Did you mean '2.bias'"),
        ({"private": [nn.BatchNorm1d]}, "no BatchNorm1d"),
        ({"private": ["*"]}, "no tensor to share"),
        ({"share_frozen": "no"}, "share_frozen must be true or false"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(flox.FloxError, match=message):
        fit(TorchTrainer(**{"model_fn": dense, **arguments}))


def test_a_copy_of_a_ready_model_will_do():
    assert fit(TorchTrainer(lambda: copy.deepcopy(_ONE_MODEL))).samples_count == ROWS
