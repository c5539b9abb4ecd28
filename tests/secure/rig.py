"""A stand-in for a service that carries every task, and records or disturbs them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

import flox
from flox.core.encoding import decode
from flox.core.messages import Reply


@dataclass
class Call:
    request: dict
    model: bytes
    run: object
    reply: dict = None
    update: bytes = b""

    @property
    def site(self):
        return self.request["config"]["endpoint"]

    @property
    def round(self):
        return self.request["config"]["round"]

    @property
    def steps(self):
        """For each step of the protocol that it asks for: the session and the arguments."""
        if masking := self.request["masking"]:
            return {"mask": (masking["session"], masking)}
        return self.request["arguments"].get("steps", {})

    @property
    def answers(self):
        return self.reply["result"].get("answers", {})

    @property
    def vector(self):
        return decode(bytearray(self.update))["masked"] if self.update else None


class Service(ThreadPoolExecutor):
    """`meddle(call)` may change a request, or return a reply that stands in for the site's."""

    def __init__(self):
        super().__init__(1)
        self.calls, self.policies = [], {}
        self.meddle = lambda call: None

    def submit(self, function, text, code, model, *rest, **keywords):
        call = Call(json.loads(text), model, lambda t, m: function(t, code, m, *rest, **keywords))
        return super().submit(lambda: self.meddle(call) or self.carry(call))

    def carry(self, call, **changes):
        """Run a call at its site, with these fields of its request changed, and record it."""
        call = Call(call.request | changes, call.model, call.run)
        with self._at(call.site):
            text, call.update = call.run(json.dumps(call.request), call.model)
        call.reply = json.loads(text)
        self.calls.append(call)
        return text, call.update

    def ask(self, like, **steps):
        """A lying controller's own call for keys, to the site of the call `like`."""
        self.carry(like, kind="keys", arguments={"steps": steps}, masking={})
        return self.calls[-1]

    def asking(self, step, round=None):
        return [c for c in self.calls if step in c.steps and round in (None, c.round)]

    @contextmanager
    def _at(self, site):
        policy = {"FLOX_SITE_POLICY": str(self.policies[site])} if site in self.policies else {}
        with mock.patch.dict(os.environ, policy):
            yield


LOST = Reply("lost", "the site is gone").encode(), b""


class Shifting(flox.Trainer):
    """Moves each value by a seeded amount of at most `size`, and counts its tasks in a buffer."""

    needs_data = False
    corrects_gradients = True

    def initial_weights(self, seed):
        return {"w": np.zeros(50, np.float32), "frozen": np.full(3, 0.1), "batches": np.array(7)}

    def fit(self, weights, data, config):
        weights["w"] += change_of(config) * config.get("size", 1)
        weights["batches"] += config["endpoint_index"]
        return flox.Update(weights, config.get("rows", 10), {"loss": loss_of(config)}, steps=3)

    def evaluate(self, weights, data, config):
        counts = {f"seen at {config['endpoint_index'] % 3}": config["rows"]}
        return flox.Evaluation(config["rows"], {"loss": loss_of(config)}, counts=counts)


def change_of(config):
    rng = np.random.default_rng([config["round"], config["endpoint_index"]])
    return rng.uniform(-1, 1, 50).astype(np.float32)


def loss_of(config):
    return 0.123 + config["endpoint_index"]


def rows_of(index):
    return 1013 + 101 * index


def mean_change(round, sites):
    """FedAvg's change, by a plain loop."""
    changes = [change_of({"round": round, "endpoint_index": index}) for index in sites]
    return np.average(np.array(changes, float), 0, [rows_of(index) for index in sites])
