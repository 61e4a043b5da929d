"""One attempt at the evidence, by Markov chains or by importance sampling, with its checks."""

from dataclasses import replace

import numpy as np

from pymc_bma.engine.annealing.joining import joined
from pymc_bma.engine.annealing.sampling import sample_by_annealing
from pymc_bma.engine.bridge.sampling import sample_by_bridge
from pymc_bma.engine.budget import Budget
from pymc_bma.engine.checks import UNTEMPERED, Explored, Stages, checked
from pymc_bma.engine.importance.pool import Pool
from pymc_bma.engine.importance.sampling import Limits, sample_by_importance
from pymc_bma.engine.mode_search.laplace import laplace_mixture, mode_proposal
from pymc_bma.engine.mode_search.missed_mass import Missed, missed_mass
from pymc_bma.engine.mode_search.search import Findings, outweighs
from pymc_bma.engine.proposal import Proposal
from pymc_bma.engine.record import Estimate
from pymc_bma.engine.region import Assignment, Region
from pymc_bma.engine.reparam.bijector import Composed, transformed
from pymc_bma.engine.reparam.choice import choose_bijector
from pymc_bma.engine.reparam.likelihood_informed import own_scales
from pymc_bma.engine.settings import Importance, MissedMass, Search, Tempering, Work
from pymc_bma.engine.smc.support import first_particles
from pymc_bma.engine.smc.tempering import Run, particle_count, temper
from pymc_bma.engine.symmetry.fundamental_domain import FundamentalDomain, fit_domain, one_turn
from pymc_bma.engine.target import Target

_LAST_SHARE = 0.1  # With less of the budget left, a missed mode is reported and not measured.
_TEMPERING_SHARE = 0.25  # Of the remaining budget, for all the tempering runs.
_CHAINS_PER_RUN = 512  # More would make each chain too short to show drift.
_ROUGH_TOLERANCE = 0.3  # The error allowed in a separate estimate of a suspected mode's mass.
_BRIEF = 4  # A suspected mode's first rough estimate may cost this many times the work so far.
_PASSES = 3  # How often the evidence is measured again, with a missed mode added.
_ANNEALED_MODES = (np.inf, 1 + _PASSES, 1)  # The most modes for annealing, at each level of effort.
_LEAST_SHARE = 0.1  # The least share of chains that start in the known mass, or in the missed mass.
_OVERWHELMING = 8  # A missed mode that is this many nats heavier gets all the chains.
_MOST_VARIANCE = 5  # Above this variance of the importance weights, Markov chains do better.
# The weights' variance that is borne where chains could not pass between modes.
_RUGGED_VARIANCE = 100
_PLAIN_VARIANCE = 2  # The weights' variance that is borne from a proposal that is never refitted.
_EXTENSIONS = 5  # The most times the proposal is extended along a ridge before MCMC takes over.
_STRAY_POINTS = 100  # How many tempered particles are used to test the proposal's coverage.
_STRAY_SHARE = 0.02  # The share of those particles that it may fail to cover.

_ESTIMATORS = {True: sample_by_annealing, False: sample_by_bridge}  # By whether to anneal.


def explore(target: Target, runs: int, assignment: Assignment, size: int = 1) -> list[Run]:
    """Independent tempering runs, with `size` times the usual particles."""
    count, context = size * particle_count(target, assignment.effort), assignment.context
    windowed = one_turn(target).restricted(target)
    allowance = assignment.allowance(_TEMPERING_SHARE) / Tempering.RUNS

    def run(rng: np.random.Generator) -> Run:
        return temper(windowed, count, assignment.effort, allowance, rng, context)

    return context.over(run, assignment.rng.spawn(runs), threaded=target.lanes(2 * count) > 1)


def with_ridge_judged(target: Target, assignment: Assignment) -> Target:
    """The target, marked if a thorough exploration shows that its bounds bend a ridge."""
    bounded = np.intersect1d(np.r_[target.log_odds, target.logarithms], target.coefficients)
    if not (target.suits_annealing and len(bounded) >= target.dim / 3 and target.dim <= 300):
        return target
    bent = replace(target, has_bent_ridge=True)
    x = np.concatenate([run.particles.x for run in explore(bent, 2, assignment)])
    return bent if own_scales(bent, x, assignment.rng) else target


def _domain(
    target: Target, x: np.ndarray, findings: Findings, rng: np.random.Generator
) -> FundamentalDomain:
    """The fundamental domain around the particles `x`, or around far higher modes, if any."""
    tempered = target.at(x[:: 1 + len(x) // 8]).log_density().max()
    is_above = (
        findings.log_density.max(initial=-np.inf) > tempered + Search.ABOVE_TEMPERING + target.dim
    )
    if is_above and target.dim <= Importance.DIMENSIONS:
        laplace = laplace_mixture(target, findings.modes, findings.scale, MissedMass.MODES)[0]
        drawn = target.at(laplace.draw(rng, MissedMass.DRAWS // 5))
        is_high = drawn.log_density() > tempered
        x = drawn.x[is_high] if is_high.sum() > MissedMass.LEAST_STRAYS else x
    return fit_domain(target, x, rng)


def by_chains(
    target: Target,
    runs: list[Run],
    findings: Findings,
    guide: np.ndarray,
    earlier: np.ndarray,
    assignment: Assignment,
) -> Estimate:
    """Estimate the evidence by bridge sampling or annealing.

    `runs` are the first half of the tempering runs; the rest are made here, after reparametrising.
    `earlier` holds the draws of earlier attempts.
    """
    rng, x = assignment.rng, np.concatenate([run.particles.x for run in runs])
    latest = earlier[-assignment.draws :: 1 + assignment.draws // len(x)]
    domain = _domain(target, x := latest if len(latest) else x, findings, rng)

    # Annealing weighs a few distinct modes. A mixture takes over where that has not sufficed.
    anneals = target.suits_annealing and findings.mode_count <= _ANNEALED_MODES[assignment.effort]

    def bijector_for(x: np.ndarray, domain: FundamentalDomain, anneals: bool = anneals) -> Composed:
        summed = domain.summed(target)
        return choose_bijector(summed, domain.canonical(x), rng, for_annealing=anneals)

    bijector = bijector_for(x, domain)
    # Particles that never entered a funnel would be a biased start, so those runs are redone.
    # Annealing does without that, since its chains have a long warm-up.
    runs = [] if bijector.steps and not anneals else runs
    more = explore(transformed(target, bijector), Tempering.RUNS - len(runs), assignment)
    found = [run.particles.x for run in runs]
    found, runs = found + [bijector.inverse(run.particles.x)[0] for run in more], runs + more
    if bijector.steps:
        # The first runs lagged behind the posterior, so these show its shape better.
        bijector = bijector_for(np.concatenate(found), domain)

    stride = 1 + len(runs[0].particles.x) // (_CHAINS_PER_RUN * 2**assignment.effort)
    size = max(len(runs[0].particles.x[::stride]), Tempering.PARTICLES[0])
    groups = [x[np.linspace(0, len(x) - 1, size).round().astype(int)] for x in found]
    known = np.concatenate([guide, earlier])
    chains = sum(map(len, groups))

    def measure_from(x: np.ndarray, assignment: Assignment, anneals: bool) -> Region:
        x = x[np.isfinite(target.at(x).log_likelihood)]
        x = x[np.linspace(0, len(x) - 1, chains).round().astype(int)]
        own = fit_domain(target, x, rng)
        groups, sample = np.split(x, len(runs)), _ESTIMATORS[anneals]
        return sample(target, own, bijector_for(x, own, anneals), groups, x[:0], assignment)

    def measure_roughly(x: np.ndarray, is_brief: bool) -> Region:
        floor = region.log_evidence - MissedMass.DEPTH
        rough = assignment._replace(
            draws=MissedMass.DRAWS, tolerance=_ROUGH_TOLERANCE, negligible=floor
        )
        share = _BRIEF / (2 if anneals else 1)
        brief = Budget(min(assignment.budget.left, share * assignment.budget.spent))
        return measure_from(x, rough._replace(budget=brief) if is_brief else rough, anneals)

    def with_mode(region: Region, missed: Missed) -> Region:
        """Annealing measures each mode apart. One mixture serves for modes that overlap."""
        if anneals and not region.fit:
            apart = measure_from(missed.draws, assignment, anneals=True)
            if apart.log_evidence > region.log_evidence + _OVERWHELMING:
                return apart
            if both := joined(region, apart, rng):
                return both
        x = _with_missed(region.restored(region.draws, rng), missed, rng)
        return measure_from(x, assignment, anneals=False)

    region = _ESTIMATORS[anneals](target, domain, bijector, groups, known, assignment)
    missed = missed_mass(region, findings.modes, known, measure_roughly, rng)
    # An incomplete search still counts if the proposal covers all the modes that it found, and was
    # fitted without being told of them.
    was_told = len(earlier) and not assignment.effort  # Each further effort has its own search.
    is_confirmed = findings.is_complete or not ((missed and region.elsewhere is None) or was_told)
    for _ in range(_PASSES):
        if missed and assignment.budget.left > _LAST_SHARE * assignment.budget.total:
            region = with_mode(region, missed)
            missed = missed_mass(region, findings.modes, known, None, rng)

    explored = Explored(found, tuple(run.stages for run in runs), findings, guide)
    result = checked(region, explored, missed, rng)
    is_doubtful = result.is_doubtful and not assignment.effort
    return replace(result, is_doubtful=is_doubtful, may_lack_modes=not is_confirmed)


def _with_missed(x: np.ndarray, missed: Missed, rng: np.random.Generator) -> np.ndarray:
    """The draws `x`, with the missed mode's share of them replaced by its own."""
    # The share need not be right: once the proposal covers both modes, the chains correct it.
    share = np.clip(1 / (1 + np.exp(-missed.log_mass)), _LEAST_SHARE, 1 - _LEAST_SHARE)
    share = 1.0 if missed.log_mass > _OVERWHELMING else share
    new = missed.draws[rng.integers(len(missed.draws), size=max(len(x), MissedMass.DRAWS))]
    return np.where(rng.random((len(new), 1)) < share, new, np.resize(x, new.shape))


def unmeasured(target: Target, assignment: Assignment) -> Estimate:
    """An unreliable estimate, for a target too large to fit a proposal within the budget."""
    particles = first_particles(target, Tempering.PARTICLES[0], assignment.rng)[0]
    problem = f"its {target.dim:,} parameters are too many to sample within the budget"
    draws = np.resize(particles.x, (assignment.draws, target.dim))
    return Estimate(float(particles.log_likelihood.max()), np.inf, draws, UNTEMPERED, (problem,))


def without_chains(
    target: Target, run: Run, findings: Findings, guide: np.ndarray, assignment: Assignment
) -> Estimate | None:
    """Importance sampling from one proposal, if it suits the target and passes every check.

    For a cheap density with one mode, that is far less work than Markov chains. Its draws repeat
    more often than theirs, so it serves only where nobody reads them.
    """
    has_one_mode = findings.mode_count == 1 and findings.is_complete and not findings.is_rugged
    if not has_one_mode or outweighs(target, findings, run):
        return None
    # A coarse tolerance would let uneven weights pass.
    fine = assignment._replace(tolerance=min(assignment.tolerance, Work.USUAL_TOLERANCE))
    pool, found, stages = Pool.empty(target), [run.particles.x], (run.stages,)
    result = by_importance(target, pool, found, stages, findings, guide, fine, refits=False)
    return None if result.problems else result


def by_importance(
    target: Target,
    pool: Pool,
    runs: list[np.ndarray],
    stages: Stages,
    findings: Findings,
    guide: np.ndarray,
    assignment: Assignment,
    *,
    refits: bool = True,
) -> Estimate:
    """Estimate the evidence by importance sampling.

    `runs` hold tempering's last particles, and `pool` all the points that it evaluated.
    """
    rng, posterior = assignment.rng, np.concatenate(runs)
    others = [guide[rng.integers(len(guide), size=len(posterior))]] if len(guide) else []
    domain = _domain(target, x := np.concatenate([posterior, *others]), findings, rng)
    region = importance_region(target, domain, pool, x, findings, assignment, refits=refits)
    missed = missed_mass(region, findings.modes, guide, None, rng)
    result = checked(region, Explored(runs, stages, findings, guide), missed, rng)
    return replace(result, is_doubtful=False, may_lack_modes=not findings.is_complete)


def importance_region(
    target: Target,
    domain: FundamentalDomain,
    pool: Pool,
    posterior: np.ndarray,
    findings: Findings | None,
    assignment: Assignment,
    *,
    refits: bool = True,
) -> Region:
    """Importance sampling that starts from rough posterior points and any modes found."""
    assignment.context.report("importance sampling", 0.5)
    rng, posterior, restricted = (
        assignment.rng,
        domain.canonical(posterior),
        domain.restricted(target),
    )
    modes, limits = None, Limits(_MOST_VARIANCE)
    if findings:
        x = domain.canonical(findings.modes)
        modes = mode_proposal(domain.summed(target), x, findings.scale, domain.centres)
        smooth = Limits(_MOST_VARIANCE if refits else _PLAIN_VARIANCE, _EXTENSIONS, refits)
        limits = Limits(_RUGGED_VARIANCE) if findings.is_rugged else smooth
    pool = pool if restricted is target else Pool.empty(target)
    sample = sample_by_importance(restricted, pool, posterior, modes, limits, assignment)

    some = posterior[:: 1 + len(posterior) // _STRAY_POINTS]
    lowest, highest = np.quantile(sample.with_log_densities(_STRAY_POINTS, rng)[1], [0, 1])
    # The proposal fails to cover a point whose log density exceeds `needed`. That is possible at
    # few points, and only those are evaluated.
    needed = sample.proposal.log_density(some) + sample.log_weights.max() + MissedMass.BEYOND
    may_be = needed < highest
    strays = restricted.at(some[may_be]).log_density() > np.maximum(needed[may_be], lowest)
    is_narrow = strays.sum() > _STRAY_SHARE * len(some)
    is_short = sample.shortfall(assignment.draws, max(sample.tolerance, Work.USUAL_TOLERANCE)) > 1
    problems = (
        "the posterior lies along a thin, curved ridge" if sample.is_on_a_ridge else None,
        "the importance weights are too uneven" if is_short else None,
        "the proposal does not reach points that the search found" if is_narrow else None,
    )
    rows, fit = sample.resampled(assignment.draws, rng), sample.proposal.parts[0]
    assert isinstance(fit, Proposal)
    draws, log_weights = sample.x[rows], sample.log_weights[rows]
    return Region(
        *(sample.log_evidence, sample.mcse, restricted, domain, Composed(()), sample.proposal, fit),
        *(draws, log_weights + sample.proposal.log_density(draws)),
        *(log_weights - sample.log_evidence, problems),
    )
