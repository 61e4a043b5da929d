"""Time each call of an analysis, and the same work done by hand with PyMC.

python benchmarks/analysis.py [--small] [calls | regressions]
"""

import argparse
import logging
import time
from collections.abc import Callable
from itertools import combinations, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import logsumexp, softmax

import pymc_bma as bma

COLUMNS = [f"x{i}" for i in range(7)]
QUIET = {"random_seed": 1, "progressbar": False}


def table(rows: int, seed: int) -> pd.DataFrame:
    """Effects shrink with the rows, so that many models keep some weight at every size."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(rows, len(COLUMNS))), columns=COLUMNS)
    return data.assign(y=1 + 2 * data.sum(axis=1) / np.sqrt(rows) + rng.normal(size=rows))


def regressions(count: int, data: pd.DataFrame) -> dict[str, pm.Model]:
    def build(terms: tuple[str, ...]) -> pm.Model:
        with pm.Model(coords={"term": terms}) as model:
            beta = pm.Normal("beta", 0, 3 / np.sqrt(len(data)), dims="term")
            inputs = [pm.Data(term, data[term], dims="row") for term in terms]
            mu = pm.Normal("intercept") + sum(beta[i] * x for i, x in enumerate(inputs))
            pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=data["y"], dims="row")
        return model

    subsets = (terms for size in (1, 2, 3) for terms in combinations(COLUMNS, size))
    return {" + ".join(terms): build(terms) for terms in islice(subsets, count)}


def timed[T](label: str, call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    value = call()
    seconds = time.perf_counter() - start
    print(f"| {label} | {seconds:.2f} |", flush=True)
    return value, seconds


def heading(title: str) -> None:
    print(f"\n| {title} | seconds |\n|---|---|")


def mixed(draws: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Each model's share of its (chain, draw, row) predictions."""
    flat = [one.reshape(-1, one.shape[-1]) for one in draws]
    counts = np.random.default_rng(0).multinomial(len(flat[0]), weights)
    return np.concatenate([one[:count] for one, count in zip(flat, counts)])


def predict_by_hand(
    result: bma.ModelAverage, models: dict[str, pm.Model], new: pd.DataFrame
) -> np.ndarray:
    draws = []
    for name, model in models.items():
        with model:
            pm.set_data({v.name: new[v.name] for v in model.data_vars}, coords={"row": new.index})
            fit = result.evidences[name].stored
            drawn = pm.sample_posterior_predictive(fit, predictions=True, **QUIET)
        draws.append(drawn["predictions"]["y"].values)
    return mixed(draws, result.weights.values)


def time_calls(count: int, rows: int) -> None:
    heading(f"{count} models of {rows:,} rows")
    models, new = regressions(count + 1, table(rows, 0)), table(100, 1)[COLUMNS]
    extra = dict([models.popitem()])
    result, _ = timed("fit", lambda: bma.fit(models, **QUIET))
    best = result.reference_model()
    guide = result.evidences[best].stored
    with TemporaryDirectory() as folder:
        path = Path(folder, "result.nc")
        calls = {
            "summary": result.summary,
            "average": lambda: result.average(absent={"beta": 0}),
            "average_quantity": lambda: bma.average_quantity(result, "sigma").summary(),
            "inclusion_summary": lambda: bma.inclusion_summary(result, absent={"beta": 0}),
            "family_summary": lambda: bma.family_summary(result, {"two": result.names[:2]}),
            "model_prior_sensitivity": lambda: bma.model_prior_sensitivity(result),
            "prior_width_sensitivity, one scale": lambda: bma.prior_width_sensitivity(
                result, "beta", scales=[2], **QUIET
            ),
            "add_models, one": lambda: bma.add_models(result, extra, **QUIET),
            "sample_evidence, guided": lambda: bma.sample_evidence(
                models[best], guide=guide, **QUIET
            ),
            "plot_probabilities": lambda: bma.plot_probabilities(result),
            "plot_bayes_factors": lambda: bma.plot_bayes_factors(result),
            "plot_coefficient": lambda: bma.plot_coefficient(result, "beta"),
            "plot_predictions": lambda: bma.plot_predictions(result, "x0", new),
            "plot_tempering": lambda: bma.plot_tempering(result),
            "plot_sensitivity": lambda: bma.plot_sensitivity(result),
            "save": lambda: result.save(path),
            "load": lambda: bma.load(path),
            "load, with models": lambda: bma.load(path, models),
        }
        for label, call in calls.items():
            timed(label, call)
            plt.close("all")
    _, ours = timed("predict, 100 rows", lambda: result.predict(new))
    by_hand = [
        timed(f"the same by hand, {cache}", lambda: predict_by_hand(result, models, new))[1]
        for cache in ("first call", "compiled before")
    ]
    print(f"\n`predict` is {min(by_hand) / ours:.1f} times as fast as the faster of those.")


def smc_loop(models: dict[str, pm.Model]) -> np.ndarray:
    logs, draws = [], []
    for model in models.values():
        with model:
            fit = pm.sample_smc(**QUIET)
            drawn = pm.sample_posterior_predictive(fit, **QUIET)
        stages = fit["sample_stats"]["log_marginal_likelihood"].values
        last = [pd.Series(np.hstack(chain), dtype=float).dropna().iloc[-1] for chain in stages]
        logs.append(logsumexp(last) - np.log(len(last)))
        draws.append(drawn["posterior_predictive"]["y"].values)
    return mixed(draws, softmax(logs))


def time_regressions(count: int) -> None:
    heading(f"{count} regressions of 100 rows")
    # Fresh data, so that PyMC's cache on disk has never seen these models.
    models = regressions(count, table(100, time.time_ns()))
    _, ours = timed("fit and average", lambda: bma.fit(models, **QUIET).average())
    _, theirs = timed("sample_smc and sample_posterior_predictive", lambda: smc_loop(models))
    print(f"\n`fit` and `average` are {theirs / ours:.1f} times as fast.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["calls", "regressions"])
    parser.add_argument("--small", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.ERROR)
    plt.switch_backend("agg")
    if arguments.part != "regressions":
        for count, rows in [(2, 30)] if arguments.small else [(3, 100), (50, 10_000)]:
            time_calls(count, rows)
    if arguments.part != "calls":
        time_regressions(2 if arguments.small else 20)


if __name__ == "__main__":
    main()
