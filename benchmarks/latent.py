"""Models with many latent variables: errors over seeds, time beside nutpie, and scaling.

python -m benchmarks.latent accuracy --seeds 10
python -m benchmarks.latent accuracy --others
python -m benchmarks.latent peers volatility crossed
python -m benchmarks.latent scaling binary_panel
python -m benchmarks.latent slopes
python -m benchmarks.latent truths --others ratings

Times are CPU seconds on one core, from the call until every variable has been read. Each timed
run has a process of its own, whose peak memory is given.
"""

import argparse
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import pymc_bma as bma
from tests.cases import latent, layered, mixed, multilevel

OTHERS = multilevel.KNOWN | mixed.KNOWN | layered.KNOWN
KNOWN = latent.KNOWN | OTHERS
CASES = {case.__name__: case for case in KNOWN}
DISCRETE = ("outliers", "occupancy")
SIZES = {
    "varying_slopes": 400,
    "binary_panel": 2000,
    "overdispersed": 3000,
    "occupancy": 500,
    "local_level": 2000,
    "volatility": 200,
}

warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)


def ours(model, seed=0):
    fit = bma.sample_evidence(model, random_seed=seed, cores=1, progressbar=False)
    fit.stored["posterior"].load()
    return fit


def nuts(model):
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    nutpie.sample(compiled, draws=1000, chains=4, cores=1, seed=0, progress_bar=False)


def timed(sampler, name, *size):
    """CPU seconds and peak GiB."""
    model, start = CASES[name](*size).model, time.process_time()
    sampler(model)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def alone(*args):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(timed, *args).result()


def accuracy(names, seeds):
    covered = []
    for name in names:
        model, start = CASES[name]().model, time.process_time()
        options = {"cores": 1, "progressbar": False}
        fits = (bma.sample_evidence(model, random_seed=seed, **options) for seed in range(seeds))
        values, mcses, reliable = np.array([(f.log_evidence, f.mcse, f.reliable) for f in fits]).T
        errors, seconds = values - KNOWN[CASES[name]], (time.process_time() - start) / seeds
        covered += list(np.abs(errors) < 2 * mcses)
        print(
            f"{name:24} rmse {np.sqrt(np.mean(errors**2)):.3f}  bias {errors.mean():+.3f}  mcse "
            f"{mcses.mean():.3f}  covered {sum(covered[-seeds:])}  reliable {reliable.sum():.0f}  "
            f"{seconds:.1f} s unread",
            flush=True,
        )
    print(f"The truth is within 2 mcse in {np.mean(covered):.0%} of {len(covered)} runs.")


def peers(names):
    ratios = []
    for name in names:
        seconds, memory = alone(ours, name)
        line = f"{name:16} {seconds:5.1f} s {memory:.2f} GiB"
        if name not in DISCRETE:
            ratios.append(alone(nuts, name)[0] / seconds)
            line += f"   nutpie {ratios[-1] * seconds:5.1f} s, {ratios[-1]:.1f} times as long"
        print(line, flush=True)
    if ratios:
        print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.1f}")


def scaling(names):
    for name in (name for name in names if name in SIZES):
        (small, _), (large, memory) = (alone(ours, name, times * SIZES[name]) for times in (1, 10))
        sizes = f"{SIZES[name]}: {small:.1f} s, {10 * SIZES[name]}: {large:.1f} s"
        print(f"{name:16} {sizes}, {memory:.2f} GiB, ratio {large / small:.1f}", flush=True)


def slopes(_, subjects=1500):
    """A logistic 2 x 2 experiment in Bambi. A covariate by subject makes no two of them equal."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(product(range(subjects), (0, 1), (0, 1), (0, 1)), columns=[*"sabk"])
    own = rng.normal(0, [1, 0.6, 1], (subjects, 3))[table.s].T
    chance = special.expit(0.2 + own[0] + (0.5 + own[1]) * table.a + 0.3 * table.b)
    table = table.assign(y=rng.binomial(1, chance), s=table.s.astype(str), age=own[2])
    for formula in ("y ~ a * b + (1 + a | s)", "y ~ a * b + age + (1 + a | s)"):
        start = time.process_time()
        fit = ours(bmb.Model(formula, table, family="bernoulli"))
        print(f"{formula:32} {time.process_time() - start:.1f} s, mcse {fit.mcse:.3f}", flush=True)


def truths(names):
    for name in names:
        print(f"{name:24} {CASES[name]().truth():.3f}, stored {KNOWN[CASES[name]]:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["accuracy", "peers", "scaling", "slopes", "truths"])
    parser.add_argument("names", nargs="*", help="cases; by default the eight large ones")
    parser.add_argument("--others", action="store_true", help="the other models instead")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_intermixed_args()
    default = OTHERS if options.others else latent.KNOWN
    chosen = options.names or [case.__name__ for case in default]
    if options.study == "accuracy":
        accuracy(chosen, options.seeds)
    else:
        {"peers": peers, "scaling": scaling, "slopes": slopes, "truths": truths}[options.study](
            chosen
        )
