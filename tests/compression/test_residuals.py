"""What becomes of a residual when a run resumes with other compression."""

import numpy as np
import pytest

import flox
from flox import Quantization
from flox.strategies import Scaffold
from tests.compression.trainers import Bowl, variates_in


class Resting(flox.Trainer):
    """Takes random steps. In round 3, it moves only the first value."""

    needs_data = False

    def initial_weights(self, seed):
        return {"w": np.zeros(1000, np.float32)}

    def fit(self, weights, data, config):
        step = np.random.default_rng(config["seed"]).standard_normal(1000, np.float32)
        step[1:] *= config["round"] != 3
        if config["keeps_state"]:
            flox.current_task().state["step"] = step
        return flox.Update({"w": weights["w"] + step}, 1)


@pytest.fixture
def resume(shared_workers, tmp_path):
    def resume(trainer, steps, group, **options):
        """Run one round under each of the steps, and give out the run after it."""
        endpoints = [flox.Endpoint(name, backend=shared_workers, group=group) for name in "ab"]
        for number, step in enumerate(steps, 1):
            options |= {"compression": step and Quantization(step), "output_dir": tmp_path / "run"}
            yield flox.Controller(endpoints, trainer, **options).run(number)

    return resume


@pytest.mark.parametrize("between", [1, None])
@pytest.mark.parametrize(("group", "keeps_state"), [(None, False), (None, True), ("g", False)])
def test_no_residual_outlasts_a_round_without_a_coarse_step(resume, between, group, keeps_state):
    runs = resume(Resting(), [4, between, 4], group, config={"keeps_state": keeps_state})
    _, second, third = (run.weights["w"].copy() for run in runs)
    assert np.flatnonzero(third != second).tolist() == [0]


@pytest.mark.parametrize("group", [None, "g"])
def test_scaffold_gets_all_of_its_variates_once_compression_ends(resume, group):
    *_, run = resume(Bowl(), [4, 4, None], group, strategy=Scaffold())
    sent, reported = variates_in(run)
    np.testing.assert_allclose(sent, reported, atol=1e-5)
