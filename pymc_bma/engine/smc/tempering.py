"""Adaptively tempered sequential Monte Carlo (Del Moral, Doucet and Jasra 2006).

Particles follow `prior * likelihood ** beta` from `beta = 0` to 1. Each stage raises `beta` as far
as the effective sample size allows, reweights, resamples, and moves the particles by Markov steps.
The product of the stages' mean weights is a rough estimate of the evidence.
"""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.budget import metered
from pymc_bma.engine.context import Context
from pymc_bma.engine.settings import Tempering, Work
from pymc_bma.engine.smc import moves
from pymc_bma.engine.smc.rejuvenation import rejuvenate
from pymc_bma.engine.smc.resampling import effective_size, next_temperature_step, systematic
from pymc_bma.engine.smc.support import first_particles
from pymc_bma.engine.target import Particles, Target

_ESS_FRACTION = 0.4  # The ESS kept at each stage. The usual half costs more and gains nothing here.
_STAGES = 2000  # The most stages in a run. A vague prior takes hundreds.
_PARTICLES_BEFORE_ANNEALING = 16  # Few, since the Hamiltonian chains have their own warm-up.
_CALLS_PER_BATCH = 3  # A batch may cost this many times the overhead of its call.
_PARTICLES_WITHOUT_GRADIENT = (128, 512)  # More, since a covariance must come from positions alone.
_PARTICLES_PER_DIMENSION = 16  # Needed to estimate such a covariance.


class Stage(NamedTuple):
    beta: float
    ess: float
    acceptance: float
    log_increment: float


class Run(NamedTuple):
    """`particles` are equally weighted, and those with a recent common ancestor are adjacent."""

    particles: Particles
    stages: tuple[Stage, ...]


def particle_count(target: Target, effort: int) -> int:
    if target.suits_annealing:
        return _PARTICLES_BEFORE_ANNEALING * 2**effort
    # While a batch costs no more than the calls that it takes, particles are nearly free.
    free = _CALLS_PER_BATCH * (target.overhead + Work.PER_CALL) / target.work
    count = int(np.clip(free, *Tempering.PARTICLES))
    if target.gradient is None:
        wanted = _PARTICLES_PER_DIMENSION * target.dim
        count = max(count, int(np.clip(wanted, *_PARTICLES_WITHOUT_GRADIENT)))
    return count // 2 * 2 * 4**effort


def temper(
    target: Target,
    count: int,
    effort: int,
    allowance: float,
    rng: np.random.Generator,
    context: Context,
) -> Run:
    """Carry `count` particles from the prior to the posterior."""
    particles, log_share = first_particles(target, count, rng)
    target, budget = metered(target, allowance)
    beta, step = 0.0, moves.first_step(target.dim)
    stages: list[Stage] = []
    while beta < 1:
        context.stop_if_cancelled()
        context.report("tempering", 0.4 * beta)
        # If the budget runs out, beta jumps to one. The checks then catch the poor result.
        rise = 1 - beta
        if budget.left and len(stages) < _STAGES:
            rise = next_temperature_step(particles.log_likelihood, rise, _ESS_FRACTION)
        beta = 1.0 if rise == 1 - beta else beta + rise
        top = particles.log_likelihood.max()
        weights = np.exp(rise * (particles.log_likelihood - top))
        increment = rise * top + np.log(weights.mean()) + (0.0 if stages else log_share)
        particles = particles.rows(systematic(weights, count, rng))
        particles, step, acceptance = rejuvenate(
            target, particles, beta, step, effort, rng, is_brief=target.suits_annealing
        )
        stages.append(Stage(beta, effective_size(weights) / len(weights), acceptance, increment))
    return Run(particles, tuple(stages))
