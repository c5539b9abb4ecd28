"""FedProx, Scaffold and FedNova, on objectives whose optima are known."""

import numpy as np
import pytest

import flox
from flox.core.correction import Correction
from flox.strategies import FedAvg, FedNova, FedProx, RandomSelector, Scaffold
from flox.strategies.scaffold import ControlVariates
from flox.trainers import DeltaTrainer, MLPTrainer


class Quadratic(flox.Trainer):
    """Gradient descent on curvature / 2 * (x - centre)^2."""

    needs_data = False
    corrects_gradients = True

    def initial_weights(self, seed):
        return {"x": np.zeros(())}

    def fit(self, weights, data, config):
        x = start = float(weights["x"])
        correction, total = flox.current_task().correction, 0.0
        for _ in range(config["local_steps"]):
            gradient = config["curvature"] * (x - config["centre"])
            total += gradient
            if correction:
                gradient += correction.mu * (x - start) + correction.offsets.get("x", 0)
                correction.gradient_sums["x"] = total
            x -= config["learning_rate"] * gradient
        return flox.Update({"x": x}, config.get("rows", 1), steps=config["local_steps"])


SITES = {"flat": {"curvature": 1, "centre": -1}, "steep": {"curvature": 9, "centre": 1}}
WORK = {"local_steps": 20, "learning_rate": 0.02}


def end_of(federate, strategy, rounds, sites=SITES, folder="run", **options):
    controller = federate(
        Quadratic(), sites, strategy=strategy, config=WORK, folder=folder, **options
    )
    return float(controller.run(rounds, progress=False).weights["x"])


def test_scaffold_removes_the_drift_that_fedavg_has(federate):
    reach = [1 - (1 - 0.02 * curvature) ** 20 for curvature in (1, 9)]
    drifted, optimum = (reach[1] - reach[0]) / sum(reach), 0.8
    assert drifted < optimum - 0.3
    assert end_of(federate, FedAvg(), 30, folder="plain") == pytest.approx(drifted)
    assert end_of(federate, Scaffold(), 40) == pytest.approx(optimum, abs=1e-6)


def test_scaffold_heads_for_the_optimum_of_all_rows_when_some_sit_out(federate):
    sites = {"flat": SITES["flat"] | {"rows": 3}, "steep": SITES["steep"], "other": SITES["steep"]}
    end = end_of(federate, Scaffold(), 80, sites, selector=RandomSelector(2))
    assert end == pytest.approx((-3 + 18) / (3 + 18), abs=1e-5)


def test_scaffold_follows_the_papers_equations_across_resumes(federate):
    sites = {**SITES, "third": {"curvature": 4, "centre": 3}}
    options = {"strategy": Scaffold(), "config": WORK, "selector": RandomSelector(2)}
    x, c, own = 0.0, 0.0, dict.fromkeys(sites, 0.0)
    for number in range(1, 6):
        run = federate(Quadratic(), sites, **options).run(number, progress=False)
        ends, changes = [], []
        for name in (task["endpoint"] for task in run.tasks if task["round"] == number):
            y, site = x, sites[name]
            for _ in range(20):
                y -= 0.02 * (site["curvature"] * (y - site["centre"]) - own[name] + c)
            changes.append((x - y) / (20 * 0.02) - c)
            own[name] += changes[-1]
            ends.append(y)
        x, c = np.mean(ends), c + sum(changes) / len(sites)
        assert run.weights["x"] == pytest.approx(x)


def test_an_endpoints_variate_is_the_sum_of_the_changes_that_it_sent():
    kept, sent = {}, 0.0
    for gradient in (1e10, 1.0, 1.5):
        correction = Correction(0, {"x": np.zeros(1, "f4")}, {"x": np.full(1, gradient)})
        change, kept = ControlVariates().finish(correction, 1, kept)
        sent += change["x"].item()
    assert sent == kept["x"].item() == 1.5


def test_fedprox_holds_an_endpoint_near_the_model(federate):
    """Many steps reach the least of (x - 4)^2 / 2 + 3 x^2 / 2."""
    sites = {"a": {"curvature": 1, "centre": 4, "local_steps": 1000}}
    assert end_of(federate, FedProx(mu=3), 1, sites) == pytest.approx(1)


def test_fednova_averages_the_change_per_step(federate):
    slope = {"curvature": 1e-9, "learning_rate": 1}
    sites = {
        "busy": {**slope, "centre": 1e9, "local_steps": 10, "rows": 1},
        "slow": {**slope, "centre": -1e9, "local_steps": 2, "rows": 3},
    }
    # The steps are +1 and -1, with a mean of -0.5. The mean number of steps is 4.
    assert end_of(federate, FedNova(), 1, sites) == pytest.approx(-2)
    assert end_of(federate, FedAvg(), 1, sites, folder="plain") == pytest.approx(1)


def test_scaffold_brings_the_mlp_to_the_least_squares_fit_of_all_sites(shared_workers, tmp_path):
    rng, endpoints, parts = np.random.default_rng(0), [], []
    for index, (scale, slope) in enumerate([(1, 1), (2, -1)]):
        x = scale * rng.normal(size=(20 + 20 * index, 1))
        parts.append((x, slope * x + index))
        (folder := tmp_path / str(index)).mkdir()
        np.save(folder / "x_train.npy", x)
        np.save(folder / "y_train.npy", parts[-1][1])
        endpoints.append(flox.Endpoint(str(index), backend=shared_workers, path_dir=folder))
    x, y = (np.concatenate(part).ravel() for part in zip(*parts, strict=True))

    def miss(strategy):
        run = flox.Controller(
            endpoints,
            MLPTrainer([1, 1], task="regression"),
            strategy=strategy,
            config={"local_steps": 10, "batch_size": 100, "learning_rate": 0.03},
            output_dir=tmp_path / type(strategy).__name__,
        ).run(40, progress=False)
        return np.abs([w.item() for w in run.weights.values()] - np.polyfit(x, y, 1)).max()

    assert miss(Scaffold()) < 1e-4 < 0.1 < miss(FedAvg())


@pytest.mark.parametrize("strategy", [FedProx, Scaffold])
def test_a_trainer_that_cannot_obey_is_refused_at_once(federate, strategy):
    with pytest.raises(flox.FloxError, match=f"{strategy.__name__} .* DeltaTrainer cannot"):
        federate(DeltaTrainer(), strategy=strategy())
