"""Time and memory for saving many small models, and one model of many rows.

python benchmarks/storage.py [many] [rows] [--models 500] [--rows 1000000]
"""

import argparse
import resource
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pymc as pm

import pymc_bma as bma


@contextmanager
def timed(what):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(
        f"{what:<28}{time.perf_counter() - wall:7.2f} s, {time.process_time() - cpu:7.2f} s of CPU"
    )


def line(x, y, width):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, width) + pm.Normal("b") * pm.Data("x", x, dims="row")
        mu = pm.Deterministic("mu", mean, dims="row")
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y, dims="row")
    return model


def save_and_load(count, rows):
    x, y = np.random.default_rng(0).normal(size=(2, rows))
    # Nearly equal models all get draws in the average, which is the slowest case.
    models = {f"model {i}": line(x, y, 1 + i / count) for i in range(count)}
    print(f"\n{count:,} models of {rows:,} rows")
    with timed("fit"):
        result = bma.fit(models, tolerance=0.05, random_seed=1, progressbar=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.nc")
        with timed("save, with its average"):
            result.save(path, random_seed=1)
        with timed("load"):
            assert bma.load(path).summary().equals(result.summary())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"file of {path.stat().st_size / 2**20:.0f} MiB; peak memory so far {peak:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["rows", "many"])
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--rows", type=int, default=10**6)
    args = parser.parse_args()
    for case in args.cases:
        save_and_load(*{"many": (args.models, 40), "rows": (1, args.rows)}[case])
