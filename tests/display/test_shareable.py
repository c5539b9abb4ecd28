import getpass
import platform
import shutil
from pathlib import Path

import pytest

import flox
from flox.display.html.public_names import public_names
from flox.display.participation import participation_in
from flox.runs.table import CsvTable
from flox.strategies import FedAvg
from flox.trainers import DeltaTrainer
from tests.display.reports import rows_of, section
from tests.rigs.processes import flox_command

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")

GLOBUS_ID = "4b116d3c-1703-4f8f-9f6f-39921e5864df"


class ZebraTrainer(DeltaTrainer):
    def __init__(self, store):
        super().__init__()
        self.store, self.learning_rate = store, "zebra"

    def fit(self, weights, data, config):
        if config["endpoint"] == "down":
            raise OSError("cannot open /zebra/x.npy")
        return flox.Update(weights, 10, {"loss": 0.5, "accuracy": "zebra", "zebra_loss": 1.0})

    def evaluate(self, weights, data, config):
        if config["endpoint"] == "down":
            raise OSError("zebra is unreachable")
        return flox.Evaluation(5, {"accuracy": 0.75, "loss": "/zebra", "zebra": 0.5})


class ZebraClient(flox.Client):
    def run_round(self, config, trainer):
        result = super().run_round(config, trainer)
        keys = ["zebra", "site_privacy_level", "site_clip_norm", "site_epsilon", "samples"]
        keys += [key for key, value in result.items() if "endpoint_" in key and type(value) is str]
        return result | dict.fromkeys(keys, "zebra7.example.org")


class ZebraAvg(FedAvg):
    pass


def test_no_text_of_a_user_or_an_endpoint_is_in_the_file(shared_workers, browser, tmp_path):
    home = tmp_path / "zebra-home"
    names = ["north", "down", "zebra7", "gw.zebra.org", "/srv/zebra", "me@zebra", GLOBUS_ID]

    def controller(names, remark):
        return flox.Controller(
            [
                flox.Endpoint(name, backend=shared_workers, path_dir=home, state_dir=home / "state")
                for name in names
            ],
            ZebraTrainer("s3://zebra-bucket/x"),
            client=ZebraClient(),
            strategy=ZebraAvg(),
            config={"evaluate": True, "keep_local_model": True, "epochs": 3, "zebra": remark}
            | {"dataset_name": "zebra", "zebra_port": 8443},
            evaluate_fn=lambda weights, round: {"on_zebra": 1.0, "f1": 0.25},
            output_dir=home / "zebra-run",
        )

    controller([*names, "old.zebra.org"], "/zebra/a").run(1).fork(home / "copy")
    shutil.rmtree(home / "zebra-run")
    (home / "copy").rename(home / "zebra-run")
    resumed = controller(names, "/zebra/b")
    run = resumed.run(2)
    resumed.cross_evaluate()

    done = flox_command("report", "--shareable", "zebra-run", cwd=home)
    file = run.path / "report-shareable.html"
    assert (done.returncode, done.stdout) == (0, f"{file}\n")
    text, full = file.read_text(), (run.path / "report.html").read_text()
    for secret in ("zebra", "8443", GLOBUS_ID[:8], "OSError", str(tmp_path)):
        assert secret in full and secret.lower() not in text.lower()
    assert "base64" not in text and run.record["run_id"] not in text
    assert "site #4 is gw.zebra.org" in full and "site #7 is old.zebra.org" in full

    page = browser.new_page(viewport={"width": 400, "height": 800})
    page.goto(file.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [row[0] for row in rows_of(page, "Who contributed")] == [
        "down",
        "site #7",
        "north, site #1, site #2, site #4, site #5, site #8",
    ]
    assert page.get_by_role("img", name="f1 by round").count() == 1
    assert "0.7500" in section(page, "Across sites").inner_text()
    assert "epochs=3" in section(page, "Method").inner_text()

    resumed.run(3)
    assert file.read_text() == text
    assert run.write_report(shareable=True) == file and "3 of 3" in file.read_text()


def test_only_a_name_that_cannot_be_a_hosts_is_shown(federate, monkeypatch):
    folder = federate(DeltaTrainer()).run(1).path
    monkeypatch.setattr(platform, "node", lambda: "Laptop-9.local")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    kept = ["hospital", "St Mary", "site-12", "Zürich", "canada"]
    hidden = ["pi", "pi-2", "my_laptop_9", "ada", "ip-10-0-0-7", "localhost", "C:\\data", "a.b"]
    task = flox.Run.open(folder).tasks[0] | {"endpoint_platform_name": "pi.example.org"}
    CsvTable(folder / "tasks.csv").rewrite([task | {"endpoint": name} for name in kept + hidden])
    run = flox.Run.open(folder)
    run.record["settings"]["endpoints"] = {"never-heard": {"backend": {"type": "GlobusBackend"}}}
    names = public_names(run, participation_in(run))
    assert {name for name, shown in names.items() if name == shown} == set(kept)
    assert len(set(names.values())) == len(kept) + len(hidden) + 1


@pytest.mark.parametrize("name", ["v1", "v1-balanced", "v1-private"])
def test_a_run_of_the_release_gives_both_reports(name, tmp_path):
    stored = Path(__file__).parents[1] / "runs" / "formats" / name
    run = flox.Run.open(shutil.copytree(stored, tmp_path / "run"))
    for shareable in (False, True):
        report = run.write_report(shareable=shareable).read_text()
        assert "1 of 1" in report and (">vm<" in report) != shareable
        assert "did not record a site's rules" in report and "No privacy rule" not in report
        assert ("had spent epsilon 2.166" in report) == (name == "v1-private")
