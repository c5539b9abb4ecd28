"""The fingerprints of the endpoints' data files."""

import json
import os
import shutil
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.client.data_files import digests
from flox.client.data_files.digests import Digester, version_of

pytestmark = pytest.mark.filterwarnings("error::flox.FloxWarning")


class Summing(flox.Trainer):
    def initial_weights(self, seed):
        return {"w": np.zeros(1)}

    def fit(self, weights, data, config):
        return flox.Update({"w": weights["w"] + np.sum(data[0])}, 1)

    def evaluate(self, weights, data, config):
        return flox.Evaluation(1, {"sum": float(np.sum(data[0]))})


def save(folder, value, split="train"):
    folder.mkdir(exist_ok=True)
    np.save(folder / f"x_{split}.npy", np.full((1, 1), float(value)))
    np.save(folder / f"y_{split}.npy", [0])


@pytest.fixture
def sites(shared_workers, tmp_path):
    def controller(trainer=None, **options):
        endpoints = [flox.Endpoint(n, backend=shared_workers, path_dir=tmp_path / n) for n in "ab"]
        trainer = trainer or Summing()
        return flox.Controller(endpoints, trainer, output_dir=tmp_path / "run", **options)

    for name in "ab":
        save(tmp_path / name, 2)
        save(tmp_path / name, 2, "test")
    return controller


def test_saving_the_same_data_again_is_no_change(sites, tmp_path):
    first = sites().run(1)
    save(tmp_path / "a", 2)
    (tmp_path / "a" / "notes.txt").write_text("unrelated")
    assert sites().run(1).tasks == first.tasks
    assert sites().run(2).record["changes"] == []


@pytest.mark.parametrize(("split", "word"), [("train", "training"), ("test", "test")])
def test_a_finished_run_is_refused_other_data(sites, tmp_path, split, word):
    sites(config={"evaluate": True}).run(1)
    file = tmp_path / "b" / f"x_{split}.npy"
    before = file.stat()
    save(tmp_path / "b", 4, split)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` leaves it.
    with pytest.raises(flox.FloxError, match=f"{word} data of endpoint 'b' has changed: {file}"):
        sites(config={"evaluate": True}).run(1)


def test_a_change_is_recorded_and_shown_once(sites, tmp_path):
    def change(event):
        save(tmp_path / "b", 4)

    told = "the training data of endpoint 'b' has changed"
    with pytest.warns(flox.FloxWarning, match=f"in round 2, {told}"):
        sites().run(3, callbacks=[change])
    run = sites().run(4)
    assert run.weights["w"][0] == 2 + 3 + 3 + 3
    (recorded,) = run.record["changes"]
    assert recorded["from_round"] == 2
    assert list(recorded["changed"]) == ["endpoints.b.training_data.fingerprint"]
    assert (run.path / "report.html").read_text().count(told) == 1
    assert len((run.path / "hparams.csv").read_text().splitlines()) == 2


class FromText(flox.Client):
    def retrieve_local_data(self, config):
        return np.loadtxt(Path(config["path_dir"], "rows.csv"), ndmin=1), [0]


class FromEveryFile(flox.Client):
    def retrieve_local_data(self, config):
        return [[float(f.read_text()) for f in Path(config["path_dir"]).glob("*.csv")]], [0]


class FromSql(flox.Client):
    def retrieve_local_data(self, config):
        with closing(sqlite3.connect(Path(config["path_dir"], "rows.db"))) as database:
            return [database.execute("pragma user_version").fetchone()], [0]


class FromHdf5(flox.Client):
    def retrieve_local_data(self, config):
        import h5py

        with h5py.File(Path(config["path_dir"], "rows.h5")) as file:
            return file["x"][:], [0]


class FromHdf5Below(flox.Client):
    def retrieve_local_data(self, config):
        x, _ = FromHdf5().retrieve_local_data({"path_dir": Path(config["path_dir"], "raw")})
        return x, np.load(Path(config["path_dir"], "y_train.npy"))


class FromHdf5Elsewhere(flox.Client):
    def retrieve_local_data(self, config):
        x, _ = FromHdf5().retrieve_local_data({"path_dir": config["path_dir"] + "-raw"})
        return x, np.load(Path(config["path_dir"] + "-raw", "y_train.npy"))


class InAThread(flox.Client):
    def retrieve_local_data(self, config):
        with ThreadPoolExecutor(1) as pool:
            x, _ = pool.submit(FromText().retrieve_local_data, config).result()
        return x, np.load(Path(config["path_dir"], "y_train.npy"))


class LoadingItself(Summing):
    needs_data = False

    def fit(self, weights, data, config):
        return super().fit(weights, FromText().retrieve_local_data(config), config)


def write_text(folder, value):
    (folder / "rows.csv").write_text(str(value))


def add_file(folder, value):
    (folder / f"{value}.csv").write_text("1")


def write_sql(folder, value):
    with closing(sqlite3.connect(folder / "rows.db")) as database:
        database.execute(f"pragma user_version = {value}")


def write_hdf5(folder, value):
    import h5py

    with h5py.File(folder / "rows.h5", "w") as file:
        file["x"] = [value]


def write_hdf5_elsewhere(folder, value):
    save(raw := Path(f"{folder}-raw"), 0)
    write_hdf5(raw, value)


def write_hdf5_behind_a_link(folder, value):
    write_hdf5_elsewhere(folder, value)
    if not (folder / "raw").exists():
        (folder / "raw").symlink_to(f"{folder}-raw")
        (folder / "raw" / "back").symlink_to(folder)


@pytest.mark.parametrize(
    ("options", "write"),
    [
        ({"client": FromText()}, write_text),
        ({"client": FromEveryFile()}, add_file),
        ({"client": FromSql()}, write_sql),
        ({"client": FromHdf5()}, write_hdf5),
        ({"client": FromHdf5Below()}, write_hdf5_behind_a_link),
        ({"client": FromHdf5Elsewhere()}, write_hdf5_elsewhere),
        ({"client": InAThread()}, write_text),
        ({"trainer": LoadingItself()}, write_text),
    ],
)
def test_data_that_the_users_code_loads_counts(sites, tmp_path, options, write):
    for name in "ab":
        write(tmp_path / name, 1)
    first = sites(**options).run(3)
    assert first.record["changes"] == []
    (tmp_path / "a" / "plot.png").write_text("unrelated")
    assert sites(**options).run(3).tasks == first.tasks
    write(tmp_path / "a", 2)
    with pytest.raises(flox.FloxError, match="the training data of endpoint 'a' has changed"):
        sites(**options).run(3)


class ByAnotherProgram(flox.Client):
    def retrieve_local_data(self, config):
        folder = Path(config["path_dir"])
        subprocess.run(["touch", folder / f"output-{config['round']}"], check=True)
        x = float(subprocess.check_output(["cat", folder / "rows.csv"]))
        return [x], np.load(folder / "y_train.npy")


@pytest.mark.parametrize("rounds", [2, 3])
def test_a_change_in_a_file_that_nobody_was_seen_to_open_is_told(sites, tmp_path, rounds):
    for name in "ab":
        write_text(tmp_path / name, 1)
    sites(client=ByAnotherProgram()).run(1)
    write_text(tmp_path / "a", 1)
    assert sites(client=ByAnotherProgram()).run(2).record["changes"] == []
    write_text(tmp_path / "a", 2)
    with pytest.warns(flox.FloxWarning, match=f"the data in {tmp_path / 'a'}, where a file has"):
        sites(client=ByAnotherProgram()).run(rounds)


class FromAStore(flox.Client):
    def retrieve_local_data(self, config):
        store = config.get("store") or Path(config["path_dir"]).parent
        x, _ = FromHdf5().retrieve_local_data({"path_dir": store})
        return x, np.load(Path(config["path_dir"], "y_train.npy"))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_change_in_hdf5_outside_path_dir_is_told(sites, tmp_path, is_named):
    (store := tmp_path / "store" if is_named else tmp_path).mkdir(exist_ok=True)
    options = {"client": FromAStore(), "config": {"store": store if is_named else None}}
    write_hdf5(store, 1)
    assert sites(**options).run(1).tasks == sites(**options).run(1).tasks
    write_hdf5(store, 2)
    with pytest.warns(flox.FloxWarning, match=f"the data in {store}, where a file has changed"):
        sites(**options).run(1)


class Caching(flox.Client):
    def retrieve_local_data(self, config):
        cache = Path(config["path_dir"], "cache.npy")
        if not cache.exists():
            np.save(
                draft := cache.with_name("draft.npy"), FromText().retrieve_local_data(config)[0]
            )
            draft.replace(cache)
        return np.load(cache), [0]


def test_a_cache_that_the_first_task_writes_is_no_change(sites, tmp_path):
    for name in "ab":
        write_text(tmp_path / name, 1)
    sites(client=Caching()).run(1)
    assert sites(client=Caching()).run(3).record["changes"] == []
    np.save(tmp_path / "a" / "cache.npy", [2.0])
    with pytest.warns(flox.FloxWarning, match="in round 4, the training data of endpoint 'a'"):
        sites(client=Caching()).run(4)


def test_data_that_has_moved_is_recorded_as_a_move(shared_workers, tmp_path):
    def run(folder, rounds):
        endpoints = [flox.Endpoint("a", backend=shared_workers, path_dir=tmp_path / folder)]
        return flox.Controller(endpoints, Summing(), output_dir=tmp_path / "run").run(rounds)

    save(tmp_path / "old", 1)
    run("old", 1)
    (tmp_path / "old").rename(tmp_path / "new")
    (change,) = run("new", 2).record["changes"]
    assert list(change["changed"]) == ["endpoints.a.path_dir"]


class Rows:
    def __init__(self, folder):
        self.files = [folder / "rows" / f"{number}.txt" for number in range(40)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return float(self.files[index].read_text())


class Lazily(flox.Client):
    def retrieve_local_data(self, config):
        return Rows(Path(config["path_dir"]))


class Sampling(Summing):
    def fit(self, weights, data, config):
        drawn = range(10 * config["round"], 10 * config["round"] + 10)
        return super().fit(weights, [[data[index] for index in drawn]], config)


def test_rows_that_are_read_as_they_are_drawn_all_count(sites, tmp_path):
    for name in "ab":
        (tmp_path / name / "rows").mkdir()
        for file in Rows(tmp_path / name).files:
            file.write_text("1")
    first = sites(Sampling(), client=Lazily()).run(2)
    assert first.record["changes"] == []
    assert sites(Sampling(), client=Lazily()).run(2).tasks == first.tasks
    (tmp_path / "b" / "rows" / "10.txt").write_text("2")
    with pytest.raises(flox.FloxError, match="the training data of endpoint 'b' has changed"):
        sites(Sampling(), client=Lazily()).run(2)


class FromNowhere(flox.Client):
    def retrieve_local_data(self, config):
        return [1], [0]


def test_data_that_comes_from_no_file_is_said_to_be_unknown(sites):
    sites(client=FromNowhere()).run(1)
    with pytest.warns(flox.FloxWarning, match="cannot compare the data of endpoint 'a', 'b'"):
        sites(client=FromNowhere()).run(1)


@pytest.mark.parametrize("gone", ["a", "run/data_files"])
def test_data_that_is_out_of_sight_is_said_to_be_unknown(sites, tmp_path, gone):
    first = sites().run(1)
    shutil.rmtree(tmp_path / gone)
    with pytest.warns(flox.FloxWarning, match="cannot compare the data of endpoint 'a'"):
        assert sites().run(1).tasks == first.tasks


def test_a_project_with_relative_paths_may_move(tmp_path, monkeypatch):
    def run_in(folder):
        monkeypatch.chdir(folder)
        endpoints = [flox.Endpoint("a", path_dir="a")]
        return flox.Controller(endpoints, Summing(), output_dir="run").run(1)

    (tmp_path / "old").mkdir()
    save(tmp_path / "old" / "a", 1)
    first = run_in(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert run_in(tmp_path / "new").tasks == first.tasks
    save(tmp_path / "new" / "a", 2)
    with pytest.raises(flox.FloxError, match=r"has changed: a/x_train\.npy"):
        run_in(tmp_path / "new")


def test_a_fingerprint_confirms_no_guess(sites, shared_workers, tmp_path):
    at_a, at_b = (task["data_fingerprint"] for task in sites().run(1).tasks)
    assert at_a != at_b  # Equal files, under one key.

    # All but the key is the same, as for someone who has guessed the files and their place.
    keys = tmp_path / "guess"
    guesser = flox.Endpoint("a", backend=shared_workers, path_dir=tmp_path / "a", state_dir=keys)
    (task,) = flox.Controller([guesser], Summing(), output_dir=tmp_path / "other").run(1).tasks
    assert task["data_fingerprint"].split("-")[1] not in at_a + at_b
    (key,) = keys.glob("*.key")
    assert key.stat().st_mode & 0o077 == 0
    assert not list(tmp_path.glob("other/**/*.key"))


def test_another_key_is_not_taken_for_the_same_data(shared_workers, tmp_path):
    save(tmp_path / "a", 1)
    own = {"path_dir": tmp_path / "a", "state_dir": tmp_path / "state"}
    endpoints = [flox.Endpoint("a", backend=shared_workers, **own)]
    controller = flox.Controller(endpoints, Summing(), output_dir=tmp_path / "run")
    controller.run(1)
    shutil.rmtree(tmp_path / "state")
    with pytest.warns(flox.FloxWarning, match="cannot compare the data"):
        controller.run(1)
    with pytest.warns(flox.FloxWarning, match="in round 2, .* may have changed"):
        controller.run(2)


def test_a_large_file_is_not_read(tmp_path):
    with (file := tmp_path / "large").open("wb") as sparse:
        sparse.truncate(digests.MOST_BYTES + 1)

    def digest():
        return Digester(tmp_path).of_file("large", "nowhere", version_of(str(file)))

    first = digest()
    assert digest() == first
    os.utime(file, (1, 1))
    assert digest() != first


@pytest.mark.parametrize("privacy", [None, {"clip_norm": 1, "noise_multiplier": 0}])
def test_a_site_with_a_policy_names_no_file_and_with_privacy_sends_nothing(
    tmp_path, monkeypatch, privacy
):
    rules = {"allow_shipped_code": True, "data_roots": [str(tmp_path / "a")]}
    (tmp_path / "policy.yaml").write_text(
        json.dumps(rules | ({"privacy": privacy} if privacy else {}))
    )
    monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
    save(tmp_path / "a", 60)
    endpoints = [flox.Endpoint("a", path_dir=tmp_path / "a")]
    with pytest.warns(flox.FloxWarning, match="withholds some") if privacy else nullcontext():
        run = flox.Controller(endpoints, Summing(), output_dir=tmp_path / "run").run(1)
    assert bool(run.tasks[0].get("data_fingerprint")) == (not privacy)
    assert not any(b"x_train" in f.read_bytes() for f in run.path.rglob("*") if f.is_file())
    page = (run.path / "report.html").read_text()
    assert ("clipped to a norm of at most 1, and gets no noise" in page) == bool(privacy)
