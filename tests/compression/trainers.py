"""A trainer for Scaffold whose control variates can be worked out from outside."""

import numpy as np

import flox
from flox.core.encoding import read_weights


class Bowl(flox.Trainer):
    """One corrected step toward its endpoint's centre. Its rows grow from round to round."""

    needs_data = False
    corrects_gradients = True

    def __init__(self, size=1000):
        self.size = size

    def initial_weights(self, seed):
        return {"w": np.zeros(self.size, np.float32), "seen": np.zeros(1, np.float32)}

    def buffer_names(self):
        return ["seen"]

    def fit(self, weights, data, config):
        correction = flox.current_task().correction
        gradient = weights["w"] - centre(config["endpoint_index"], self.size)
        correction.gradient_sums["w"] = gradient * config.get("exaggeration", 1)
        trained = weights["w"] - (gradient + correction.offsets["w"]) / 2
        rows = rows_of(config["endpoint_index"], config["round"])
        return flox.Update({"w": trained, "seen": weights["seen"] + 1}, rows, steps=1)

    def evaluate(self, weights, data, config):
        return flox.Evaluation(1, {})


def centre(index, size=1000):
    return np.random.default_rng(index).standard_normal(size, np.float32)


def rows_of(index, round):
    return 1 + index + 3 * (round - 1)


def variates_in(run):
    """The controller's sum of the variates, and the same from the endpoints' last gradients."""
    last = len(run.rounds)
    start = run.weights_at(last - 1)["w"]
    indexes = range(run.rounds[-1]["participants"])
    (path,) = run.path.glob(f"checkpoints/*{last}/strategy*.safetensors")
    return read_weights(path)["sum/w"], sum(rows_of(i, 1) * (start - centre(i)) for i in indexes)
