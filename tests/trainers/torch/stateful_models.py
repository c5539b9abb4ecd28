"""Models with a frozen base and hidden state, and a way to count their builds."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

import flox
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, FEATURES

WORDS = 20
SETTINGS = {"scale": 1.0}


def counted(log, build, *arguments):
    with Path(log).open("a") as file:
        print(os.getpid(), file=file)
    return build(*arguments)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(FEATURES, 1024).requires_grad_(False)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(1024, CLASSES)

    def forward(self, x):
        return self.head(self.drop(self.hidden(self.base(x)))) / 30

    def hidden(self, h):
        return h


class Counting(Adapted):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.array = 0, {"rows": []}, np.zeros(1)
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.view = self.cache[:1]

    def hidden(self, h):
        self.calls += 1
        self.array += 1
        self.seen["rows"].append(len(h))
        if not self.training:  # Training may not change such a buffer.
            self.cache += 1
        return h + (self.calls + sum(self.seen["rows"]) + self.array[0] + self.view) / 100


class Recurrent(Adapted):
    def __init__(self):
        super().__init__()
        self.rnn, self.carried = nn.GRU(4, 1), None

    def hidden(self, h):
        outputs, carried = self.rnn(h[:, :4], self.carried)
        self.carried = carried.detach()
        return h + outputs


class Drawing(Adapted):
    def __init__(self, kind):
        super().__init__()
        self.own, self.torch = random.Random(1), torch.Generator().manual_seed(1)
        self.draw = {"own": self.own.random, "global": np.random.rand}[kind]
        if kind == "global":
            del self.own, self.torch

    def hidden(self, h):
        own = torch.rand(1, generator=self.torch) if hasattr(self, "torch") else 0
        return h + self.draw() + own


class Editing(Adapted):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "kept array":
            self.array = self.base.bias.detach().numpy()

    def hidden(self, h):
        weight = self.base.weight
        if self.how == "unfreeze":
            self.drop.eval()
        if self.training:  # Training may not change a frozen tensor.
            return h
        if self.how == "data":
            weight.data[3, 1] += 0.5
        elif self.how == "numpy":
            weight.detach().numpy()[-1] += 1
        elif self.how == "swap":
            weight.data[:] = weight.data.roll(1, 0)
        elif self.how == "kept array":
            self.array += 0.5
        elif self.how == "replace":
            weight.data = weight.data * 0.9
        elif self.how == "unfreeze":
            weight.requires_grad_(True)
        return h


def with_closure():
    model, calls = Adapted(), []

    def hook(module, inputs, outputs):
        calls.append(1)
        return outputs + model.head.bias.sum() + len(calls)

    model.base.register_forward_hook(hook)
    return model


def with_local_class():
    head = nn.Linear(1024, CLASSES)

    class Local(Adapted):
        def hidden(self, h):
            Local.calls = getattr(Local, "calls", 0) + 1
            return super().hidden(h) + head.bias.sum() + Local.calls

    model = Local()
    model.head = head
    return model


def parametrized():
    model = Adapted()
    parametrize.register_parametrization(model.head, "weight", nn.Tanh())
    return model


def hooked(wrap):
    """PyTorch's own pickle of such a wrapper has no hooks."""
    model = wrap(Adapted())
    model.register_forward_hook(lambda module, inputs, outputs: outputs / 2)
    return model


def with_ids():
    model = Adapted()
    scales = {id(model.head): 0.5}
    model.head.register_forward_hook(lambda module, _, outputs: outputs * scales.get(id(module), 1))
    return model


class Stepping(Adapted):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(1)
        self.optimizer = torch.optim.SGD([self.scale])
        self.optimizer.register_step_post_hook(lambda *_: self.scale.mul_(0.5))

    def hidden(self, h):
        if not self.training:
            self.optimizer.step()
        return h * self.scale


class Scaler:
    factor = 1.0

    def __getstate__(self):
        return {}


class SlottedScaler(Scaler):
    __slots__ = ("factor",)


def with_object(kind):
    model, scaler = Adapted(), kind()
    scaler.factor = 0.5
    model.head.register_forward_hook(lambda module, _, outputs: outputs * scaler.factor)
    return model


def with_tensor_hook():
    model = Adapted()
    model.head.weight.register_hook(lambda gradient: gradient * 2)
    return model


def in_double():
    torch.set_default_dtype(torch.float64)
    return Defaulting()


class Defaulting(Adapted):
    def hidden(self, h):
        return h + torch.tensor([0.1])


def scaled(scale):
    model = Adapted()
    model.drop.register_forward_hook(lambda module, inputs, outputs: outputs * scale)
    return model


def from_config():
    return scaled(flox.current_task().config.get("scale", 1))


def from_state():
    return scaled(len(flox.current_task().state) + 1)


def from_global():
    return scaled(SETTINGS["scale"])


def from_variable():
    return scaled(float(os.environ.get("SCALE", "1")))


def from_file(path):
    return scaled(float(Path(f"{path}.txt").read_text()))


def from_safetensors(path):
    from safetensors.numpy import load_file

    return scaled(float(load_file(path)["scale"][0]))


class Meddling(TorchTrainer):
    """Its step adds hooks, and leaves gradients and attributes behind."""

    def training_step(self, model, batch):
        model.head.register_forward_hook(lambda module, inputs, outputs: outputs * 1.01)
        left = getattr(model, "left", 0) + (model.base.bias.grad is not None)
        model.left, model.base.bias.grad = 1, torch.ones(1024)
        return super().training_step(model, batch) * (1 + left)


def lora():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    base = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, **sizes))
    base.gradient_checkpointing_enable()
    return get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


class Merging(TorchTrainer):
    """Evaluates with the adapters merged into the base, and leaves them there."""

    def forward(self, model, batch):
        if not model.training and not hasattr(model, "is_merged"):
            model.is_merged = True
            model.merge_adapter()
        return super().forward(model, batch)


class Tokens(flox.Client):
    def retrieve_local_data(self, config):
        ids = np.random.default_rng(config["seed"]).integers(WORDS, size=(8, 6))
        return {"input_ids": ids, "labels": ids}
