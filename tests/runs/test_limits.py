"""What saves also loads, costs grow with the job, and damaged files take little memory."""

import csv
import json
import os
import shutil

import numpy as np
import pytest

import flox
from flox import Checkpoint, CheckpointManager
from flox.runs.table import CsvTable
from flox.trainers import DeltaTrainer
from tests.rigs.processes import run_script


@pytest.fixture
def table(tmp_path):
    table = CsvTable(tmp_path / "t.csv", ["round"])
    table.cut_after(0)
    return table


def test_a_new_name_in_each_round_costs_a_bounded_number_of_copies_and_loses_nothing(table):
    copies, rows = 0, [{"round": n, f"train_{n}": n / 2, "train_loss": 1} for n in range(1, 301)]
    rows[-1]["test_loss"] = 0.25
    with pytest.warns(flox.FloxWarning, match="limit of new columns at 'train_111'"):
        for row in rows:
            with table.path.open() as before:
                table.append([row])
                copies += not os.path.samestat(os.fstat(before.fileno()), table.path.stat())
    assert copies == 112
    assert [{k: v for k, v in row.items() if v is not None} for row in table.rows()] == rows
    *_, last = csv.DictReader(table.path.read_text().splitlines())
    assert (last["test_loss"], json.loads(last["further_columns"])) == ("0.25", {"train_300": 150})


def test_a_run_with_such_names_shows_itself_and_goes_on(federate, monkeypatch):
    class Inventive(DeltaTrainer):
        def fit(self, weights, data, config):
            return flox.Update(weights, 1, {f"m{config['round']}": 1.5})

    monkeypatch.setattr("flox.runs.table._LATE_COLUMNS", 0)
    with pytest.warns(flox.FloxWarning, match="limit of new columns"):
        federate(Inventive()).run(14)
    run = federate(Inventive()).run(15)
    assert all(row[f"train_m{row['round']}"] == 1.5 for row in (*run.rounds, *run.tasks))
    assert "15 rounds" in str(run)
    assert run.rounds_frame()["train_m13"].count() == 1


def test_a_row_with_too_many_further_values_says_so(table):
    with pytest.warns(flox.FloxWarning) as caught:
        table.append([{"round": 1, **{f"name {n}": n for n in range(10_000)}}])
    (row,) = table.rows()
    assert f"leaves {10_001 - len(row):,} values out" in str(caught[-1].message)


def test_a_key_with_the_name_of_the_overflow_column_is_kept(table):
    with pytest.warns(flox.FloxWarning):
        table.append([{"round": 1, "further_columns": '{"round": 9}'}])
    assert list(table.rows()) == [{"round": 1, "further_columns": '{"round": 9}'}]


def test_saving_does_not_list_the_checkpoints(federate, monkeypatch):
    listings, rounds = [], CheckpointManager.rounds
    monkeypatch.setattr(CheckpointManager, "rounds", lambda m: listings.append(1) or rounds(m))
    federate(DeltaTrainer(), checkpoints=flox.Checkpoints(keep_total=None)).run(30)
    assert len(listings) < 15


def test_scaffolds_state_for_65_000_long_names_loads(tmp_path):
    names, count = [f"{number:0200}" for number in range(65_000)], np.array(3)
    state = {f"samples/{name}": count for name in names}
    CheckpointManager(tmp_path).save(Checkpoint(1, {"w": np.zeros(1)}, strategy_state=state))
    loaded = CheckpointManager(tmp_path).load().strategy_state
    assert (list(loaded), loaded[f"samples/{names[-1]}"]) == (list(state), 3)


@pytest.mark.parametrize(
    "part", [{"strategy_state": {"n" * 2000: np.zeros(1)}}, {"config": {"n": "n" * 2000}}]
)
def test_what_would_not_load_is_not_saved(tmp_path, monkeypatch, part):
    monkeypatch.setattr("flox.core.files.bounded.MAX_JSON_BYTES", 1500)
    with pytest.raises(flox.FloxError, match=r"cannot be saved.*limit of 1,500 bytes"):
        CheckpointManager(tmp_path).save(Checkpoint(1, {"w": np.zeros(1)}, **part))
    assert not list(tmp_path.iterdir())


def test_names_that_no_checkpoint_can_hold_are_refused_before_a_round(federate):
    configs = {"\N{HOSPITAL}" * 199 + str(n): {"tasks_per_endpoint": 4000} for n in range(10)}
    with pytest.raises(flox.FloxError, match="names of a round's 40,000 tasks would take"):
        federate(DeltaTrainer(), configs).run(1)


def extend(path):
    os.truncate(path, 2**34)


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def writing(content):
    return lambda path: path.write_bytes(content() if callable(content) else content)


def add_a_bare_change(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"changes": [1]}))


def claim_a_huge_tensor(path):
    header = json.dumps({"w": {"dtype": "U8", "shape": [2**34], "data_offsets": [0, 2**34]}})
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode())
    os.truncate(path, 8 + len(header) + 2**34)


LAST = "checkpoints/round-000002"


def with_keys(**values):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | values))


WIDE = b"round," + b",".join(b"c%d" % number for number in range(4000)) + b"\n"
#: The file, its damage, and what running again says. With no error, the run ends whole.
DAMAGES = [
    ("run.json", extend, "run.json is damaged"),
    ("run.json", writing(b"[" * 100_000), "nested too deeply"),
    ("run.json", writing(lambda: b"[" + b"{}," * 6_000_000), "5,000,000 JSON values"),
    ("run.json", writing(b'{"format_version": 1, "flox_version": 0}'), "'run_id' is missing"),
    ("run.json", add_a_bare_change, "a change lacks its round"),
    ("run.json", with_keys(more=json.loads("[" * 300 + "]" * 300)), "nested too deeply"),
    ("run.json", with_keys(fingerprints=[{}]), "fingerprints are not whole"),
    ("run.json", make_pipe, "Not a regular file"),
    ("rounds.csv", extend, None),
    ("rounds.csv", writing(WIDE + b"1\n" * 100_000), "far shorter than its header"),
    ("rounds.csv", writing(b'round,a\n1,"' + b"x\n" * 100_000), "field larger"),
    ("rounds.csv", writing(b"round,finish_timestamp\n1,29/12/2026\n"), None),
    ("tasks.csv", writing(lambda: b"x" * 20_000_000), "a line is longer"),
    ("tasks.csv", writing(b"round\n" + b"9" * 5000 + b"\n"), "does not begin with its round"),
    ("tasks.csv", writing(b"round\n" + b"\n" * 300_000), "nearly empty"),
    ("tasks.csv", make_pipe, "Not a regular file"),
    ("hparams.csv", make_pipe, None),
    ("model.safetensors", extend, None),
    (f"{LAST}/checkpoint.json", extend, None),
    (f"{LAST}/model.safetensors", claim_a_huge_tensor, None),
    (f"{LAST}/model.safetensors", make_pipe, None),
    (f"{LAST}/strategy.safetensors", extend, None),
    (f"{LAST}/strategy.safetensors", claim_a_huge_tensor, None),
]


def test_damaged_files_are_named_or_passed_over_in_little_memory(federate, tmp_path):
    whole = federate(DeltaTrainer(), strategy=flox.strategies.FedAdam()).run(2).path
    for number, (name, damage, _) in enumerate(DAMAGES):
        damage(shutil.copytree(whole, tmp_path / str(number)) / name)
    script = f"""
        import resource, warnings
        from concurrent.futures import ThreadPoolExecutor
        import flox

        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        warnings.simplefilter("ignore")
        endpoint = flox.Endpoint("a", backend=flox.ExecutorBackend(ThreadPoolExecutor(1)))
        for number in range({len(DAMAGES)}):
            options = dict(strategy=flox.strategies.FedAdam(), output_dir=str(number))
            try:
                flox.Run.open(str(number)).rounds
                controller = flox.Controller([endpoint], flox.trainers.DeltaTrainer(), **options)
                print(controller.run(3, progress=False).rounds[-1]["round"])
            except flox.FloxError as error:
                print(error)
    """
    said = run_script(tmp_path, script).splitlines()
    for (name, _, cause), words in zip(DAMAGES, said, strict=True):
        assert words == "3" if cause is None else name in words and cause in words, (name, words)
