import contextlib
import importlib
from pathlib import Path

import pytest
import torch
import transformers

from tests.rigs.requirements import require

EXAMPLE = Path(__file__).parents[2] / "examples" / "deidentify"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    return importlib.import_module


@pytest.fixture
def tokenizer(load):
    name, found = load("deidentify").MODEL, None
    with contextlib.suppress(OSError):
        transformers.utils.cached_file(name, "model.safetensors")
        found = transformers.AutoTokenizer.from_pretrained(name)
    require(found is not None, f"{name} from the Hugging Face Hub")
    return found


def test_only_whole_entities_of_the_right_kind_count(load):
    entities = load("entities")
    true = "B-NAME I-NAME - O B-DATE I-DATE B-DATE O B-PLACE O"
    said = "B-NAME I-NAME B-DATE O B-DATE O B-DATE O B-NAME I-PHONE"

    def numbers(text):
        labels = entities.LABELS
        return torch.tensor([[labels.index(w) if w in labels else -100 for w in text.split()]])

    logits = torch.nn.functional.one_hot(numbers(said), len(entities.LABELS))
    assert entities.count_entities(logits, numbers(true)) == {
        "true_positives": 2,
        "false_positives": 3,
        "false_negatives": 2,
    }


def test_the_labels_give_back_the_identifiers(load, tokenizer):
    entities, notes = load("entities"), load("notes")
    for site in notes.TEMPLATES:
        written = notes.write_notes(site, "train", 30)
        for note, labels in zip(written, entities.encode(written, tokenizer)[1], strict=True):
            found = sorted(entities.entities(labels[labels != -100].tolist()))
            assert [kind for *_, kind in found] == [kind for *_, kind in note.spans]


def test_three_sites_train_the_top_of_distilbert(load, tokenizer, tmp_path):
    options = ["--notes=32", "--rounds=1", "--no-isolate", f"--output-dir={tmp_path / 'run'}"]
    run = load("deidentify").main(options)
    (row,) = run.rounds
    assert (row["participants"], row["eval_samples_count"]) == (3, 96)
    assert min(row["eval_precision"], row["eval_recall"]) > 0
    assert row["eval_f1"] == pytest.approx(2 / (1 / row["eval_precision"] + 1 / row["eval_recall"]))
    assert not any("embeddings" in name for name in run.weights)
