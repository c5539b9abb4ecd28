"""Three sites fine-tune DistilBERT to find identifiers in their notes, which stay where they are.

pip install ".[torch]" transformers
python examples/deidentify/deidentify.py [--notes 96] [--rounds 3] [--no-isolate]

The notes come from a few templates, so the scores say nothing about real clinical text.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from entities import LABELS, count_entities, encode
from notes import TEMPLATES, write_notes

import flox

MODEL = "distilbert/distilbert-base-uncased"
TRAINED_LAYERS = 2


def tagger(source: str) -> torch.nn.Module:
    """DistilBERT with a new head. All but its top layers are frozen, and so need not travel."""
    transformers.logging.set_verbosity_error()  # It would report the new head in every task.
    transformers.logging.disable_progress_bar()
    model = transformers.DistilBertForTokenClassification.from_pretrained(
        source, num_labels=len(LABELS)
    )
    model.distilbert.requires_grad_(False)
    model.distilbert.transformer.layer[-TRAINED_LAYERS:].requires_grad_(True)
    return model


def make_site(folder: Path, tokenizer: object, notes: int) -> flox.Endpoint:
    """Write what a real site would have prepared from its own notes."""
    folder.mkdir()
    for split in ("train", "test"):
        inputs, labels = encode(write_notes(folder.name, split, notes), tokenizer)
        np.savez(folder / f"x_{split}.npz", **inputs)
        np.save(folder / f"y_{split}.npy", labels)
    return flox.Endpoint(folder.name, path_dir=folder)


def main(arguments: Sequence[str] | None = None) -> flox.Run:
    parser = argparse.ArgumentParser(description="Train a tagger of identifiers at three sites.")
    parser.add_argument("--model", default=MODEL, help="a DistilBERT's name or folder")
    parser.add_argument("--notes", type=int, default=96, help="for each site and split")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--isolate",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="a process for each task, which is slower but leaves no memory in use",
    )
    parser.add_argument("--output-dir")
    options = parser.parse_args(arguments)

    trainer = flox.trainers.TorchTrainer(
        partial(tagger, options.model),
        optimizer_fn=partial(torch.optim.AdamW, lr=5e-4),
        counts_fn=count_entities,
        share_frozen=False,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder:
        run = flox.Controller(
            [make_site(Path(folder, site), tokenizer, options.notes) for site in TEMPLATES],
            trainer,
            config={"batch_size": 8, "isolate": options.isolate, "evaluate": True},
            output_dir=options.output_dir,
        ).run(options.rounds, rounds_per_eval=options.rounds)

    scores = (
        f"{name} {run.rounds[-1][f'eval_{name}']:.3f}" for name in ("precision", "recall", "f1")
    )
    print("Whole entities, at all sites:", ", ".join(scores))
    return run


if __name__ == "__main__":
    main()
