"""`flox endpoint init`. `register` needs the Globus rig, and is tested with the backend."""

import shutil
import sys
import uuid
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from flox.cli import endpoint as command
from flox.client.policy.reading import read_policy
from flox.core.errors import SettingsError

SHIPPED = Path(__file__).parents[2] / "endpoints" / "globus"
KINDS = sorted(folder.name for folder in SHIPPED.iterdir())
ADMIT = ["--coordinator", "ada@uni.example", "--email", "me@site.example"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("GLOBUS_COMPUTE_USER_DIR", raising=False)
    return tmp_path


def init(*arguments):
    arguments = ["init", *map(str, arguments)]
    return CliRunner().invoke(command.endpoint, arguments, catch_exceptions=False).output


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_written_for_this_python(home, kind):
    output = init(kind)
    written = {path.name: path.read_text() for path in (home / ".globus_compute/flox").iterdir()}
    text = "".join(written.values())

    assert written.keys() == {path.name for path in (SHIPPED / kind).iterdir()}
    assert "@PYTHON_BIN@" not in text and f"{Path(sys.executable).parent}:" in text
    assert "globus-compute-endpoint start flox" in output and "export" not in output
    assert ("marked EDIT" in output) == ("EDIT" in text)
    assert kind in command.init.help


def test_options_leave_nothing_to_edit(home, monkeypatch):
    monkeypatch.chdir(home)
    (home / "a: b").mkdir()
    function_id, folder = str(uuid.uuid4()), home / ".globus_compute/flox"
    options = [
        "--data",
        "a: b",
        "--data",
        "/usr",
        "--allow",
        "ward.models:make",
        "--email",
        "a@b.c",
    ]
    output = init("locked-down", "--function-id", function_id, *options)
    policy = read_policy(str(folder / "site_policy.yaml"))
    config = yaml.safe_load((folder / "config.yaml").read_text())

    assert "EDIT" not in output and "flox site check" in output
    assert policy.data_roots == (home / "a: b", Path("/usr"))
    assert (policy.allowed_code, policy.allow_shipped_code) == (("ward.models:make",), False)
    assert (config["allowed_functions"], config["email"]) == ([function_id], "a@b.c")


def test_the_folder_can_be_chosen(home, monkeypatch):
    monkeypatch.setenv("GLOBUS_COMPUTE_USER_DIR", str(home / "usual"))
    assert "start desk" in init("workstation", "--name", "desk")
    assert (home / "usual/desk/config.yaml").exists()

    output = init("workstation", "--output-dir", home / "other")
    assert f"export GLOBUS_COMPUTE_USER_DIR={home}/other" in output
    assert (home / "other/flox/config.yaml").exists()


def test_nothing_is_overwritten(home):
    init("workstation")
    with pytest.raises(SettingsError, match="exists, and is left as it is"):
        init("pbs")
    assert "workstation" in (home / ".globus_compute/flox/config.yaml").read_text()


def test_a_second_init_says_which_files_to_edit(home):
    init("locked-down")
    with pytest.raises(
        SettingsError, match=r"id in config.yaml.*site_policy.yaml.*another --name$"
    ):
        init("locked-down", "--function-id", uuid.uuid4())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["slurm-gpus"], "Did you mean 'slurm-gpu'"),
        (["pbs", "--name", "../x"], "--name may hold"),
        (["pbs", "--email", "me"], "--email must be an address"),
        (["workstation", *ADMIT], "--coordinator is for the locked-down kinds"),
        (["pbs", "--data", "/usr"], "runs any code that it is sent"),
        (["locked-down", "--job", "cores=2"], "--job is for locked-down-slurm"),
        (["locked-down", "--user", "flox"], "--user needs --coordinator"),
        (["locked-down", *ADMIT[:2]], "needs --email"),
        (["locked-down", *ADMIT, "--coordinator", ".*@uni.example"], "one Globus identity"),
        (["locked-down", *ADMIT, "--coordinator", ""], "one Globus identity"),
        (["locked-down", "--allow", "MLPTrainer"], "--allow must be"),
        (["locked-down-pbs", *ADMIT], "needs --site-dir on a cluster"),
        (["locked-down-pbs", "--job", "qeue=a"], "Did you mean 'queue'"),
        (["locked-down-slurm", "--job", "cores=many"], "a whole number"),
        (["locked-down-slurm", "--job", "walltime=60"], "HH:MM:SS"),
        (["locked-down-slurm", "--job", "account=a\n"], "cannot be"),
    ],
)
def test_a_mistake_writes_nothing(home, arguments, complaint):
    with pytest.raises(SettingsError, match=complaint):
        init(*arguments)
    assert list(home.iterdir()) == []


def test_a_python_that_no_configuration_can_name_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/a:b/bin/python")
    with pytest.raises(SettingsError, match="because of the ':'"):
        init("workstation")


def test_an_installed_package_has_its_own_copies(home, monkeypatch):
    shutil.copytree(SHIPPED / "pbs", home / "site-packages/flox/_endpoints/globus/packaged")
    monkeypatch.setattr(command, "__file__", str(home / "site-packages/flox/cli/endpoint.py"))
    init("packaged")
    assert (home / ".globus_compute/flox/config.yaml").exists()
