"""Checks, at posterior draws, that the density which was integrated is the model's own.

Three things are asked. Does it equal PyMC's? Does it stay the same when intermediate results are
rounded another way? And does the posterior end at an edge that only rounding put there?
"""

import numpy as np

from pymc_bma.arrays.program import Program
from pymc_bma.arrays.rounding import nudged, nudged_program
from pymc_bma.lowering.comparing import confirm_log_densities
from pymc_bma.prepare.densities import Density

_COMPARED = 3
"""The draws at which PyMC's density is computed. A wrong translation is wrong almost everywhere."""

_PROBED = 32
"""The draws at which rounding is tried. Noise in a tenth of the mass shows 97 times in 100."""

_NOISE = 0.05
"""The mean jump, in nats, that is too much. A nudge is some five times a real rounding."""

_STILL_HIGH = 3.0
"""An edge cuts mass off if the density there is less than this many nats below a nearby draw's."""

_BISECTIONS = 12


def verify(density: Density, log_density: Program, draws: np.ndarray) -> tuple[str, ...]:
    """The reasons not to rely on an integral of the density. Raises if it is not PyMC's.

    `log_density` computes `density.total`. Each row of `draws` is a value of `density.x`.
    """
    # The verdict is about the model, so these choices do not use the caller's random numbers.
    rng = np.random.default_rng(0)
    x, others = draws[rng.integers(len(draws), size=(2, _PROBED))]
    totals = {term.graph: (term.variable.name, term.value) for term in density.terms}
    confirm_log_densities(density.given, totals, density.x, x[:_COMPARED])
    with np.errstate(all="ignore"):
        return _rounding(density, log_density, x, others, rng) if x.size else ()


def _rounding(
    density: Density,
    log_density: Program,
    x: np.ndarray,
    others: np.ndarray,
    rng: np.random.Generator,
) -> tuple[str, ...]:
    terms = nudged_program(density.x, [term.value for term in density.terms], rng)
    # A step as long as the distance between two draws often crosses an edge that cuts off mass.
    beyond = x + (others - np.roll(others, 1, axis=0)) * _continuous(density)
    heights, heights_beyond = np.split(log_density(np.vstack([x, beyond]))[0], 2)

    def blamed(points: np.ndarray) -> str:
        exact = Program([density.x], [term.value for term in density.terms])(points)
        jumps = np.abs(np.subtract(terms(nudged(points, [points], rng)), exact))
        return density.terms[np.nan_to_num(jumps).clip(0, 1e9).sum(axis=1).argmax()].variable.name

    jumps = np.abs(np.sum(terms(nudged(x, [x], rng)), axis=0) - heights)
    jumps = jumps[np.isfinite(jumps)]
    if jumps.sum() > _NOISE * _PROBED:
        return (
            f"rounding error moves the log density of {blamed(x)!r} by up to {jumps.max():.2g} "
            "nats under the posterior; narrow the priors that reach extreme values, or write that "
            "term on the log scale",
        )
    lost = np.isfinite(heights) & ~np.isfinite(heights_beyond)
    if lost.any():
        # Where another rounding gives a density, no bound or switch of the model explains the zero.
        lost[lost] = np.isfinite(np.sum(terms(beyond[lost]), axis=0))
    if lost.any():
        edge = _height_at_edge(log_density, x[lost], beyond[lost], heights[lost])
        if np.any(edge > heights[lost] - _STILL_HIGH):
            return (
                f"the posterior ends where the log density of {blamed(beyond[lost])!r} overflows "
                "or rounds to zero; narrow the priors that reach extreme values, or write that "
                "term on the log scale",
            )
    return ()


def _continuous(density: Density) -> np.ndarray:
    return np.concatenate([np.full(len(p.columns), not p.is_discrete) for p in density.parameters])


def _height_at_edge(
    log_density: Program, inside: np.ndarray, outside: np.ndarray, heights: np.ndarray
) -> np.ndarray:
    """The last finite log density on the way from each point inside to its point outside."""
    for _ in range(_BISECTIONS):
        middle = (inside + outside) / 2
        (found,) = log_density(middle)
        is_finite = np.isfinite(found)
        heights = np.where(is_finite, found, heights)
        inside = np.where(is_finite[:, None], middle, inside)
        outside = np.where(is_finite[:, None], outside, middle)
    return heights
