"""Sites that die, tasks that run twice, and a controller that lies. Each ends with an attack."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import flox
from flox.core.encoding import decode, encode
from flox.core.state_versions import endpoint_folder
from flox.secure import keys
from tests.secure.attack import exposed
from tests.secure.rig import LOST, Call, mean_change

STEPS = ["announce", "share", "mask", "confirm", "unmask"]
pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


def dying(service, deaths, *, after_answering=False):
    """Each of these sites is gone for good from its step on. Its last answer may still be seen."""
    dead = set()

    def meddle(call):
        if call.site not in dead and deaths.get(call.site) in call.steps:
            dead.add(call.site)
            if after_answering:
                service.carry(call)
        return LOST if call.site in dead else None

    service.meddle = meddle


def secrets_at_the_sites(call):
    session = call.steps["mask"][0]
    files = Path(os.environ["FLOX_STATE_DIR"]).glob(f"sessions/*/*/*-{session}/secrets")
    return {file.parents[1].name: json.loads(file.read_text()) for file in files}


def test_the_attack_works_once_it_has_both_of_a_sites_seeds(secure, service):
    stolen = {}

    def steal(call):
        if "mask" in call.steps and call.site == "1":
            seed = secrets_at_the_sites(call)[endpoint_folder("1")]["mask"]
            stolen[call.steps["mask"][0], "1"] = [seed]

    service.meddle = steal
    secure().run(1)
    assert exposed(service.calls) == set()
    assert exposed(service.calls, with_seeds=stolen) == {(1, "1")}


@pytest.mark.parametrize("after_answering", [False, True], ids=["silent", "late"])
@pytest.mark.parametrize(
    "steps", [[step] * 3 for step in STEPS] + [STEPS[:3], STEPS[2:]], ids=" ".join
)
def test_any_three_of_ten_may_die_at_any_step(secure, service, steps, after_answering):
    dying(service, dict(zip("259", steps, strict=True)), after_answering=after_answering)
    run = secure(10).run(2)
    lost = {int(site) for site, step in zip("259", steps, strict=True) if step in STEPS[:3]}
    first, second = sorted(set(range(10)) - lost), [0, 1, 3, 4, 6, 7, 8]
    np.testing.assert_allclose(
        run.weights["w"], mean_change(1, first) + mean_change(2, second), atol=1e-6
    )
    assert [row["participants"] for row in run.rounds] == [len(first), 7]
    assert exposed(service.calls) == set()


@pytest.mark.parametrize("step", STEPS)
def test_with_four_dead_the_round_fails_and_the_next_run_goes_on(secure, service, step):
    dying(service, dict.fromkeys("1257", step))
    with pytest.raises(flox.FloxError, match=r"(?s)it needs 7 .*'1', '2', '5', '7' \(lost\)"):
        secure(10).run(1)
    assert sum("unmask" in call.answers for call in service.calls) == (6 if step == "unmask" else 0)
    service.meddle = lambda call: None
    np.testing.assert_allclose(secure(10).run(1).weights["w"], mean_change(1, range(10)), atol=1e-6)
    assert exposed(service.calls) == set()


def test_a_site_that_was_down_comes_back(secure, service):
    service.meddle = lambda call: LOST if (call.site, call.round) == ("3", 1) else None
    assert [row["participants"] for row in secure().run(3).rounds] == [3, 3, 4]


def test_a_site_whose_training_failed_is_in_the_next_round(secure, service):
    def meddle(call):
        return LOST if (call.site, call.round, "mask" in call.steps) == ("3", 1, True) else None

    service.meddle = meddle
    assert [row["participants"] for row in secure().run(2).rounds] == [3, 4]


def test_an_evaluation_with_too_few_has_no_scores(secure, service):
    def meddle(call):
        return LOST if call.request["kind"] == "evaluate" and call.site in "01" else None

    service.meddle = meddle
    with pytest.warns(flox.FloxWarning, match="no scores are known, since a masked sum needs 3"):
        (row,) = secure(config={"evaluate": True}).run(1).rounds
    assert row["eval_participants"] == 0 and "eval_loss" not in row


@pytest.mark.parametrize("retried", [False, True], ids=["twice", "retried"])
def test_every_task_may_run_twice(secure, service, retried):
    def meddle(call):
        if "-try" not in call.request["task_id"]:
            service.carry(call)
            return LOST if retried else None
        return None

    service.meddle = meddle
    run = secure().run(2)
    assert [row["participants"] for row in run.rounds] == [4, 4]
    assert len({call.update for call in service.asking("mask")}) == 8
    assert exposed(service.calls) == set()


def test_one_mask_never_covers_two_updates(secure, service):
    def meddle(call):
        if "mask" in call.steps and call.site == "1":
            service.carry(call, config=call.request["config"] | {"size": 0.5})

    service.meddle = meddle
    run = secure().run(1)
    (refused,) = (task for task in run.tasks if task["status"] != "ok")
    assert (refused["endpoint"], "done the step 'mask' already" in refused["error"]) == ("1", True)
    np.testing.assert_allclose(run.weights["w"], mean_change(1, [0, 2, 3]), atol=1e-6)
    assert exposed(service.calls) == set()


@pytest.mark.parametrize("step", STEPS[2:])
def test_a_resume_and_a_fork_use_new_masks_and_hold_no_secret(
    secure, service, tmp_path, step, monkeypatch
):
    class Killed(flox.strategies.FedAvg):
        def step(self, model, aggregate, state):
            return aggregate, state

    seeds, strategy = set(), Killed(aggregator=flox.strategies.SecureMean())
    monkeypatch.delenv("FLOX_STATE_DIR")  # Endpoint state would now go into the run directory.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def meddle(call):
        for file in (tmp_path / "home").rglob("secrets"):
            seeds.update(json.loads(file.read_text()).values())
        if call.round == 2 and step in call.steps and not (tmp_path / "fork").exists():
            service.carry(call)
            return LOST
        return None

    service.meddle = meddle
    with pytest.raises(flox.FloxError, match="round 2 failed"):
        secure(strategy=strategy).run(2)
    flox.Run.open(tmp_path / "run").fork(tmp_path / "fork")
    for folder in ("run", "fork"):
        weights = secure(strategy=strategy, folder=folder).run(2).weights["w"]
        np.testing.assert_allclose(
            weights, sum(mean_change(r, range(4)) for r in (1, 2)), atol=1e-6
        )
    assert len({call.steps["mask"][0] for call in service.asking("mask", round=2)}) == 3
    assert exposed(service.calls) == set()
    held = b"".join(
        f.read_bytes() for d in ("run", "fork") for f in (tmp_path / d).rglob("*.*") if f.is_file()
    )
    sent = json.dumps([call.reply for call in service.calls]).encode()
    assert len(seeds) >= 64
    assert not [seed for seed in seeds if seed.encode() in held + sent]


def test_a_session_that_is_cleared_and_begun_anew_masks_no_second_vector(
    secure, service, monkeypatch
):
    """The second task has started, and is hashing its vector, while the session is replaced."""
    second, digest = [], keys.secret_digest

    def meddle(call):
        if "unmask" not in call.steps or call.site != "0" or second:
            return None

        def meanwhile(seed, content):
            monkeypatch.setattr(keys, "secret_digest", digest)
            second.append(service.carry(call))
            for session in ("another", call.steps["unmask"][0]):
                assert service.ask(call, announce=(session, {})).answers
            return digest(seed, content)

        monkeypatch.setattr(keys, "secret_digest", meanwhile)
        (first,) = (c for c in service.asking("mask") if c.site == "0")
        second.append(service.carry(first, config=first.request["config"] | {"size": 0}))
        return second[0]

    service.meddle = meddle
    secure().run(1)
    text, update = second[1]
    assert (json.loads(text)["status"], update) == ("rejected", b"")


def test_a_site_erases_its_secrets_once_the_sum_is_done(secure, service):
    secure().run(1)
    assert secrets_at_the_sites(service.asking("mask")[0]) == {}


def test_a_controller_cannot_get_a_survivors_other_share(secure, service):
    secure(7).run(1)
    for call in service.asking("confirm"):
        session, survivors = call.steps["confirm"][0], list("123456")
        again = service.ask(call, confirm=(session, {"survivors": survivors}))
        assert again.reply["status"] == "rejected"
    assert exposed(service.calls) == set()


def test_a_controller_cannot_tell_sites_different_survivors(secure, service):
    """Those that hear that site 0 has dropped out would give its key, and the others its seed."""
    signatures = {}

    def meddle(call):
        if "confirm" in call.steps:
            session, survivors = (
                call.steps["confirm"][0],
                list("123456" if call.site > "3" else "0123456"),
            )
            signed = service.ask(call, confirm=(session, {"survivors": survivors}))
            signatures[call.site] = signed.answers["confirm"]
            return LOST
        return None

    service.meddle = meddle
    with pytest.raises(flox.FloxError):
        secure(7, schedule=flox.Synchronous(retries=0)).run(1)
    for call in service.asking("confirm"):
        for signers in ("0123456", "123456", "0123", "456"):
            chosen = {"signatures": {name: signatures[name] for name in signers}}
            assert not service.ask(call, unmask=(call.steps["confirm"][0], chosen)).answers


def test_a_controller_cannot_lower_the_threshold_or_isolate_a_site(secure, service):
    def meddle(call):
        if "share" in call.steps and call.site == "0":
            session, arguments = call.steps["share"]
            refusal = service.ask(call, share=(session, arguments | {"threshold": 4})).reply
            assert "the threshold cannot be 4" in refusal["error"]
        if "mask" in call.steps and call.site == "0":
            terms = call.request["masking"]
            few = {name: terms["shares"][name] for name in "0123"}
            assert "only 4 sites" in service.carry(call, masking=terms | {"shares": few})[0]

    service.meddle = meddle
    assert secure(7).run(1).rounds[0]["participants"] == 7
    assert sum(call.reply["status"] == "rejected" for call in service.calls) == 2


def test_sites_that_got_different_models_unmask_nothing(secure, service):
    def meddle(call):
        if "mask" in call.steps and call.site != "0":
            model = decode(bytearray(call.model))
            model["w"][0] = int(call.site)
            return service.carry(Call(call.request, b"".join(encode(model)), call.run))
        return None

    service.meddle = meddle
    with pytest.raises(flox.FloxError, match="no valid signature"):
        secure().run(1)
    signatures = {call.site: call.answers["confirm"] for call in service.asking("confirm")}
    for call in service.asking("confirm"):
        refusal = service.ask(call, unmask=(call.steps["confirm"][0], {"signatures": signatures}))
        assert "has not signed the same" in refusal.reply["error"]


@pytest.mark.parametrize("what", ["a word", "a share"])
def test_a_sum_that_is_not_right_never_becomes_the_model(secure, service, tmp_path, what):
    def meddle(call):
        text, update = service.carry(call)
        if call.site == "0" and what == "a word" and update:
            update = update[:-3] + bytes([update[-3] ^ 1]) + update[-2:]
        if what == "a share" and (shares := service.calls[-1].answers.get("unmask")):
            text = text.replace(shares["1"], "0" * 31 + call.site)
        return text, update

    service.meddle = meddle
    with pytest.raises(flox.FloxError, match="masks that cancel"):
        secure().run(1)
    assert not flox.Run.open(tmp_path / "run").weights["w"].any()
