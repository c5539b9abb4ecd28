import shlex

import pytest
from parsl.launchers import WrappedLauncher
from parsl.providers import LocalProvider

import flox
from flox.backends.parsl.tasks.queue import TaskQueue
from flox.workers.scratch import Scratch
from tests.backends.contract import BackendContract, by_endpoint
from tests.backends.contract_trainers import Shift
from tests.backends.parsl.trainers import Reporter
from tests.rigs.slurm import hiding


class ParslContract(BackendContract):
    """What holds with and without a shared folder, beyond every backend's contract."""

    timeout = 4

    def test_a_task_that_ignores_its_deadline_frees_its_worker(self, federate):
        configs = {"stuck": {"act": "hang"}, "also-stuck": {"act": "hang"}, "queued": {}}
        schedule = flox.Synchronous(timeout=self.timeout, round_timeout=50)
        with pytest.warns(flox.FloxWarning, match="timeout"):
            run = federate(Shift(), configs, schedule=schedule).run(1)
        statuses = {name: task["status"] for name, task in by_endpoint(run).items()}
        assert statuses == {"stuck": "timeout", "also-stuck": "timeout", "queued": "ok"}

    def test_a_task_that_exits_is_lost_and_not_taken_for_preempted(self, federate):
        with pytest.warns(flox.FloxWarning, match="exited with code 7"):
            run = federate(Shift(), {"good": {}, "bad": {"act": "exit"}}).run(1)
        assert [task["status"] for task in run.tasks if task["endpoint"] == "bad"] == ["lost"] * 2

    def test_check_names_the_route(self, federate):
        assert federate(Shift(), {"a": {}}).check().rows[0]["transfer"].startswith(self.route)


class TestOnSlurm(ParslContract):
    route = "shared file system"

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, cluster, tmp_path_factory):
        shared = tmp_path_factory.mktemp("shared")
        with flox.ParslBackend(
            cluster.provider(), address="127.0.0.1", shared_dir=shared
        ) as backend:
            yield backend
        cluster.wait_until_empty()
        assert not list(shared.iterdir())

    def test_one_job_serves_every_round_and_run(self, federate, cluster):
        runs = [federate(Shift(), {"a": {}, "b": {}}, folder).run(2) for folder in "xy"]
        used = {str(task["backend_task_id"]) for run in runs for task in run.tasks}
        assert list(used) == cluster.jobs()

    def test_a_dead_parsl_worker_is_lost_and_not_taken_for_preempted(self, federate, tmp_path):
        configs, schedule = {"a": {"act": "kill_parsl_worker"}}, flox.Synchronous(retries=0)
        with pytest.raises(flox.FloxError, match=r"\(lost\): a Parsl worker on .* died"):
            federate(Reporter(), configs, schedule=schedule).run(1)
        assert len(flox.Run.open(tmp_path / "run").tasks) == 1

    def test_a_task_that_dies_before_it_is_seen_to_start_names_its_job_and_leaves_nothing(
        self, federate, backend, cluster, tmp_path, monkeypatch
    ):
        federate(Shift(), {"a": {}}, folder="warm-up").run(1)
        monkeypatch.setattr(TaskQueue, "refresh", lambda tasks: None)
        config = {"act": "kill_parsl_worker_after_its_start_file", "shared": backend.shared_dir}
        with pytest.raises(flox.FloxError, match="lost"):
            federate(Reporter(), {"a": config}, schedule=flox.Synchronous(retries=0)).run(1)
        (task,) = flox.Run.open(tmp_path / "run").tasks
        assert [str(task["backend_task_id"])] == cluster.jobs()
        assert not list(backend.shared_dir.glob("*/signals/start-*"))

    def test_hundreds_of_endpoints_read_one_file_a_round(self, federate, backend, monkeypatch):
        written, write = [], Scratch.write

        def recording(scratch, chunks):
            path, parcel = write(scratch, chunks)
            written.append(path)
            return path, parcel

        monkeypatch.setattr(Scratch, "write", recording)
        run = federate(Shift(100_000), {f"site-{index}": {} for index in range(200)}).run(2)
        assert [row["participants"] for row in run.rounds] == [200, 200]
        assert [path.parent.parent for path in written] == [backend.shared_dir] * 2
        assert not list(backend.shared_dir.glob("*/[0-9]*"))
        assert not list(backend.shared_dir.glob("*/signals/start-*"))

    def test_a_task_with_no_deadline_of_its_own_is_stopped_with_its_round(self, federate):
        federate(Shift(), {"a": {}}, folder="warm-up").run(1)
        configs = {"a": {"act": "hang"}, "b": {"act": "hang"}}
        with pytest.raises(flox.FloxError, match="round_timeout"):
            federate(Shift(), configs, schedule=flox.Synchronous(round_timeout=1)).run(1)
        schedule = flox.Synchronous(round_timeout=45)
        run = federate(Shift(), {"c": {}}, folder="next", schedule=schedule).run(1)
        assert run.tasks[0]["status"] == "ok"


class TestWithNothingShared(ParslContract):
    route = "in the task's message"

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, tmp_path_factory):
        hidden = tmp_path_factory.mktemp("hidden")
        provider = LocalProvider(launcher=WrappedLauncher(shlex.join(hiding(hidden))))
        with flox.ParslBackend(provider, shared_dir=hidden, max_workers_per_node=2) as backend:
            yield backend
