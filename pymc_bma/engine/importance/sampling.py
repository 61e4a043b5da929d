"""The evidence by importance sampling from an adapted proposal.

The proposal blends a close fit to the pool, wide and heavy-tailed fits that keep the weights
bounded (Hesterberg 1995) and probe beyond the known mass, and Laplace's approximation at every
mode and at the ends of thin ridges. It is refitted while that costs less than it saves. The
estimate uses only the draws made since the last refit, so it is unbiased and its error is that of
a mean.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_bma.engine.budget import metered
from pymc_bma.engine.importance.persistent_sampling import least_size
from pymc_bma.engine.importance.pool import Blend, Pool, resampled
from pymc_bma.engine.mixture import Mixture, fit_mixture, log_sum_exp
from pymc_bma.engine.mode_search.profile_likelihood import ridge_ends
from pymc_bma.engine.moments import safe_cholesky
from pymc_bma.engine.proposal import Proposal, Sampler, fit_proposal
from pymc_bma.engine.region import Assignment
from pymc_bma.engine.settings import Importance, MissedMass, Work
from pymc_bma.engine.smc.resampling import systematic
from pymc_bma.engine.target import Particles, Target

_TEST_SHARE = 0.25  # Of the pool, held out to choose among fits.
_FLATTENING = 2.0  # Tempers the wide fit, so that it lies about two sds of the log density lower.
_AXIS_STRETCH = 4  # In sds, how far each copy of the fit is stretched along its axis.
_WIDE_FREEDOM = 2.5  # The wide fit's degrees of freedom, beyond half the dimension.
# The first mixture weights of the close fit, the wide fit, its stretched copies and the modes.
_FIRST_SHARES = (0.25, 0.15, 0.25, 0.35)
_LEAST_SHARES = (0.1, 0.1, 0.12, 0.03)  # Lower limits on those weights, once they are fitted.
_DRAWS_PER_MODE = 10  # Extra draws in the first batch, for each mode.
_SHARE_STEPS = 10  # Steps of EM that fit the mixture weights.
_FIRST_SAMPLE = 8  # The first batch after a refit has at least this many times `least_size` draws.
_UNREFITTED = 5000  # The first batch, if no refit follows. A rare large weight must show in it.
_STALLED = 0.8  # Refits have stalled if two leave this share of the weights' variance.
_MARGIN = 1.2  # A factor on the draws that seem needed, so that the next batch is usually the last.
_ESS_PER_DRAW = 0.4  # The ESS wanted for each posterior draw, as from a good Markov chain.
_LARGEST_SHARE = 0.0025  # The largest share of the posterior draws that one point may supply.
_UNTRUNCATED = 10  # A weight below this many times the mean is never truncated.
_KEPT_PER_DRAW = 100  # Points that are stored for each posterior draw.
_LARGEST_WEIGHT = 0.7  # No one draw may move the estimate by more tolerances than this.
# Give up only after this many times `least_size` draws per unit of allowed variance.
_PATIENCE = 30
_DENSITIES_PER_DRAW = 6  # Counted work: the pool weighs each draw by every proposal so far.
_FEW_DRAWS = 3  # A stretch of ridge that expects only this many draws often gets none.
_SELDOM = 7  # A stretch whose weights are below this many times the mean counts as sampled.
_RIDGE_DRAWS = 60  # Draws that estimate the mass of each stretch that was not sampled.
_UNEVEN = 2  # A variance of the weights that suggests an unsampled ridge, if it lasts.
_LONG = 30  # Weights count as uneven only after this many times `least_size` draws.


class Limits(NamedTuple):
    """When to give up: above a variance of the weights, or after extending a ridge so often.

    With no `extensions`, ridges are not looked for. Without `refits`, the first proposal must do.
    """

    variance: float
    extensions: int = 0
    refits: bool = True


class ImportanceSample(NamedTuple):
    """Independent draws from one proposal. All weights are kept, but only the first points."""

    proposal: Blend
    x: np.ndarray
    log_weights: np.ndarray
    is_on_a_ridge: bool = False
    tolerance: float = 0.0  # the error that the sampler last aimed for

    @property
    def log_evidence(self) -> float:
        return float(log_sum_exp(self.log_weights) - np.log(len(self.log_weights)))

    @property
    def weights(self) -> np.ndarray:
        """Scaled to a mean of one."""
        return np.nan_to_num(np.exp(self.log_weights - self.log_evidence))

    @property
    def mcse(self) -> float:
        return (
            float(np.sqrt(self.weights.var() / len(self.log_weights)))
            if self.weights.any()
            else np.inf
        )

    def extended(self, x: np.ndarray, log_weights: np.ndarray, draws: int) -> "ImportanceSample":
        kept = np.concatenate([self.x, x])[: _KEPT_PER_DRAW * draws]
        return ImportanceSample(
            self.proposal, kept, np.concatenate([self.log_weights, log_weights])
        )

    def shortfall(self, draws: int, tolerance: float) -> float:
        """The factor by which the sample must grow.

        It must meet the tolerance, have an ESS that suffices for `draws`, and have no dominant
        weight.
        """
        weights = self.weights
        needed = (
            weights.var() / tolerance**2,
            _ESS_PER_DRAW * draws * (1 + weights.var()),
            weights.max() / (_LARGEST_WEIGHT * tolerance),
        )
        return max(needed) / len(weights) if weights.any() else np.inf

    def with_log_densities(
        self, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Posterior draws and their log densities."""
        rows = systematic(self.weights[: len(self.x)], count, rng)
        return self.x[rows], self.log_weights[rows] + self.proposal.log_density(self.x[rows])

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows of `x`. Repeats are adjacent, as in a Markov chain, so that ArviZ's ESS counts them.

        The very largest weights are truncated (Ionides 2008). Otherwise one point far out in a
        tail, repeated dozens of times, could distort the posterior's moments.
        """
        cap = max(_UNTRUNCATED, _LARGEST_SHARE * len(self.x))
        return systematic(np.minimum(self.weights[: len(self.x)], cap), count, rng)


def sample_by_importance(
    target: Target,
    pool: Pool,
    posterior: np.ndarray,
    modes: Mixture | None,
    limits: Limits,
    assignment: Assignment,
) -> ImportanceSample:
    """Adapt and sample, from rough `posterior` points, until the error is met or out of reach."""
    rng, least = assignment.rng, least_size(target.dim)
    target, budget = metered(target, assignment.allowance(Work.MEASURING_SHARE))
    components = Importance.components(target.dim) if limits.refits else 1
    rough = fit_mixture(posterior, target.discrete, components, rng)
    modes = modes or rough
    blend = Blend(
        [Proposal(target, rough, None), _heavy_tailed(rough), _along_axes(posterior), modes],
        np.array(_FIRST_SHARES),
    )
    sample = ImportanceSample(blend, posterior[:0], np.empty(0))
    count, spent = int(Importance.BATCH * least) + _DRAWS_PER_MODE * len(modes.means), 0
    count = count if limits.refits else _UNREFITTED
    known: list[Sampler] = [modes]  # and the ends of ridges, as they are found
    finest = min(assignment.tolerance, Work.USUAL_TOLERANCE)
    variances: list[float] = []  # of the weights, before each refit
    while True:
        assignment.context.stop_if_cancelled()
        new, log_weights = _batch(target, sample.proposal, count, assignment)
        sample, spent = sample.extended(new.x, log_weights, assignment.draws), spent + count
        variance, size = sample.weights.var(), len(sample.log_weights)
        missing = (sample.shortfall(assignment.draws, assignment.tolerance) - 1) * size
        tolerance = assignment.aim(min(missing, spent) * target.work)
        # Uneven weights understate their own error, unless the sample is long.
        tolerance = tolerance if variance <= limits.variance else finest
        missing = (sample.shortfall(assignment.draws, tolerance) - 1) * size
        sample = sample._replace(tolerance=tolerance)
        is_enough = missing <= 0 and (bool(variances) or not limits.refits)
        # If a long sample stays uneven, the end of a ridge is a likely cause.
        is_uneven = variance > _UNEVEN and size > _LONG * least
        looks_further = limits.extensions and (is_enough or is_uneven)
        unseen = _unseen(target, sample, assignment) if looks_further else None
        if unseen and (len(known) > limits.extensions or not budget.left or not limits.refits):
            return sample._replace(is_on_a_ridge=True)
        tried = spent / (_PATIENCE * least)
        is_hopeless = min(missing * finest**2, tried) > limits.variance or not budget.left
        if not unseen and (is_enough or is_hopeless):
            return sample
        if can_refit := limits.refits and len(pool) < Importance.POOL:
            pool = pool.extended(sample.proposal, new)
        if unseen:
            pool, known = pool.extended(*unseen), [*known, unseen[0]]
        pays = _refit_pays([*variances, variance], missing, spent, assignment.draws)
        if unseen or (can_refit and pays):
            variances.append(variance)
            blend = _refitted(target, pool, Blend(known, np.ones(len(known))), rng)
            sample = ImportanceSample(blend, posterior[:0], np.empty(0))
            count = max(spent // 2, _FIRST_SAMPLE * least)
        else:
            count = int(max(min(_MARGIN * missing, 2 * spent, Importance.POOL), least))


def _unseen(
    target: Target, sample: ImportanceSample, assignment: Assignment
) -> tuple[Sampler, Particles] | None:
    """A proposal for the far ends of thin ridges and its draws, if they hold unseen mass."""

    # At this weight, a stretch with the least mass that matters expects only a few draws.
    seldom = max(len(sample.log_weights) * MissedMass.MASS / _FEW_DRAWS, _SELDOM)

    def is_unseen(x: np.ndarray, log_densities: np.ndarray) -> np.ndarray:
        return log_densities - sample.proposal.log_density(x) > sample.log_evidence + np.log(seldom)

    draws, log_densities = sample.with_log_densities(Importance.FITTED_POINTS, assignment.rng)
    ends = ridge_ends(target, draws, log_densities - sample.log_evidence, is_unseen)
    if not ends:
        return None
    new, log_weights = _batch(target, ends, _RIDGE_DRAWS * ends.components, assignment)
    mass = np.exp(log_weights - sample.log_evidence) * is_unseen(new.x, new.log_density())
    return (ends, new) if mass.mean() > MissedMass.MASS else None


def _refit_pays(variances: list[float], missing: float, spent: int, draws: int) -> bool:
    """A refit discards the sample, and at best saves what the weights' variance costs."""
    if len(variances) == 1:
        return True
    recent, before = variances[-2:], variances[:-2]
    has_stalled = len(before) > 1 and min(recent) > _STALLED * min(before)
    return missing - _ESS_PER_DRAW * draws > spent * (4 if has_stalled else 1)


def _batch(
    target: Target, proposal: Sampler, count: int, assignment: Assignment
) -> tuple[Particles, np.ndarray]:
    x, lanes = proposal.draw(assignment.rng, count), target.lanes(count)
    parts = assignment.context.over(target.at, np.array_split(x, lanes), threaded=lanes > 1)
    new = Particles.joined(parts)
    each = _DENSITIES_PER_DRAW * Work.of_mixture(proposal.components, target.dim)
    target.charge(count * each)
    logs = new.log_density() - proposal.log_density(x)
    return new, np.where(np.isfinite(logs), logs, -np.inf)


def _heavy_tailed(mixture: Mixture) -> Mixture:
    return replace(mixture, freedom=_WIDE_FREEDOM + mixture.means.shape[1] / 2)


def _along_axes(x: np.ndarray) -> Mixture:
    """For each coordinate, a component with the points' covariance, stretched along that axis.

    Where a scale nears zero, or any variable its bound, the likelihood levels off, and a thin tail
    runs along that axis.
    """
    dim, covariance = x.shape[1], np.atleast_2d(np.cov(x.T))
    stretches = _AXIS_STRETCH**2 * covariance * np.eye(dim) * np.eye(dim)[:, None]
    means = np.tile(x.mean(axis=0), (dim, 1))
    return _heavy_tailed(Mixture.of(means, safe_cholesky(covariance + stretches), np.inf))


def _refitted(target: Target, pool: Pool, modes: Sampler, rng: np.random.Generator) -> Blend:
    x, log_densities, least = pool.particles.x, pool.particles.log_density(), least_size(target.dim)
    weights, is_test = pool.weights(log_densities), rng.random(len(pool)) < _TEST_SHARE
    train, test = (
        resampled(weights * side, size, Importance.FITTED_POINTS, rng)
        for side, size in ((~is_test, least), (is_test, least // 2))
    )
    # Gradients would sharpen the fit, but cost evaluations.
    close = fit_proposal(
        replace(target, gradient=None), x[train], x[test], log_densities[test], rng
    ).proposal

    # Splines straighten a ridge, so the wider fits use the same transport map.
    frame = close if close.has_splines else replace(close, transport=None)

    # A flattened posterior reaches further along every ridge and into every tail.
    flattened = pool.weights(log_densities / (1 + _FLATTENING / np.sqrt(target.dim)))
    wider = frame.forward(x[resampled(flattened, least, Importance.FITTED_POINTS, rng)])
    components = max(len(close.mixture.means), Importance.components(target.dim))
    wide = fit_mixture(wider, target.discrete, min(components, 1 + len(wider) // least), rng)
    probes = [replace(frame, mixture=one) for one in (_heavy_tailed(wide), _along_axes(wider))]
    parts: list[Sampler] = [close, *probes, modes]

    shares = np.ones(len(parts))
    logs = Blend(parts, shares).log_parts(x[test])
    for _ in range(_SHARE_STEPS):
        memberships = special.softmax(logs + np.log(shares)[:, None], axis=0)
        shares = np.maximum(np.nan_to_num(memberships).mean(axis=1), _LEAST_SHARES)
    return Blend(parts, shares)
