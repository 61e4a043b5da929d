"""Scans along single coordinates, for likelihoods with many modes, such as period searches.

A coarse scan shows which coordinates are rugged. There the grid is halved wherever the
likelihood still turns at nearly every point, until each wiggle is resolved. The grid is laid on the
log odds of the prior's quantiles, so that it reaches into the tails whatever their shape.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.mode_search.lbfgs import Optima, affordable_starts, maximise
from pymc_bma.engine.settings import Scan
from pymc_bma.engine.target import Particles, Target

_REACH = 9.2  # The grid's range in log odds: all of the prior but a ten-thousandth at each end.
_COARSE_POINTS = 48  # Points along each axis, in the first scan.
_ROUNDING = 1e-5  # Wiggles below this share of the value may be single-precision rounding.
_WINDOW = 7  # Neighbouring grid points among which turning points are counted.
_CROWDED_TURNS = 3  # With fewer in a window, each wave has about eight points and is resolved.
_GRADING = 3  # The largest ratio of nearby gaps. Above 2.5, halving one makes no new finest gap.
_RUGGED_MODES = 8  # Tempering and the optimiser find fewer modes by themselves.
_OTHER_MAXIMA = 4  # This many of the coarse scan's maxima are optimised.
_MOST_POINTS = 1e6  # The most points in one grid.
_INTEGER_WORK = 1e8  # The most work for trying the values of one integer.
_LEAST_INTEGERS = 1000  # So many of them are tried, however costly the density.
_SCANNED_MAXIMA = 120  # The most maxima that are optimised from one line of a scan.
# The optimiser's first step from a maximum of a scan, in grid spacings. It is short, so that the
# optimiser does not jump to a neighbouring mode.
_SCANNED_STEP = 4
_TAIL_WORK = 4e8  # Once a scan costs more than this, a negligible share may stay unresolved.


class Grid(NamedTuple):
    """Values of one coordinate, and the share of the prior where they are too far apart."""

    column: int
    values: np.ndarray
    modes: int
    unresolved: float


def _along(target: Target, point: np.ndarray, column: np.ndarray, values: np.ndarray) -> Particles:
    x = np.tile(point, (len(values), 1))
    x[np.arange(len(x)), column] = values
    return target.at(x)


def quantiles(draws: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
    """The quantiles of sorted draws at these log odds, extrapolated linearly in the tails."""
    ranks = special.logit((np.arange(len(draws)) + 0.5) / len(draws))
    inner = 1 + len(draws) // 100
    below, above = (
        (draws[i] - draws[j]) / (ranks[i] - ranks[j]) for i, j in ((0, inner), (-1, -1 - inner))
    )
    beyond = log_odds - np.clip(log_odds, ranks[0], ranks[-1])
    return np.interp(log_odds, ranks, draws) + beyond * np.where(beyond < 0, below, above)


def _turns(log_likelihood: np.ndarray, floor: float) -> np.ndarray:
    """Which points above the floor are higher or lower than both neighbours, beyond rounding."""
    rises = np.diff(np.maximum(log_likelihood, floor))
    real = np.abs(rises) > Scan.LEAST_WIGGLE + _ROUNDING * np.abs(log_likelihood[1:])
    signs = np.where(real & np.isfinite(rises), np.sign(rises), 0)
    return np.concatenate([[False], signs[1:] * signs[:-1] < 0, [False]])


def scan(
    target: Target,
    point: np.ndarray,
    prior_draws: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
) -> tuple[np.ndarray, list[Grid]]:
    """The highest other maxima on the axes through a mode, and a grid for each rugged axis."""
    others = rng.permutation(np.setdiff1d(np.arange(target.dim), target.conditioners))
    columns = np.concatenate([target.conditioners, others])[: Scan.COLUMNS]
    steps = np.arange(_COARSE_POINTS) + rng.uniform(0.2, 0.8, _COARSE_POINTS)
    log_odds = _REACH * (2 * steps / _COARSE_POINTS - 1)
    draws = np.sort(prior_draws[:, columns], axis=0).T
    values = np.array([quantiles(own, log_odds) for own in draws])
    coarse = _along(target, point, columns.repeat(len(log_odds)), values.ravel())
    top = target.at(point[None])
    floor = top.log_likelihood[0] - target.trusted_depth
    grids = [
        _refined(target, point, column, own, log_odds, seen, floor, rng, budget)
        for column, own, seen in zip(columns, draws, coarse.log_likelihood.reshape(values.shape))
        if _turns(seen, floor).sum() >= _CROWDED_TURNS
    ]
    log_densities = coarse.log_density().reshape(values.shape)
    # The grid points on either side of the mode belong to it, unless they are higher.
    place = (values < point[columns, None]).sum(axis=1, keepdims=True)
    is_beside = np.abs(np.arange(len(log_odds)) - place + 0.5) < 1
    is_higher = log_densities > top.log_density() + Scan.LEAST_WIGGLE
    tops = np.flatnonzero(_are_maxima(log_densities) & (is_higher | ~is_beside))
    tops = tops[np.argsort(-log_densities.flat[tops], kind="stable")[:_OTHER_MAXIMA]]
    return coarse.x[tops], [grid for grid in grids if grid.modes >= _RUGGED_MODES]


def _are_maxima(log_densities: np.ndarray) -> np.ndarray:
    """Which values are local maxima along the last axis. A plateau's first point counts."""
    rises = np.diff(log_densities, prepend=-np.inf, append=-np.inf)
    return (rises[..., :-1] > 0) & (rises[..., 1:] <= 0)


def _refined(
    target: Target,
    point: np.ndarray,
    column: np.ndarray,
    draws: np.ndarray,
    log_odds: np.ndarray,
    seen: np.ndarray,
    floor: float,
    rng: np.random.Generator,
    budget: Budget,
) -> Grid:
    while True:
        turns, values = _turns(seen, floor), quantiles(draws, log_odds)
        crowded = np.convolve(turns, np.ones(_WINDOW), "same")[1:] >= _CROWDED_TURNS
        widths = np.diff(log_odds)
        # A stretch can look smooth by chance, so none may be much coarser than its neighbours.
        is_coarse = widths > _GRADING * ndimage.minimum_filter1d(widths, 2 * _WINDOW + 1)
        is_divisible = np.diff(values) > (column in target.discrete)
        unresolved = float(np.diff(special.expit(log_odds))[crowded & is_divisible].sum())
        gaps = np.flatnonzero((crowded | is_coarse) & is_divisible)
        size = len(seen) + len(gaps)
        affordable = size <= _MOST_POINTS and size * target.work * Scan.BASES < budget.left
        # Modes may crowd without end in a tail, as when a period's prior reaches down to zero.
        matters = unresolved > Scan.NEGLIGIBLE_SHARE or size * target.work < _TAIL_WORK
        if not (len(gaps) and affordable and matters):
            return Grid(int(column), values, int(turns.sum()) // 2, unresolved)
        # An even grid could keep in step with a periodic likelihood.
        middles = log_odds[gaps] + widths[gaps] * rng.uniform(0.4, 0.6, len(gaps))
        new = _along(target, point, column, quantiles(draws, middles)).log_likelihood
        log_odds, seen = np.insert(log_odds, gaps + 1, middles), np.insert(seen, gaps + 1, new)


def maxima(
    target: Target, point: np.ndarray, grid: Grid, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The highest local maxima on the grid through `point`, and the grid's spacing at each."""
    scanned = _along(target, point, np.array(grid.column), grid.values)
    log_densities = scanned.log_density()
    tops = np.flatnonzero(_are_maxima(log_densities))
    tops = tops[np.argsort(-log_densities[tops], kind="stable")[:most]]
    return scanned.x[tops], np.gradient(grid.values)[tops]


def scanned_optima(
    target: Target,
    top: np.ndarray,
    grid: Grid,
    scale: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
) -> Optima:
    """Optimiser runs from the maxima along a grid.

    A mode shows on the grid only if the other coordinates suit it, as a wave's phase must. So the
    grid is also laid through some lower modes, where those coordinates have other values.
    """

    def maximised(x: np.ndarray, spacing: np.ndarray) -> Optima:
        scales = np.tile(scale, (len(x), 1))
        scales[:, grid.column] = np.clip(_SCANNED_STEP * spacing, 1e-300, scale[grid.column])
        return maximise(target, x, scales, budget)

    most = affordable_starts(target, 1, _SCANNED_MAXIMA // 4)
    x, spacing = maxima(target, top, grid, len(grid.values))
    lesser = rng.integers(len(x), size=Scan.BASES - 1)
    bases = maximised(x[lesser], spacing[lesser]).x
    found = [(x[:most], spacing[:most]), *(maxima(target, base, grid, most) for base in bases)]
    return maximised(*map(np.concatenate, zip(*found)))


def integer_extremes(
    target: Target, point: np.ndarray, column: int, draws: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The point with one integer at its most likely value, and at its least likely one.

    The right value may stand alone, as a lag does, and it shows as a trough while the coefficient
    that it acts through has the wrong sign.
    """
    low, span = draws[:, column].min(), int(np.ptp(draws[:, column])) + 1
    size = min(span, max(int(_INTEGER_WORK / target.work), _LEAST_INTEGERS))
    tried = _along(target, point, np.array(column), low + rng.choice(span, size, replace=False))
    order = np.argsort(tried.log_likelihood)
    order = order[np.isfinite(tried.log_density()[order])]
    return tried.x[np.r_[order[-1:], order[:1]]]
