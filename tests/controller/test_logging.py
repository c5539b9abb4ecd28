"""flox's log, which is silent until it is asked for."""

import logging
import re

import pytest

import flox
from flox.trainers import DeltaTrainer
from tests.rigs.processes import flox_command


class Failing(DeltaTrainer):
    def fit(self, weights, data, config):
        if config["endpoint"] == "bad":
            raise ValueError("one\n\x1b[2Jtwo")
        return super().fit(weights, data, config)


@pytest.mark.filterwarnings("ignore::flox.FloxWarning")
def test_each_attempt_is_logged_without_its_error_below_warning(federate, caplog):
    with caplog.at_level(logging.DEBUG, "flox"):
        federate(Failing(), ["good", "bad"]).run(1, progress=False)
    assert {record.name.partition(".")[0] for record in caplog.records} == {"flox"}
    assert max(record.levelno for record in caplog.records) == logging.INFO
    assert all(message.isprintable() for message in caplog.messages)
    assert "two" not in caplog.text
    ends = re.findall(r"endpoint '(\w+)', train task \S+?(-try2)?: (\w+), .* after", caplog.text)
    assert sorted(ends) == [("bad", "", "error"), ("bad", "-try2", "error"), ("good", "", "ok")]


def test_a_long_wait_says_for_whom(federate, caplog, monkeypatch):
    monkeypatch.setattr("flox.controller.dispatch.dispatcher._REMINDER_SECONDS", 0)
    with caplog.at_level(logging.INFO, "flox"):
        federate(DeltaTrainer(), {"slow": {"sleep": 1}}).run(1, progress=False)
    assert re.search(
        r"waiting for 1 task: 'slow' for .* \((running|waiting|its worker)", caplog.text
    )


def test_the_command_logs_only_with_verbose(tmp_path):
    (tmp_path / "f.yaml").write_text("trainer: delta\nendpoints: [{name: a}]\nrounds: 1")
    quiet, verbose = (flox_command("run", "f.yaml", *v, cwd=tmp_path) for v in ([], ["-v"]))
    assert (quiet.returncode, quiet.stderr, verbose.returncode) == (0, "", 0)
    assert re.search(
        r"^\d\d:\d\d:\d\d endpoint 'a', train task \S+: ok, .* after", verbose.stderr, re.M
    )
    assert flox.Run.open(next((tmp_path / "runs").iterdir())).rounds
