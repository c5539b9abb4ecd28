"""A user's first steps, with the real `globus-compute-endpoint start` and RabbitMQ."""

import json
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import flox
from flox.backends.globus.service import restarts
from flox.cli.endpoint import endpoint as endpoint_commands
from flox.datasets.digits import load_digits
from flox.trainers import DeltaTrainer, MLPTrainer
from tests.backends.globus.federating import error_of, eventually, statuses
from tests.rigs.globus import run_real_endpoint
from tests.study.backends import check_a_study


def test_the_workstation_configuration_checks_trains_and_outlasts_its_user_endpoint(
    globus, service, broker, tmp_path, monkeypatch
):
    arguments = ["init", "workstation", "--output-dir", str(tmp_path / "endpoints")]
    assert CliRunner().invoke(endpoint_commands, arguments).exit_code == 0

    with run_real_endpoint(service, tmp_path / "endpoints" / "flox", broker) as endpoint:
        controller = globus.controller({"desk": endpoint}, DeltaTrainer(size=2_000_000))
        report = controller.check()
        run = controller.run(2)
        interrupted = run_while_the_user_endpoint_stops(globus, endpoint, tmp_path, monkeypatch)

    assert report.ok, report
    assert report.rows[0]["transfer"] == "2 pieces"
    assert np.all(run.weights["values"] == 2)
    assert [task["status"] for task in run.tasks] == ["ok", "ok"]
    assert statuses(interrupted, "desk") == ["lost", "ok"]
    assert "user endpoint that held the task stopped" in error_of(interrupted, "desk")


def run_while_the_user_endpoint_stops(globus, endpoint, folder, monkeypatch):
    class HangingOnce(DeltaTrainer):
        def fit(self, weights, data, config):
            if not (began := Path(config["began"])).exists():
                began.touch()
                time.sleep(600)
            return super().fit(weights, data, config)

    monkeypatch.setattr(restarts, "_GREETING_PAUSE", 3.0)
    monkeypatch.setattr(restarts, "_STARTUP_ALLOWANCE", 0.0)
    config = {"began": str(folder / "began")}
    controller = globus.controller({"desk": endpoint}, HangingOnce(), config=config, folder="stop")
    with pytest.warns(flox.FloxWarning, match="needed a retry"):
        background = controller.start(1, progress=False)
        eventually((folder / "began").exists)
        # By a greeting's answer the task is acknowledged, so RabbitMQ does not deliver it again.
        answers = []
        endpoint.rewrite_result = lambda answer: answers.append(answer) or answer
        eventually(lambda: answers)
        (pid_file,) = folder.glob("endpoints/uep.*/daemon.pid")
        psutil.Process(int(pid_file.read_text())).terminate()
        return background.wait()


def test_the_locked_down_configuration_trains_what_is_listed_and_nothing_else(
    globus, service, broker, tmp_path, monkeypatch
):
    class Shipped(MLPTrainer):
        pass

    for name, value in service.environment().items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "endpoints" / "flox"
    arguments = ["init", "locked-down", "--output-dir", str(folder.parent)]
    assert CliRunner().invoke(endpoint_commands, arguments).exit_code == 0
    function_id = CliRunner().invoke(endpoint_commands, ["register"]).stdout.strip()
    inside, outside = flox.datasets.split(*load_digits(), tmp_path / "data", endpoints=2)
    edit(folder / "config.yaml", "00000000-0000-0000-0000-000000000000", function_id)
    edit(folder / "site_policy.yaml", "/data/study", inside)

    def train(trainer, path_dir=inside, **options):
        backend = globus.backend(endpoint, **{"function_id": function_id, **options})
        controller = globus.controller(
            {"ward": backend},
            trainer,
            config={"path_dir": path_dir},
            folder=str(uuid.uuid4()),
            schedule=flox.Synchronous(retries=0),
        )
        return controller.run(2)

    with run_real_endpoint(service, folder, broker) as endpoint:
        variables = folder / "user_environment.yaml"
        written = variables.read_text()
        stray_space = written.replace("\nFLOX_SITE", "\n FLOX_SITE")
        for number, broken in enumerate([stray_space, "", None], start=1):
            variables.unlink() if broken is None else variables.write_text(broken)
            # Globus drops a request to start workers while those that just failed are ending.
            options = {"user_endpoint_config": {"workers": number + 2}}
            with pytest.raises(flox.FloxError, match="a_valid_user_environment_yaml"):
                train(MLPTrainer([64, 10]), outside, **options)
        # With a template that lets them start, the workers themselves refuse.
        template = folder / "user_config_template.yaml.j2"
        edit(template, "{{ a_valid_user_environment_yaml_with_FLOX_SITE_POLICY }}", "")
        variables.write_text(stray_space)
        with pytest.raises(flox.FloxError, match="workers were started without it"):
            train(Shipped([64, 10]), outside, user_endpoint_config={"workers": 1})
        variables.write_text(written)

        mlp = MLPTrainer([64, 10])
        first, second = train(mlp).rounds
        assert second["train_loss"] < first["train_loss"]
        with pytest.raises(flox.FloxError, match=r"policy \(allow_shipped_code\)"):
            train(Shipped([64, 10]))
        with pytest.raises(flox.FloxError, match=r"policy \(data_roots\)"):
            train(mlp, inside / ".." / outside.name)
        with pytest.raises(flox.FloxError, match=r"policy \(stores\)"):
            train(mlp, store=str(tmp_path / "store"))
        with pytest.raises(flox.FloxError, match="allow"):
            train(mlp, function_id=None)
        lines = map(json.loads, (folder / "audit.jsonl").read_text().splitlines())
        check_a_study(globus.backend(endpoint, function_id=function_id), inside / "tables")

    assert [line["status"] for line in lines] == ["rejected", "ok", "ok", *["rejected"] * 3]


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, str(new)))
