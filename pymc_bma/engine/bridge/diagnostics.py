"""Signs that an estimate is wrong by more than its error bar says.

Each check returns its complaint in words, or None.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special
from scipy.sparse.csgraph import connected_components

from pymc_bma.engine.bridge.measuring import Measurement
from pymc_bma.engine.settings import Checks


def mass_by_finders(measurement: Measurement, searches: Sequence[np.ndarray]) -> np.ndarray:
    """The posterior mass in modes that 0, 1, 2, ... of the independent searches reached."""
    proposal, mixture = measurement.proposal, measurement.proposal.mixture
    shares = mixture.shares(proposal.forward(measurement.draws))
    sizes = shares.sum(axis=1)
    # Components that share draws tile one mode.
    are_joined = shares @ shares.T > Checks.SHARED_DRAWS * np.maximum(sizes, sizes[:, None])
    modes = connected_components(are_joined, directed=False)[1]

    def reached(x: np.ndarray) -> np.ndarray:
        u = proposal.forward(x)
        reach = Checks.COMPONENT_REACH + 2 * proposal.target.dim
        is_near = (mixture.distances(u) < reach).any(axis=1) | (mixture.shares(u) > 0.5).any(axis=1)
        return np.bincount(modes, is_near) > 0

    finders = np.sum([reached(x) for x in searches if len(x)] or [0 * modes], axis=0)
    return np.bincount(finders[modes], sizes / sizes.sum(), len(searches) + 1)


def rare_modes(by_finders: np.ndarray) -> str | None:
    """What only one exploration found hints at what none did (Good 1953)."""
    if (mass := by_finders[:2].sum()) > Checks.RARE_MASS:
        return (
            f"the explorations disagree: {mass:.0%} of the posterior was found by at most one of "
            "them, so other modes may have been missed"
        )
    return None


def contradiction(log_evidence: float, mcse: float, explored: np.ndarray) -> str | None:
    """An exploration that lags comes out low. One that comes out high has seen more mass."""
    spread = explored.std(ddof=1) if len(explored) > 1 else 1.0
    excess = explored - log_evidence - 3 * mcse
    if excess.mean() > max(Checks.CONTRADICTION, 2 * spread) or excess.max() > Checks.ONE_RUN_ABOVE:
        return (
            f"measuring gave {log_evidence:.2f}, but exploring gave up to "
            f"{explored.max():.2f}, so part of the posterior was lost"
        )
    return None


def still_rising(rise: float, mcse: float) -> str | None:
    if rise > max(Checks.RISE, Checks.ERRORS * mcse):
        return (
            f"the chains were still finding new mass, {rise:.2f} nats of it, when the budget ended"
        )
    return None


def heavy_weights(measurement: Measurement) -> str | None:
    beyond = np.mean(measurement.posterior_weights > measurement.proposal_weights.max() + 1e-6)
    if beyond > Checks.UNCOVERED_SHARE or not measurement.bridge.overlap >= Checks.OVERLAP:
        return (
            f"the weights are heavy-tailed: {beyond:.0%} of the posterior lies beyond the "
            f"proposal's draws, of which {measurement.bridge.overlap:.0f} count"
        )
    return None


def excluded_draws(measurement: Measurement) -> str | None:
    """A true draw's weight is below `c` times the evidence with a probability of at most `c`."""
    weights = measurement.proposal.log_weights(measurement.draws, measurement.log_density)
    if share := np.mean(weights < measurement.bridge.log_evidence - Checks.EXCLUDED):
        return f"{share:.1%} of the draws are stuck where the posterior has no mass"
    return None


def unsettled(measurement: Measurement, runs: int) -> str | None:
    """Chains from different explorations, and early and late sweeps, should agree."""
    influence = measurement.bridge.influence
    groups = np.array_split(influence.mean(axis=0), runs)
    between = np.var([group.mean() for group in groups], ddof=1) / runs
    within = np.mean([group.var(ddof=1) for group in groups]) / influence.shape[1]
    limit = special.chdtri(runs - 1, Checks.FALSE_ALARMS) / (runs - 1)
    if between > limit * within and np.sqrt(between) > Checks.NEGLIGIBLE:
        return "chains started from independent explorations disagree about the evidence"
    early, late = (half.mean(axis=0) for half in np.array_split(influence, 2))
    drift = late - early
    if abs(drift.mean()) > max(
        Checks.DRIFT_ERRORS * drift.std() / np.sqrt(len(drift)), 2 * Checks.NEGLIGIBLE
    ):
        return f"the estimate was still drifting, by {abs(drift.mean()):.2f} nats"
    return None
