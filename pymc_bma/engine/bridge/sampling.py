"""Bridge sampling of the region that Markov chains reach from some starting points."""

from dataclasses import replace

import numpy as np

from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.adaptation import Adapted, adapt_proposal
from pymc_bma.engine.bridge.chains import advance, proposal_weights, sweep_work
from pymc_bma.engine.bridge.production import Measurement, measure
from pymc_bma.engine.budget import metered
from pymc_bma.engine.region import Assignment, Region
from pymc_bma.engine.reparam.bijector import Bijector, transformed
from pymc_bma.engine.settings import Moves, Work
from pymc_bma.engine.symmetry.fundamental_domain import FundamentalDomain
from pymc_bma.engine.target import Target

_WARM_UP = 3  # Sweeps that tune the step size to the final proposal.
_LEAST_SWEEPS = 8  # So that early and late sweeps can be compared.
_FRESH_PER_VARIANCE = 5  # Proposal draws per chain state, per unit of variance of the log weights.
_LEAST_FRESH = 0.25  # The fewest proposal draws per chain state.
_LEAST_DRAWS = 500  # The fewest proposal draws in one batch.


def sample_by_bridge(
    target: Target,
    domain: FundamentalDomain,
    bijector: Bijector,
    groups: list[np.ndarray],
    guide: np.ndarray,
    assignment: Assignment,
) -> Region:
    """Start a chain at each point of the `groups`, of which each tempering run gives one.

    The `guide` holds further points of the target, which only help to shape the proposal.
    """
    rng, context = assignment.rng, assignment.context
    target = transformed(domain.restricted(target), bijector)
    # Particles with a common ancestor are adjacent, so splitting by position keeps the training and
    # held-out chains nearly independent.
    halves = [np.array_split(bijector.forward(domain.canonical(x)), 2) for x in groups]
    training, held_out = (np.concatenate(side) for side in zip(*halves))
    if len(guide):
        guide = guide[rng.integers(len(guide), size=len(training) // 2)]
        guide = bijector.forward(domain.canonical(guide))
        training = np.concatenate([training, guide[np.isfinite(target.at(guide).log_likelihood)]])
    context.report("fitting the proposal", 0.5)
    allowance = assignment.allowance(Work.ADAPTING_SHARE)
    adapted = adapt_proposal(target, training, held_out, allowance, assignment)
    context.report("bridge sampling", 0.7)
    found, draws, log_density = _measured(adapted, assignment)
    log_evidence = float(found.bridge.log_evidence)
    mcse = float(np.hypot(found.bridge.mcse, adapted.uncovered))
    return Region(
        *(log_evidence, mcse, target, domain, bijector, adapted.proposal, adapted.proposal),
        *(draws, log_density, found.posterior_weights - log_evidence),
        (diagnostics.still_rising(adapted.rise, mcse), *found.problems(len(groups))),
        adapted.rise,
    )


def _measured(
    adapted: Adapted, assignment: Assignment
) -> tuple[Measurement, np.ndarray, np.ndarray]:
    """The bridge, and draws with their log densities. Each chain's draws are adjacent."""
    draws, rng, context = assignment.draws, assignment.rng, assignment.context
    counted, budget = metered(adapted.proposal.target, assignment.allowance(Work.MEASURING_SHARE))
    proposal, chains = replace(adapted.proposal, target=counted), len(adapted.x)
    kept = -(-draws // chains)
    traces = [advance(proposal, adapted.x, adapted.step, _WARM_UP, 1, rng, context, adapt=True)]
    # Rejected proposals repeat a state, so then only every other sweep is kept.
    first = max(kept * (1 if traces[0].acceptance > Moves.FAIR else 2), _LEAST_SWEEPS)
    most = min(sweep_work(proposal, traces[0]), budget.total / (2 * chains * first * counted.work))
    fresh = min(max(_FRESH_PER_VARIANCE * adapted.variance, _LEAST_FRESH), most)

    def weigh(sweeps: int) -> tuple[np.ndarray, np.ndarray]:
        traces.append(
            advance(proposal, traces[-1].x[-1], traces[-1].step, sweeps, kept, rng, context)
        )
        count = max(int(fresh * chains * sweeps), _LEAST_DRAWS)
        return traces[-1].log_weights, proposal_weights(proposal, count, rng, context)

    found = measure(weigh, first, budget, assignment)
    longest = max(traces, key=lambda trace: len(trace.log_weights))
    states = longest.x.transpose(1, 0, 2).reshape(-1, counted.dim)
    chosen = np.linspace(0, len(states) - 1, draws).round().astype(int)
    return found, states[chosen], longest.log_density.T.ravel()[chosen]
