"""Whether a valley of low density parts two points, so that Markov chains would not pass."""

import numpy as np

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.mode_search.lbfgs import maximise
from pymc_bma.engine.target import Target

_VALLEY = 3.0  # A dip in log density that chains seldom cross.
_HALVINGS = 12
_HALVING_WORK = 2e7  # The most counted work of evaluating all the new nodes of a path once.


def has_valley(target: Target, point: np.ndarray, ends: np.ndarray) -> bool:
    """Whether the density dips on the straight line from the point to each of the `ends`."""
    logs = _along(target, point, ends)
    return bool(np.all(logs.min(axis=0) < logs[[0, -1]].min(axis=0) - _VALLEY))


def share_a_ridge(target: Target, point: np.ndarray, ends: np.ndarray) -> bool:
    """Whether a bent path without a valley leads from the point to one of the `ends`.

    An optimiser stalls at many places along a curved ridge or a funnel, and the straight lines
    between those all dip. So a line that dips is halved, and its midpoint is moved up onto the
    ridge, as in the string method (E, Ren and Vanden-Eijnden 2002).
    """
    path = np.array([point, ends[_along(target, point, ends).min(axis=0).argmax()]])
    floor = target.at(path).log_density().min() - _VALLEY
    for _ in range(_HALVINGS):
        if not len(dips := np.flatnonzero(_along(target, path[:-1], path[1:]).min(axis=0) < floor)):
            return True
        if len(dips) * target.work > _HALVING_WORK:
            break
        raised = maximise(target, (path[dips] + path[dips + 1]) / 2, np.ones(target.dim), Budget(0))
        if raised.log_density.min() < floor:
            break
        path = np.insert(path, dips + 1, raised.x, axis=0)
    return False


def _along(target: Target, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Log densities along straight lines, with a column for each."""
    x = starts + np.linspace(0, 1, 9)[:, None, None] * (ends - starts)
    return target.at(x.reshape(-1, target.dim)).log_density().reshape(len(x), -1)
