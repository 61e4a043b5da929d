"""A second search for modes, by climbing from many starts.

Tempering finds a mode by its mass at middling temperatures, which for a narrow one may be next
to nothing. Climbing finds it by the size of its basin.
"""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.measuring import Measurement
from pymc_bma.engine.mixture import Mixture, fit_mixture
from pymc_bma.engine.moments import robust_scale, safe_cholesky
from pymc_bma.engine.smc.moves import curvature_at, gradient_at
from pymc_bma.engine.smc.resampling import systematic
from pymc_bma.engine.target import Particles, Target

_MOST_DIMENSIONS = 30
_CLIMBS = 40
_BEYOND = 3.0
"""Where the posterior is this many nats above the reference, the reference does not reach."""


class Missed(NamedTuple):
    """Posterior mass that was not measured, relative to that which was, and draws from it."""

    mass: float
    draws: np.ndarray


def scout(target: Target, effort: int, rng: np.random.Generator) -> np.ndarray:
    """The ends of the climbs, or no points if the target cannot be climbed."""
    if not target.has_gradient or len(target.discrete) or target.dim > _MOST_DIMENSIONS:
        return np.empty((0, target.dim))
    allowance = 4**effort / (2 * target.work)
    count = np.clip(2e7 * allowance, 100, 30_000 * 4**effort)
    x = target.draw(rng, int(count * (16 / 2**effort if target.may_hide_modes else 1)))
    starts, gradients = _sloped(target, x)
    usable = np.flatnonzero(np.isfinite(starts.log_likelihood))
    if len(usable) < 12:
        return np.empty((0, target.dim))
    scale = robust_scale(x[usable])[1]
    # A narrow mode shows from afar as a steep slope, and from nearby as a high density.
    steepness = np.abs(gradients[usable] * scale).max(axis=1)
    each = int(np.clip(2e7 * allowance / _CLIMBS / (1 + target.dim / 10), 4, 80 * 4**effort))
    orders = (
        usable,
        usable[np.argsort(-steepness)],
        usable[np.argsort(-starts.log_likelihood[usable])],
    )
    chosen = rng.permutation(np.unique([order[:each] for order in orders]))
    return _climb(target, starts.rows(chosen), gradients[chosen], scale)


def _sloped(target: Target, x: np.ndarray) -> tuple[Particles, np.ndarray]:
    particles, gradients = gradient_at(target, x, 1.0)
    return Particles.checked(*particles), gradients


def _climb(target: Target, start: Particles, slope: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """BFGS for all starts at once, in units of `scale`. A failed step is tried again, shorter."""
    x, height, slope = start.x, start.log_density(), slope * scale
    length = np.linalg.norm(slope, axis=1) + 1e-300
    inverse = np.eye(target.dim) * (0.1 / length)[:, None, None]
    fraction = np.ones(len(x))
    for _ in range(_CLIMBS):
        step = np.einsum("nij,nj->ni", inverse, slope)
        if not (np.einsum("ni,ni->n", step, slope) > 0.02).any():
            break
        step *= np.minimum(fraction, 2 / np.abs(step).max(axis=1))[:, None]
        new, new_slope = _sloped(target, x + step * scale)
        new_slope = new_slope * scale
        better = new.log_density() > height
        change = slope - new_slope
        curvature = np.einsum("ni,ni->n", step, change)
        curved = np.flatnonzero(better & (curvature > 0))
        inverse[curved] = _updated(inverse[curved], step[curved], change[curved], curvature[curved])
        inverse[better & ~(curvature > 0)] *= 3
        x, slope = np.where(better[:, None], new.x, x), np.where(better[:, None], new_slope, slope)
        height = np.maximum(height, new.log_density())
        fraction = np.where(better, np.minimum(4 * fraction, 1), fraction / 5)
    return x


def _updated(
    inverse: np.ndarray, step: np.ndarray, change: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    step, rho = step[..., None], 1 / curvature[:, None, None]
    turned = inverse @ change[..., None]
    half = rho * (step * (1 + rho * (change[:, None] @ turned)) / 2 - turned) * step.mT
    return inverse + half + half.mT


def missed_mass(
    target: Target,
    peaks: np.ndarray,
    guide: np.ndarray,
    measurement: Measurement,
    rng: np.random.Generator,
) -> Missed | None:
    """Weigh, by importance sampling, the peaks and guiding points that the reference misses."""
    level = measurement.bridge.log_evidence
    proposals = [_around_peaks(target, _unreached(target, peaks, measurement), measurement)]
    if len(strays := _unreached(target, guide, measurement)) >= max(10, len(guide) / 50):
        components = int(np.clip(len(strays) // (10 * target.dim), 1, 4))
        proposals.append(fit_mixture(strays, target.discrete, components, rng))
    for proposal in filter(None, proposals):
        drawn = target.at(proposal.draw(rng, 300 * len(proposal.means)))
        beyond = measurement.proposal.log_weights(drawn.x, drawn.log_density()) > level + _BEYOND
        logs = drawn.log_density() - proposal.log_density(drawn.x) - level
        logs = np.where(beyond & ~np.isnan(logs), logs, -np.inf)
        weights = np.exp(logs - logs.max())
        # The largest weight is left out, so that one lucky draw raises no alarm.
        mass = np.exp(logs.max()) * (weights.sum() - 1) / len(weights)
        if mass > 0.004 + 2 * np.mean(measurement.posterior_weights > level + _BEYOND):
            return Missed(float(mass), drawn.x[rng.permutation(systematic(weights, 1000, rng))])
    return None


def _unreached(target: Target, x: np.ndarray, measurement: Measurement) -> np.ndarray:
    """Those of the points that might matter and lie beyond the reference, the highest first."""
    if not len(x):
        return x
    heights = target.at(x).log_density()
    plausible = heights > np.median(measurement.log_density) - 30 - 3 * target.dim
    level = measurement.bridge.log_evidence
    kept = plausible & (measurement.proposal.log_weights(x, heights) > level + _BEYOND)
    return x[kept][np.argsort(-heights[kept])]


def _around_peaks(target: Target, peaks: np.ndarray, measurement: Measurement) -> Mixture | None:
    means: list[np.ndarray] = []
    roots = []
    while len(peaks) and len(means) < 12:
        means.append(peaks[0])
        roots.append(_laplace_root(target, peaks[0], robust_scale(measurement.draws)[1]))
        local = Mixture.of(means[-1][None], roots[-1][None], 5.0)
        peaks = peaks[1:][local.distances(peaks[1:])[0] > 9 + 2 * target.dim]
    return Mixture.of(np.array(means), np.array(roots), 5.0) if means else None


def _laplace_root(target: Target, peak: np.ndarray, scale: np.ndarray) -> np.ndarray:
    # The peak may be far narrower than the scale.
    curvature = curvature_at(target, peak, np.arange(target.dim), 1e-4 * scale, 1.0) / 1e-8
    values, vectors = np.linalg.eigh(curvature)
    return scale[:, None] * safe_cholesky(vectors / np.maximum(np.abs(values), 1e-6) @ vectors.T)
