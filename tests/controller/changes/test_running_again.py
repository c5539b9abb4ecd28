"""The same `output_dir`, after an edit to a cell, a helper module or a file."""

import gc
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.runs.checkpoints import Checkpoint
from flox.trainers import DeltaTrainer
from tests.rigs.kernel import CellError, Kernel
from tests.rigs.processes import flox_command

pytestmark = pytest.mark.filterwarnings("error::flox.FloxWarning")

TRAINER = """
import flox, numpy as np

class Adding(flox.Trainer):
    needs_data = False
    def initial_weights(self, seed):
        return {"w": np.zeros(1)}
    def fit(self, weights, data, config):
        return flox.Update({"w": weights["w"] + step()}, 1)
    def evaluate(self, weights, data, config):
        return flox.Evaluation(1, {"score": float(weights["w"][0]) + config.get("offset", 0)})
"""


@pytest.fixture
def cell():
    """Runs cells in one namespace, as a notebook does."""
    scope = {"__name__": "__main__"}

    def run(source=""):
        exec(textwrap.dedent(source), scope)
        return scope

    run(TRAINER)
    return run


@pytest.fixture
def adding(federate, cell):
    return lambda **options: federate(cell()["Adding"](), **options)


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("RATE = np.linspace(0, 2, 3)[{}]\ndef step(): return RATE", "the variable RATE"),
        ("hp = dict(p={})\ndef step(): return hp['p']", "the variable hp"),
        ("class S:\n def get(self): return {}\ndef step(): return S().get()", "the class S"),
    ],
)
def test_an_edit_is_refused_by_name_or_recorded(cell, adding, source, named):
    cell(source.format(1))
    first = adding().run(2)
    assert adding().run(2).tasks == first.tasks
    cell(source.format(2))
    with pytest.raises(flox.FloxError, match=rf"2 rounds with other settings.*: {named}\)"):
        adding().run(2)
    run = adding().run(3)
    (change,) = run.record["changes"]
    assert (run.weights["w"][0], change["from_round"]) == (1 + 1 + 2, 3)
    assert named in (run.path / "report.html").read_text()
    assert adding().run(3).tasks == run.tasks


def test_a_helper_counts_as_endpoints_get_it_from_the_disk(cell, adding, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer_helper.py").write_text("def step():\n import inner\n return inner.STEP")
    (tmp_path / "inner.py").write_text("STEP = 1")
    cell("from outer_helper import step")
    try:
        first = adding().run(1)
        (tmp_path / "inner.py").write_text('"""Steps."""\n\n# One is enough.\nSTEP = 1\n')
        assert adding().run(1).tasks == first.tasks
        (tmp_path / "inner.py").write_text("STEP = 2")
        with pytest.raises(flox.FloxError, match="has changed: the module inner"):
            adding().run(1)
    finally:
        del sys.modules["outer_helper"]


def test_a_file_that_the_code_names_counts(cell, adding, tmp_path):
    (file := tmp_path / "step.txt").write_text("1")
    cell(f"def step(): return np.loadtxt({str(file)!r})")
    first = adding().run(1)
    file.write_text("1")
    assert adding().run(1).tasks == first.tasks
    file.write_text("2")
    with pytest.raises(flox.FloxError, match=r"step\.txt has changed"):
        adding().run(1)


def test_a_file_in_the_config_counts_if_the_code_names_its_key(cell, adding, tmp_path):
    config = {"results": str(tmp_path / "results.csv"), "vocab": str(tmp_path / "v.txt")}
    cell("def step(config={}): return config.get('vocab', 1)")
    for key in ("results", "vocab"):
        Path(config[key]).write_text("1")
    first = adding(config=config).run(1)
    Path(config["results"]).write_text("2")
    assert adding(config=config).run(1).tasks == first.tasks
    Path(config["vocab"]).write_text("2")
    with pytest.raises(flox.FloxError, match=r"v\.txt has changed"):
        adding(config=config).run(1)


def test_the_initial_model_counts_wherever_it_comes_from(cell, adding, tmp_path):
    cell(f"""
        def step(): return 1
        Adding.initial_weights = lambda *_: {{"w": np.load({str(tmp_path)!r} + "/w%s" % "npy")}}
    """)

    def save(value):
        with (tmp_path / "wnpy").open("wb") as file:
            np.save(file, [value])

    save(1.0)
    adding().run(1)
    save(2.0)
    with pytest.raises(flox.FloxError, match="the trainer builds another initial model"):
        adding().run(1)


def test_an_initial_model_that_ignores_the_seed_is_no_change(cell, adding):
    cell("step = int\nAdding.initial_weights = lambda *_: {'w': np.random.default_rng().random(1)}")
    first = adding().run(1)
    with pytest.warns(flox.FloxWarning, match="which the trainer draws anew each time"):
        assert adding().run(1).tasks == first.tasks


def test_one_value_of_the_test_data_counts(cell, adding):
    cell("step = int")
    x = np.zeros(100_000)
    adding(test_data=x).run(1)
    x[7] = 1
    with pytest.raises(flox.FloxError, match=r"with other settings.*test_data"):
        adding(test_data=x).run(1)


LOGGING = """
    study = {{"scale": {}, "log": []}}
    def score(weights, round):
        study["log"].append(round)
        return {{"scaled": study["scale"] * round}}
"""


def test_a_log_that_the_run_fills_is_no_change_and_hides_none(cell, federate):
    def run(folder="run"):
        return federate(DeltaTrainer(), evaluate_fn=cell()["score"], folder=folder).run(2)

    cell(LOGGING.format(1))
    first = run()
    assert run().tasks == first.tasks
    second = run("second")
    cell(LOGGING.format(1))  # As in a new process, where the first run adds nothing to the log.
    assert run().tasks == first.tasks
    with pytest.warns(flox.FloxWarning, match="the run itself changes in the variable study"):
        assert run("second").tasks == second.tasks
    cell(LOGGING.format(2))
    with pytest.raises(flox.FloxError, match="has changed: the variable study"):
        run()


@pytest.mark.parametrize("edit", ["hp['p'] = 2", "def step(): return 2"])
def test_an_edit_during_a_background_run_is_a_change(cell, adding, edit):
    cell("hp = {'p': 1}\ndef step(): return hp['p']")
    arrived, edited = threading.Event(), threading.Event()
    background = adding().start(2, callbacks=[lambda _: (arrived.set(), edited.wait(60))])
    arrived.wait(60)
    cell(edit)
    edited.set()
    assert background.wait().weights["w"][0] == 2
    with pytest.raises(flox.FloxError, match="with other settings"):
        adding().run(2)


def test_a_cache_that_a_background_run_fills_is_no_change(cell, adding):
    cell("""
        CACHE = {}
        def step(): return CACHE.setdefault("step", 1)
        Adding.initial_weights = lambda *_: {"w": np.zeros(step())}
    """)
    first = adding().start(1).wait()
    assert adding().run(1).tasks == first.tasks


def test_credentials_are_compared_and_not_recorded(cell, federate):
    def run(token):
        trainer = cell("step = int")["Adding"]()
        trainer.storage_options = {"secret": token, "url": f"https://me:{token}@host/x?sig={token}"}
        return federate(trainer, {"a": {"api_key": token}}, config={"hf_token": token}).run(1)

    first = run("hunter2")
    assert run("hunter2").tasks == first.tasks
    assert not [f for f in first.path.rglob("*") if f.is_file() and b"hunter2" in f.read_bytes()]
    with pytest.raises(flox.FloxError, match=r"config\.hf_token was '<hidden") as refusal:
        run("hunter3")
    assert "hunter" not in str(refusal.value)


def test_a_run_goes_on_under_tensor_names_that_the_trainer_knows(cell, federate):
    scope = cell("""
        class Renamed(Adding):
            def initial_weights(self, seed): return {"v": np.zeros(1)}
        class Knowing(Renamed):
            def import_weights(self, weights): return {"v": weights["w"]}
        def step(): return 1
    """)
    federate(scope["Adding"]()).run(1)
    with pytest.raises(flox.FloxError, match="another structure"):
        federate(scope["Renamed"]()).run(2)
    assert federate(scope["Knowing"]()).run(2).weights["w"][0] == 2


def test_what_is_kept_for_comparing_holds_no_model(federate):
    def count(event):
        gc.collect()
        rounds = {o.round for o in gc.get_objects() if type(o) is Checkpoint and "v" in o.weights}
        alive.append(rounds)

    class Named(DeltaTrainer):
        def initial_weights(self, seed):
            return {"v": np.zeros(1)}

    alive = []
    federate(Named()).run(2, callbacks=[count])
    assert alive[-1] == {2}


def test_what_cannot_be_compared_is_said(cell, federate):
    scope = cell("STREAM = (n for n in range(9))\ndef score(weights, round): STREAM")
    federate(DeltaTrainer(), evaluate_fn=scope["score"]).run(1)
    with pytest.warns(flox.FloxWarning, match="cannot compare the variable STREAM"):
        federate(DeltaTrainer(), evaluate_fn=scope["score"]).run(1)


def test_a_run_with_fingerprints_of_another_method_goes_on(cell, adding, monkeypatch):
    cell("def step(): return 1")
    with monkeypatch.context() as earlier:
        earlier.setattr("flox.controller.changes.fingerprints._METHOD", "0")
        adding().run(1)
    with pytest.warns(flox.FloxWarning, match="another version of Python or flox recorded"):
        assert adding().run(2).record["changes"] == []
    cell("def step(): return 2")
    with pytest.raises(flox.FloxError, match="the function step"):
        adding().run(2)


def test_the_log_says_why_a_run_counts_as_changed(cell, adding, caplog):
    cell("def step(): return 1")
    adding().run(1)
    cell("def step(): return 2")
    with caplog.at_level("INFO", "flox"):
        adding().run(2)
    assert "changed from round 2: the code of trainer" in caplog.text


def test_a_change_under_which_no_round_was_done_is_not_the_runs(cell, adding):
    cell("def step(): return 1")
    first = adding().run(2)
    cell("def step(): return 1 / 0")
    with pytest.raises(flox.FloxError, match="round 3 failed"):
        adding(config={"offset": 5}).run(3)
    with pytest.raises(flox.FloxError, match=r"config\.offset was None and is 5.*function step"):
        adding(config={"offset": 5}).run(2)
    cell("def step(): return 1")
    assert adding().run(2).rounds == first.rounds
    assert adding().run(3).record["changes"] == []


def test_cross_evaluation_loses_no_saved_scores(cell, adding):
    cell("def step(): return 1")
    saved = adding().run(1).path / "cross_evaluation.csv"
    adding().cross_evaluate()
    first = saved.read_bytes()
    adding().cross_evaluate()
    assert list(saved.parent.glob("cross*")) == [saved]

    cell("def step(): return 2")
    with pytest.raises(flox.FloxError, match="the function step"):
        adding().cross_evaluate()
    assert saved.read_bytes() == first

    cell("def step(): return 1")
    with pytest.warns(flox.FloxWarning, match=r"kept as .*cross_evaluation-1\.csv"):
        assert adding(config={"offset": 5}).cross_evaluate().matrix("score")["global"] == {"a": 6}
    assert saved.with_name("cross_evaluation-1.csv").read_bytes() == first != saved.read_bytes()


def test_a_trainer_with_a_tensor_in_a_partial_and_nested_dataclasses_runs(cell, tmp_path):
    scope = cell("""
        import dataclasses, functools, torch
        loss_fn = functools.partial(torch.nn.functional.cross_entropy, weight=torch.tensor([1., 2]))
        trainer = flox.trainers.TorchTrainer(lambda: torch.nn.Linear(2, 2), loss_fn=loss_fn)
        Box = dataclasses.make_dataclass("Box", ["inner"])
        trainer.box = Box(Box(Box(1)))
    """)
    data = np.eye(2, dtype="f4"), np.arange(2)
    np.savez(tmp_path / "train.npz", x=data[0], y=data[1])
    with ThreadPoolExecutor(1) as thread:
        endpoints = [flox.Endpoint("a", path_dir=tmp_path, backend=flox.ExecutorBackend(thread))]
        options = {"test_data": data, "output_dir": tmp_path / "run"}
        first = flox.Controller(endpoints, scope["trainer"], **options).run(2)
        scope["trainer"].load_model(first)
        assert flox.Controller(endpoints, scope["trainer"], **options).run(2).tasks == first.tasks
    assert first.rounds[1]["test_loss"] < first.rounds[0]["test_loss"]


def test_a_notebook_is_the_same_in_a_new_kernel_until_a_class_is_edited(tmp_path):
    step = "class Step:\n def get(self): return {}\ndef step(): return Step().get()"
    run = "r = flox.Controller([flox.Endpoint('a')], Adding(), output_dir='run').run(1)"
    with Kernel(tmp_path) as kernel:
        kernel.run(f"{TRAINER}\n{step.format(1)}\n{run}")
    with Kernel(tmp_path) as kernel:
        for source in ("unrelated = 1", "# A comment.\n" + step.format(1), TRAINER, run):
            kernel.run(source)
        assert "Already finished" in kernel.html and "cannot compare" not in kernel.html
        kernel.run(step.format(2))
        with pytest.raises(CellError, match="the class Step"):
            kernel.run(run)


def test_the_command_line_notices_an_edit_to_a_helper(tmp_path):
    (tmp_path / "model.py").write_text(f"from helper import step\n{TRAINER}")
    (tmp_path / "helper.py").write_text("def step(): return 1")
    (tmp_path / "f.yaml").write_text(
        "{trainer: 'model.py:Adding', endpoints: [{name: a}], rounds: 1, output_dir: run}"
    )
    assert flox_command("run", "f.yaml", cwd=tmp_path).returncode == 0
    again = flox_command("run", "f.yaml", cwd=tmp_path)
    assert "Already finished" in again.stdout and not again.stderr
    (tmp_path / "helper.py").write_text("def step(): return 20")
    edited = flox_command("run", "f.yaml", cwd=tmp_path)
    assert edited.returncode and "the module helper" in edited.stderr
