"""The evidence of a target: explore, search, measure, check, and work harder if a check fails.

1. Tempered SMC carries particles from the prior to the posterior (`smc`).
2. An optimiser and grid scans look for the modes that tempering misses (`mode_search`).
3. Copies of the modes under swaps and sign changes are cut away (`symmetry`), and funnels are
   undone (`reparam`).
4. The evidence is measured against a normalised distribution that is fitted to the posterior: by
   annealing if the target is large and smooth (`annealing`), else by bridge sampling (`bridge`).
5. The same checks follow every estimator (`checks`).

Importance sampling is tried first where the density is costly, has many modes, or has its mass at
a mode that tempering never saw (`importance`).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from pymc_bma.engine.angles import with_angles
from pymc_bma.engine.attempts import (
    by_chains,
    by_importance,
    explore,
    importance_region,
    unmeasured,
    with_ridge_judged,
    without_chains,
)
from pymc_bma.engine.bridge.sampling import sample_by_bridge
from pymc_bma.engine.budget import metered, total_budget
from pymc_bma.engine.checks import checked, contradiction, tempered_evidences
from pymc_bma.engine.context import Context
from pymc_bma.engine.importance.persistent_sampling import least_size, temper_pool
from pymc_bma.engine.importance.pool import Pool, resampled
from pymc_bma.engine.mode_search.search import Findings, outweighs, search_modes
from pymc_bma.engine.record import Estimate, with_usable_error
from pymc_bma.engine.region import Assignment
from pymc_bma.engine.reparam.bijector import Composed
from pymc_bma.engine.settings import Checks, Importance, Search, Tempering, Work
from pymc_bma.engine.smc.support import NoSupport
from pymc_bma.engine.smc.tempering import Stage, particle_count
from pymc_bma.engine.symmetry.fundamental_domain import fit_domain, one_turn
from pymc_bma.engine.target import Target

_EFFORTS = 3  # Levels of effort. Each has four times the particles and optimiser runs of the last.
_RETRY_SHARE = 0.5  # Of the budget. With less left, another attempt could not finish.
_LEAST_FITS = 3  # The budget must allow this many fits of a proposal.
_GUESSED_PARTICLES = 128  # Draws that replace each tempering run in `estimate_near`.
_MANY_MODES = 3  # Importance sampling weighs this many modes better than Markov chains do.
_MOST_INTEGERS = 3  # With more integer parameters, importance weights grow too uneven.
_CEILING_MARGIN = 20  # Nats added to an unreliable fit's highest estimate, for an upper limit.


def estimate_evidence(
    target: Target,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context | None = None,
    guide: np.ndarray | None = None,
) -> Estimate:
    """The log of the integral of prior times likelihood, and draws from the posterior.

    `guide` holds posterior points from elsewhere. They add to what the explorations find.
    Raises `NoSupport` if the density seems to be zero everywhere.
    """
    if not target.dim:
        if (exact := float(target.at(np.zeros((1, 0))).log_density()[0])) == -np.inf:
            raise NoSupport
        stages = ((Stage(1.0, 1.0, 1.0, exact),),) * Tempering.RUNS
        return Estimate(exact, 0.0, np.zeros((draws, 0)), stages)
    target, budget = metered(target, total_budget(target, tolerance))
    assignment = Assignment(
        draws, tolerance, rng, context or Context(), budget, patience=target.patience
    )
    attempts: list[Estimate] = []
    with np.errstate(all="ignore"):
        target, wrapping = with_angles(target)
        guide = wrapping.forward(np.empty((0, target.dim)) if guide is None else guide)
        for attempt in _attempts(target, guide, assignment):
            attempt = replace(attempt, draws=wrapping.inverse(attempt.draws)[0])
            attempts.append(_judged(attempt, attempts, target, tolerance))
            if not attempts[-1].problems and not attempt.is_doubtful:
                break
    if not attempts[-1].problems:
        return attempts[-1]
    highest = np.array([_highest(attempt) for attempt in attempts])
    with np.errstate(invalid="ignore"):
        ceiling = highest.max() + 3 * np.ptp(highest) + _CEILING_MARGIN
    return replace(attempts[-1], ceiling=float(np.nan_to_num(ceiling, nan=np.inf, posinf=np.inf)))


def estimate_near(
    target: Target,
    mean: np.ndarray,
    covariance: np.ndarray,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
) -> Estimate:
    """Like `estimate_evidence`, for one mode: it explores only if a check fails."""
    counted, budget = metered(target, total_budget(target, tolerance))
    shape = (Tempering.RUNS, _GUESSED_PARTICLES)
    starts = list(rng.multivariate_normal(mean, covariance, shape, method="cholesky"))
    with np.errstate(all="ignore"):
        assignment = Assignment(draws, tolerance, rng, Context(), budget)
        region = sample_by_bridge(
            counted, one_turn(target), Composed(()), starts, starts[0][:0], assignment
        )
        result = checked(region, None, None, rng)
    result = with_usable_error(result, tolerance)
    return estimate_evidence(target, draws, tolerance, rng) if result.problems else result


def estimate_from(
    target: Target,
    start: np.ndarray,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context | None = None,
) -> Estimate:
    """By importance sampling alone, from draws of a nearby density that has all the same modes.

    The target's density may be a noisy estimate, if it is unbiased. Each draw is a point at which
    it was evaluated.
    """
    target, budget = metered(target, total_budget(target, tolerance))
    assignment = Assignment(
        draws, tolerance, rng, context or Context(), budget, patience=target.patience
    )
    with np.errstate(all="ignore"):
        domain = fit_domain(target, start, rng)
        region = importance_region(target, domain, Pool.empty(target), start, None, assignment)
        return with_usable_error(checked(region, None, None, rng), tolerance)


def _attempts(target: Target, guide: np.ndarray, assignment: Assignment) -> Iterator[Estimate]:
    """Yield estimates of rising effort, while the budget lasts. Each reuses earlier draws."""
    rng, budget, earlier = assignment.rng, assignment.budget, guide[:0]
    # Without a gradient, chains are so slow that importance sampling is tried in more dimensions.
    suits_importance = target.dim <= (Importance.DIMENSIONS if target.has_gradient else 40)
    suits_importance &= len(target.discrete) <= _MOST_INTEGERS
    numbered, findings = _numbered(assignment), None

    target = with_ridge_judged(target, assignment)
    fitting = _LEAST_FITS * Work.of_proposal(2 * particle_count(target, 0), target.dim)
    if fitting > budget.total and not target.suits_annealing:
        yield unmeasured(target, assignment)
        return
    assignment, first_effort = next(numbered), 0
    if target.may_skip_chains:
        # One run has the particles of all, and the overhead of one.
        (run,) = explore(target, 1, assignment, size=Tempering.RUNS)
        findings = _searched(target, run.particles.x, assignment)
        if plain := without_chains(target, run, findings, guide, assignment):
            yield plain
    is_costly = suits_importance and target.cost >= Importance.COSTLY
    windowed = one_turn(target).restricted(target)
    if is_costly and (tempered := temper_pool(windowed, rng, assignment.context)):
        pool, stages = tempered
        weights = pool.weights(pool.particles.log_density())
        x = pool.particles.x[resampled(weights, least_size(target.dim), Importance.POOL, rng)]
        findings = _searched(target, x, assignment)
        yield (result := by_importance(target, pool, [x], (stages,), findings, guide, assignment))
        # If only the search was in doubt, the estimator is kept and the search made longer.
        suits_importance = not result.problems
        earlier, assignment, first_effort = result.draws, next(numbered), int(suits_importance)

    for effort in range(first_effort, _EFFORTS):
        assignment = assignment._replace(effort=effort)
        runs = explore(target, Tempering.RUNS // 2, assignment)
        found, records = [run.particles.x for run in runs], tuple(run.stages for run in runs)
        x = np.concatenate(found)
        findings = _searched(target, x, assignment) if effort or not findings else findings
        has_many_modes = findings.is_rugged or findings.mode_count >= _MANY_MODES
        is_measured = False
        if suits_importance and (has_many_modes or outweighs(target, findings, runs[0])):
            found += [earlier] if len(earlier) else []
            pool = Pool.empty(target)
            yield (
                result := by_importance(target, pool, found, records, findings, guide, assignment)
            )
            is_measured = suits_importance = not result.problems
            earlier, assignment = result.draws, next(numbered)._replace(effort=effort)
        if not is_measured:
            yield (result := by_chains(target, runs, findings, guide, earlier, assignment))
            earlier, assignment = np.concatenate([earlier, result.draws]), next(numbered)
        if budget.left < _RETRY_SHARE * budget.total:
            return


def _numbered(assignment: Assignment) -> Iterator[Assignment]:
    """The assignment for each attempt, whose progress reports carry its number."""
    for number in count(1):

        def report(stage: str, fraction: float, number: int = number) -> None:
            assignment.context.report(f"{stage}, attempt {number}", fraction)

        yield assignment._replace(context=replace(assignment.context, report=report))


def _searched(target: Target, posterior: np.ndarray, assignment: Assignment) -> Findings:
    assignment.context.report("searching for modes", 0.4)
    allowance = assignment.allowance(Search.SHARE)
    stoppable = assignment.context.stoppable(target)
    return search_modes(
        stoppable, posterior, assignment.effort + target.effort, allowance, assignment.rng
    )


def _judged(last: Estimate, earlier: list[Estimate], target: Target, tolerance: float) -> Estimate:
    """The last attempt, with the problems and error that comparing it with earlier ones shows."""
    margin = Checks.ERRORS
    lost = max((one.log_evidence - margin * one.mcse for one in earlier), default=-np.inf)
    # An earlier attempt's lone tempering run is often nats off, and its draws were passed on.
    problems = [
        contradiction(target, last.log_evidence, last.mcse, one.stages, 3.0) for one in earlier
    ]
    if last.may_lack_modes and not any(_agree(last, one) for one in earlier):
        problems.append("the search was still finding new modes, so others may have been missed")
    if lost > last.log_evidence + margin * last.mcse + Checks.CONTRADICTION:
        problems.append(f"an earlier attempt found more evidence, {lost:.2f}, than the last")
    last = replace(last, problems=(*last.problems, *filter(None, problems)))
    # If an earlier estimate was still rising when it stopped, and the last is no higher, the mass
    # that it was finding may still be missing, so the error grows. With integers this holds even if
    # the last is higher, since their values are found one by one.
    level = -np.inf if len(target.discrete) else last.log_evidence - margin * last.mcse
    unfound = max((one.rise for one in earlier if one.log_evidence > level), default=0.0)
    return with_usable_error(replace(last, mcse=float(np.hypot(last.mcse, unfound / 2))), tolerance)


def _agree(last: Estimate, earlier: Estimate) -> bool:
    """Whether the last estimate confirms an earlier one whose only fault was a short search."""
    gap = abs(last.log_evidence - earlier.log_evidence)
    is_close = gap < 3 * np.hypot(last.mcse, earlier.mcse) + Checks.NEGLIGIBLE
    return is_close and earlier.may_lack_modes and len(earlier.problems) == 1


def _highest(attempt: Estimate) -> float:
    measured = attempt.log_evidence + Checks.ERRORS * attempt.mcse
    return float(np.nanmax([measured, *tempered_evidences(attempt.stages)]))
