"""Kills controllers that share one site, and prints what had left it and been charged each time.

The site's tasks run in the controllers' own processes, so a kill can land anywhere in a task. The
budget is raised by one update at a time, so that the two controllers keep meeting at its end.
"""

import json
import os
import random
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dp_accounting import GaussianDpEvent, rdp

import flox

folder, kills = Path(sys.argv[1]), int(sys.argv[2])
policy, ledger, left = (folder / name for name in ("p.yaml", "p.ledger.jsonl", "left"))


class Counting(ThreadPoolExecutor):
    """Notes each update at the moment that it leaves the site."""

    def submit(self, function, *arguments, **keywords):
        def counted():
            reply, update = function(*arguments, **keywords)
            if update:
                with left.open("ab") as file:
                    file.write(b"x")
            return reply, update

        return super().submit(counted)


def allow(updates):
    accountant = rdp.RdpAccountant().compose(GaussianDpEvent(10), updates)
    limit = accountant.get_epsilon(1e-5) * (1 + 1e-9)
    draft = folder / "draft"
    draft.write_text(f"privacy: {{clip_norm: 1, noise_multiplier: 10, max_epsilon: {limit}}}")
    draft.replace(policy)


def control(name, rounds):
    with Counting(2) as executor, suppress(flox.FloxError):
        backend = flox.ExecutorBackend(executor)
        endpoints = [flox.Endpoint(f"{name}-{n}", backend=backend) for n in range(2)]
        trainer = flox.trainers.DeltaTrainer()
        flox.Controller(endpoints, trainer, output_dir=folder / name).run(rounds, progress=False)


def start(name):
    if not (pid := os.fork()):
        try:
            while True:
                control(name, 10**6)
        finally:
            os._exit(1)
    return pid


def end(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL


def charged():
    return ledger.read_bytes().count(b"]}\n")


warnings.simplefilter("ignore")
os.environ |= {"FLOX_SITE_POLICY": str(policy), "FLOX_STATE_DIR": str(folder / "state")}
allow(allowed := 2)
control("first", 1)  # The forks then have nothing to import.
rng, history = random.Random(0), []
running = {name: start(name) for name in "ab"}
try:
    for _ in range(kills):
        allow(allowed := max(allowed, charged() + 1))
        time.sleep(rng.uniform(0, 0.2))
        end(running.pop(name := rng.choice("ab")))
        history.append({"left": left.stat().st_size, "charged": charged(), "allowed": allowed})
        running[name] = start(name)
finally:
    for pid in running.values():
        end(pid)
print(json.dumps(history))
