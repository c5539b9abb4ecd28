"""What the tests on a GPU send to their workers."""

import os
import subprocess

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flox
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, FEATURES

MiB = 2**20
WORDS = 20


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Linear(FEATURES, 16)
        self.norm = nn.BatchNorm1d(16)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x):
        return self.head(self.drop(self.norm(self.body(x))))


def net_in(dtype):
    return Net().to(getattr(torch, dtype))


def frozen_body(device="cpu"):
    with torch.device(device):
        model = Net()
    model.body.requires_grad_(False)
    return model


def convolutional():
    """For images of 3 x 32 x 32, at which cuDNN's usual choices do not repeat."""
    stages = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 32), (32, 64))
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.3), nn.Linear(4096, CLASSES))


def tied(how):
    model = nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, WORDS))
    model[1].weight = model[0].weight if how == "parameter" else nn.Parameter(model[0].weight)
    return model


class Words(nn.Module):
    """Like a model from Hugging Face, it takes a dict and computes its own loss."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WORDS, CLASSES)

    def forward(self, input_ids, labels):
        logits = self.table(input_ids)
        # Not by `cross_entropy`, whose labels flox would check before they reach the GPU.
        return {"logits": logits, "loss": -logits.log_softmax(1).gather(1, labels[:, None]).mean()}


def bert_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = BertConfig(vocab_size=WORDS, num_hidden_layers=1, num_labels=CLASSES, **sizes)
    lora = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    return get_peft_model(BertForSequenceClassification(config), lora)


class Cyclic(Net):
    """Only the garbage collector frees it, and its 64 MiB."""

    def __init__(self):
        super().__init__()
        self.register_buffer("ballast", torch.zeros(16 * MiB), persistent=False)
        self.cycle = [self]


class Greedy(TorchTrainer):
    """Takes 1 GiB, and with `config["greedy"]` then asks for more than the card has."""

    def fit(self, weights, data, config):
        self.greedy = config.get("greedy")
        return super().fit(weights, data, config)

    def training_step(self, model, batch):
        taken = [torch.empty(1024 * MiB, dtype=torch.uint8, device="cuda")]
        if self.greedy:
            taken.append(torch.empty(2**42, dtype=torch.uint8, device="cuda"))
        return super().training_step(model, batch)


class Busy(TorchTrainer):
    """Each step queues about 20 ms of work, which the GPU does after the call has returned."""

    def make_optimizer(self, model):
        optimizer = super().make_optimizer(model)
        optimizer.register_step_post_hook(lambda *_: torch.cuda._sleep(40_000_000))
        return optimizer


def on_gpu(outputs, targets):
    return {"on_gpu": outputs.is_cuda and targets.is_cuda}


class Watched(flox.Client):
    """Reports its process, and that one's GPU memory before and after training."""

    def on_model_fit(self, model_trainer, config, training_data):
        before = torch.cuda.memory_reserved()
        update = super().on_model_fit(model_trainer, config, training_data)
        update.metrics |= {"pid": os.getpid(), "before": before}
        update.metrics |= {"after": torch.cuda.memory_reserved()}
        return update


class Loading(flox.Client):
    """Gives a `Dataset`, or with `config["loader"]` a `DataLoader` of those options."""

    def on_data_process(self, data, config):
        dataset = TensorDataset(*map(torch.tensor, data))
        return DataLoader(dataset, 16, **config["loader"]) if "loader" in config else dataset


class InDicts(Watched):
    def on_data_process(self, data, config):
        return {"input_ids": data[0], "labels": data[1]}


def nvidia_smi(query):
    command = ["nvidia-smi", f"--query-{query}", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()
