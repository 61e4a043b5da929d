"""Small models of awkward shape and unknown evidence: their times, and whether seeds agree.

python -m benchmarks.seeds [case ...] [--seeds N]
"""

import argparse
import time
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pymc_bma as bma


def ratings(link):
    """Ten levels, of which the lowest are rare, and a predictor near 40."""
    rng = np.random.default_rng(4)
    x = np.c_[rng.normal(40, 10, 500), rng.beta(1, 0.4, 500), rng.binomial(1, 0.7, 500)]
    y = np.clip(np.round(x @ [0.08, 2.2, -0.3] + rng.normal(size=500)), 0, 9).astype(int)
    with pm.Model() as model:
        if link == "probit":
            cuts = pt.concatenate([np.zeros(1), 10 * pt.cumsum(pm.Dirichlet("gaps", np.ones(8)))])
            pm.OrderedProbit("y", eta=x @ pm.Normal("b", shape=3), cutpoints=cuts, observed=y)
        else:
            spread, ordered = pm.Exponential("s", 1), pm.distributions.transforms.ordered
            cuts = pm.Normal("cuts", np.linspace(0, 10, 9), spread, transform=ordered)
            pm.OrderedLogistic("y", eta=x[:, 0] * pm.Normal("b"), cutpoints=cuts, observed=y)
    return model


def growth_curves():
    """An intercept and a slope for each of 82 subjects, from three visits."""
    rng = np.random.default_rng(6)
    subject, age = np.repeat(np.arange(82), 3), np.tile([0, 1, 2], 82)
    y = 0.3 + 0.7 * rng.binomial(1, 0.45, 82)[subject] + rng.normal(0, 0.7, 82)[subject]
    y += (0.27 + rng.normal(0, 0.35, 82)[subject]) * age + rng.normal(0, 0.58, 246)
    with pm.Model() as model:
        level = pm.Normal("a") + pm.Normal("u", 0, pm.HalfNormal("sd_u", 5), shape=82)[subject]
        slope = pm.Normal("b") + pm.Normal("v", 0, pm.HalfNormal("sd_v", 5), shape=82)[subject]
        pm.Normal("y", level + slope * age, pm.HalfStudentT("sd", 1, 3), observed=y)
    return model


def discrete_choice():
    """A choice among five options by their raw costs, with an LKJ prior over four intercepts."""
    rng = np.random.default_rng(7)
    buy = np.column_stack([rng.normal(m, 130, 900) for m in (820, 980, 780, 920, 1050)])
    use = np.column_stack([rng.normal(m, m / 6, 900) for m in (480, 430, 170, 150, 220)])
    income = rng.integers(2, 8, (900, 1))
    worth = -0.0015 * buy - 0.007 * use + [1.6, 1.8, 1.7, 0.3, 0] + rng.gumbel(size=(900, 5))
    with pm.Model() as model:
        root, _, _ = pm.LKJCholeskyCov("root", n=4, eta=2, sd_dist=pm.Exponential.dist(1, shape=4))
        utility = pm.MvNormal("alpha", mu=np.zeros(4), chol=root) + pm.Normal("c", shape=4) * income
        utility += pm.Normal("a") * buy[:, :4] + pm.Normal("b") * use[:, :4]
        utility = pt.concatenate([utility, np.zeros((900, 1))], axis=1)
        pm.Categorical("pick", p=pm.math.softmax(utility, axis=1), observed=worth.argmax(axis=1))
    return model


CASES = {
    "ordinal_probit": partial(ratings, "probit"),
    "ordinal_scale": partial(ratings, "logit"),
    "growth_curves": growth_curves,
    "discrete_choice": discrete_choice,
}


def timed(model, seed):
    start = time.perf_counter()
    evidence = bma.sample_evidence(model, random_seed=seed, progressbar=False)
    return time.perf_counter() - start, evidence.log_evidence, evidence.mcse, evidence.reliable


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    print("| case | mean s | longest s | log evidence | sd | mcse | p of that spread | reliable |")
    print("|---" * 8 + "|")
    for name in options.cases or CASES:
        runs = [timed(CASES[name](), seed) for seed in range(options.seeds)]
        seconds, values, errors, reliable = np.array(runs).T
        mean = np.average(values, weights=errors**-2)
        p = stats.chi2.sf(np.sum(((values - mean) / errors) ** 2), len(values) - 1)
        print(
            f"| {name} | {seconds.mean():.1f} | {seconds.max():.1f} | {mean:.3f} "
            f"| {values.std(ddof=1):.3f} | {errors.mean():.3f} | {p:.2f} | {reliable.sum():.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
