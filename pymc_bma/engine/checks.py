"""The checks that follow every estimator, for mass that it lost or never saw.

Each check returns a message if it fails, and otherwise None.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from pymc_bma.engine.mode_search.missed_mass import Missed
from pymc_bma.engine.mode_search.search import Findings
from pymc_bma.engine.record import Estimate
from pymc_bma.engine.region import Region
from pymc_bma.engine.settings import Checks, MissedMass, Tempering
from pymc_bma.engine.smc.tempering import Stage, particle_count
from pymc_bma.engine.target import Target

_ONE_RUN_ABOVE = 6  # By Markov's inequality, an unbiased run is this many nats high once in 400.
_EXCLUDED = 25  # A true posterior draw has a log weight this far down with a chance of 1e-11.
_COMPONENT_REACH = 9  # A search reached a component within this squared distance, plus 2 * dim.
_SHARED_DRAWS = 0.01  # Two components that share this much of their draws are parts of one mode.
_RARE_MASS = 0.04  # The most mass in modes that only one search found. As much again may be unseen.
_LOWEST_MODE = 0.01  # An optimum below this quantile of the draws' log densities is ignored.
# Try once more if this much mass was found by fewer searches than there are runs.
_DOUBTFUL_MASS = 0.2

type Stages = tuple[tuple[Stage, ...], ...]

UNTEMPERED: Stages = ((Stage(1.0, np.nan, np.nan, np.nan),),)


class Explored(NamedTuple):
    """What tempering, the search for modes and the user supplied, before the estimator ran.

    Attributes
    ----------
    runs, stages
        Each tempering run's last particles, and its record.
    guide
        The user's draws.
    """

    runs: list[np.ndarray]
    stages: Stages
    findings: Findings
    guide: np.ndarray


def checked(
    region: Region, explored: Explored | None, missed: Missed | None, rng: np.random.Generator
) -> Estimate:
    """The region's estimate with every failed check. `explored` is None if the modes were known."""
    problems = [region.domain.problem, *region.problems, excluded_draws(region)]
    stages, is_doubtful = explored.stages if explored else UNTEMPERED, False
    if explored:
        by_finders = mass_by_finders(region, _searches(region, explored))
        is_doubtful = bool(by_finders[: len(explored.runs)].sum() > _DOUBTFUL_MASS)
        problems += [
            *explored.findings.problems,
            "the proposal does not reach a mode that the search found" if missed else None,
            rare_modes(by_finders),
            contradiction(region.target, region.log_evidence, region.mcse, stages),
        ]
    draws, found = region.restored(region.draws, rng), tuple(filter(None, problems))
    return Estimate(
        region.log_evidence, region.mcse, draws, stages, found, np.inf, region.rise, is_doubtful
    )


def tempered_evidences(stages: Stages) -> np.ndarray:
    """Each run's own estimate of the log evidence."""
    return np.array([sum(stage.log_increment for stage in run) for run in stages])


def _searches(region: Region, explored: Explored) -> list[np.ndarray]:
    """The points of each independent search, without those too low to be at any mode."""
    lowest, findings = np.quantile(region.log_density, _LOWEST_MODE), explored.findings
    # In many dimensions tempered particles lag far below the posterior.
    lagging = lowest - MissedMass.DEPTH - 3 * region.target.dim

    def above(x: np.ndarray, level: float) -> np.ndarray:
        u = region.mapped(x) if len(x) else x
        return u[region.target.at(u).log_density() > level]

    runs = [above(region.target.few(x), lagging) for x in explored.runs]
    iterates = above(findings.modes[findings.is_independent][: MissedMass.DRAWS], lowest)
    # Modes from the guide or a systematic search were not found by luck. They are listed twice, so
    # that `rare_modes` does not take them for a sign of missed modes.
    twice = [above(x, lagging) for x in (region.target.few(explored.guide), findings.derived)]
    return [*runs, *np.array_split(iterates, Tempering.RUNS), *twice, *twice]


def mass_by_finders(region: Region, searches: Sequence[np.ndarray]) -> np.ndarray:
    """The posterior mass in modes that 0, 1, 2, ... of the independent searches reached."""
    if (proposal := region.fit) is None:
        # Annealing fits no mixture. Its chains must mix, so all the mass counts as one mode.
        return np.eye(len(searches) + 1)[sum(map(bool, map(len, searches)))]
    mixture = proposal.mixture
    shares = mixture.shares(proposal.forward(region.draws))
    sizes = shares.sum(axis=1)
    # Components that share draws belong to one mode.
    are_joined = shares @ shares.T > _SHARED_DRAWS * np.maximum(sizes, sizes[:, None])
    modes = connected_components(are_joined, directed=False)[1]

    def reached(x: np.ndarray) -> np.ndarray:
        u = proposal.forward(x)
        reach = _COMPONENT_REACH + 2 * proposal.target.dim
        is_near = (mixture.distances(u) < reach).any(axis=1) | (mixture.shares(u) > 0.5).any(axis=1)
        return np.bincount(modes, is_near) > 0

    finders = np.sum([reached(x) for x in searches if len(x)] or [0 * modes], axis=0)
    return np.bincount(finders[modes], sizes / sizes.sum(), len(searches) + 1)


def rare_modes(by_finders: np.ndarray) -> str | None:
    """The mass of modes found only once estimates the mass never found (Good 1953)."""
    if (mass := by_finders[:2].sum()) > _RARE_MASS:
        return (
            f"the explorations disagree: {mass:.0%} of the posterior was found by at most one of "
            "them, so other modes may have been missed"
        )
    return None


def contradiction(
    target: Target, log_evidence: float, mcse: float, stages: Stages, usual_spread: float = 1.0
) -> str | None:
    """Fail if tempering's own estimates are higher. Poor mixing would only make them lower."""
    explored = tempered_evidences(stages)
    spread = explored.std(ddof=1) if len(explored) > 2 else usual_spread
    # Moves that are tuned on fewer particles than dimensions inflate those estimates.
    inflation = target.dim / particle_count(target, 0) * target.suits_annealing
    excess = explored - log_evidence - 3 * mcse - inflation
    if excess.mean() > max(Checks.CONTRADICTION, 2 * spread) or excess.max() > _ONE_RUN_ABOVE:
        return (
            f"measuring gave {log_evidence:.2f}, but exploring gave up to "
            f"{explored.max():.2f}, so part of the posterior was lost"
        )
    return None


def excluded_draws(region: Region) -> str | None:
    """Fail if some draws have weights too low for them to come from the posterior.

    A true draw's weight is below `c` times the evidence with a probability of at most `c`.
    """
    if share := np.mean(region.excess(region.draws, region.log_density) < -_EXCLUDED):
        return f"{share:.1%} of the draws are stuck where the posterior has no mass"
    return None
