"""Bytes and quality with no compression, the default and a coarse step, on paired seeds.

python benchmarks/compressed_training.py cnn|transformer [--seeds 3] [--steps 0 1 5.5] [--rounds N]

A step of 0 stands for no compression. Bytes are those of tasks.csv, messages included.
"""

import argparse
import math
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import fashion_sites
import numpy as np
import torch
from torch import nn

import flox

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "language_model"))
import idx
import texts
from torch_cnn import CNN, momentum_sgd

CONTEXT, WIDTH = 64, 96


class Transformer(nn.Module):
    """Predicts the next byte."""

    def __init__(self):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.bytes(tokens.long()) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


def adamw(parameters):
    return torch.optim.AdamW(parameters, betas=(0.9, 0.95))


class Images:
    rounds, rate, config = 30, 0.05, {"local_steps": 45, "batch_size": 64}
    trainer = flox.trainers.TorchTrainer(CNN, optimizer_fn=momentum_sgd)

    def __init__(self, folder):
        self.train, self.test = idx.load(folder, "train"), idx.load(folder, "test")

    def sites(self, seed):
        return fashion_sites.sites_of(self.train, 10, seed, alpha=0.5)

    def score(self, row):
        return 100 * row["test_accuracy"]


class Text:
    rounds, rate, config = 30, 0.004, {"local_steps": 12, "batch_size": 16}
    trainer = flox.trainers.TorchTrainer(Transformer, optimizer_fn=adamw)

    def __init__(self, _):
        tokens = (list(text.encode()) for text in texts.read_texts().values())
        self.train, test = zip(*(texts.as_rows(part, CONTEXT + 1) for part in tokens), strict=True)
        self.test = shifted(np.concatenate(test))

    @contextmanager
    def sites(self, seed):
        with tempfile.TemporaryDirectory() as parent:
            folders = [Path(parent, f"site-{number}") for number in range(len(self.train))]
            for folder, rows in zip(folders, self.train, strict=True):
                folder.mkdir()
                for name, array in zip("xy", shifted(rows), strict=True):
                    np.save(folder / f"{name}_train.npy", array)
            yield folders

    def score(self, row):
        return math.exp(row["test_loss"])


def shifted(rows):
    return rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)


def trained(work, sites, backend, step, seed, rounds):
    """The score, and the bytes down and up: in all, and after round 1."""

    def config(round_number):
        decay = (1 + math.cos(math.pi * (round_number - 1) / rounds)) / 2
        return work.config | {"learning_rate": work.rate * decay, "threads": 1}

    with tempfile.TemporaryDirectory() as folder:
        run = flox.Controller(
            [flox.Endpoint(site.name, backend=backend, path_dir=site) for site in sites],
            work.trainer,
            compression=flox.Quantization(step) if step else None,
            config=config,
            test_data=work.test,
            output_dir=folder,
            seed=seed,
        ).run(rounds, rounds_per_eval=rounds, progress=False)
        assert all(task["status"] == "ok" for task in run.tasks)
        traffic = np.array([[row["bytes_sent"], row["bytes_received"]] for row in run.rounds])
        return work.score(run.rounds[-1]), *traffic.sum(0), *traffic[1:].sum(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=["cnn", "transformer"])
    fashion_sites.add_options(parser)
    parser.add_argument("--steps", type=float, nargs="+", default=[0, 1, 5.5])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    work = {"cnn": Images, "transformer": Text}[options.model](options.data)
    results = {step: [] for step in options.steps}
    with flox.LocalBackend(options.workers) as backend:
        for seed in range(options.seeds):
            with work.sites(seed) as sites:
                for step, found in results.items():
                    rounds = options.rounds or work.rounds
                    found.append(trained(work, sites, backend, step, seed, rounds))
                    print(f"seed {seed}, step {step:g}:", *found[-1], flush=True)
    plain = np.array(results[options.steps[0]])
    for step, found in results.items():
        scores = [score for score, *_ in found]
        gaps = (np.array(scores) - plain[:, 0]).tolist()
        down, up, later_down, later_up = plain[:, 1:].sum(0) / np.array(found)[:, 1:].sum(0)
        print(
            f"step {step:g}: {statistics.mean(scores):.3f}, "
            f"a difference of {fashion_sites.mean_and_range(gaps, '+.3f')}. Times fewer bytes: "
            f"{down:.1f} down and {up:.1f} up; after round 1, {later_down:.1f} and {later_up:.1f}"
        )


if __name__ == "__main__":
    main()
