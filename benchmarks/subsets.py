"""Variable selection: speed and accuracy, side by side with R's BMS.

    python benchmarks/subsets.py [--small] [crime growth enumeration pima]

Needs Rscript with BMS (Debian: r-cran-bms). Times leave out the first compile and R's start.
`--small` only checks that the script runs.
"""

import argparse
import resource
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter

import numpy as np
import pandas as pd

import pymc_bma as bma

BMS = """
data <- read.csv(file("stdin"))
for (run in seq_len({runs})) {{
  Sys.sleep(1)  # BMS seeds itself with the time in seconds.
  seconds <- system.time(
    fit <- BMS::bms(data, g = {g}, mprior = "uniform", user.int = FALSE, {options})
  )[["elapsed"]]
  cat(seconds, coef(fit, order.by.pip = FALSE)[, "PIP"], "\\n")
}}
"""

type Runs = tuple[float, np.ndarray]  # The median seconds, and inclusion (run, term).


def timed[T](call: Callable[..., T], *args: object, **kwargs: object) -> tuple[float, T]:
    start = perf_counter()
    result = call(*args, **kwargs)
    return perf_counter() - start, result


def run_bms(data: pd.DataFrame, g: int, runs: int, options: str) -> Runs:
    """The response is the first column."""
    script = BMS.format(g=g, runs=runs, options=options)
    output = subprocess.check_output(
        ["Rscript", "-e", script], input=data.to_csv(index=False), text=True
    )
    rows = np.loadtxt(output.splitlines(), ndmin=2)
    return float(np.median(rows[:, 0])), rows[:, 1:]


def run_ours(data: pd.DataFrame, g: int, runs: int) -> Runs:
    options = {"g": g, "model_prior": "uniform"}
    fits = [
        timed(bma.fit_subsets, "y ~ .", data, random_seed=seed, **options)
        for seed in range(runs + 1)
    ][1:]
    return float(np.median([s for s, _ in fits])), np.array([fit.inclusion for _, fit in fits])


def growth_data() -> pd.DataFrame:
    return bma.load_dataset("fls_growth").iloc[:, 1:]


def crime(small: bool) -> None:
    data = bma.load_dataset("uscrime")
    data = data.apply(lambda column: column if column.name == "So" else np.log(column))
    data, runs = data[["y", *data.columns.drop("y")]], 1 if small else 7
    ours, theirs = run_ours(data, 47, runs), run_bms(data, 47, runs, 'mcmc = "enumerate"')
    print(
        f"crime, 2^15 models: {ours[0]:.3f} s, BMS {theirs[0]:.3f} s, {theirs[0] / ours[0]:.0f} "
        f"times as fast; inclusion differs by at most {abs(ours[1] - theirs[1]).max():.1e}"
    )


def growth(small: bool) -> None:
    runs, steps = (2, 2_000) if small else (10, 200_000)
    results = {
        "pymc_bma": run_ours(growth_data(), 1681, runs),
        "BMS": run_bms(growth_data(), 1681, runs, f"burn = {steps // 10}, iter = {steps}"),
    }
    for name, (seconds, inclusion) in results.items():
        sd = inclusion.std(axis=0, ddof=1)
        print(
            f"growth, 2^41 models, {name}: {seconds:.2f} s; run-to-run sd of inclusion "
            f"{sd.mean():.4f} on average over terms, {sd.max():.4f} at worst"
        )


def _enumerate(terms: int) -> tuple[float, float]:
    data = growth_data().iloc[:, : terms + 1]
    bma.fit_subsets("y ~ .", data.iloc[:, :4])
    seconds, _ = timed(bma.fit_subsets, "y ~ .", data, method="enumerate")
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def enumeration(small: bool) -> None:
    terms = 18 if small else 25
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # For a peak memory of its own.
        seconds, memory = pool.submit(_enumerate, terms).result()
    print(f"enumeration, 2^{terms} models: {seconds:.1f} s, peak memory {memory:.0f} MiB")


def pima(small: bool) -> None:
    import pymc as pm

    data = bma.load_dataset("pima")
    terms = ["npreg", "age"] if small else list(data.columns.drop("type"))

    def build(chosen: tuple[str, ...]) -> pm.Model:
        """The same model and priors as `fit_subsets`, written out."""
        x = (data[list(chosen)] - data[list(chosen)].mean()).to_numpy(float)
        with pm.Model() as model:
            eta = pm.Normal("level", 0, 2.5)
            if chosen:
                covariance = 4 * len(data) * np.linalg.inv(x.T @ x)
                eta += x @ pm.MvNormal("beta", np.zeros(len(chosen)), covariance)
            pm.Bernoulli("type", logit_p=eta, observed=(data["type"] == "Yes").to_numpy(int))
        return model

    formula = f"type ~ {' + '.join(terms)}"
    options = {"model_prior": "uniform", "random_seed": 0, "progressbar": False}
    seconds, ours = timed(bma.fit_subsets, formula, data, family="bernoulli", **options)
    slow, written = timed(bma.fit_choices, build, terms, **options)
    difference = float(abs(ours.inclusion - written.inclusion).max())
    print(
        f"pima, {2 ** len(terms)} logistic models: {seconds:.1f} s; written out for `fit` "
        f"{slow:.1f} s; inclusion differs by at most {difference:.4f}"
    )


if __name__ == "__main__":
    cases = {case.__name__: case for case in (crime, growth, enumeration, pima)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=list(cases))
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.cases or cases:
        cases[name](arguments.small)
