"""Runs in a real kernel, driven as a person drives them."""

import re

import pytest

import flox
from tests.rigs.kernel import CellError, Kernel

SETUP = """
import os, time, warnings, flox

class Held(flox.trainers.DeltaTrainer):
    def fit(self, weights, data, config):
        if config["endpoint"] == "broken":
            raise OSError("<b>no disk</b>")
        while config["round"] == 3 and not os.path.exists(config["gate"]):
            time.sleep(0.01)
        return flox.Update({"values": weights["values"] + 1}, 1, {"loss": 1 / config["round"]})

workers = flox.LocalBackend(3).__enter__()  # Two held runs leave one for a third.

def federation(name, trainer=Held(), endpoints=["slow"]):
    endpoints = [flox.Endpoint(endpoint, backend=workers) for endpoint in endpoints]
    return flox.Controller(endpoints, trainer, config={"gate": f"{name}.gate"}, output_dir=name)
"""
SHOWN = ("stream", "display_data", "execute_result")


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("notebook")) as kernel:
        kernel.run(SETUP)
        yield kernel


@pytest.fixture(autouse=True)
def only_this_tests_messages(kernel):
    kernel.messages.clear()


def outputs(kernel):
    """The kind of each message that added to a cell's output."""
    return [message["msg_type"] for message in kernel.messages if message["msg_type"] in SHOWN]


def test_one_view_updates_in_place(kernel):
    kernel.start("run = federation('live', endpoints=['slow', 'broken']).run(4)")
    expected = ("Round 3 of 4", "train 0.5", "> training<", "> failed<")
    while not all(text in kernel.html for text in expected):
        kernel.receive()
    assert "OSError: &lt;b&gt;no disk" in kernel.html
    (kernel.folder / "live.gate").touch()
    kernel.finish()
    assert "Finished round 4" in kernel.html and "failed in 4 rounds" in kernel.html
    assert "gave no update" not in kernel.html
    assert outputs(kernel) == ["display_data"]
    transients = [message["content"].get("transient") for message in kernel.messages]
    assert len({transient["display_id"] for transient in transients if transient}) == 1


def test_an_interrupted_cell_keeps_its_rounds_and_goes_on_when_run_again(kernel):
    cell = "federation('interrupted').run(5).weights['values'][0].item()"
    kernel.start(cell)
    kernel.wait_for("Round 3 of 5")
    kernel.interrupt()
    with pytest.raises(CellError, match=r"^KeyboardInterrupt$"):
        kernel.finish()
    assert "holds 2 rounds. To resume, run it again." in kernel.html
    before = flox.Run.open(kernel.folder / "interrupted").rounds

    (kernel.folder / "interrupted.gate").touch()
    assert kernel.run(cell) == "5.0"
    assert "Resuming from round 2" in kernel.displays[0]["text/html"]
    after = flox.Run.open(kernel.folder / "interrupted").rounds
    assert after[:2] == before and [row["round"] for row in after] == [1, 2, 3, 4, 5]

    kernel.run(cell)
    assert "Already finished" in kernel.html


def test_endpoints_use_a_class_as_it_was_last_defined(kernel):
    cell = """
class Adding(flox.trainers.DeltaTrainer):
    def fit(self, weights, data, config):
        return flox.Update({{"values": weights["values"] + {}}}, 1)

federation("redefined", Adding()).start({}).wait().weights["values"][0].item()
"""
    assert kernel.run(cell.format(1, 1)) == "1.0"
    assert kernel.run(cell.format(100, 2)) == "101.0"


def test_a_background_run_draws_only_in_its_own_cell(kernel):
    kernel.run(
        "def warn(event): warnings.warn(f'mind round {event.row[\"round\"]}', flox.FloxWarning)\n"
        "started = federation('behind', endpoints=['slow', 'broken']).start(4, callbacks=[warn])"
    )
    assert kernel.run("6 * 7") == "42"
    kernel.run("open('behind.gate', 'w').close(); run = started.wait()")
    assert outputs(kernel) == ["display_data", "execute_result"]
    *_, last = (m for m in kernel.messages if m["msg_type"] == "update_display_data")
    assert all(t in last["content"]["data"]["text/html"] for t in ("Finished", "mind round 4"))
    assert kernel.run("warnings.showwarning.__module__") == "'warnings'"


def test_interrupting_watch_leaves_the_run_going(kernel):
    kernel.run("started = federation('watched').start(4, progress=False)")
    assert outputs(kernel) == []
    kernel.start("started.watch()")
    kernel.wait_for("Round 3 of 4")
    kernel.interrupt()
    with pytest.raises(CellError, match="KeyboardInterrupt"):
        kernel.finish()
    assert kernel.run("started.done, len(started.stop().rounds)") == "(False, 2)"


def test_the_view_says_why_a_run_failed(kernel):
    with pytest.raises(CellError, match="no disk"):
        kernel.run("federation('failing', endpoints=['broken']).run(1)")
    assert "round 1 failed: 0 of 1 endpoint succeeded" in kernel.html


def test_an_interrupt_says_what_resumes_a_run_that_has_no_output_dir(kernel):
    cell = """
flox.Controller(
    [flox.Endpoint("a", backend=workers)], Held(), config={{"gate": "unnamed.gate"}}, {}
).run(4, progress=False, callbacks=[lambda event: print("did", event.row["round"], flush=True)])
"""
    kernel.start(cell.format(""))
    kernel.wait_for("did 2")
    kernel.interrupt()
    with pytest.raises(CellError, match=r"^KeyboardInterrupt: Stopped.* 2 rounds.*$") as raised:
        kernel.finish()
    (kernel.folder / "unnamed.gate").touch()
    setting = re.search(r'output_dir="runs/.*"', str(raised.value))[0]
    assert kernel.run(cell.format(setting)).startswith("did 3\ndid 4\n")


def test_an_interrupt_can_be_caught_and_leaves_other_tracebacks_alone(kernel):
    cell = """
def interrupt(event): raise KeyboardInterrupt
try:
    federation("caught").run(2, callbacks=[interrupt], progress=False)
except KeyboardInterrupt as error:
    print(type(error) is KeyboardInterrupt)
"""
    assert kernel.run(cell) == "True\n"
    with pytest.raises(CellError, match="Traceback"):
        kernel.run("interrupt(None)")


DEFINITIONS = """
import functools

class Stepping(flox.trainers.DeltaTrainer):
    step = 1
    def __init__(self, *parts):
        super().__init__()
        self.parts = parts
    def fit(self, weights, data, config):
        return flox.Update({"values": weights["values"] + Stepping.step * helper()}, 1)

def helper(): return 2
def make_model(width=3): return width
def wrapping(function): return lambda: function()
@wrapping
def wrapped(): return 8
@functools.cache
def decorated(x): return 4
loss = lambda x: 5 * x
bound = functools.partial(max, 6)
def unused(): return 7
"""


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("import functools", "import functools  # Nothing else has changed.", None),
        ("step = 1", "step = 10", "Stepping"),
        ("return 2", "return 20", None),  # It is looked up by its name, so the new one is used.
        ("width=3", "width=30", "make_model"),
        ("return 4", "return 40", "decorated"),
        ("return 8", "return 80", "wrapped"),
        ("5 * x", "50 * x", "loss"),
        ("max, 6", "max, 60", "bound"),
        ("return 7", "return 70", None),
    ],
)
def test_an_old_controller_names_what_has_been_redefined(kernel, tmp_path, old, new, named):
    kernel.run(DEFINITIONS + "parts = make_model, decorated, wrapped, loss, bound")
    kernel.run(f"old = federation({str(tmp_path)!r}, Stepping(make_model, *parts))")
    assert kernel.run("run = old.run(1, progress=False)") == ""
    kernel.run(DEFINITIONS.replace(old, new))
    printed = kernel.run("run = old.run(2, progress=False)")
    assert re.findall(r"Warning: (.*) ha\w+ been redefined", printed) == [named] * bool(named)


def test_runs_that_one_cell_starts_are_not_taken_for_forgotten(kernel):
    assert kernel.run("both = [federation(name).start(4, progress=False) for name in 'xy']") == ""
    printed = kernel.run("run = federation('z').run(1, progress=False)")
    assert "2 earlier runs are still training in the background, in x (round" in printed
    kernel.run("flox.background_runs()['x'].stop(), flox.background_runs()[both[1].path].stop()")
    with pytest.raises(CellError, match=r'If it has ended, flox.Run.open\("x"\)'):
        kernel.run("flox.background_runs()['x']")
