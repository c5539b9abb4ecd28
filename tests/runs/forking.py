"""A federation whose every bit depends on all of its state, for the tests of forks."""

import numpy as np

import flox

SITES = {"a": {"curvature": 1.0, "centre": 0.0}, "b": {"curvature": 3.0, "centre": 8.0}}


class Heavy(flox.Trainer):
    """Minimises curvature * (w - centre) ** 2 / 2, with a momentum that it keeps in its state."""

    needs_data = False
    corrects_gradients = True
    reports_steps = True

    def initial_weights(self, seed):
        return {"w": np.ones(3)}

    def fit(self, weights, data, config):
        task, w, total = flox.current_task(), weights["w"], 0
        noise = np.random.default_rng(config["seed"]).normal(size=3)
        velocity = task.state.get("velocity", 0)
        for _ in range(3):
            gradient = config["curvature"] * (w - config["centre"]) + noise
            offset = task.correction.offsets["w"] if task.correction else 0
            velocity, total = 0.5 * velocity + gradient + offset, total + gradient
            w = w - config.get("rate", 0.02) * velocity
        if task.correction:
            task.correction.gradient_sums["w"] = total
        task.state["velocity"] = velocity
        task.state["visits"] = task.state.get("visits", np.array(0)) + 1
        return flox.Update({"w": w}, 1, {"visits": int(task.state["visits"])}, steps=3)


def assert_same_bits(run, unbroken):
    """`run` has the model that the unbroken run had then, and no endpoint ever missed a round."""
    rounds = len(run.rounds)
    assert run.weights["w"].tobytes() == unbroken.weights_at(rounds)["w"].tobytes()
    assert [(t["round"], t["train_visits"]) for t in run.tasks] == [
        (number, number) for number in range(1, rounds + 1) for _ in SITES
    ]


def check_that_both_go_on(build):
    """`build(folder, **options)` gives a controller of `Heavy` at `SITES`."""

    def scaffold(folder, keep_total=3):
        keep = flox.Checkpoints(keep_total=keep_total)
        return build(folder, strategy=flox.strategies.Scaffold(), checkpoints=keep)

    unbroken = scaffold("unbroken", None).run(7)
    original = scaffold("original").run(3)
    for name in ("early", "late"):
        original.fork(original.path.with_name(name), round=2)
    assert_same_bits(scaffold("early").run(7), unbroken)
    assert_same_bits(scaffold("original").run(7), unbroken)
    assert_same_bits(scaffold("late").run(4), unbroken)
    return unbroken
