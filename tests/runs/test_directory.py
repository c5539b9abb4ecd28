import csv
import os
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata as hparams

import flox
from flox.trainers import DeltaTrainer
from tests.rigs.processes import run_script, write_script

RESULT_COLUMNS = """samples_count task_runtime data_processing_runtime training_runtime
task_start_timestamp task_finish_timestamp endpoint_physical_cores endpoint_logical_cores
endpoint_physical_memory endpoint_platform_name endpoint_available_cores endpoint_available_memory
task_peak_memory submit_timestamp receive_timestamp backend_task_id bytes_sent bytes_received"""
TIMES = "round data training transfer aggregation evaluation checkpoint"


class Reporting(DeltaTrainer):
    def fit(self, weights, data, config):
        late = {"f1": 0.5} if config["round"] >= 5 else {}
        return flox.Update(
            {"values": weights["values"] + 1}, 2, {"loss": 1 / config["round"], **late}
        )


def test_the_files_open_with_ordinary_tools_and_agree_with_the_run(federate):
    run = federate(Reporting(), ["007", "=b"], evaluate_fn=lambda weights, round: {"n": 1}).run(5)
    assert safetensors.numpy.load_file(run.path / "model.safetensors")["values"][0] == 5
    with (run.path / "tasks.csv").open() as file:
        tasks = list(csv.DictReader(file))
    assert {task["endpoint"] for task in tasks} == {"007", "'=b"}
    assert {task["endpoint"] for task in run.tasks} == {"007", "=b"}
    assert all(task[column] for task in tasks for column in RESULT_COLUMNS.split())
    assert all(row[f"{time}_seconds"] >= 0 for row in run.rounds for time in TIMES.split())
    assert [row["train_f1"] for row in run.rounds] == [None] * 4 + [0.5]
    assert run.rounds[0]["bytes_sent"] == sum(task["bytes_sent"] for task in run.tasks[:2]) > 80

    reopened = flox.Run.open(str(run.path))
    assert (reopened.rounds, reopened.tasks) == (run.rounds, run.tasks)
    assert reopened.weights["values"].tolist() == run.weights["values"].tolist()


def test_an_endpoints_keys_are_recorded_but_cannot_replace_the_controllers(federate):
    class Chatty(flox.Client):
        def on_model_send(self, *arguments, **options):
            result = super().on_model_send(*arguments, **options)
            skewed = {"task_start_timestamp": "1970-01-01T00:00:00+00:00"}
            return result | skewed | {"status": "lost", "round": 9, "ward": "12"}

    (task,) = federate(DeltaTrainer(), client=Chatty()).run(1).tasks
    assert (task["status"], task["round"], task["ward"]) == ("ok", 1, "12")
    assert 0 <= task["queue_seconds"] + task["transfer_seconds"] < 3600


def test_tensorboard_reads_each_round_once_and_the_hyperparameters(federate):
    config = {"epochs": 2, "note": "é", "isolate": False}
    folder = federate(Reporting(), config=config).run(4).path
    (folder / "checkpoints" / "round-000004" / "model.safetensors").unlink()
    with pytest.warns(flox.FloxWarning, match="Going back to round 3"):
        federate(Reporting(), config=config).run(200, progress=False)

    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("train_loss")] == list(range(1, 201))
    assert events.Scalars("train_loss")[3].value == 0.25
    (content,) = events.PluginTagToContent("hparams").values()
    values = hparams.parse_session_start_info_plugin_data(content).hparams
    assert (values["config.epochs"].number_value, values["config.note"].string_value) == (2, "é")
    assert values["config.isolate"].WhichOneof("kind") == "bool_value"


def test_a_run_opens_while_it_is_going(federate):
    seen = []

    def look(event):
        run = flox.Run.open(event.path)
        seen.append((len(run.rounds), run.weights["values"][0]))

    federate(DeltaTrainer()).run(3, callbacks=[look])
    assert seen == [(1, 1), (2, 2), (3, 3)]


def test_what_is_not_a_run_does_not_open(tmp_path):
    with pytest.raises(flox.FloxError, match=r"is not a run directory: it holds no run\.json"):
        flox.Run.open(tmp_path)


def test_a_second_controller_is_refused(federate, tmp_path):
    second = write_script(
        tmp_path,
        """
        import flox
        flox.Controller([flox.Endpoint("a")], flox.trainers.DeltaTrainer(), output_dir="run").run(9)
        """,
    )

    def intrude(event):
        with pytest.raises(flox.FloxError, match=r"another controller \(process \d+ on"):
            federate(DeltaTrainer()).run(9)
        other = subprocess.run(second, cwd=tmp_path, capture_output=True, text=True)
        assert f"another controller (process {os.getpid()} on" in other.stderr

    assert len(federate(DeltaTrainer()).run(1, callbacks=[intrude]).rounds) == 1


def test_a_model_file_that_is_overwritten_in_place_spoils_nothing(federate):
    folder = federate(DeltaTrainer(size=1), checkpoints=flox.Checkpoints(keep_total=1)).run(2).path
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(safetensors.numpy.save({"values": np.full(1, 7, np.float32)}))
    assert flox.Run.open(folder).weights["values"] == 2
    assert federate(DeltaTrainer(size=1)).run(3).weights["values"] == 3
    assert safetensors.numpy.load_file(folder / "model.safetensors")["values"] == 3


def test_a_model_file_that_is_a_link_to_the_checkpoint_becomes_a_copy(federate):
    folder = federate(DeltaTrainer()).run(2).path
    (folder / "model.safetensors").unlink()
    os.link(folder / "checkpoints/round-000002/model.safetensors", folder / "model.safetensors")
    federate(DeltaTrainer()).run(2)
    assert (folder / "model.safetensors").stat().st_nlink == 1


def test_a_run_opens_without_its_checkpoints(federate):
    folder = federate(DeltaTrainer(size=1)).run(2).path
    shutil.rmtree(folder / "checkpoints")
    assert flox.Run.open(folder).weights["values"] == 2


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_copy_made_of_links_goes_on_without_changing_the_original(federate, tmp_path, link):
    def contents():
        files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
        return {path: path.read_bytes() for path in files}

    folder = federate(DeltaTrainer(size=1)).run(2).path
    before = contents()
    shutil.copytree(folder, tmp_path / "copy", copy_function=link)
    assert len(federate(DeltaTrainer(size=1), folder="copy").run(9).rounds) == 9
    assert contents() == before


@pytest.mark.parametrize("size", [10, 100_000], ids=["in a table", "in a checkpoint"])
def test_a_write_that_fails_stops_the_run_and_leaves_it_whole(tmp_path, size):
    printed = run_script(
        tmp_path,
        f"""
        import resource
        from concurrent.futures import ThreadPoolExecutor
        import flox

        def allow(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        def fill_the_disk(event):
            if event.row["round"] == 5:
                allow((event.path / "tasks.csv").stat().st_size + 30)

        endpoint = flox.Endpoint("a", backend=flox.ExecutorBackend(ThreadPoolExecutor(1)))
        trainer = flox.trainers.DeltaTrainer(size={size})
        controller = flox.Controller([endpoint], trainer, output_dir="run")
        try:
            controller.run(8, callbacks=[fill_the_disk], progress=False)
        except flox.FloxError as error:
            print(error)
        print(flox.Run.open("run").weights["values"][0])
        allow(resource.RLIM_INFINITY)
        run = controller.run(8, progress=False)
        print(run.weights["values"][0], [task["round"] for task in run.tasks])
        """,
    )
    error, kept, finished = printed.splitlines()
    assert error.startswith(f"cannot write to {tmp_path / 'run'}") and "File too large" in error
    assert (kept, finished) == ("5.0", "8.0 [1, 2, 3, 4, 5, 6, 7, 8]")
    assert not list((tmp_path / "run").rglob("*.draft"))


def test_a_run_directory_that_is_moved_mid_run_says_so_and_goes_on_there(tmp_path):
    def run_in(folder, **options):
        endpoints, trainer = [flox.Endpoint("a")], flox.trainers.DeltaTrainer()
        places = {"output_dir": tmp_path / folder, "checkpoints": flox.Checkpoints(every=10)}
        return flox.Controller(endpoints, trainer, **places).run(4, **options)

    def move(event):
        if event.row["round"] == 2:
            event.path.rename(tmp_path / "moved")

    with pytest.raises(flox.FloxError, match="may have been moved or removed"):
        run_in("run", callbacks=[move])
    assert run_in("moved").weights["values"].tolist() == [4] * 10
