"""From rough posterior particles to an evidence with a stated error."""

from typing import NamedTuple

import numpy as np

from pymc_bma.smc import moves
from pymc_bma.smc.bridge import Bridge, bridge
from pymc_bma.smc.chains import Context, advance, reference_weights, sweep_work
from pymc_bma.smc.moments import robust_scale
from pymc_bma.smc.reference import Candidate, Reference, fit_reference
from pymc_bma.smc.target import Target

_MOST_STORED = 2e7
"""Entries of the states that one reference is fitted to."""


class Learned(NamedTuple):
    """A reference, and the states of chains that were held out of its fit."""

    reference: Reference
    variance: float
    x: np.ndarray
    step: float


class Measurement(NamedTuple):
    reference: Reference
    bridge: Bridge
    posterior_weights: np.ndarray
    reference_weights: np.ndarray
    draws: np.ndarray  # (draws, dim), each chain's states together
    log_density: np.ndarray  # of the draws


def learn(
    target: Target,
    learners: np.ndarray,
    witnesses: np.ndarray,
    tolerance: float,
    budget: float,
    rng: np.random.Generator,
    context: Context,
) -> Learned:
    """Refit a reference to the learners' states while that is cheaper than measuring with it."""
    split, step = len(learners), moves.first_step(target.dim)
    best = fit_reference(target, learners, witnesses, target.at(witnesses).log_density(), rng)
    x, seen = np.concatenate([learners, witnesses]), learners[None]
    sweeps, spent, previous = (
        int(np.clip(np.ceil((500 + 8 * target.dim) / split), 3, 24)),
        0.0,
        best,
    )
    for round_ in range(16):
        kept = int(np.clip(_MOST_STORED / x.size, 1, sweeps))
        trace = advance(best.reference, x, step, sweeps + 1, kept, rng, context, adapt=True)
        x, step = trace.x[-1].copy(), trace.step
        drifting = _is_drifting(trace.log_density)
        recent = slice(len(trace.x) // 3 if drifting else 0, None)
        seen = np.concatenate([seen[:0] if drifting else seen[-kept:], trace.x[recent, :split]])
        test = trace.x[recent, split:].reshape(-1, target.dim)
        stride = max(1, len(test) // 1500)
        test_log_density = trace.log_density[recent, split:].ravel()[::stride]
        train = seen.transpose(1, 0, 2).reshape(-1, target.dim)
        best = fit_reference(target, train, test[::stride], test_log_density, rng)

        # A witness in a place that no learner has seen is stuck there, until one is sent along.
        weights = best.reference.log_weights(x[split:], trace.log_density[-1, split:])
        middle, spread = robust_scale(weights[:, None])
        stuck = np.flatnonzero(weights > middle + 4 + 3 * spread)[: split // 8]
        x[rng.choice(split, 2 * len(stuck), replace=False)] = np.tile(x[split + stuck], (2, 1))

        per_sweep = sweep_work(best.reference, trace)
        cost = len(x) * sweeps * per_sweep + (2e7 + 10 * sweeps * target.overhead) / target.work
        spent += cost * target.work
        settled = not drifting and (len(stuck) <= 0.002 * len(weights) or round_ >= 3)
        stalled = round_ > 1 and best.variance > 0.85 * previous.variance
        needed = _points_needed(best, tolerance) * per_sweep
        if spent > budget or (settled and needed < (16 if stalled else 4) * cost):
            break
        previous, sweeps = best, sweeps if not settled and round_ % 2 == 0 else 2 * sweeps
    return Learned(best.reference, best.variance, x[split:], step)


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
    reference, chains = learned.reference, len(learned.x)
    kept = -(-draws // chains)
    trace = advance(reference, learned.x, learned.step, 3, 1, rng, context, adapt=True)
    per_sweep = sweep_work(reference, trace)
    # Rejected proposals repeat a state, so keep only every other sweep.
    sweeps = max(kept * (1 if trace.acceptance > 0.5 else 2), 8)
    fresh = chains * float(np.clip(5 * learned.variance, 0.25, per_sweep))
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
        wanted = len(posterior) * min(result.mcse / (0.85 * tolerance), 1e3) ** 2
        sweeps = int(min(wanted, affordable, 10 * len(posterior))) - len(posterior)
        hopeless = result.mcse * np.sqrt(len(posterior) / affordable) > max(0.3, tolerance)
        if result.mcse <= tolerance or sweeps < 1 or hopeless:
            break
    states = longest.x.transpose(1, 0, 2).reshape(-1, reference.target.dim)
    chosen = np.linspace(0, len(states) - 1, draws).round().astype(int)
    log_density = longest.log_density.T.ravel()[chosen]
    return Measurement(reference, result, posterior, independent, states[chosen], log_density)
