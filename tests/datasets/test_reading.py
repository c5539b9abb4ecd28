import errno
import gzip
import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from flox.core.errors import DataError
from flox.datasets import npy
from flox.datasets.reading import load_arrays

X = np.arange(24, dtype=np.float32).reshape(6, 4)
Y = np.array([0, 1, 2, 0, 1, 2])


def load(folder, x=None, y=None, split="train"):
    return load_arrays(folder, x or f"x_{split}.npy", y or f"y_{split}.npy", split=split)


def refusal(folder, *names, **options):
    with pytest.raises(DataError) as caught:
        load(folder, *names, **options)
    return str(caught.value)


def assert_holds(data, x=X, y=Y):
    np.testing.assert_array_equal(data.x, x)
    np.testing.assert_array_equal(data.y, y)


@pytest.fixture
def site(tmp_path):
    np.save(tmp_path / "x_train.npy", X)
    np.save(tmp_path / "y_train.npy", Y)
    return tmp_path


class TestNpy:
    @pytest.fixture(params=["read", "mapped"])
    def either_way(self, request, monkeypatch):
        if request.param == "mapped":
            monkeypatch.setattr(npy, "MAX_COPIED_BYTES", 0)

    def test_is_named(self, site):
        data = load(site)
        assert_holds(data)
        assert data.sources == {"x": str(site / "x_train.npy"), "y": str(site / "y_train.npy")}

    def test_scaling_in_place_leaves_the_file_alone(self, site, either_way):
        x = load(site).x
        x /= 2
        np.testing.assert_array_equal(x, X / 2)
        assert_holds(load(site))

    def test_is_read_only_when_the_kernel_refuses_a_private_mapping(self, site, monkeypatch):
        real_load = np.load

        def short_of_memory(path, mmap_mode):
            if mmap_mode == "c":
                raise OSError(errno.ENOMEM, "Cannot allocate memory")
            return real_load(path, mmap_mode=mmap_mode)

        monkeypatch.setattr(npy, "MAX_COPIED_BYTES", 0)
        monkeypatch.setattr(np, "load", short_of_memory)
        data = load(site)
        assert_holds(data)
        assert not data.x.flags.writeable

    @pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
    @pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f8"), X.astype("u1")])
    def test_every_version_and_layout(self, site, version, x, either_way):
        with (site / "x_train.npy").open("wb") as file:
            np.lib.format.write_array(file, x, version=version)
        assert_holds(load(site))

    def test_home_spaces_and_accents_in_the_path(self, tmp_path, monkeypatch):
        monkeypatch.setenv("HOME", str(tmp_path))
        folder = tmp_path / "mes données"
        folder.mkdir()
        np.save(folder / "entrées 1.npy", X)
        np.save(folder / "y_train.npy", Y)
        assert_holds(load("~/mes données", "entrées 1.npy"))

    def test_the_content_decides_the_format(self, tmp_path):
        with (tmp_path / "x_train.npy").open("wb") as file:
            np.savez(file, X)
        with (tmp_path / "labels.npz").open("wb") as file:
            np.save(file, Y)
        assert_holds(load(tmp_path, y="labels.npz"))


class TestNpz:
    @pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
    @pytest.mark.parametrize("keys", [("x", "y"), ("X", "Y"), ("X_train", "y_train")])
    @pytest.mark.parametrize("names", [(), ("data.npz",), ("data.npz", "data.npz")])
    def test_one_archive_holds_both(self, tmp_path, save, keys, names):
        save(tmp_path / "data.npz", **{keys[0]: X, keys[1]: Y, "notes": np.array("unused")})
        data = load(tmp_path, *names)
        assert_holds(data)
        assert data.sources["y"] == f"{tmp_path / 'data.npz'} (key {keys[1]!r})"

    def test_each_split_gets_its_own_keys(self, tmp_path):
        np.savez(tmp_path / "all.npz", x_test=X[:2], y_test=Y[:2], x=X[:3], x_train=X, y_train=Y)
        assert_holds(load(tmp_path))
        assert_holds(load(tmp_path, split="test"), X[:2], Y[:2])

    def test_single_arrays_under_the_default_names(self, tmp_path):
        np.savez(tmp_path / "x_train.npz", X)
        np.savez(tmp_path / "y_train.npz", anything=Y)
        assert_holds(load(tmp_path))

    def test_several_feature_arrays_are_a_dict(self, tmp_path):
        np.savez(tmp_path / "text.npz", ids_train=X, mask_train=X > 3, y_train=Y, ids_test=X[:1])
        data = load(tmp_path)
        assert list(data.x) == ["ids", "mask"]
        np.testing.assert_array_equal(data.x["mask"], X > 3)
        np.testing.assert_array_equal(data.y, Y)

    def test_npy_files_come_before_an_archive(self, site):
        np.savez(site / "data.npz", x=X + 1, y=Y + 1)
        assert_holds(load(site))

    def test_a_named_archive_keeps_its_own_labels_unless_others_are_named(self, site):
        np.savez(site / "data.npz", x=X + 1, y=Y + 1)
        np.save(site / "other.npy", Y + 2)
        assert_holds(load(site, "data.npz"), X + 1, Y + 1)
        assert_holds(load(site, "data.npz", "other.npy"), X + 1, Y + 2)

    def test_file_names_tell_the_splits_apart(self, tmp_path):
        np.savez(tmp_path / "latest.npz", x=X, y=Y)
        np.savez(tmp_path / "my_testset.npz", x=X[:2], y=Y[:2])
        np.savez(tmp_path / "validation.npz", x=X[:3], y=Y[:3])
        assert_holds(load(tmp_path))
        assert_holds(load(tmp_path, split="test"), X[:2], Y[:2])

    def test_training_data_is_never_guessed_to_be_test_data(self, tmp_path):
        np.savez(tmp_path / "data.npz", x=X, y=Y)
        assert "x_test.npy does not exist" in refusal(tmp_path, split="test")

    def test_a_folder_named_test_holds_test_data(self, tmp_path):
        (tmp_path / "test").mkdir()
        np.savez(tmp_path / "test" / "data.npz", x=X, y=Y)
        assert_holds(load(tmp_path / "test", split="test"))

    def test_a_name_that_was_given_is_never_replaced(self, tmp_path):
        np.savez(tmp_path / "data.npz", x=X, y=Y)
        assert "mine.npy does not exist" in refusal(tmp_path, "mine.npy")
        assert "mine.npy does not exist" in refusal(tmp_path, "data.npz", "mine.npy")

    def test_two_candidates(self, tmp_path):
        np.savez(tmp_path / "a.npz", x=X, y=Y)
        np.savez(tmp_path / "b.npz", x=X, y=Y)
        assert "a.npz, b.npz. Name one in x_train_filename" in refusal(tmp_path)

    @pytest.mark.parametrize("y_name", [None, "data.npz"])
    def test_unnamed_arrays(self, tmp_path, y_name):
        np.savez(tmp_path / "data.npz", X, Y)
        assert "the keys arr_0, arr_1, but not both" in refusal(tmp_path, "data.npz", y_name)

    def test_one_array_is_not_both_x_and_y(self, tmp_path):
        np.savez(tmp_path / "data.npz", x=X)
        assert "but not both x and y" in refusal(tmp_path, "data.npz", "data.npz")

    def test_a_short_feature_array_is_named(self, tmp_path):
        np.savez(tmp_path / "data.npz", ids=X, mask=X[:4], y=Y)
        assert "'mask' in" in refusal(tmp_path)

    def test_a_flipped_byte(self, tmp_path):
        path = tmp_path / "data.npz"
        np.savez(path, x=X, y=Y)
        path.write_bytes(path.read_bytes().replace(X.tobytes(), (X + 1).tobytes()))
        assert "damaged" in refusal(tmp_path)

    def test_a_pytorch_file(self, site):
        with zipfile.ZipFile(site / "x_train.npy", "w") as members:
            members.writestr("archive/data.pkl", b"")
        assert "looks like a PyTorch file" in refusal(site)


class TestMissing:
    def test_file_lists_the_folder(self, site):
        (site / "x_train.npy").rename(site / "features.npy")
        (site / "archive").mkdir()
        message = refusal(site)
        assert f"{site / 'x_train.npy'} does not exist" in message
        assert "holds features.npy, y_train.npy, archive/" in message

    def test_the_list_is_bounded(self, tmp_path):
        for index in range(50):
            (tmp_path / f"{index:02}.png").touch()
        assert "09.png and 40 more" in refusal(tmp_path)

    def test_empty_folder(self, tmp_path):
        assert "The folder is empty" in refusal(tmp_path)

    def test_folder_lists_the_nearest_that_exists(self, site):
        message = refusal(site / "data" / "site-0")
        assert f"neither does the folder {site / 'data' / 'site-0'}" in message
        assert f"{site} holds x_train.npy, y_train.npy" in message

    def test_a_file_in_place_of_the_folder(self, site):
        assert "x_train.npy is a file, not a folder" in refusal(site / "x_train.npy")

    @pytest.mark.parametrize(
        ("make", "cause"),
        [
            (Path.mkdir, "is a folder"),
            (os.mkfifo, "is not a regular file"),
            (lambda path: path.symlink_to("gone.npy"), "is a link to gone.npy"),
        ],
    )
    def test_something_else_in_place_of_the_file(self, tmp_path, make, cause):
        make(tmp_path / "x_train.npy")
        assert cause in refusal(tmp_path)


class Touches:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class TestFaults:
    @pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
    def test_cut_at_any_byte(self, site, save):
        path = site / "x_train.npy"
        with path.open("wb") as file:
            save(file, X)
        whole = path.read_bytes()
        for length in range(len(whole)):
            path.write_bytes(whole[:length])
            message = refusal(site).removeprefix(str(path))
            assert message.startswith(" is ")
            assert "truncated" in message

    @pytest.mark.parametrize("save", [np.save, np.savez])
    def test_objects_are_never_unpickled(self, site, save):
        with (site / "y_train.npy").open("wb") as file:
            save(file, np.array([Touches(site / "proof")] * 6))
        assert "pickled Python objects" in refusal(site)
        assert not (site / "proof").exists()

    @pytest.mark.parametrize(
        ("content", "guess"),
        [
            ("\ufeffâge,poids\r\n41,70\r\n".encode(), "looks like CSV text"),
            (b"0.5 1.5\n2.5 3.5\n", "looks like text"),
            (b"<!DOCTYPE html><html>", "looks like a web page"),
            (pickle.dumps([1, 2]), "looks like a pickle"),
            (b"\x89HDF\r\n\x1a\n\0\0", "looks like an HDF5 file"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (gzip.compress(b"rows", mtime=0), "looks like a gzip file"),
            (X.tobytes(), "Write it with numpy.save"),
        ],
    )
    def test_another_format(self, site, content, guess):
        (site / "x_train.npy").write_bytes(content)
        message = refusal(site)
        assert f"{site / 'x_train.npy'} is not a .npy or .npz file" in message
        assert guess in message

    @pytest.mark.parametrize(
        ("good", "bad"),
        [(b"'shape'", b"'shope'"), (b"(6, 4)", b"(6,-4)"), (b"}", b" "), (b"Y\x01", b"Y\x09")],
    )
    def test_damaged_header(self, site, good, bad):
        path = site / "x_train.npy"
        path.write_bytes(path.read_bytes().replace(good, bad, 1))
        assert "header cannot be read" in refusal(site)

    def test_arrays_saved_one_after_another(self, site):
        with (site / "x_train.npy").open("ab") as file:
            np.save(file, X)
        assert "holds several arrays" in refusal(site)

    @pytest.mark.parametrize(("x", "cause"), [(X[:0], "has no rows"), (X[0, 0], "a 0-d array")])
    def test_no_rows(self, site, x, cause):
        np.save(site / "x_train.npy", x)
        assert cause in refusal(site)

    def test_different_lengths(self, site):
        np.save(site / "y_train.npy", Y[:5])
        assert f"x_train.npy has 6 rows, but {site / 'y_train.npy'} has 5" in refusal(site)

    @pytest.mark.skipif(not hasattr(os, "seteuid"), reason="needs POSIX file modes")
    @pytest.mark.parametrize("below", ["", "ward/2024"])
    def test_a_closed_folder_is_named(self, below):
        user = os.geteuid()
        with tempfile.TemporaryDirectory() as closed:  # Other users cannot reach tmp_path.
            Path(closed).chmod(0)
            os.seteuid(user or 65534)  # File modes would not stop root.
            try:
                said = refusal(Path(closed, below))
            finally:
                os.seteuid(user)
        assert said == f"{closed} cannot be read: Permission denied"

    def test_unreadable(self, site, monkeypatch):
        def denied(path, *args, **options):  # File modes would not stop root.
            raise PermissionError(errno.EACCES, "Permission denied", str(path))

        monkeypatch.setattr(Path, "open", denied)
        assert refusal(site) == f"{site / 'x_train.npy'} cannot be read: Permission denied"
