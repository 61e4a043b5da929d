"""Fit the proposal to the posterior, by rounds of sampling and refitting.

Each round advances two sets of chains. The proposal is fitted to the training chains. The held-out
chains score each fit, and go on to the bridge. Fitting and measuring on the same draws would bias
the evidence low (Overstall and Forster 2010).
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.chains import BridgeTrace, advance, proposal_weights, sweep_work
from pymc_bma.engine.bridge.estimator import Bridge, bridge
from pymc_bma.engine.bridge.production import points_needed
from pymc_bma.engine.budget import metered
from pymc_bma.engine.context import Context
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.proposal import Proposal, ScoredProposal, fit_proposal
from pymc_bma.engine.region import Assignment
from pymc_bma.engine.smc import moves
from pymc_bma.engine.target import Particles, Target

_ROUNDS = 30  # The most refits.
_FIRST_STATES = 500  # How many states the training chains visit in the first round.
_STATES_PER_DIMENSION = 8  # Further states in the first round, for each dimension.
_FIRST_SWEEPS = (3, 24)  # The fewest and the most sweeps in the first round.
_STORED_ENTRIES = 1e7  # Numbers kept from one round, which take 80 MB.
_TEST_POINTS = 2000  # Held-out states that score each fit.
_PILOT_DRAWS = 20_000  # The most proposal draws for a round's own estimate of the evidence.
_STUCK = 4  # A chain whose log weight is this far above the others', plus three sds, is stuck.
_STUCK_SHARE = 0.002  # If more of the held-out chains are stuck, another round follows.
_STUCK_ROUNDS = 3  # The most rounds for that reason.
# A training chain whose log weight is this far above the median, plus two sds, has found new mass.
_FRONTIER = 1.5
_FRONTIER_QUANTILE = 0.05  # A chain below this quantile of the log density has found no new mass.
# If a larger share of training chains found new mass, another round follows.
_FRONTIER_SHARE = 0.025
_FRONTIER_ROUNDS = 8  # The most rounds for that reason.
_RIDGE_STATES = 4000  # The fewest states in the last round on a ridge, where chains spread slowly.
_PLAIN_VARIANCE = 0.3  # With less variance of the log weights, one component has missed no tail.
_PLAIN_VARIANCE_PER_DIMENSION = 0.01  # Added to `_PLAIN_VARIANCE` for each dimension.
_RISE = 2.5  # Standard errors by which the evidence must grow to count as rising.
_LOOSE_RISE = 1.3  # Replaces `_RISE` for a loose fit, which is likelier to have missed a tail.
_LEAST_RISE = 0.5  # In tolerances. A smaller rise does not matter.
_LEAST_DRIFT = 0.05  # A smaller drift of the chains' mean log density does not matter.
_STALLED = 0.85  # Refits have stalled if one leaves this share of the variance.
_WORTH_A_ROUND = 4  # Another round pays if measuring would cost this many rounds.
_FITTING_WORK = 2e7  # Counted work of one refit.
_CALLS_PER_SWEEP = 20  # Calls of the density in a sweep, whose overhead counts as work.


class Adapted(NamedTuple):
    """A proposal, the variance of its log weights, and the held-out chains' last states.

    `rise` is by how much the evidence was still growing when the budget ran out, if it was.
    `uncovered` is an allowance, as an error in nats, for tails that an early stop left out.
    """

    proposal: Proposal
    variance: float
    x: np.ndarray
    step: float
    rise: float
    uncovered: float


class _State(NamedTuple):
    """`history` has the training chains' recent states."""

    fit: ScoredProposal
    training: np.ndarray
    held_out: np.ndarray
    history: np.ndarray
    step: float


class _Record(NamedTuple):
    """One round's diagnostics, with work in units of one evaluation.

    `estimate` is None if a single component fits well.
    """

    variance: float
    is_drifting: bool
    stuck_share: float
    frontier_share: float
    is_too_short: bool
    estimate: Bridge | None
    work_per_sweep: float
    work: float


def adapt_proposal(
    target: Target,
    training: np.ndarray,
    held_out: np.ndarray,
    allowance: float,
    assignment: Assignment,
) -> Adapted:
    """Refit until the chains have settled and measuring is cheaper than another round."""
    (counted, budget), rng, context = metered(target, allowance), assignment.rng, assignment.context
    fit = fit_proposal(counted, training, held_out, counted.at(held_out).log_density(), rng)
    state = _State(fit, training, held_out, training[None], moves.first_step(target.dim))
    states = _FIRST_STATES + _STATES_PER_DIMENSION * target.dim
    sweeps = int(np.clip(np.ceil(states / len(training)), *_FIRST_SWEEPS))
    records: list[_Record] = []
    for _ in range(_ROUNDS):
        before = budget.spent
        state, record = _round(counted, state, sweeps, rng, context)
        records.append(record)
        tolerance = assignment.aim(budget.spent - before)
        is_coarse = tolerance > assignment.tolerance
        rise = _rise(records, target.dim, tolerance * (2 if is_coarse else 1))
        measuring = points_needed(record.variance, tolerance) * record.work_per_sweep
        rounds_to_measure = measuring / record.work
        is_done = not rise and _is_done(records, target.dim, rounds_to_measure)
        # The far tails hold only hundredths of a nat, which a coarse estimate can do without.
        is_steady = not rise and not record.is_drifting and len(records) >= 3
        if (
            is_done
            or (is_coarse and is_steady and rounds_to_measure < 2)
            or budget.left < budget.spent - before
        ):
            break
        # Chains that reach the proposal's edge gain more from a refit than from a longer round.
        is_at_edge = record.frontier_share > _FRONTIER_SHARE
        is_at_edge &= state.fit.proposal.has_splines
        is_slow = _rise(records[-2:], target.dim, tolerance) or len(records) % 2 == 0
        is_slow = is_slow or rounds_to_measure > _WORTH_A_ROUND
        if record.is_too_short or (is_slow and not is_at_edge):
            sweeps *= 2
    # On long-tailed posteriors, the mass that was lost has been about half the frontier's share.
    is_early = not is_done and record.frontier_share > _FRONTIER_SHARE
    uncovered = record.frontier_share / 2 if is_early else 0.0
    return Adapted(
        state.fit.proposal, state.fit.variance, state.held_out, state.step, rise, uncovered
    )


def _round(
    target: Target, state: _State, sweeps: int, rng: np.random.Generator, context: Context
) -> tuple[_State, _Record]:
    proposal, chains = state.fit.proposal, len(state.held_out)
    kept = int(np.clip(_STORED_ENTRIES / state.training.size, 1, sweeps))
    run = partial(
        advance, step=state.step, sweeps=sweeps + 1, kept=kept, rng=rng, context=context, adapt=True
    )
    held_out = run(proposal, state.held_out)
    training = run(proposal, state.training)

    is_drifting = _is_drifting(held_out.log_density)
    recent = slice(kept // 3 if is_drifting else 0, None)
    earlier = state.history[:0] if is_drifting else state.history[-kept:]
    history = np.concatenate([earlier, training.x[recent]])
    test, log_densities = (
        held_out.x[recent].reshape(-1, target.dim),
        held_out.log_density[recent].ravel(),
    )
    train = history.transpose(1, 0, 2).reshape(-1, target.dim)
    some = slice(None, None, 1 + len(test) // _TEST_POINTS)
    fewest = max(2, len(proposal.mixture.means) // 2)
    fit = fit_proposal(target, train, test[some], log_densities[some], rng, fewest)
    weights = fit.proposal.log_weights(test, log_densities).reshape(-1, chains)

    # A held-out chain sticks where the proposal is too thin, since no training chain has been
    # there. So two training chains restart at each such point.
    starts = training.x[-1].copy()
    middle, spread = robust_scale(weights[-1, :, None])
    stuck = held_out.x[-1][weights[-1] > middle + _STUCK + 3 * spread][: len(starts) // 8]
    starts[rng.choice(len(starts), 2 * len(stuck), replace=False)] = np.tile(stuck, (2, 1))

    # Unless one component fits well, the tails may go on where no chain has been. Covering them
    # raises the estimate, so it is tracked from round to round.
    estimate, frontier = None, 0.0
    if not _is_plain(fit):
        count = min(2 * weights.size, _PILOT_DRAWS)
        estimate = bridge(weights, proposal_weights(fit.proposal, count, rng, context))
        frontier = _frontier_share(proposal, target.at(training.x[-1]), held_out)

    is_too_short = fit.proposal.follows_a_ridge and sweeps * chains < _RIDGE_STATES
    per_sweep = sweep_work(fit.proposal, held_out)
    calls = _FITTING_WORK + _CALLS_PER_SWEEP * sweeps * target.overhead
    work = (len(starts) + chains) * sweeps * per_sweep + calls / target.work
    return (
        _State(fit, starts, held_out.x[-1], history, held_out.step),
        _Record(
            fit.variance,
            is_drifting,
            len(stuck) / chains,
            frontier,
            is_too_short,
            estimate,
            per_sweep,
            work,
        ),
    )


def _is_done(records: Sequence[_Record], dim: int, rounds_to_measure: float) -> bool:
    last = records[-1]
    if last.is_drifting or last.is_too_short:
        return False
    if last.stuck_share > _STUCK_SHARE and len(records) <= _STUCK_ROUNDS:
        return False
    if last.frontier_share > _FRONTIER_SHARE and len(records) <= _FRONTIER_ROUNDS:
        return False
    estimates = sum(record.estimate is not None for record in records)
    if last.estimate is not None and estimates < (3 if _is_loose(last, dim) else 2):
        return False
    has_stalled = len(records) > 2 and last.variance > _STALLED * records[-2].variance
    return rounds_to_measure < _WORTH_A_ROUND * (4 if has_stalled else 1)


def _is_loose(record: _Record, dim: int) -> bool:
    return record.variance > 2 * _plain_variance(dim)


def _plain_variance(dim: int) -> float:
    return _PLAIN_VARIANCE + _PLAIN_VARIANCE_PER_DIMENSION * dim


def _is_plain(fit: ScoredProposal) -> bool:
    proposal = fit.proposal
    is_close = fit.variance < _plain_variance(proposal.target.dim)
    return is_close and len(proposal.mixture.means) == 1 and proposal.transport is None


def _rise(records: Sequence[_Record], dim: int, tolerance: float) -> float:
    """How far the latest estimate lies above the two before it, if by more than chance."""
    if (last := records[-1].estimate) is None:
        return 0.0
    errors = _LOOSE_RISE if _is_loose(records[-1], dim) else _RISE
    earlier = [record.estimate for record in records[:-1] if record.estimate is not None][-2:]
    rises = [
        rise
        for one in earlier
        if (rise := last.log_evidence - one.log_evidence)
        > _LEAST_RISE * tolerance + errors * np.hypot(last.mcse, one.mcse)
    ]
    return max(rises, default=0.0)


def _frontier_share(proposal: Proposal, training: Particles, held_out: BridgeTrace) -> float:
    """The share of training chains at high-density points that the proposal does not cover.

    Along a thin ridge this shows new mass long before the evidence has risen measurably.
    """
    middle, spread = robust_scale(held_out.log_weights[-1, :, None])
    log_densities = training.log_density()
    is_beyond = proposal.log_weights(training.x, log_densities) > middle + _FRONTIER + 2 * spread
    is_high = log_densities > np.quantile(held_out.log_density, _FRONTIER_QUANTILE)
    return float(np.mean(is_beyond & is_high))


def _is_drifting(log_density: np.ndarray) -> bool:
    change = log_density[-1] - log_density[0]
    return abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)) + _LEAST_DRIFT
