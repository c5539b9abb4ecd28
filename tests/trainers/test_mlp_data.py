"""`MLPTrainer` on data as people save it."""

import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

from flox.core.errors import ArrayError, DataError
from flox.datasets.reading import load_arrays
from flox.trainers import MLPTrainer, arrays

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
X = RNG.integers(2, size=(70, 12)).astype(np.float32)  # Every dtype can hold 0 and 1.
Y = RNG.integers(3, size=70)
CLASSIFIER = MLPTrainer([12, 8, 3])
REGRESSOR = MLPTrainer([12, 8, 1], task="regression")
DTYPES = ["?", "i1", "u1", "i2", ">u2", "i4", ">i8", "u8", "f2", ">f4", "f8", ">f8", "g"]


def outcome(x, y, trainer=CLASSIFIER):
    update = trainer.fit(trainer.initial_weights(0), (x, y), {"epochs": 2})
    scores = trainer.evaluate(update.weights, (x, y), {})
    return [array.tobytes() for array in update.weights.values()], update.metrics, scores


def through_files(folder, x, y):
    np.save(folder / "x_train.npy", x)
    np.save(folder / "y_train.npy", y)
    data = load_arrays(folder, "x_train.npy", "y_train.npy", split="train")
    return data.x, data.y


def with_value(array, index, value):
    changed = array.astype(np.float64)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    "x",
    [
        *(X.astype(dtype) for dtype in DTYPES),
        np.asfortranarray(X),
        X.reshape(70, 3, 4),
        np.asfortranarray(X.reshape(70, 2, 2, 3).astype(">f8")),
    ],
)
def test_every_form_of_features_gives_the_same_bits(tmp_path, x):
    assert outcome(*through_files(tmp_path, x, Y)) == outcome(X, Y)


@pytest.mark.parametrize(
    "y",
    [
        *(Y.astype(dtype) for dtype in DTYPES[1:]),
        *(np.eye(3, dtype=dtype)[Y] for dtype in DTYPES),
        Y[:, None],
        Y[:, None].astype(">f4"),
        np.asfortranarray(np.eye(3)[Y]),
    ],
)
def test_every_form_of_labels_gives_the_same_bits(tmp_path, y):
    assert outcome(*through_files(tmp_path, X, y)) == outcome(X, Y)


def test_bool_labels_are_two_classes():
    assert outcome(X, Y > 0) == outcome(X, np.minimum(Y, 1))


@pytest.mark.parametrize("y", [Y, Y[:, None], Y.astype(">f8"), Y.tolist()])
def test_every_form_of_targets_gives_the_same_bits(y):
    assert outcome(X, y, REGRESSOR) == outcome(X, Y.astype(np.float32), REGRESSOR)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        lambda array: array.astype(object),
        lambda array: array.astype(ml_dtypes.bfloat16),
        lambda array: np.repeat(array, 2, axis=0)[::2],
    ],
)
def test_data_in_memory_gives_the_same_bits(convert):
    assert outcome(convert(X), convert(Y)) == outcome(X, Y)


FAULTS = [
    (with_value(X, (9, 2), np.nan), Y, "x", "holds NaN", "row 9, column 2 is nan"),
    (with_value(X, (69, 0), -np.inf), Y, "x", "holds infinity", "row 69, column 0 is -inf"),
    (with_value(X, (0, 5), 1e39), Y, "x", "too large for float32", "row 0, column 5 is 1e+39"),
    (X[:, :11], Y, "x", "11 features a row (shape (70, 11)); the model has 12", ""),
    (X.astype(str), Y, "x", "they are strings", ""),
    (X.astype(complex), Y, "x", "dtype complex128", ""),
    ({"ids": X, "mask": X}, Y, "x", "dict of arrays (keys: ids, mask)", ""),
    (X[:0], Y[:0], "x", "no rows", ""),
    (X, None, "y", "not a single NoneType", ""),
    (X, Y[:-1], "y", "x has 70 rows, but y has 69", ""),
    (X, with_value(Y, 4, 77), "y", "outside the model's 3 classes, 0 to 2", "row 4 is 77.0"),
    (X, with_value(Y, 4, 1e30), "y", "outside the model's", "row 4 is 1e+30"),
    (X, with_value(Y, 4, -1).astype(int), "y", "outside the model's", "row 4 is -1"),
    (X[:3], [1, 3, 2], "y", "count from 1, subtract 1", "row 1 is 3"),
    (X, with_value(Y, 4, 1.5), "y", "continuous values", "row 4 is 1.5"),
    (X, with_value(Y, 4, np.nan), "y", "NaN", "row 4 is nan"),
    (X[:2], ["sick", "well"], "y", "the labels are strings", "row 0 is 'sick'"),
    (X, np.eye(4)[Y], "y", "one-hot labels with 4 columns", ""),
    (X, with_value(np.eye(3)[Y], 6, [1, 1, 0]), "y", "must be one-hot", "first in row 6"),
    (X, with_value(np.eye(3)[Y], 6, [1, 0.5, 0]), "y", "must be one-hot", "first in row 6"),
    (X, np.zeros((70, 2, 2)), "y", "not (70, 2, 2)", ""),
]


@pytest.mark.parametrize("method", ["fit", "evaluate", "check_data"])
@pytest.mark.parametrize(("x", "y", "part", "cause", "example"), FAULTS)
def test_a_fault_names_its_part_and_cause(method, x, y, part, cause, example):
    with pytest.raises(ArrayError) as caught:
        getattr(CLASSIFIER, method)(CLASSIFIER.initial_weights(0), (x, y), {"local_steps": 1})
    assert (caught.value.part, caught.value.example) == (part, example)
    assert cause in caught.value.cause


@pytest.mark.parametrize(("y", "value"), [(["sick", "well"], "sick"), ([0, 77], "77")])
def test_values_are_quoted_only_in_the_example(y, value):
    with pytest.raises(ArrayError) as caught:
        CLASSIFIER.check_data({}, (X[:2], y), {})
    assert value in str(caught.value)
    assert value not in caught.value.describe("y", with_example=False)


@pytest.mark.parametrize("method", ["fit", "evaluate", "check_data"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((with_value(X, (41, 3), np.nan), Y), r"x: it holds NaN \(row 41, column 3"),
        ((X, with_value(Y, 41, np.inf)), r"y: it holds infinity \(row 41, column 0"),
    ],
)
def test_a_file_too_large_to_check_ahead_is_checked_as_it_is_read(
    monkeypatch, method, data, message
):
    monkeypatch.setattr(arrays, "_CHECK_AHEAD_BYTES", 0)
    with pytest.raises(ArrayError, match=message):
        getattr(REGRESSOR, method)(REGRESSOR.initial_weights(0), data, {})


def test_data_that_is_no_pair():
    with pytest.raises(DataError, match=r"a pair \(x, y\), not a tuple of 3"):
        CLASSIFIER.check_data({}, (X, Y, Y), {})


@pytest.mark.parametrize("batch_size", [64, 10**9])
@pytest.mark.parametrize(("dtype", "fortran_order"), [("f4", False), (">f4", True)])
def test_x_is_never_copied_whole(tmp_path, batch_size, dtype, fortran_order):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (16_000, 25, 40), fortran_order)
    data, trainer = (x, np.arange(len(x)) % 2), MLPTrainer([1000, 2])
    weights = trainer.initial_weights(0)
    tracemalloc.start()
    try:
        for method in (trainer.check_data, trainer.fit, trainer.evaluate):
            method(weights, data, {"batch_size": batch_size})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 6


TRAIN_IN_LITTLE_MEMORY = """
import resource, sys
from flox.datasets.reading import load_arrays
from flox.trainers import MLPTrainer

resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
data = load_arrays(sys.argv[1], "x_train.npy", "y_train.npy", split="train")
trainer = MLPTrainer([4096, 2])
update = trainer.fit(trainer.initial_weights(0), (data.x, data.y), {"local_steps": 5})
print(update.samples_count, update.steps, data.x.flags.writeable)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings in RLIMIT_DATA")
def test_trains_on_a_file_larger_than_memory(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # Each thread's buffer counts as memory.
    np.lib.format.open_memmap(tmp_path / "x_train.npy", "w+", "f4", (65_536, 4096))  # Sparse 1 GiB.
    np.save(tmp_path / "y_train.npy", np.arange(65_536) % 2)
    command = [sys.executable, "-c", TRAIN_IN_LITTLE_MEMORY, str(tmp_path)]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert output.split() == ["65536", "5", "False"]
