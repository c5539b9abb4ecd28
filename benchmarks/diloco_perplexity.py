"""DiLoCo against data-parallel training, at equal tokens.

python benchmarks/diloco_perplexity.py [--rounds 100] [--rates RATE ...] [--only parallel|diloco]
    [--outer-rate RATE] [--momentum MOMENTUM]

Four sites run examples/language_model/diloco.py. The other side is a plain loop whose batch holds
the rows of all four sites' batches, so both see the same rows at each step.
They have the same AdamW, schedule and clipping.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

import flox

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "language_model"))
import texts
from diloco import CONFIG, LENGTH, MODEL, OUTER_STEP, SITES, STEPS, make_model, make_trainer

TARGET = 1.03
#: The best that was found for each side.
RATES = {"parallel": [9e-5], "diloco": [6e-5]}


class InOrder(flox.Client):
    """Gives a site's rows as a loader that does not shuffle, which each round continues."""

    def retrieve_local_data(self, config):
        x, _ = super().retrieve_local_data(config)
        return DataLoader([(row, row) for row in torch.tensor(x).long()])


@torch.no_grad()
def perplexity(model, rows):
    batches = torch.tensor(rows).long().split(8)
    return math.exp(sum(model.eval()(b, labels=b).loss * len(b) for b in batches) / len(rows))


def data_parallel(rows, rounds, rate):
    model, steps = make_model().train(), rounds * STEPS
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for batch in torch.tensor(rows).long().split(SITES * CONFIG["batch_size"]):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CONFIG["max_grad_norm"])
        optimizer.step()
        scheduler.step()
    return model


def diloco(outer_step, rows, rounds, rate):
    trainer = make_trainer(rounds * STEPS, rate)
    with tempfile.TemporaryDirectory() as folder:
        sites = [
            texts.make_site(Path(folder, str(n)), rows[n::SITES], rows[:0]) for n in range(SITES)
        ]
        controller = flox.Controller(
            sites,
            trainer,
            client=InOrder(),
            strategy=outer_step,
            config=CONFIG,
            output_dir=Path(folder, "run"),
        )
        run = controller.run(rounds, progress=False)
        assert [task["steps"] for task in run.tasks] == [STEPS] * SITES * rounds
        return trainer.load_model(run)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--rates", type=float, nargs="+", help="of AdamW")
    parser.add_argument("--only", choices=["parallel", "diloco"])
    parser.add_argument("--outer-rate", type=float, default=OUTER_STEP.learning_rate)
    parser.add_argument("--momentum", type=float, default=OUTER_STEP.momentum)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    outer_step = replace(OUTER_STEP, learning_rate=options.outer_rate, momentum=options.momentum)
    sides = {"parallel": data_parallel, "diloco": partial(diloco, outer_step)}

    train, test = texts.mixed_rows(transformers.AutoTokenizer.from_pretrained(MODEL), LENGTH)
    needed = options.rounds * SITES * STEPS * CONFIG["batch_size"]
    print(f"{needed * LENGTH:,} tokens in {needed / len(train):.1f} passes, {test.size:,} held out")
    # A later pass gives each site its own rows again.
    rows = np.resize(train[: len(train) // SITES * SITES], (needed, LENGTH))
    print(f"pretrained: {perplexity(make_model(), test):.2f}")
    best = {}
    for name in [options.only] if options.only else sides:
        for rate in options.rates or RATES[name]:
            score = perplexity(sides[name](rows, options.rounds, rate), test)
            best[name] = min(score, best.get(name, score))
            print(f"{name} at {rate:g}: {score:.2f}", flush=True)
    if not options.only:
        ratio = best["diloco"] / best["parallel"]
        print(f"DiLoCo's best perplexity is {ratio:.3f} times the other's. The target is {TARGET}")


if __name__ == "__main__":
    main()
