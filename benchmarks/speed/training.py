"""A PyTorch CNN on Fashion-MNIST over 10 endpoints, against its steps in two bare processes."""

import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import flox

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "fashion_mnist"))
import idx
from torch_cnn import CNN, momentum_sgd

ENDPOINTS, WORKERS, BATCH_SIZE, TURNS = 10, 2, 64, 16


def bare_epoch(site):
    """Returns its steps."""
    torch.set_num_threads(1)
    x, y = (torch.from_numpy(np.load(site / f"{part}_train.npy")) for part in "xy")
    model = CNN()
    optimizer = momentum_sgd(model.parameters())
    batches = torch.randperm(len(x)).split(BATCH_SIZE)
    for rows in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[rows].float()), y[rows].long()).backward()
        optimizer.step()
    return len(batches)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        flox.LocalBackend(WORKERS) as backend,
        multiprocessing.get_context("spawn").Pool(WORKERS) as pool,
    ):
        sites = flox.datasets.split(*idx.load(), Path(folder, "data"), endpoints=ENDPOINTS)
        controller = flox.Controller(
            [flox.Endpoint(site.name, backend=backend, path_dir=site) for site in sites],
            flox.trainers.TorchTrainer(CNN, optimizer_fn=momentum_sgd),
            config={"batch_size": BATCH_SIZE},
            output_dir=Path(folder, "run"),
        )
        bare = []
        for turn in range(1, TURNS + 1):
            run = controller.run(turn, progress=False)
            start = time.perf_counter()
            steps = sum(pool.map(bare_epoch, sites, chunksize=1))
            bare.append(time.perf_counter() - start)
            if steps != sum(task["steps"] for task in run.tasks[-ENDPOINTS:]):
                sys.exit("the two sides took different numbers of steps")
        rounds = [row["round_seconds"] for row in run.rounds[1:]]
    ours, theirs = statistics.mean(rounds), statistics.mean(bare[1:])
    # A shared machine's speed changes from turn to turn, so say how sure the figure is.
    gaps = [(one - other) / theirs for one, other in zip(rounds, bare[1:], strict=True)]
    error = statistics.stdev(gaps) / len(gaps) ** 0.5
    figure = f"{ours:.2f} s against {theirs:.2f} s: {ours / theirs - 1:+.1%} ± {error:.1%}"
    print(f"| A CNN at 10 endpoints: a round, against two bare processes | {figure} |")


if __name__ == "__main__":
    main()
