"""What each reparameterisation and heuristic pays: python -m benchmarks.ablation

Each is switched off in turn, with latent variables integrated out and without. Only the cases of
the accuracy study in which it did something are run again.
"""

import argparse
import signal
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd

import pymc_bma as bma
from benchmarks.accuracy import GROUPS
from pymc_bma.engine.bridge import adaptation, proposal
from pymc_bma.engine.reparam import choice, folding
from pymc_bma.prepare import integrating

STUDY = ("reference", "awkward", "variants", "hard", "collinear", "unseen")
CASES = {name: build for group in STUDY for name, build in GROUPS[group].items()}

# Each part's module and function, and what stands in for it.
PARTS = {
    **{find.__name__: (choice, find.__name__, lambda *_: None) for find in choice.FINDERS},
    "relabelling": (folding, "_is_symmetry", lambda *_: False),
    "warp": (proposal, "_warped", lambda *_: None),
    "tails": (adaptation, "_towards_tails", lambda target, x: target),
    "frontier": (adaptation, "_to_the_frontier", lambda trace, rng: trace.x[-1].copy()),
}


def give_up(*_):
    raise TimeoutError


def run(name, integrated, without, limit):
    """The error, whether it is reliable, the CPU seconds, and the parts that did something."""
    warnings.simplefilter("ignore")
    case, used = CASES[name](), set()

    def watched(part, function, *args):
        result = function(*args)
        used.update(
            [part] if result is not None and result is not False and result is not args[-1] else []
        )
        return result

    with ExitStack() as stack:
        for part, (module, function, stand_in) in PARTS.items():
            own = partial(watched, part, getattr(module, function))
            stack.enter_context(
                patch.object(module, function, stand_in if part == without else own)
            )
        finders = [getattr(choice, part) for part in PARTS if PARTS[part][0] is choice]
        stack.enter_context(patch.object(choice, "FINDERS", finders))
        stack.enter_context(patch.object(integrating, "ENABLED", integrated))
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, limit)
        stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        start, options = time.process_time(), getattr(case, "options", {})
        try:
            fit = bma.sample_evidence(
                case.model, random_seed=1, cores=1, progressbar=False, **options
            )
        except (bma.EvidenceError, TimeoutError):
            return np.nan, False, limit, used, True
    was_integrated = "integrated_out" in fit.stored["smc"].attrs
    return fit.log_evidence, fit.reliable, time.process_time() - start, used, was_integrated


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS))
    parser.add_argument("--limit", type=float, default=10, help="CPU seconds for one fit")
    parser.add_argument("--processes", type=int)
    args, rows = parser.parse_args(), []
    with ProcessPoolExecutor(args.processes) as pool:

        def runs(names, integrated, without):
            one = partial(run, integrated=integrated, without=without, limit=args.limit)
            return dict(zip(names, pool.map(one, names)))

        whole = {True: runs(list(CASES), True, None)}
        # A case that is not integrated anyway need not be run both ways.
        whole[False] = runs([name for name, one in whole[True].items() if one[4]], False, None)
        for part in args.parts:
            for integrated, results in whole.items():
                names = [name for name, one in results.items() if one[1] and part in one[3]]
                for name, (value, reliable, seconds, *_) in runs(names, integrated, part).items():
                    failed = not (reliable and abs(value - results[name][0]) < 0.05)
                    rows.append((part, integrated, name, results[name][2], seconds, failed))
            table = pd.DataFrame(
                rows, columns=["part", "integrated", "case", "with", "without", "failed"]
            )
            sums = table.groupby(["part", "integrated"]).agg(
                cases=("case", "size"),
                **{key: (key, "sum") for key in ("with", "without", "failed")},
            )
            print(sums[sums.index.get_level_values("part") == part].round(1), flush=True)
            print("failed:", *table.query("failed and part == @part")["case"], flush=True)


if __name__ == "__main__":
    main()
