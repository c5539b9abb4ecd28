import copy
import importlib
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import flox
from tests.rigs.language_model import smallest_language_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model"


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Import an example, whose tasks then run in a thread: the libraries load only once."""
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(1) as thread:
        backend = flox.ExecutorBackend(thread)
        monkeypatch.setattr("flox.controller.roster.LocalBackend", lambda: backend)
        yield importlib.import_module


@torch.no_grad()
def perplexity(model, rows):
    rows = torch.tensor(rows).long()
    return math.exp(model.eval()(rows, labels=rows).loss)


def test_the_built_in_texts_are_long_and_repeat_no_paragraph(load):
    found = load("texts").read_texts()
    assert len(found) == 3 and min(map(len, found.values())) > 200_000
    assert len(set(lines := found["manual"].splitlines())) == len(lines)


def test_lora_ends_in_a_folder_that_gives_the_runs_perplexity(load, monkeypatch):
    texts, source = load("texts"), smallest_language_model()
    monkeypatch.setattr(texts, "CHARACTERS", 8000)
    options = [f"--model={source}", "--rounds=2", "--steps=2", "--test-rows=4"]
    run = load("lora").main(options)

    tokenizer = transformers.AutoTokenizer.from_pretrained("fine-tuned")
    held_out = [texts.as_rows(tokenizer.encode(t), 64)[1] for t in texts.read_texts().values()]
    held_out = np.concatenate([rows[:: math.ceil(len(rows) / 4)] for rows in held_out])
    before, after = (
        perplexity(transformers.AutoModelForCausalLM.from_pretrained(s, dtype="float32"), held_out)
        for s in (source, "fine-tuned")
    )
    row = run.rounds[-1]
    assert after == pytest.approx(row["eval_perplexity"], rel=1e-3) and after < 0.97 * before
    assert row["participants"] == 3 and 0 < row["lora_error"] < row["lora_plain_error"]
    assert all("lora_" in name or name == "flox.frozen_digest" for name in run.weights)


def test_diloco_is_short_and_equals_the_papers_loop(load, monkeypatch):
    assert len((EXAMPLE / "diloco.py").read_text().splitlines()) < 40
    diloco, texts, source = load("diloco"), load("texts"), smallest_language_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    Path("own.txt").write_text(tokenizer.decode(tokenizer.encode(diloco.texts.__doc__ * 9)[:330]))
    monkeypatch.setattr(diloco, "MODEL", source)
    monkeypatch.setattr(diloco, "SITES", 2)
    monkeypatch.setattr(diloco, "STEPS", 1)
    # A batch is all of a site's rows, so the loop below need not know their order.
    monkeypatch.setattr(diloco, "CONFIG", diloco.CONFIG | {"local_steps": 1, "batch_size": 8})
    # In float32, Adam turns this model's rounding errors into percents of perplexity.
    pretrained = diloco.make_model
    monkeypatch.setattr(diloco, "make_model", lambda: pretrained().double())
    run = diloco.main(["own.txt"], rounds=3)

    train, test = texts.mixed_rows(tokenizer, diloco.LENGTH, ["own.txt"])
    model, trainer, step = diloco.make_model(), diloco.make_trainer(3), diloco.OUTER_STEP
    before, sites = perplexity(model, test), [copy.deepcopy(model).train() for _ in range(2)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    outer = torch.optim.SGD(trained, step.learning_rate, step.momentum, nesterov=True)
    inner = [trainer.optimizer_fn(site.parameters()) for site in sites]
    schedules = list(map(trainer.scheduler_fn, inner))
    for _ in range(3):
        outer.zero_grad(set_to_none=False)
        for n, site in enumerate(sites):
            site.load_state_dict(model.state_dict())
            site.zero_grad()
            site(rows := torch.tensor(train[n::2]).long(), labels=rows).loss.backward()
            torch.nn.utils.clip_grad_norm_(site.parameters(), 1.0)
            inner[n].step()
            schedules[n].step()
            for shared, own in zip(model.parameters(), site.parameters(), strict=True):
                change = (shared - own).detach() * len(rows) / len(train)
                shared.grad = change + (0 if shared.grad is None else shared.grad)
        outer.step()
    after = run.rounds[-1]["test_perplexity"]
    assert after == pytest.approx(perplexity(model, test), rel=1e-4) and after < 0.8 * before
