"""From rough posterior particles to an evidence with a stated error."""

from typing import NamedTuple

import numpy as np

from pymc_bma.smc import moves
from pymc_bma.smc.bridge import Bridge, bridge
from pymc_bma.smc.chains import Context, Trace, advance, reference_weights, sweep_work
from pymc_bma.smc.reference import Candidate, Reference, fit_reference
from pymc_bma.smc.target import Particles, Target

_MOST_STORED = 2e7
"""Entries of the states that one reference is fitted to."""


class Learned(NamedTuple):
    """A reference, and the last trace of chains whose states never entered its fit."""

    reference: Reference
    variance: float
    trace: Trace


class Measurement(NamedTuple):
    bridge: Bridge
    posterior_weights: np.ndarray
    reference_weights: np.ndarray
    draws: np.ndarray  # (draws, dim), each chain's states together


def learn(
    target: Target,
    learners: Particles,
    witnesses: Particles,
    tolerance: float,
    budget: float,
    rng: np.random.Generator,
    context: Context,
) -> Learned:
    """Refit a reference to the learners' states while that is cheaper than measuring with it."""
    split = len(learners.x)
    best = fit_reference(target, learners.x, witnesses.x, witnesses.log_density(), rng, plain=True)
    x, step = np.concatenate([learners.x, witnesses.x]), moves.first_step(target.dim)
    sweeps = int(np.clip(np.ceil((500 + 8 * target.dim) / split), 3, 24))
    spent, previous = 0.0, None
    for round_ in range(12):
        kept = int(np.clip(_MOST_STORED / x.size, 1, sweeps))
        trace = advance(best.reference, x, step, sweeps + 1, kept, rng, context, adapt=True)
        x, step = trace.x[-1], trace.step
        train, test = (part.reshape(-1, target.dim) for part in np.split(trace.x, [split], axis=1))
        stride = max(1, len(test) // 2000)
        test_log_density = trace.log_density[:, split:].ravel()
        best = fit_reference(target, train, test[::stride], test_log_density[::stride], rng)

        per_sweep = sweep_work(best.reference, trace)
        cost = (
            len(x) * sweeps * per_sweep + (5e6 + 300 * sweeps * target.overhead / 50) / target.work
        )
        spent += cost
        drifting = _is_drifting(trace.log_density)
        stalled = previous is not None and best.variance > 0.85 * previous.variance and round_ > 1
        cheap = _points_needed(best, tolerance) * per_sweep < 4 * cost
        if spent * target.work > budget / 3 or (not drifting and (cheap or stalled)):
            break
        previous, sweeps = best, sweeps if drifting and round_ % 2 == 0 else 2 * sweeps
    arrays = (array[:, split:] for array in trace[:3])
    return Learned(best.reference, best.variance, Trace(*arrays, step, trace.acceptance))


def _is_drifting(log_density: np.ndarray) -> bool:
    change = log_density[-1] - log_density[0]
    return abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)) + 0.05


def _points_needed(candidate: Candidate, tolerance: float) -> float:
    """Of each kind, for a bridge whose log weights are normal."""
    variance = min(candidate.variance, 200)
    return 2 * (np.exp(variance / 8) * np.sqrt(1 + variance / 3.5) - 1) / tolerance**2


def measure(
    learned: Learned,
    draws: int,
    tolerance: float,
    budget: float,
    rng: np.random.Generator,
    context: Context,
) -> Measurement:
    """The run that gives the posterior draws is the pilot, and sets the size of what follows."""
    reference, trace = learned.reference, learned.trace
    chains = trace.x.shape[1]
    kept = -(-draws // chains)
    trace = advance(reference, trace.x[-1], trace.step, 2, 1, rng, context, adapt=True)
    per_sweep = sweep_work(reference, trace)
    # Rejected proposals repeat a state, so keep only every few sweeps.
    sweeps = max(kept * (1 if trace.acceptance > 0.6 else 2), 8)
    fresh = chains * float(np.clip(5 * learned.variance, 0.25, 1.5 * per_sweep))
    affordable = budget / (reference.target.work * (chains * per_sweep + fresh))
    posterior, independent, longest = np.empty((0, chains)), np.empty(0), trace
    while True:
        trace = advance(reference, trace.x[-1], trace.step, sweeps, kept, rng, context)
        longest = trace if sweeps >= len(posterior) else longest
        posterior = np.concatenate([posterior, trace.log_weights])
        more = reference_weights(reference, max(int(fresh * sweeps), 500), rng, context)
        independent = np.concatenate([independent, more])
        result = bridge(posterior, independent)
        # Aiming below the tolerance makes the first batch after the pilot nearly always the last.
        wanted = len(posterior) * min(result.mcse / (0.9 * tolerance), 1e3) ** 2
        sweeps = int(min(wanted, affordable, 30 * len(posterior))) - len(posterior)
        if result.mcse <= tolerance or sweeps < 1:
            break
    states = longest.x.transpose(1, 0, 2).reshape(-1, reference.target.dim)
    chosen = np.linspace(0, len(states) - 1, draws).round().astype(int)
    return Measurement(result, posterior, independent, states[chosen])
