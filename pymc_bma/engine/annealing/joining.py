"""One region from several that were annealed apart: a reference with a component for each mode."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_bma.engine.region import Region

_OVERLAP = 0.01
"""Regions are apart if no greater share of either's draws is within the other's reach."""


@dataclass(frozen=True)
class _References:
    """The regions' references, weighted by their masses, in the first one's coordinates."""

    regions: tuple[Region, Region]

    def log_density(self, u: np.ndarray) -> np.ndarray:
        first, second = self.regions
        logs = first.target.at(u).log_density()
        other = logs - second.excess(second.mapped(first.bijector.inverse(u)[0]))
        total = np.logaddexp(first.log_evidence, second.log_evidence)
        return np.logaddexp(first.proposal.log_density(u) + first.log_evidence, other) - total


def joined(first: Region, second: Region, rng: np.random.Generator) -> Region | None:
    """The mass of both. None if they overlap in part, so that neither a sum nor one will do."""
    theirs, ours = (
        one.mapped(other.restored(other.draws, rng))
        for one, other in ((first, second), (second, first))
    )
    reached = [
        np.mean(one.excess(u[:: 1 + len(u) // 500]) <= one.reach)
        for one, u in ((first, theirs), (second, ours))
    ]
    if max(reached) > _OVERLAP:
        return second if min(reached) > 1 - _OVERLAP else None
    shares = special.softmax(masses := [first.log_evidence, second.log_evidence])
    is_second = rng.random(len(theirs)) < shares[1]
    draws, logs = first.draws.copy(), first.log_density.copy()
    draws[is_second] = theirs[is_second]
    logs[is_second] = first.target.at(draws[is_second]).log_density()
    return replace(
        first,
        log_evidence=float(special.logsumexp(masses)),
        mcse=float(np.hypot(*shares * [first.mcse, second.mcse])),
        proposal=_References((first, second)),
        draws=draws,
        log_density=logs,
        problems=(*first.problems, second.domain.problem, *second.problems),
        elsewhere=second.elsewhere,
        reach=max(first.reach, second.reach),
    )
