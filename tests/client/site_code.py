"""Code that the site in policy/ has installed."""

from pathlib import Path

import numpy as np

import flox
from flox.core.references import resolved
from flox.privacy.accounting import NoisySteps


class Modest(flox.trainers.DeltaTrainer):
    def __init__(self, **options):
        super().__init__(**options)
        self._most = 1

    def fit(self, weights, data, config):
        return super().fit(weights, data, {"delta": min(self.delta, self._most)})


class Calling(flox.trainers.DeltaTrainer):
    """Looks its function up only when it trains."""

    def __init__(self, function):
        super().__init__(size=1)
        self.function = function

    def fit(self, weights, data, config):
        return super().fit(weights, data, {"delta": resolved("function", self.function)()})


class Forgetful(flox.trainers.DeltaTrainer):
    def __init__(self, twice=1):
        super().__init__(delta=twice / 2)


class Halving(flox.trainers.DeltaTrainer):
    def __init__(self, delta):
        super().__init__(delta=delta / 2)


class Buffered(flox.Trainer):
    needs_data = False

    def initial_weights(self, seed):
        return {"w": np.ones(100_000), "mean": np.zeros(1), "batches": np.array(0)}

    def buffer_names(self):
        return {"mean"}

    def fit(self, weights, data, config):
        for name in config.get("changed", ["w"]):
            weights[name] += 5
        return flox.Update(weights, 1, extras={"x": np.ones(1)} if config.get("extras") else None)


class OwnLoader(flox.Client):
    def __init__(self, file="table.csv"):
        self.file = file

    def retrieve_local_data(self, config):
        table = np.loadtxt(Path(config["path_dir"], config.get("file", self.file)))
        return table[:, :2], table[:, 2]


def gossip():
    raise KeyError("Jane Roe")


def seven(times=1):
    return 7 * times


class Saving(flox.trainers.DeltaTrainer):
    """Tidies and writes where its config says, as a trainer that keeps notes might."""

    def fit(self, weights, data, config):
        path = Path(config["notes"])
        {"write": path.write_text, "remove": path.unlink, "move": path.rename}[config["how"]](
            config.get("to", "")
        )
        return super().fit(weights, data, config)


class Telling(flox.Client):
    """Adds keys of its own to the result."""

    def on_model_send(self, fit_results, training_data=None, config=None, **measurements):
        result = super().on_model_send(fit_results, training_data, config, **measurements)
        return result | {"mean_age": 61.5, "machine": measurements["platform_name"]}


class Noisy(flox.trainers.DeltaTrainer):
    """Announces DP-SGD's steps as TorchTrainer does, and starts far sooner."""

    def __init__(self, privacy=None):
        super().__init__(size=1)
        self.privacy = privacy

    @property
    def record_privacy(self):
        return self.privacy

    def fit(self, weights, data, config):
        if not config.get("silent"):
            steps = NoisySteps(self.privacy.noise_multiplier, 10, 0.05)
            flox.current_task().plan_private_steps(steps)
        if config.get("fail"):
            raise ValueError("no result")
        return flox.Update(weights, 200, {"loss": 0.25}, steps=10)


def row_count(frame, config):
    return {"rows": len(frame)}
