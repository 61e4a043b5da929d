"""How much faster several cores are than one, from call to result, with identical numbers.

python benchmarks/parallel.py [code] [models] [--cores 2] [--call 0.005] [--rows 3000]

`code` is one model around a Python function that keeps a core busy for `--call` seconds.
`models` is four hierarchical regressions of several seconds each. Run it on an idle machine.
"""

import argparse
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_bma as bma


def code(args):
    dose = np.repeat([0, 1, 3, 10, 30, 100], 4)

    def mean(theta):
        return theta[0] + theta[1] * dose / (np.exp(theta[2]) + dose)

    @pytensor.wrap_py([pt.dvector], [pt.dvector])
    def slow(theta):
        end = time.thread_time() + args.call
        while time.thread_time() < end:
            pass
        return mean(theta)

    y = np.random.default_rng(0).normal(mean([1, 5, 2]), 0.5)
    with pm.Model() as model:
        theta = pm.Uniform("theta", np.array([-10.0, -20, -3]), np.array([10.0, 20, 7]))
        pm.Normal("y", pt.specify_shape(slow(theta), len(y)), 0.5, observed=y)
    return {"saturation": model}


def models(args):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(args.rows, 8)), rng.integers(20, size=args.rows)
    y = x[:, 0] + rng.normal(size=20)[group] + rng.standard_t(4, args.rows)
    built = {}
    for nu in (3, 4, 6, 10):
        with pm.Model() as built[f"nu = {nu}"]:
            effect = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=20)
            mean = x @ pm.Normal("beta", shape=8) + effect[group]
            pm.StudentT("y", nu, mu=mean, sigma=pm.HalfNormal("sigma"), observed=y)
    return built


if __name__ == "__main__":
    cases = {"code": code, "models": models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--call", type=float, default=0.005)
    parser.add_argument("--rows", type=int, default=3000)
    args = parser.parse_args()
    # What PyMC sets up on first use would count against the first run alone.
    bma.fit(code(argparse.Namespace(call=0)), tolerance=0.1, cores=1, progressbar=False)
    print(
        f"| case | one core, s | {args.cores} cores, s | ratio | identical |\n|---|---|---|---|---|"
    )
    for name in args.cases:
        seconds, results = [], []
        for cores in (1, args.cores):
            built, start = cases[name](args), time.perf_counter()
            results.append(bma.fit(built, cores=cores, random_seed=1, progressbar=False))
            seconds.append(time.perf_counter() - start)
        same = results[0].summary().equals(results[1].summary()) and all(
            fit.stored.equals(results[1].evidences[model].stored)
            for model, fit in results[0].evidences.items()
        )
        one, many = seconds
        print(f"| {name} | {one:.1f} | {many:.1f} | {one / many:.2f} | {same} |")
