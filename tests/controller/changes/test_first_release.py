"""A run whose record has no `fingerprints`."""

import json
import platform
import shutil

import pytest

import flox
from tests.runs.test_stored_formats import FORMATS, Counting, controller

UNKNOWN = "cannot compare its classes, helpers and variables"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FLOX_STATE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    return shutil.copytree(FORMATS / "v1", tmp_path / "run")


def test_what_it_did_not_record_is_no_change_and_counts_once_it_goes_on(folder, monkeypatch):
    record = json.loads((folder / "run.json").read_text())
    del record["settings"]["strategy"]["tau"]  # As if that release had no such argument.
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.warns(flox.FloxWarning, match=UNKNOWN):
        assert len(controller(folder).run(1).rounds) == 1
    with pytest.warns(flox.FloxWarning, match=UNKNOWN):
        changes = controller(folder).run(2).record["changes"]
    assert [name for c in changes for name in c["changed"] if "versions." not in name] == []
    monkeypatch.setattr(Counting, "sizes", [1], raising=False)
    with pytest.raises(flox.FloxError, match="the class Counting"):
        controller(folder).run(2)


def test_what_it_did_record_is_compared(folder, monkeypatch):
    if flox.Run.open(folder).record["versions"]["python"] != platform.python_version():
        pytest.skip("its digests are of another Python's bytecode")
    monkeypatch.setattr(Counting, "rate", 2, raising=False)
    with pytest.raises(flox.FloxError, match="the code of trainer"):
        controller(folder).run(1)
