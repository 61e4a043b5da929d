"""ANOVA Bayes factors: speed and accuracy, side by side with R's BayesFactor.

    python benchmarks/anova.py [--small] [teeth puzzles subjects saturated unbalanced]
    python benchmarks/anova.py [--small] [accuracy accuracy_once accuracy_slopes]

`teeth` and `puzzles` need Rscript with BayesFactor (Debian: r-cran-bayesfactor), which also
supplies the puzzles data. Times leave out imports and R's start. `--small` only checks that the
script runs. The `accuracy` cases are logistic.
"""

import argparse
import io
import subprocess
from itertools import product
from time import perf_counter

import numpy as np
import pandas as pd
from scipy.special import expit

import pymc_bma as bma

ANOVA_BF = """
data(puzzles); teeth <- transform(ToothGrowth, dose = factor(dose))
for (run in seq_len({runs})) {{
  seconds <- system.time(fit <- anovaBF({arguments}, progress = FALSE))[["elapsed"]]
  cat(seconds, extractBF(fit, logbf = TRUE)$bf, "\\n")
}}
"""
# Our formula, R's arguments, and the log Bayes factors of the four models: for `teeth` from long
# runs in R, and for `puzzles` by quadrature over the strata of its balanced design.
SMALL = {
    "teeth": ("len ~ supp * C(dose)", "len ~ supp * dose, teeth", [0.181, 29.237, 33.292, 34.290]),
    "puzzles": (
        "RT ~ shape * color + (1 | ID)",
        'RT ~ shape * color + ID, puzzles, whichRandom = "ID"',
        [1.0525, 1.0525, 2.4755, 1.4898],
    ),
}
# The random slopes, the trials in each cell, and the share of trials that is missing.
LARGE = {
    "subjects": ("a + b + c", 1, 0.0),
    "saturated": ("a * b * c", 1, 0.0),
    "unbalanced": ("a * b * c", 2, 0.1),
    "accuracy": ("a", 10, 0.0),
    "accuracy_once": ("a", 1, 0.0),
    "accuracy_slopes": ("a + b + c", 10, 0.0),
}


def in_r(code: str) -> io.StringIO:
    command = ["Rscript", "-e", f"suppressMessages(library(BayesFactor)); {code}"]
    return io.StringIO(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def fitted(
    formula: str, data: pd.DataFrame, seed: int, **options: str
) -> tuple[float, bma.SubsetAverage]:
    start = perf_counter()
    result = bma.fit_subsets(formula, data, cores=1, random_seed=seed, progressbar=False, **options)
    return perf_counter() - start, result


def side_by_side(case: str, runs: int) -> None:
    formula, arguments, truth = SMALL[case]
    data = bma.load_dataset("tooth_growth")
    if case == "puzzles":
        data = pd.read_csv(in_r("data(puzzles); write.csv(puzzles)"))
    ours = []
    for seed in range(runs):
        seconds, result = fitted(formula, data, seed, g="anova")
        a, b, both = result.space.terms
        names = [a, b, f"{a} + {b}", f"{a} + {b} + {both}"]
        ours.append([seconds, *result.summary("1")["log_bayes_factor"][names]])
    theirs = np.loadtxt(in_r(ANOVA_BF.format(runs=runs, arguments=arguments)), ndmin=2)
    for name, table in (("pymc_bma", np.array(ours)), ("BayesFactor", theirs)):
        errors = table[:, 1:] - truth
        print(
            f"{case:10} {name:12} first {table[0, 0]:.3f} s, "
            f"median {np.median(table[:, 0]):.3f} s, "
            f"rms error {np.sqrt((errors**2).mean(axis=0)).max():.3f} in the worst model, "
            f"largest {abs(errors).max():.3f}"
        )


def large(case: str, subjects: int) -> None:
    (slopes, trials, missing), rng = LARGE[case], np.random.default_rng(0)
    cells = product(range(subjects), "pq", "pq", "pq", range(trials))
    data = pd.DataFrame(cells, columns=["subject", "a", "b", "c", "trial"])
    a, b, c = (np.where(data[name] == "p", 1, -1) for name in "abc")
    own = rng.normal(size=(4, subjects))[:, data["subject"]]
    mean = own[0] + (0.3 + own[1] / 2) * a + (0.02 + own[2] / 2) * b + own[3] / 6 * c + a * b / 20
    if case.startswith("accuracy"):
        y, options = rng.random(len(data)) < expit(1 + mean), {"family": "bernoulli"}
    else:
        y, options = rng.normal(mean), {"g": "anova"}
    data = data.assign(y=y)[rng.random(len(data)) >= missing]
    seconds, result = fitted(f"y ~ a * b * c + (1 + {slopes} | subject)", data, 0, **options)
    table = result.summary()
    print(
        f"{case:10} {len(data):,} rows, {len(table)} models: {seconds:.1f} s, "
        f"largest mcse {table['log_evidence_mcse'].max():.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=[*SMALL, *LARGE])
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    for case in options.cases or [*SMALL, *LARGE]:
        if case in SMALL:
            side_by_side(case, 1 if options.small else 20)
        else:
            large(case, 20 if options.small else 1500)
