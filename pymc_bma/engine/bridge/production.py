"""From log weights to an evidence with a stated error, for every estimator that uses chains.

Weights at the states of Markov chains and at independent draws from a reference both grow, until
the bridge between them reaches the tolerance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.estimator import Bridge, bridge
from pymc_bma.engine.budget import Budget
from pymc_bma.engine.region import Assignment
from pymc_bma.engine.settings import Checks

_AIM = 0.85  # Of the tolerance, so that one batch after the first usually suffices.
_GROWTH = (1.3, 8)  # The least and the most factor at once, since an early error is uncertain.
_HOPELESS_ERROR = 0.3  # If the whole budget would leave a larger error, none of it is spent.

type Weigh = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""Gives log weights from up to so many sweeps, as (sweeps, chains), and from the reference."""


class Measurement(NamedTuple):
    bridge: Bridge
    posterior_weights: np.ndarray
    reference_weights: np.ndarray

    def problems(self, runs: int) -> tuple[str | None, ...]:
        """The chains are in order of the tempering runs that they started from."""
        return (
            diagnostics.heavy_weights(*self),
            diagnostics.unsettled(self.bridge, runs),
            diagnostics.directions_disagree(self.bridge, self.reference_weights),
        )


def measure(weigh: Weigh, sweeps: int, budget: Budget, assignment: Assignment) -> Measurement:
    """Weigh until the tolerance is met. The first batch, of `sweeps`, sizes the later ones."""
    start, batches = budget.spent, []
    while sweeps > 0:
        batches.append(weigh(sweeps))
        posterior, reference = map(np.concatenate, zip(*batches))
        found, spent = bridge(posterior, reference), budget.spent - start
        tolerance = assignment.aim(spent * ((found.mcse / assignment.tolerance) ** 2 - 1))
        affordable = 1 + budget.left / spent
        is_hopeless = not found.mcse < max(_HOPELESS_ERROR, tolerance) * np.sqrt(affordable)
        is_done = found.mcse <= tolerance and found.overlap > 2 * Checks.OVERLAP
        if is_done or is_hopeless or assignment.is_negligible(posterior):
            break
        growth = min(np.clip((found.mcse / (_AIM * tolerance)) ** 2, *_GROWTH), affordable)
        sweeps = int(len(posterior) * growth) - len(posterior)
    return Measurement(found, posterior, reference)


def points_needed(variance: float, tolerance: float) -> float:
    """About how many independent points each side needs, if the log weights are normal."""
    variance = min(variance, 200)
    return 2 * (np.exp(variance / 8) * np.sqrt(1 + variance / 3.5) - 1) / tolerance**2
