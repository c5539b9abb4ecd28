"""A site with a policy, in real workers. tests/backends/globus has one behind a real endpoint."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import flox
from flox.trainers import MLPTrainer


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    """Workers that have a policy, and its file."""
    policy = tmp_path_factory.mktemp("site") / "policy.yaml"
    with pytest.MonkeyPatch.context() as patch, flox.LocalBackend(1) as backend:
        patch.setenv("FLOX_SITE_POLICY", str(policy))
        yield backend, policy


class Site:
    def __init__(self, backend, policy, folder):
        self.backend, self.policy, self.folder = backend, policy, folder
        self.data, self.secret = folder / "data" / "study", folder / "data" / "study-2"
        for place in (self.data, self.secret):
            place.mkdir(parents=True)
            for split, rows in (("train", 60), ("test", 10)):
                np.save(place / f"x_{split}.npy", np.ones((rows, 2)))
                np.save(place / f"y_{split}.npy", np.arange(rows) % 2)
        self.ledger = folder / "logs" / "ledger.jsonl"
        self.rules("")

    def rules(self, text):
        common = f"data_roots: [{self.data}]\naudit_log: {self.folder}/logs/audit.jsonl\n"
        self.policy.write_text(f"{common}ledger: {self.ledger}\n{text}")

    def controller(self, trainer=None, *, path_dir=None, state_dir=None, **options):
        shutil.rmtree(self.folder / "run", ignore_errors=True)
        where = {"path_dir": path_dir or self.data, "state_dir": state_dir}
        endpoints = [flox.Endpoint("ward", backend=self.backend, **where)]
        trainer = trainer or MLPTrainer([2, 2])
        return flox.Controller(endpoints, trainer, output_dir=self.folder / "run", **options)

    def run(self, trainer=None, **options):
        return self.controller(trainer, **options).run(1)

    def refuses(self, rule, trainer=None, **options):
        with pytest.raises(
            flox.FloxError, match=rf"refused by the site policy \({rule}\)"
        ) as raised:
            self.run(trainer, **options)
        return str(raised.value)

    def charges(self):
        return list(map(json.loads, self.ledger.read_text().splitlines()))

    def command(self, *arguments):
        """The exit code of `flox site ...`, and all that it printed, on one line."""
        command = [sys.executable, "-m", "flox", "site", *map(str, arguments)]
        variables = os.environ | {"FLOX_SITE_POLICY": str(self.policy)}
        done = subprocess.run(command, capture_output=True, text=True, env=variables, input="")
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    def audit(self):
        return list(map(json.loads, (self.folder / "logs/audit.jsonl").read_text().splitlines()))


@pytest.fixture
def site(workers, tmp_path):
    return Site(*workers, tmp_path)
