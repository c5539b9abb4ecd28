"""The site's copy of a study must be the controller's, and what runs is what the log names.

Both parties are played in this process, each with a site-packages of its own.
"""

import hashlib
import importlib
import json
import os
import sys
from contextlib import contextmanager

import pytest

import flox
from flox.client.entry import execute
from flox.core.encoding import decode
from flox.core.messages import Reply, Request
from flox.trainers import DeltaTrainer
from flox.transfer.code.modules.importing import switch_to, take_modules
from flox.transfer.code.package import Package
from flox.transfer.code.program import Program

TRAINER = """
from flox.trainers import DeltaTrainer
{top}

class Step(DeltaTrainer):
    def fit(self, weights, data, config):
        {lazy}
        return super().fit(weights, data, {{"delta": helper.step()}})
"""
HELPER = "def step():\n    n = 1\n    if False:\n        n += 1\n        n += 1\n    return n\n"
DEDENTED = HELPER.replace("        n += 1\n    return", "    n += 1\n    return")
#: How the trainer gets its helper, and the helper's name.
IMPORTS = {
    "at the top": ("from ward import helper", "", "ward.helper"),
    "in a function": ("", "from . import helper", "ward.helper"),
    "beside the package": ("", "import ward_helper as helper", "ward_helper"),
    "by a computed name": (
        "import importlib",
        "helper = importlib.import_module('ward.' + 'helper'.lower())",
        "ward.helper",
    ),
}


class Party:
    def __init__(self, folder):
        self.folder = folder

    def write(self, module, source):
        file = self.folder / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(source.encode())
        os.utime(file, (0, 0))  # So that cached bytecode would pass for an edit of the same size.

    def install(self, top, lazy, name, helper=HELPER):
        self.write("ward.__init__", "")
        self.write("ward.train", TRAINER.format(top=top, lazy=lazy))
        self.write(name, helper)

    def record(self, distribution, *files, checkout=False):
        info = self.folder / f"{distribution}.dist-info"
        info.mkdir()
        (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        if checkout:
            (info / "direct_url.json").write_text('{"dir_info": {}, "url": "file:///study"}')

    @contextmanager
    def playing(self):
        sys.path.insert(0, str(self.folder))
        importlib.invalidate_caches()
        try:
            yield
        finally:
            switch_to(None)
            sys.path.remove(str(self.folder))
            take_modules(["ward", "ward_helper"])


class Study:
    def __init__(self, folder, controller_folder):
        self.controller = Party(folder / "controller" / controller_folder)
        self.site = Party(folder / "site" / "site-packages")
        self.policy, self.log = folder / "policy.yaml", folder / "audit.jsonl"
        self.policy.write_text("allowed_code: [ward.train:Step]\naudit_log: audit.jsonl")

    def install(self, *how, at_site=HELPER):
        self.controller.install(*how)
        self.site.install(*how, at_site)

    def train(self):
        """The step that the site took, or its error."""
        with self.controller.playing():
            trainer = importlib.import_module("ward.train").Step(size=1)
            package = Program({"client": flox.Client(), "trainer": trainer}).package()
        package = Package.from_json(json.loads(json.dumps(package.to_json())))
        with self.site.playing():
            request = Request("t", "train", {"round": 1}).encode()
            reply, update = execute(
                request, package, lambda: DeltaTrainer(size=1).initial_weights(0)
            )
        return Reply.decode(reply).error or decode(bytearray().join(update))["values"].item()

    def logged(self):
        return json.loads(self.log.read_text().splitlines()[-1])["code"]


@pytest.fixture(params=["site-packages", "project"])
def study(request, tmp_path, monkeypatch):
    study = Study(tmp_path, request.param)
    monkeypatch.setenv("FLOX_SITE_POLICY", str(study.policy))
    monkeypatch.setenv("FLOX_STATE_DIR", str(tmp_path / "state"))
    return study


@pytest.mark.parametrize("how", IMPORTS.values(), ids=IMPORTS)
def test_a_module_that_differs_only_in_indentation_is_refused_by_name(study, how):
    study.install(*how, at_site=HELPER.replace("\n", "\r\n"))
    assert study.train() == 1
    study.site.write(how[2], DEDENTED)
    assert f"module {how[2]} differs from the site's" in study.train()


@pytest.mark.parametrize("how", IMPORTS.values(), ids=IMPORTS)
def test_a_fix_runs_without_a_restart_and_the_log_names_it(study, how):
    study.install(*how)
    assert study.train() == 1
    before, fixed = study.logged(), HELPER.replace("n = 1", "n = 5")
    study.controller.write(how[2], fixed)
    assert "differs from the site's" in study.train()
    study.site.write(how[2], fixed)
    assert study.train() == 5
    assert study.logged()["digest"] != before["digest"]
    assert hashlib.sha256(fixed.encode()).hexdigest().startswith(study.logged()["modules"][how[2]])


def test_a_module_keeps_its_globals_while_it_is_unchanged(study):
    counting = "calls = []\ndef step():\n    calls.append(1)\n    return len(calls)\n"
    for party in (study.controller, study.site):
        party.install(*IMPORTS["in a function"], counting)
    assert [study.train(), study.train()] == [1, 2]


def test_a_refusal_stands_although_the_study_catches_it(study):
    lazy = "with suppress(Exception): __import__('ward.' + 'extra'.lower())"
    study.install("from contextlib import suppress\nfrom ward import helper", lazy, "ward.helper")
    study.site.write("ward.extra", "")
    assert "module ward.extra is missing from the controller's package" in study.train()


def test_a_module_that_nothing_imports_may_differ(study):
    study.install(*IMPORTS["at the top"])
    study.controller.write("ward.plots", "colour = 'red'")
    study.site.write("ward.plots", "colour = 'blue'")
    assert study.train() == 1


def test_a_module_that_the_controller_cannot_see_imported_is_refused(study):
    study.install("import pkgutil", "helper = pkgutil.resolve_name('ward_helper')", "ward_helper")
    assert "module ward_helper cannot be compared" in study.train()


def test_a_module_that_only_the_site_has_runs_and_is_logged(study):
    study.install(*IMPORTS["beside the package"])
    (study.controller.folder / "ward_helper.py").unlink()
    assert study.train() == 1
    study.site.write("ward_helper", DEDENTED)
    assert study.train() == 2
    assert "ward_helper" in study.logged()["modules"]


@pytest.mark.parametrize(
    ("site_version", "checkout", "is_refused"),
    [("2.0", False, False), ("1.0", False, True), ("2.0", True, True)],
)
def test_only_a_released_library_may_have_another_version(
    study, site_version, checkout, is_refused
):
    study.install(*IMPORTS["beside the package"], at_site=DEDENTED)
    study.controller.record("ward-1.0", "ward/__init__.py", "ward/train.py")
    study.controller.record("ward_helper-1.0", "ward_helper.py", checkout=checkout)
    study.site.record(f"ward_helper-{site_version}", "ward_helper.py")
    step = study.train()
    assert "module ward_helper differs" in step if is_refused else step == 2


def test_a_copy_that_the_worker_had_loaded_before_is_not_used(study, monkeypatch):
    study.install(*IMPORTS["beside the package"])
    old = type(sys)("ward_helper")
    old.step = lambda: 9
    playing = study.site.playing

    @contextmanager
    def with_the_old_copy():
        with playing():
            sys.modules["ward_helper"] = old
            yield
            assert sys.modules["ward_helper"] is old

    monkeypatch.setattr(study.site, "playing", with_the_old_copy)
    assert study.train() == 1
