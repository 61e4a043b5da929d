"""The evidence by annealing both ways, for a posterior of many dimensions that has a gradient."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_bma.engine.annealing.chains import Kernel, Trace, WarmedUp, sample, warm_up, whitening_for
from pymc_bma.engine.annealing.hamiltonian import QUARTER_PERIOD, States, steps_for
from pymc_bma.engine.annealing.marginal import Weights, Works, marginal_weights
from pymc_bma.engine.annealing.paths import Schedule, anneal, pilot
from pymc_bma.engine.annealing.reference import StandardNormal
from pymc_bma.engine.annealing.skewing import fit_skewing
from pymc_bma.engine.bridge.production import Measurement, measure
from pymc_bma.engine.budget import Budget, metered
from pymc_bma.engine.region import Assignment, Region
from pymc_bma.engine.reparam.bijector import Bijector, Composed, transformed
from pymc_bma.engine.reparam.centring import partial_centring
from pymc_bma.engine.settings import MissedMass, Work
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

_BIJECTOR_GAIN = 0.6
"""A further bijector is used only if it leaves less than this share of that variance."""

_BIJECTOR_WORK = 14
"""What such a bijector adds to the work of a point, for each coordinate. Budgets leave it out."""

_LEAST_ESS = 400
"""The ESS wanted for each coordinate, given enough draws (Vehtari and others 2021)."""

_MEASURING_SHARE = 0.75
"""Of the remaining budget. A retry would need the same long paths, so little is kept for one."""

_FIRST_PATHS = 4
"""Paths for each chain in the first batch, which shows how many more are needed."""

_STATE_ENTRIES = 2**23
"""The most numbers in one batch of states, which take 64 MB."""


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
    first = warm_up(target, u, allowance, rng, stop_at_walls=bool(domain.cuts))

    def restored(u: np.ndarray, bijector: Bijector = bijector) -> np.ndarray:
        return domain.scattered(bijector.inverse(u.reshape(-1, target.dim))[0], rng)

    if domain.cuts and first.kernel.length < QUARTER_PERIOD / 2:
        # Trajectories keep hitting the cuts, so the symmetric copies overlap. Drop the cuts and
        # start chains in many copies, where they must show that they mix.
        uncut = replace(domain, cuts=(), copies=None)
        groups = np.array_split(restored(first.x[-1]), len(groups))
        return sample_by_annealing(whole, uncut, bijector, groups, guide[:0], assignment)
    steps, kernel, starts = _reparametrised(target, first, assignment)
    slowing = 1 + _BIJECTOR_WORK * target.dim * len(steps) / target.work
    assignment = assignment._replace(patience=assignment.patience / slowing)
    steps = (*steps, kernel.whitening)
    whitened, bijector = transformed(target, Composed(steps)), Composed((bijector, *steps))

    context.report("sampling", 0.6)
    counted, budget = metered(whitened, _MEASURING_SHARE * assignment.budget.left)
    states = States.at(counted, kernel.whitening.forward(starts))
    trace = sample(counted, states, kernel, 4, rng, tuning=0.5)
    kernel, per_sweep = kernel._replace(step=trace.step), budget.spent / 4
    per_move = per_sweep / (chains * kernel.thin)
    trace, kernel = _mixed(counted, trace.last, kernel, budget.total / per_sweep / 3, assignment)
    time, ratios = trace.autocorrelation_time(), trace.states.log_ratio

    context.report("annealing", 0.75)
    shortcut = None
    # A marginal density knows nothing of the cuts between symmetric copies.
    if not (domain.cuts or len(domain.periodic) or assignment.is_negligible(ratios)):
        # A path takes about as many moves as the log ratio has variance.
        works = Works(ratios.var() * per_move, kernel.thin * per_move)
        own = replace(whole, charge=counted.charge)
        shortcut = marginal_weights(own, bijector, trace.states.u, works, assignment)
    found, error = _measured(counted, trace, kernel, shortcut, budget, assignment)
    if shortcut and any(found.problems(len(groups))):  # Paths need no close proposal.
        found, error = _measured(counted, trace, kernel, None, budget, assignment)
    draws, logs = (
        np.swapaxes(one, 0, 1).reshape(-1, *one.shape[2:])
        for one in (trace.states.u, trace.log_density)
    )
    rows = np.linspace(0, len(draws) - 1, assignment.draws).round().astype(int)
    excess = ratios - found.bridge.log_evidence
    problems = (
        "the chains do not mix" if time > len(excess) / 3 else None,
        *found.problems(len(groups)),
    )
    return Region(
        float(found.bridge.log_evidence),
        float(np.hypot(found.bridge.mcse, error)),
        whitened,
        domain,
        bijector,
        proposal=StandardNormal(),
        fit=None,
        draws=draws[rows],
        log_density=logs[rows],
        excess_at_draws=excess,
        problems=problems,
        reach=float(excess.max()) + MissedMass.BEYOND,
        strays=restored(first.dropped),
        elsewhere=restored(first.x[:, first.is_apart]) if first.is_apart.any() else None,
    )


def _reparametrised(
    target: Target, first: WarmedUp, assignment: Assignment
) -> tuple[tuple[Bijector, ...], Kernel, np.ndarray]:
    """The bijectors that bring the highest chain's mode closer to normal, a kernel, and states."""
    rng, steps = assignment.rng, list[Bijector]()
    # Chains at other modes are replaced by copies of the rest, which the warm-up parts again.
    x = first.x[:, np.sort(np.resize(np.flatnonzero(~first.is_apart), len(first.is_apart)))]
    for find in (partial_centring, fit_skewing):
        if step := _if_helpful(find, target, x, rng):
            target, x = transformed(target, step), step.forward(np.concatenate(x)).reshape(x.shape)
            steps.append(step)
    if steps or first.is_apart.any():
        first = warm_up(target, x, assignment.allowance(Work.ADAPTING_SHARE), rng)
    return tuple(steps), first.kernel, first.x[-1]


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

    return found if misfit(found) < _BIJECTOR_GAIN * misfit(Composed(())) else None


def _mixed(
    target: Target, states: States, kernel: Kernel, affordable: float, assignment: Assignment
) -> tuple[Trace, Kernel]:
    """The posterior draws, extended and thinned until their effective size suffices.

    `affordable` is in sweeps of the present kernel.
    """
    sweeps, wanted = max(-(-assignment.draws // len(states.u)), 32), assignment.draws / 10
    wanted = 1.25 * min(_LEAST_ESS, wanted) / len(states.u)  # for each chain
    trace = sample(target, states, kernel, sweeps, assignment.rng)
    while (time := trace.autocorrelation_time()) < 0.9 * (length := len(trace.states.u)):
        needed = max(4 * time, wanted * trace.autocorrelation_time(clip=2))
        more = int(np.clip(1.1 * needed - length, length / 4, length))
        if needed < length or length + more > affordable:
            break
        if length + more >= 2 * sweeps:
            # Every other state is kept, and the further ones follow at twice the distance.
            kernel, affordable, more = (
                kernel._replace(thin=2 * kernel.thin),
                affordable / 2,
                more // 2,
            )
            trace = trace._replace(states=States(*(one[::-2][::-1] for one in trace.states)))
        later = sample(target, trace.last, kernel, more, assignment.rng)
        trace = Trace(States(*map(np.concatenate, zip(trace.states, later.states))), trace.step)
    return trace, kernel


def _measured(
    target: Target,
    trace: Trace,
    kernel: Kernel,
    shortcut: tuple[Weights, float] | None,
    budget: Budget,
    assignment: Assignment,
) -> tuple[Measurement, float]:
    """The bridge, by the `shortcut` or else by paths, and the error of the density itself."""
    sweeps, chains = trace.states.log_ratio.shape
    # Paths start from states as far apart as can be, and from new ones when those run out.
    unused = [States(*(part[i] for part in trace.states)) for i in _spread_out(sweeps)]
    if shortcut:
        # Its proposal was fitted to those states, so it needs new ones.
        (weights, error), first, unused = shortcut, 2 * _FIRST_PATHS, []
    else:
        schedule = _schedule(target, trace, budget.left, assignment)
        weights, error = partial(_both_ways, target, schedule, assignment), 0.0
        first = _FIRST_PATHS if len(schedule.betas) > 2 else sweeps

    def weigh(count: int) -> tuple[np.ndarray, np.ndarray]:
        nonlocal unused, trace
        count = min(count, _STATE_ENTRIES // trace.last.u.size + 1)
        if count > len(unused):
            trace = sample(target, trace.last, kernel, count - len(unused), assignment.rng)
            unused = [*unused, *map(States._make, zip(*trace.states))]
        starts, unused = States(*map(np.concatenate, zip(*unused[:count]))), unused[count:]
        backward, forward = weights(starts)
        return backward.reshape(-1, chains), forward

    return measure(weigh, first, budget, assignment), error


def _spread_out(count: int) -> np.ndarray:
    """A permutation of `range(count)` whose first few entries, however many, are evenly spread."""
    return np.argsort(np.arange(count) * (np.sqrt(5) - 1) / 2 % 1)


def _schedule(target: Target, trace: Trace, allowance: float, assignment: Assignment) -> Schedule:
    variance = float(trace.states.log_ratio.var())
    if variance < _BRIDGE_VARIANCE or assignment.is_negligible(trace.states.log_ratio):
        return Schedule(np.array([0.0, 1.0]), np.full(2, trace.step))
    # The first batch of paths may take half of the allowance.
    paths, steps = 2 * _FIRST_PATHS * len(trace.last.u), steps_for(QUARTER_PERIOD, trace.step)
    most = max(allowance / (2 * paths * steps * Work.PER_GRADIENT * target.work), 4)
    count = int(np.clip(variance / 3, 4, min(most, 60)))
    starts = States(*(np.concatenate(part[[0, -1]]) for part in trace.states))
    schedule, variance = pilot(target, starts, trace.step, count, assignment.rng)
    return schedule.resampled(int(np.clip(count * variance / _PATH_VARIANCE, 2, most)))


def _both_ways(
    target: Target, schedule: Schedule, assignment: Assignment, starts: States
) -> tuple[np.ndarray, np.ndarray]:
    """As many paths from the reference as from these posterior states, in batches."""
    size = int(np.clip(2**15 // target.dim, 2 * CHAINS, 512))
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
