"""The CPU time and memory that the controller's arithmetic takes in a round.

    python benchmarks/arithmetic.py [--megabytes 40] [--against OTHER_CHECKOUT] [CASE ...]

A case is strategy,dtype,endpoints,steps. A round checks each update, folds it in, and steps. With
`--against`, the two checkouts take turns, so that a busy machine slows both alike.
"""

import argparse
import os
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np

TENSORS = 20
ROUNDS = 5
OTHERS = ["FedAdam", "FedAvgM", "Scaffold", "FedNova", "Median", "TrimmedMean"]
CASES = [
    *(
        f"FedAvg,{dtype},{endpoints},{steps}"
        for dtype in ("float32", "bfloat16", "float16")
        for steps in ("usual", "tiny")
        for endpoints in (2, 8, 64)
    ),
    *(f"{strategy},float32,8,usual" for strategy in OTHERS),
]


def rounds(case, megabytes):
    """Plays a round, and yields its CPU seconds. Each starts from the state of the one before."""
    import ml_dtypes

    from flox import strategies
    from flox.client.operations.train import Train
    from flox.core.weights import with_extras
    from flox.strategies.server_step import ServerStep

    name, dtype, endpoints, steps = case.split(",")
    strategy = getattr(strategies, name)()
    if not isinstance(strategy, strategies.FedAvg):
        strategy = strategies.FedAvg(aggregator=strategy)
    size = int(megabytes * 1e6) // np.dtype(dtype).itemsize // TENSORS
    rng = np.random.default_rng(0)
    start = 0.02 * rng.standard_normal(size, np.float32)
    # A tiny step is about one unit in the last place.
    scale = 1e-3 if steps == "usual" else np.abs(start) * float(ml_dtypes.finfo(dtype).eps)

    def tensors(values):
        return {str(index): values.astype(dtype) for index in range(TENSORS)}

    model, state = tensors(start), {}
    ends = [tensors(start + scale * rng.standard_normal(size, np.float32)) for _ in range(3)]
    extras = tensors(start) if name == "Scaffold" else {}
    while True:
        began = time.process_time()
        step = ServerStep(strategy, 2, model, state, set())
        step.begin(strategy.fold_type, selected=int(endpoints))
        for index in range(int(endpoints)):
            result = {"samples_count": 100 + 37 * index % 90, "steps": 10 + index % 3}
            update = Train().accept(result, with_extras(ends[index % 3], extras), model)
            step.add(str(index), update, model, 0)
        state = step.result()[1]
        del step
        yield time.process_time() - began


def serve(megabytes):
    """Answers a case with a new run, "time" with a round's seconds, and "peak" with its bytes."""
    run = None
    for line in map(str.strip, sys.stdin):
        if line == "peak":
            tracemalloc.start()
            next(run)
            print(tracemalloc.get_traced_memory()[1], flush=True)
            tracemalloc.stop()
        else:
            run = run if line == "time" else rounds(line, megabytes)
            print(next(run), flush=True)


def ask(side, line):
    print(line, file=side.stdin, flush=True)
    return float(side.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--megabytes", type=float, default=40)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.megabytes)
        return
    # Each checkout runs its own copy of this script, which knows its internals.
    command = [
        sys.executable,
        "benchmarks/arithmetic.py",
        "--serve",
        f"--megabytes={options.megabytes}",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    sides = [
        subprocess.Popen(command, cwd=checkout, env=os.environ | {"PYTHONPATH": "."}, **pipes)
        for checkout in filter(None, [options.against, Path(__file__).parents[1]])
    ]
    print("The least CPU time of a round, and the most that it allocates; this checkout is last")
    for case in options.cases:
        turns = [[ask(side, line) for side in sides] for line in [case, *["time"] * ROUNDS]]
        seconds = np.min(turns[1:], axis=0)
        cells = [
            f"{1e3 * least:9.2f} ms {ask(side, 'peak') / 1e6:5.0f} MB"
            for side, least in zip(sides, seconds, strict=True)
        ]
        ratio = f"{seconds[-1] / seconds[0]:6.2f}x" if options.against else ""
        print(f"{case:28}", *cells, ratio, flush=True)
    for side in sides:
        side.communicate()


if __name__ == "__main__":
    main()
