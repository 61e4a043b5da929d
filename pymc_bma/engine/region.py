"""What every estimator is asked for, and what it returns: the mass of a region of the posterior."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.context import Context
from pymc_bma.engine.proposal import Proposal
from pymc_bma.engine.reparam.bijector import Bijector
from pymc_bma.engine.settings import MissedMass
from pymc_bma.engine.symmetry.fundamental_domain import FundamentalDomain
from pymc_bma.engine.target import Target

_FIRST_SHARE = 0.25  # The most of the whole budget that one step may use. It doubles with effort.

PATIENCE = 8e9
"""Counted work, about five seconds, after which a default fit settles for the coarse tolerance."""

COARSE_TOLERANCE = 0.05
"""Five percent of a Bayes factor, which changes no conclusion."""


class Assignment(NamedTuple):
    """The draws and the accuracy that are wanted for one model, and the resources for it."""

    draws: int
    tolerance: float
    rng: np.random.Generator
    context: Context
    budget: Budget
    effort: int = 0
    patience: float = np.inf
    negligible: float = -np.inf  # a log evidence below which no accuracy is needed

    def is_negligible(self, posterior_weights: np.ndarray) -> bool:
        """Their mean is an upper bound on the log evidence, by Jensen's inequality."""
        return bool(posterior_weights.mean() < self.negligible)

    def aim(self, work: float) -> float:
        """The error to aim for, given the further `work` that reaching `tolerance` would take."""
        is_worth_it = self.budget.spent + work <= self.patience
        return self.tolerance if is_worth_it else max(self.tolerance, COARSE_TOLERANCE)

    def allowance(self, share: float) -> float:
        """One step's share of the remaining budget, capped so that a retry stays possible."""
        return min(share * self.budget.left, _FIRST_SHARE * 2**self.effort * self.budget.total)


class Normalised(Protocol):
    def log_density(self, x: np.ndarray, /) -> np.ndarray: ...


@dataclass(frozen=True)
class Region:
    """A log evidence, with all that the checks need.

    Attributes
    ----------
    target, draws, log_density
        The density, restricted to the `domain` and in the `bijector`'s coordinates; draws from it;
        and their log densities.
    proposal, fit
        The estimator's normalised distribution, and the part of it fitted to the posterior.
    excess_at_draws
        `excess` at posterior draws, which may be more numerous than `draws`.
    problems
        The messages of the estimator's own checks, with None for each that passed.
    rise
        By how much the evidence was still growing when the budget ended.
    reach
        Mass at a greater `excess` than this was not counted.
    strays
        The last states of dropped chains, in the model's coordinates. They may be at other modes.
    elsewhere
        The states of chains that stayed at other modes, whose mass is still to be measured.
    """

    log_evidence: float
    mcse: float
    target: Target
    domain: FundamentalDomain
    bijector: Bijector
    proposal: Normalised
    fit: Proposal | None
    draws: np.ndarray
    log_density: np.ndarray
    excess_at_draws: np.ndarray
    problems: tuple[str | None, ...]
    rise: float = 0.0
    reach: float = MissedMass.BEYOND
    strays: np.ndarray | None = None
    elsewhere: np.ndarray | None = None

    def mapped(self, x: np.ndarray) -> np.ndarray:
        """The model's points in the region's coordinates."""
        return self.bijector.forward(self.domain.canonical(x))

    def restored(self, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return self.domain.scattered(self.bijector.inverse(u)[0], rng)

    def excess(self, u: np.ndarray, log_density: np.ndarray | None = None) -> np.ndarray:
        """The log ratio of the posterior's density to the proposal's, at mapped points."""
        log_density = self.target.at(u).log_density() if log_density is None else log_density
        excess = log_density - self.proposal.log_density(u) - self.log_evidence
        return np.where(np.isnan(excess), np.inf, excess)
