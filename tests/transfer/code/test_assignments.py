"""Variables of a module that the script has set."""

import json
import sys

import numpy as np
import pytest

from flox.client.entry import execute
from flox.core.messages import Reply, Request
from flox.transfer.code.program import Program

SETTINGS = """
    RATE = 1
    OPTIONS = {"sizes": [2, 3]}
    NAMES = ["a"]
    PLACE = "here"
    if __import__("sys").flags.isolated:
        PLACE = "there"
    TOKEN = None
    _kept = None

    class Config:
        rate: float = 1.0

        def __init__(self):
            self.rate = Config.rate

    def keep():
        global _kept
        _kept = PLACE
"""
MODEL = """
    import settings
    from settings import RATE, Config

    settings.NAMES.append("b")

    def values():
        return [settings.RATE, RATE, settings.OPTIONS, Config().rate]

    def local_values():
        return [settings.NAMES, settings.PLACE, settings._kept]
"""


@pytest.fixture
def model(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    project.write("settings.py", SETTINGS)
    project.write("model.py", MODEL)
    return project.load("model")


def at(worker, function):
    return worker.evaluate(Program({"x": function}).package(worker.version), "x()")


def test_an_endpoint_has_the_values_that_the_controller_has(model, any_worker):
    for rate in [0.5, *np.linspace(1, 2, 2)]:
        model.settings.RATE = model.Config.rate = rate
        model.settings.OPTIONS["sizes"][0] += 1
        assert at(any_worker, model.values) == model.values()


def test_what_the_modules_change_themselves_is_the_endpoints_own(model, worker):
    model.settings.keep()
    assert at(worker, model.local_values) == [["a", "b"], "there", None]


def test_a_credential_stays_at_the_controller(model):
    model.settings.TOKEN = "hunter2"
    assert "hunter2" not in json.dumps(Program({"x": model.values}).package().to_json())


@pytest.mark.parametrize("was_sent_before", [False, True])
def test_an_edited_file_counts_and_not_the_old_value_in_memory(
    project, model, worker, was_sent_before
):
    if was_sent_before:
        assert at(worker, model.values)[0] == 1
    project.write("settings.py", SETTINGS.replace("RATE = 1", "RATE = 77"))
    assert at(worker, model.values)[:2] == [77, 77]
    model.settings.RATE = 5
    assert at(worker, model.values)[0] == 5


def test_an_edit_elsewhere_in_the_file_keeps_a_value(project, model, worker):
    model.settings.RATE = 5
    assert at(worker, model.values)[0] == 5
    project.write("settings.py", f"{SETTINGS}    OTHER = 2")
    assert at(worker, model.values)[0] == 5


def test_a_site_that_runs_its_own_copy_refuses_by_the_variables_name(model, tmp_path, monkeypatch):
    (tmp_path / "policy.yaml").write_text("allowed_code: [model:values]")
    monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
    model.Config.rate = 2
    package = Program({"x": model.values}).package()
    reply = Reply.decode(execute(Request("t", "probe", {}).encode(), package, dict)[0])
    assert reply.status == "rejected" and "settings.Config.rate" in reply.error


def test_a_sweep_trains_with_each_value_and_gets_no_old_result(project):
    project.write(
        "step.py",
        """
        import flox
        DELTA = 1

        class Step(flox.trainers.DeltaTrainer):
            def fit(self, weights, data, config):
                return super().fit(weights, data, {"delta": DELTA})
        """,
    )
    project.write(
        "sweep.py",
        """
        import json, flox, step

        def trained(folder):
            controller = flox.Controller([flox.Endpoint("a")], step.Step(), output_dir=folder)
            try:
                return float(controller.run(1, progress=False).weights["values"][0])
            except flox.FloxError as error:
                return str(error)

        results = []
        for step.DELTA, folder in [(2, "a"), (3, "b"), (3, "a"), (2, "a")]:
            results.append(trained(folder))
        print(json.dumps(results))
        """,
    )
    two, three, refusal, again = json.loads(project.run("sweep.py"))
    assert (two, three, again) == (2, 3, 2) and "module step" in refusal
