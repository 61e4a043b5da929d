"""`sample_evidence` beside its peers, from call to result: python -m benchmarks.speed

Each method has its own process and starts on an empty compile cache. It fits two small models,
of which the first is timed as "first call", and then each case: once new, and then again.
"""

import argparse
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import psutil

FIRST_CALL = "first call, empty cache"
OURS = "pymc_bma"


def all_cases():
    from tests.cases import reference, unseen

    return {**reference.CASES, **unseen.UNSEEN}


def serve(method, connection):
    from benchmarks.peers import METHODS
    from tests.cases import reference

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for module in {"nutpie + bridge": ["nutpie"], "BlackJAX SMC": ["blackjax"]}.get(method, []):
        __import__(module)
    cases = {
        FIRST_CALL: lambda: reference.synthetic_regression(40, 3, seed=99),
        "warm-up": lambda: reference.tall_logistic(100, seed=99),
        **all_cases(),
    }
    while True:
        name, seed = connection.recv()
        model = cases[name]().model
        connection.send("ready")
        start = time.perf_counter()
        try:
            value = METHODS[method](model, seed)
        except Exception as error:
            print(f"{method} failed on {name}: {error!r:.200}")
            value = np.nan
        connection.send((float(value), time.perf_counter() - start))


class Worker:
    def __init__(self, method, limit):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process, self.limit = context.Process(target=serve, args=(method, theirs)), limit
        self.process.start()
        self.first = self.call(FIRST_CALL, 1)
        self.call("warm-up", 1)

    def family(self):
        own = psutil.Process(self.process.pid)
        return [own, *own.children(recursive=True)]

    def call(self, name, seed):
        """The estimate, the seconds (inf past the limit), and the peak MiB with children."""
        self.connection.send((name, seed))
        self.connection.recv()
        deadline, peak = time.monotonic() + self.limit, 0.0
        while time.monotonic() < deadline:
            with suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in self.family()) / 2**20)
            if self.connection.poll(0.1):
                return (*self.connection.recv(), peak)
        return np.nan, np.inf, peak

    def stop(self):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()


def measure(method, truths, repeats, limit):
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PYTENSOR_FLAGS=f"base_compiledir={cache}", NUMBA_CACHE_DIR=cache)
        worker = Worker(method, limit)
        yield FIRST_CALL, method, np.nan, worker.first[1], np.nan, worker.first[2]
        for name, truth in truths.items():
            calls = [worker.call(name, 1)]
            for seed in range(2, 2 + repeats):
                calls += [worker.call(name, seed)] if np.isfinite(calls[-1][1]) else []
            values, seconds, peaks = np.array(calls).T
            error = np.sqrt(np.mean((values - truth) ** 2))
            again = seconds[1:].mean() if len(calls) > 1 else np.inf
            yield name, method, error, seconds[0], again, peaks.max()
            if not np.isfinite(seconds).all():
                worker.stop()
                worker = Worker(method, limit)
        worker.stop()


def speed_ups(table):
    """Against the fastest peer within 0.05 nats or, where none is, the fastest that answered."""
    rows = {}
    for name, group in table[table["case"] != FIRST_CALL].groupby("case", sort=False):
        times = group.set_index("method")
        peers = times.drop(OURS).dropna(subset="error")
        peers = peers[peers["error"] <= 0.05] if (peers["error"] <= 0.05).any() else peers
        rows[name] = peers[["new", "repeated"]].min() / times.loc[OURS, ["new", "repeated"]]
    ratios = pd.DataFrame(rows).T.astype(float)
    ratios.loc["geometric mean"] = np.exp(np.log(ratios).mean())
    return ratios


def main():
    from benchmarks.peers import METHODS, NEED_GRADIENTS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(all_cases()))
    parser.add_argument("--methods", nargs="+", default=list(METHODS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--limit", type=float, default=30, help="seconds allowed for one call")
    args = parser.parse_args()
    cases = {name: all_cases()[name]() for name in args.cases}
    truths = {name: case.truth() for name, case in cases.items()}
    rows = []
    for method in args.methods:
        possible = {
            name: truth
            for name, truth in truths.items()
            if method not in NEED_GRADIENTS or not cases[name].model.discrete_value_vars
        }
        for row in measure(method, possible, args.repeats, args.limit):
            print(*(f"{x:.3g}" if isinstance(x, float) else x for x in row), sep=" | ", flush=True)
            rows.append(row)
    table = pd.DataFrame(rows, columns=["case", "method", "error", "new", "repeated", "MiB"])
    if OURS in args.methods and len(args.methods) > 1:
        print("\nTimes as fast as the best peer:", speed_ups(table).round(1), sep="\n")


if __name__ == "__main__":
    main()
