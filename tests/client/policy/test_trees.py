"""Trees at a site that has a policy."""

import pytest

import flox
from flox.client.operations.train import Train
from flox.client.policy.releases import release_for
from flox.client.policy.rules import Policy
from flox.client.secure.rule import SecureRule
from flox.trainers import XGBoostTrainer

LISTED = "allowed_code: [flox.trainers:XGBoostTrainer]\n"


def test_a_site_that_lists_the_trainer_grows_trees_unless_it_has_privacy(site):
    trainer = XGBoostTrainer({"objective": "binary:logistic"})
    site.rules(LISTED)
    model = site.run(trainer).weights
    assert trainer.load_model(model).num_boosted_rounds() == 1
    more = site.controller(trainer, initial_weights=model, config={"tasks_per_endpoint": 2})
    assert {task["status"] for task in more.run(1, progress=False).tasks} == {"ok"}  # With sums.
    site.rules(LISTED + "privacy: {clip_norm: 1, noise_multiplier: 1}")
    assert "noise cannot hide them" in site.refuses("privacy", trainer, initial_weights=model)
    (row,) = site.controller(trainer, initial_weights=model).check(progress=False).rows
    assert "noise cannot hide them" in row["problem"]


def test_a_site_that_insists_on_masks_refuses_trees_whatever_the_controller_asks(tmp_path):
    policy = Policy(path=tmp_path, ledger=tmp_path / "ledger", secure_aggregation=SecureRule())
    release = release_for(Train(), policy)
    release.admit_trainer(flox.trainers.DeltaTrainer())
    with pytest.raises(flox.FloxError, match="cannot go into a masked sum"):
        release.admit_trainer(XGBoostTrainer())
