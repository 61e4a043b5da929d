"""The search from the side of the data, under a weakened prior.

Where the prior keeps a mean far from the data, the noise swells to cover the gap and drowns the
signal that would show the right lag or period. Without the prior's pull, that signal shows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.mode_search.lbfgs import Optima, maximise
from pymc_bma.engine.mode_search.scan import integer_extremes, scan, scanned_optima
from pymc_bma.engine.settings import Search
from pymc_bma.engine.target import Target

_POWER = 1e-6  # The power that weakens the prior. It removes shrinkage, but keeps the support.
_FEW_INTEGERS = 8  # So many are always swept. More are often latent states, which the hops serve.
_MOST_INTEGERS = 32  # No more are ever swept. Those with the most values go first.


def weakened(target: Target) -> Target:
    def terms(x: np.ndarray) -> Sequence[np.ndarray]:
        log_prior, log_likelihood = target.terms(x)
        return _POWER * log_prior, log_likelihood

    def gradient(x: np.ndarray, beta: float) -> Sequence[np.ndarray]:
        assert target.gradient is not None
        log_prior, log_likelihood, slopes = target.gradient(x, beta / _POWER)
        return _POWER * log_prior, log_likelihood, _POWER * slopes

    return replace(target, terms=terms, gradient=target.gradient and gradient, log_prior=None)


def climb(
    weak: Target,
    ends: Optima,
    scale: np.ndarray,
    draws: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
    *,
    in_conflict: bool,
) -> Optima:
    """From the highest of `ends`, through each integer's values and then the rugged coordinates.

    Scans and long sweeps are worth their cost only where prior and data are `in_conflict`. The
    result has the one optimum reached, or none if that is no higher.
    """
    top = start = _highest(ends)
    if not np.isfinite(start.log_density).any():
        return start
    if in_conflict or len(weak.discrete) <= _FEW_INTEGERS:
        widest = sorted(weak.discrete, key=lambda column: -np.ptp(draws[:, column]))
        for column in widest[:_MOST_INTEGERS]:
            extremes = integer_extremes(weak, top.x[0], column, draws, rng)
            top = _highest(top, maximise(weak, extremes, scale, budget))
    for _ in range(Search.ROUNDS * in_conflict):
        before, x = top.log_density[0], top.x[0]
        grids = scan(weak, x, draws, rng, budget)[1]
        found = (scanned_optima(weak, x, grid, scale, rng, budget) for grid in grids if budget.left)
        top = _highest(top, *found)
        if not top.log_density[0] > before + Search.LEAST_GAIN:
            break
    is_higher = top.log_density > start.log_density + Search.LEAST_GAIN
    return top._replace(origin=start.origin).rows(is_higher)


def _highest(*parts: Optima) -> Optima:
    ends = Optima.joined(*parts)
    return ends.rows(np.argsort(-ends.log_density)[:1])
