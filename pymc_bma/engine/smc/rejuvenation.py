"""The Markov moves that follow each resampling, and spread out the copies of a particle."""

import numpy as np

from pymc_bma.engine.mixture import fit_mixture
from pymc_bma.engine.moments import covariance_root
from pymc_bma.engine.settings import Moves, Work
from pymc_bma.engine.smc import moves
from pymc_bma.engine.target import Particles, Target

_POINTS_PER_COMPONENT = 20  # Per dimension. With fewer points, a mixture's components are noise.
_FEW_DIMENSIONS = 30  # In more dimensions, random-walk jumps are nearly always rejected.
_HAMILTONIAN_SWEEPS = (1, 3)  # The fewest and the most sweeps at each stage.
_RANDOM_WALK_SWEEPS = (3, 15)  # The fewest and the most sweeps at each stage, without a gradient.
# Moves may stop once the rank correlation of the log priors before and after is below this.
_PRIOR_MEMORY = 0.7
_LIKELIHOOD_MEMORY = 0.5  # The log likelihoods' rank correlation must also be below this.


def rejuvenate(
    target: Target,
    particles: Particles,
    beta: float,
    step: float,
    effort: int,
    rng: np.random.Generator,
    *,
    is_brief: bool = False,
) -> tuple[Particles, float, float]:
    """Move the particles until the ranks of their densities have decorrelated.

    Returns them, the next Hamiltonian step size and the acceptance rate.
    """
    count, pool, before = len(particles.x), particles.x, _ranks(particles)
    has_gradient, is_small = target.has_gradient, target.dim <= _FEW_DIMENSIONS
    # Each half's moves are tuned on the other half, since self-tuning inflates the evidence.
    halves = [slice(count // 2), slice(count // 2, None)]
    mixtures = []
    if effort or not has_gradient or len(target.discrete):
        components = min(1 + 3 * effort, 1 + count // (_POINTS_PER_COMPONENT * target.dim))
        mixtures = [fit_mixture(pool[h], target.discrete, components, rng) for h in halves[::-1]]
        target.charge(2 * Work.of_fitting(count // 2, components, target.dim))
    spans = np.ptp(np.rint(pool[:, target.discrete]), axis=0)
    metric, gradient, rates = None, None, []
    # In many dimensions the particles lag behind the tempered distribution however long they move,
    # so the log prior is not waited for. The estimator's chains make up for that later.
    limits = [_PRIOR_MEMORY if effort or is_small else np.inf, _LIKELIHOOD_MEMORY]
    fewest, most = _HAMILTONIAN_SWEEPS if has_gradient else _RANDOM_WALK_SWEEPS
    most = fewest if is_brief else most
    for sweep in range(most * (1 + effort)):
        if not has_gradient or (not sweep and is_small):
            particles, rate = moves.differential(target, particles, beta, pool, rng)
        if mixtures:
            particles, rate = moves.independent(target, particles, beta, mixtures, rng)
        for _ in range(min(len(target.discrete), Moves.INTEGER_MOVES)):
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
        memory = np.vecdot(before, _ranks(particles)) / np.vecdot(before, before)
        if len(rates) >= fewest + effort and np.all(memory < limits):
            break
    return particles, step, float(np.mean(rates))


def _ranks(particles: Particles) -> np.ndarray:
    values = np.array([particles.log_prior, particles.log_likelihood])
    ranks = np.empty(values.shape)
    ranks[[[0], [1]], values.argsort(kind="stable")] = np.arange(len(particles.x))
    return ranks - (len(particles.x) - 1) / 2
