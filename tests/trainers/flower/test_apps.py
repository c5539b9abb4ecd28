"""`ClientApp`s, against the same apps under Flower's own `ServerApp` and `FedAvg`."""

import re
import uuid
from importlib import import_module

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import flox
from flox.core.errors import FloxWarning, RunDirectoryError, SettingsError
from flox.trainers import FlowerTrainer
from tests.trainers.flower import apps

WEIGHTS = {"0": np.zeros(2)}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Write the project, outside the working folder. Return its package's name and its app."""

    def write(server=apps.SERVER):
        apps.write_project(tmp_path / "project", package := f"app_{uuid.uuid4().hex}", server)
        monkeypatch.syspath_prepend(tmp_path / "project")
        return package, import_module(f"{package}.client_app").app

    return write


@pytest.mark.parametrize("changes", [{}, {"start": -1.0, "learning_rate": 0.02}])
def test_an_app_gives_flowers_model_and_metrics(federate, project, monkeypatch, changes):
    package, app = project()
    monkeypatch.setattr("__main__.app", app, raising=False)  # As when a script imports it.
    trainer, config = FlowerTrainer(app), changes
    assert federate(trainer, "abc", config=config).check(progress=False).ok
    (first := federate(trainer, "abc", config=config)).run(1, progress=False)
    assert first.evaluate(progress=False) == first.evaluate(progress=False)
    run = federate(trainer, "abc", config=config).run(3, progress=False)

    run_config = apps.RUN_CONFIG | {key.replace("_", "-"): v for key, v in changes.items()}
    result = apps.result_in_flower(package, monkeypatch, 3, run_config)
    apps.assert_same_model(trainer.load_model(run), result)
    last = run.rounds[-1]
    assert last["train_loss"] == pytest.approx(result.train_metrics_clientapp[3]["train_loss"])
    spread = [last[f"eval_spread/{place}"] for place in range(4)]
    assert spread == pytest.approx(result.evaluate_metrics_clientapp[3]["spread"])
    assert last["test_sum"] == pytest.approx(result.evaluate_metrics_serverapp[3]["sum"])


def test_an_edit_of_the_run_config_is_noticed(federate, project, tmp_path):
    trainer, file = FlowerTrainer(project()[1]), tmp_path / "project" / "pyproject.toml"
    first = federate(trainer).run(1, progress=False)
    assert federate(trainer).run(1, progress=False).rounds == first.rounds
    file.write_text(file.read_text().replace("scale = 1.5", "scale = 2.5"))
    with pytest.raises(RunDirectoryError, match=r"run_config\.data\.scale was 1\.5 and is 2\.5"):
        federate(trainer).run(1, progress=False)
    file.write_text("[tool")
    with pytest.raises(SettingsError, match=r"pyproject\.toml cannot be read"):
        federate(trainer)


def test_an_app_from_a_notebook_ships_with_its_server(federate, project, monkeypatch):
    cells = [{"__name__": "__main__"}, {"__name__": "__main__"}]
    exec(apps.CLIENT, cells[0])
    exec(apps.SERVER, cells[1])
    trainer = FlowerTrainer(cells[0]["app"], server_app=cells[1]["app"], run_config=apps.RUN_CONFIG)
    run = federate(trainer, "ab").run(3, progress=False)
    result = apps.result_in_flower(project()[0], monkeypatch, 2)
    apps.assert_same_model(trainer.load_model(run), result)


def test_another_strategy_is_not_replaced_in_silence(federate, project):
    trainer = FlowerTrainer(project(apps.SERVER.replace("FedAvg", "FedMedian"))[1])
    with pytest.raises(SettingsError, match="trains with the strategy FedMedian"):
        federate(trainer)
    strategy = flox.strategies.FedAvg(aggregator=flox.strategies.Median())
    assert federate(trainer, strategy=strategy).run(1, progress=False).weights["a.bias"] != 1


def test_a_server_that_fails_says_how_to_do_without_it(federate, project):
    _, app = project("import no_such_package")
    with pytest.raises(SettingsError, match=r"no_such_package.*server_app=False"):
        federate(FlowerTrainer(app))
    with pytest.raises(flox.FloxError, match="Give FlowerTrainer an initial_parameters_fn"):
        federate(FlowerTrainer(app, server_app=False)).run(1, progress=False)


def app_that(handle):
    """An app that returns the model, with the metrics or the error that `handle` gives."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        if isinstance(given := handle(message.content, context), Error):
            return Message(given, reply_to=message)
        records = {"arrays": message.content["arrays"], "metrics": MetricRecord(given)}
        return Message(RecordDict(records), reply_to=message)

    return app


def test_a_server_with_its_own_loop_gives_its_first_message(federate):
    server = ServerApp()

    @server.main()
    def main(grid, context):
        content = RecordDict({"arrays": ArrayRecord([np.random.rand(2)])})
        grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()])

    trainer = FlowerTrainer(app_that(lambda *_: {"num-examples": 1}), server_app=server)
    with pytest.raises(SettingsError, match="a loop of its own"):
        federate(trainer)
    first = [trainer.for_run({}, seed, flox.strategies.FedAvg()) for seed in (0, 0, 1)]
    same, again, other = (one.initial_weights(0)["0"].tolist() for one in first)
    assert same == again != other


@pytest.mark.parametrize(("config", "rate"), [({}, 0.5), ({"learning_rate": 0.25}, 0.25)])
def test_without_a_server_the_message_has_the_run_config(config, rate):
    def handle(content, context):
        seen = {"rate": content["config"]["lr"], "own": context.run_config["learning-rate"]}
        return {"num-examples": 3, "sizes": content["config"]["sizes"], **seen}

    trainer = FlowerTrainer(app_that(handle), run_config={"learning-rate": 0.5})
    update = trainer.fit(WEIGHTS, None, {"sizes": [4, 2], **config})
    assert update.metrics == {"rate": rate, "own": rate, "sizes/0": 4, "sizes/1": 2}


@pytest.mark.parametrize(
    ("handle", "message"),
    [
        (lambda content, _: content["config"]["lr"], r"controller config=\{'lr': \.\.\.\}"),
        (lambda content, _: content.array_records["net"], r"messages=\{'arrayrecord_key': 'net'\}"),
        (lambda _, context: context.run_config["depth"], "'depth' from run_config"),
        (lambda _, context: context.node_config["file"], r"each endpoint config=\{'file'"),
        (lambda *_: {"rows": 3}, "whole number under 'num-examples'.*weighted_by_key"),
        (lambda *_: Error(7, "no data today"), "error 7: no data today"),
    ],
)
def test_what_is_lacking_is_named(handle, message):
    with pytest.raises(flox.FloxError, match=message):
        FlowerTrainer(app_that(handle)).fit(WEIGHTS, None, {})


def test_the_apps_own_faults_stay_as_they_are():
    trainer = FlowerTrainer(app_that(lambda *_: {}["mine"]))
    with pytest.raises(KeyError, match="mine"):
        trainer.fit(WEIGHTS, None, {})
    with pytest.raises(SettingsError, match=r"no function under @app\.evaluate\(\)"):
        trainer.check_data(WEIGHTS, None, {"split": "test"})


def test_a_torch_model_is_the_first_model_and_loads_the_last(federate):
    torch = pytest.importorskip("torch")
    app = app_that(lambda *_: {"num-examples": 1})
    trainer = FlowerTrainer(app, initial_parameters_fn=lambda: torch.nn.BatchNorm1d(2))
    weights = trainer.fit(trainer.initial_weights_at_endpoint(None, {}), None, {}).weights
    record = trainer.load_model(weights)
    torch.nn.BatchNorm1d(2).load_state_dict(record.to_torch_state_dict())
    run = federate(FlowerTrainer(app), initial_weights=record).run(1, progress=False)
    np.testing.assert_equal(run.weights, weights)
    with pytest.raises(SettingsError, match="buffers has 2, but the tensors have names"):
        FlowerTrainer(app, buffers=[2]).fit(weights, None, {})


def diary_app(failed=None):
    """An app that notes each call in its state, and reports how often it has each."""
    app = ClientApp()

    def noting(message, context):
        kind, number = message.metadata.message_type, message.content["config"]["server-round"]
        calls = [*context.state.get("diary", {"calls": []})["calls"], f"{kind[0]}{number}"]
        context.state["diary"] = ConfigRecord({"calls": calls})
        if calls[-1] == "e2" and failed and not failed.exists():
            failed.touch()
            return Message(Error(1, "try again"), reply_to=message)
        metrics = MetricRecord({"num-examples": 1} | {c: calls.count(c) for c in calls})
        records = {"arrays": message.content["arrays"], "metrics": metrics}
        return Message(RecordDict(records), reply_to=message)

    app.train()(noting)
    app.evaluate()(noting)
    return app


def diary_in(row):
    """The calls that the endpoints remember, each once."""
    found = {name[5:]: n for name, n in row.items() if re.fullmatch(r"eval_[te]\d", name) and n}
    assert list(found.values()) == pytest.approx([1] * len(found))
    return sorted(found)


@pytest.mark.parametrize("how", ["retried", "grouped", "masked"])
def test_the_state_of_each_due_evaluation_counts_once(shared_workers, tmp_path, how):
    group, mean = "g" * (how == "grouped") or None, flox.strategies.SecureMean()
    controller = flox.Controller(
        [
            flox.Endpoint(name, backend=shared_workers, group=group, state_dir=tmp_path)
            for name in "abc"
        ],
        FlowerTrainer(diary_app(tmp_path / "failed" if how == "retried" else None)),
        strategy=flox.strategies.FedAvg(aggregator=mean) if how == "masked" else None,
        config={"evaluate": True},
        initial_weights=WEIGHTS,
        output_dir=tmp_path / "run",
    )
    controller.run(3, rounds_per_eval=2, progress=False)  # Round 3 is scored only as the last.
    last = controller.run(4, rounds_per_eval=2, progress=False).rounds[-1]
    assert diary_in(last) == ["e2", "e4", "t1", "t2", "t3", "t4"]
    assert last["eval_participants"] == 3


def test_an_evaluation_leaves_the_state_of_a_training_that_is_out(federate):
    options = {"initial_weights": WEIGHTS, "schedule": flox.Asynchronous(buffer_size=1)}
    trainer = FlowerTrainer(diary_app(), buffers=[])
    run = federate(trainer, "abc", config={"evaluate": True}, **options).run(6, progress=False)
    assert {task["status"] for task in run.tasks} <= {"ok", "aborted"}
    assert run.rounds[-1]["eval_e5"] > 0


@pytest.mark.parametrize(
    ("has_server", "options", "count"),
    [
        (True, {}, 2),  # Flower's FedAvg asks at least two.
        (True, {"config": {"fraction_train": 0.7}}, 3),
        (True, {"selector": flox.strategies.RandomSelector(4)}, 4),
        (False, {}, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:.*never contributed")
def test_the_apps_fractions_are_followed_or_named(federate, has_server, options, count):
    server = ServerApp()

    @server.main()
    def main(grid, context):
        fractions = (context.run_config[f"fraction-{kind}"] for kind in ("train", "evaluate"))
        FedAvg(*fractions).start(grid, ArrayRecord([np.zeros(2)]))

    run_config = {"fraction-train": 0.25, "fraction-evaluate": 0.5}
    trainer = FlowerTrainer(diary_app(), server_app=has_server and server, run_config=run_config)
    with pytest.warns(FloxWarning, match=r"fraction_evaluate=0\.5.*Set `evaluate`") as told:
        controller = federate(trainer, "abcde", initial_weights=WEIGHTS, **options)
        rows = controller.run(2, progress=False).rounds
    assert [(row["participants"], row["eval_participants"]) for row in rows] == [(count, 5)] * 2
    assert sum("fraction" in str(each.message) for each in told) == 1


@pytest.mark.parametrize("config", [{"evaluate": False}, lambda round: {"fraction_evaluate": 0}])
def test_the_config_turns_the_apps_evaluation_off(federate, config):
    trainer = FlowerTrainer(diary_app(), run_config={"fraction-evaluate": 0.5})
    run = federate(trainer, config=config, initial_weights=WEIGHTS).run(1, progress=False)
    assert [task["kind"] for task in run.tasks] == ["train"]


class Adding(NumPyClient):
    def get_parameters(self, config):
        return [np.zeros(2)]

    def fit(self, parameters, config):
        return [parameters[0] + config["amount"]], 5, {"note": "done"}

    def evaluate(self, parameters, config):
        return float(parameters[0].sum()), 4, {"accuracy": 0.5}


def doubling(message, context, call_next):
    for config in message.content.config_records.values():
        config["amount"] *= 2
    return call_next(message, context)


@pytest.mark.parametrize("has_server", [False, True])
def test_an_app_from_a_client_fn_runs_through_its_mods(federate, has_server):
    def server_fn(context):
        first = ndarrays_to_parameters([np.ones(2)])
        strategy = OlderFedAvg(
            initial_parameters=first, evaluate_fn=lambda number, arrays, _: (arrays[0][0], {})
        )
        return ServerAppComponents(strategy=strategy)

    app = ClientApp(client_fn=lambda context: Adding().to_client(), mods=[doubling])
    trainer = FlowerTrainer(app, server_app=has_server and ServerApp(server_fn=server_fn))
    run = federate(trainer, config={"amount": 3, "evaluate": True}).run(2, progress=False)
    np.testing.assert_equal(trainer.load_model(run), [np.full(2, 12 + has_server)])
    last = run.rounds[-1]
    assert (last["samples_count"], last["eval_accuracy"]) == (5, 0.5)
    assert last["eval_loss"] == 2 * (12 + has_server)
    assert last.get("test_loss") == (13 if has_server else None)
