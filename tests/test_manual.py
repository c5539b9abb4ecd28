"""The manual's samples run, and its links lead somewhere."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.cli.demo import prepare
from flox.client.operations import OPERATIONS
from flox.controller.dispatch.round_model import RoundModel
from flox.display.watcher import Watcher
from tests.rigs.globus import Engine, Service
from tests.rigs.language_model import smallest_language_model
from tests.rigs.processes import flox_command, run_script
from tests.rigs.requirements import require_flower

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PAGES += sorted((ROOT / "docs").rglob("*.md"))


def samples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def printed_by(page, folder):
    """Run a page's Python samples, one after the other."""
    return run_script(folder, "\n".join(samples(page, "python")))


def the_run(folder):
    (path,) = (folder / "runs").iterdir()
    return flox.Run.open(path)


@pytest.fixture
def after_the_demo(tmp_path):
    prepare(tmp_path / "flox-demo")
    return tmp_path


def test_every_page_with_python_in_it_is_run_here():
    this_file = Path(__file__).read_text()
    for page in PAGES:
        if samples(page, "python"):
            assert f'"{page.relative_to(ROOT).as_posix()}"' in this_file


def test_the_contents_list_every_page():
    contents = (ROOT / "docs" / "README.md").read_text()
    pages = (page.relative_to(ROOT / "docs").as_posix() for page in PAGES[3:])
    assert [page for page in pages if f"({page})" not in contents] == ["README.md"]


def test_the_readmes_sample_learns(after_the_demo):
    assert float(printed_by("README.md", after_the_demo).splitlines()[-1]) >= 0.95


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_the_sample_commands_succeed(after_the_demo, page):
    lines = "".join(samples(page, "sh")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("flox ")]
    assert {flox_command(*words[1:], cwd=after_the_demo).returncode for words in commands} == {0}


def test_the_sample_round_ends_without_the_endpoint_that_hangs(tmp_path):
    printed = printed_by("docs/faults.md", tmp_path)
    assert printed.endswith("[('a', 'ok'), ('b', 'ok'), ('stuck', 'timeout')]\n")


def test_the_sample_trainer_federates(after_the_demo):
    assert "4/4 endpoints" in printed_by("docs/api.md", after_the_demo)


def test_the_sample_endpoints_have_their_own_config(after_the_demo):
    printed = printed_by("docs/endpoints.md", after_the_demo)
    assert "2 endpoints ready" in printed and "'pi': 100" in printed


def test_the_sample_sweep_and_the_sample_executor_run(after_the_demo):
    *sweep, _, last = printed_by("docs/backends.md", after_the_demo).splitlines()
    slow, usual, quick = (float(line.split()[1]) for line in sweep)
    assert slow > usual > quick and last.startswith("Finished round 1")


def test_the_sample_fork_parts_from_its_original_after_round_3(after_the_demo):
    printed_by("docs/resuming.md", after_the_demo)
    steady, slower = (flox.Run.open(after_the_demo / "runs" / n) for n in ("steady", "slower"))
    pairs = zip(steady.rounds, slower.rounds, strict=True)
    assert [a["train_loss"] == b["train_loss"] for a, b in pairs] == [True] * 3 + [False] * 3


def test_the_sample_plots_are_saved(after_the_demo):
    assert "training_runtime" in printed_by("docs/notebooks-and-plots.md", after_the_demo)
    assert {path.name for path in after_the_demo.glob("*.png")} == {"timeline.png", "rates.png"}


def test_the_sample_experiment_has_its_table_its_figure_and_its_tracked_run(execute, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # SQLite takes seconds to set up.
    table = execute("docs/experiments.md", replacing=("sqlite:///mlflow.db", "mlruns"))["table"]
    assert list(table["reached"]) == [3, 3] and Path("curves.png").exists()
    (logged,) = Path("mlruns").glob("*/*/metrics/test_accuracy")
    assert [int(line.split()[2]) for line in logged.read_text().splitlines()] == [*range(1, 31)]


def test_the_sample_fault_comes_out_as_it_is_and_its_prints_are_kept(after_the_demo):
    assert "my own error: division by zero" in printed_by("docs/debugging.md", after_the_demo)
    log = (after_the_demo / "runs/faulty/output.log").read_text()
    assert "round 1, endpoint 'site-0', train: training on 393 rows\n" in log


def test_the_jax_sample_learns(execute):
    names = execute("docs/trainers/jax.md")
    x, y = (np.load(f"flox-demo/data/test/{part}_test.npy") for part in "xy")
    assert names["loss_of"](names["params"], x, y) < 0.5


def test_the_sample_strategy_and_the_sample_aggregator_learn(after_the_demo):
    printed = re.findall(r"^[\d.]+$", printed_by("docs/strategies.md", after_the_demo), re.M)
    assert [float(accuracy) >= 0.9 for accuracy in printed] == [True, True]


def test_the_compressed_sample_learns_in_fewer_bytes(after_the_demo):
    accuracy, times = printed_by("docs/compression.md", after_the_demo).splitlines()[-1].split()
    assert float(accuracy) > 0.85 and float(times) > 12


def test_the_sample_evaluation_prints_a_matrix(after_the_demo):
    assert re.search(
        r"global( +(0\.9|1\.0)\d+){4}", printed_by("docs/evaluation.md", after_the_demo)
    )


def test_the_sample_groups_are_one_task_each(tmp_path):
    assert "100 rows from 4 tasks" in printed_by("docs/groups.md", tmp_path)
    (tmp_path / "f.yaml").write_text(samples("docs/groups.md", "yaml")[0])
    assert flox_command("run", "f.yaml", "--output-dir", "f", cwd=tmp_path).returncode == 0
    tasks = flox.Run.open(tmp_path / "f").tasks
    assert len(tasks) == 100 and all(task["endpoint"].startswith(task["group"]) for task in tasks)


def test_the_sample_federation_file_runs(after_the_demo):
    (after_the_demo / "f.yaml").write_text(samples("docs/federation-file.md", "yaml")[0])
    done = flox_command("run", "f.yaml", cwd=after_the_demo)
    assert (done.returncode, done.stderr) == (0, "")
    assert the_run(after_the_demo).rounds[-1]["test_accuracy"] > 0.7


@pytest.fixture
def execute(after_the_demo, monkeypatch):
    """Run a page's samples here, with a thread for local workers: a framework loads only once."""
    monkeypatch.chdir(after_the_demo)

    def execute(page, *, replacing=("", ""), **names):
        names = {"flox": flox, "__name__": "manual"} | names
        for sample in samples(page, "python"):
            exec(sample.replace(*replacing), names)
        return names

    with ThreadPoolExecutor(1) as thread:
        backend = flox.ExecutorBackend(thread)
        monkeypatch.setattr("flox.controller.roster.LocalBackend", lambda: backend)
        yield execute


def test_the_sample_operation_runs_on_the_sample_backend(execute, monkeypatch):
    names = execute("docs/architecture.md", __name__=__name__)
    monkeypatch.setitem(OPERATIONS, "count classes", names["CountClasses"])
    folders = {f"site-{i}": Path(f"flox-demo/data/site-{i}") for i in range(4)}
    with names["ThreadBackend"]() as backend, closing(RoundModel(0, {})) as model:
        endpoints = [flox.Endpoint(n, backend=backend, path_dir=p) for n, p in folders.items()]
        controller = flox.Controller(endpoints, flox.trainers.MLPTrainer([64, 10]))
        federation = controller._federation
        counts = names["count_classes"](federation, federation.exchange("a", Watcher()), model)
        assert controller.run(2, progress=False).rounds[-1]["participants"] == 4
    assert counts == {
        n: np.bincount(np.load(p / "y_train.npy")).tolist() for n, p in folders.items()
    }


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 30
    assert [n for n in named if not (any((ROOT / "flox").rglob(n)) or (ROOT / n).exists())] == []


def test_the_tutorial_learns_resumes_and_compares(execute):
    names = execute("docs/tutorial.md")
    assert [len(run.rounds) for run in names["runs"].values()] == [20, 20]
    assert names["run"].rounds[-1]["test_accuracy"] > 0.9 and Path("accuracy.png").exists()


def test_the_sample_files_are_trained_on_and_split(execute):
    names = execute("docs/data.md")
    assert (names["run"].tasks[0]["samples_count"], len(names["sites"])) == (1797, 4)


def test_the_sample_table_is_read_with_its_decimal_commas(execute):
    assert execute("docs/tables.md")["mean_age"] == pytest.approx(60)


def test_the_sample_class_reaches_a_worker(tmp_path):
    assert printed_by("docs/shipping-code.md", tmp_path).endswith("[1.5]\n")


def test_the_sample_policy_refuses_the_small_site(after_the_demo):
    printed = printed_by("docs/site-policy.md", after_the_demo)
    assert printed.endswith("[('large', 'ok'), ('small', 'rejected')]\n")


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_the_sample_mlp_learns_and_the_private_mean_spends_epsilon(execute):
    assert execute("docs/trainers.md")["run"].rounds[-1]["train_accuracy"] > 0.7
    assert 0 < execute("docs/security.md")["run"].rounds[-1]["epsilon"] < 20


def test_the_sample_study_prints_its_table_one_and_saves_it(tmp_path):
    printed = printed_by("docs/studies.md", tmp_path)
    assert "800 rows at 2 sites: north (400), south (400)." in printed and "median [IQR]" in printed
    assert (tmp_path / "results" / "002-table_one.csv").exists()


def test_the_sample_regressions_find_the_effect_of_age(execute):
    assert execute("docs/study-models.md")["fit"].pvalues["age"] < 1e-6
    assert Path("results/003-kaplan_meier.csv").exists()


def test_the_sample_model_is_trained_on_tables_from_python_and_from_the_file(tmp_path):
    printed = printed_by("docs/study-training.md", tmp_path)
    assert printed.endswith("['no' 'yes']\n")
    (tmp_path / "f.yaml").write_text(samples("docs/study-training.md", "yaml")[0])
    done = flox_command("run", "f.yaml", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    from_python, from_file = (flox.Run.open(tmp_path / "runs" / n) for n in ("wards", "from-file"))
    assert from_file.rounds[-1]["eval_auc"] == from_python.rounds[-1]["eval_auc"] > 0.8


def test_the_secure_sample_learns(execute):
    assert execute("docs/secure-aggregation.md")["run"].rounds[-1]["eval_accuracy"] > 0.8


def test_the_sample_run_directory_opens(execute):
    assert len(execute("docs/run-directory.md")["run"].tasks) == 12


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")  # One thread makes some sites wait.
def test_the_sample_rounds_are_balanced(execute):
    assert all(task["planned_steps"] for task in execute("docs/unequal-machines.md")["run"].tasks)


def test_the_pytorch_samples_learn(execute):
    run = execute("docs/trainers/pytorch.md", TorchTrainer=flox.trainers.TorchTrainer)["run"]
    assert run.rounds[-1]["train_accuracy"] > 0.8


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_language_model_guide_ends_in_the_model_that_was_scored(execute):
    for name, page in {"north": "docs/faults.md", "south": "docs/resuming.md"}.items():
        Path(f"{name}.txt").write_text((ROOT / page).read_text()[:4000])
    smallest = ("distilbert/distilgpt2", smallest_language_model())
    names = execute("docs/language-models.md", replacing=smallest)
    model = names["transformers"].AutoModelForCausalLM.from_pretrained("fine-tuned")
    rows = np.concatenate([np.load(f"{name}/x_test.npy") for name in ("north", "south")])
    loss = model(rows := names["torch"].tensor(rows), labels=rows).loss.item()
    assert np.exp(loss) == pytest.approx(names["run"].rounds[-1]["eval_perplexity"], rel=1e-3)


def test_the_lightning_sample_learns(execute):
    names = execute("docs/trainers/lightning.md")
    x, y = (np.load(f"flox-demo/data/test/{part}_test.npy") for part in "xy")
    scores = names["trainer"].evaluate(names["run"].weights, (x, y), {})
    assert names["trainer"].summarize(scores.counts)["f1"] > 0.85


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:.*some or all of .* metrics")
def test_the_large_model_sample_learns_and_sends_only_its_head(execute):
    run = execute("docs/trainers/large-models.md")["run"]
    assert list(run.weights) == ["1.weight", "1.bias", "flox.frozen_digest"]
    assert run.rounds[-1]["eval_accuracy"] > 0.8


def test_the_private_sample_learns_within_its_budget(execute):
    names = execute("docs/trainers/private-training.md")
    assert names["run"].rounds[-1]["test_accuracy"] > 0.6
    assert 0 < max(task["epsilon"] for task in names["run"].tasks) <= 8
    text = (ROOT / "docs/trainers/private-training.md").read_text()
    assert f"This gives {names['noise_multiplier']:.2f}." in text


@pytest.mark.parametrize("page", ["docs/trainers/keras.md", "docs/trainers/scikit-learn.md"])
def test_the_keras_and_scikit_learn_samples_learn(execute, page):
    assert execute(page)["run"].rounds[-1]["eval_accuracy"] > 0.85


def test_the_flower_sample_learns(execute, monkeypatch):
    require_flower()
    monkeypatch.syspath_prepend(ROOT / "examples" / "flower_client")
    assert execute("docs/trainers/flower.md")["run"].rounds[-1]["eval_accuracy"] > 0.85


def test_the_sample_trees_learn(execute):
    assert execute("docs/trainers/xgboost.md")["run"].rounds[-1]["test_auc"] > 0.95


def test_the_globus_sample_trains_a_round(after_the_demo):
    (sample,) = samples("docs/globus.md", "python")
    source = sample.replace("/home/pi/data", str(after_the_demo / "flox-demo/data/site-0"))
    with Engine(workers=1) as engine, Service() as service:
        before = f"import flox\nPI_ID = {str(service.add_endpoint(engine).id)!r}\n"
        printed = run_script(
            after_the_demo, before + source, env=os.environ | service.environment()
        )
    assert "1 endpoint ready" in printed and "round 1/1: 1/1 endpoints" in printed


def test_the_cluster_sample_builds_its_federation(execute, monkeypatch, tmp_path):
    """It is not run, for it needs two nodes. tests/backends/parsl runs the like on one."""
    monkeypatch.setenv("PATH", str(tmp_path))  # Or Parsl would ask this machine's Slurm.
    names = execute("docs/hpc.md", replacing=(".run(rounds=100)", ""))
    assert {endpoint.backend for endpoint in names["endpoints"]} == {names["cluster"]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}
