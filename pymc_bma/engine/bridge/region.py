"""The mass of the region that Markov chains reach from some starting points."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.adaptation import adapt_proposal
from pymc_bma.engine.bridge.measuring import Measurement, measure
from pymc_bma.engine.budget import Budget
from pymc_bma.engine.context import Context
from pymc_bma.engine.reparam.bijector import Bijector, transformed
from pymc_bma.engine.reparam.folding import Fold, fit_fold
from pymc_bma.engine.settings import Work
from pymc_bma.engine.target import Target


class Request(NamedTuple):
    """What the caller wants of one model, and what there is to spend on it."""

    draws: int
    tolerance: float
    rng: np.random.Generator
    context: Context
    budget: Budget
    effort: int = 0

    def allowance(self, share: float) -> float:
        """For one step: its share of what is left, but not so much that no retry is possible."""
        return min(share * self.budget.left, Work.FIRST_SHARE * 2**self.effort * self.budget.total)


@dataclass(frozen=True)
class Region:
    """`target` and `measurement` are in the coordinates that the bijector and the fold give.

    `rise` is by how much the evidence was still growing when the budget ended.
    """

    target: Target
    bijector: Bijector
    fold: Fold
    measurement: Measurement
    rise: float

    @property
    def log_evidence(self) -> float:
        return self.measurement.bridge.log_evidence

    def mapped(self, x: np.ndarray) -> np.ndarray:
        return self.fold.fold(self.bijector.forward(x))

    def restored(self, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.bijector.inverse(self.fold.unfold(u, rng))[0]

    def draws(self, rng: np.random.Generator) -> np.ndarray:
        return self.restored(self.measurement.draws, rng)

    def excess(self, u: np.ndarray, log_density: np.ndarray | None = None) -> np.ndarray:
        """The log ratio of the posterior's density to the proposal's, at mapped points."""
        log_density = self.target.at(u).log_density() if log_density is None else log_density
        return self.measurement.proposal.log_weights(u, log_density) - self.log_evidence

    @property
    def excess_at_draws(self) -> np.ndarray:
        return self.measurement.posterior_weights - self.log_evidence


def measure_region(
    target: Target,
    bijector: Bijector,
    groups: list[np.ndarray],
    guide: np.ndarray,
    request: Request,
) -> Region:
    """Start a chain at each point of the `groups`, which are in the bijector's coordinates.

    The `guide` holds further points of the target, which only help to shape the proposal.
    """
    rng, context, target = request.rng, request.context, transformed(target, bijector)
    fold = fit_fold(target, np.concatenate(groups), rng)
    target = fold.of(target)
    # Relatives are adjacent, so halves by position keep each family on one side.
    halves = [np.array_split(fold.fold(x), 2) for x in groups]
    training, held_out = (np.concatenate(side) for side in zip(*halves))
    if len(guide):
        guide = fold.fold(
            bijector.forward(guide[rng.integers(len(guide), size=len(training) // 2)])
        )
        training = np.concatenate([training, guide[np.isfinite(target.at(guide).log_likelihood)]])
    context.report("fitting the proposal", 0.5)
    allowance = request.allowance(Work.ADAPTING_SHARE)
    adapted = adapt_proposal(target, training, held_out, request.tolerance, allowance, rng, context)
    context.report("bridge sampling", 0.7)
    allowance = request.allowance(Work.MEASURING_SHARE)
    measurement = measure(adapted, request.draws, request.tolerance, allowance, rng, context)
    return Region(target, bijector, fold, measurement, adapted.rise)
