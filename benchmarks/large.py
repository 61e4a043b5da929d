"""Models of up to hundreds of parameters, as PyMC users write them.

python -m benchmarks.large seeds --seeds 10
python -m benchmarks.large peers horseshoe irt_2pl
python -m benchmarks.large scaling
python -m benchmarks.large rejections --seeds 100

Times are CPU seconds on one core, from the call until every variable has been read. nutpie starts
on an empty compilation cache, and is stopped after LIMIT seconds, an environment variable.
"""

import argparse
import os
import resource
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context

import numpy as np

from tests.cases.large import MODELS, OPTIONS, SAME, TRUTHS

LIMIT = int(os.environ.get("LIMIT", 60))
SIZES = {"irt_2pl": (300, 3000), "bym2_icar": (10, 32), "horseshoe": (50, 500)}


def ours(name, seed=0, *size, idata=None):
    import pymc_bma as bma

    model, start = MODELS[name](*size), time.process_time()
    options = {"random_seed": seed, "cores": 1, "progressbar": False, **OPTIONS.get(name, {})}
    fit = bma.sample_evidence(model, idata, **options)
    posterior = fit.stored["posterior"].to_dataset().load()
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return time.process_time() - start, posterior, fit.log_evidence, fit.mcse, fit.reliable, memory


def nuts(name):
    import nutpie

    model, start = MODELS[name](), time.process_time()
    compiled = nutpie.compile_pymc_model(model)
    idata = nutpie.sample(compiled, draws=1000, chains=4, cores=1, seed=0, progress_bar=False)
    return time.process_time() - start, idata


def capped(function, *args):
    resource.setrlimit(resource.RLIMIT_CPU, (LIMIT + 5, LIMIT + 5))  # Importing takes about five.
    return function(*args)


def alone(function, *args):
    """None if it takes over `LIMIT` seconds."""
    with tempfile.TemporaryDirectory() as cache, suppress(BrokenProcessPool):
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache}"
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(capped, function, *args).result()


def seeds(names, count):
    means, spreads = {}, []
    for name in names:
        seconds, _, values, mcses, reliable, _ = zip(*(ours(name, s) for s in range(count)))
        means[name], truth = np.mean(values), TRUTHS.get(name, (np.nan,))[0]
        spreads += [np.var(values, ddof=1) / np.mean(np.square(mcses))] * (count > 1)
        print(
            f"{name:22} {means[name]:10.3f}, {means[name] - truth:+.3f} from the truth, sd "
            f"{np.std(values, ddof=count > 1):.3f}, mcse at most {max(mcses):.3f}, "
            f"{sum(reliable)} reliable, {np.mean(seconds):.1f} s, at most {max(seconds):.1f}",
            flush=True,
        )
    for first, second in (pair for pair in SAME if set(pair) <= set(means)):
        print(f"{first} - {second}: {means[first] - means[second]:+.3f}")
    print(f"The spread is {np.sqrt(np.mean(spreads)):.2f} times the reported error.")


def moments(posterior, names):
    """Each coordinate's mean, standard deviation and effective sample size."""
    import arviz as az

    x = np.dstack([posterior[name].values.reshape(4, 1000, -1) for name in names]).astype(float)
    return x.mean(axis=(0, 1)), x.std(axis=(0, 1)), az.ess(x, chain_axis=0, draw_axis=1)


def peers(names, _):
    ratios = []
    ours("bradley_terry", 1)  # The imports that neither side's time includes.
    for name in (name for name in names if not MODELS[name]().discrete_value_vars):
        (seconds, own, value, *_), peer = ours(name), alone(nuts, name)
        if peer is None:
            ratios.append(LIMIT / seconds)
            print(f"{name:22} {seconds:.1f} s, nutpie over {LIMIT} s", flush=True)
            continue
        theirs, idata = peer
        (mean, sd, ess), (their_mean, their_sd, their_ess) = (
            moments(posterior, list(own)) for posterior in (own, idata["posterior"])
        )
        given, _, again, *_ = ours(name, idata=idata)
        ratios.append(theirs / seconds)
        print(
            f"{name:22} {seconds:.1f} s, nutpie {theirs:.1f} s with "
            f"{int(idata['sample_stats']['diverging'].sum())} divergences. Means within "
            f"{np.nanmax(np.abs(mean - their_mean) / sd):.2f} sd, sds "
            f"{np.nanmin(sd / their_sd):.2f} to {np.nanmax(sd / their_sd):.2f} of its own, "
            f"least ESS {np.nanmin(ess):.0f} against {np.nanmin(their_ess):.0f}. With its draws: "
            f"{again - value:+.3f} in {given:.1f} s",
            flush=True,
        )
    print(f"Geometric mean: {np.exp(np.log(ratios).mean()):.1f} times as fast")


def scaling(names, _):
    for name in (name for name in names if name in SIZES):
        for size in SIZES[name]:
            late = (np.inf, None, None, np.nan, False, np.nan)
            seconds, _, _, mcse, reliable, memory = alone(ours, name, 0, size) or late
            print(f"{name}({size}): {seconds:.1f} s, {memory:.2f} GiB, {mcse=:.3f}, {reliable=}")


def rejections(_, count):
    """How often nutpie's sound draws of three small models are refused as the posterior."""
    import nutpie

    import pymc_bma as bma
    from tests.cases.reference import CASES

    for name in ("line_3", "pima_5", "crime_16"):
        model = CASES[name]().model
        compiled, refused = nutpie.compile_pymc_model(model), 0
        for seed in range(count):
            idata = nutpie.sample(compiled, chains=4, cores=1, seed=seed, progress_bar=False)
            fit = bma.sample_evidence(model, idata, random_seed=seed, cores=1, progressbar=False)
            refused += fit.resampled_because is not None
        print(f"{name}: {refused} of {count} runs refused", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    studies = {study.__name__: study for study in (seeds, peers, scaling, rejections)}
    parser.add_argument("study", choices=studies)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_intermixed_args()
    studies[args.study](args.names, args.seeds)
