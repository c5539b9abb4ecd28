"""A fork goes on to the bits of an unbroken run, whatever becomes of its original."""

import errno
import json
import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.callbacks import KeepBest
from flox.cli.demo import prepare
from flox.runs import fork as forking
from flox.strategies import FedAdam, FedAvg, PrivateMean, RandomSelector, Scaffold
from tests.rigs.processes import flox_command
from tests.runs import test_stored_formats as stored
from tests.runs.forking import SITES, Heavy, assert_same_bits, check_that_both_go_on

pytestmark = pytest.mark.filterwarnings("error::flox.FloxWarning")
ALL = flox.Checkpoints(keep_total=None)


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """They have no FLOX_STATE_DIR, so an endpoint without a state_dir uses the run directory."""
    home = tmp_path_factory.mktemp("home")
    with flox.LocalBackend(2) as backend:
        endpoints = [flox.Endpoint(name, backend=backend, config=c) for name, c in SITES.items()]
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("FLOX_STATE_DIR")
            patch.setenv("HOME", str(home))
            flox.Controller(endpoints, Heavy(), output_dir=home / "first").run(1, progress=False)
        yield backend


@pytest.fixture(scope="module")
def unbroken(workers, tmp_path_factory):
    return controller(workers, tmp_path_factory.mktemp("unbroken"), checkpoints=ALL).run(40)


def controller(backend, folder, state_dirs=(None, None), sites=SITES, **options):
    endpoints = [
        flox.Endpoint(name, backend=backend, config=config, state_dir=state_dir)
        for (name, config), state_dir in zip(sites.items(), state_dirs, strict=True)
    ]
    options = {"strategy": Scaffold(), "trainer": Heavy()} | options
    return flox.Controller(endpoints, output_dir=folder, **options)


@pytest.fixture(params=["in the run", "elsewhere", "both"])
def anywhere(request, workers, tmp_path):
    """Builds controllers, for each place where the endpoints may keep their state."""
    site = tmp_path / "site"
    dirs = {"in the run": (None, None), "elsewhere": (site, site), "both": (None, site)}
    return lambda name, **more: controller(workers, tmp_path / name, dirs[request.param], **more)


@pytest.fixture
def build(workers, tmp_path):
    """Builds controllers whose endpoints keep their state outside the run directory."""
    return lambda name, **more: controller(
        workers, tmp_path / name, [tmp_path / "site"] * 2, **more
    )


def files_in(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def kept(run):
    return flox.CheckpointManager(run.path / "checkpoints").rounds()


def test_the_original_and_its_forks_go_on_in_any_order(anywhere):
    check_that_both_go_on(anywhere)


@pytest.mark.parametrize("number", [0, 5, 6, 7, 8])
def test_every_kept_checkpoint_can_be_forked(build, unbroken, tmp_path, number):
    fork = build("run").run(8).fork(tmp_path / "fork", round=number)
    assert isinstance(fork, flox.Run) and fork.path == tmp_path / "fork"
    assert kept(fork) == [n for n in (0, 5, 6, 7, 8) if n <= number]
    assert_same_bits(fork, unbroken)
    assert_same_bits(build("run").run(20), unbroken)
    assert_same_bits(build("fork").run(10), unbroken)


def test_forks_of_many_checkpoints_outlast_a_change_of_what_is_kept(build, unbroken, tmp_path):
    fork = build("run", checkpoints=ALL).run(14).fork(tmp_path / "fork")
    build("run", checkpoints=flox.Checkpoints(keep_total=12)).run(40)
    for number in (1, 9):
        fork.fork(tmp_path / f"at-{number}", round=number)
        assert_same_bits(build(f"at-{number}").run(number + 1), unbroken)
    # Those of the fork, the original's 11 and a few in use, and those of the last two runs.
    assert len(list((tmp_path / "site").rglob("*.safetensors"))) <= 2 * (14 + 11 + 3 + 2)


def test_a_fork_of_a_fork_needs_neither_of_the_runs_before_it(anywhere, unbroken, tmp_path):
    anywhere("run").run(3).fork(tmp_path / "child")
    child = anywhere("child").run(5)
    child.fork(tmp_path / "inherited", round=2)
    child.fork(tmp_path / "own")
    for name in ("run", "child"):
        assert_same_bits(anywhere(name).run(15), unbroken)
        shutil.rmtree(tmp_path / name)
    for name in ("own", "inherited"):
        assert_same_bits(anywhere(name).run(15), unbroken)


def test_both_folders_may_be_moved_even_to_each_others_place(anywhere, unbroken, tmp_path):
    anywhere("run").run(3).fork(tmp_path / "fork")
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "fork").rename(tmp_path / "run")
    assert_same_bits(anywhere("run").run(12), unbroken)
    assert_same_bits(anywhere("moved").run(12), unbroken)


def test_a_fork_with_the_path_and_inode_of_its_deleted_original_spares_its_siblings(
    build, unbroken, tmp_path
):
    original = build("run").run(3)
    for name in ("first", "second"):
        original.fork(tmp_path / name)
    for entry in original.path.iterdir():
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    shutil.copytree(tmp_path / "first", original.path, dirs_exist_ok=True)
    build("run").run(12)
    assert_same_bits(build("second").run(4), unbroken)


def test_a_running_original_is_forked_and_both_run_at_once(anywhere, unbroken, tmp_path):
    reached, forked = threading.Event(), threading.Event()

    def pause(event):
        if event.row["round"] == 4:
            reached.set()
            forked.wait(60)

    original = anywhere("run").start(40, callbacks=[pause], progress=False)
    assert reached.wait(60)
    for name in ("now", "later"):
        flox.Run.open(tmp_path / "run").fork(tmp_path / name)
    fork = anywhere("now").start(40, progress=False)
    forked.set()
    assert_same_bits(original.wait(), unbroken)
    assert_same_bits(fork.wait(), unbroken)
    assert_same_bits(anywhere("later").run(6), unbroken)


def test_an_original_that_races_ahead_during_the_copy_spares_the_state(
    anywhere, unbroken, tmp_path, monkeypatch
):
    copy_state = forking._copy_state
    monkeypatch.setattr(
        forking, "_copy_state", lambda *a: anywhere("run").run(20) and copy_state(*a)
    )
    assert_same_bits(anywhere("run").run(3).fork(tmp_path / "fork"), unbroken)
    assert_same_bits(anywhere("fork").run(5), unbroken)


def test_a_round_that_is_saved_after_its_state_was_reserved_is_not_forked(
    build, tmp_path, monkeypatch
):
    reserve = forking._reserve
    monkeypatch.setattr(forking, "_reserve", lambda *a: reserve(*a) and build("run").run(3))
    with pytest.raises(flox.FloxError, match="round 3 was only just saved"):
        build("run").run(2).fork(tmp_path / "fork", round=3)
    assert not list((tmp_path / "run" / "forks").iterdir())


def test_runs_that_differ_keep_to_their_own_state(anywhere, tmp_path):
    def faster_from_round_3(number):
        return {"rate": 0.05} if number > 2 else {}

    expected = anywhere("expected", config=faster_from_round_3, checkpoints=ALL).run(12)
    usual = anywhere("usual", checkpoints=ALL).run(12)
    anywhere("run").run(2).fork(tmp_path / "fork")
    for rounds in (3, 4, 12):
        assert_same_bits(anywhere("fork", config={"rate": 0.05}).run(rounds), expected)
        assert_same_bits(anywhere("run").run(rounds), usual)
    assert expected.weights["w"].tolist() != usual.weights["w"].tolist()


def test_selectors_server_optimizers_and_shares_go_on(anywhere, tmp_path):
    options = {
        "strategy": FedAdam(learning_rate=0.1),
        "selector": RandomSelector(1),
        "config": {"tasks_per_endpoint": 2},
    }
    anywhere("run", **options).run(5).fork(tmp_path / "fork", round=4)
    original, fork = (anywhere(name, **options).run(16) for name in ("run", "fork"))
    assert fork.weights["w"].tobytes() == original.weights["w"].tobytes()
    assert [t["train_visits"] for t in fork.tasks] == [t["train_visits"] for t in original.tasks]


def test_state_in_the_run_is_copied_and_the_original_is_left_as_it_was(workers, tmp_path):
    original = controller(workers, tmp_path / "run").run(3)
    before = files_in(original.path)
    fork = original.fork(tmp_path / "fork", round=2)
    assert files_in(original.path) == before
    assert len(list((fork.path / "state").rglob("*.safetensors"))) == 2 * 2


def test_a_state_dir_that_is_the_originals_folder(workers, unbroken, tmp_path):
    def build(name):
        return controller(workers, tmp_path / name, [tmp_path / "run"] * 2)

    build("run").run(3).fork(tmp_path / "fork")
    for name, rounds in [("run", 12), ("fork", 5), ("run", 20), ("fork", 7)]:
        assert_same_bits(build(name).run(rounds), unbroken)


def test_state_is_found_where_the_endpoint_saw_only_the_fork(workers, unbroken, tmp_path):
    original = controller(workers, tmp_path / "run").run(3)
    (home,) = tmp_path.parent.glob("home[0-9]")
    shutil.copytree(original.path / "state", home / ".flox" / "state", dirs_exist_ok=True)
    shutil.rmtree(original.path / "state")
    original.fork(tmp_path / "fork")
    assert_same_bits(controller(workers, tmp_path / "fork").run(5), unbroken)


def test_missing_state_is_an_error_that_names_the_endpoint_and_the_file(build, tmp_path):
    build("run").run(3).fork(tmp_path / "fork")
    shutil.rmtree(tmp_path / "site")
    with pytest.raises(flox.FloxError, match=r"'a'.*cannot be read: .*site.*3-\w+-.*safetensors"):
        build("fork").run(4)


def test_deleting_the_reservation_frees_the_state_and_a_damaged_one_is_refused(build, tmp_path):
    build("run").run(2).fork(tmp_path / "fork")
    (reservation,) = (tmp_path / "run" / "forks").iterdir()
    content = json.loads(reservation.read_text())
    assert (content["format_version"], content["path"]) == (1, str(tmp_path / "fork"))
    reservation.write_text("{")
    with pytest.raises(flox.FloxError, match=f"Restore {reservation}, or delete it"):
        build("run").run(12)
    reservation.unlink()
    build("run").run(12)
    assert not list((tmp_path / "site").rglob("[12]-*.safetensors"))


def test_a_read_only_original_is_forked_with_a_warning(build, unbroken, tmp_path, monkeypatch):
    original, access = build("run").run(2), os.access
    # Rights do not bind root, who may be running the tests.
    monkeypatch.setattr(os, "access", lambda p, mode: p != original.path and access(p, mode))
    with pytest.warns(flox.FloxWarning, match="read-only.*If it goes on"):
        original.fork(tmp_path / "fork")
    assert_same_bits(build("fork").run(4), unbroken)


def test_the_default_round_is_the_last_that_was_saved_when_the_run_was_opened(build, tmp_path):
    early = build("run").run(3)
    build("run").run(5)
    assert len(early.fork(tmp_path / "fork").rounds) == 3
    build("run").run(9)
    with pytest.raises(flox.FloxError, match="no checkpoint of round 3; it has rounds 0, 6, 7"):
        early.fork(tmp_path / "too-late")


def test_tables_and_tensorboard_are_cut_and_the_journal_stays_behind(build, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    original = build("run").run(5)
    (original.path / "journal").mkdir()
    fork = original.fork(str(tmp_path / "deep" / "fork"), round=3)
    assert (fork.rounds, fork.tasks) == (original.rounds[:3], original.tasks[:6])
    events = EventAccumulator(str(fork.path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train_visits")] == [1, 2, 3]
    assert fork.record["run_id"] != original.record["run_id"]
    assert fork.record["forked_from"]["run_id"] == original.record["run_id"]
    assert not (fork.path / "journal").exists()
    model = (fork.path / "model.safetensors").read_bytes()
    assert model == (original.path / "checkpoints/round-000003/model.safetensors").read_bytes()


def test_later_changes_of_settings_are_not_the_forks(workers, tmp_path):
    def build(name, sites=SITES, **options):
        return controller(workers, tmp_path / name, [None] * len(sites), sites, **options)

    first = {"sites": {"a": SITES["a"], "a.org": SITES["b"]}, "config": {"rate": 0.01}}
    build("run", **first, checkpoints=ALL).run(1)
    then = first | {"config": {"rate": 0.03}, "checkpoints": ALL}
    before = build("run", **then).run(2)
    hparams = (before.path / "hparams.csv").read_text()
    later = {
        "sites": {"a": SITES["b"], "a.org": SITES["a"], "c": SITES["a"]},
        "config": {"other": {"key": 1}},
        "schedule": flox.Synchronous(timeout=60),
        "selector": RandomSelector(2),
    }
    fork = build("run", **later, checkpoints=ALL).run(3).fork(tmp_path / "fork", round=2)
    for key in ("settings", "changes", "fingerprints", "versions"):
        assert fork.record[key] == before.record[key]
    assert (fork.path / "hparams.csv").read_text() == hparams
    assert len(build("fork", **then).run(2).rounds) == 2  # It is finished, so a change would raise.
    assert build("fork", **then).run(3).record["changes"] == before.record["changes"]


def test_an_endpoint_that_left_later_is_still_the_forks(workers, unbroken, tmp_path):
    controller(workers, tmp_path / "run").run(2)
    alone = controller(workers, tmp_path / "run", [None], {"a": SITES["a"]}).run(3)
    alone.fork(tmp_path / "fork", round=2)
    assert_same_bits(controller(workers, tmp_path / "fork").run(2), unbroken)
    assert (tmp_path / "fork" / "report.html").exists()
    fork = controller(workers, tmp_path / "fork").run(4)
    assert_same_bits(fork, unbroken)
    assert fork.record["changes"] == []


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize("change", [{"seed": 1}, {"strategy": FedAvg()}], ids=["seed", "strategy"])
def test_a_fork_refuses_what_a_resume_refuses(build, tmp_path, number, change):
    build("run").run(2).fork(tmp_path / "fork", round=number)
    with pytest.raises(flox.FloxError, match="another seed or strategy"):
        build("fork", **change).run(3)


def test_a_fork_of_round_0_keeps_the_originals_initial_model(build, tmp_path):
    original = build("run", initial_weights={"w": np.full(3, 7.0)}).run(2)
    original.fork(tmp_path / "fork", round=0)
    assert_same_bits(build("fork").run(2), original)


@pytest.mark.parametrize(("number", "best"), [(1, 1), (3, 2), (5, 4), (6, 6)])
def test_the_best_model_is_never_of_a_later_round(build, tmp_path, number, best):
    def score(weights, round):
        return {"loss": [9, 5, 3, 4, 2, 6, 1, 8][round]}

    options = {"evaluate_fn": score, "checkpoints": ALL}
    original = build("run", **options).run(6, callbacks=[KeepBest()])
    expected = (original.path / f"checkpoints/round-{best:06}/model.safetensors").read_bytes()
    file = original.fork(tmp_path / "fork", round=number).path / "best.safetensors"
    assert file.read_bytes() == expected if best >= 4 else not file.exists()
    build("fork", **options).run(number, callbacks=[keep := KeepBest()])
    assert (keep.round, file.read_bytes()) == (best, expected)


def test_a_fork_is_charged_for_every_release_and_draws_its_own_noise(build, tmp_path):
    def private(name, **budget):
        return build(name, strategy=FedAvg(aggregator=PrivateMean(1, 2, **budget)))

    original = private("run").run(4)
    for name in ("fork", "capped"):
        original.fork(tmp_path / name, round=2)
    fork, original = private("fork").run(3), private("run").run(5)
    assert fork.rounds[-1]["epsilon"] == original.rounds[4]["epsilon"]
    assert not np.any(fork.weights["w"] == original.weights_at(3)["w"])
    with pytest.warns(flox.FloxWarning, match="stops before round 3"):
        private("capped", max_epsilon=original.rounds[3]["epsilon"] + 0.01).run(3)


def test_a_run_of_the_first_release_is_forked(tmp_path, monkeypatch):
    monkeypatch.delenv("FLOX_STATE_DIR")
    flox.Run.open(shutil.copytree(stored.FORMATS / "v1", tmp_path / "run")).fork(tmp_path / "fork")
    shutil.rmtree(tmp_path / "run")
    with pytest.warns(flox.FloxWarning, match="which it did not record"):
        run = stored.controller(tmp_path / "fork").run(2)
    assert run.weights["w"] == pytest.approx([0.13460501] * 2)
    assert run.weights["visits"] == 2


def test_a_ledger_of_the_first_release_is_forked_whole(tmp_path):
    folder = shutil.copytree(stored.FORMATS / "v1-private", tmp_path / "run")
    flox.Run.open(folder).fork(tmp_path / "fork", round=0)
    (row,) = stored.private_controller(tmp_path / "fork").run(1).rounds
    assert row["epsilon"] == pytest.approx(3.19, abs=0.01)  # That of two releases.


def test_the_command_line_goes_on_with_a_fork_and_notices_changed_data(tmp_path):
    def flox_run(folder, rounds):
        (file,) = tmp_path.glob("*.yaml")
        return flox_command("run", file, "--output-dir", folder, "--rounds", rounds, cwd=tmp_path)

    prepare(tmp_path)
    assert flox_run("run", "3").returncode == 0
    original = flox.Run.open(tmp_path / "run")
    original.fork(tmp_path / "fork", round=2)
    original.fork(tmp_path / "finished")
    done = flox_run("fork", "3")
    assert (done.returncode, done.stderr) == (0, "")
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "fork")]
    assert models[0] == models[1]
    labels = next(tmp_path.rglob("y_train.npy"))
    np.save(labels, np.load(labels)[::-1].copy())
    assert "y_train.npy" in flox_run("finished", "3").stderr


@pytest.mark.parametrize(
    ("path", "number", "message"),
    [
        ("fork", 1, "no checkpoint of round 1; it has rounds 0, 3, 4, 5, 6"),
        ("fork", 99, "no checkpoint of round 99"),
        ("fork", -1, "round must be a whole number"),
        ("fork", True, "round must be a whole number"),
        ("fork", 3, "round-000003/model.safetensors does not match its checksum"),
        (None, None, "path must be a path"),
        ("run", None, "already exists"),
        ("site", None, "already exists"),
        ("dangling", None, "already exists"),
        ("run/forks/new", None, "inside the run"),
        ("link/new", None, "inside the run"),
        ("file/new", None, "cannot fork .* Not a directory"),
    ],
)
def test_a_fork_that_cannot_be_made_leaves_nothing(
    build, tmp_path, monkeypatch, path, number, message
):
    original = build("run").run(6)
    monkeypatch.chdir(tmp_path)
    Path("run/checkpoints/round-000003/model.safetensors").write_bytes(b"damaged")
    Path("file").touch()
    Path("link").symlink_to("run")
    Path("dangling").symlink_to("nowhere")
    before = files_in(tmp_path), sorted(tmp_path.iterdir())
    with pytest.raises(flox.FloxError, match=message):
        original.fork(path, round=number)
    assert (files_in(tmp_path), sorted(tmp_path.iterdir())) == before


def test_a_damaged_earlier_checkpoint_is_left_out(build, tmp_path):
    original = build("run").run(3)
    (original.path / "checkpoints/round-000002/model.safetensors").write_bytes(b"damaged")
    assert kept(original.fork(tmp_path / "fork")) == [0, 1, 3]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_at_any_write_leaves_nothing(anywhere, unbroken, tmp_path, monkeypatch, error):
    original = anywhere("run").run(2)
    before, write, writes_left = (files_in(tmp_path), sorted(tmp_path.iterdir())), os.write, 0

    def write_until_full(descriptor, data):
        nonlocal writes_left
        if (writes_left := writes_left - 1) < 0:
            raise error
        return write(descriptor, data)

    for allowed in range(100):
        writes_left = allowed
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", write_until_full)
            try:
                original.fork(tmp_path / "fork")
                break
            except (flox.FloxError, KeyboardInterrupt) as raised:
                assert raised is error or re.match("cannot fork .*No space left", str(raised))
        assert (files_in(tmp_path), sorted(tmp_path.iterdir())) == before
    assert allowed > 10
    assert_same_bits(anywhere("fork").run(3), unbroken)
