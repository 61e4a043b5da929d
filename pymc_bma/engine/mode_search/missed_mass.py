"""Posterior mass that the estimator's proposal does not cover.

It is estimated by importance sampling where possible. In many dimensions, or with integers, that
can be many nats too low. A mode that lies across a valley then gets a separate run of the
estimator.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.mixture import Mixture, fit_mixture
from pymc_bma.engine.mode_search.laplace import laplace_mixture, widths_at
from pymc_bma.engine.mode_search.lbfgs import maximise
from pymc_bma.engine.mode_search.valleys import has_valley, share_a_ridge
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.region import Region
from pymc_bma.engine.settings import MissedMass
from pymc_bma.engine.smc.resampling import effective_size, systematic

_DRAWS_PER_MODE = 300  # Importance draws that weigh each suspected mode.
_LEAST_ESS = 20  # With a smaller effective sample, their estimate may be far too low.
_FAR = 8  # In posterior sds. No mode lies this far from its own draws.
_LAPLACE_DIMENSIONS = 200  # In more dimensions, a Hessian says little about a mode's mass.
# Up to this dimension, Hessians can still rank modes at a bearable cost.
_COMPARED_DIMENSIONS = 600


class Missed(NamedTuple):
    """Mass that was not measured, as a log ratio to that which was, and draws from it."""

    log_mass: float
    draws: np.ndarray


def missed_mass(
    region: Region,
    modes: np.ndarray,
    draws: np.ndarray,
    measure_from: Callable[[np.ndarray, bool], Region] | None,
    rng: np.random.Generator,
) -> Missed | None:
    """`draws` come from the user or from an earlier attempt, and may be a sample of some mode.

    `measure_from`, if given, roughly measures the mass that chains find from some starting points.
    Its second argument says whether to be brief.
    """
    if region.elsewhere is not None:
        return Missed(0.0, region.elsewhere)
    modes = modes if region.strays is None else np.r_[modes, region.strays]
    suspects = [_at_modes(region, modes, rng), _among_draws(region, draws, rng)]
    # The chains' own visits beyond the proposal were counted already.
    least = np.log(MissedMass.MASS + 2 * np.mean(region.excess_at_draws > region.reach))
    found = []
    for log_mass, at_most, points in filter(None, suspects):
        if measure_from and log_mass <= least < at_most and _lies_apart(region, points[0]):
            log_mass, points = _measured_apart(region, points, measure_from, rng)
        if log_mass > least:
            found.append(Missed(float(log_mass), region.restored(points, rng)))
    return max(found, key=lambda missed: missed.log_mass, default=None)


class _Suspect(NamedTuple):
    """An estimate of some missed log mass, the most that it could be, and points in it."""

    log_mass: float
    at_most: float
    draws: np.ndarray


def _at_modes(region: Region, modes: np.ndarray, rng: np.random.Generator) -> _Suspect | None:
    target = region.target
    if not len(modes := _unreached(region, modes)):
        return None
    if target.suits_annealing:
        return _in_another_basin(region, modes, rng)
    scale = robust_scale(np.nan_to_num(target.draw(rng, 100)))[1]
    if target.dim > _LAPLACE_DIMENSIONS:
        return _about(region, modes[:1], scale, rng) if _lies_apart(region, modes[0]) else None
    mixture = laplace_mixture(target, modes, scale, MissedMass.MODES)[0]
    even = np.full(len(mixture.means), -np.log(len(mixture.means)))
    shortfall = _shortfall(target.dim, len(target.discrete))
    return _weighed(region, replace(mixture, log_weights=even), shortfall, rng)


def _about(
    region: Region, mode: np.ndarray, scale: np.ndarray, rng: np.random.Generator
) -> _Suspect:
    """A suspect of unknown mass, with normal draws about a mode."""
    noise = rng.standard_normal((MissedMass.DRAWS, region.target.dim))
    return _Suspect(-np.inf, np.inf, mode + widths_at(region.target, mode, scale) * noise)


def _in_another_basin(
    region: Region, modes: np.ndarray, rng: np.random.Generator
) -> _Suspect | None:
    """In many dimensions a mode lies far from its own mass, and Laplace's method is far off.

    So the modes are compared with the one that the optimiser reaches from the draws.
    """
    target, own = region.target, region.draws[:: 1 + len(region.draws) // 3]
    scale = np.ones(target.dim)  # The region's coordinates are whitened.
    ends = maximise(target, np.r_[own, modes[: MissedMass.MODES]], scale, Budget(np.inf))
    own, modes = ends.x[: len(own)], ends.x[len(own) :]
    if target.dim > _COMPARED_DIMENSIONS:
        # A mode that is a nat lower for each dimension would have to be three times as wide in all.
        lowest = ends.log_density[: len(own)].max() - MissedMass.DEPTH - target.dim
        modes = modes[ends.log_density[len(own) :] > lowest]
    modes = _unreached_of(region, modes[[has_valley(target, mode, own) for mode in modes]])
    if len(modes) and target.dim <= _COMPARED_DIMENSIONS:
        (_, measured), (others, log_mass) = (
            laplace_mixture(target, x, 10 * scale, most) for x, most in ((own, 1), (modes, 3))
        )
        least = min(measured, region.log_evidence) - MissedMass.DEPTH / 3
        order = np.argsort(-others.log_weights)
        modes = others.means[order][others.log_weights[order] + log_mass > least]
    for mode in modes:
        if not share_a_ridge(target, mode, own):
            return _about(region, _out_of_funnels(region, mode, own), 10 * scale, rng)
    return None


def _out_of_funnels(region: Region, mode: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The mode, with typical values for the coordinates that ran off as they did from the draws.

    Where a density is unbounded, as when a noise scale vanishes, every optimiser run ends deep in
    that funnel. Chains would take very long to climb out.
    """
    middle, spread = robust_scale(region.bijector.inverse(region.draws)[0])
    x = region.bijector.inverse(np.r_[mode[None], own])[0]
    offsets = (x - middle) / spread
    ran_off = (offsets.min(axis=0) > _FAR) | (offsets.max(axis=0) < -_FAR)
    return region.bijector.forward(np.where(ran_off, middle, x[:1]))


def _among_draws(region: Region, draws: np.ndarray, rng: np.random.Generator) -> _Suspect | None:
    draws, dim = draws[:: 1 + len(draws) // MissedMass.DRAWS], region.target.dim
    if len(strays := _unreached(region, draws)) < max(MissedMass.LEAST_STRAYS, len(draws) / 50):
        return None
    components = int(np.clip(len(strays) // (10 * dim), 1, 4))
    mixture = fit_mixture(strays, region.target.discrete, components, rng)
    weighed = _weighed(region, mixture, np.inf, rng)
    is_sure = weighed is not None and weighed.at_most < np.inf
    return (
        weighed if is_sure else _Suspect(weighed.log_mass if weighed else -np.inf, np.inf, strays)
    )


def _measured_apart(
    region: Region,
    draws: np.ndarray,
    measure_from: Callable[[np.ndarray, bool], Region],
    rng: np.random.Generator,
) -> tuple[float, np.ndarray]:
    """The log mass and draws of a suspect, from chains started there.

    Some may return to the known mode, so only their share beyond the proposal counts.
    """
    starts = region.restored(draws, rng)
    # Chains leave a light mode slowly. If half have left in a brief run, a long one is needless.
    for is_brief in (True, False):
        own = measure_from(starts, is_brief)
        draws = region.mapped(own.restored(own.draws, rng))
        beyond = region.excess(draws) > region.reach
        if not own.rise or beyond.mean() < 0.5:
            break
    return own.log_evidence + np.log(beyond.mean()) - region.log_evidence, draws[beyond]


def _unreached(region: Region, x: np.ndarray) -> np.ndarray:
    """Those of the points that might matter and lie beyond the proposal, the highest first."""
    return _unreached_of(region, region.mapped(x)) if len(x) else x


def _unreached_of(region: Region, x: np.ndarray) -> np.ndarray:
    log_densities = region.target.at(x).log_density()
    lowest = np.median(region.log_density) - MissedMass.DEPTH - 3 * region.target.dim
    kept = (log_densities > lowest) & (region.excess(x, log_densities) > region.reach)
    return x[kept][np.argsort(-log_densities[kept])]


def _lies_apart(region: Region, point: np.ndarray) -> bool:
    return has_valley(region.target, point, region.draws[:: 1 + len(region.draws) // 4])


def _weighed(
    region: Region, proposal: Mixture, shortfall: float, rng: np.random.Generator
) -> _Suspect | None:
    """The mass beyond the region's reach. If the weights are uneven it may be `shortfall` more."""
    drawn = region.target.at(proposal.draw(rng, _DRAWS_PER_MODE * len(proposal.means)))
    logs = drawn.log_density() - proposal.log_density(drawn.x) - region.log_evidence
    beyond = region.excess(drawn.x, drawn.log_density()) > region.reach
    logs = np.where(beyond & ~np.isnan(logs), logs, -np.inf)
    if np.isfinite(logs).sum() < 2:
        return None
    # The largest weight is cut to the second, so that one lucky draw raises no alarm.
    top = np.sort(logs)[-2]
    weights = np.exp(np.minimum(logs - top, 0))
    size = effective_size(weights)
    # A few distinct points would be no start for chains, so uneven weights are flattened.
    chances = weights if size >= _LEAST_ESS else logs >= np.sort(logs)[-len(logs) // 5]
    chosen = systematic(chances * np.isfinite(logs), MissedMass.DRAWS, rng)
    log_mass, is_sure = (
        top + np.log(weights.mean()),
        size >= _LEAST_ESS and not len(region.target.discrete),
    )
    return _Suspect(
        log_mass, log_mass + (0 if is_sure else shortfall), drawn.x[rng.permutation(chosen)]
    )


def _shortfall(dim: int, integers: int) -> float:
    """How many nats too low importance sampling about one mode may come out."""
    return max(dim - 10, 0) / 4 + 3 * integers
