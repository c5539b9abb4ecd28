"""The epsilon of sampled steps, against Opacus, another accountant and the Gaussian's formula."""

import math
import warnings

import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis import prv
from scipy import optimize, stats

from flox.privacy import sampled
from tests.rigs.processes import run_script


def epsilon(history, delta=1e-5):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return sampled.sampled_epsilon(history, delta)


def by_opacus(history, delta=1e-5):
    accountant = PRVAccountant()
    accountant.history = history
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return accountant.get_epsilon(delta)


def of_a_gaussian(noise, steps, delta):
    """The exact epsilon without sampling (Balle and Wang, 2018)."""
    mu = math.sqrt(steps) / noise

    def excess(value):
        low, high = -value / mu - mu / 2, -value / mu + mu / 2
        return stats.norm.cdf(high) - math.exp(value + stats.norm.logcdf(low)) - delta

    return optimize.brentq(excess, 0, 1e10)


@pytest.mark.parametrize(
    ("history", "delta"),
    [
        ([(1.95, 0.034, 1176)], 1e-5),
        ([(1.0, 0.01, 1)], 1e-5),
        ([(20.0, 0.001, 10)], 1e-5),
        ([(0.4, 0.01, 100)], 1e-9),
        ([(5.0, 1.0, 100)], 1e-12),
        ([(1.0, 0.01, 300), (2.0, 0.1, 51), (8.0, 1.0, 3), (1.0, 0.01, 7)], 1e-6),
    ],
)
def test_it_is_that_of_opacus(history, delta):
    assert epsilon(history, delta) == pytest.approx(by_opacus(history, delta), rel=1e-3)


def test_it_is_just_above_that_of_another_accountant():
    accountant = pld.PLDAccountant(value_discretization_interval=1e-3)
    accountant.compose(PoissonSampledDpEvent(0.02, GaussianDpEvent(1.1)), 500)
    assert 0 < epsilon([(1.1, 0.02, 500)]) - accountant.get_epsilon(1e-5) < 0.02


@pytest.mark.parametrize(
    ("noise", "steps", "delta"),
    [(5, 100, 1e-5), (5, 100, 1e-13), (5, 100, 1e-100), (1e-3, 9, 1e-5), (1e3, 10**10, 1e-5)],
)
def test_it_bounds_the_exact_epsilon_also_where_opacus_cannot(noise, steps, delta):
    assert 1 < epsilon([(noise, 1.0, steps)], delta) / of_a_gaussian(noise, steps, delta) < 1.2


def test_a_grid_that_would_be_too_large_is_made_coarser(monkeypatch):
    history, sizes, discretize = [(1.2, 0.01, 5000)], [], prv.discretize
    monkeypatch.setattr(sampled, "_MOST_POINTS", 2**15)
    monkeypatch.setattr(prv, "discretize", lambda v, g: sizes.append(g.size) or discretize(v, g))
    assert 1 < epsilon(history) / by_opacus(history) < 1.1
    assert 0 < max(sizes) < 1.1 * 2**15


def test_many_different_entries_are_counted_as_a_few_dearer_ones(monkeypatch):
    history = [(1.5 + row / 100, rate, 20) for row, rate in enumerate(np.linspace(0.04, 0.05, 8))]
    monkeypatch.setattr(sampled, "_MOST_ENTRIES", 3)
    assert 1.001 < epsilon(history) / by_opacus(history) < 1.15


def test_the_extremes():
    assert epsilon([]) == epsilon([(1.0, 0.5, 0)]) == epsilon([(1.0, 0.01, 10)], 0.9) == 0
    assert epsilon([(0.0, 0.5, 1)]) == epsilon([(1.0, 0.5, 10**400)]) == math.inf
    assert 0 < epsilon([(1e300, 0.5, 10)]) < 0.011
    assert 0 < epsilon([(1.0, 1e-300, 10)]) < 0.011
    assert 1e3 < epsilon([(1.0, 0.01, 10**9)]) < 1e6
    assert epsilon([(1.0, 0.01, 10)], 5e-324) > epsilon([(1.0, 0.01, 10)], 1e-20)


def test_only_counting_imports_opacus_and_it_leaves_logging_alone(tmp_path):
    script = """
import logging, sys
import numpy as np, torch, flox
from flox.privacy.sampled import sampled_epsilon

trainer = flox.trainers.TorchTrainer(lambda: torch.nn.Linear(2, 2))
trainer.fit(trainer.initial_weights(0), (np.eye(2), np.arange(2)), {})
print("opacus" in sys.modules)
sampled_epsilon([(1.0, 0.1, 1)], 1e-5)
print("opacus" in sys.modules, logging.root.handlers)
"""
    assert run_script(tmp_path, script).split() == ["False", "True", "[]"]
