"""How many distinct modes the optimiser has reached, and whether others are likely."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import distance

from pymc_bma.engine.target import Target

DEPTH = 8.0
"""A mode this many nats below the highest has negligible mass, unless it is far wider."""

_DIP = 0.5
"""Two points are at different modes if the log density dips this much between them."""

_MOST_POINTS = 3000
"""Only this many of the highest points are clustered, since the cost is quadratic."""


class Census(NamedTuple):
    """The highest point found at each mode, highest first, and how many points lie at that mode."""

    x: np.ndarray
    log_density: np.ndarray
    counts: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """Each mode's share of the mass, if all the modes are equally wide."""
        weights = np.exp(self.log_density - self.log_density.max(initial=-np.inf))
        return weights / weights.sum()

    @property
    def unseen(self) -> float:
        """The share of modes found only once, which estimates the mass not found (Good 1953)."""
        return float(self.shares[self.counts == 1].sum())


def take_census(target: Target, x: np.ndarray, counts: np.ndarray, scale: np.ndarray) -> Census:
    """Join each point to the nearest higher one, unless a valley parts them.

    This is hill-valley clustering (Maree and others 2018). `counts` says how many optimiser runs
    each point represents.
    """
    logs = target.at(x).log_density()
    order = np.argsort(-logs, kind="stable")[:_MOST_POINTS]
    order = order[logs[order] > logs.max(initial=-np.inf) - DEPTH]
    x, logs, counts = x[order], logs[order], counts[order].copy()
    if len(x) < 2:
        return Census(x, logs, counts)
    distances = distance.cdist(x[1:] / scale, x / scale, "sqeuclidean")
    nearest = np.where(np.tri(*distances.shape), distances, np.inf).argmin(axis=1)
    # Uneven fractions, since evenly spaced modes would have another at the midpoint.
    between = x[1:] + np.array([0.38, 0.71])[:, None, None] * (x[nearest] - x[1:])
    lowest = target.at(between.reshape(-1, target.dim)).log_density().reshape(2, -1).min(axis=0)
    is_mode = np.r_[True, lowest < logs[1:] - _DIP]
    for point in np.flatnonzero(~is_mode)[::-1]:
        counts[nearest[point - 1]] += counts[point]
    return Census(x[is_mode], logs[is_mode], counts[is_mode])
