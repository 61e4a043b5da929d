"""Explore, measure, check, and work harder if a check fails."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.adaptation import learn
from pymc_bma.engine.bridge.measuring import measure
from pymc_bma.engine.context import Context
from pymc_bma.engine.mode_search import missed_mass, scout
from pymc_bma.engine.reparam.bijector import transformed
from pymc_bma.engine.reparam.folding import fit_fold, plain_fold
from pymc_bma.engine.reparam.hierarchy import necks, ridges
from pymc_bma.engine.reparam.rotation import shared_axes, unbent
from pymc_bma.engine.smc.tempering import NoSupport, Run, Stage, temper
from pymc_bma.engine.target import Particles, Target

RUNS = 4
EFFORTS = 3
"""Each further effort has four times the particles, more moves and twice the budget."""

_BUDGET = 1.5e10
_LEAST_EVALUATIONS = 2e5


@dataclass(frozen=True)
class Estimate:
    """`draws` has shape (draws, dim). `stages` holds each exploration's record.

    `rise` is by how much the evidence was still growing when the budget ran out.
    """

    log_evidence: float
    mcse: float
    draws: np.ndarray
    stages: tuple[tuple[Stage, ...], ...]
    problems: tuple[str, ...] = ()
    ceiling: float = np.inf
    rise: float = 0.0


@dataclass(frozen=True)
class _Request:
    draws: int
    tolerance: float
    rng: np.random.Generator
    context: Context
    is_guided: bool = False


def estimate_evidence(
    target: Target,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context | None = None,
    guide: np.ndarray | None = None,
) -> Estimate:
    """The log of the integral of `exp(base + tilt)`, and draws from it.

    `guide` holds posterior points from elsewhere. They add to what the explorations find.
    Raises `NoSupport` if the density seems to be zero everywhere.
    """
    request = _Request(draws, tolerance, rng, context or Context(), guide is not None)
    guide = np.empty((0, target.dim)) if guide is None else guide
    if not target.dim:
        if (exact := float(target.at(np.zeros((1, 0))).log_density()[0])) == -np.inf:
            raise NoSupport
        return Estimate(exact, 0.0, np.zeros((draws, 0)), ((Stage(1.0, 1.0, 1.0, exact),),) * RUNS)
    with np.errstate(all="ignore"):
        runs = _explore(target, RUNS // 2, 0, request)
        x, bijectors = np.concatenate([run.particles.x for run in runs]), []
        for find in (necks, ridges, unbent, shared_axes):
            if bijector := find(target, x, rng):
                target, x, guide = transformed(target, bijector), *map(bijector.forward, (x, guide))
                bijectors.append(bijector)
        # Particles that never entered a funnel would be a biased start.
        result = _persist(target, [] if bijectors else runs, guide, request)
        for bijector in reversed(bijectors):
            result = replace(result, draws=bijector.inverse(result.draws)[0])
        return result


def estimate_near(
    target: Target,
    mean: np.ndarray,
    covariance: np.ndarray,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
) -> Estimate:
    """Like `estimate_evidence`, for one mode: it explores only if a check fails."""
    request, none = _Request(draws, tolerance, rng, Context()), np.empty((0, target.dim))
    with np.errstate(all="ignore"):
        start = rng.multivariate_normal(mean, covariance, (RUNS, 128), method="cholesky")
        runs = [Run(target.at(x), (Stage(1.0, np.nan, np.nan, np.nan),)) for x in start]
        result, _ = _measured(target, runs, none, none, 0, request)
    return estimate_evidence(target, draws, tolerance, rng) if result.problems else result


def _persist(target: Target, runs: list[Run], guide: np.ndarray, request: _Request) -> Estimate:
    """Measure, and start again with more effort for as long as a check fails."""
    earlier: list[Estimate] = []
    for effort in range(EFFORTS):
        runs = [] if effort else runs
        runs = runs + _explore(target, RUNS - len(runs), effort, request)
        peaks = scout(target, effort, request.rng)
        result, doubtful = _measured(target, runs, peaks, guide, effort, request)
        lost = max((e.log_evidence - 5 * e.mcse for e in earlier), default=-np.inf)
        if lost > result.log_evidence + 5 * result.mcse + 0.5:
            problem = f"an earlier attempt found more evidence, {lost:.2f}, than the last"
            result = replace(result, problems=(*result.problems, problem))
        if not result.problems and (effort or not doubtful):
            return replace(
                result, mcse=float(np.hypot(result.mcse, _unfound(target, result, earlier) / 2))
            )
        earlier.append(result)
        guide = np.concatenate([guide, result.draws])
    values = np.array([_highest(attempt) for attempt in earlier])
    return replace(result, ceiling=float(values.max() + 3 * np.ptp(values) + 20))


def _unfound(target: Target, last: Estimate, earlier: list[Estimate]) -> float:
    """The rise of an attempt that the last did not surpass. That much mass may still be out.

    Values of integers are found one by one, so there even surpassing shows no end.
    """
    level = -np.inf if len(target.discrete) else last.log_evidence - 5 * last.mcse
    return max((attempt.rise for attempt in earlier if attempt.log_evidence > level), default=0.0)


def _highest(attempt: Estimate) -> float:
    explored = (sum(stage.log_increment for stage in run) for run in attempt.stages)
    return float(np.nanmax([attempt.log_evidence + 5 * attempt.mcse, *explored]))


def _explore(target: Target, runs: int, effort: int, request: _Request) -> list[Run]:
    # While a batch costs no more than the calls that it takes, particles are nearly free.
    count = int(np.clip(3 * (target.overhead + 5e4) / target.work, 48, 256))
    if target.gradient is None:
        count = max(count, min(16 * target.dim, 512), 128)
    count = count // 2 * 2 * 4**effort
    windowed, context = plain_fold(target).of(target), request.context

    def pulse(beta: float) -> None:
        context.stop_if_cancelled()
        context.report("tempering", beta / 2)

    def run(rng: np.random.Generator) -> Run:
        return temper(windowed, count, effort, rng, pulse)

    return context.over(run, request.rng.spawn(runs), threaded=target.lanes(2 * count) > 1)


def _measured(
    target: Target,
    runs: list[Run],
    peaks: np.ndarray,
    guide: np.ndarray,
    effort: int,
    request: _Request,
) -> tuple[Estimate, bool]:
    """The estimate, and whether modes were hard enough to find to deserve a second effort."""
    rng, context, tolerance = request.rng, request.context, request.tolerance
    fold = fit_fold(target, Particles.joined(run.particles for run in runs), rng)
    target, peaks = fold.of(target), fold.fold(peaks)
    found = [fold.fold(run.particles.x) for run in runs]
    # Halves by position, so that relatives stay on one side.
    halves = [np.array_split(x[:: 1 + len(x) // (512 * 2**effort)], 2) for x in found]
    training, held_out = (np.concatenate(side) for side in zip(*halves))
    if len(guide):
        guide = fold.fold(guide[rng.integers(len(guide), size=1000)])
        guide = guide[np.isfinite(target.at(guide).log_likelihood)]
        training = np.concatenate([training, guide[: len(training) // 2]])
    budget = max(_BUDGET, _LEAST_EVALUATIONS * target.work) * 2**effort
    budget *= np.clip((0.01 / tolerance) ** 2, 1, 100)

    for _ in range(3):
        context.report("fitting the proposal", 0.5)
        learned = learn(target, training, held_out, tolerance, budget, rng, context)
        context.report("bridge sampling", 0.7)
        measurement = measure(learned, request.draws, tolerance, budget, rng, context)
        if not (missed := missed_mass(target, peaks, guide, measurement, rng)):
            break
        # The share need not be right: once the reference covers the mode, the chains correct it.
        share = np.clip(1 - 1 / (1 + missed.mass), 0.1, 0.9)
        training, held_out = (_with(missed.draws, share, x, rng) for x in (training, held_out))
    log_evidence, mcse = measurement.bridge[:2]

    if len(peaks):
        peaks = peaks[target.at(peaks).log_density() > np.quantile(measurement.log_density, 0.01)]
    # A user's guide counts twice. What only it has found is no sign of a search cut short.
    vouched = [guide] * 2 if request.is_guided else []
    by_finders = diagnostics.mass_by_finders(
        measurement, [*found, *np.array_split(peaks, 3), *vouched]
    )
    problems = (
        "the reference does not reach a mode that climbing or the guide found" if missed else None,
        diagnostics.rare_modes(by_finders),
        diagnostics.contradiction(log_evidence, mcse, np.array([run.log_evidence for run in runs])),
        diagnostics.still_rising(learned.rise, mcse),
        diagnostics.heavy_weights(measurement),
        diagnostics.unsettled(measurement, len(runs)),
    )
    result = Estimate(
        float(log_evidence),
        mcse,
        fold.unfold(measurement.draws, rng),
        tuple(run.stages for run in runs),
        tuple(filter(None, problems)),
        rise=learned.rise,
    )
    return result, bool(by_finders[:RUNS].sum() > 0.2)


def _with(new: np.ndarray, share: float, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The points `x`, with a share of them replaced by new ones."""
    replaced = rng.random((len(x), 1)) < share
    return np.where(replaced, new[rng.integers(len(new), size=len(x))], x)
