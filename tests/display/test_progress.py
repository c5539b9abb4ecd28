import io
import os
import pty
import re
import subprocess
import sys
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from flox.display.live.plain import PlainView
from flox.display.live.tracker import RunTracker
from flox.display.watcher import TaskKey
from flox.display.wording import duration, scores, short_name, size
from flox.trainers import DeltaTrainer
from tests.rigs.kernel import COLOUR_CODES
from tests.rigs.processes import wait_until, write_script


def test_without_a_terminal_each_round_is_one_plain_line(federate, capsys):
    federate(DeltaTrainer(), "ab", evaluate_fn=lambda weights, round: {"accuracy": round / 8}).run(
        2
    )
    first, second, closing = capsys.readouterr().out.splitlines()
    assert re.fullmatch(r"round 1/2: 2/2 endpoints, [\d.]+ m?s, test_accuracy 0.125", first)
    assert second.startswith("round 2/2: ") and closing.startswith("Finished round 2 in ")


def test_progress_false_is_silent(federate, capsys):
    federate(DeltaTrainer()).run(1, progress=False)
    assert tuple(capsys.readouterr()) == ("", "")


def test_any_stream_will_do_for_stdout(federate, monkeypatch):
    controller, written, closed = federate(DeltaTrainer()), [], io.StringIO()
    closed.close()
    monkeypatch.setenv("TERM", "dumb")
    bare = {"write": written.append, "flush": lambda: None}
    streams = [SimpleNamespace(**bare), SimpleNamespace(**bare, isatty=lambda: True), closed, None]
    for rounds, stream in enumerate(streams, 1):
        monkeypatch.setattr(sys, "stdout", stream)
        assert len(controller.run(rounds).rounds) == rounds
    assert [line[:10] for line in written if line[0] == "r"] == ["round 1/1:", "round 2/2:"]


@pytest.mark.parametrize(
    ("columns", "shown"),
    [
        ("test_f1", "test_f1"),
        ("test_f1 test_accuracy eval_f1", "test_accuracy eval_f1"),
        ("train_loss train_mae eval_mae eval_participants", "train_loss eval_mae"),
        ("train_reward train_moving_loss epsilon round_seconds", "train_reward epsilon"),
    ],
)
def test_a_round_shows_its_scores_whatever_they_are_called(columns, shown):
    row = dict.fromkeys(columns.split(), 0.5) | {"test_note": "text"}
    assert scores(row) == [f"{name} 0.5" for name in shown.split()]


def test_a_long_round_says_whom_it_waits_for(monkeypatch, capsys):
    monkeypatch.setattr(PlainView, "FIRST_REMINDER", 0.05)
    tracker = RunTracker("abcde", total_rounds=9)
    tracker.round_started(1)
    for name in "abcde":
        tracker.task_changed(TaskKey(name), "running")
    tracker.task_changed(TaskKey("a"), "ok")
    tracker.task_changed(TaskKey("b", share=1), "running")
    tracker.task_changed(TaskKey("e"), "waiting", "in the queue")
    with closing(PlainView(tracker)):
        said = wait_until(lambda: capsys.readouterr().out).splitlines()[0]
    assert said.endswith("waiting for e (in the queue), b (running), c (running) and 1 more")


@pytest.mark.parametrize(
    ("encoding", "bar", "curve"), [("utf-8", "━━━", "█▁"), ("ascii", "---", "^_")]
)
def test_a_terminal_shows_the_curves_and_each_endpoint(tmp_path, encoding, bar, curve):
    source = """
        import pathlib, time, flox

        class Waiting(flox.trainers.DeltaTrainer):
            def fit(self, weights, data, config):
                if config["endpoint"] == "büro":
                    raise OSError("no [bold]disk\\x1b[2J")
                while config["endpoint"] != "quick" and not pathlib.Path("seen").exists():
                    time.sleep(0.05)
                return flox.Update(weights, 1, {"loss": 1 / config["round"]})

        names, backend = ["quick", "[/slow]", "büro"], flox.LocalBackend(3)
        flox.Controller([flox.Endpoint(name, backend=backend) for name in names], Waiting()).run(2)
        """
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120", "PYTHONIOENCODING": encoding}
    command, screen = write_script(tmp_path, source), b""
    states = [r"\[/slow\] +training", "quick +done", r"b.ro +failed .*OSError: no \[bold\]disk"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                screen += chunk
                text = COLOUR_CODES.sub("", screen.decode(errors="replace"))
                if all(re.search(state, text) for state in states):
                    (tmp_path / "seen").touch()
    assert process.returncode == 0
    assert all(part in text for part in (bar, curve, "round 2/2", "Finished round 2"))
    assert "\x1b[2J" not in text


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (duration(0.00123), "1.2 ms"),
        (duration(0.25), "250 ms"),
        (duration(150), "2.5 min"),
        (short_name("hospital-north-01", 10), "hosp…th-01"),
        (size(999_900), "1 MB"),
        (size(25_273_536_512), "25.3 GB"),
    ],
)
def test_numbers_are_short(words, expected):
    assert words == expected
