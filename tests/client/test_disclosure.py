"""What an error tells another party, and what the site's log keeps."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flox
from flox.client.entry import execute
from flox.client.globus_entry import answer
from flox.core.disclosure import confidential, library_message, withholding
from flox.core.messages import Reply, Request
from flox.core.version import PROTOCOL_VERSION
from flox.core.weights import structure_of
from flox.trainers import MLPTrainer
from flox.transfer.code.program import Program

SECRET = "died, record 00007"
X = np.ones((4, 2))
Y = np.arange(4) % 2


def arrays(x=X, y=Y):
    return lambda folder: [np.save(folder / f"{k}_train.npy", a) for k, a in (("x", x), ("y", y))]


def archives(*names, **content):
    return lambda folder: [np.savez(folder / name, **content) for name in names]


#: How the folder is filled, and the text that must stay at the site.
FAULTS = {
    "a label that is text": (arrays(y=np.array([SECRET] * 4)), SECRET),
    "a label out of range": (arrays(y=np.array([0, 1, 0, 70707])), "70707"),
    "a label with a fraction": (arrays(y=np.array([0, 1, 0, 0.70707])), "70707"),
    "a feature beyond float32": (arrays(x=X * 7.0707e300), "7.0707"),
    "a wrong folder": (lambda folder: (folder / f"{SECRET}.dcm").touch(), SECRET),
    "no folder": (lambda folder: folder.rename(folder.with_name(SECRET)), SECRET),
    "a folder for a file": (lambda f: (f / "x_train.npy" / SECRET).mkdir(parents=True), SECRET),
    "a broken link": (lambda folder: (folder / "x_train.npy").symlink_to(SECRET), SECRET),
    "an archive's keys": (archives("x_train.npz", **{SECRET: X, "b": X}), SECRET),
    "several archives": (archives(f"{SECRET}.npz", "b.npz", x=X, y=Y), SECRET),
}


def probe(folder, client=None, *, through_globus, **config):
    trainer = MLPTrainer([2, 2])
    config |= {"path_dir": str(folder)}
    arguments = {"structure": structure_of(trainer.initial_weights(0))}
    request = Request("t", "probe", config, arguments).encode()
    package = Program({"client": client or flox.Client(), "trainer": trainer}).package()
    if not through_globus:
        return execute(request, package, dict)[0]
    message = {"op": "run", "request": request, "code": package.to_json()}
    return answer({"protocol": PROTOCOL_VERSION, **message})["reply"]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "ward" / "data").mkdir(parents=True)
    return folder


@pytest.mark.parametrize("party", ["globus", "policy"])
@pytest.mark.parametrize(("fill", "secret"), FAULTS.values(), ids=FAULTS)
def test_another_party_gets_no_cell_and_no_listing(
    folder, tmp_path, monkeypatch, capsys, party, fill, secret
):
    fill(folder)
    if party == "policy":
        (tmp_path / "policy.yaml").write_text("send_tracebacks: true")
        monkeypatch.setenv("FLOX_SITE_POLICY", str(tmp_path / "policy.yaml"))
    sent = probe(folder, through_globus=party == "globus")
    line = json.loads(capsys.readouterr().err)
    assert secret not in sent and secret in str(line["withheld"])
    error = Reply.decode(sent).error
    assert str(folder) in error and error.endswith(line["id"])


@pytest.mark.parametrize(("fill", "secret"), FAULTS.values(), ids=FAULTS)
def test_the_users_own_workers_say_it_all(folder, tmp_path, fill, secret):
    fill(folder)
    with ThreadPoolExecutor(1) as threads:
        endpoint = flox.Endpoint("a", backend=flox.ExecutorBackend(threads), path_dir=folder)
        controller = flox.Controller([endpoint], MLPTrainer([2, 2]), output_dir=tmp_path / "run")
        with pytest.raises(flox.FloxError, match=secret):
            controller.run(1)


def test_a_task_in_a_process_of_its_own_withholds_too(folder, capfd):
    arrays(y=np.array([SECRET] * 4))(folder)
    sent = probe(folder, through_globus=True, isolate=True)
    assert "labels are strings" in sent and SECRET not in sent
    assert SECRET in capfd.readouterr().err


class Loading(flox.Client):
    def __init__(self, load):
        self.load = load

    def retrieve_local_data(self, config):
        return self.load()


def parse():
    return np.loadtxt([SECRET], delimiter=";")


def parse_and_explain():
    try:
        parse()
    except ValueError as error:
        raise flox.FloxError(f"table.csv is unreadable: {error}") from error


@pytest.mark.parametrize("load", [parse, parse_and_explain])
def test_a_librarys_error_is_cut_also_where_it_is_chained_or_repeated(folder, capsys, load):
    sent = probe(folder, Loading(load), through_globus=True)
    assert SECRET not in sent and SECRET in capsys.readouterr().err
    assert "could not convert string [...]" in Reply.decode(sent).error
    assert "np.loadtxt([SECRET]" in Reply.decode(sent).traceback


def complain():
    raise ValueError(f"the table has {len(X)} rows")


@pytest.mark.parametrize(
    ("load", "sent"),
    [
        (complain, "ValueError: the table has 4 rows"),
        (lambda: {}["column 3"], "KeyError: 'column 3'"),
        (lambda: len(X) // 0, "ZeroDivisionError: integer division or modulo by zero"),
    ],
)
def test_what_the_user_wrote_is_sent_whole(folder, load, sent):
    assert Reply.decode(probe(folder, Loading(load), through_globus=True)).error == sent


@pytest.mark.parametrize(
    ("load", "opening"),
    [
        (lambda: float(SECRET), "ValueError: could not convert string to float [...]"),
        (lambda: {"alive": 0}[SECRET], "KeyError: [...]"),
        (lambda: ["alive"].index(SECRET), "ValueError: [...]"),
        (lambda: io.FileIO(SECRET), "FileNotFoundError: No such file or directory [...]"),
        (lambda: np.array([SECRET]).astype(float), "ValueError: could not convert string"),
    ],
)
def test_an_operation_that_fails_in_the_users_line_sends_no_cell(folder, capsys, load, opening):
    sent = probe(folder, Loading(load), through_globus=True)
    assert SECRET not in sent and SECRET in capsys.readouterr().err
    assert Reply.decode(sent).error.startswith(opening)


def unknown(label):
    raise ValueError(f"The label {label} is not among the classes")


def unknown_in_a_template(label):
    raise ValueError("Could not convert %s to {kind}".format(kind="numbers") % label)


def fixed():
    raise ValueError("Expected a 2D array: reshape it")


@pytest.mark.parametrize(
    ("fail", "sent"),
    [
        (lambda: unknown("died"), "The label [...] is not among the classes"),
        (lambda: unknown_in_a_template("died"), "Could not convert [...] to [...]"),
        (fixed, "Expected a 2D array: reshape it"),
        (lambda: np.zeros(2)[70707], "index [...]"),
        (lambda: np.random.default_rng(0).choice("died"), "[...]"),
        (lambda: unknown(), "unknown() missing 1 required positional argument: 'label'"),
    ],
)
def test_a_librarys_message_keeps_its_wording_and_loses_its_values(fail, sent):
    with pytest.raises((ValueError, IndexError, TypeError)) as caught:
        fail()
    assert library_message(caught.value) == str(caught.value)
    with withholding():
        assert library_message(caught.value) == sent


def test_a_thread_that_a_task_starts_withholds_too(capsys):
    with withholding(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(confidential, SECRET).result() == ""
    assert SECRET in capsys.readouterr().err
    assert confidential(SECRET) == SECRET
