"""`study.sum`, failures, and what a result says and saves."""

import csv
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import psutil
import pytest

import flox
from flox.core.errors import StudyError


def totals(frame, config):
    known = frame[["age", "stay"]].dropna()
    return {"n": len(known), "gram": known.to_numpy().T @ known.to_numpy(), "sums": known.sum()}


def test_sum_equals_the_function_of_the_pooled_table(study_of, wards, pooled, shared_workers):
    first, second, third = wards
    sites = [first, second[second.columns[::-1]].rename(columns=str.upper), third]
    sums = study_of(sites, backend=shared_workers).sum(totals)
    assert list(sums) == ["n", "gram", "sums"]
    for name, expected in totals(pooled, {}).items():
        np.testing.assert_allclose(sums[name], expected, rtol=1e-13)
    assert sums.attrs["rows_by_site"] == {"a": 900, "b": 300, "c": 200}


def test_whole_numbers_are_summed_exactly_whatever_their_type(study_of, wards):
    sums = study_of(wards).sum(
        lambda *_: {"large": 2**55 + 1, "narrow": np.full(2, 200, np.uint8), "flag": True}
    )
    assert (int(sums["large"]), sums["narrow"].tolist()) == (3 * (2**55 + 1), [600, 600])
    assert sums["flag"] == 3


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda f, c: dict.fromkeys(f.stage.dropna(), 1), "'c': its result lacks 'III'"),
        (lambda f, c: {"n": np.ones(f.stage.nunique())}, "'c': its 'n', shaped [2], has another"),
        (lambda f, c: {"n": pd.Series({c["endpoint"]: 1})}, "'b': its 'n' has other labels"),
        (lambda f, c: {"n": f.age.to_numpy().sum()}, "'a': its 'n' has a value that is NaN"),
        (lambda f, c: {"n": "many"}, "must be numbers"),
        (lambda f, c: len(f), "must return a dict of arrays, not int"),
        (lambda f, c: {"n": 1 / (c["endpoint"] != "b")}, "'b' (error): ZeroDivisionError"),
    ],
)
def test_parts_that_cannot_be_added_fail_by_name(study_of, wards, function, cause):
    with pytest.raises(StudyError) as raised:
        study_of(wards).sum(function)
    assert cause in str(raised.value)


def test_a_dead_worker_is_retried_and_a_hung_site_fails_the_call(study_of, wards, tmp_path):
    def fragile(frame, config):
        if config["endpoint"] == "b" and not (marker := tmp_path / "died").exists():
            marker.touch()
            os._exit(1)
        time.sleep(600 * (config["endpoint"] == config.get("hung")))
        return {"n": len(frame)}

    with flox.LocalBackend(2) as backend:
        assert study_of(wards, backend=backend).sum(fragile)["n"] == 1400
        hung = {"config": {"hung": "c"}, "schedule": flox.Synchronous(timeout=5, min_endpoints=1)}
        with pytest.raises(StudyError, match=r"failed at 1 of 3:\n  endpoint 'c' \(timeout\)"):
            study_of(wards, backend=backend, **hung).sum(fragile)


def test_a_process_executor_gives_the_same_bits(study_of, wards):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        remote = study_of(wards, backend=flox.ExecutorBackend(executor)).describe()
    pd.testing.assert_frame_equal(remote, study_of(wards).describe(), check_exact=True)


def test_a_studys_own_workers_last_until_it_is_closed_or_dropped(endpoints_of, wards):
    endpoints = [flox.Endpoint("a", path_dir=endpoints_of(wards)[0].path_dir)]
    for end in (flox.Study.close, lambda study: None):
        study = flox.Study(endpoints, config={"table": "table.csv"})
        worker = psutil.Process(int(study.sum(lambda *_: {"pid": os.getpid()})["pid"]))
        assert worker.is_running()
        end(study)
        del study
        assert not worker.is_running()


def test_schemas_are_side_by_side_and_a_difference_names_no_cell(study_of, wards, wire):
    first, second, third = wards
    odd = second.astype({"age": object}).drop(columns="stay")
    odd.loc[7, "age"] = "unknown, see letter"
    study = study_of([first, odd, third])
    schemas = study.columns()
    assert schemas.loc[["age", "stay"]].to_numpy().tolist() == [
        ["number", "text", "number"],
        ["number", "absent", "number"],
    ]
    assert "the sites differ in the column 'age'" in repr(schemas)
    for call, cause in [
        (lambda: study.describe("age"), r"column 'age': .* at endpoint 'b', it is text, because"),
        (lambda: study.quantiles("age"), r"endpoint 'b' \(error\): the column 'age' must hold num"),
        (lambda: study.describe("stay"), r"endpoint 'b' \(error\): the table has no column 'stay'"),
        (lambda: study.sum(totals), r"The frame lacks 'age', 'stay'"),
    ]:
        with pytest.raises(StudyError, match=cause):
            call()
    assert "letter" not in wire.text()
    assert study.describe("smoker")["smoker"]["count"] == 1400


def test_two_spellings_of_a_category_do_not_pass_for_two(study_of, wards):
    study = study_of([wards[0], wards[1].assign(sex=wards[1].sex.str.upper())])
    with pytest.raises(flox.FloxError, match="the column 'sex' both 'F' and 'f'"):
        study.crosstab("sex", "smoker")


def test_a_table_that_changes_within_a_call_fails_it(endpoints_of, wards, wire):
    endpoints, submit = endpoints_of(wards), wire.submit

    def changing(*arguments, **keywords):
        if len(wire.sent) == 3:
            wards[1][:100].to_csv(f"{endpoints[1].path_dir}/table.csv", index=False)
        return submit(*arguments, **keywords)

    wire.submit = changing
    study = flox.Study(endpoints, config={"table": "table.csv"})
    with pytest.raises(StudyError, match="'b': its table changed"):
        study.describe("age")
    assert study.describe("age").attrs["rows"] == 1200


def test_results_are_saved_and_a_sites_text_stays_text(study_of, tmp_path):
    labels = ["=1+1", "<script>alert(1)</script>"]
    site = {"g": labels * 10, "x": np.arange(20) / 7}
    for _ in range(2):
        study = study_of([site], output_dir=tmp_path / "out")
        counts, result = study.value_counts("g"), study.describe("x", by="g")
    study.sum(lambda frame, config: {"n": len(frame), "both": np.ones((1, 2))})
    assert "<script>" not in result._repr_html_()
    assert "20 rows at 1 site: a (20)." in repr(counts)
    calls = list(map(json.loads, (tmp_path / "out/study.jsonl").read_text().splitlines()))
    names = ["value_counts", "describe"] * 2 + ["sum"]
    assert [call["file"] for call in calls] == [f"00{n}-{c}.csv" for n, c in enumerate(names, 1)]
    assert (calls[1]["arguments"]["by"], calls[1]["rows_by_site"]) == ("g", {"a": 20})
    with (tmp_path / "out/002-describe.csv").open(encoding="utf-8-sig") as file:
        saved = {row["g"]: float(row["x mean"]) for row in csv.DictReader(file)}
    assert saved == {
        "'=1+1": result["x"]["mean"]["=1+1"],
        labels[1]: result["x"]["mean"][labels[1]],
    }


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s: s.quantiles("age", [0, 0.5]), "above 0 and below 1"),
        (lambda s: s.histogram("age", [3, 2]), "rising edges"),
        (lambda s: s.histogram("age", 10**9), "past the limit of 200"),
        (lambda s: s.describe(["age", "AGE"]), "twice"),
        (lambda s: s.describe(by=["sex", "stage"]), "must be the name of a column"),
        (lambda s: s.where("age", "=", 3), "Did you mean"),
        (lambda s: s.where("age", "in", 3), "needs a list"),
        (lambda s: s.where("age", ">", None), "needs a number"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_site_is_asked(study_of, wards, wire, call, cause):
    with pytest.raises(flox.FloxError, match=cause):
        call(study_of(wards))
    assert not wire.sent
