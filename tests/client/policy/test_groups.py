"""Each member of a group meets the site's policy as a task of its own."""

import re
import subprocess

import numpy as np
import pytest

import flox
from flox.cli.site.spending import Spending
from flox.client.policy.reading import read_policy
from flox.display.wording import size
from flox.trainers import MLPTrainer
from tests.backends.contract_trainers import Shift

pytestmark = pytest.mark.filterwarnings("ignore::flox.FloxWarning")


def run(site, group, members, trainer=None, **options):
    endpoints = [
        flox.Endpoint(name, backend=site.backend, group=group, config={"path_dir": site.data} | own)
        for name, own in members.items()
    ]
    options |= {"output_dir": site.folder / f"run-{group}", "schedule": flox.Synchronous(retries=0)}
    return flox.Controller(endpoints, trainer or MLPTrainer([2, 2]), **options).run(1)


def test_a_refused_member_tells_what_it_would_alone_and_each_has_its_line(site):
    site.rules("min_samples: 20\nalias: north")
    np.save(site.data / "x_broken.npy", np.full((60, 2), "Mrs Smith"))
    members = {
        "ward": {},
        "outside": {"path_dir": site.secret},
        "few": {"x_train_filename": "x_test.npy", "y_train_filename": "y_test.npy"},
        "broken": {"x_train_filename": "x_broken.npy"},
    }

    def told(rows):
        return {
            row["endpoint"]: (
                row["status"],
                (row["error"] or "").partition(", as ")[0],
                {key for key, value in row.items() if value is not None} - {"group"},
            )
            for row in rows
        }

    grouped = run(site, "wards", members)
    *own, last = site.audit()
    lines = {line["endpoint"]: line["status"] for line in own}
    assert (len(own), last["members"]) == (4, ["ward"])
    assert lines == {"ward": "ok", "outside": "rejected", "few": "rejected", "broken": "error"}
    alone = told(run(site, None, members).tasks)
    for name, (status, error, columns) in told(grouped.tasks).items():
        assert (status, error) == alone[name][:2]
        assert columns - alone[name][2] <= {"transfer_seconds", "bytes_saved"}  # The group's.
    assert "Smith" not in (grouped.path / "errors.log").read_text()


def test_each_member_adds_noise_and_pays_for_it(site):
    site.rules("privacy: {clip_norm: 0.001, noise_multiplier: 1000}")
    trainer = MLPTrainer([2, 500, 2])
    grouped = run(site, "wards", {name: {} for name in "abcd"}, trainer)
    start = trainer.initial_weights(0)
    change = np.concatenate([grouped.weights[name] - x for name, x in start.items()], axis=None)
    assert change.std() == pytest.approx(1 / 4**0.5, rel=0.1)
    assert sorted(charge["endpoint"] for charge in site.charges() if "endpoint" in charge) == [
        *"abcd"
    ]
    spent = Spending(read_policy(str(site.policy))).figures()
    assert (spent["updates"], spent["updates_not_counted"]) == (4, 0)


def test_a_member_that_dies_has_its_line_too(site):
    run(site, "wards", {"a": {}, "b": {"act": "exit"}}, Shift())
    *own, last = site.audit()
    assert {line["endpoint"]: line["status"] for line in own} == {"a": "ok", "b": "lost"}
    assert {line["sent_with"] for line in own} == {last["id"]}


def test_the_log_names_the_members_and_counts_the_bytes_that_the_controller_got(site):
    members, trainer = {"a": {}, "b": {}}, MLPTrainer([2, 5000, 2])
    received = run(site, "wards", members, trainer, compression=flox.Quantization()).rounds[0]
    assert sum(line["bytes_out"] for line in site.audit()) == received["bytes_received"]
    said, group_line = site.command("log")[1], site.audit()[-1]["id"]
    assert f"train ok for 'b': 60 rows, given to the group's task {group_line}" in said
    assert re.search(f"{group_line} .* 120 rows, .* sum of the updates of '[ab]', '[ab]'", said)
    total = f"1 model left, and {size(received['bytes_received'])} in all"
    assert total in said
    assert f"2 tasks, of which 0 refused. {total}" in site.command("log", "--last", "1")[1]


def test_a_closed_site_refuses_the_whole_group(site):
    site.rules("expires: 2001-01-01")
    with pytest.raises(flox.FloxError, match=r"endpoints 'a'.* 'b' \(rejected\).*\(expires\)"):
        run(site, "wards", {"a": {}, "b": {}})


def test_no_sum_leaves_a_site_that_closes_while_its_group_runs(site):
    policy = str(site.policy)

    class Leaving(Shift):
        def leave(self, weights):
            close = ["sh", "-c", 'echo "expires: 2001-01-01" >> "$0"', policy]
            subprocess.run(close, check=True)

    with pytest.raises(flox.FloxError, match=r"(?s)0 of 3.*\(expires\)"):
        run(site, "wards", {"a": {}, "b": {"act": "leave"}, "c": {}}, Leaving())
    last = site.audit()[-1]
    assert (last["kind"], last["status"], last["update_digest"]) == ("group", "rejected", None)
