"""What the tests of this folder share: federations on the rig, and ways to wait for it."""

import os
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace

import flox
from flox.backends.base import Outcome, Progress
from flox.backends.globus.backend import GlobusBackend
from tests.backends.contract_trainers import Shift
from tests.rigs.globus import on_json
from tests.rigs.other_python import CHECKOUT

WINDOW = 1.0
PATIENCE = 120
#: Three pieces each way, with `small_pieces`.
TEN_KILOBYTES = 2_600


class Federator:
    """Builds backends on one client, and so on one connection."""

    def __init__(self, service, folder):
        self.service = service
        self.folder = folder
        self.client = service.client()

    def backend(self, endpoint, **options):
        return Recording(endpoint.id, client=self.client, **options)

    def controller(self, backends, trainer=None, *, configs=None, folder="run", **options):
        """`backends` maps each name to a backend, or to an endpoint of the rig."""
        endpoints = [
            flox.Endpoint(
                name,
                backend=place if isinstance(place, GlobusBackend) else self.backend(place),
                config=(configs or {}).get(name),
                state_dir=self.folder / "state",
            )
            for name, place in backends.items()
        ]
        trainer = trainer or Shift()
        return flox.Controller(endpoints, trainer, output_dir=self.folder / folder, **options)

    def cached(self):
        """The sets of pieces at the endpoints."""
        return sorted(path.name for path in self.folder.glob("state/cache/pieces/v1/*"))

    def submitted(self):
        """How many tasks each accepted submit held."""
        return [r.tasks for r in self.service.requests_to("submit") if r.status == 200]

    def start_script(self, source, *arguments, **options):
        """A controller in a process of its own, which logs in with client credentials."""
        script = self.folder / "script.py"
        script.write_text(preamble(self.service) + source)
        environment = {**os.environ, **self.service.environment(), "PYTHONPATH": str(CHECKOUT)}
        environment |= options.pop("environment", {})
        return subprocess.Popen(
            [sys.executable, script, *map(str, arguments)],
            cwd=self.folder,
            env={name: value for name, value in environment.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_script(self, source, *arguments, **options):
        with self.start_script(source, *arguments, **options) as process:
            try:
                output = process.communicate(timeout=PATIENCE)[0]
            finally:
                process.kill()
        assert process.returncode == 0, output
        return output


class Recording(GlobusBackend):
    """Keeps what it reports, and lets a test react to it."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.progress, self.endings = [], []
        self.on_progress = lambda progress: None
        #: Tasks of other rounds have all the time that they need, however busy the machine.
        self.timed_rounds = None

    def submit(self, task, report):
        rounds = self.timed_rounds
        is_timed = rounds is None or task.request.config["round"] in rounds

        def record(news):
            is_spared = isinstance(news, Progress) and not is_timed
            report(replace(news, grace=PATIENCE) if is_spared else news)
            if isinstance(news, Progress):
                self.progress.append(news)
                self.on_progress(news)
            if isinstance(news, Outcome):
                self.endings.append(news.reply.status)

        super().submit(task, record)


def preamble(service):
    return f"""
import sys
import flox
from flox.backends.globus import limits
from flox.backends.globus.backend import GlobusBackend
limits.WINDOW = {service.limits.window}
"""


def watch_messages(endpoint, edit=lambda message: None):
    """Count the messages that reach `endpoint` by their op, and let `edit` change them."""
    seen = Counter()

    def hook(arguments):
        seen[arguments[0]["op"]] += 1
        edit(arguments[0])
        return arguments

    endpoint.rewrite_arguments = on_json(hook)
    return seen


def eventually(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)


def statuses(run, name):
    return [task["status"] for task in run.tasks if task["endpoint"] == name]


def error_of(run, name):
    return next(task["error"] for task in run.tasks if task["endpoint"] == name and task["error"])
