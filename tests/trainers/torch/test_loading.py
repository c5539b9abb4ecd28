"""The model that `load_model` gives is the one that was trained and scored."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import flox
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, FEATURES, bits, blobs
from tests.trainers.torch.test_tensors import Net, fit, frozen_body, tied

X, Y = blobs(spread=0.5)


def compiled(model):
    return torch.compile(model, backend="eager")


def parametrized():
    model = Net()
    parametrizations.weight_norm(model.body)
    parametrizations.spectral_norm(model.head)
    return model


def lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(CLASSES))
    model(torch.zeros(2, FEATURES))
    return model


class Projecting(Net):
    def __init__(self):
        super().__init__()
        drawn = np.random.default_rng().normal(size=(FEATURES, FEATURES))
        self.register_buffer("projection", torch.tensor(drawn).float(), persistent=False)

    def forward(self, x):
        return super().forward(x @ self.projection)


class Centring(Net):
    """Its centre is a plain number, which it saves as extra state."""

    centre = 0.0

    def forward(self, x):
        if self.training:
            self.centre += 1.0
        return super().forward(x - self.centre)

    def get_extra_state(self):
        return torch.tensor(self.centre)

    def set_extra_state(self, state):
        self.centre = float(state)


AWKWARD = {
    "parametrized": TorchTrainer(parametrized),
    "lazy": TorchTrainer(lazy),
    "parallel": TorchTrainer(lambda: nn.DataParallel(Net())),
    "unsaved buffer": TorchTrainer(Projecting),
    "extra state": TorchTrainer(Centring),
    "frozen": TorchTrainer(frozen_body, share_frozen=False),
    "private": TorchTrainer(Net, private=[nn.BatchNorm1d]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_the_loaded_model_has_the_runs_test_scores(sites, name):
    trainer, data = AWKWARD[name], {"a": (X, Y), "b": blobs(seed=2, spread=0.5)}
    run = sites(trainer, data, test_data=(X, Y), seed=1, config={"device": "cpu"}).run(2)
    loss = functional.cross_entropy(trainer.load_model(run)(torch.tensor(X)), torch.tensor(Y))
    assert loss.item() == pytest.approx(run.rounds[-1]["test_loss"], rel=1e-5)


def test_extra_state_goes_on_from_task_to_task():
    trainer = TorchTrainer(Centring)
    assert trainer.load_model(trainer.fit(fit(trainer).weights, (X, Y), {}).weights).centre == 4


class CentringInADict(Centring):
    def get_extra_state(self):
        return {"centre": self.centre}

    def set_extra_state(self, state):
        self.centre = state["centre"]


class Unsaved(Net):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += self.training
        return super().forward(x - self.weight * self.calls)


@pytest.mark.parametrize(
    ("model_fn", "name"), [(CentringInADict, "_extra_state"), (partial(Unsaved, 1), "calls")]
)
def test_what_training_changes_and_the_weights_would_lose_is_refused(model_fn, name):
    with pytest.raises(flox.FloxError, match=f"training changed '{name}'"):
        fit(TorchTrainer(model_fn))


def test_an_unsaved_buffer_may_change_if_the_outputs_do_not_depend_on_it():
    assert bits(fit(TorchTrainer(partial(Unsaved, 0))).weights) == bits(
        fit(TorchTrainer(Net)).weights
    )


def test_a_sites_weights_without_its_private_tensors_are_refused(sites):
    trainer = TorchTrainer(Net, private=[nn.BatchNorm1d])
    controller = sites(trainer, {"a": (X, Y)}, config={"keep_local_model": True})
    controller.run(1)
    weights = controller.local_weights("a")
    with pytest.raises(flox.FloxError, match=r"lack the private tensors, such as 'norm\.weight'"):
        trainer.load_model(weights)
    model = trainer.load_model(weights, untrained_private=True)
    assert model.head.bias.tolist() == weights["head.bias"].tolist()


def test_a_whole_state_dict_brings_its_private_tensors_but_cannot_start_a_run():
    trainer, model = TorchTrainer(Net, private=["norm"]), Net()
    model(torch.tensor(X))
    loaded = trainer.load_model(model.state_dict())
    assert torch.equal(loaded(torch.tensor(X)), model.eval()(torch.tensor(X)))
    with pytest.raises(flox.FloxError, match=r"the private tensor 'norm\.running_mean' does not"):
        trainer.import_weights(model.state_dict())


PRETRAINED = torch.tensor(np.random.default_rng(0).normal(size=(CLASSES, FEATURES))).float()


class Split(nn.Module):
    """As in PiSSA, a random part is trained, and the rest of a pretrained layer is frozen."""

    def __init__(self):
        super().__init__()
        self.part = nn.Parameter(torch.randn_like(PRETRAINED))
        self.rest = nn.Parameter(PRETRAINED - self.part.data, requires_grad=False)


def test_tensors_that_are_derived_from_frozen_ones_fit_them_under_any_seed():
    trainer = TorchTrainer(Split, share_frozen=False)
    model = trainer.load_model(trainer.initial_weights(1))
    assert torch.allclose(model.part + model.rest, PRETRAINED, atol=1e-6)


def test_the_seed_decides_a_new_head_on_a_pretrained_body():
    def model_fn():
        return nn.Sequential(nn.Embedding.from_pretrained(PRETRAINED), nn.Linear(FEATURES, 2))

    trainer = TorchTrainer(model_fn, share_frozen=False)
    assert bits(trainer.initial_weights(1)) != bits(trainer.initial_weights(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_models_own_state_dict_starts_a_run(sites, dtype):
    trainer, model, ids = TorchTrainer(lambda: tied().to(dtype)), tied().to(dtype), np.arange(5)
    options = {"initial_weights": model.state_dict(), "config": {"learning_rate": 0}}
    run = sites(trainer, {"a": (ids, ids)}, **options).run(1)
    assert torch.equal(trainer.load_model(run)[1].weight, model[1].weight)


def test_tied_tensors_may_come_under_either_name_but_must_agree():
    trainer, state = TorchTrainer(tied), tied().state_dict()
    second_only = {name: state[name] for name in ("1.weight", "1.bias")}
    assert torch.equal(trainer.load_model(second_only)[0].weight, state["1.weight"])
    with pytest.raises(flox.FloxError, match=r"ties '1\.weight' to '0\.weight', but these two"):
        trainer.load_model(state | {"1.weight": state["1.weight"] + 1})


def compiled_body():
    model = frozen_body()
    model.body, model.head = compiled(model.body), compiled(model.head)
    return model


@pytest.mark.parametrize("share_frozen", [True, False])
@pytest.mark.parametrize(
    "model_fn",
    [lambda: compiled(frozen_body()), lambda: nn.DataParallel(frozen_body()), compiled_body],
    ids=["compiled", "parallel", "parts"],
)
def test_wrappers_do_not_change_the_weights(model_fn, share_frozen):
    plain, wrapped = (TorchTrainer(f, share_frozen=share_frozen) for f in (frozen_body, model_fn))
    weights = fit(plain, device="cpu").weights
    assert bits(wrapped.import_weights(weights)) == bits(weights)
    state = wrapped.load_model(weights).state_dict()
    assert bits(plain.import_weights(state)) == bits(plain.import_weights(weights))


def test_weights_that_a_run_stored_with_a_wrappers_names_go_on_under_them():
    trainer = TorchTrainer(lambda: compiled(Net()))
    stored = {f"_orig_mod.{name}": array for name, array in trainer.initial_weights(0).items()}
    expected = {f"_orig_mod.{name}": w for name, w in fit(TorchTrainer(Net)).weights.items()}
    assert bits(trainer.fit(stored, blobs(), {"threads": 1}).weights) == bits(expected)
    assert "_orig_mod.norm.running_mean" in trainer.buffer_names()


LAYER, TABLE = nn.Linear(FEATURES, CLASSES), np.ones((CLASSES, FEATURES), np.float32)


def from_numpy():
    model = nn.Linear(FEATURES, CLASSES)
    model.weight = nn.Parameter(torch.from_numpy(TABLE))
    return model


@pytest.mark.parametrize("model_fn", [lambda: nn.Sequential(LAYER), from_numpy])
def test_models_that_are_built_around_one_tensor_do_not_change_each_other(model_fn):
    trainer = TorchTrainer(model_fn)
    start = {name: array.copy() for name, array in trainer.initial_weights(0).items()}
    first = trainer.load_model(start)
    trainer.load_model(trainer.fit(start, (X, Y), {}).weights)
    assert bits(trainer.import_weights(first.state_dict())) == bits(start)
    assert bits(trainer.initial_weights(0)) == bits(start)
