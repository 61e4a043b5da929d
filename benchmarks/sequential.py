"""The cost of `sequential_probabilities` against one `fit`, and the honesty of its errors.

python benchmarks/sequential.py [--rows 1000] [--seeds 1] [case ...]

At three rows that its own checks do not use, the carried evidence is compared with a fit of a model
that was written for those rows alone. `worst z` is the largest difference in standard errors.
"""

import argparse
import gc
import time

import numpy as np
import pymc as pm

import pymc_bma as bma


def line(rng, rows):
    x = rng.normal(size=rows)
    y = rng.normal(1 + x)

    def build(n):
        mu = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x[:n]
        pm.Normal("y", mu, pm.HalfNormal("sigma", 5), observed=y[:n])

    return build


def logistic(rng, rows):
    x = rng.normal(size=(rows, 8))
    y = x[:, :3].sum(axis=1) > rng.logistic(size=rows)
    return lambda n: pm.Bernoulli(
        "y", logit_p=x[:n] @ pm.Normal("b", 0, 2, shape=8), observed=y[:n]
    )


def counts(rng, rows):
    x = rng.normal(size=(rows, 30))
    y = rng.poisson(np.exp(0.3 * x[:, :3].sum(axis=1)))
    return lambda n: pm.Poisson(
        "y", pm.math.exp(x[:n] @ pm.Normal("b", 0, 0.3, shape=30)), observed=y[:n]
    )


def vague(rng, rows):
    y = rng.normal(100, 10, rows)
    return lambda n: pm.Normal(
        "y", pm.Normal("mu", 0, 1000), tau=pm.Gamma("tau", 0.001, 0.001), observed=y[:n]
    )


def outliers(rng, rows):
    y = rng.standard_t(2, rows)
    return lambda n: pm.StudentT(
        "y", pm.Gamma("nu", 2, 0.1), mu=pm.Normal("mu"), sigma=pm.HalfNormal("s"), observed=y[:n]
    )


def autoregression(rng, rows):
    y = np.convolve(rng.normal(size=rows), 0.7 ** np.arange(30))[:rows]

    def build(n):
        rho, start = pm.Normal("rho", 0, 0.5, shape=2), pm.Normal.dist(0, 2, shape=2)
        pm.AR("y", rho, pm.HalfNormal("sigma"), init_dist=start, observed=y[:n])

    return build


def groups(rng, rows):
    group = rng.integers(20, size=rows)
    y = rng.normal(rng.normal(size=20)[group])

    def build(n):
        effects = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("tau"), shape=20)
        pm.Normal("y", effects[group[:n]], pm.HalfNormal("sigma"), observed=y[:n])

    return build


def change_point(rng, rows):
    y = rng.poisson(np.where(np.arange(rows) < 0.4 * rows, 3, 1.5))

    def build(n):
        after = np.arange(n) >= pm.DiscreteUniform("switch", 0, rows)
        rates = pm.Exponential("rates", 0.5, shape=2)
        pm.Poisson("y", pm.math.switch(after, rates[1], rates[0]), observed=y[:n])

    return build


def mixture(rng, rows):
    y = rng.normal(rng.choice([-2, 2], rows, p=[0.3, 0.7]))
    return lambda n: pm.NormalMixture(
        "y", pm.Dirichlet("w", [1, 1]), pm.Normal("mu", 0, 3, shape=2), 1, observed=y[:n]
    )


def latent_walk(rng, rows):
    y = rng.normal(rng.normal(0, 0.3, rows).cumsum(), 0.5)

    def build(n):
        steps = pm.Normal("steps", shape=len(y[:n]))
        level = pm.Normal("start") + pm.HalfNormal("tau") * steps.cumsum()
        pm.Normal("y", level, 0.5, observed=y[:n])

    return build


def volatility(rng, rows):
    y = rng.normal(0, np.exp(rng.normal(0, 0.1, rows).cumsum()))

    def build(n):
        level = pm.HalfNormal("tau", 0.3) * pm.Normal("steps", shape=n).cumsum()
        pm.Normal("y", 0, pm.math.exp(level), observed=y[:n])

    return build


def panel(rng, rows):
    person, x = np.arange(rows) // 5, rng.normal(size=rows)
    y = rng.normal(size=rows)[person] + x > rng.logistic(size=rows)

    def build(n):
        effects = pm.HalfNormal("tau") * pm.Normal("z", shape=(n + 4) // 5)
        pm.Bernoulli("y", logit_p=pm.Normal("b") * x[:n] + effects[person[:n]], observed=y[:n])

    return build


CASES = [
    *(line, logistic, counts, vague, outliers, autoregression, change_point, mixture),
    *(groups, latent_walk, panel, volatility),
]


def fitted(build, rows, seed):
    with pm.Model() as model:
        build(rows)
    return bma.fit([model], cores=1, random_seed=seed, progressbar=False)


def measure(case, rows, seed):
    build = case(np.random.default_rng(seed), rows)
    gc.collect()
    start = time.process_time()
    result = fitted(build, rows, seed)
    middle = time.process_time()
    found = bma.sequential_probabilities(result, cores=1, random_seed=seed)[0]
    fit, carried = middle - start, time.process_time() - middle
    z = []
    for share in (0.04, 0.3, 0.8):
        at = found.sel(rows=max(3, int(share * len(found))))
        full = fitted(build, int(at["rows"]), seed + 1)
        error = np.hypot(at["log_evidence_mcse"].item(), full.mcse[0])
        z.append((at["log_evidence"].item() - full.log_evidence[0]) / error)
    print(
        f"{case.__name__:15} fit {fit:5.2f} s, sequential {carried:6.2f} s, {carried / fit:5.1f} "
        f"times; mcse up to {found['log_evidence_mcse'].max():.3f}, worst z {max(z, key=abs):4.1f}",
        flush=True,
    )
    return z


if __name__ == "__main__":
    known = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {list(known)}")
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    fitted(line(np.random.default_rng(0), 10), 10, 0)  # The first fit pays for lazy imports.
    chosen = [known[name] for name in options.cases] or CASES
    z = [measure(case, options.rows, seed) for case in chosen for seed in range(options.seeds)]
    print(f"Root mean square of z: {np.sqrt(np.mean(np.square(z))):.2f}")
