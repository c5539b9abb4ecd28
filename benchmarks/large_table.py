"""The time and memory in which one site's large table is described and fitted.

    python benchmarks/large_table.py [--rows 10000000] [--format parquet] [--against irls]

flox parses the file, describes its 20 columns, and fits a logistic regression on 19 of them. Then
statsmodels fits the same model, in a process of its own. It needs Linux. For 10 million rows,
statsmodels takes 6 GB of memory with Newton's method, and over 20 GB with its default, IRLS.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

NUMBERS = [f"x{number}" for number in range(15)]
FEATURES = ["sex", "stage", "smoker", "insured", *NUMBERS]
BATCH_ROWS = 250_000
METHODS = {"newton": {"method": "newton", "max_start_irls": 0}, "irls": {}}


def batch(rows, rng):
    numbers = rng.normal(size=(rows, len(NUMBERS)))
    frame = pd.DataFrame((50 + 10 * numbers).round(3), columns=NUMBERS)
    frame["x0"] = np.exp(numbers[:, 0]).round(3)
    frame["sex"], frame["stage"] = (
        rng.choice(["f", "m"], rows),
        rng.choice(["I", "II", "III"], rows),
    )
    frame["smoker"], frame["insured"] = rng.integers(0, 2, (2, rows))
    odds = numbers @ np.linspace(-0.4, 0.4, len(NUMBERS)) + frame.smoker + (frame.stage == "III")
    frame["died"] = (odds - 2 > rng.logistic(size=rows)).astype(int)
    frame.loc[rng.random(rows) < 0.01, "x1"] = np.nan
    return frame


def write_table(path, rows):
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    schema = pa.Schema.from_pandas(batch(10, rng))
    writer = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with writer(path, schema) as file:
        for start in range(0, rows, BATCH_ROWS):
            frame = batch(min(BATCH_ROWS, rows - start), rng)
            file.write_table(pa.Table.from_pandas(frame, schema))


def cpu_seconds():
    """Of this process and all below it."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])


def peak_gigabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e9


@contextmanager
def timed(times, name):
    start = np.array([time.perf_counter(), cpu_seconds()])
    yield
    times[name] = [time.perf_counter(), cpu_seconds()] - start
    print(f"  {name:<10}{times[name][0]:7.1f} s{times[name][1]:7.1f} s of CPU", flush=True)


def with_flox(path):
    import flox

    times, endpoint = {}, flox.Endpoint("site", path_dir=path.parent)
    with flox.Study([endpoint], config={"table": path.name}) as study:
        with timed(times, "parse"):
            study.columns()
        with timed(times, "describe"):
            study.describe()
        with timed(times, "fit"):
            fit = study.glm("died", FEATURES, family="binomial")
        peak = max(map(peak_gigabytes, psutil.Process().children(recursive=True)))
    print(f"  {fit.attrs['exchanges']} exchanges in the fit; the worker's peak is {peak:.2f} GB")
    return sum(times.values()), fit.params, fit.bse


def with_statsmodels(path, method):
    """Only the fit counts. Reading the file and building the matrix are shown beside it."""
    import statsmodels.api as sm

    times = {}
    with timed(times, "parse"):
        frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
    with timed(times, "matrix"):
        frame = frame.dropna()
        target = frame.pop("died").to_numpy(float)
        frame = pd.get_dummies(frame, prefix_sep="[T.", drop_first=True).assign(Intercept=1.0)
        names = [name + "]" * ("[" in name) for name in frame]
        matrix = frame.to_numpy(float)
        del frame
    with timed(times, "fit"):
        fit = sm.GLM(target, matrix, sm.families.Binomial()).fit(**METHODS[method])
        errors = fit.bse
    print(f"  the peak is {peak_gigabytes(psutil.Process()):.2f} GB")
    return times["fit"], pd.Series(fit.params, names), pd.Series(errors, names)


def apart(function, *arguments):
    """Call it in a new process, whose memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--against", choices=[*METHODS, "nothing"], default="newton")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"table.{options.format}")
        apart(write_table, path, options.rows)
        print(f"{options.rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB\nflox", flush=True)
        ours, params, bse = with_flox(path)
        if options.against == "nothing":
            return
        print(f"statsmodels, {options.against}", flush=True)
        theirs, their_params, their_bse = apart(with_statsmodels, path, options.against)
    wall, cpu = ours / theirs
    print(f"All of flox's work over statsmodels' fit: {wall:.2f} in time, {cpu:.2f} in CPU time")
    gap = np.abs(pd.concat([params - their_params, bse - their_bse]).to_numpy()).max()
    print(f"Coefficients and standard errors differ by at most {gap:.0e}")
    assert gap < 1e-8


if __name__ == "__main__":
    main()
