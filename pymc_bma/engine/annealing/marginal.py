"""Bridge sampling over the global parameters alone, where that is less work than annealing.

Paths grow longer with the number of latent variables, but a bridge on the marginal density does
not. That density has no gradient, so the chains stay on the full model, and only their global
coordinates are weighed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.annealing.hamiltonian import States
from pymc_bma.engine.bridge.chains import proposal_weights
from pymc_bma.engine.bridge.production import points_needed
from pymc_bma.engine.budget import charged_to
from pymc_bma.engine.proposal import fit_proposal
from pymc_bma.engine.region import Assignment
from pymc_bma.engine.reparam.bijector import Bijector
from pymc_bma.engine.target import Target

_SETTING_UP = 1e9
"""Counted work of checking the marginal density and fitting a proposal to it."""

_TEST_POINTS = 96

type Weights = Callable[[States], tuple[np.ndarray, np.ndarray]]
"""From posterior states to their log weights, and as many of the reference's."""


class Works(NamedTuple):
    """The counted work of one annealing path, and of one new state of a chain."""

    path: float
    state: float


def marginal_weights(
    target: Target,
    bijector: Bijector,
    u: np.ndarray,
    works: Works,
    assignment: Assignment,
) -> tuple[Weights, float] | None:
    """The weights, and the error of the marginal density. None if paths are less work.

    `u` holds states of shape (sweeps, chains, dim), in the bijector's coordinates. The proposal is
    fitted to them.
    """
    paths = 2 * works.path * points_needed(1.0, assignment.tolerance)
    tolerance, rng = assignment.aim(paths), assignment.rng
    paths = 2 * works.path * points_needed(1.0, tolerance)
    if not (marginal := target.marginal):
        return None

    def global_part(u: np.ndarray) -> np.ndarray:
        return bijector.inverse(u)[0][:, marginal.columns]

    def work(variance: float, cost: float) -> float:
        points = points_needed(variance, tolerance)
        return _SETTING_UP + 6 * len(marginal.columns) * cost + 2 * points * (cost + works.state)

    if work(2.0, marginal.cost) > paths:
        return None
    x = np.concatenate([global_part(chain) for chain in np.swapaxes(u, 0, 1)])
    if not (found := marginal.accurate(x, tolerance, rng)):
        return None
    reduced = charged_to(found[0], target)
    train, test = x[: -len(x) // 8], x[-len(x) // 8 :]
    test = test[:: 1 + len(test) // _TEST_POINTS]
    _, variance, proposal = fit_proposal(reduced, train, test, reduced.at(test).log_density(), rng)
    if work(variance, reduced.cost) - _SETTING_UP > paths:
        return None

    def weights(states: States) -> tuple[np.ndarray, np.ndarray]:
        theta = global_part(states.u)
        at_posterior = proposal.log_weights(theta, reduced.at(theta).log_density())
        return at_posterior, proposal_weights(proposal, len(theta), rng, assignment.context)

    return weights, found[1]
