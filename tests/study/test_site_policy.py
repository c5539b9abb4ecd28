"""A study at a site that has a policy."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import flox
from tests.client import site_code


@pytest.fixture
def policy(tmp_path, monkeypatch):
    """Writes the policy of a locked-down site, with further rules."""
    monkeypatch.setenv("FLOX_SITE_POLICY", str(file := tmp_path / "policy.yaml"))
    common = "data_roots: [sites0]\naudit_log: audit.jsonl\nallow_shipped_code: false\n"
    return lambda rules="": file.write_text(common + rules)


def test_built_in_statistics_need_no_shipped_code_and_are_logged(
    study_of, wards, pooled, policy, tmp_path
):
    policy()
    study = study_of(wards)
    assert study.describe(by="sex")["age"]["count"].sum() == pooled.age.count()
    pd.testing.assert_frame_equal(
        study.crosstab("sex", "stage"), pd.crosstab(pooled.sex, pooled.stage)
    )
    log = tmp_path / "audit.jsonl"
    last = json.loads(log.read_text().splitlines()[-1])
    assert (last["release"], last["arguments"]["name"]) == ("statistics", "CellCounts")
    assert last["files"][0].endswith("c/table.csv")


def test_models_need_no_shipped_code(study_of, wards, pooled, policy):
    policy()
    study, rows = study_of(wards), pooled.stay.count()
    assert study.glm("stay", "sex", family="gaussian").nobs == rows
    assert study.cox("stay", "smoker", "sex").nobs == rows
    assert study.kaplan_meier("stay", "smoker", bins=[0, 10])["at_risk"].tolist() == [rows]


def test_a_function_runs_only_if_it_is_listed(study_of, wards, policy):
    policy("allowed_code: [tests.client.site_code:row_count]")
    study = study_of(wards)
    assert study.sum(site_code.row_count)["rows"] == 1400
    with pytest.raises(flox.FloxError, match=r"\(allow_shipped_code\)"):
        study.sum(lambda frame, config: {})
    with pytest.raises(flox.FloxError, match=r"\(allowed_code\)"):
        study.sum(site_code.seven)


@pytest.mark.parametrize(
    ("rules", "asked", "is_shown"),
    [("", 1, False), ("min_cell_count: 3", 1, True), ("min_cell_count: 3", 4, False)],
)
def test_a_config_can_raise_the_sites_limit_but_not_lower_it(
    study_of, policy, rules, asked, is_shown
):
    policy(rules)
    study = study_of([{"g": ["p"] * 3 + ["q"] * 30}], config={"min_cell_count": asked})
    assert study.value_counts("g").dropna().to_dict() == ({"p": 3, "q": 30} if is_shown else {})


def test_only_listed_columns_can_be_seen_or_filtered_on(study_of, wards, wire, policy):
    policy("columns: [AGE, sex]")
    study = study_of(wards)
    assert list(study.columns().index) == list(study.describe()) == ["age", "sex"]
    assert "stage" not in wire.text()
    for call in (lambda: study.describe("stay"), study.where("absent", ">", 1).describe):
        with pytest.raises(flox.FloxError, match=r"policy \(columns\): the column '\w+' is not li"):
            call()


@pytest.mark.parametrize("rule", ["{clip_norm: 1, noise_multiplier: 5}", "{level: record}"])
def test_a_site_with_a_privacy_rule_gives_its_schema_and_no_statistic(
    study_of, wards, wire, policy, rule
):
    policy(f"privacy: {rule}")
    study = study_of(wards)
    assert len(study.columns()) == 6
    with pytest.raises(flox.FloxError, match=r"'c' \(rejected\): .*\(privacy\): exact statistics"):
        study.describe()
    with pytest.raises(flox.FloxError, match=r"\(privacy\): the number of rows that pass a filter"):
        study.where("smoker", "==", 1).columns()
    assert not wire.arrays()


def test_no_line_of_a_letter_passes_for_a_header(endpoints_of, wards, wire, policy):
    policy()
    (endpoint,) = endpoints_of(wards[:1])
    for name, lines in (("letter.txt", 9), ("letter.csv", 2)):
        Path(endpoint.path_dir, name).write_text("Letter for Jane Roe\n" + "Yours truly\n" * lines)
        with pytest.raises(flox.FloxError, match="refused"):
            flox.Study([endpoint], config={"table": name}).where("x", "==", 1).columns()
    assert "Jane" not in wire.text()


@pytest.mark.parametrize(
    "table", ["../../secret.csv", "{folder}/secret.csv", "link.csv", "~/secret"]
)
def test_a_table_outside_the_sites_folders_is_not_read(
    endpoints_of, wards, policy, tmp_path, table
):
    policy()
    (endpoint,) = endpoints_of(wards[:1])
    pd.DataFrame({"x": np.arange(50)}).to_csv(tmp_path / "secret.csv")
    Path(endpoint.path_dir, "link.csv").symlink_to(tmp_path / "secret.csv")
    with pytest.raises(flox.FloxError, match=r"policy \(data_roots\)"):
        flox.Study([endpoint], config={"table": table.format(folder=tmp_path)}).columns()


def test_an_error_names_the_column_or_file_and_no_path(endpoints_of, wards, wire, policy, tmp_path):
    policy()
    endpoints = endpoints_of(wards)
    with pytest.raises(flox.FloxError, match=r"has no column 'aeg'\. Did you mean 'age'"):
        flox.Study(endpoints, config={"table": "table.csv"}).describe("aeg")
    with pytest.raises(flox.FloxError, match=r"absent\.csv"):
        flox.Study(endpoints, config={"table": "absent.csv"}).describe()
    assert str(tmp_path) not in wire.text()
