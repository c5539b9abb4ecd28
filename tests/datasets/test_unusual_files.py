"""Sparse matrices, files that claim too much, and what a message may tell another party."""

import io
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from scipy import sparse

from flox.core.disclosure import withholding
from flox.core.errors import DataError
from flox.datasets import split
from flox.datasets.arrays import as_rows
from flox.datasets.partitions import partition
from flox.datasets.rows import draw_rows
from flox.trainers import MLPTrainer
from tests.datasets.test_reading import X, Y, load, refusal


@pytest.fixture
def site(tmp_path):
    np.save(tmp_path / "y_train.npy", Y)
    return tmp_path


def header(shape, descr="<f4"):
    file = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


class TestSparse:
    @pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
    @pytest.mark.parametrize("make", [sparse.csr_matrix, sparse.csr_array])
    def test_every_format_is_read_by_rows(self, site, make, kind):
        sparse.save_npz(site / "x_train.npz", make(X).asformat(kind))
        np.testing.assert_array_equal(load(site).x[[1, 4]].toarray(), X[[1, 4]])

    def test_it_trains_as_the_dense_rows_do(self):
        trainer = MLPTrainer([4, 3])
        dense, thin = (
            trainer.fit(trainer.initial_weights(0), draw_rows((x, Y), 4, seed=0), {}).weights
            for x in (X, sparse.coo_matrix(X))
        )
        np.testing.assert_equal(thin, dense)
        with pytest.raises(DataError, match=r"NaN \(row 5, column 3"):
            trainer.check_data({}, (sparse.csr_matrix(np.where(X == 23, np.nan, X)), Y), {})

    def test_it_is_split_as_the_dense_rows_are(self, tmp_path):
        dense = split(X, Y, tmp_path / "dense", endpoints=2)
        thin = split(sparse.coo_matrix(X), Y, tmp_path / "thin", endpoints=2)
        for ours, theirs in zip(map(load, thin), map(load, dense), strict=True):
            np.testing.assert_equal((ours.x.toarray(), ours.y), (theirs.x, theirs.y))

    def test_what_is_wrong_is_named(self, site):
        path = site / "x_train.npz"
        broken = sparse.csr_matrix(X)
        broken.indices[0] = 99
        sparse.save_npz(path, broken)
        assert f"{path} holds a damaged SciPy sparse matrix" in refusal(site)
        sparse.save_npz(path, sparse.coo_matrix((10**11, 4)))
        assert f"{path} has 100000000000 rows" in refusal(site)
        sparse.save_npz(path, sparse.csr_matrix(X))
        assert f"{path} holds a SciPy sparse matrix" in refusal(site, path, path)
        (site / "y_train.npy").unlink()
        assert "y_train.npy does not exist" in refusal(site)
        with pytest.raises(DataError, match="sparse matrix, but a dense array is needed"):
            as_rows(sparse.csr_matrix(X), "x")


class TestClaims:
    def refusal_in_little_memory(self, site):
        tracemalloc.start()
        try:
            message = refusal(site)
            assert tracemalloc.get_traced_memory()[1] < 2e6
        finally:
            tracemalloc.stop()
        assert str(site) in message
        return message

    def test_a_header_of_4_gb_in_13_bytes(self, site):
        (site / "x_train.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{")
        assert "header of 4,294,967,295 bytes" in self.refusal_in_little_memory(site)

    @pytest.mark.parametrize(
        ("compression", "cause"),
        [(zipfile.ZIP_DEFLATED, "past the limit of 10,000"), (zipfile.ZIP_LZMA, "compression")],
    )
    def test_an_archive_with_a_long_header(self, site, compression, cause):
        length = 4_000_000
        with zipfile.ZipFile(site / "x_train.npz", "w", compression) as members:
            members.writestr(
                "x.npy", b"\x93NUMPY\2\0" + length.to_bytes(4, "little") + bytes(length)
            )
        assert cause in self.refusal_in_little_memory(site)

    def test_an_archive_that_unpacks_to_more_than_memory(self, site):
        with zipfile.ZipFile(site / "x_train.npz", "w") as members:
            members.writestr("x.npy", header((6, 10**14)) + bytes(10_000))
            members.getinfo("x.npy").file_size = 10**16
        assert "more than fits in memory" in self.refusal_in_little_memory(site)

    def test_any_number_of_empty_rows(self, site):
        for name in ("x_train.npy", "y_train.npy"):
            (site / name).write_bytes(header((10**12, 0)))
        assert "no values in its rows" in self.refusal_in_little_memory(site)

    @pytest.mark.parametrize("shape", [(6, 0, 2**62, 2**62), (6, 0, 10**30), (True, 0), (0,) * 99])
    def test_a_shape_that_no_array_has(self, site, shape):
        (site / "x_train.npy").write_bytes(header(shape))
        assert "damaged" in self.refusal_in_little_memory(site)

    @pytest.mark.filterwarnings("ignore")  # NumPy's, of headers that it takes for old ones.
    @pytest.mark.parametrize(
        "save", [np.save, np.savez_compressed, lambda f, x: sparse.save_npz(f, sparse.csr_array(x))]
    )
    def test_any_changed_byte_gives_rows_or_names_the_file(self, site, save):
        path, rng, whole, outcomes = site / "x_train.npy", random.Random(0), io.BytesIO(), set()
        save(whole, X)
        for _ in range(200):
            content = bytearray(whole.getvalue())
            content[rng.randrange(len(content))] = rng.randrange(256)
            path.write_bytes(content)
            try:
                outcomes.add(load(site).x.shape[0])
            except DataError as error:
                outcomes.add(str(path) in str(error))
        assert outcomes == {len(Y), True}

    def test_dirichlet_over_too_many_classes_and_endpoints(self):
        with pytest.raises(
            DataError, match="5,000 classes times 5,000 endpoints is past the limit"
        ):
            partition(np.arange(5000), endpoints=5000, method="dirichlet")


def test_masked_values_are_not_taken_for_data():
    np.testing.assert_array_equal(as_rows(np.ma.masked_equal(X, -1), "x"), X)
    with pytest.raises(DataError, match="masked values"):
        as_rows(np.ma.masked_equal(X, 3), "x")


SECRET = "record-00007"
LEAKS = {
    "a listing": lambda f: (f / SECRET).touch(),
    "a folder in place of the file": lambda f: (f / "x_train.npy" / SECRET).mkdir(parents=True),
    "a link": lambda f: (f / "x_train.npy").symlink_to(SECRET),
    "two archives": lambda f: [np.savez(f / name, x=X, y=Y) for name in ("a", SECRET)],
    "a damaged archive": lambda f: (f / f"{SECRET}.npz").touch(),
    "keys": lambda f: [(f / "y_train.npy").unlink(), np.savez(f / "x_train", X, **{SECRET: X})],
    "a short array": lambda f: np.savez(f / "x_train", X, **{SECRET: X[:1]}),
    "an empty array": lambda f: np.savez(f / "x_train", X, **{SECRET: X[:0]}),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_names_found_at_a_site_go_to_its_log_and_not_to_another_party(site, leak):
    LEAKS[leak](site)
    assert SECRET in refusal(site)
    with withholding() as log:
        message = refusal(site)
    assert SECRET not in message
    assert str(site) in message
    assert SECRET in " ".join(log)
