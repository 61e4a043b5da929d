"""How often the check speaks, and what mixing gains: `python benchmarks/mixing_rates.py [sets]`."""

import sys

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_bma as bma

ROWS, HELD_OUT, NOISE = 100, 200, 0.5


def regression(x, y, mean):
    with pm.Model() as model:
        mu = pm.Deterministic("mu", mean(pm.Data("x", x, dims="obs")), dims="obs")
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y, dims="obs")
    return model


SCENARIOS = {
    "true model among three": (
        lambda x: 0.5 * x,
        {
            "line": lambda x: pm.Normal("a") + pm.Normal("b") * x,
            "sine": lambda x: pm.Normal("a") + pm.Normal("b") * pm.math.sin(x),
            "parabola": lambda x: pm.Normal("a") + pm.Normal("b") * x + pm.Normal("c") * x**2,
        },
    ),
    "each right on half": (lambda x: np.maximum(x, 0), {"zero": lambda x: 0 * x, "x": lambda x: x}),
}


def held_out_score(predictor, x, y, rng):
    draws = predictor.predict({"x": x}, var_names=["mu", "noise"], random_seed=rng)["predictions"]
    return np.log(stats.norm.pdf(y, draws["mu"], draws["noise"]).mean(axis=(0, 1)))


def trial(truth, means, seed, *, mixed):
    rng = np.random.default_rng(seed)
    x, new_x = (rng.uniform(-2, 2, count) for count in (ROWS, HELD_OUT))
    y, new_y = (rng.normal(truth(inputs), NOISE) for inputs in (x, new_x))
    options = {"cores": 1, "random_seed": rng}
    models = {name: regression(x, y, mean) for name, mean in means.items()}
    for model in models.values():
        with model:
            pm.Deterministic("noise", model["sigma"] + 0 * model["x"], dims="obs")
    result = bma.fit(models, draws=250, progressbar=False, **options)
    check = bma.check_averaging(result, **options)
    row = {"speaks": not check.passed, **check.failed}
    if mixed:
        mix = bma.hierarchical_stacking(result, linear="x", **options)
        stacked = result.with_weights(bma.stacking_weights(result, **options))
        score = held_out_score(mix, new_x, new_y, rng)
        for name, other in (("averaging", result), ("stacking", stacked)):
            gain = score - held_out_score(other, new_x, new_y, rng)
            row[f"standard errors over {name}"] = gain.mean() / stats.sem(gain)
    return row


if __name__ == "__main__":
    sets = int(sys.argv[1]) if sys.argv[1:] else 100
    for name, (truth, means) in SCENARIOS.items():
        rows = [trial(truth, means, seed, mixed="half" in name) for seed in range(sets)]
        print(name, pd.DataFrame(rows).astype(float).agg(["mean", "min"]).T, sep="\n", flush=True)
