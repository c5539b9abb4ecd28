"""What a task may run."""

import functools
import os

import numpy as np

import flox
from flox.client.entry import execute
from flox.core.messages import Reply, Request
from flox.trainers import DeltaTrainer, MLPTrainer
from flox.transfer.code.program import Program
from tests.client import site_code

SITE = "tests.client.site_code"
MLP_ONLY = "allow_shipped_code: false\nallowed_code: [flox.trainers:MLPTrainer]\n"


def test_a_listed_trainer_gives_the_same_bits_as_without_a_policy(site):
    expected = site.run().weights
    site.rules(MLP_ONLY)
    assert all(np.array_equal(w, expected[name]) for name, w in site.run().weights.items())


def test_shipped_and_unlisted_code_is_refused_and_never_run(site):
    class Shipped(MLPTrainer):
        def __setstate__(self, state):
            marker.touch()

    marker = site.folder / "ran"
    site.rules(MLP_ONLY)
    site.refuses("allow_shipped_code", Shipped([2, 2]))
    assert "DeltaTrainer is not listed" in site.refuses("allowed_code", DeltaTrainer())
    assert "OwnLoader is not listed" in site.refuses("allowed_code", client=site_code.OwnLoader())
    assert not marker.exists()


def test_the_list_covers_what_a_trainer_names(site):
    site.rules(f"allowed_code: [{SITE}:Calling, {SITE}:seven]")
    for function in (site_code.seven, f"{SITE}:seven", functools.partial(site_code.seven, times=1)):
        assert site.run(site_code.Calling(function)).weights["values"] == 7
    for function in (
        os.getpid,
        "os:getpid",
        functools.partial(os.getpid),
        f"{SITE}:np.random.rand",
    ):
        assert "is not listed" in site.refuses("allowed_code", site_code.Calling(function))
    assert "JSON values" in site.refuses("allowed_code", site_code.Calling(np.zeros(1)))


def test_objects_are_built_from_their_arguments_alone(site):
    site.rules(f"allowed_code: [{SITE}:Modest, {SITE}:Forgetful, {SITE}:Halving, {SITE}:seven]")
    trainer = site_code.Modest(delta=9, size=1)
    trainer._most = 9
    assert site.run(trainer).weights["values"] == 1
    trainer.fit = site_code.seven
    assert "Modest.fit comes out otherwise" in site.refuses("allowed_code", trainer)
    assert "Halving.delta comes out" in site.refuses("allowed_code", site_code.Halving(4))
    assert "its argument twice" in site.refuses("allowed_code", site_code.Forgetful(4))


def test_a_package_is_judged_by_its_content_and_not_by_its_label(site):
    def refusal(package):
        request = Request("t", "probe", {}).encode()
        return Reply.decode(execute(request, package, dict)[0]).error

    site.rules(f"allowed_code: [{SITE}:Modest]")
    package = Program({"client": flox.Client(), "trainer": site_code.Modest()}).package()
    assert refusal(package) == ""
    edited = {**package.modules[SITE], "source": "raise SystemExit"}
    assert "differs from the site's" in refusal(package._replace(modules={SITE: edited}))
    assert "(allow_shipped_code)" in refusal(package._replace(pickle={"data": "x"}))
    call = {"kind": "call", "of": [{"kind": "name", "name": "os:mkdir"}, str(site.folder / "ran")]}
    assert "os:mkdir" in refusal(package._replace(objects={**package.objects, "trainer": call}))
    assert not (site.folder / "ran").exists()


def test_a_framework_trainer_runs_a_listed_model(site):
    from sklearn.linear_model import SGDClassifier

    site.rules("allowed_code: [flox.trainers:SklearnTrainer, sklearn.linear_model:SGDClassifier]")
    trainer = flox.trainers.SklearnTrainer(SGDClassifier(loss="log_loss"), classes=range(2))
    assert site.run(trainer).tasks[0]["samples_count"] == 60
