"""From a fitted reference to an evidence with a stated error."""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.adaptation import Learned
from pymc_bma.engine.bridge.chains import advance, proposal_weights, sweep_work
from pymc_bma.engine.bridge.estimator import Bridge, bridge
from pymc_bma.engine.bridge.proposal import Proposal
from pymc_bma.engine.context import Context


class Measurement(NamedTuple):
    proposal: Proposal
    bridge: Bridge
    posterior_weights: np.ndarray
    proposal_weights: np.ndarray
    draws: np.ndarray  # (draws, dim), each chain's states together
    log_density: np.ndarray  # of the draws


def measure(
    learned: Learned,
    draws: int,
    tolerance: float,
    budget: float,
    rng: np.random.Generator,
    context: Context,
) -> Measurement:
    """The run that gives the posterior draws is the pilot, and sets the size of what follows."""
    proposal, chains = learned.proposal, len(learned.x)
    kept = -(-draws // chains)
    trace = advance(proposal, learned.x, learned.step, 3, 1, rng, context, adapt=True)
    per_sweep = sweep_work(proposal, trace)
    # Rejected proposals repeat a state, so keep only every other sweep.
    sweeps = max(kept * (1 if trace.acceptance > 0.5 else 2), 8)
    fresh = chains * float(np.clip(5 * learned.variance, 0.25, per_sweep))
    affordable = budget / (proposal.target.work * (chains * per_sweep + fresh))
    posterior, independent, longest = np.empty((0, chains)), np.empty(0), trace
    while True:
        trace = advance(proposal, trace.x[-1], trace.step, sweeps, kept, rng, context)
        longest = trace if sweeps >= len(posterior) else longest
        posterior = np.concatenate([posterior, trace.log_weights])
        more = proposal_weights(proposal, max(int(fresh * sweeps), 500), rng, context)
        independent = np.concatenate([independent, more])
        result = bridge(posterior, independent)
        # Aiming below the tolerance makes the first batch after the pilot nearly always the last.
        wanted = len(posterior) * min(result.mcse / (0.85 * tolerance), 1e3) ** 2
        sweeps = int(min(wanted, affordable, 10 * len(posterior))) - len(posterior)
        hopeless = result.mcse * np.sqrt(len(posterior) / affordable) > max(0.3, tolerance)
        if result.mcse <= tolerance or sweeps < 1 or hopeless:
            break
    states = longest.x.transpose(1, 0, 2).reshape(-1, proposal.target.dim)
    chosen = np.linspace(0, len(states) - 1, draws).round().astype(int)
    log_density = longest.log_density.T.ravel()[chosen]
    return Measurement(proposal, result, posterior, independent, states[chosen], log_density)
