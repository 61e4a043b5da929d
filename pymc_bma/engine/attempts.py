"""One attempt at the evidence, by bridge sampling or by importance sampling, with its checks."""

from dataclasses import replace

import numpy as np

from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.region import Region, Request, measure_region
from pymc_bma.engine.budget import Budget
from pymc_bma.engine.importance.pool import Pool
from pymc_bma.engine.importance.sampling import Limits, sample_by_importance
from pymc_bma.engine.mode_search.hierarchy import beyond_the_prior
from pymc_bma.engine.mode_search.missed import Missed, missed_mass
from pymc_bma.engine.mode_search.peaks import peak_proposal
from pymc_bma.engine.mode_search.search import Findings
from pymc_bma.engine.record import Estimate
from pymc_bma.engine.reparam.bijector import Composed, transformed
from pymc_bma.engine.reparam.choice import choose_bijector
from pymc_bma.engine.reparam.folding import fit_fold, plain_fold
from pymc_bma.engine.settings import Checks, Importance, MissedMass, Profiles, Tempering, Work
from pymc_bma.engine.smc.tempering import Run, Stage, particle_count, temper
from pymc_bma.engine.target import Target

_UNTEMPERED = (Stage(1.0, np.nan, np.nan, np.nan),)


def explore(target: Target, runs: int, request: Request) -> list[Run]:
    """Independent tempering runs."""
    count, context = particle_count(target, request.effort), request.context
    windowed = plain_fold(target).of(target)
    allowance = request.allowance(Work.TEMPERING_SHARE) / Tempering.RUNS

    def run(rng: np.random.Generator) -> Run:
        return temper(windowed, count, request.effort, allowance, rng, context)

    return context.over(run, request.rng.spawn(runs), threaded=target.lanes(2 * count) > 1)


def _beyond_the_prior(
    target: Target, posterior: np.ndarray, findings: Findings, request: Request
) -> np.ndarray:
    def explored_under(vague: Target) -> np.ndarray:
        return explore(vague, 1, request)[0].particles.x

    return beyond_the_prior(target, posterior, findings.scale, explored_under)


def by_bridge(
    target: Target,
    runs: list[Run],
    findings: Findings,
    guide: np.ndarray,
    earlier: np.ndarray,
    request: Request,
) -> Estimate:
    """`runs` are half of the explorations, and `earlier` the draws of earlier attempts."""
    rng, x = request.rng, np.concatenate([run.particles.x for run in runs])
    latest = earlier[-request.draws :: 1 + request.draws // len(x)]
    bijector = choose_bijector(target, latest if len(latest) else x, rng)
    # Particles that never entered a funnel would be a biased start, so those runs are redone.
    runs = [] if bijector.steps else runs
    runs = runs + explore(transformed(target, bijector), Tempering.RUNS - len(runs), request)
    found = [bijector.inverse(run.particles.x)[0] for run in runs]
    beyond = _beyond_the_prior(target, np.concatenate(found), findings, request)
    if bijector.steps:
        # The first runs lagged behind the posterior, so these show its shape better.
        bijector = choose_bijector(target, np.concatenate(found), rng)

    stride = 1 + len(runs[0].particles.x) // (Tempering.CHAINS_PER_RUN * 2**request.effort)
    groups, known = [bijector.forward(x[::stride]) for x in found], np.concatenate([guide, earlier])
    chains = sum(map(len, groups))

    def measure_from(x: np.ndarray, request: Request) -> Region:
        x = x[np.isfinite(target.at(x).log_likelihood)]
        x = x[np.linspace(0, len(x) - 1, chains).round().astype(int)]
        own = choose_bijector(target, x, rng)
        return measure_region(target, own, np.split(own.forward(x), len(runs)), x[:0], request)

    def measure_roughly(x: np.ndarray, is_brief: bool) -> Region:
        rough = request._replace(draws=MissedMass.DRAWS, tolerance=MissedMass.TOLERANCE)
        brief = Budget(min(request.budget.left, MissedMass.BRIEF * request.budget.spent))
        return measure_from(x, rough._replace(budget=brief) if is_brief else rough)

    region = measure_region(target, bijector, groups, known, request)
    clouds = [known, beyond]
    missed = missed_mass(region, findings.peaks, clouds, measure_roughly, rng)
    for _ in range(MissedMass.PASSES):
        if missed and request.budget.left > Work.LAST_SHARE * request.budget.total:
            region = measure_from(_with_missed(region.draws(rng), missed, rng), request)
            missed = missed_mass(region, findings.peaks, clouds, None, rng)

    by_finders = diagnostics.mass_by_finders(
        region.measurement,
        _searches(region, found, findings.peaks[findings.is_independent], [guide, beyond]),
    )
    problems = (
        *findings.problems,
        "the proposal does not reach a mode that the search found" if missed else None,
        diagnostics.rare_modes(by_finders),
    )
    result = _checked(region, tuple(run.stages for run in runs), problems, rng)
    is_hard_to_find = by_finders[: Tempering.RUNS].sum() > Checks.DOUBTFUL_MASS
    return replace(result, is_doubtful=bool(is_hard_to_find and not request.effort))


def _searches(
    region: Region, runs: list[np.ndarray], peaks: np.ndarray, vouched: list[np.ndarray]
) -> list[np.ndarray]:
    """The points of each independent search, without those too low to be at any mode."""
    lowest = np.quantile(region.measurement.log_density, Checks.LOWEST_PEAK)

    def above(x: np.ndarray, level: float) -> np.ndarray:
        u = region.mapped(x[:: 1 + len(x) // MissedMass.DRAWS]) if len(x) else x
        return u[region.target.at(u).log_density() > level] if len(u) else u

    # In many dimensions tempered particles lag far below the posterior.
    lagging = lowest - MissedMass.DEPTH - 3 * region.target.dim
    climbs = np.array_split(above(peaks, lowest), Tempering.RUNS)
    # What only the user's guide or a vague prior found is no sign of a search cut short.
    twice = [above(x, lagging) for x in vouched if len(x)] * 2
    return [*(above(x, lagging) for x in runs), *climbs, *twice]


def _with_missed(x: np.ndarray, missed: Missed, rng: np.random.Generator) -> np.ndarray:
    """The draws `x`, with the missed mode's share of them replaced by its own."""
    # The share need not be right: once the proposal covers both modes, the chains correct it.
    share = np.clip(
        1 / (1 + np.exp(-missed.log_mass)), MissedMass.LEAST_SHARE, 1 - MissedMass.LEAST_SHARE
    )
    share = 1.0 if missed.log_mass > MissedMass.OVERWHELMING else share
    new = missed.draws[rng.integers(len(missed.draws), size=max(len(x), MissedMass.DRAWS))]
    return np.where(rng.random((len(new), 1)) < share, new, np.resize(x, new.shape))


def unmeasured(target: Target, runs: list[Run], request: Request) -> Estimate:
    """For a target with so many coordinates that the budget could not fit a proposal."""
    stages, x = tuple(run.stages for run in runs), np.concatenate([run.particles.x for run in runs])
    problem = f"its {target.dim:,} parameters are too many to sample within the budget"
    draws = x[np.linspace(0, len(x) - 1, request.draws).round().astype(int)]
    return Estimate(float(explored(stages).max()), np.inf, draws, stages, (problem,))


def by_bridge_near(target: Target, starts: list[np.ndarray], request: Request) -> Estimate:
    """From a few groups of points that already lie about the posterior."""
    region = measure_region(target, Composed(()), starts, starts[0][:0], request)
    return _checked(region, (_UNTEMPERED,) * len(starts), (), request.rng)


def explored(stages: tuple[tuple[Stage, ...], ...]) -> np.ndarray:
    """Each run's own estimate of the log evidence."""
    return np.array([sum(stage.log_increment for stage in run) for run in stages])


def _checked(
    region: Region,
    stages: tuple[tuple[Stage, ...], ...],
    problems: tuple[str | None, ...],
    rng: np.random.Generator,
) -> Estimate:
    log_evidence, mcse = float(region.log_evidence), region.measurement.bridge.mcse
    problems += (
        diagnostics.contradiction(log_evidence, mcse, explored(stages)),
        diagnostics.still_rising(region.rise, mcse),
        diagnostics.heavy_weights(region.measurement),
        diagnostics.excluded_draws(region.measurement),
        diagnostics.unsettled(region.measurement, len(stages)),
    )
    found = tuple(filter(None, problems))
    return Estimate(log_evidence, mcse, region.draws(rng), stages, found, rise=region.rise)


def by_importance(
    target: Target,
    pool: Pool,
    posterior: np.ndarray,
    stages: tuple[tuple[Stage, ...], ...],
    findings: Findings,
    guide: np.ndarray,
    request: Request,
) -> Estimate:
    """`posterior` holds the points that tempering found, and `pool` what it evaluated."""
    rng = request.rng
    beyond = _beyond_the_prior(target, posterior, findings, request)
    others = [x[rng.integers(len(x), size=len(posterior))] for x in (guide, beyond) if len(x)]
    result = by_importance_near(
        target, pool, np.concatenate([posterior, *others]), findings, request
    )
    contradiction = diagnostics.contradiction(result.log_evidence, result.mcse, explored(stages))
    problems = (*findings.problems, *result.problems, contradiction)
    return replace(result, stages=stages, problems=tuple(filter(None, problems)))


def by_importance_near(
    target: Target, pool: Pool, posterior: np.ndarray, findings: Findings | None, request: Request
) -> Estimate:
    """From points that already lie about the posterior, and any peaks that a search found."""
    request.context.report("importance sampling", 0.5)
    rng, fold = request.rng, fit_fold(target, posterior, request.rng)
    posterior, folded = fold.fold(posterior), fold.of(target)
    peaks, limits = None, Limits(Importance.VARIANCE)
    if findings:
        peaks = peak_proposal(target, fold.fold(findings.peaks), findings.scale, fold.centres)
        smooth = Limits(Importance.VARIANCE, Profiles.EXTENSIONS)
        limits = Limits(Importance.RUGGED_VARIANCE) if findings.is_rugged else smooth
    pool = pool if folded is target else Pool.empty(target)
    sample = sample_by_importance(folded, pool, posterior, peaks, limits, request)

    some = posterior[:: 1 + len(posterior) // Checks.STRAY_POINTS]
    heights = folded.at(some).log_density()
    lowest = sample.with_heights(Checks.STRAY_POINTS, rng)[1].min()
    excess = np.where(heights > lowest, heights - sample.proposal.log_density(some), -np.inf)
    is_short = sample.shortfall(request.draws, max(request.tolerance, Work.USUAL_TOLERANCE)) > 1
    is_narrow = np.mean(excess > sample.log_weights.max() + MissedMass.BEYOND) > Checks.STRAY_SHARE
    problems = (
        "the posterior lies along a thin, curved ridge" if sample.is_on_a_ridge else None,
        "the importance weights are too uneven" if is_short else None,
        "the proposal does not reach points that the search found" if is_narrow else None,
    )
    draws = fold.unfold(sample.draws(request.draws, rng), rng)
    found = tuple(filter(None, problems))
    return Estimate(sample.log_evidence, sample.mcse, draws, (_UNTEMPERED,), found)
