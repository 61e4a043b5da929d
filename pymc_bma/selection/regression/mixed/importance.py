"""Integrate a smooth density of a few dimensions by importance sampling.

The proposal starts from the normal approximation at the mode. Along each of its axes it then
takes the target's own profile, and so its skew and tails, in the manner of Geweke's (1989) split
densities. A small share of draws from a Student-t bounds the weights (Hesterberg 1995).
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

type LogDensity = Callable[[np.ndarray], np.ndarray]

STEP = 0.01  # Of finite differences. Coordinates are logs, so one step suits them all.
LONGEST_MOVE = 4.0  # Of one Newton step, in any coordinate.
STEP_SIZES = np.array([2.0, 1.0, 0.5, 0.2, 0.05])
LEAST_CURVATURE = 0.05  # A flatter direction, or one that curves up, is given this much.
CLOSE_ENOUGH = 0.05  # Twice the rise in log density that a Newton step still promises.
MAX_STEPS = 60

# Profiles are evaluated at `NODES` and tabulated between `EDGES`, in standard deviations.
_SIDE = np.array([0.7, 1.5, 2.5, 4, 6.5, 11, 20])
NODES = np.concatenate([-_SIDE[::-1], [0], _SIDE])
EDGES = 2 * np.sinh(np.linspace(-3, 3, 161))
DEEPEST = 40.0  # A profile is cut off at this many nats below the mode.

DEFENSIVE_SHARE, DEFENSIVE_WIDTH, DEFENSIVE_DEGREES = 0.04, 1.5, 3
FIRST_ROUND, MOST_POINTS = 256, 2**20
POOR_VARIANCE = 12.0  # Of the weights over their squared mean. Above it, their error is unsure.
RIVAL_DEPTH, RIVAL_WEIGHT = 6.0, 3.5  # In nats below the mode, and above the mean log weight.


@dataclass(frozen=True, eq=False)
class Proposal:
    """Points are `mode + z @ axes`. Each coordinate of z falls in a cell with `chances`."""

    mode: np.ndarray
    top: float
    axes: np.ndarray
    chances: np.ndarray

    @classmethod
    def fit(cls, log_density: LogDensity, start: np.ndarray) -> "Proposal":
        """Find the mode, and the profiles through it."""
        mode, precision = _climb(log_density, start)
        # The symmetric root keeps each axis as near as it can be to one coordinate.
        scale = np.sqrt(np.diag(precision))
        values, vectors = np.linalg.eigh(precision / np.outer(scale, scale))
        axes = (vectors / np.sqrt(values)) @ vectors.T / scale
        heights = log_density((mode + NODES[:, None] * axes[:, None]).reshape(-1, len(mode)))
        heights = heights.reshape(len(mode), -1)
        # The root of the depth is linear for a normal density, so it interpolates well.
        roots = np.sqrt(np.minimum(heights.max(axis=1, keepdims=True) - heights, 1e4))
        middles = (EDGES[1:] + EDGES[:-1]) / 2
        depths = np.array([np.interp(middles, NODES, root) ** 2 for root in roots])
        chances = np.exp(-np.minimum(depths, DEEPEST)) * np.diff(EDGES)
        top = float(heights[0, len(_SIDE)])
        return cls(mode, top, axes, chances / chances.sum(axis=1, keepdims=True))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points."""
        levels = rng.random((len(self.mode), count))
        z = np.transpose(
            [np.interp(u, np.cumsum([0, *own]), EDGES) for u, own in zip(levels, self.chances)]
        )
        wide = rng.random(count) < DEFENSIVE_SHARE
        radius = np.sqrt(DEFENSIVE_DEGREES / rng.chisquare(DEFENSIVE_DEGREES, (wide.sum(), 1)))
        z[wide] = DEFENSIVE_WIDTH * radius * rng.standard_normal(z[wide].shape)
        return self.mode + z @ self.axes

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """Normalised."""
        z, dim, nu = (
            (points - self.mode) @ np.linalg.inv(self.axes),
            len(self.mode),
            DEFENSIVE_DEGREES,
        )
        table = np.full((dim, len(EDGES) + 1), -np.inf)
        table[:, 1:-1] = np.log(self.chances / np.diff(EDGES))
        profiled = table[np.arange(dim), np.searchsorted(EDGES, z)].sum(axis=1)
        width = nu * DEFENSIVE_WIDTH**2
        wide = gammaln((nu + dim) / 2) - gammaln(nu / 2) - dim / 2 * np.log(np.pi * width)
        wide = wide - (nu + dim) / 2 * np.log1p((z**2).sum(axis=1) / width)
        both = np.logaddexp(np.log1p(-DEFENSIVE_SHARE) + profiled, np.log(DEFENSIVE_SHARE) + wide)
        return both - np.linalg.slogdet(self.axes)[1]


class Sample(NamedTuple):
    """Weighted points. The weights' mean is `exp(log_integral)` before they are normalised."""

    points: np.ndarray
    weights: np.ndarray
    log_integral: float
    mcse: float


def importance_sample(
    log_density: LogDensity,
    proposal: Proposal,
    tolerance: float,
    least: int,
    rng: np.random.Generator,
) -> Sample | None:
    """Sample until the log integral has this standard error and `least` effective points.

    Returns None if the proposal fits too poorly for that error to be trusted.
    """
    points, logs, more = np.empty((0, len(proposal.mode))), np.empty(0), max(FIRST_ROUND, least)
    while more > 0:
        new = proposal.draw(more, rng)
        points = np.concatenate([points, new])
        logs = np.concatenate([logs, log_density(new) - proposal.log_density(new)])
        weights = np.exp(logs - logs.max())
        variance = weights.var() / weights.mean() ** 2
        if not variance < POOR_VARIANCE:
            return None
        needed = max(variance / tolerance**2, least * (1 + variance))
        # Overshooting a little saves rounds, and keeps a lucky dip from ending the sampling.
        more = int(min(1.15 * needed + 1, MOST_POINTS)) - len(logs) if needed > len(logs) else 0
    log_integral = float(logs.max() + np.log(weights.mean()))
    if _has_rival(log_density, proposal, log_integral):
        return None
    return Sample(
        points, weights / weights.sum(), log_integral, float(np.sqrt(variance / len(logs)))
    )


def _has_rival(log_density: LogDensity, proposal: Proposal, log_integral: float) -> bool:
    """Whether the proposal misses mass where two coordinates trade places.

    Confounded terms can each explain the same variance, which gives each a mode of its own.
    """
    pairs = list(combinations(range(len(proposal.mode)), 2))
    if not pairs:
        return False
    points = np.tile(proposal.mode, (len(pairs), 1))
    for point, (i, j) in zip(points, pairs):
        point[[i, j]] = point[[j, i]]
    heights = log_density(points)
    missed = heights - proposal.log_density(points) > log_integral + RIVAL_WEIGHT
    return bool((missed & (heights > proposal.top - RIVAL_DEPTH)).any())


def _climb(log_density: LogDensity, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mode and the curvature near it, by Newton's method with finite differences."""
    dim, (first, second) = len(point), np.triu_indices(len(point), 1)
    unit = np.eye(dim)
    stencil = STEP * np.concatenate([np.zeros((1, dim)), unit, -unit, unit[first] + unit[second]])
    precision = unit
    for _ in range(MAX_STEPS):
        values = log_density(point + stencil)
        if not np.isfinite(values).all():
            break
        up, down, both = np.split(values[1:] - values[0], [dim, 2 * dim])
        hessian = np.diag(up + down)
        hessian[first, second] = hessian[second, first] = both - up[first] - up[second]
        curvatures, vectors = np.linalg.eigh(hessian / STEP**2)
        precision = (vectors * np.maximum(np.abs(curvatures), LEAST_CURVATURE)) @ vectors.T
        gradient = (up - down) / (2 * STEP)
        move = np.linalg.solve(precision, gradient)
        if move @ gradient < CLOSE_ENOUGH:
            return point + move, precision
        tried = point + STEP_SIZES[:, None] * move / max(1, np.abs(move).max() / LONGEST_MOVE)
        heights = log_density(tried)
        if heights.max() <= values[0]:
            break
        point = tried[heights.argmax()]
    return point, precision
