"""The evidence by annealing both ways, for a posterior of many dimensions that has a gradient."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_bma.engine.annealing.chains import Kernel, Trace, sample, warm_up, whitening_for
from pymc_bma.engine.annealing.hamiltonian import QUARTER_PERIOD, States, steps_for
from pymc_bma.engine.annealing.paths import Schedule, anneal, pilot
from pymc_bma.engine.annealing.reference import StandardNormal
from pymc_bma.engine.annealing.skewing import fit_skewing
from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.estimator import Bridge, bridge
from pymc_bma.engine.budget import metered
from pymc_bma.engine.region import Assignment, Region
from pymc_bma.engine.reparam.bijector import Bijector, Composed, transformed
from pymc_bma.engine.reparam.centring import partial_centring
from pymc_bma.engine.settings import Checks, Measuring, MissedMass, Work
from pymc_bma.engine.symmetry.fundamental_domain import FundamentalDomain
from pymc_bma.engine.target import Target

CHAINS = 32
"""Enough to share the cost of each NumPy call, and few enough that all can afford a warm-up."""

_PATH_VARIANCE = 1.5
"""The target variance of a path's log weight.

Longer paths save no work in total, and shorter ones overlap too little.
"""

_BRIDGE_VARIANCE = 4.0
"""Below this variance of the log ratio, paths need no temperature between their ends."""

_CENTRING_GAIN = 0.6
"""A partial centring is used only if it leaves less than this share of that variance."""

_LEAST_ESS = 400
"""The ESS wanted for each coordinate, given enough draws (Vehtari and others 2021)."""

_MEASURING_SHARE = 0.75
"""Of the remaining budget. A retry would need the same long paths, so little is kept for one."""

_FIRST_PATHS = 4
"""Paths for each chain in the first batch, which shows how many more are needed."""


def sample_by_annealing(
    target: Target,
    domain: FundamentalDomain,
    bijector: Bijector,
    groups: list[np.ndarray],
    guide: np.ndarray,
    assignment: Assignment,
) -> Region:
    """Estimate the evidence, with chains that start evenly from the `groups` and the `guide`.

    Each tempering run gives one group.
    """
    rng, context, chains = assignment.rng, assignment.context, CHAINS * 2**assignment.effort
    whole, target = target, context.stoppable(transformed(domain.restricted(target), bijector))
    groups = [*groups, guide] if len(guide) else groups
    x = np.concatenate([x[rng.integers(len(x), size=chains)] for x in groups])[:: len(groups)]
    context.report("warming up", 0.45)
    u, allowance = (
        bijector.forward(domain.canonical(x))[None],
        assignment.allowance(Work.ADAPTING_SHARE),
    )
    kernel, warm, dropped = warm_up(target, u, allowance, rng, stop_at_walls=bool(domain.cuts))
    if domain.cuts and kernel.length < QUARTER_PERIOD / 2:
        # Trajectories keep hitting the cuts, so the symmetric copies overlap. Drop the cuts and
        # start chains in many copies, where they must show that they mix.
        x = domain.scattered(bijector.inverse(warm[-1])[0], rng)
        uncut, groups = replace(domain, cuts=(), copies=None), np.array_split(x, len(groups))
        return sample_by_annealing(whole, uncut, bijector, groups, guide[:0], assignment)
    strays = domain.scattered(bijector.inverse(dropped)[0], rng)
    original = target
    for find in (partial_centring, fit_skewing):
        if step := _if_helpful(find, target, warm, rng):
            target, bijector = transformed(target, step), Composed((bijector, step))
            warm = step.forward(warm.reshape(-1, target.dim)).reshape(warm.shape)
    if target is not original:
        kernel, warm, _ = warm_up(target, warm, assignment.allowance(Work.ADAPTING_SHARE), rng)

    context.report("sampling", 0.6)
    whitened = transformed(target, kernel.whitening)
    counted, budget = metered(whitened, _MEASURING_SHARE * assignment.budget.left)
    states = States.at(counted, kernel.whitening.forward(warm[-1]))
    trace = sample(counted, states, kernel, 4, rng, tuning=0.5)
    kernel, per_sweep = kernel._replace(step=trace.step), budget.spent / 4
    trace, kernel = _mixed(counted, trace.last, kernel, budget.total / per_sweep / 3, assignment)
    time = trace.autocorrelation_time()

    context.report("annealing", 0.75)
    more = partial(sample, counted, kernel=kernel, rng=rng)
    found, backward, forward = _measured(counted, trace, more, lambda: budget.left, assignment)
    draws, logs = (
        np.swapaxes(one, 0, 1).reshape(-1, *one.shape[2:])
        for one in (trace.states.u, trace.log_density)
    )
    rows = np.linspace(0, len(draws) - 1, assignment.draws).round().astype(int)
    excess = trace.states.log_ratio - found.log_evidence
    problems = (
        "the chains do not mix" if time > len(excess) / 3 else None,
        diagnostics.heavy_weights(found, backward, forward),
        diagnostics.unsettled(found, len(groups)),
        diagnostics.directions_disagree(found, forward),
    )
    return Region(
        float(found.log_evidence),
        found.mcse,
        whitened,
        domain,
        Composed((bijector, kernel.whitening)),
        proposal=StandardNormal(target.dim),
        fit=None,
        draws=draws[rows],
        log_density=logs[rows],
        excess_at_draws=excess,
        problems=problems,
        reach=float(excess.max()) + MissedMass.BEYOND,
        strays=strays,
    )


def _if_helpful(
    find: Callable[[Target, np.ndarray, np.random.Generator], Bijector | None],
    target: Target,
    x: np.ndarray,
    rng: np.random.Generator,
) -> Bijector | None:
    """The bijector that is found, if it brings the reference much closer at held-out chains."""
    train, test = (half.reshape(-1, target.dim) for half in np.array_split(x, 2, axis=1))
    if not (found := find(target, train, rng)):
        return None

    def misfit(bijector: Bijector) -> float:
        own, u = transformed(target, bijector), bijector.forward(train)
        whitening = whitening_for(own, u.reshape(len(x), -1, target.dim), rng)
        whitened = transformed(own, whitening)
        return States.at(whitened, whitening.forward(bijector.forward(test))).log_ratio.var()

    return found if misfit(found) < _CENTRING_GAIN * misfit(Composed(())) else None


def _mixed(
    target: Target, states: States, kernel: Kernel, affordable: float, assignment: Assignment
) -> tuple[Trace, Kernel]:
    """The posterior draws, thinned ever more until their effective size suffices.

    `affordable` is in sweeps of the present kernel.
    """
    sweeps = max(-(-assignment.draws // len(states.u)), 32)
    longest = sweeps * len(states.u) / (1.25 * min(_LEAST_ESS, assignment.draws / 4))
    trace = sample(target, states, kernel, sweeps, assignment.rng)
    while affordable > 2 * sweeps and (time := trace.autocorrelation_time()) < 0.9 * sweeps:
        if time < sweeps / 4 and trace.autocorrelation_time(clip=2) < longest:
            break
        # Every other state is kept, and half as many follow at twice the distance.
        kernel, affordable = kernel._replace(thin=2 * kernel.thin), affordable / 2
        later = sample(target, trace.last, kernel, sweeps // 2, assignment.rng)
        parts = (np.concatenate([old[::2], new]) for old, new in zip(trace.states, later.states))
        trace = Trace(States(*parts), trace.step)
    return trace, kernel


def _measured(
    target: Target,
    trace: Trace,
    more: Callable[..., Trace],
    left: Callable[[], float],
    assignment: Assignment,
) -> tuple[Bridge, np.ndarray, np.ndarray]:
    """The estimate, and the log weights from the posterior, by chain, and from the reference."""
    rng, (sweeps, chains) = assignment.rng, trace.states.log_ratio.shape
    schedule = _schedule(target, trace, left(), rng)
    # Paths start from states as far apart as can be, and from new ones when those run out.
    unused = [States(*(part[i] for part in trace.states)) for i in _spread_out(sweeps)]
    backward, forward, last = np.empty((0, chains)), np.empty(0), trace.last
    count = _FIRST_PATHS if len(schedule.betas) > 2 else sweeps
    while count > 0:
        before = left()
        if count > len(unused):
            trace = more(last, sweeps=count - len(unused))
            unused, last = [*unused, *map(States._make, zip(*trace.states))], trace.last
        starts, unused = States(*map(np.concatenate, zip(*unused[:count]))), unused[count:]
        back, forth = _both_ways(target, starts, schedule, assignment)
        backward, forward = np.r_[backward, back.reshape(-1, chains)], np.r_[forward, forth]
        found, each = bridge(backward, forward), (before - left()) / count
        tolerance = assignment.aim(
            each * len(backward) * ((found.mcse / assignment.tolerance) ** 2 - 1)
        )
        wanted = min((found.mcse / (Measuring.AIM * tolerance)) ** 2, Measuring.GROWTH / 2)
        is_done = found.mcse <= tolerance and found.overlap > 2 * Checks.OVERLAP
        count = (
            0 if is_done else int(min(np.ceil(len(backward) * max(wanted - 1, 0.3)), left() / each))
        )
        count = min(count, 1 + 2**23 // last.u.size)
    return found, backward, forward


def _spread_out(count: int) -> np.ndarray:
    """A permutation of `range(count)` whose first few entries, however many, are evenly spread."""
    return np.argsort(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1)


def _schedule(target: Target, trace: Trace, allowance: float, rng: np.random.Generator) -> Schedule:
    variance = float(trace.states.log_ratio.var())
    if variance < _BRIDGE_VARIANCE:
        return Schedule(np.array([0.0, 1.0]), np.full(2, trace.step))
    # The first batch of paths may take half of the allowance.
    paths, steps = 2 * _FIRST_PATHS * len(trace.last.u), steps_for(QUARTER_PERIOD, trace.step)
    most = max(allowance / (2 * paths * steps * Work.PER_GRADIENT * target.work), 4)
    count = int(np.clip(variance / 3, 4, min(most, 60)))
    starts = States(*(np.concatenate(part[[0, -1]]) for part in trace.states))
    schedule, variance = pilot(target, starts, trace.step, count, rng)
    return schedule.resampled(int(np.clip(count * variance / _PATH_VARIANCE, 2, most)))


def _both_ways(
    target: Target, starts: States, schedule: Schedule, assignment: Assignment
) -> tuple[np.ndarray, np.ndarray]:
    """As many paths from the reference as from these posterior states, in batches."""
    size = int(np.clip(2**15 // target.dim, CHAINS, 512))
    batches = [slice(start, start + size) for start in range(0, len(starts.u), size)]

    def run(task: tuple[tuple[slice, bool], np.random.Generator]) -> np.ndarray:
        (rows, forward), rng = task
        states = starts.rows(rows)
        states = States.at(target, rng.standard_normal(states.u.shape)) if forward else states
        return anneal(target, states, schedule, rng, forward=forward)

    tasks = [(rows, forward) for forward in (False, True) for rows in batches]
    is_long = target.threadsafe and size * target.cost > 10 * target.overhead
    weights = assignment.context.over(
        run, list(zip(tasks, assignment.rng.spawn(len(tasks)))), threaded=is_long
    )
    return np.concatenate(weights[: len(batches)]), np.concatenate(weights[len(batches) :])
