"""Training on tables from a federation file."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import flox
from flox.cli.federation_file import load
from flox.cli.main import commands

FILE = """
rounds: 1
output_dir: run
client: {type: table, target: sex, features: [age, stage]}
trainer: {type: mlp, layers: [n_features, 3, n_classes]}
config: {table: table.csv, evaluate: true}
endpoints:
  - {name: a, path_dir: sites0/a}
  - {name: c, path_dir: sites0/b}
"""


@pytest.fixture
def file(endpoints_of, wards, wire, tmp_path, monkeypatch):
    """The sites' tasks run in this process, where `wire` sees them."""
    endpoints_of([wards[0], wards[2]])
    monkeypatch.setattr(flox, "LocalBackend", lambda: flox.ExecutorBackend(wire))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.yaml").write_text(FILE)
    return tmp_path / "f.yaml"


def command(name, *arguments):
    done = CliRunner().invoke(commands, [name, "f.yaml", *arguments], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_check_run_and_evaluate_size_the_model_and_keep_the_first_encoding(file, wards, wire):
    assert "2 endpoints ready" in command("check")
    command("run")
    first = flox.TableClient.load("run")
    assert flox.Run.open("run").weights["layer0.weight"].shape == (6, 3)
    ages = pd.concat([wards[0], wards[2]]).age
    assert first.transform(wards[0].assign(age=ages.mean()))[0, 0] == pytest.approx(0, abs=1e-6)

    pd.concat([wards[2], wards[1].assign(stage="IV")]).to_csv("sites0/b/table.csv", index=False)
    assert "signs" in wire.text()
    wire.sent.clear()
    with pytest.warns(flox.FloxWarning, match="data of endpoint 'c' has changed"):
        command("run", "--rounds", "2")
    assert flox.TableClient.load("run").record_for_run() == first.record_for_run()
    latest = flox.Run.open("run").rounds[-1]["eval_loss"]
    for more in ([], ["--weights", "run/model.safetensors", "--output-dir", "other"]):
        assert json.loads(command("evaluate", "--json", *more))["eval_loss"] == latest
    command("run", "--set", "initial_weights=run", "--output-dir", "further")
    assert flox.TableClient.load("further").feature_names == first.feature_names
    assert "signs" not in wire.text()
    with pytest.raises(flox.FloxError, match=r"was trained with features \['age', 'stage'\]"):
        load(file, overrides=["client.features=[age]"])


def test_the_encoding_comes_from_some_sites_or_from_a_public_table(file, wards):
    wards[2].to_csv("public.csv", index=False)
    for number, key in enumerate(["from_endpoints=[c]", "from_table=public.csv"]):
        command("run", "--set", f"client.{key}", "--output-dir", str(number))
    some, public = (flox.Run.open(name) for name in "01")
    assert "stage=III" not in flox.TableClient.load(some).feature_names
    np.testing.assert_equal(some.weights, public.weights)


def test_a_run_with_secure_aggregation_masks_the_sums_for_its_encoding_too(file, wire):
    file.write_text(FILE + "  - {name: d, path_dir: sites0/a}\n")
    load(file)
    assert "signs" in wire.text()
    wire.sent.clear()
    command("run", "--set", "strategy={type: fedavg, aggregator: secure_mean}")
    assert "signs" not in "".join(name for arrays in wire.arrays() for name in arrays)
    assert flox.Run.open("run").rounds[-1]["participants"] == 3


def test_names_and_labels_stay_as_typed_and_reach_the_users_own_trainer(file, wards, tmp_path):
    frame = wards[0].rename(columns={"age": "2024", "stage": "on"})
    for site in "ab":
        frame.replace({"f": "no", "m": "yes"}).to_csv(f"sites0/{site}/table.csv", index=False)
    (tmp_path / "sized.py").write_text(
        "import flox\ndef make(inputs, outputs): return flox.trainers.MLPTrainer([inputs, outputs])"
    )
    client = "client={target: sex, features: [2024, on], classes: [yes, no, unsure]}"
    trainer = "trainer={type: 'sized.py:make', inputs: n_features, outputs: n_classes}"
    command("run", "--set", client, "--set", trainer)
    assert flox.TableClient.load("run").classes == ["yes", "no", "unsure"]
    assert flox.Run.open("run").weights["layer0.weight"].shape == (6, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("client=table", "the key 'target' is missing"),
        ("client.type=tabel", "Did you mean 'table'"),
        ("client.feature=[age]", "Did you mean 'features'"),
        ("client.target=stay", r"line 5: trainer.layers\[2\]: 'stay' is a regression target"),
        ("client.target=sexx", r"(?s)line 4: client: .*'a', 'c'.* no column 'sexx'"),
        ("client.from_endpoints=[b]", "there is no endpoint 'b'"),
        ("client.from_table=absent.csv", "absent.csv cannot be opened"),
        ("config.table=", "endpoint 'a' has no table"),
    ],
)
def test_mistakes_are_explained(file, override, message):
    with pytest.raises(flox.FloxError, match=message):
        load(file, overrides=[override])
