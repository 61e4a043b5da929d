"""Many short Markov chains on the posterior, guided by a reference."""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.proposal import Proposal
from pymc_bma.engine.context import Context
from pymc_bma.engine.settings import Chains, Work
from pymc_bma.engine.smc import moves
from pymc_bma.engine.target import Particles


class Trace(NamedTuple):
    """What the chains saw. The last of the kept sweeps is their present state."""

    log_weights: np.ndarray  # (sweeps, chains): log of target over reference
    x: np.ndarray  # (kept, chains, dim)
    log_density: np.ndarray  # (kept, chains)
    step: float
    acceptance: float  # of proposals from the reference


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
) -> Trace:
    """Run a chain from each of the points `x`, keeping evenly spaced sweeps."""
    lanes = np.array_split(x, proposal.target.lanes(len(x)))
    pool = proposal.mixture.draw(rng, 256)
    marks = set(np.linspace(sweeps - 1, 0, min(kept, sweeps), endpoint=False).astype(int))
    if kept >= sweeps:
        marks = set(range(sweeps))

    def lane(task: tuple[np.ndarray, np.random.Generator]) -> Trace:
        return _run(proposal, task[0], step, sweeps, marks, pool, task[1], context, adapt)

    traces = context.over(lane, list(zip(lanes, rng.spawn(len(lanes)))), threaded=len(lanes) > 1)
    *arrays, steps, rates = zip(*traces)
    log_weights, states, log_density = (np.concatenate(parts, axis=1) for parts in arrays)
    return Trace(log_weights, states, log_density, float(np.median(steps)), float(np.mean(rates)))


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
) -> Trace:
    target, mixture = proposal.target, proposal.mixture
    particles: Particles = target.at(proposal.forward(x))
    continuous = np.arange(target.dim)[target.continuous]
    roots = mixture.roots_of(continuous)
    spans = np.ptp(np.rint(pool[:, target.discrete]), axis=0)
    log_weights, states, log_density, rates = [], [], [], []
    for sweep in range(sweeps):
        particles, rate = moves.independent(target, particles, 1.0, [mixture], rng)
        rates.append(rate)
        # Local moves find what the reference lacks. A close reference needs fewer of them.
        if sweep % (4 if rates[0] > 0.7 else 2 if rates[0] > 0.5 else 1) == 0:
            for _ in range(min(len(target.discrete), 2 if rates[0] > 0.5 else 32)):
                particles = moves.one_integer(target, particles, 1.0, spans, rng).particles
            if target.has_gradient:
                gradient = moves.gradient_at(target, particles.x, 1.0)[1]
                metric = moves.local_metric(mixture, roots, particles.x, rng)
                (particles, rate), _ = moves.hamiltonian(
                    target, particles, gradient, 1.0, metric, step, rng
                )
                # Leaving a component's reach is a rejection that no step size would avoid.
                step = moves.adapted(step, rate + 0.15 * (len(roots) > 1)) if adapt else step
            else:
                for _ in range(1 if rates[0] > 0.5 else min(1 + target.dim // 4, 8)):
                    particles = moves.differential(target, particles, 1.0, pool, rng).particles
                    if len(continuous):
                        metric = moves.local_metric(mixture, roots, particles.x, rng)
                        particles = moves.walk(target, particles, metric, rng).particles
        log_weights.append(particles.log_density() - mixture.log_density(particles.x))
        if sweep in marks:
            restored, log_jacobian = proposal.inverse(particles.x)
            states.append(restored)
            log_density.append(particles.log_density() - log_jacobian)
        target.charge(len(x) * Chains.DENSITIES_PER_SWEEP * Work.of_mixture(len(roots), target.dim))
        context.stop_if_cancelled()
    arrays = np.array(log_weights), np.array(states), np.array(log_density)
    return Trace(*arrays, step, float(np.mean(rates)))


def sweep_work(proposal: Proposal, trace: Trace) -> float:
    """Counted work of one sweep of one chain, in units of one evaluation."""
    target = proposal.target
    local = (
        2.5 * (1 + moves.leapfrogs(trace.step)) if target.gradient else min(2 + target.dim / 2, 16)
    )
    local += min(len(target.discrete), 32)
    return 1.5 + local / (4 if trace.acceptance > 0.7 else 2 if trace.acceptance > 0.5 else 1)


def proposal_weights(
    proposal: Proposal, count: int, rng: np.random.Generator, context: Context
) -> np.ndarray:
    """Log weights of independent draws from the reference."""
    target, mixture = proposal.target, proposal.mixture
    size = int(np.clip(min(2**17 / target.dim, 2e7 / target.cost), 64, 4096))
    sizes = [min(size, count - start) for start in range(0, count, size)]

    def batch(task: tuple[int, np.random.Generator]) -> np.ndarray:
        context.stop_if_cancelled()
        u = mixture.draw(task[1], task[0])
        return np.nan_to_num(
            target.at(u).log_density() - mixture.log_density(u), nan=-np.inf, neginf=-np.inf
        )

    tasks = list(zip(sizes, rng.spawn(len(sizes))))
    return np.concatenate(
        context.over(batch, tasks, threaded=target.threadsafe and size * target.work > 1e7)
    )
