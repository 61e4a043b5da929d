"""New groups, forecasts and Gaussian processes: their speed, and the coverage of their intervals.

python benchmarks/predictions.py speed [--kinds groups forecast] [--rows 100 2000]
python benchmarks/predictions.py coverage [--kinds process] [--repeats 100]
python benchmarks/predictions.py nuclei TABLE.csv

`speed` gives the seconds from call to result of a prediction, and of the same by hand with
`pm.sample_posterior_predictive` from the same draws. It starts with an empty compile cache, so a
first call is for a model that was never compiled, but for the pieces that earlier lines share with
it. "Again" is the median of three more calls.
`coverage` draws a model and its parameters from the prior, simulates data, and counts how
often the average's 90% interval holds a new value. `nuclei` takes a table of mass excesses in MeV,
with the columns Z, N, AME2003, AME2012 and one for each mass model. A mass model that was
itself fitted to AME2003 has smaller residuals there than on new nuclei, so it covers too few.
"""

import argparse
import gc
import logging
import os
import tempfile
import time
from functools import partial

# PyTensor reads its flags when it is imported.
CACHE = tempfile.TemporaryDirectory()
os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={CACHE.name}"
# ruff: noqa: E402

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy import signal

import pymc_bma as bma

QUIET = {"cores": 1, "progressbar": False}
GROUPS, STEPS, POINTS = 12, 100, 60


def group_model(y, group, x, *, slopes):
    with pm.Model() as model:
        group, x = pm.Data("group", group), pm.Data("x", x)
        level, spread = pm.Normal("level"), pm.HalfNormal("spread")
        mean = (level + spread * pm.Normal("z", shape=GROUPS))[group]
        if slopes:
            mean += pm.Normal("slope") * x
        pm.Normal("y", mean, pm.LogNormal("sd", -0.5, 0.3), observed=y)
    return model


def series_model(y, *, dynamic):
    with pm.Model() as model:
        level, sd = pm.Normal("level"), pm.LogNormal("sd", -0.5, 0.3)
        if dynamic:
            rho = [level, pm.Uniform("rho", 0, 0.9)]
            pm.AR("y", rho, sd, constant=True, init_dist=pm.Normal.dist(), observed=y)
        else:
            pm.Normal("y", level, sd, observed=y)
    return model


def process_model(y, x, *, kernel):
    with pm.Model() as model:
        covariance = pm.LogNormal("size", 0, 0.3) ** 2 * kernel(1, pm.LogNormal("length", 0, 0.3))
        model.gp = pm.gp.Marginal(cov_func=covariance)
        model.gp.marginal_likelihood("y", pm.Data("x", x), y, pm.LogNormal("sd", -1.5, 0.3))
    return model


def groups(rng, rows):
    """Models, the averaged prediction of `rows` new values, those values, and the same by hand."""
    n, count = 5 * GROUPS, max(1, rows // 5)
    group = np.r_[np.arange(n) % GROUPS, GROUPS + np.arange(rows) % count]
    x = rng.normal(size=n + rows)
    effects = rng.normal(rng.normal(), abs(rng.normal()), GROUPS + count)
    y = rng.normal(effects[group] + rng.integers(2) * rng.normal() * x, rng.lognormal(-0.5, 0.3))
    build = partial(group_model, y[:n], group[:n], x[:n])
    new = {"group": group[n:], "x": x[n:]}

    def by_hand(model):
        with model:
            effects = pm.Normal("effects", model["level"], model["spread"], shape=count)
            pm.Normal("new", effects[group[n:] - GROUPS] + model["slope"] * x[n:], model["sd"])

    models = {"slope": build(slopes=True), "none": build(slopes=False)}
    return models, lambda result: result.predict(new, new_groups="draw"), y[n:], by_hand


def forecast(rng, rows):
    level, sd, rho = rng.normal(), rng.lognormal(-0.5, 0.3), rng.uniform(0, 0.9)
    y = rng.normal(level, sd, STEPS + rows)
    if rng.integers(2):
        y[0] = rng.normal()
        for t in range(1, len(y)):
            y[t] += rho * y[t - 1]

    def by_hand(model):
        with model:
            rho, last = [model["level"], model["rho"]], pm.DiracDelta.dist(y[STEPS - 1])
            pm.AR("new", rho, model["sd"], constant=True, init_dist=last, steps=rows)

    build = partial(series_model, y[:STEPS])
    models = {"AR": build(dynamic=True), "none": build(dynamic=False)}
    return models, lambda result: result.forecast(rows), y[STEPS:], by_hand


def process(rng, rows):
    x = np.r_[rng.uniform(0, 10, POINTS), rng.uniform(-2, 12, rows)][:, None]
    distance = np.abs(x - x.T) / rng.lognormal(0, 0.3)
    kernel = np.exp(-(distance**2) / 2) if rng.integers(2) else np.exp(-distance)
    noise = rng.lognormal(-1.5, 0.3) ** 2 * np.eye(len(x))
    y = np.linalg.cholesky(rng.lognormal(0, 0.3) ** 2 * kernel + noise) @ rng.normal(size=len(x))

    def by_hand(model):
        with model:
            model.gp.conditional("new", x[POINTS:], pred_noise=True)

    build = partial(process_model, y[:POINTS], x[:POINTS])
    models = {"smooth": build(kernel=pm.gp.cov.ExpQuad), "rough": build(kernel=pm.gp.cov.Matern12)}
    return models, lambda result: result.predict({"x": x[POINTS:]}), y[POINTS:], by_hand


def feedback(rng, rows):
    """The autoregression again, written as a regression on `y[:-1]`."""
    y = signal.lfilter([1], [1, -0.6], rng.normal(size=STEPS))
    with pm.Model() as model:
        mean = pm.Normal("level") + pm.Uniform("rho", 0, 0.9) * y[:-1]
        pm.Normal("y", mean, pm.LogNormal("sd", -0.5, 0.3), observed=y[1:])

    def by_hand(model):
        with model:
            rho, last = [model["level"], model["rho"]], pm.DiracDelta.dist(y[-1])
            pm.AR("new", rho, model["sd"], constant=True, init_dist=last, steps=rows)

    return {"lags": model}, lambda result: result.forecast(rows), None, by_hand


def rough(rng, rows):
    models, *rest = process(rng, rows)
    return {"rough": models["rough"]}, *rest


KINDS = {kind.__name__: kind for kind in (groups, forecast, process)}
TIMED = KINDS | {kind.__name__: kind for kind in (rough, feedback)}


def timed(function, *args, **kwargs):
    gc.collect()  # A full collection takes 0.2 s, whoever left the garbage.
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


def first_and_again(function, *args, **kwargs):
    first, *again = (timed(function, *args, **kwargs)[1] for _ in range(4))
    return first, np.median(again)


def speed(kinds, sizes):
    print("| kind | new rows | draws | first call | by hand | ratio | again | by hand | ratio |")
    print("|---" * 9 + "|")
    for kind in kinds:
        for rows in sizes:
            models, predict, _, by_hand = TIMED[kind](np.random.default_rng(1), rows)
            name, model = next(iter(models.items()))
            # Each draw of a large process factors a large matrix, in either library.
            draws = 10 if kind in ("process", "rough") and rows > 500 else 1000
            result = bma.fit({name: model}, draws=draws, random_seed=1, **QUIET)
            ours = first_and_again(predict, result)
            posterior = xr.DataTree.from_dict(
                {"posterior": result.evidences[name].stored["posterior"]}
            )
            by_hand(model)
            options = {"model": model, "var_names": ["new"], "progressbar": False}
            theirs = first_and_again(pm.sample_posterior_predictive, posterior, **options)
            cells = " | ".join(f"{a:.3f} | {b:.3f} | {b / a:.1f}" for a, b in zip(ours, theirs))
            print(f"| {kind} | {rows} | {4 * draws} | {cells} |", flush=True)


def coverage(kinds, repeats):
    print("| kind | data sets | coverage | standard error |\n|---|---|---|---|")
    for kind in kinds:
        shares = []
        for seed in range(repeats):
            models, predict, truth, _ = KINDS[kind](np.random.default_rng(seed), 30)
            result = bma.fit(models, draws=100, tolerance=0.05, random_seed=seed, **QUIET)
            low, high = np.quantile(predict(result)["predictions"]["y"], [0.05, 0.95], axis=(0, 1))
            shares.append(np.mean((low <= truth) & (truth <= high)))
        error = np.std(shares, ddof=1) / np.sqrt(repeats)
        print(f"| {kind} | {repeats} | {np.mean(shares):.3f} | {error:.3f} |")


def nuclei(path):
    """Each mass model with a process for its residuals, fitted to AME2003 and tried on AME2012."""
    table = pd.read_csv(path)
    names = [name for name in table if name not in ("Z", "N", "A", "AME2003", "AME2012")]
    table = table[(table["Z"] % 2 == 0) & (table["N"] % 2 == 0)].dropna(subset=[*names, "AME2012"])
    old, new = table.dropna(subset="AME2003"), table[table["AME2003"].isna()]
    models = {name: pm.Model() for name in names}
    for name, model in models.items():
        with model:
            theory, lengths = pm.Data(name, old[name]), pm.LogNormal("length", 1.5, 0.7, shape=2)
            kernel = pm.HalfNormal("size") ** 2 * pm.gp.cov.Matern32(2, lengths)
            gp = pm.gp.Marginal(mean_func=lambda _, theory=theory: theory, cov_func=kernel)
            inputs = pm.Data("ZN", old[["Z", "N"]].to_numpy(float))
            gp.marginal_likelihood("mass", inputs, old["AME2003"], pm.HalfNormal("sd", 0.5))
    result, fitting = timed(
        bma.fit, models, draws=100, tolerance=0.1, random_seed=1, progressbar=False
    )
    data, truth = {name: new[name] for name in names} | {"ZN": new[["Z", "N"]]}, new["AME2012"]
    print(f"{len(old)} nuclei fitted in {fitting:.0f} s, and {len(new)} predicted.\n")
    print(
        "| weights | probability | rms error, MeV | 90% coverage | seconds |\n|---|---|---|---|---|"
    )
    rows = {"evidence": result.weights, "equal": np.ones(len(names))}
    for label, weights in (rows | dict(zip(names, np.eye(len(names))))).items():
        tree, seconds = timed(result.with_weights(np.asarray(weights)).predict, data, random_seed=1)
        draws = tree["predictions"]["mass"].values
        low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
        error = np.sqrt(np.mean((draws.mean(axis=(0, 1)) - truth) ** 2))
        share = f"{result.weights.sel(model=label).item():.2g}" if label in names else ""
        covered = np.mean((low <= truth) & (truth <= high))
        print(f"| {label} | {share} | {error:.3f} | {covered:.2f} | {seconds:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument(
        "study", choices=["speed", "coverage", "nuclei"], nargs="?", default="speed"
    )
    parser.add_argument("table", nargs="?")
    parser.add_argument("--kinds", nargs="+", choices=list(TIMED))
    parser.add_argument("--rows", nargs="+", type=int, default=[100, 2000])
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    if args.study == "speed":
        speed(args.kinds or TIMED, args.rows)
    elif args.study == "coverage":
        coverage([kind for kind in args.kinds or KINDS if kind in KINDS], args.repeats)
    elif args.table:
        nuclei(args.table)
    else:
        parser.error("nuclei needs the path of a table")
