"""Studies on frames that are saved as one CSV file for each site."""

import itertools

import numpy as np
import pandas as pd
import pytest

import flox
from tests.rigs.wire import Wire


@pytest.fixture
def wire():
    with Wire() as executor:
        yield executor


@pytest.fixture
def endpoints_of(tmp_path, wire):
    """Endpoints named a, b, c and so on, each with its frame as table.csv."""
    numbers = itertools.count()

    def build(frames, backend=None):
        backend, top = backend or flox.ExecutorBackend(wire), tmp_path / f"sites{next(numbers)}"
        endpoints = []
        for name, frame in zip("abcdefghijklmnopqrstuvwxyz", frames, strict=False):
            (top / name).mkdir(parents=True)
            pd.DataFrame(frame).to_csv(top / name / "table.csv", index=False)
            endpoints.append(flox.Endpoint(name, backend=backend, path_dir=top / name))
        return endpoints

    return build


@pytest.fixture
def study_of(endpoints_of):
    def build(frames, *, backend=None, config=None, **options):
        config = {"table": "table.csv", **(config or {})}
        return flox.Study(endpoints_of(frames, backend), config=config, **options)

    return build


@pytest.fixture(scope="session")
def wards():
    """Three unlike sites. The last has no patient of the stage "III"."""
    rng = np.random.default_rng(0)

    def ward(rows, age, stages):
        frame = pd.DataFrame(
            {
                "age": rng.normal(age, 9, rows).round(),
                "stay": rng.lognormal(age / 30, 1, rows),
                "stamp": 1e9 + rng.normal(0, 1e-3, rows),
                "smoker": rng.integers(0, 2, rows),
                "sex": rng.choice(["f", "m"], rows),
                "stage": rng.choice(stages, rows),
            }
        )
        for column in ("age", "stay", "stage"):
            frame.loc[rng.choice(rows, rows // 20, replace=False), column] = None
        return frame

    all_stages = ["I", "II", "III"]
    return [ward(900, 45, all_stages), ward(300, 70, all_stages), ward(200, 58, ["I", "II"])]


@pytest.fixture(scope="session")
def pooled(wards):
    return pd.concat(wards, ignore_index=True)
