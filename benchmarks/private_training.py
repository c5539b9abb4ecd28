"""Test accuracy on Fashion-MNIST under DP-SGD, at epsilon 3 and delta 1e-5 for each site's rows.

python benchmarks/private_training.py [--data FOLDER] [--sites 1 10] [--workers N]

The model and the settings for one site follow Tramèr and Boneh (2021). Every figure is that of
the last round, on all 10,000 test images. The noise is secret, so no two runs are the same.
"""

import argparse
import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opacus.accountants import PRVAccountant
from opacus.accountants.utils import get_noise_multiplier
from torch import nn

import flox

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "fashion_mnist"))
import idx

EPSILON, DELTA, CLIP_NORM = 3.0, 1e-5, 0.1
#: For each number of sites: the rounds, and the config of each.
PLANS = {
    1: (8, {"batch_size": 2048, "local_steps": 147, "learning_rate": 4.0}),
    10: (20, {"batch_size": 400, "local_steps": 30, "learning_rate": 4.0}),
}


def tanh_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def load(folder, split):
    """The images from -1 to 1. Scaling by the data's own mean would not be private."""
    images, labels = idx.load(folder, split)
    return images[:, None] / np.float32(127.5) - 1, labels


def measure(count, train, test, backend):
    rounds, config = PLANS[count]
    rate = config["batch_size"] / math.floor(len(train[1]) / count)
    noise = get_noise_multiplier(
        target_epsilon=EPSILON,
        target_delta=DELTA,
        sample_rate=rate,
        steps=rounds * config["local_steps"],
        accountant="prv",
    )
    trainer = flox.trainers.TorchTrainer(
        tanh_cnn,
        optimizer_fn=partial(torch.optim.SGD, momentum=0.9),
        privacy=flox.trainers.DPSGD(CLIP_NORM, noise, delta=DELTA, max_epsilon=EPSILON),
    )
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        sites = flox.datasets.split(*train, Path(folder, "data"), endpoints=count, seed=0)
        run = flox.Controller(
            [flox.Endpoint(site.name, backend=backend, path_dir=site) for site in sites],
            trainer,
            config={**config, "threads": 1},
            test_data=test,
            output_dir=Path(folder, "run"),
        ).run(rounds, progress=False)
        accuracies = [row["test_accuracy"] for row in run.rounds]
        tasks = [task for task in run.tasks if task["endpoint"] == sites[0].name]
    accountant = PRVAccountant()
    accountant.history = [(noise, rate, sum(task["steps"] for task in tasks))]
    print(
        f"{count} sites: {accuracies[-1]:.2%} with noise_multiplier {noise:.3f}, in "
        f"{time.perf_counter() - start:.0f} s. Epsilon is {tasks[-1].get('epsilon')} in tasks.csv, "
        f"and {accountant.get_epsilon(DELTA):.4f} by Opacus\n"
        f"  by round: {' '.join(f'{accuracy:.1%}' for accuracy in accuracies)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", default=idx.DEFAULT_FOLDER, help="the folder of IDX files")
    parser.add_argument("--sites", type=int, nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    train, test = load(options.data, "train"), load(options.data, "test")
    with flox.LocalBackend(options.workers) as backend:
        for count in options.sites:
            measure(count, train, test, backend)


if __name__ == "__main__":
    main()
