"""Adaptively tempered SMC (Del Moral, Doucet and Jasra 2006)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.mixture import fit_mixture
from pymc_bma.engine.moments import covariance_root, robust_scale
from pymc_bma.engine.smc import moves
from pymc_bma.engine.smc.resampling import effective_size, next_temperature_step, systematic
from pymc_bma.engine.target import Particles, Target

_ESS_FRACTION = 0.4
_MOST_STAGES = 2000
_SEARCH_WORK = 1e9


class NoSupport(Exception):
    """No point with a positive density was found."""


class Stage(NamedTuple):
    beta: float
    ess: float
    acceptance: float
    log_increment: float


class Run(NamedTuple):
    """`particles` are equally weighted, and those with a recent common ancestor are adjacent."""

    particles: Particles
    stages: tuple[Stage, ...]

    @property
    def log_evidence(self) -> float:
        return sum(stage.log_increment for stage in self.stages)


def temper(
    target: Target,
    count: int,
    effort: int,
    rng: np.random.Generator,
    pulse: Callable[[float], None],
) -> Run:
    """Carry particles from `exp(base)` to `beta = 1`. `pulse` hears each stage's `beta`."""
    particles, log_share = _start(target, count, rng)
    beta, step = 0.0, moves.first_step(target.dim)
    stages: list[Stage] = []
    while beta < 1:
        # Running out of stages ends in one leap, whose poor result the checks then catch.
        rise = (
            next_temperature_step(particles.log_likelihood, 1 - beta, _ESS_FRACTION)
            if len(stages) < _MOST_STAGES
            else 1 - beta
        )
        beta = 1.0 if rise == 1 - beta else beta + rise
        top = particles.log_likelihood.max()
        weights = np.exp(rise * (particles.log_likelihood - top))
        increment = rise * top + np.log(weights.mean()) + (0.0 if stages else log_share)
        particles = particles.rows(systematic(weights, count, rng))
        particles, step, acceptance = _rejuvenate(target, particles, beta, step, effort, rng)
        stages.append(Stage(beta, effective_size(weights) / len(weights), acceptance, increment))
        pulse(beta)
    return Run(particles, tuple(stages))


def _start(target: Target, count: int, rng: np.random.Generator) -> tuple[Particles, float]:
    """Points of positive density, and the log of their share of the draws, if that is known."""
    found: list[Particles] = []
    tried, batch = 0, count
    limit = max(20 * count, min(_SEARCH_WORK / target.work, 1e6) / 4)
    while sum(len(part.x) for part in found) < count // 2 and tried < limit:
        drawn = target.at(target.draw(rng, batch))
        found.append(drawn.rows(np.isfinite(drawn.log_likelihood)))
        tried, batch = tried + batch, min(4 * batch, 2**22 // target.dim + count)
    particles = Particles.joined(found)
    if len(particles.x) >= count // 2:
        return particles, float(np.log(len(particles.x) / tried))
    return _start_far_out(target, particles, count, rng), np.nan


def _start_far_out(
    target: Target, found: Particles, count: int, rng: np.random.Generator
) -> Particles:
    """Look beyond the draws' reach, then walk back towards the base without leaving the support."""
    draws = target.draw(rng, 2000)
    centre, scale = robust_scale(np.nan_to_num(draws))
    for widening in 2.0 ** np.arange(1, 24):
        if len(found.x) >= count // 2:
            break
        # Some points leave in all coordinates, and some in a few.
        chosen = rng.random(draws.shape) < rng.random((len(draws), 1)) ** 0.5
        noise = rng.standard_normal(draws.shape)
        together = np.abs(noise) * rng.choice([-1, 1], (len(draws), 1))
        noise = np.where(rng.random((len(draws), 1)) < 0.3, together, noise)
        # Under a vague prior the support may instead be a speck near the origin.
        shrunk = draws * np.exp(-rng.uniform(0, 30, (len(draws), 1)))
        wider = np.where(chosen, centre + widening * scale * noise, draws)
        tried = target.at(np.concatenate([wider, shrunk]))
        found = Particles.joined([found, tried.rows(np.isfinite(tried.log_likelihood))])
    # Last, a long look for a narrow window well inside the base.
    batch = 2**17 // target.dim + count
    for _ in range(int(_SEARCH_WORK / target.work / batch)):
        if len(found.x):
            break
        tried = target.at(target.draw(rng, batch))
        found = tried.rows(np.isfinite(tried.log_likelihood))
    if not len(found.x):
        raise NoSupport
    particles, step = found.rows(np.arange(count) % len(found.x)), moves.first_step(target.dim)
    for _ in range(40):
        particles = moves.differential(target, particles, 0.0, draws, rng).particles
        better = np.argsort(-particles.log_prior)[np.arange(count) % (count * 9 // 10)]
        particles, step, _ = _rejuvenate(target, particles.rows(better), 0.0, step, 0, rng)
    return particles


def _rejuvenate(
    target: Target,
    particles: Particles,
    beta: float,
    step: float,
    effort: int,
    rng: np.random.Generator,
) -> tuple[Particles, float, float]:
    """Move the particles until their densities have forgotten their order."""
    count, pool, before = len(particles.x), particles.x, _ranks(particles)
    has_gradient = target.has_gradient
    # Each half moves by what the other has seen. Tuning on itself would inflate the evidence.
    halves = [slice(count // 2), slice(count // 2, None)]
    mixtures = []
    if effort or not has_gradient or len(target.discrete):
        components = min(1 + 3 * effort, 1 + count // (20 * target.dim))
        mixtures = [fit_mixture(pool[h], target.discrete, components, rng) for h in halves[::-1]]
    spans = np.ptp(np.rint(pool[:, target.discrete]), axis=0)
    metric, gradient, rates = None, None, []
    # In many dimensions the particles lag whatever is done, and the measuring pass catches up.
    limits = [0.7 if effort or target.dim <= 30 else 1.1, 0.5]
    for sweep in range((3 if has_gradient else 15) * (1 + effort)):
        if not has_gradient or (not sweep and target.dim <= 30):
            particles, rate = moves.differential(target, particles, beta, pool, rng)
        if mixtures:
            particles, rate = moves.independent(target, particles, beta, mixtures, rng)
        for _ in range(min(len(target.discrete), 32)):
            particles = moves.one_integer(target, particles, beta, spans, rng).particles
        if has_gradient:
            if gradient is None or mixtures:
                gradient = moves.gradient_at(target, particles.x, beta)[1]
            if metric is None:
                x = particles.x[:, target.continuous]
                roots = [covariance_root(x[half], gradient[half]) for half in halves[::-1]]
                metric = moves.Metric(halves, roots)
            (particles, rate), gradient = moves.hamiltonian(
                target, particles, gradient, beta, metric, step, rng
            )
            step = moves.adapted(step, rate)
        rates.append(rate)
        enough = sweep >= effort + (0 if has_gradient else 2)
        if enough and np.all(
            np.vecdot(before, _ranks(particles)) < limits * np.vecdot(before, before)
        ):
            break
    return particles, step, float(np.mean(rates))


def _ranks(particles: Particles) -> np.ndarray:
    values = np.array([particles.log_prior, particles.log_likelihood])
    return values.argsort(kind="stable").argsort() - (len(particles.x) - 1) / 2
