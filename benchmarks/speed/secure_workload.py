"""The work that both sides do under secure aggregation, and the record of what it costs.

The model is that of `workload`. In each round, each site returns seeded values between -1 and 1,
with 100 to 1,000 rows. That is within what Flower's defaults neither clip nor overflow.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from workload import MARK, peak_memory

#: A site's values repeat with this period, so that making them costs no more than a copy.
PERIOD = 1250


def rows_of(site):
    return 100 * (1 + site % 10)


def trained(like, site, round):
    return np.tile(_values(site, round), like.size // PERIOD)


def _values(site, round):
    return np.random.default_rng([site, round]).uniform(-1, 1, PERIOD).astype(np.float32)


class Costs:
    """The running totals at the end of each round, kept in the controller's process."""

    def __init__(self, count):
        self.count, self.totals = count, []
        #: The size of every reply so far.
        self.uploads = []

    def end_round(self):
        self.totals.append(
            [time.time(), time.process_time(), _descendants_cpu_seconds(), sum(self.uploads)]
        )

    def report(self, arrays, participants):
        """`arrays` are the model after the last round."""
        peak, sites = peak_memory(), range(self.count)
        values = np.array([_values(site, len(self.totals)) for site in sites], float)
        mean = np.average(values, 0, [rows_of(site) for site in sites])
        error = np.max([np.abs(array.reshape(-1, PERIOD) - mean).max() for array in arrays])
        result = {"totals": self.totals, "participants": participants, "error": error, "peak": peak}
        print(MARK + json.dumps(result), flush=True)


def _descendants_cpu_seconds():
    children, ticks = {}, {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended.
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            children.setdefault(int(fields[1]), []).append(int(path.name))
            ticks[int(path.name)] = sum(map(int, fields[11:15]))

    def below(parent):
        return sum(ticks[child] + below(child) for child in children.get(parent, ()))

    return below(os.getpid()) / os.sysconf("SC_CLK_TCK")
