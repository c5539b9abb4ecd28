"""The libraries' real loaders, on small files that are placed where a download would put them."""

import bz2
import gzip
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

import flox
from flox.core.errors import DataError, SettingsError
from flox.datasets.builtin.catalog import find_set
from flox.datasets.builtin.loading import load_share

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    def refuse(*arguments, **options):
        raise OSError("no internet")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("SCIKIT_LEARN_DATA", str(tmp_path / "sklearn"))
    monkeypatch.setenv("FLOX_STATE_DIR", str(tmp_path / "state"))


def share(name, index=0, count=1, **config):
    config = {"dataset_name": name, "endpoint_index": index, "endpoint_count": count, **config}
    return load_share(config)


def images(rows, *shape):
    """Random images, and labels that tell which image they belong to."""
    x = RNG.integers(0, 256, (rows, *shape), np.uint8)
    return x, x.reshape(rows, -1)[:, 0] % 10


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def assert_holds(name, split, expected, **config):
    """The share has the `expected` images, scaled to 0 to 1, each with its label."""
    x, y = share(name, split=split, **config)
    assert (x.dtype, y.dtype, x.shape) == (np.float32, np.int64, expected.shape)
    pixels = np.rint(x * 255).astype(np.uint8)
    assert sorted(map(bytes, pixels)) == sorted(map(bytes, expected))
    assert np.array_equal(y, pixels.reshape(len(y), -1)[:, 0] % 10)


def test_shares_are_disjoint_and_cover_the_set():
    from sklearn.datasets import load_digits

    shares = {s: [share("digits", i, 7, split=s) for i in range(7)] for s in ("train", "test")}
    assert {len(y) for _, y in shares["train"]} == {205, 206}
    assert {len(y) for _, y in shares["test"]} == {51, 52}
    assert all(len(set(y)) == 10 for _, y in shares["train"])
    found = [np.c_[x * 16, y] for parts in shares.values() for x, y in parts]
    assert sorted(np.vstack(found).tolist()) == sorted(np.c_[load_digits(return_X_y=True)].tolist())


def test_a_share_is_the_same_in_every_round_and_on_every_machine(tmp_path):
    x, y = share("iris", 1, 3, round=1, seed=1)
    kept = x.copy()
    x[:] = 0
    for elsewhere in ({}, {"path_dir": str(tmp_path / "site")}):
        again = share("iris", 1, 3, round=2, seed=2, **elsewhere)
        assert np.array_equal(again[0], kept) and np.array_equal(again[1], y)
    assert not (tmp_path / "sklearn").exists()


@pytest.mark.parametrize(
    ("name", "features", "labels"),
    [("wine", 13, "int64"), ("breast_cancer", 30, "int64"), ("diabetes", 10, "float32")],
)
def test_the_columns_of_a_table_are_standardized(name, features, labels):
    x, y = share(name)
    assert (x.shape[1], x.dtype, y.dtype) == (features, np.float32, labels)
    assert x.mean(0) == pytest.approx(0, abs=1e-5) and x.std(0) == pytest.approx(1, abs=1e-5)


def test_scikit_learns_downloads(tmp_path):
    (tmp_path / "sklearn" / "covertype").mkdir(parents=True)
    files = {
        "cal_housing_py3.pkz": RNG.random((50, 9)) + 1,
        "covertype/samples_py3": np.c_[RNG.random((70, 53)), np.ones(70)],
        "covertype/targets_py3": np.arange(70) % 7 + 1,
        "olivetti_py3.pkz": images(400, 4096)[0],
    }
    for name, array in files.items():
        joblib.dump(array, tmp_path / "sklearn" / name)
    assert [part.shape for part in share("california_housing")] == [(40, 8), (40,)]
    x, y = share("covtype")
    assert np.isfinite(x).all() and set(y) == set(range(7))
    x, y = share("olivetti_faces", split="test")
    assert (x.shape, x.max()) == ((80, 4096), 1)


class TestKeras:
    @pytest.fixture
    def downloads(self, monkeypatch, tmp_path):
        from keras.src.backend import config
        from keras.src.utils import file_utils

        monkeypatch.setenv("KERAS_HOME", str(tmp_path))
        monkeypatch.setattr(config, "_KERAS_DIR", str(tmp_path))
        # It would take any file but the published one for damaged.
        monkeypatch.setattr(file_utils, "validate_file", lambda *arguments, **options: True)
        (tmp_path / "datasets").mkdir()
        return tmp_path / "datasets"

    def test_mnist_and_its_decoded_copy(self, downloads, monkeypatch):
        (x, y), (test_x, test_y) = images(12, 28, 28), images(5, 28, 28)
        np.savez(downloads / "mnist.npz", x_train=x, y_train=y, x_test=test_x, y_test=test_y)
        with ThreadPoolExecutor(3) as threads:
            shares = list(threads.map(lambda index: share("mnist", index, 3), range(3)))
        assert [len(y) for _, y in shares] == [4, 4, 4]

        (downloads / "mnist.npz").unlink()
        monkeypatch.setitem(sys.modules, "keras", None)
        assert_holds("keras/mnist", "train", x)
        assert_holds("keras/mnist", "test", test_x)

    def test_fashion_mnist(self, downloads):
        (downloads / "fashion-mnist").mkdir()
        x, y = images(6, 28, 28)
        for prefix in ("train", "t10k"):
            for name, array in {"images-idx3": x, "labels-idx1": y}.items():
                path = downloads / "fashion-mnist" / f"{prefix}-{name}-ubyte.gz"
                path.write_bytes(gzip.compress(idx(array)))
        assert_holds("fashion_mnist", "test", x)

    def test_texts_are_cut_or_padded_to_one_length(self, downloads):
        texts, y = np.array([[5, 20_000], list(range(300))], object), np.array([0, 1])
        np.savez(downloads / "imdb.npz", x_train=texts, y_train=y, x_test=texts, y_test=y)
        x, y = share("imdb")
        assert x[y == 0].tolist() == [[0] * 197 + [1, 8, 2]]
        assert x[y == 1].tolist() == [list(range(103, 303))]

    def test_a_failed_download_says_where_the_files_belong(self, downloads):
        with pytest.raises(DataError, match=f"downloaded to {downloads}.*no internet"):
            share("keras/cifar10")


class TestTorchvision:
    @pytest.fixture(autouse=True)
    def datasets(self):
        return pytest.importorskip("torchvision.datasets")

    def test_fashion_mnist(self, tmp_path):
        (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
        splits = {"train": images(6, 28, 28), "t10k": images(4, 28, 28)}
        for prefix, (x, y) in splits.items():
            (raw / f"{prefix}-images-idx3-ubyte").write_bytes(idx(x))
            (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(idx(y))
        assert_holds("FashionMNIST", "train", splits["train"][0][:, None], path_dir=tmp_path)
        assert_holds("FashionMNIST", "test", splits["t10k"][0][:, None], path_dir=tmp_path)

    def test_cifar_has_its_channels_first(self, datasets, monkeypatch, tmp_path):
        monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *arguments: True)
        (folder := tmp_path / "cifar-10-batches-py").mkdir()
        x, y = images(3, 3, 32, 32)
        content = pickle.dumps({"data": x.reshape(3, -1), "labels": y.tolist(), "label_names": []})
        for name in ["test_batch", "batches.meta", *(f"data_batch_{n}" for n in range(1, 6))]:
            (folder / name).write_bytes(content)
        assert_holds("CIFAR10", "test", x, path_dir=tmp_path)

    def test_usps(self, tmp_path):
        line = " ".join(["3", *(f"{column}:1" for column in range(256))])
        for name in ("usps.bz2", "usps.t.bz2"):
            (tmp_path / name).write_bytes(bz2.compress(line.encode()))
        x, y = share("USPS", path_dir=tmp_path)
        assert (x.shape, x.min(), y.tolist()) == ((1, 1, 16, 16), 1, [2])


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("mnist", "keras/mnist"),
        ("MNIST", "torchvision/MNIST"),
        ("Fashion-MNIST", "keras/fashion_mnist"),
        ("torchvision/fashion_mnist", "torchvision/FashionMNIST"),
        ("california_housing", "sklearn/california_housing"),
        ("scikit-learn/Iris", "sklearn/iris"),
    ],
)
def test_a_name_means_one_set_whatever_is_installed(name, meant):
    assert str(find_set(name)) == meant


@pytest.mark.parametrize(
    ("name", "message"),
    [(None, "must name a data set"), ("digitz", "'digits'"), ("keras/iris", "sklearn/iris")],
)
def test_a_wrong_name(name, message):
    with pytest.raises(SettingsError, match=message):
        share(name)


def test_a_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(DataError, match=r"pip install torchvision.*'keras/mnist'"):
        share("MNIST")


def test_too_many_endpoints():
    with pytest.raises(DataError, match="4 test rows, too few for 5 endpoints"):
        share("linnerud", count=5, split="test")


def test_a_damaged_copy(tmp_path):
    share("iris", path_dir=tmp_path)
    next(tmp_path.rglob("x_train.npy")).write_bytes(b"")
    with pytest.raises(DataError, match="Delete that folder"):
        share("iris", path_dir=tmp_path)


def test_a_federation_needs_no_files(federate):
    config = {"data_source": "framework", "dataset_name": "digits", "evaluate": True, "epochs": 3}
    trainer = flox.trainers.MLPTrainer([64, 10])
    run = federate(trainer, "abc", config=config).run(4, progress=False)
    assert run.rounds[-1]["eval_samples_count"] == 359
    assert run.rounds[-1]["eval_accuracy"] > 0.85
