"""The manual's recipes for a site, followed line by line on a bare machine.

The commands come from the pages. Only pip and systemd are played by the rig.
"""

import datetime
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from globus_compute_sdk.serialize import PureSourceTextInspect

import flox
from flox.datasets.digits import load_digits
from tests.backends.globus.federating import statuses
from tests.rigs.globus import at_a_terminal
from tests.rigs.globus.logins import id_of
from tests.rigs.globus.real_endpoint import online_endpoint, taking_real_endpoints
from tests.rigs.machine import Machine
from tests.rigs.other_python import CHECKOUT

COORDINATOR = "ada@university.example"
SERVICE = "globus-compute-endpoint-flox"
SITE = "/srv/flox/flox"


def blocks(page, heading, language="sh"):
    section = (CHECKOUT / "docs" / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def inline_command(start):
    """The one command in the officer's page that begins with `start`, outside its blocks."""
    page = (CHECKOUT / "docs/data-officer.md").read_text()
    (command,) = re.findall(rf"`({re.escape(start)}.*?)`", page)
    return command


def without(script, line):
    """`script` less a line that the rig plays. The page must have it."""
    assert f"{line}\n" in script
    return script.replace(f"{line}\n", "")


@pytest.fixture
def machine(service, broker):
    with taking_real_endpoints(service, broker), Machine(service, "officer@hospital") as machine:
        yield machine


def start_endpoint(machine, service):
    program = machine.start_service(SERVICE)
    program.wait_until(lambda: online_endpoint(service))
    return program, online_endpoint(service)


def put_digits(folder):
    folder.mkdir(mode=0o700)
    for name, array in zip("xy", load_digits(), strict=True):
        np.save(folder / f"{name}_train.npy", array)
    for path in (folder, *folder.iterdir()):
        path.chmod(path.stat().st_mode | 0o022)  # Step 1 must take this away.


def test_a_data_officer_admits_a_coordinator_and_nobody_else(machine, service, globus, tmp_path):
    def officer(script):
        """Her one shell: it keeps its variables from step to step."""
        done = machine.run(f"set -a; . ./shell\n{script}\nexport -p > ~/shell")
        logins.append(done.logins)
        return done.output

    def coordinator(script):
        variables = os.environ | service.environment(unattended=False)
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        done = at_a_terminal(
            service, COORDINATOR, ["sh", "-ec", script], env=variables, cwd=tmp_path
        )
        assert done.returncode == 0, done.output
        return done.output

    page, logins = "data-officer.md", []
    install, admit, limit, start, tell = blocks(page, "From a bare machine to a first round")
    log_in, train = blocks(page, "What the coordinator does")
    put_digits(machine.path("/srv/study"))
    machine.path("/root/shell").touch()

    assert COORDINATOR in coordinator(log_in)
    machine.install_flox("/opt/flox")
    pip = (
        "python3 -m venv /opt/flox && "
        '/opt/flox/bin/pip install ".[privacy]" globus-compute-endpoint'
    )
    officer(without(install, pip))
    said = officer(admit)
    assert "warning" not in said and "--detach" not in said
    assert all(line in said for line in start.splitlines())
    assert "The site is ready" in officer(
        limit.replace("2030", str(datetime.date.today().year + 1))
    )
    officer(without(start, f"systemctl enable --now {SERVICE}"))
    program, endpoint = start_endpoint(machine, service)
    endpoint_id, function_id = re.findall(r"[0-9a-f-]{36}", officer(tell))[-2:]
    assert sum(logins) == 1

    (study,) = blocks(page, "What the coordinator does", "yaml")
    study = study.replace("ENDPOINT_ID", endpoint_id).replace("FUNCTION_ID", function_id)
    (tmp_path / "study.yaml").write_text(study)
    coordinator(train)
    (task,) = flox.Run.open(tmp_path / "runs/study").tasks
    assert (task["status"], task["samples_count"]) == ("ok", 1797)
    assert endpoint.owner == service.functions[function_id].owner == "officer@hospital"

    def run_as(identity, folder):
        globus.client = service.client(identity)
        backend = globus.backend(endpoint, function_id=function_id)
        return globus.controller(
            {"hospital": backend},
            flox.trainers.MLPTrainer([64, 10]),
            config={"path_dir": "/srv/study"},
            schedule=flox.Synchronous(retries=0),
            folder=folder,
        ).run(2)

    for outsider in ("eve@university.example", "officer@hospital"):
        with pytest.raises(flox.FloxError, match="does not admit your Globus identity"):
            run_as(outsider, outsider)
    assert "eve@" in machine.path("/root/.globus_compute/flox/endpoint.log").read_text()

    # Not even the coordinator can have an argument run as code.
    source = f"{PureSourceTextInspect.identifier}f:f = open('/home/flox/ran', 'w')"
    endpoint.rewrite_arguments = lambda _: source
    with pytest.raises(flox.FloxError, match="arguments only as JSON"):
        run_as(COORDINATOR, "source")
    assert not machine.path("/home/flox/ran").exists()
    endpoint.rewrite_arguments = None

    report = officer(*blocks(page, "During the study"))
    assert id_of(COORDINATOR) in report and "1 update cost an epsilon" in report
    officer('sed -i "/^privacy/d" "$FLOX_SITE_POLICY"')
    first, second = run_as(COORDINATOR, "exact").rounds
    assert second["train_loss"] < first["train_loss"]

    assert_only_appending_is_allowed(machine)
    records = {file: file.read_text() for file in machine.path(SITE).glob("*.jsonl")}
    lines = list(map(json.loads, records[machine.path(f"{SITE}/audit.jsonl")].splitlines()))
    assert {line["requester"] for line in lines} == {id_of(COORDINATOR)}
    assert machine.path("/home/flox/.flox").stat().st_uid != 0

    program.stop()
    (end,) = blocks(page, "Ending the study")
    officer(without(end, f"systemctl disable --now {SERVICE}"))
    assert len(records) == 2 and {file: file.read_text() for file in records} == records


def assert_only_appending_is_allowed(machine):
    def may(command):
        return not machine.run(f"cd {SITE}; {command}", user="flox", check=False).returncode

    refused = ["echo >> site_policy.yaml", "touch new", f"mv {SITE} {SITE}2"]
    refused += ["rm -f /srv/study/y_train.npy", ": >> /srv/study/x_train.npy"]
    for file in ("site_policy.yaml", "audit.jsonl", "site_policy.ledger.jsonl"):
        refused += [f"rm -f {file}", f"truncate -s 0 {file}", f"chattr -a {file} && : > {file}"]
    assert may("cat site_policy.yaml; : >> audit.jsonl; : >> site_policy.ledger.jsonl")
    assert list(filter(may, refused)) == []


def test_the_officer_adds_to_a_site_and_starts_again(service):
    def root(script, **options):
        start = f". /opt/flox/bin/activate; export FLOX_SITE_POLICY={SITE}/site_policy.yaml"
        return " ".join(machine.run(f"{start}; {script}", **options).output.split())

    init = (
        f"flox endpoint init locked-down --coordinator {COORDINATOR} --email a@b.org "
        "--data /srv/study --allow ward_models:make_model"
    )
    check, ledger, key = "runuser -u flox -- flox site check", f"{SITE}/new", "site_policy.key"
    rules = "ledger: new\nprivacy: {clip_norm: 1, noise_multiplier: 5, max_epsilon: 8, delta: 1e-5}"
    with Machine(service, "officer@hospital") as machine:
        machine.install_flox("/opt/flox")
        put_digits(machine.path("/srv/study"))
        machine.path("/root/ward_models.py").write_text("def make_model(): ...\n")
        root(f"useradd -m flox; chmod o+rx /srv/study; {init}; echo '{rules}' >> $FLOX_SITE_POLICY")
        assert "coordinator in identity_mapping.json" in root(init, check=False)

        said = root(check, check=False)
        assert "Root must make it as an empty file" in said and "cannot be loaded" in said
        root(inline_command("touch FILE").replace("FILE", ledger))
        root(inline_command("install -m"))
        assert "The site is ready" in root(check)

        root(inline_command("flox site key"))
        for command, is_allowed in {
            f"cat {key}": True,
            f"rm -f {key}": False,
            f"chmod u+w {key} && : > {key}": False,
        }.items():
            done = machine.run(f"cd {SITE}; {command}", user="flox", check=False)
            assert (done.returncode == 0) == is_allowed, command

        root(f"{inline_command('chattr -ai')}; {init}")


def test_an_unsafe_setup_is_refused_and_leaves_nothing(machine):
    machine.install_flox("/opt/flox")
    machine.run("useradd -m flox; useradd -M homeless; mkdir -m 700 /srv/closed /srv/used")
    machine.run("mkdir -m 777 /srv/open; ln -s /home/flox /srv/link")
    init = f"flox endpoint init locked-down --coordinator {COORDINATOR} --email a@b.org"
    for script, complaint in {
        f"{init} --user nemo": "useradd --create-home nemo",
        f"{init} --user root": "whom no policy can bind",
        f"{init} --user homeless": "cannot write to its home folder",
        f"{init} --site-dir /srv/open/a/b": "can write to /srv/open, so its tasks could replace",
        f"{init} --site-dir /srv/link/a": "could replace the policy",
        f"{init} --site-dir /srv/closed/a": "cannot reach /srv/closed/a",
        f"{init} --site-dir /srv/used": "may hold a study's ledger",
        f"runuser -u flox -- {init}": "needs root",
        f"chown flox /opt/flox; {init}": "could replace Python's packages",
        f"chown root /opt/flox; chmod 700 /opt/flox; {init}": "cannot run flox",
    }.items():
        done = machine.run(f". /opt/flox/bin/activate; {script}", check=False)
        assert done.returncode == 1 and complaint in done.output, done.output
        assert not machine.path("/root/.globus_compute/flox").exists()
    assert machine.path("/srv/used").exists() and not machine.path("/srv/closed/a").exists()


def test_a_raspberry_pi_starts_its_endpoint_at_boot_as_its_own_user(machine, service, globus):
    (recipe,) = blocks("globus.md", "From a bare device to a first round")
    _venv, _pip, *steps, enable, start, show = (
        line.split("  #")[0] for line in recipe.splitlines()
    )
    activate = ". ~/flox-env/bin/activate"
    machine.run("useradd --create-home pi")
    machine.install_flox("/home/pi/flox-env", owner="pi")

    assert machine.run("\n".join([activate, *steps]), user="pi").logins == 1
    assert machine.sudo(enable, user="pi", after=activate).logins == 0
    assert start.strip() == f"sudo systemctl enable --now {SERVICE}"
    _, endpoint = start_endpoint(machine, service)
    assert endpoint.id in machine.run(f"{activate}; {show}", user="pi").output

    globus.client = service.client("officer@hospital")
    backend = globus.backend(endpoint)
    controller = flox.Controller(
        [flox.Endpoint("pi", backend=backend)],
        flox.trainers.DeltaTrainer(),
        output_dir=globus.folder / "run",
    )
    assert statuses(controller.run(1), "pi") == ["ok"]
    assert not endpoint.multi_user
    assert machine.run("find /home/pi/.globus_compute -user root").output == ""
