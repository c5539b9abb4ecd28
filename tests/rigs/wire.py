"""An executor whose replies a test can read."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from flox.core.encoding import decode


class Wire(ThreadPoolExecutor):
    """Runs the sites' tasks in this process, and keeps all that they send."""

    def __init__(self):
        super().__init__(1)
        self.sent = []

    def submit(self, function, *arguments, **keywords):
        def recorded():
            self.sent.append(function(*arguments, **keywords))
            return self.sent[-1]

        return super().submit(recorded)

    def results(self):
        return [json.loads(text)["result"] for text, _ in self.sent]

    def arrays(self):
        return [decode(bytearray(update)) for _, update in self.sent if update]

    def numbers(self):
        return np.concatenate([a.ravel() for each in self.arrays() for a in each.values()])

    def text(self):
        replies = [json.loads(text) for text, _ in self.sent]
        return json.dumps([replies, [list(arrays) for arrays in self.arrays()]])
