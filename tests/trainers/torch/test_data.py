"""The forms that data and batches may take."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset, TensorDataset

import flox
from flox.core.disclosure import withholding
from flox.datasets.rows import draw_rows
from flox.trainers import TorchTrainer
from tests.trainers.contract import CLASSES, FEATURES, ROWS, bits, blobs

X, Y = blobs()
X = np.round(np.abs(X) * 4)  # Whole numbers, which every dtype below holds exactly.
DATASET = TensorDataset(torch.tensor(X), torch.tensor(Y))
TRAINER = TorchTrainer(lambda: nn.Linear(FEATURES, CLASSES))


def fit(data, trainer=TRAINER, **config):
    return trainer.fit(trainer.initial_weights(0), data, {"batch_size": 16, "threads": 1, **config})


def check(data, trainer=TRAINER):
    trainer.check_data(trainer.initial_weights(0), data, {"threads": 1})


def spoilt(array, value):
    array = array.astype(type(value))
    array[-1] = value
    return array


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


FORMS = {
    "bytes": (X.astype(np.uint8), Y.astype(np.uint8)),
    "doubles": (X.astype(np.float64), Y.astype(np.float64)),
    "big-endian": (X.astype(">f4"), Y.astype(">i4")),
    "fortran": (np.asfortranarray(X), Y[:, None]),
    "lists": (X.tolist(), Y.tolist()),
    "tensors": [torch.tensor(X), torch.tensor(Y)],
    "named": ({"input": X}, Y),
    "dict": {"image": X, "label": Y},
    "dataset": DATASET,
    "subset": Subset(DATASET, range(ROWS)),
    "samples": [(x.astype(np.float64), int(y)) for x, y in zip(X, Y, strict=True)],
    "records": [{"input": x, "labels": y} for x, y in DATASET],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_rows_gives_the_same_bits(form):
    check(FORMS[form])
    assert bits(fit(FORMS[form], epochs=2).weights) == bits(fit((X, Y), epochs=2).weights)


def test_one_hot_labels():
    one_hot = fit((X, np.eye(CLASSES, dtype=np.uint8)[Y]))
    assert one_hot.metrics == pytest.approx(fit((X, Y)).metrics, rel=1e-5)


def test_num_samples_draws_from_a_dataset():
    assert fit(draw_rows(DATASET, 20, seed=0)).samples_count == 20


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class TakesADict(nn.Linear):
    def forward(self, parts):
        return super().forward(torch.cat([parts["left"], parts["right"]], 1))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (TwoInputs, ({"right": X[:, 3:], "left": X[:, :3]}, Y)),
        (TakesADict, ({"right": X[:, 3:], "left": X[:, :3]}, Y)),
        (TwoInputs, TensorDataset(*map(torch.tensor, (X[:, :3], X[:, 3:], Y)))),
    ],
)
def test_several_inputs(model, data):
    trainer = TorchTrainer(lambda: model(FEATURES, CLASSES))
    assert bits(fit(data, trainer).weights) == bits(fit((X, Y)).weights)


def test_a_mapped_file_is_never_copied_whole(tmp_path):
    shape = (10_000, 800)
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, shape).flush()
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), np.arange(shape[0]) % 2
    trainer = TorchTrainer(lambda: nn.Linear(shape[1], 2))
    check(data, trainer)  # Imports are not to be counted.
    tracemalloc.start()
    try:
        check(data, trainer)
        weights = fit(data, trainer, batch_size=500).weights
        trainer.evaluate(weights, data, {"batch_size": 500, "threads": 1})
        assert tracemalloc.get_traced_memory()[1] < data[0].nbytes / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "config", "steps", "rows"),
    [
        (Stream(DATASET), {"epochs": 2}, 8, ROWS),
        (Stream(DATASET), {"local_steps": 9}, 9, ROWS),
        (Stream(itertools.cycle(DATASET)), {"local_steps": 5}, 5, 80),
        (DataLoader(DATASET, 10), {"batch_size": None}, 5, ROWS),
        (DataLoader(DATASET, 10), {"local_steps": 1}, 1, ROWS),
        (DataLoader(DATASET, 10, sampler=range(20)), {}, 2, 20),
        (DataLoader(DATASET, 10, drop_last=True), {}, 3, ROWS),
        (DataLoader(Stream(DATASET), 10), {}, 4, ROWS),
        (DataLoader(DATASET, batch_sampler=BatchSampler(range(ROWS), 10, False)), {}, 5, ROWS),
        (DataLoader([DATASET[:30], DATASET[30:]], batch_size=None), {"epochs": 2}, 4, ROWS),
    ],
)
def test_steps_and_rows_of_streams_and_loaders(data, config, steps, rows):
    update = fit(data, **config)
    assert (update.steps, update.samples_count) == (steps, rows)


def test_evaluation_drops_no_last_batch():
    weights, loader = TRAINER.initial_weights(0), DataLoader(DATASET, 16, drop_last=True)
    assert (
        TRAINER.evaluate(weights, loader, {}).counts == TRAINER.evaluate(weights, (X, Y), {}).counts
    )


def test_a_stream_that_cannot_start_again_is_an_error_and_no_hang():
    with pytest.raises(flox.FloxError, match="ran out after one pass"):
        fit(Stream(iter(DATASET)), local_steps=100)


@pytest.mark.parametrize("action", [fit, check])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (X, "the data must be a pair of arrays"),
        (None, "not NoneType"),
        ((X, Y, Y), "not a tuple of 3"),
        ((X, Y[1:]), "different lengths"),
        (({"a": X, "b": X[1:]}, Y), "equally many rows"),
        ((X[:0], Y[:0]), "no rows"),
        ([], "no rows"),
        (Stream([]), "no rows"),
        (DataLoader(Subset(DATASET, [0]), 16, drop_last=True), "fewer rows than one batch"),
        ((X, Y.astype(str)), "holds strings"),
        ((X, Y + 0.5), "continuous values"),
        ((X, spoilt(Y, -1)), "a label is outside the model's 3 classes"),
        ((X, spoilt(Y, np.nan)), "NaN"),
        ((X, np.ones((ROWS, CLASSES))), "must add up to 1"),
        ((X, np.ones((ROWS, 2))), r"shaped \[\d+, 2\] does not fit outputs"),
        ((spoilt(X, np.nan), Y), "the data holds NaN or infinity"),
        ((spoilt(X, 1e300), Y), "the data holds NaN or infinity"),
        (TensorDataset(torch.tensor(X)), "a batch has no labels"),
    ],
)
def test_bad_data_is_named(action, data, message):
    with pytest.raises(flox.FloxError, match=message):
        action(data)


def test_check_data_gives_the_shapes_that_the_model_fails_on():
    with pytest.raises(flox.FloxError, match=r"fails on a batch of float32\[32, 7\], int64\[32\]"):
        check((X[:, 1:], Y))


def test_check_data_finds_a_token_beyond_the_vocabulary():
    with pytest.raises(flox.FloxError, match="outside the embedding, which has rows 0 to 4"):
        check((spoilt(Y, 5), Y), TorchTrainer(lambda: nn.Embedding(5, CLASSES)))


def test_an_embedding_with_a_forward_of_its_own_may_take_any_number():
    class Hashed(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % 5)

    assert fit((Y + 100, Y), TorchTrainer(lambda: Hashed(5, CLASSES))).samples_count == len(Y)


@pytest.mark.parametrize(
    ("batches", "config"),
    [
        (torch.utils.data.BatchSampler(range(20), 8, drop_last=False), {"local_steps": 1}),
        ([range(12), range(30, 38)], {}),
    ],
)
def test_only_the_rows_of_a_batch_sampler_count(batches, config):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    trainer = TorchTrainer(lambda: nn.Linear(FEATURES, CLASSES))
    weights, loader = trainer.initial_weights(0), DataLoader(dataset, batch_sampler=batches)
    assert trainer.fit(weights, loader, config).samples_count == 20
    assert trainer.evaluate(weights, loader, {}).samples_count == 20


def test_nan_is_fine_for_a_model_that_takes_it():
    class Imputing(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    update = fit((spoilt(X, np.nan), Y), TorchTrainer(lambda: Imputing(FEATURES, CLASSES)))
    assert np.isfinite(update.metrics["loss"])


@pytest.mark.parametrize(
    "x",
    [
        np.zeros(2, [("hiv_status", "f4")]),
        {"hiv_status": np.array(["a", "b"])},
        {"hiv_status": np.zeros(2), "age": np.zeros(3)},
    ],
)
def test_another_party_is_not_told_the_names_of_arrays_or_fields(x):
    trainer = TorchTrainer(lambda: nn.Linear(1, 2))
    with withholding(), pytest.raises(flox.FloxError) as caught:
        trainer.fit(trainer.initial_weights(0), (x, np.arange(2)), {})
    assert "hiv_status" not in str(caught.value)
