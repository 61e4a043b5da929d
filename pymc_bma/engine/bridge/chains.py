"""Many short Markov chains on the posterior.

Each sweep tries an independent draw from the proposal (Tierney 1994). Local moves follow, which
find the mass that the proposal lacks; the closer it is, the fewer of them are made.
"""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.context import Context
from pymc_bma.engine.proposal import Proposal
from pymc_bma.engine.settings import Moves, Work
from pymc_bma.engine.smc import moves
from pymc_bma.engine.target import Particles

_GOOD = 0.7  # Above this acceptance rate of the proposal, local moves come every fourth sweep.
_AXIS_MOVES = 2  # Steps along single axes in a sweep, unless the proposal is close.
_DIMENSIONS_PER_WALK = 4  # Without a gradient, a sweep has one random-walk step per this many dims.
_WALKS = 8  # The most such steps.
# The share of trajectories rejected, at any step size, for leaving their component.
_LEAVING_A_COMPONENT = 0.15
_POOL = 256  # Draws from the proposal, whose differences serve as steps.
_INDEPENDENT_WORK = 1.5  # The work of one independence move, in evaluations.
_DENSITIES_PER_SWEEP = 6  # Evaluations of the mixture, which count as work.
_BATCH = (64, 4096)  # The fewest and the most independent draws at once.
_BATCH_ENTRIES = 2**17  # Numbers in one batch, so that it fits in the cache.


class BridgeTrace(NamedTuple):
    """The chains' log weights and kept states. The last kept sweep is their present state."""

    log_weights: np.ndarray  # (sweeps, chains): log of target over proposal
    x: np.ndarray  # (kept, chains, dim)
    log_density: np.ndarray  # (kept, chains)
    step: float
    acceptance: float  # of draws from the proposal


def advance(
    proposal: Proposal,
    x: np.ndarray,
    step: float,
    sweeps: int,
    kept: int,
    rng: np.random.Generator,
    context: Context,
    *,
    adapt: bool = False,
) -> BridgeTrace:
    """Run a chain from each of the points `x`, keeping evenly spaced sweeps."""
    lanes = np.array_split(x, proposal.target.lanes(len(x)))
    pool = proposal.mixture.draw(rng, _POOL)
    marks = set(np.linspace(sweeps - 1, 0, min(kept, sweeps), endpoint=False).astype(int))
    if kept >= sweeps:
        marks = set(range(sweeps))

    def lane(task: tuple[np.ndarray, np.random.Generator]) -> BridgeTrace:
        return _run(proposal, task[0], step, sweeps, marks, pool, task[1], context, adapt)

    traces = context.over(lane, list(zip(lanes, rng.spawn(len(lanes)))), threaded=len(lanes) > 1)
    *arrays, steps, rates = zip(*traces)
    log_weights, states, log_density = (np.concatenate(parts, axis=1) for parts in arrays)
    return BridgeTrace(
        log_weights, states, log_density, float(np.median(steps)), float(np.mean(rates))
    )


def _run(
    proposal: Proposal,
    x: np.ndarray,
    step: float,
    sweeps: int,
    marks: set[int],
    pool: np.ndarray,
    rng: np.random.Generator,
    context: Context,
    adapt: bool,
) -> BridgeTrace:
    target, mixture = proposal.target, proposal.mixture
    particles = target.at(proposal.forward(x))
    # The transport map can overflow at a stray chain, which then restarts at another's state.
    is_finite = np.isfinite(particles.log_density())
    particles = particles.rows(np.where(is_finite, np.arange(len(x)), is_finite.argmax()))
    roots = mixture.roots_of(np.arange(target.dim)[target.continuous])
    log_weights, states, log_density, rates = [], [], [], []
    for sweep in range(sweeps):
        particles, rate = moves.independent(target, particles, 1.0, [mixture], rng)
        rates.append(rate)
        closeness = 0.0 if adapt and proposal.follows_a_ridge else rates[0]
        if sweep % _sweeps_per_local_move(closeness) == 0:
            is_close = closeness > Moves.FAIR
            particles, tuned = _moved_locally(proposal, particles, roots, pool, step, is_close, rng)
            step = tuned if adapt else step
        log_weights.append(particles.log_density() - mixture.log_density(particles.x))
        if sweep in marks:
            restored, log_jacobian = proposal.inverse(particles.x)
            states.append(restored)
            log_density.append(particles.log_density() - log_jacobian)
        target.charge(len(x) * _DENSITIES_PER_SWEEP * proposal.work)
        context.stop_if_cancelled()
    arrays = np.array(log_weights), np.array(states), np.array(log_density)
    return BridgeTrace(*arrays, step, float(np.mean(rates)))


def _sweeps_per_local_move(acceptance: float) -> int:
    return 4 if acceptance > _GOOD else 2 if acceptance > Moves.FAIR else 1


def _random_walks(dim: int) -> int:
    return min(1 + dim // _DIMENSIONS_PER_WALK, _WALKS)


def _moved_locally(
    proposal: Proposal,
    particles: Particles,
    roots: np.ndarray,
    pool: np.ndarray,
    step: float,
    is_close: bool,
    rng: np.random.Generator,
) -> tuple[Particles, float]:
    """The moved particles, and a tuned Hamiltonian step size."""
    target, mixture = proposal.target, proposal.mixture
    spans = np.ptp(np.rint(pool[:, target.discrete]), axis=0)
    for _ in range(min(len(target.discrete), 2 if is_close else Moves.INTEGER_MOVES)):
        particles = moves.one_integer(target, particles, 1.0, spans, rng).particles
    for _ in range(0 if is_close else min(len(target.conditioners), _AXIS_MOVES)):
        particles = moves.one_conditioner(target, particles, pool, rng).particles
    if target.has_gradient:
        gradient = moves.gradient_at(target, particles.x, 1.0)[1]
        metric = moves.local_metric(mixture, roots, particles.x, rng)
        moved, _ = moves.hamiltonian(target, particles, gradient, 1.0, metric, step, rng)
        excused = _LEAVING_A_COMPONENT if len(roots) > 1 else 0.0
        return moved.particles, moves.adapted(step, moved.acceptance + excused)
    for _ in range(1 if is_close else _random_walks(target.dim)):
        particles = moves.differential(target, particles, 1.0, pool, rng).particles
        if len(target.discrete) < target.dim:
            metric = moves.local_metric(mixture, roots, particles.x, rng)
            particles = moves.walk(target, particles, metric, rng).particles
    return particles, step


def sweep_work(proposal: Proposal, trace: BridgeTrace) -> float:
    """Counted work of one sweep of one chain, in units of one evaluation."""
    target = proposal.target
    hamiltonian = Work.PER_GRADIENT * (1 + moves.leapfrogs(trace.step))
    local = hamiltonian if target.gradient else 2 * _random_walks(target.dim)
    local += min(len(target.discrete), Moves.INTEGER_MOVES)
    return _INDEPENDENT_WORK + local / _sweeps_per_local_move(trace.acceptance)


def proposal_weights(
    proposal: Proposal, count: int, rng: np.random.Generator, context: Context
) -> np.ndarray:
    """Log weights of independent draws from the proposal."""
    target, mixture = proposal.target, proposal.mixture
    fitting = min(_BATCH_ENTRIES / target.dim, 2 * Work.THREAD_TASK / target.cost)
    size = int(np.clip(fitting, *_BATCH))
    sizes = [min(size, count - start) for start in range(0, count, size)]

    def batch(task: tuple[int, np.random.Generator]) -> np.ndarray:
        context.stop_if_cancelled()
        u = mixture.draw(task[1], task[0])
        return np.nan_to_num(
            target.at(u).log_density() - mixture.log_density(u), nan=-np.inf, neginf=-np.inf
        )

    tasks = list(zip(sizes, rng.spawn(len(sizes))))
    return np.concatenate(
        context.over(
            batch, tasks, threaded=target.threadsafe and size * target.work > Work.THREAD_TASK
        )
    )
