"""Copies within the controller's process, and objects that cannot be copied at all."""

import json
import pickle
import re
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from flox.core.errors import CodeError
from flox.transfer.code.program import Program

WAYS = {
    "copy": lambda program: program.build(None),
    "same-python": lambda program: program.package(),
    "other-python": lambda program: program.package((3, 99)),
}


def test_a_copy_has_its_own_state_but_the_same_code(tmp_path):
    class Local:
        def __init__(self):
            self.seen, self.loss, self.library = [], lambda: 0, np

    original = Local()
    built = Program({"trainer": original, "client": [original]}).build(tmp_path)
    trainer = built["trainer"]
    trainer.seen.append(1)
    assert original.seen == []
    assert (type(trainer), trainer.loss, trainer.library) == (Local, original.loss, np)
    assert built["client"][0] is trainer


def test_threads_get_one_package():
    program = Program({"x": lambda: 1})
    with ThreadPoolExecutor(8) as pool:
        packages = list(pool.map(program.package, [None] * 8))
    assert all(package is packages[0] for package in packages)
    assert packages[0].route == "cloudpickle"
    assert not program.portable


@pytest.mark.parametrize("send", WAYS.values(), ids=WAYS)
def test_a_lock_is_named_by_its_attribute(send):
    trainer = SimpleNamespace(rate=1, parts={"log": SimpleNamespace(lock=threading.Lock())})
    trainer.parts["owner"] = trainer
    with pytest.raises(CodeError, match=re.escape("trainer.parts['log'].lock cannot be sent")):
        send(Program({"client": None, "trainer": trainer}))


@pytest.mark.parametrize("send", WAYS.values(), ids=WAYS)
def test_an_open_file_is_named_by_its_attribute(send, tmp_path):
    (tmp_path / "log").write_text("private")
    with (tmp_path / "log").open() as file, pytest.raises(CodeError, match=r"^client\.log cannot"):
        send(Program({"client": SimpleNamespace(log=file)}))


def test_a_lock_that_a_method_uses_is_named():
    lock = threading.Lock()

    class Local:
        def fit(self):
            return lock

    with pytest.raises(CodeError, match=re.escape("lock (used by Local.fit) cannot be sent")):
        Program({"trainer": Local()}).package()


def test_what_getstate_leaves_out_stays_behind(any_worker):
    class Local:
        def __init__(self):
            self.rate, self.lock = 2, threading.Lock()

        def __getstate__(self):
            return {"rate": self.rate}

    package = Program({"x": Local()}).package(any_worker.version)
    assert any_worker.evaluate(package, "vars(x)") == {"rate": 2}


def test_a_flox_whose_package_has_fewer_fields_can_unpickle_one(monkeypatch):
    package = Program({"x": 1}).package()
    data = pickle.dumps(package)
    assert pickle.loads(data) == package
    older = namedtuple("Package", "digest objects modules definitions pickle distributions")
    monkeypatch.setattr("flox.transfer.code.package.Package", older)
    assert pickle.loads(data).objects == {"x": 1}


def test_the_log_says_how_the_code_is_sent(caplog):
    with caplog.at_level("INFO", "flox"):
        package = Program({"x": "a" * 5000}).package()
    size = re.search(r"by name, (\d+) bytes", caplog.text)[1]
    assert int(size) == pytest.approx(len(json.dumps(package.to_json())), rel=0.05)
