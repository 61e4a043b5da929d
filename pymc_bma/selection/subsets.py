"""Average over the subsets of a formula's terms."""

import warnings
from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
from formulae.environment import Environment

from pymc_bma.averaging.slots import Seed
from pymc_bma.core.errors import EvidenceError
from pymc_bma.options import check_counts
from pymc_bma.selection.regression.design import Design, check_design
from pymc_bma.selection.regression.families import FAMILIES, family_name
from pymc_bma.selection.regression.fits import Regression
from pymc_bma.selection.regression.formulas import factors, read_formula
from pymc_bma.selection.regression.gaussian import GaussianModels
from pymc_bma.selection.regression.gibbs import SWEEP_FLOOR
from pymc_bma.selection.regression.gprior import resolve_g
from pymc_bma.selection.regression.least_squares import QR_FLOOR
from pymc_bma.selection.regression.sampled import explore_sampled
from pymc_bma.selection.space import options
from pymc_bma.selection.space.posterior import SpacePosterior, enumerate_space
from pymc_bma.selection.space.search import SearchSize, search_space
from pymc_bma.selection.space.space import ModelPrior, Space, make_space
from pymc_bma.selection.subset_average import Models, SubsetAverage

MAX_DRAWS = 1_000_000


def fit_subsets(
    formula: str,
    data: pd.DataFrame,
    *,
    family: str = "gaussian",
    g: float | str | None = None,
    model_prior: ModelPrior = "beta-binomial",
    always: str | Iterable[str] = (),
    max_size: int | None = None,
    heredity: bool = True,
    missing: Literal["error", "drop"] = "error",
    method: Literal["auto", "enumerate", "search"] = "auto",
    tolerance: float | None = None,
    draws: int = 1000,
    chains: int = 4,
    cores: int | None = None,
    random_seed: Seed = None,
) -> SubsetAverage:
    """Average the regressions on all subsets of a formula's terms.

    Parameters
    ----------
    formula
        As in Bambi, without group effects. `.` stands for all other columns. A factor's columns
        enter together, and the intercept and offsets are in every model.
    family
        "gaussian", "bernoulli", "binomial", "poisson", "negativebinomial" or "t".
    g
        The width of the g-prior: a number, "unit-information" (the number of rows, and the
        default) or "benchmark"; for the Gaussian family also "hyper-g" or "zellner-siow".
    model_prior
        "uniform", "beta-binomial", `BetaBinomial(a, b)`, one probability of inclusion, or a
        mapping of terms to their probabilities, in which the others have a half. It is
        restricted to the admissible models and normalised over them.
    always
        Terms that are in every model.
    max_size
        The most terms in a model, not counting those in every model.
    heredity
        Whether an interaction needs those of its lower-order terms that are in the formula.
    missing
        "drop" removes rows with missing values from every model.
    method
        "auto" enumerates when that is quick, and otherwise searches.
    tolerance
        The Monte Carlo standard error wanted of every inclusion probability. By default 0.003
        for the Gaussian family and 0.01 for the others.
    draws, chains
        The size of averages, predictions and single fits.

    Examples
    --------
    >>> result = fit_subsets("log(y) ~ Ed + Po1 + Po2 + Ineq", load_dataset("uscrime"))
    >>> result.inclusion
    """
    family, cores = family_name(family), options.resolve_cores(cores)
    exact = family == "gaussian"
    tolerance = options.resolve_tolerance(tolerance, 0.003 if exact else 0.01)
    check_counts(draws=draws, chains=chains)
    if draws * chains > MAX_DRAWS:
        raise ValueError(f"draws * chains is {draws * chains:,}, and the limit is {MAX_DRAWS:,}.")
    rng = np.random.default_rng(random_seed)

    design, encoder = read_formula(formula, data, missing, Environment.capture(1))
    parts = factors(encoder)
    needs = np.array([[bool(heredity) and other < part for other in parts] for part in parts])
    space = make_space(design.terms, needs, model_prior, always, max_size)
    g = resolve_g(g, len(design.y), len(design.columns))
    likelihood = FAMILIES[family](design)
    likelihood.check()
    whole = options.enumerates(space, method, *((2**21, 2**30) if exact else (2**15, 2**18)))
    floor = SWEEP_FLOOR if exact and not whole else QR_FLOOR
    check_design(design, widest(design, space), space.forced, floor)

    models: Models
    if exact:
        models, posterior = _explore_gaussian(design, g, space, whole, tolerance, rng, cores)
    elif isinstance(g, str):
        raise ValueError(f"g={g!r} is for the Gaussian family only. Give g a fixed value.")
    else:
        models, posterior = explore_sampled(
            likelihood, g, space, whole, chains * draws, tolerance, rng, cores
        )
    for problem in posterior.problems:
        warnings.warn(f"The result is unreliable: {problem}.", stacklevel=2)
    regression, seed = Regression(likelihood, encoder), int(rng.integers(2**63))
    return SubsetAverage(space, posterior, models, regression, (int(chains), int(draws)), seed)


def widest(design: Design, space: Space) -> int:
    """An upper limit on the number of columns in a model."""
    optional = np.sort(design.widths[~space.forced])[::-1]
    return int(design.widths[space.forced].sum() + optional[: space.cap].sum())


def _explore_gaussian(
    design: Design,
    g: float | str,
    space: Space,
    whole: bool,
    tolerance: float,
    rng: np.random.Generator,
    cores: int,
) -> tuple[GaussianModels, SpacePosterior]:
    models = GaussianModels(design, g, widest(design, space))
    if isinstance(g, str) and models.least_residual < (QR_FLOOR if whole else 1e-12):
        raise EvidenceError(
            f"The predictors give {design.response!r} exactly, or nearly so, and then the "
            f"evidence under {g!r} has no limit. Remove the terms that define it, or fix g."
        )
    if whole:
        return models, enumerate_space(space, models.log_evidence, rng, cores)
    return models, search_space(
        space, models.kernel(space), SearchSize(32, 12), tolerance, rng, cores
    )
