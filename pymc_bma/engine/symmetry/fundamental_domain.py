"""Integrating over one copy of a posterior that repeats, round a circle or under a symmetry.

A periodic coordinate is confined to one period. A symmetry is broken by Schreier-Sims cuts (Liberti
and Ostrowski 2014): one coordinate must be the largest of all that can take its place, another the
largest under the symmetries that are then left, and so on. Within that domain the density is summed
over all the copies, which is right whether or not they overlap. Afterwards, each posterior draw is
moved to a random copy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.mixture import log_sum_exp
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.symmetry.colour_refinement import find_symmetries, holds, leads_elsewhere
from pymc_bma.engine.symmetry.signed_permutations import (
    Lift,
    random_elements,
    stabiliser,
    transversal,
)
from pymc_bma.engine.target import Target, reweighted

MOST_COPIES = 40_320
"""The most copies of unequal mass that can be listed: all the orders of eight components."""

_LEAST_SHARE = 1e-6
"""A copy is left out of the sum if it has less of the prior than this at every known point."""

_POINTS = 200
"""Posterior points by which the cuts and the copies are chosen."""

_BLOCK_ENTRIES = 2**20


class Cut(NamedTuple):
    """The constraint that the lifted entry `base` is the largest of its orbit.

    `cosets` has a permutation for each entry of the orbit, which moves that entry to `base`.
    """

    base: int
    cosets: np.ndarray

    @property
    def orbit(self) -> np.ndarray:
        return self.cosets[:, self.base]


@dataclass(frozen=True, eq=False)
class FundamentalDomain:
    """One copy of the posterior. `centres` are the middles of the periodic coordinates' ranges.

    If the prior differs between the copies, `copies` lists the permutations that have mass, and
    `log_prior` is what is summed over them. `problem` says why some could not be counted.
    """

    lift: Lift
    periodic: np.ndarray
    centres: np.ndarray
    cuts: tuple[Cut, ...] = ()
    copies: np.ndarray | None = None
    log_prior: Callable[[np.ndarray], np.ndarray] | None = None
    problem: str | None = None

    @property
    def log_copies(self) -> float:
        return float(np.log([len(cut.cosets) for cut in self.cuts]).sum())

    def canonical(self, x: np.ndarray) -> np.ndarray:
        """Each point's copy within the domain."""
        x = x.copy()
        for cut in self.cuts:
            x = self.lift.apply(cut.cosets[self.lift(x)[:, cut.orbit].argmax(axis=1)], x)
        offsets = np.mod(x[:, self.periodic] - self.centres + np.pi, 2 * np.pi) - np.pi
        x[:, self.periodic] = self.centres + offsets
        return x

    def scattered(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random copy of each point, chosen by its density."""
        if self.copies is not None:
            logs = self._log_priors(x)
            return self.lift.apply(self.copies[(logs + rng.gumbel(size=logs.shape)).argmax(0)], x)
        for cut in reversed(self.cuts):
            inverses = cut.cosets.argsort(axis=1)
            x = self.lift.apply(inverses[rng.integers(len(inverses), size=len(x))], x)
        return x

    def restricted(self, target: Target) -> Target:
        """The same integral, over the domain alone."""

        def walls(x: np.ndarray) -> np.ndarray:
            inside = (np.abs(x[:, self.periodic] - self.centres) <= np.pi).all(axis=1)
            z = self.lift(x) if self.cuts else x
            for cut in self.cuts:
                inside &= z[:, cut.base] >= z[:, cut.orbit].max(axis=1)
            return np.where(inside, 0.0, -np.inf)

        has_walls = self.cuts or len(self.periodic)
        return reweighted(self.summed(target), walls) if has_walls else target

    def summed(self, target: Target) -> Target:
        """The density summed over the copies. Its gradient is that of the heaviest."""
        if (copies := self.copies) is None:
            log_copies = self.log_copies
            return reweighted(target, lambda x: log_copies) if self.cuts else target

        def over_copies(density: Callable[..., Sequence[np.ndarray]]) -> Callable[..., list]:
            def evaluate(x: np.ndarray, *beta: float) -> list[np.ndarray]:
                logs = self._log_priors(x)
                target.charge(len(x) * work)
                heaviest = copies[logs.argmax(axis=0)]
                _, log_likelihood, *gradient = density(self.lift.apply(heaviest, x), *beta)
                pulled = (self.lift.pull_back(heaviest, one) for one in gradient)
                return [log_sum_exp(logs), log_likelihood, *pulled]

            return evaluate

        work = 15.0 * len(copies) * target.dim
        gradient = target.gradient and over_copies(target.gradient)
        terms, cost = over_copies(target.terms), target.cost + work
        return replace(target, terms=terms, gradient=gradient, cost=cost, log_prior=None)

    def _log_priors(self, x: np.ndarray) -> np.ndarray:
        """The log prior of each copy of each point, of shape (copies, points)."""
        assert self.copies is not None and self.log_prior is not None
        copies, logs = self.copies[:, : self.lift.dim], []
        for part in np.array_split(x, min(1 + len(x) * copies.size // _BLOCK_ENTRIES, len(x) or 1)):
            logs.append(self.log_prior(self.lift(part)[:, copies].reshape(-1, self.lift.dim)))
        return np.nan_to_num(np.concatenate(logs), nan=-np.inf).reshape(len(x), len(copies)).T


def one_turn(target: Target) -> FundamentalDomain:
    """The domain that only confines each periodic coordinate to one period about zero."""
    return FundamentalDomain(Lift.of(target), target.periodic, np.zeros(len(target.periodic)))


def fit_domain(target: Target, x: np.ndarray, rng: np.random.Generator) -> FundamentalDomain:
    """A domain whose boundaries are as far as possible from the posterior points `x`."""
    domain, x = one_turn(target), x[rng.permutation(len(x))[:_POINTS]]
    generators, are_exact = find_symmetries(target, x, rng)
    if len(generators):
        elements = random_elements(generators, rng)
        some = np.resize(x, (len(elements), target.dim))
        # Each generator was confirmed about the points, but their products lead further afield.
        if holds(target, domain.lift, elements, some, with_prior=are_exact):
            domain = _with_cuts(domain, target, elements, x, are_exact)
    if domain.cuts and not are_exact:
        domain = _with_copies(domain, target, x)
    return replace(domain, centres=_centres(domain.canonical(x)[:, target.periodic]))


def _centres(angles: np.ndarray) -> np.ndarray:
    """The middles of ranges that end in the widest gap between each column's angles."""
    angles = np.sort(angles, axis=0)
    gaps = np.diff(angles, axis=0, append=angles[:1] + 2 * np.pi)
    # Not halfway: a mode that the points lack often lies half a turn from one that they have.
    ends = (angles + 0.38 * gaps)[gaps.argmax(axis=0), np.arange(angles.shape[1])]
    return ends % (2 * np.pi) - np.pi


def _with_cuts(
    domain: FundamentalDomain, target: Target, elements: np.ndarray, x: np.ndarray, are_exact: bool
) -> FundamentalDomain:
    """Cut where the gap is widest, until the symmetries that are left lead to no other mode."""
    lift = domain.lift
    while (elements != lift.identity).any():
        x, moving = domain.canonical(x), elements[(elements != lift.identity).any(axis=1)]
        moving = np.resize(moving, (len(elements), moving.shape[1]))
        # Superfluous mixture components overlap, and a cut between them would hinder the proposal.
        some = np.resize(x, (len(moving), lift.dim))
        if domain.cuts and are_exact and not leads_elsewhere(target, lift, moving, some):
            break
        left = set(np.flatnonzero((elements != lift.identity).any(axis=0)))
        left -= {*target.periodic, *(target.periodic + lift.size)}
        cuts = []
        while left:
            cuts.append(Cut(base := int(min(left)), transversal(elements, base)))
            left -= set(cuts[-1].orbit)
        if not (cuts := [cut for cut in cuts if not _is_periodic(cut, target, lift)]):
            break
        z = lift(x)
        cut = max(cuts, key=lambda cut: _clearance(z[:, cut.orbit]))
        domain, elements = replace(domain, cuts=(*domain.cuts, cut)), stabiliser(elements, *cut)
    return domain


def _is_periodic(cut: Cut, target: Target, lift: Lift) -> bool:
    return bool(np.isin(cut.orbit % lift.size, target.periodic).any())


def _clearance(values: np.ndarray) -> float:
    """How far the largest value of each row stands above the next, in its own spread."""
    second, first = np.sort(values, axis=1)[:, -2:].T
    spread = np.hypot(*robust_scale(np.c_[first, second])[1])
    return float(np.quantile(first - second, 0.25) / spread)


def _with_copies(domain: FundamentalDomain, target: Target, x: np.ndarray) -> FundamentalDomain:
    if prod(len(cut.cosets) for cut in domain.cuts) > MOST_COPIES:
        problem = (
            "its components can swap in too many ways to count, since their priors differ. Give "
            "them all one prior, or put them in order"
        )
        return replace(domain, cuts=(), problem=problem)
    copies = domain.lift.identity[None]
    for cut in reversed(domain.cuts):
        copies = copies[:, cut.cosets.argsort(axis=1)].reshape(-1, copies.shape[1])
    log_prior = target.log_prior or (lambda x: target.terms(x)[0])
    domain = replace(domain, copies=copies, log_prior=log_prior)
    logs = domain._log_priors(domain.canonical(x))
    return replace(domain, copies=copies[(logs - log_sum_exp(logs) > np.log(_LEAST_SHARE)).any(1)])
