"""Runs with a study's client: every trainer, the stored encoding, and sites that have a policy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flox
from flox.trainers import MLPTrainer
from tests.rigs.processes import run_script

CONFIG = {"table": "table.csv"}


def patients(rows, seed, wards=("east", "west")):
    """Only a model that reads both features rightly can predict `cost` and `outcome`."""
    rng = np.random.default_rng(seed)
    signal, ward = rng.normal(size=rows), rng.choice(wards, rows)
    cost = signal + 2 * (ward == "east") - 1
    columns = {"stamp": 1e9 + signal, "ward": ward, "cost": cost}
    return pd.DataFrame(columns | {"outcome": np.where(cost > 0, "ill", "well")})


@pytest.fixture
def endpoints(endpoints_of):
    other = patients(200, 1, ["west", "north"]).rename(columns=str.upper).iloc[:, ::-1]
    return endpoints_of([patients(300, 0), other])


def client_of(endpoints, target="outcome", **config):
    return flox.Study(endpoints, config=CONFIG | config).client(target, ["stamp", "ward"])


@pytest.fixture
def controller_of(tmp_path):
    def build(endpoints, client, trainer=None, folder="run", **options):
        trainer = trainer or MLPTrainer([len(client.feature_names), 2])
        options["config"] = {"evaluate": True, **options.get("config", {})}
        output_dir = tmp_path / folder
        return flox.Controller(endpoints, trainer, client=client, output_dir=output_dir, **options)

    return build


def mlp(classes):
    trainer = MLPTrainer([4, classes or 1], task="classification" if classes else "regression")
    return trainer, trainer.predict


def with_torch(classes):
    torch = pytest.importorskip("torch")
    loss = {} if classes else {"loss_fn": torch.nn.MSELoss}
    trainer = flox.trainers.TorchTrainer(lambda: torch.nn.Linear(4, classes or 1), **loss)
    return trainer, lambda run, x: trainer.load_model(run)(torch.from_numpy(x)).detach()


def with_keras(classes):
    keras = pytest.importorskip("keras")

    def make_model():
        last = keras.layers.Dense(classes or 1, activation="softmax" if classes else None)
        model = keras.Sequential([keras.Input((4,)), last])
        model.compile("sgd", "sparse_categorical_crossentropy" if classes else "mse")
        return model

    trainer = flox.trainers.KerasTrainer(make_model)
    return trainer, lambda run, x: trainer.load_model(run).predict_on_batch(x)


def with_sklearn(classes):
    models = pytest.importorskip("sklearn.linear_model")
    estimator = models.SGDClassifier(loss="log_loss") if classes else models.SGDRegressor()
    trainer = flox.trainers.SklearnTrainer(estimator, classes=classes)
    return trainer, lambda run, x: trainer.load_model(run).predict(x)


@pytest.mark.parametrize("target", ["outcome", "cost"])
@pytest.mark.parametrize("build", [mlp, with_torch, with_keras, with_sklearn])
def test_every_trainer_learns_and_scores_a_new_table(endpoints, controller_of, build, target):
    client, new = client_of(endpoints, target), patients(200, 2)
    trainer, predict = build(client.classes and len(client.classes))
    config = {"learning_rate": 0.2, "epochs": 3}
    options = {"config": config, "test_data": client.labelled(new)}
    run = controller_of(endpoints, client, trainer, **options).run(4, progress=False)
    predicted = client.decode(predict(run, client.transform(new)))
    if client.classes:
        assert np.mean(predicted == new.outcome) > 0.9
    else:
        assert np.abs(predicted - new.cost).mean() < 0.25
    assert max(run.rounds[-1]["eval_loss"], run.rounds[-1]["test_loss"]) < 0.35


def test_the_client_carries_each_endpoints_table_sheet_and_filters(
    endpoints, controller_of, tmp_path
):
    first, second = patients(300, 0), patients(200, 1)
    with pd.ExcelWriter(Path(endpoints[1].path_dir, "book.xlsx")) as book:
        first.to_excel(book, sheet_name="old", index=False)
        second.to_excel(book, sheet_name="new", index=False)
    own = {"table": "book.xlsx", "sheet": "new", "where": [["cost", "<", 1]]}
    other = flox.Endpoint(
        "b", backend=endpoints[1].backend, path_dir=endpoints[1].path_dir, config=own
    )
    study = flox.Study([endpoints[0], other], config=CONFIG | {"where": [["cost", "<", 2]]})
    client = study.where("cost", ">", -2).client("outcome", ["stamp", "ward"])

    def rows(folder, **config):
        run = controller_of(endpoints, client, folder=folder, config=config).run(1, progress=False)
        return run.tasks_frame().groupby("endpoint").samples_count.sum().tolist()

    assert rows("plain") == [first.cost.between(-2, 2).sum(), second.cost.between(-2, 1).sum()]
    narrower = rows("narrower", where=[["cost", ">", -1]])
    assert narrower == [first.cost.between(-1, 2).sum(), second.cost.between(-1, 1).sum()]


def test_a_run_resumes_with_a_client_that_is_built_again(endpoints, controller_of):
    whole = controller_of(endpoints, client_of(endpoints), folder="whole").run(2, progress=False)
    for rounds in (1, 2, 2):
        run = controller_of(endpoints, client_of(endpoints)).run(rounds, progress=False)
    np.testing.assert_equal(run.weights, whole.weights)
    assert not run.record["changes"]


def test_a_changed_encoding_is_refused_and_the_stored_one_goes_on(endpoints, controller_of):
    run = controller_of(endpoints, client_of(endpoints)).run(1, progress=False)
    pd.concat([patients(300, 0), patients(50, 5)]).to_csv(
        Path(endpoints[0].path_dir, "table.csv"), index=False
    )
    changed = controller_of(endpoints, new := client_of(endpoints))
    elsewhere = controller_of(endpoints, new, folder="other", initial_weights=run)
    calls = [changed.evaluate, changed.cross_evaluate, lambda: elsewhere.evaluate(run)]
    for call in (lambda: changed.run(2), *calls):
        with pytest.raises(flox.FloxError, match=r"'stamp' had the centre .*TableClient\.load"):
            call()
    with pytest.warns(flox.FloxWarning, match="initial_weights may not suit this client"):
        elsewhere.run(1, progress=False)

    stored = controller_of(endpoints, flox.TableClient.load(run))
    with pytest.raises(flox.FloxError, match=r"data of endpoint 'a' has changed: .*table\.csv"):
        stored.run(1)
    with pytest.warns(flox.FloxWarning, match="training data of endpoint 'a' has changed"):
        assert len(stored.run(2, progress=False).rounds) == 2


def test_a_fork_scores_a_new_table_in_a_new_process(endpoints, controller_of, tmp_path):
    client, new = client_of(endpoints), patients(20, 2)
    run = controller_of(endpoints, client).run(1, progress=False)
    run.fork(tmp_path / "fork")
    new.to_csv(tmp_path / "new.csv")
    source = "import flox; print(flox.TableClient.load('fork').transform('new.csv').tolist())"
    assert json.loads(run_script(tmp_path, source)) == client.transform(new).tolist()

    record = json.loads((file := run.path / "client_record.json").read_text())
    for change, message in [
        ({"format_version": 2}, "upgrade flox"),
        ({"record": {"encoding": {"features": []}}}, "no whole encoding"),
    ]:
        file.write_text(json.dumps(record | change))
        for call in (lambda: flox.TableClient.load(run), controller_of(endpoints, client).evaluate):
            with pytest.raises(flox.FloxError, match=message):
                call()
    with pytest.raises(flox.FloxError, match="holds no run that was trained with a TableClient"):
        flox.TableClient.load(tmp_path)


@pytest.fixture
def policy(tmp_path, monkeypatch):
    def write(rules="", roots="sites0"):
        monkeypatch.setenv("FLOX_SITE_POLICY", str(file := tmp_path / "policy.yaml"))
        listed = "allow_shipped_code: false\nallowed_code: [flox.trainers:MLPTrainer]"
        file.write_text(f"data_roots: [{roots}]\naudit_log: audit.jsonl\n{listed}\n{rules}")

    return write


def test_a_locked_down_site_runs_the_client_within_its_rules(endpoints, controller_of, policy):
    expected = controller_of(endpoints, client_of(endpoints), folder="open").run(1, progress=False)
    policy("columns: [stamp, ward, outcome]")
    client = flox.Study(endpoints, config=CONFIG).client("outcome")
    controller = controller_of(endpoints, client)
    assert controller.check().ok
    np.testing.assert_equal(controller.run(1, progress=False).weights, expected.weights)
    policy("columns: [stamp, outcome]")
    with pytest.raises(flox.FloxError, match=r"\(columns\): the column 'ward' is not listed"):
        controller.run(2, progress=False)
    policy()
    outside = flox.TableClient(
        client.record_for_run()["encoding"], {"shared": {"table": "../../x.csv"}, "by_endpoint": {}}
    )
    with pytest.raises(flox.FloxError, match=r"\(data_roots\)"):
        controller_of(endpoints, outside, folder="outside").run(1, progress=False)


@pytest.mark.parametrize("is_public", [True, False])
@pytest.mark.filterwarnings("ignore:endpoint .b. withholds")
def test_a_site_with_a_privacy_rule_trains_on_an_encoding_from_elsewhere(
    endpoints, controller_of, policy, is_public
):
    client = client_of(endpoints[:1])
    public = flox.TableClient.from_table(patients(300, 0), "outcome", ["stamp", "ward"])
    assert public.record_for_run()["encoding"] == client.record_for_run()["encoding"]
    policy("privacy: {clip_norm: 1, noise_multiplier: 0.01}")
    with pytest.raises(flox.FloxError, match=r"\(privacy\)"):
        client_of(endpoints)
    config = {"evaluate": False} | (CONFIG if is_public else {})
    controller = controller_of(endpoints[1:], public if is_public else client, config=config)
    run, new = controller.run(5, progress=False), patients(200, 2, ["west"])
    outputs = MLPTrainer([3, 2]).predict(run, client.transform(new))
    assert np.mean(client.decode(outputs) == new.outcome) > 0.85


def number(column, scale=1.0):
    return {"column": column, "centre": 0.0, "scale": scale}


def classes(column, *levels):
    return {"column": column, "levels": list(levels)}


@pytest.fixture
def checked(endpoints_of, controller_of, policy):
    """What `check` tells of a site with a privacy rule: its training rows, and any problem."""
    table = patients(300, 0).assign(nodes=np.arange(300) % 12, dx=["flu"] * 297 + ["secret"] * 3)
    endpoints = endpoints_of([table.assign(bmi=table.cost[7:], ratio=np.inf)])
    policy("privacy: {clip_norm: 1, noise_multiplier: 1}")

    def check(target, *features, split_by=None, outputs=None, **config):
        encoding = {"target": target, "features": list(features), "split_by": split_by}
        client = flox.TableClient(encoding | {"options": {}})
        sizes = [len(client.feature_names), outputs or len(client.classes or [0])]
        trainer = MLPTrainer(sizes, task="classification" if sizes[1] > 1 else "regression")
        config |= CONFIG | {"evaluate": False}
        row = controller_of(endpoints, client, trainer, config=config).check(progress=False).rows[0]
        return row["samples_count"], row["problem"]

    return check


def test_under_a_privacy_rule_no_choice_changes_the_row_count(checked):
    cost, nodes = number("cost"), classes("nodes", 1)
    count, problem = checked(cost, number("stamp"))
    assert 220 < count < 260 and not problem
    assert checked(classes("outcome", "ill", "well"), number("bmi"), nodes) == (count, problem)
    assert checked(cost, number("stamp", scale=1e-300)) == (count, problem)
    assert checked(cost, nodes, max_categories=11) == (count, problem)
    assert checked(cost, nodes, min_cell_count=299) == (count, problem)
    assert "split_by would make" in checked(cost, nodes, split_by="stamp")[1]
    assert "every row needs a value" in checked(number("bmi"), nodes)[1]
    assert "every row needs a value" in checked(classes("outcome", "ill", "fine"), nodes)[1]


def test_under_a_privacy_rule_a_right_guess_fails_as_a_wrong_one_does(checked):
    def told(guess, *columns):
        return checked(*columns)[1].replace(guess, "?")

    cost = number("cost")
    right, wrong = (told(name, classes("dx", "flu", name), cost) for name in ("secret", "mumps"))
    assert right == wrong and "at least 5 rows" in right
    right, wrong = (told(n, cost, classes("nodes", n, f"{n}.0")) for n in ("11", "77"))
    assert right == wrong and "must hold text" in right


def test_under_a_privacy_rule_a_trainers_complaint_tells_no_maximum(checked):
    nodes, cost = number("nodes"), number("cost")
    assert all("DataError" in str(checked(nodes, cost, outputs=count)) for count in (11, 12))
    listed = classes("nodes", *range(13))
    assert "DataError" in checked(listed, cost, outputs=12)[1]
    assert not checked(listed, cost)[1]


def test_a_record_of_format_1_gives_the_same_features_for_ever(tmp_path):
    age = {"column": "age", "centre": 60.0, "scale": 10.0, "marks_missing": True}
    stage = {"column": "stage", "levels": ["I", "II"], "marks_missing": False}
    target = {"column": "died", "levels": ["no", "yes"]}
    encoding = {"target": target, "features": [age, stage], "split_by": None, "options": {}}
    record = {"encoding": encoding, "tables": {"shared": {"table": "t.csv"}, "by_endpoint": {}}}
    stored = {"format_version": 1, "flox_version": "0", "record": record}
    (tmp_path / "client_record.json").write_text(json.dumps(stored))
    new = pd.DataFrame({"age": [75, None], "stage": ["II", "I"], "died": ["yes", "no"]})
    x, y = flox.TableClient.load(tmp_path).labelled(new)
    assert (x.tolist(), y.tolist()) == ([[1.5, 0, 0, 1], [0, 1, 1, 0]], [1, 0])
