"""`tasks_per_endpoint`."""

import json

import numpy as np
import pytest

import flox


class Reporter(flox.Trainer):
    """Its model is the mean of x. It remembers its rows, and reports them."""

    def initial_weights(self, seed):
        return {"mean": np.zeros(())}

    def fit(self, weights, data, config):
        x, state = data[0].ravel(), flox.current_task().state
        metrics = {"rows": x.tolist(), "before": state.get("rows", x[:0]).tolist()}
        state["rows"] = np.array(x)
        metrics |= {"seed": config["seed"], "threads": config["threads"]}
        return flox.Update({"mean": x.mean()}, len(x), metrics)


@pytest.fixture
def sites(tmp_path):
    def build(**config):
        np.save(tmp_path / "x_train.npy", np.arange(10).reshape(10, 1))
        np.save(tmp_path / "y_train.npy", np.zeros(10))
        return {"large": {"path_dir": tmp_path, **config}}

    return build


def rows_of(task, column="train_rows"):
    return json.loads(task[column])


def test_shares_are_disjoint_and_each_keeps_its_own_state(federate, sites):
    controller = federate(
        Reporter(), sites(tasks_per_endpoint=3), checkpoints=flox.Checkpoints(keep_total=1)
    )
    run = controller.run(3)
    last = run.tasks[-3:]
    assert {task["share"]: rows_of(task) for task in last} == {
        0: [0, 3, 6, 9],
        1: [1, 4, 7],
        2: [2, 5, 8],
    }
    assert all(rows_of(task, "train_before") == rows_of(task) for task in last)
    assert len({task["train_seed"] for task in run.tasks}) == 9
    assert {task["train_threads"] for task in last} == {1}
    assert run.weights["mean"] == pytest.approx(4.5)
    assert (run.rounds[-1]["participants"], run.rounds[-1]["samples_count"]) == (1, 10)


@pytest.mark.parametrize(("wanted", "counts"), [(7, [3, 2, 2]), (2, [1, 1])])
def test_num_samples_is_the_endpoints_total(federate, sites, wanted, counts):
    run = federate(Reporter(), sites(tasks_per_endpoint=3, num_samples=wanted)).run(1)
    assert [task["samples_count"] for task in run.tasks] == counts
    assert len({row for task in run.tasks for row in rows_of(task)}) == wanted


def test_a_share_that_fails_costs_only_its_rows(federate, sites):
    with pytest.warns(flox.FloxWarning, match="'large' lost an update .* has only 10 rows"):
        run = federate(Reporter(), sites(tasks_per_endpoint=11)).run(1)
    assert [run.rounds[0][key] for key in ("participants", "failures", "samples_count")] == [
        1,
        0,
        10,
    ]


def test_far_more_shares_than_rows_are_refused(federate, sites):
    with pytest.raises(flox.FloxError, match=r"'large': .* is 500, but the data has only 10 rows"):
        federate(Reporter(), sites(tasks_per_endpoint=500)).run(1)


def test_shares_train_at_the_same_time(federate, tmp_path):
    class Meeting(flox.trainers.DeltaTrainer):
        def fit(self, weights, data, config):
            (tmp_path / f"here-{config['seed']}").touch()
            while len(list(tmp_path.glob("here-*"))) < 2 and not flox.current_task().aborted:
                pass
            return weights

    schedule = flox.Synchronous(timeout=30)
    run = federate(Meeting(), config={"tasks_per_endpoint": 2}, schedule=schedule).run(1)
    assert [task["status"] for task in run.tasks] == ["ok", "ok"]
