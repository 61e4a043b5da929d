"""Time each mixing call: `python benchmarks/mixing.py [observations ...]`."""

import sys
from time import perf_counter

import numpy as np
import pymc as pm

import pymc_bma as bma

OPTIONS = {"cores": 1, "random_seed": 1}


def regression(x, responses, degree, rows):
    with pm.Model(coords={"obs": rows}) as model:
        inputs = pm.Data("x", x[rows], dims="obs")
        beta = pm.Normal("beta", shape=2)
        mu = pm.Deterministic("mu", beta[0] + beta[1] * inputs**degree, dims="obs")
        for name, y in responses.items():
            pm.Normal(name, mu, pm.HalfNormal(f"sigma_{name}"), observed=y[rows], dims="obs")
    return model


def timed(name, function, *args, **options):
    start = perf_counter()
    value = function(*args, **options)
    print(f"{name:32}{perf_counter() - start:8.2f} s", flush=True)
    return value


def run(count):
    print(f"{count} observations, 2 models, 4,000 draws")
    rng, rows = np.random.default_rng(0), np.arange(count)
    x = rng.uniform(-1, 2, count)
    y = abs(x) + rng.normal(0, 0.5, count)
    new = {"x": np.linspace(-1, 2, count)}

    def models(responses, second=rows):
        return {
            "line": regression(x, responses, 1, rows),
            "curve": regression(x, responses, 2, second),
        }

    result = timed("fit", bma.fit, models({"y": y}), progressbar=False, **OPTIONS)
    # The first of these finds the leave-one-out densities, which the later ones reuse.
    timed("stacking_weights", bma.stacking_weights, result, **OPTIONS)
    timed("check_averaging", bma.check_averaging, result, **OPTIONS)
    timed("  pseudo-BMA+", bma.stacking_weights, result, method="pseudo-BMA+", **OPTIONS)
    timed("loo_score", bma.loo_score, result, **OPTIONS)
    mix = timed("hierarchical_stacking", bma.hierarchical_stacking, result, smooth="x", **OPTIONS)
    timed("  predict", mix.predict, new, random_seed=1)
    mix = timed("precision_mixing", bma.precision_mixing, result.evidences, new, random_seed=1)
    timed("  predict", mix.predict, random_seed=1)

    some = rows[x > 0]
    partial = models({"y": y}, some), {"curve": some}
    mix = timed("fit_domains", bma.fit_domains, *partial, progressbar=False, **OPTIONS)
    timed("  predict", mix.predict, new, coords={"obs": rows}, random_seed=1)

    # The same number of observations, in two variables.
    half = rows[: count // 2]
    responses = {"y": y, "z": x + rng.normal(0, 0.5, count)}
    pair = {f"degree {d}": regression(x, responses, d, half) for d in (1, 2)}
    result = bma.fit(pair, progressbar=False, **OPTIONS)
    timed("observable_summary", bma.observable_summary, result, **OPTIONS)
    weights = timed("observable_weights", bma.observable_weights, result, **OPTIONS)
    timed("average_by_observable", bma.average_by_observable, result, weights, random_seed=1)


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (200, 20_000)):
        run(count)
