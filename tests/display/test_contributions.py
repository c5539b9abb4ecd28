import json
import re
import warnings

import pytest

import flox
from flox.display.html.report import write_report
from flox.display.live.notebook import live_view
from flox.runs.table import CsvTable
from flox.strategies import FedAvg, PrivateMean, RandomSelector
from flox.trainers import DeltaTrainer
from tests.display.reports import enlarged, rows_of, section

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


class Failing(DeltaTrainer):
    """Fails in the rounds `fails`, and at its first try in the rounds `stumbles`."""

    def fit(self, weights, data, config):
        from pathlib import Path

        if config["round"] in config.get("fails", ()):
            raise OSError("it is down")
        if config["round"] in config.get("stumbles", ()) and not Path(config["flag"]).exists():
            Path(config["flag"]).touch()
            raise OSError("not yet")
        return super().fit(weights, data, config)


class Reporting(flox.Client):
    """Adds the keys that the config has for this round to the result."""

    def run_round(self, config, trainer):
        return super().run_round(config, trainer) | config["keys"].get(str(config["round"]), {})


class Choosing:
    def __init__(self, *names):
        self.names = names

    def select(self, endpoints, seed, state):
        return self.names


def numbers_in(cell):
    ranges = re.findall(r"(\d+)(?: to (\d+))?", re.sub(r" and [\d,]+ more", ", ", cell))
    return {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}


@pytest.fixture(params=[False, True], ids=["full", "shareable"])
def opened(request, browser):
    def open_report(folder):
        page = browser.new_page()
        page.goto(write_report(folder, shareable=request.param).as_uri())
        return page

    return open_report


def test_rounds_are_right_under_retries_shares_resumes_and_forks(federate, opened, tmp_path):
    configs = {
        "north": {"stumbles": [2], "flag": str(tmp_path / "flag")},
        "south": {"fails": [2], "tasks_per_endpoint": 2},
        "gone": {},
        "down": {"fails": list(range(9))},
    }
    federate(Failing(), configs).run(3, progress=False)
    configs["late"] = configs.pop("gone")
    run = federate(Failing(), configs).run(6, progress=False)
    assert [row[:1] + row[2:] for row in rows_of(opened(run.path), "Who contributed")] == [
        ["down", "0 of 6", "-", "1 to 6", "always failed"],
        ["gone", "3 of 6", "1 to 3", "-", "removed from round 4"],
        ["late", "3 of 6", "4 to 6", "-", "added from round 4"],
        ["south", "5 of 6", "1, 3 to 6", "2", ""],
        ["north", "6 of 6", "1 to 6", "-", ""],
    ]
    page = opened(run.fork(tmp_path / "fork", round=3).path)
    assert [(row[0], row[3]) for row in rows_of(page, "Who contributed")] == [
        ("down", "-"),
        ("south", "1, 3"),
        ("gone, north", "1 to 3"),
    ]
    assert "Up to round 3, it is the original" in section(page, "Who contributed").inner_text()
    assert "No privacy rule was applied" in section(page, "Privacy").inner_text()


@pytest.mark.parametrize(
    "options", [{"selector": RandomSelector(2)}, {"schedule": flox.Asynchronous(buffer_size=2)}]
)
def test_rounds_are_those_whose_model_has_the_endpoints_update(federate, opened, options):
    class Marking(DeltaTrainer):
        def fit(self, weights, data, config):
            weights["values"][config["endpoint_index"]] += 1
            return flox.Update(weights, 1)

    names, models = ["east", "north", "south", "west"], [[0] * 4]
    keep = [lambda event: models.append(event.weights["values"].tolist())]
    run = federate(Marking(size=4), names, **options).run(14, callbacks=keep, progress=False)
    rows = rows_of(opened(run.path), "Who contributed")
    assert {name: numbers_in(row[3]) for row in rows for name in row[0].split(", ")} == {
        name: {n for n in range(1, 15) if models[n][index] != models[n - 1][index]}
        for index, name in enumerate(names)
    }


def test_the_good_updates_of_a_round_that_failed_are_no_contribution(federate, opened, tmp_path):
    configs = {"north": {"fails": [2]}, "south": {"fails": [2]}, "west": {"fails": [1]}}
    controller = federate(Failing(), configs, schedule=flox.Synchronous(min_endpoints=2))
    with pytest.raises(flox.FloxError), pytest.warns(match=r"never contributed: west \(always"):
        controller.run(2)
    assert rows_of(opened(tmp_path / "run"), "Who contributed")[0][:3] == ["west", "", "0 of 1"]


def test_each_privacy_rule_is_shown_with_its_rounds_and_what_it_spent(federate, opened):
    def site(noise, epsilon):
        rule = {"privacy_level": "endpoint", "clip_norm": 2, "noise_multiplier": noise}
        budget = {"max_epsilon": 8, "delta": 1e-6, "epsilon": epsilon}
        return {f"site_{key}": value for key, value in (rule | budget).items()}

    dpsgd = {"dpsgd_clip_norm": 1, "dpsgd_noise_multiplier": 1.5, "delta": 1e-5}
    keys = {
        "north": {"2": site(3, 1.25), "3": site(3, 2.5), "4": site(5, 2.75)},
        "south": {str(n): dpsgd | {"epsilon": n / 10, "metrics_withheld": True} for n in range(5)},
        "west": {"1": {"epsilon": 0.9}},
    }
    configs = {name: {"keys": own} for name, own in keys.items()}
    strategy = FedAvg(aggregator=PrivateMean(4, 7))
    run = federate(DeltaTrainer(), configs, client=Reporting(), strategy=strategy).run(4)
    page = opened(run.path)
    rows, everywhere = rows_of(page, "Privacy"), "all that it contributed to"
    assert [row[:3] + row[4:] for row in rows] == [
        ["north", "1", "none", "-"],
        [
            "north",
            "2, 3",
            "site rule, level endpoint",
            "epsilon 2.5 of a budget of 8, at delta 1e-06",
        ],
        [
            "north",
            "4",
            "site rule, level endpoint",
            "epsilon 2.75 of a budget of 8, at delta 1e-06",
        ],
        ["south", everywhere, "DP-SGD", "epsilon 0.4, at delta 1e-05"],
        ["west", everywhere, "none", "-"],
    ]
    assert "at most 2, and gets noise of deviation 10 in each value" in rows[2][3]
    text = " ".join(section(page, "Privacy").inner_text().split())
    assert "at most 4, and their sum got noise with a multiplier of 7" in text
    assert f"had spent epsilon {run.rounds[-1]['epsilon']:.4g}, at delta 1e-05" in text
    assert text.endswith("withheld some or all of their metrics: south")


def test_nothing_is_cut_from_a_run_of_many_endpoints_and_rounds(federate, opened):
    folder = enlarged(federate(DeltaTrainer()).run(1).path, 2000, 1)
    task, names = flox.Run.open(folder).tasks[1], [f"ward-{index}" for index in range(200)]
    tasks = [task | {"round": n, "endpoint": names[n * 7 % 199]} for n in range(1, 2001)]
    CsvTable(folder / "tasks.csv").rewrite(tasks)
    record = json.loads((folder / "run.json").read_text())
    record["settings"]["endpoints"] = {
        name: {"backend": {"type": "LocalBackend"}} for name in names
    }
    (folder / "run.json").write_text(json.dumps(record))
    page = opened(folder)
    assert section(page, "Who contributed").locator("tbody tr:visible").count() == 30
    assert {row[0]: numbers_in(row[-3]) for row in rows_of(page, "Who contributed")} == {
        name: {task["round"] for task in tasks if task["endpoint"] == name} for name in names
    }


NEVER = "2 of 4 endpoints never contributed: down (always failed); idle (never selected)."


@pytest.fixture
def resumed(federate):
    """A controller to whose run `early` contributed only before it was resumed."""
    configs = {"a": {}, "early": {}, "down": {"fails": [1, 2]}, "idle": {}}
    federate(Failing(), configs, selector=Choosing("early", "down")).run(1, progress=False)
    return federate(Failing(), configs, selector=Choosing("a"))


def test_the_view_ends_by_naming_those_that_never_contributed(resumed, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", flox.FloxWarning)
        resumed.run(2)
    assert capsys.readouterr().out.splitlines()[-1] == NEVER


def test_without_a_view_a_warning_names_those_that_never_contributed(resumed):
    with pytest.warns(flox.FloxWarning, match=re.escape(NEVER)):
        resumed.run(2, progress=False)
    with pytest.warns(flox.FloxWarning, match=re.escape(NEVER)):
        started = resumed.start(3)
        started.wait()
    assert NEVER in live_view(started._tracker)
