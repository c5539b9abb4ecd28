"""Sites whose policies pin their peers' keys."""

import json

import numpy as np
import pandas as pd
import pytest

import flox
from flox.client.secure.site_key import make_key, read_key
from flox.secure.keys import AgreementKey, SigningKey, fingerprint, new_seed
from flox.secure.roster import signed_part
from flox.strategies import FedAvg
from tests.rigs.processes import flox_command
from tests.secure.attack import exposed
from tests.secure.rig import LOST, mean_change

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


@pytest.fixture
def insist(service, tmp_path):
    """Give each of four sites a key, and a policy that lists all four."""

    def write(min_sites=3):
        for name in "0123":
            make_key(tmp_path / f"{name}.key")
        peers = [fingerprint(read_key(tmp_path / f"{name}.key").public) for name in "0123"]
        for name in "0123":
            service.policies[name] = policy = tmp_path / f"{name}.yaml"
            rule = {"min_sites": min_sites, "peers": peers}
            policy.write_text(f"audit_log: {name}.jsonl\nsecure_aggregation: {json.dumps(rule)}")

    return write


def invented(session, name):
    signing = SigningKey(new_seed())
    keys = {kind: AgreementKey(new_seed()).public for kind in ("channel_key", "mask_key")}
    announcement = keys | {"signing_key": signing.public, "min_sites": 2}
    return announcement | {"signature": signing.sign(signed_part(session, name, announcement))}


def test_pinned_sites_train_and_check_says_what_they_require(secure, service, insist):
    insist()
    report = secure().check()
    assert report.ok and report.rows[0]["samples_count"] is None
    assert "sends only masked sums of at least 3 sites" in " ".join(str(report).split())
    np.testing.assert_allclose(secure().run(1).weights["w"], mean_change(1, range(4)), atol=1e-6)
    assert exposed([call for call in service.calls if call.steps]) == set()


def test_check_finds_keys_that_do_not_fit(secure, service, insist, tmp_path):
    insist(min_sites=4)
    assert "min_sites is 4, and only 3" in secure(3).check().rows[0]["problem"]
    (tmp_path / "1.key").unlink()
    first, second, *_ = secure().check().rows
    assert "lack the key of endpoint '1' (it has none)" in first["problem"]
    assert "it has no key yet" in second["problem"]


def test_the_log_says_what_was_masked(secure, insist, tmp_path):
    insist()
    secure(config={"evaluate": True}).run(1)
    said = flox_command("site", "log", "--policy", "0.yaml", cwd=tmp_path).stdout
    assert "a model, masked among 4 sites," in said and "sums, masked among 4 sites," in said
    assert "1 model left" in said


def test_nothing_leaves_in_the_clear_by_any_operation(secure, service, insist, tmp_path):
    insist()
    plain = secure(strategy=FedAvg(), config={"keep_local_model": True})
    assert "Use SecureMean" in plain.check().rows[0]["problem"]
    with pytest.raises(flox.FloxError, match=r"\(secure_aggregation\): its update would leave"):
        plain.run(1)
    like = service.calls[-1]
    for kind, arguments in [("evaluate", {}), ("statistic", {"name": "Moments"}), ("sum", {})]:
        assert "secure_aggregation" in service.carry(like, kind=kind, arguments=arguments)[0]
    for kind in ("local", "initial"):
        assert "secure_aggregation" in service.carry(like, kind=kind, arguments={}, masking={})[0]
    for kind in ("train", "evaluate"):  # It claims to be masked, but names no sum.
        service.carry(like, kind=kind, arguments={}, masking={})
    for call in service.calls:
        assert not call.update
        assert not {"samples_count", "metrics", "counts"} & call.reply["result"].keys()


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        (lambda s, sites: sites | {"1": invented(s, "1")}, "the key of '1', "),
        (lambda s, sites: sites | {"9": invented(s, "9")}, "is not among its peers"),
        (lambda s, sites: sites | {"1": sites["1"] | {"mask_key": "ab" * 32}}, "are not signed"),
        (lambda s, sites: sites | {"9": sites["1"]}, "are not signed"),
        (lambda s, sites: sites | {"0": invented(s, "0")}, "this site's own keys"),
        (lambda s, sites: {name: sites[name] for name in "01"}, "must cover 3 sites"),
    ],
    ids=["swapped", "invented", "changed", "renamed", "its own", "too few"],
)
def test_a_site_refuses_a_false_roster(secure, service, insist, lie, cause):
    def meddle(call):
        if "share" in call.steps and call.site == "0":
            session, arguments = call.steps["share"]
            sites = lie(session, arguments["sites"])
            steps = {"share": (session, {"threshold": len(sites), "sites": sites})}
            return service.carry(call, arguments={"steps": steps})
        return None

    insist()
    service.meddle = meddle
    (refused,) = (
        task
        for task in secure().run(1).tasks
        if task["endpoint"] == "0" and task["kind"] == "train"
    )
    assert (refused["status"], cause in refused["error"]) == ("rejected", True)


def test_one_site_under_several_names_counts_once(secure, service, insist):
    insist()
    service.policies["2"] = service.policies["3"] = service.policies["1"]
    with pytest.raises(flox.FloxError, match="two endpoints in the roster have the same key"):
        secure().run(1)


def test_min_sites_rules_out_a_round_without_one_site(secure, service, insist):
    insist(min_sites=4)
    assert secure().run(1).rounds[0]["participants"] == 4
    service.calls.clear()
    service.meddle = lambda call: LOST if "mask" in call.steps and call.site == "3" else None
    with pytest.raises(flox.FloxError, match="it needs 4"):
        secure().run(2)
    for call in service.asking("mask"):
        refusal = service.ask(call, confirm=(call.steps["mask"][0], {"survivors": list("012")}))
        assert "it takes 4" in refusal.reply["error"]
    with pytest.raises(flox.FloxError, match="must cover 4 sites"):
        secure(3, folder="smaller").run(1)


def test_a_study_at_such_sites_must_be_secure(service, insist, tmp_path):
    insist()
    pd.DataFrame({"x": np.arange(20.0)}).to_csv(tmp_path / "table.csv", index=False)
    backend = flox.ExecutorBackend(service)
    endpoints = [flox.Endpoint(name, backend=backend, path_dir=tmp_path) for name in "0123"]
    plain, masked = (
        flox.Study(endpoints, config={"table": "table.csv"}, secure=s) for s in (False, True)
    )
    assert plain.columns().attrs["rows"] is None
    with pytest.raises(flox.FloxError, match=r"Study\(secure=True\)"):
        plain.describe()
    assert masked.describe()["x"][["count", "mean"]].tolist() == [80, 9.5]
    assert masked.where("x", "<", 10).describe()["x"]["count"] == 40
    # A site alone is no one to ask whether a few rows pass a filter, or whether it has 21.
    assert len(plain.where("x", "==", 3).columns()) == 1
    for least in (20, 21):
        counting = flox.Study(endpoints, config={"table": "table.csv", "min_cell_count": least})
        with pytest.raises(flox.FloxError, match="a config cannot change this site's limits"):
            counting.columns()


def test_check_does_not_fail_on_rows_that_the_filters_leave_out(service, insist, tmp_path):
    insist()
    table = pd.DataFrame({"x": np.arange(120.0) % 7, "y": ["no", "yes", "unknown"] * 40})
    table.to_csv(tmp_path / "table.csv", index=False)
    backend = flox.ExecutorBackend(service)
    endpoints = [flox.Endpoint(name, backend=backend, path_dir=tmp_path) for name in "0123"]
    study = flox.Study(endpoints, config={"table": "table.csv"}, secure=True)
    controller = flox.Controller(
        endpoints,
        flox.trainers.MLPTrainer([1, 2]),
        client=study.where("y", "!=", "unknown").client("y"),
        strategy=FedAvg(aggregator=flox.strategies.SecureMean()),
        output_dir=tmp_path / "run",
    )
    assert controller.check().ok


def test_the_command_prints_the_key_that_the_site_signs_with(secure, service, tmp_path):
    service.policies["0"] = policy = tmp_path / "policy.yaml"
    policy.write_text("secure_aggregation:\n  peers:\n")  # It is waiting for its peers' keys.
    first, again = (
        flox_command("site", "key", "--policy", str(policy), cwd=tmp_path) for _ in "12"
    )
    assert first.stdout == again.stdout and (tmp_path / "policy.key").stat().st_mode & 0o077 == 0
    policy.write_text("min_samples: 1")
    secure().run(1)
    (announced,) = (c.answers["announce"] for c in service.asking("announce") if c.site == "0")
    assert fingerprint(announced["signing_key"]) == first.stdout.strip()


def test_site_check_finds_a_missing_key(service, insist, tmp_path):
    insist()
    check = ("site", "check", "--policy", str(service.policies["0"]))
    assert "a sum of at least 3 sites" in " ".join(
        flox_command(*check, cwd=tmp_path).stdout.split()
    )
    (tmp_path / "0.key").unlink()
    done = flox_command(*check, cwd=tmp_path)
    assert (done.returncode, "Run `flox site key`" in done.stdout) == (1, True)
