"""Fitting the reference to the posterior, by rounds of sampling and refitting.

The chains are of two kinds. The reference is fitted to the learners, which are pushed into the
tails. The witnesses follow the posterior itself; they judge each fit and go on to be measured.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.bridge.chains import Trace, advance, proposal_weights, sweep_work
from pymc_bma.engine.bridge.estimator import Bridge, bridge
from pymc_bma.engine.bridge.proposal import Candidate, Proposal, fit_proposal
from pymc_bma.engine.context import Context
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.smc import moves
from pymc_bma.engine.smc.resampling import systematic
from pymc_bma.engine.target import Target, rebased

_MOST_CONDITIONERS = 8
_MOST_ROUNDS = 16
_MOST_STORED = 1e7
"""Entries of the states that one round keeps."""


class Learned(NamedTuple):
    """A reference, the variance of its log weights, and the witnesses' last states.

    `rise` is by how much the evidence was still growing when the budget ran out, if it was.
    """

    proposal: Proposal
    variance: float
    x: np.ndarray
    step: float
    rise: float


def learn(
    target: Target,
    training: np.ndarray,
    held_out: np.ndarray,
    tolerance: float,
    budget: float,
    rng: np.random.Generator,
    context: Context,
) -> Learned:
    """Refit until the chains have settled and measuring is cheaper than another round."""
    best = fit_proposal(target, training, held_out, target.at(held_out).log_density(), rng)
    step, seen, spent = moves.first_step(target.dim), training[None], 0.0
    sweeps = int(np.clip(np.ceil((500 + 8 * target.dim) / len(training)), 3, 24))
    venturing = None
    estimates: list[Bridge] = []
    for round_ in range(_MOST_ROUNDS):
        kept = int(np.clip(_MOST_STORED / training.size, 1, sweeps))
        run = partial(advance, step=step, sweeps=sweeps + 1, kept=kept, rng=rng, context=context)
        trace = run(best.proposal, held_out, adapt=True)
        lesson = run(best.proposal.aimed_at(venturing or target), training, adapt=True)
        training = _to_the_frontier(lesson, rng) if venturing else lesson.x[-1].copy()
        held_out, step, drifting = trace.x[-1], trace.step, _is_drifting(trace.log_density)

        recent = slice(kept // 3 if drifting else 0, None)
        seen = np.concatenate([seen[:0] if drifting else seen[-kept:], lesson.x[recent]])
        test, heights = trace.x[recent].reshape(-1, target.dim), trace.log_density[recent].ravel()
        train, stride = seen.transpose(1, 0, 2).reshape(-1, target.dim), 1 + len(test) // 2000
        previous, fewest = best, max(2, len(best.proposal.mixture.means) // 2)
        best = fit_proposal(target, train, test[::stride], heights[::stride], rng, fewest)
        weights = best.proposal.log_weights(test, heights).reshape(-1, len(held_out))

        # A witness in a place that no learner has seen is stuck there, until one is sent along.
        middle, spread = robust_scale(weights[-1, :, None])
        stuck = held_out[weights[-1] > middle + 4 + 3 * spread][: len(training) // 8]
        training[rng.choice(len(training), 2 * len(stuck), replace=False)] = np.tile(stuck, (2, 1))
        settled = not drifting and (len(stuck) <= 0.002 * len(held_out) or round_ >= 3)

        # Unless the fit is plain, tails may run on where no chain has been. Filling them raises
        # the evidence, so a loose fit is not trusted until that has stopped.
        rise = 0.0
        if not _is_plain(best):
            settled, venturing = settled and venturing is not None, _towards_tails(target, test)
            fresh = proposal_weights(best.proposal, min(2 * weights.size, 20_000), rng, context)
            estimates.append(bridge(weights, fresh))
            is_loose = best.variance > 0.6 + target.dim / 50
            rise = _rise(estimates, 1.3 if is_loose else 2.5)
            settled = settled and not rise and (len(estimates) > 2 or not is_loose)

        per_sweep = sweep_work(best.proposal, trace)
        cost = (len(training) + len(held_out)) * sweeps * per_sweep
        cost += (2e7 + 20 * sweeps * target.overhead) / target.work
        spent += cost * target.work
        stalled = round_ > 1 and best.variance > 0.85 * previous.variance
        needed = _points_needed(best, tolerance) * per_sweep
        if spent > budget or (settled and needed < (16 if stalled else 4) * cost):
            break
        sweeps *= 2 if needed > 4 * cost or rise or round_ % 2 else 1
    return Learned(best.proposal, best.variance, held_out, step, rise)


def _rise(estimates: list[Bridge], errors: float) -> float:
    """How far the latest estimate lies above the two before it, if by so many standard errors."""
    *earlier, last = estimates[-3:]
    rises = [
        last.log_evidence - one.log_evidence
        for one in earlier
        if last.log_evidence - one.log_evidence > 0.005 + errors * np.hypot(last.mcse, one.mcse)
    ]
    return max(rises, default=0.0)


def _to_the_frontier(trace: Trace, rng: np.random.Generator) -> np.ndarray:
    """The chains' last states, with half moved to where the reference fell short.

    Copying the pioneers lets the frontier advance steadily, rather than by diffusion.
    """
    x, weights = trace.x[-1].copy(), trace.log_weights[-1]
    shortfall = np.exp(np.minimum(weights - np.median(weights), 4))
    x[::2] = x[systematic(np.nan_to_num(shortfall), len(x[::2]), rng)]
    return x


def _is_plain(candidate: Candidate) -> bool:
    proposal = candidate.proposal
    close = candidate.variance < 0.3 + proposal.target.dim / 100
    return close and len(proposal.mixture.means) == 1 and proposal.warp is None


def _towards_tails(target: Target, x: np.ndarray) -> Target:
    """The target, made up to 30 times as dense where a leader is beyond most of the points."""
    conditioners = target.conditioners[:_MOST_CONDITIONERS]
    shares = np.array([0.002, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99, 0.998])
    knots = np.quantile(x[:, conditioners], shares, axis=0).T
    lifts = -0.62 * np.log(2 * np.minimum(shares, 1 - shares))

    def lift(x: np.ndarray) -> np.ndarray | float:
        each = [
            np.interp(x[:, conditioner], own, lifts)
            for conditioner, own in zip(conditioners, knots)
        ]
        return np.max(each, axis=0) if each else 0.0

    return rebased(target, lift)


def _is_drifting(log_density: np.ndarray) -> bool:
    change = log_density[-1] - log_density[0]
    return abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)) + 0.05


def _points_needed(candidate: Candidate, tolerance: float) -> float:
    """Of each kind, for a bridge whose log weights are normal."""
    variance = min(candidate.variance, 200)
    return 2 * (np.exp(variance / 8) * np.sqrt(1 + variance / 3.5) - 1) / tolerance**2
