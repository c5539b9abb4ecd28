"""What a site with the rule `privacy` sends in place of its update."""

import ml_dtypes
import numpy as np
import pytest

from flox.client.policy.noise import privatized
from flox.client.policy.rules import SitePrivacy
from flox.core.errors import PolicyError
from flox.trainers import DeltaTrainer
from tests.client import site_code

PRIVACY = "privacy: {clip_norm: 1, noise_multiplier: 0}"


@pytest.mark.parametrize(("delta", "expected"), [(60, 1), (0.5, 0.5)])
def test_tasks_csv_has_the_settings_whether_or_not_the_update_was_clipped(site, delta, expected):
    site.rules(PRIVACY)
    run = site.run(DeltaTrainer(delta=delta, size=1))
    assert run.weights["values"].tolist() == [expected]
    assert [(t["site_clip_norm"], t["site_noise_multiplier"]) for t in run.tasks] == [(1, 0)]


def test_a_check_says_that_the_site_clips(site):
    said = "endpoint 'ward' clips each update's change to a norm of 1."
    assert said not in " ".join(str(site.controller().check()).split())
    site.rules(PRIVACY)
    assert said in " ".join(str(site.controller().check()).split())


def test_buffers_that_training_changes_are_refused_by_name(site):
    site.rules(PRIVACY)
    message = site.refuses("privacy", site_code.Buffered(), config={"changed": ["w", "batches"]})
    assert "'batches'" in message and "'mean'" not in message


def test_the_refusal_tells_neither_values_nor_how_many_buffers_changed():
    start = {f"seen.{label}": np.zeros(1) for label in range(50)}

    def refusal(count, value):
        update = start | {f"seen.{label}": np.full(1, value) for label in range(count)}
        with pytest.raises(PolicyError, match=r"'seen\.0'") as raised:
            privatized(update, start, start.keys(), SitePrivacy(clip_norm=1, noise_multiplier=1))
        return str(raised.value)

    assert refusal(10, 3.0) == refusal(50, np.nan)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_clipped_change_under_half_a_unit_in_the_last_place_arrives_on_average(dtype, sign):
    start, step = {"w": np.ones((400, 100), dtype)}, float(ml_dtypes.finfo(dtype).eps) / 10
    update = {"w": np.full((400, 100), 1 + sign * 60, dtype)}
    released = privatized(
        update, start, set(), SitePrivacy(clip_norm=200 * step, noise_multiplier=0), seed=0
    )["w"]
    assert released.dtype == dtype
    assert released.astype(float).mean() - 1 == pytest.approx(sign * step, rel=0.05)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_noise_in_a_short_float_has_the_stated_deviation(dtype):
    start = {"w": np.zeros(200_000, dtype)}
    released = privatized(start, start, set(), SitePrivacy(clip_norm=2, noise_multiplier=3))["w"]
    assert released.astype(float).std() == pytest.approx(6, rel=0.01)


def test_the_release_is_finite_at_the_end_of_the_range_and_keeps_what_did_not_move():
    start = {"w": np.array([65504, -65504] * 50, np.float16), "zero": np.array(-0.0, np.float16)}
    assert np.isfinite(
        privatized(start, start, set(), SitePrivacy(clip_norm=1, noise_multiplier=1000))["w"]
    ).all()
    released = privatized(start, start, set(), SitePrivacy(clip_norm=1, noise_multiplier=0))
    assert [w.tobytes() for w in released.values()] == [w.tobytes() for w in start.values()]


def test_a_huge_change_is_clipped_to_the_norm_and_not_past_it():
    start, update = {"w": np.zeros(1, np.float32)}, {"w": np.full(1, 3e38, np.float32)}
    released = privatized(update, start, set(), SitePrivacy(clip_norm=2.5e-7, noise_multiplier=0))
    assert released["w"].item() == pytest.approx(2.5e-7, rel=1e-6)
