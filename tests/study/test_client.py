"""The features, targets and split that a study's client gives."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flox
from flox.trainers import MLPTrainer

FEATURES = ["age", "stay", "stamp", "stage"]


def data_at(endpoint, client, split="train", **config):
    config |= {"path_dir": endpoint.path_dir, "endpoint": endpoint.name, "split": split}
    return client.on_data_retrieve(config)


def both_parts(endpoint, client):
    parts = (data_at(endpoint, client, split) for split in ("train", "test"))
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def named(client, frame):
    return pd.DataFrame(client.transform(frame), columns=client.feature_names)


def as_set(x):
    return set(map(bytes, x))


def save(endpoint, frame, name="table.csv"):
    frame.to_csv(Path(endpoint.path_dir, name), index=False)


def study(endpoints, **config):
    return flox.Study(endpoints, config={"table": "table.csv", **config})


def test_the_features_are_those_of_the_pooled_table_at_every_site(endpoints_of, wards, pooled):
    shouting = wards[1].rename(columns=str.upper).iloc[:, ::-1]
    endpoints = endpoints_of([wards[0], shouting, wards[2]])
    client = study(endpoints).client("sex", FEATURES)
    numbers = pooled[FEATURES[:3]] - [0, 0, 1e9]
    expected = ((numbers - numbers.mean()) / numbers.std(ddof=0)).fillna(0)
    expected = expected.join(pd.get_dummies(pooled.stage, prefix="stage", prefix_sep="="))
    expected = expected.join(pooled[["age", "stay", "stage"]].isna().add_suffix(" is missing"))
    assert sorted(client.feature_names) == sorted(expected)
    assert client.classes == ["f", "m"]
    # A float near 1e9 has steps of 1e-7, and the stamps' spread is 1e-3.
    np.testing.assert_allclose(named(client, pooled)[list(expected)], expected * 1.0, atol=1e-4)
    for endpoint, ward in zip(endpoints, wards, strict=True):
        x, y = both_parts(endpoint, client)
        labels = dict(zip(map(bytes, client.transform(ward)), ward.sex, strict=True))
        assert len(x) == len(ward) and x.dtype == np.float32
        assert list(client.decode(y)) == [labels[bytes(row)] for row in x]


def test_one_row_gives_what_it_gives_in_a_batch_or_a_file(study_of, tmp_path):
    frame = pd.DataFrame(
        {
            "children": ["1", "2", "3+", None] * 12,
            "dose": ["1.250", "1.25", "none"] * 16,
            "insured": ["TRUE", "FALSE", "unsure"] * 16,
            "since": ["2020-01-01", "never"] * 24,
            "age": [1.5, None, 3, 4.25, 9, 2] * 8,
            "y": [0, 1] * 24,
        }
    )
    client = study_of([frame]).client("y")
    batch = client.transform(frame)
    assert named(client, frame).sum()[["children=1", "dose=1.250"]].tolist() == [12, 16]
    for row in range(6):
        alone = frame.iloc[[row], -2::-1].rename(columns=str.title)
        np.testing.assert_array_equal(client.transform(alone), batch[[row]])
    frame.iloc[[5]].to_csv(file := tmp_path / "new.csv", sep=";", index=False)
    for form in (file, str(file), pd.read_csv(file, sep=";"), frame[5:6].set_index("age")):
        np.testing.assert_array_equal(client.transform(form), batch[[5]])
    assert client.transform(frame[:0]).shape == (0, batch.shape[1])
    frame.iloc[[1]].to_csv(file, index=False)
    with pytest.raises(flox.FloxError, match="'dose' must hold text"):
        client.transform(file)
    with pytest.raises(flox.FloxError, match="no column 'age'"):
        client.transform(frame.drop(columns="age"))
    with pytest.raises(flox.FloxError, match="'age' must hold numbers"):
        client.transform(frame.assign(age="old"))


def test_rare_and_unseen_categories_are_unlike_all_others_and_never_leave(study_of, wire):
    frame = {"g": ["p"] * 20 + ["q"] * 20 + ["secret"] * 2 + [None] * 6, "y": [0, 1] * 24}
    client = study_of([frame]).client("y")
    assert client.feature_names == ["g=p", "g=q", "g is missing"]
    new = pd.DataFrame({"g": ["Q", "secret", "new", None]})
    assert client.transform(new).tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 0], [0, 0, 1]]
    assert "secret" not in wire.text()


def test_columns_whose_mean_a_site_hides_still_get_a_fair_scale(study_of, wire):
    def site(flags):
        rare = np.arange(100) < flags
        return {
            "flag": rare * 1,
            "constant": [1e9 + 0.1] * 100,
            "cost": (np.arange(100) < 2) * 54321,
            "dose": [1000] * 60 + [2000] * 37 + [7777] * 3,
            "lab": [1e6 + flags * i for i in range(flags)] + [None] * (100 - flags),
            "y": [0, 1] * 50,
        }

    frame = pd.DataFrame(site(2))
    client = study_of([frame, site(1)]).client("y", ["flag", "constant", "cost", "dose"])
    x = named(client, frame)
    assert x.flag.tolist() == x.cost.tolist() == [1, 1] + [0] * 98 and not x.constant.any()
    assert x.dose[[0, 60]].tolist() == [-1, 1]
    assert not np.isin([2, 2 * 54321, frame.dose.sum()], wire.numbers()).any()
    x = named(study_of([frame, site(30)]).client("y", ["flag", "lab"]), pd.DataFrame(site(30)))
    assert 0.9 < x.lab[:30].std() < 1.1 and 1 < x.flag.max() < 3


def test_unsuitable_columns_are_left_out_and_named(study_of, wards):
    rng, rows = np.random.default_rng(1), len(wards[2])
    odd = {
        "number": np.arange(rows) + 500,
        "patient_id": rng.integers(0, 10**9, rows),
        "name": [f"person {n}" for n in range(rows)],
        "born": pd.date_range("1980-01-01", periods=rows),
        "nothing": None,
    }
    frame = wards[2][["sex", "smoker"]].assign(**odd, income=rng.integers(0, 10**7, rows))
    sites = study_of([frame.assign(local=1), frame])
    with pytest.warns(flox.FloxWarning, match="'local' is absent at endpoint 'b'") as caught:
        assert sites.client("sex").feature_names == ["income", "smoker"]
    assert [name for name in odd if repr(name) not in str(caught[-1].message)] == []
    assert sites.client("sex", "number").feature_names == ["number"]
    assert sites.client("sex", "income", categorical="smoker").feature_names[1:] == [
        "smoker=0",
        "smoker=1",
    ]
    for name, cause in {"name": "identifiers", "born": "dates", "local": r"'b' .*'local'"}.items():
        with pytest.raises(flox.FloxError, match=cause):
            sites.client("sex", [name])
    with pytest.raises(flox.FloxError, match=r"differ in the column 'smoker'.*'b'"):
        study_of([frame, frame.assign(smoker="no")]).client("sex")


@pytest.mark.parametrize(
    ("values", "options", "classes"),
    [
        ([7, 3, None], {}, [3, 7]),
        ([True, False], {}, [0, 1]),
        (["yes", "no", None], {}, ["no", "yes"]),
        (["yes", "no"], {"classes": ["yes", "no", "maybe"]}, ["yes", "no", "maybe"]),
        ([0.5, 1.5, None], {}, None),
        (range(12), {}, None),
        (range(12), {"task": "classification"}, list(range(12))),
        ([7, 3], {"task": "regression"}, None),
        ([1e9, 1e9 + 0.25, 1e9 + 1], {"scale_target": True}, None),
    ],
)
def test_the_target_is_classes_or_values(endpoints_of, values, options, classes):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 120), "y": list(values) * (120 // len(values))})
    (endpoint,) = endpoints_of([frame])
    client = study([endpoint]).client("Y", **options)
    assert client.classes == classes
    x, y = both_parts(endpoint, client)
    decoded, expected = client.decode(y)[x[:, 0].argsort()], frame.y.dropna().tolist()
    assert decoded.tolist() == (expected if classes else pytest.approx(expected, abs=1e-6))
    np.testing.assert_array_equal(client.labelled(frame)[1], y[x[:, 0].argsort()])


def test_a_rare_class_is_left_out_with_a_warning_unless_it_is_listed(endpoints_of):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 63), "y": ["b", "c"] * 30 + ["a"] * 3})
    (endpoint,) = endpoints_of([frame])
    with pytest.warns(flox.FloxWarning, match="its rows are left out"):
        client = study([endpoint]).client("y")
    assert np.bincount(both_parts(endpoint, client)[1]).tolist() == [30, 30]
    listed = study([endpoint]).client("y", classes=["a", "b", "c"])
    assert np.bincount(both_parts(endpoint, listed)[1]).tolist() == [3, 30, 30]
    with pytest.raises(flox.FloxError, match=r"also has \['c'\]"):
        study([endpoint]).client("y", classes=["a", "b"])
    save(endpoint, frame.replace("c", "C"))
    with pytest.raises(flox.FloxError, match=r"a class that is not among \['b', 'c'\]"):
        data_at(endpoint, client)
    save(endpoint, frame.assign(y=[0] * 60 + [1] * 3))
    with pytest.raises(flox.FloxError, match=r"needs two classes.* only \[0\]"):
        study([endpoint]).client("y")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": ["age", "SEX"]}, "features has the target"),
        ({"features": []}, "features is empty"),
        ({"task": "regresion"}, "Did you mean 'regression'"),
        ({"task": "regression"}, "is text"),
        ({"classes": ["f"]}, "two or more"),
        ({"scale_target": True}, "holds classes"),
        ({"split_by": "person"}, "no column 'person'"),
    ],
)
def test_wrong_arguments_are_explained(study_of, wards, arguments, message):
    with pytest.raises(flox.FloxError, match=message):
        study_of(wards[2:]).client("sex", **arguments)


class Watching(MLPTrainer):
    """Appends the rows of each task to a file for each part."""

    def fit(self, weights, data, config):
        self.note(data, config)
        return super().fit(weights, data, config)

    def evaluate(self, weights, data, config):
        self.note(data, config)
        return super().evaluate(weights, data, config)

    def note(self, data, config):
        with Path(config["notes"], config["split"]).open("ab") as file:
            file.write(data[0].tobytes())


def test_the_same_fifth_is_held_out_in_every_task(endpoints_of, wards, pooled, tmp_path):
    endpoints = endpoints_of(wards)
    client = study(endpoints).client("sex", ["stamp", "stay"])
    for seed, more in enumerate([{}, {"num_samples": 50}, {"tasks_per_endpoint": 3}]):
        config = {"notes": tmp_path, "evaluate": True, **more}
        options = {"config": config, "seed": seed, "output_dir": tmp_path / str(seed)}
        for rounds in (1, 2):
            flox.Controller(endpoints, Watching([3, 2]), client=client, **options).run(rounds)
    train, test = (
        as_set(np.fromfile(tmp_path / part, np.float32).reshape(-1, 3))
        for part in ("train", "test")
    )
    assert not train & test and train | test == as_set(client.transform(pooled))
    assert 0.17 < len(test) / len(pooled) < 0.23


def test_reordered_appended_and_converted_rows_keep_their_side(endpoints_of, wards):
    (endpoint,) = endpoints_of(wards[:1])
    client = study([endpoint]).client("sex")
    before = [as_set(data_at(endpoint, client, part)[0]) for part in ("train", "test")]
    shuffled = wards[0].sample(frac=1, random_state=0).iloc[:, ::-1]
    save(endpoint, shuffled)
    assert study([endpoint]).client("sex").record_for_run() == client.record_for_run()
    pd.concat([wards[1], shuffled]).assign(more=1).to_parquet(
        Path(endpoint.path_dir, "new.parquet")
    )
    for part, rows in zip(("train", "test"), before, strict=True):
        assert rows < as_set(data_at(endpoint, client, part, table="new.parquet")[0])


def test_the_split_is_the_one_that_stored_runs_rest_on(endpoints_of):
    """The rows are those that format 1 holds out. Others would put old test rows into training."""
    frame = pd.DataFrame({"y": np.arange(40) / 4, "g": ["p", "q"] * 20})
    (endpoint,) = endpoints_of([frame])
    _, y = data_at(endpoint, study([endpoint]).client("y"), "test")
    assert (y[:, 0] * 4).tolist() == [1, 2, 6, 13, 17, 24, 27, 29, 33, 38]


def test_equal_rows_are_shared_out_and_a_persons_rows_stay_together(endpoints_of, wards):
    frame = wards[0].assign(person=np.arange(900) // 3)
    (endpoint,) = endpoints_of([frame])
    x, y = data_at(endpoint, study([endpoint]).client("sex", "smoker"), "test")
    assert (
        np.abs(
            pd.crosstab(x[:, 0], y).values - pd.crosstab(frame.smoker, frame.sex).values / 5
        ).max()
        < 1
    )
    client = study([endpoint]).client("sex", split_by="person")
    assert "person" not in client.feature_names
    held_out = as_set(data_at(endpoint, client, "test")[0])
    sides = np.reshape([bytes(row) in held_out for row in client.transform(frame)], (300, 3))
    assert (sides == sides[:, :1]).all() and 0.13 < sides.mean() < 0.27


def test_a_part_of_a_few_rows_is_not_scored(endpoints_of, wards):
    endpoints = endpoints_of([wards[0], wards[2][:14]])
    client = study(endpoints).client("sex", "stamp")
    with pytest.raises(flox.FloxError, match=r"the test part of table\.csv has fewer than 5 rows"):
        data_at(endpoints[1], client, "test")
