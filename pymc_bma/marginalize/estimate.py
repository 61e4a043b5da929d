"""The evidence of a reduced density, checked against the full one."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special
from scipy.spatial import distance

from pymc_bma.arrays.program import Program
from pymc_bma.engine import Estimate, Marginal, NoSupport, Target, estimate_evidence, estimate_from
from pymc_bma.engine.budget import total_budget
from pymc_bma.engine.context import Context
from pymc_bma.engine.mode_search.search import UNFINISHED, search_modes
from pymc_bma.engine.settings import Search
from pymc_bma.marginalize.graph import SeveralModes, Unsuitable
from pymc_bma.marginalize.integral import Integral, Setting, chunks
from pymc_bma.marginalize.reduction import Reduction
from pymc_bma.marginalize.refinement import Refinable

_SURROGATE_TOLERANCE, _SURROGATE_DRAWS = 0.1, 1000

_ROUNDS = 3
"""How often a search for modes, or a choice of rules, is repeated before giving up."""


_UNCOUNTED = (
    "its latent variables have several modes, which could not all be integrated over, and sampling "
    "may have missed some"
)


@dataclass(frozen=True, eq=False)
class Reduced:
    """A target whose latent variables can be integrated out.

    Attributes
    ----------
    explicit
        The target over the global parameters, with only the terms that are outside the integral.
    log_mass
        The log normalising constant that was subtracted from the prior.
    prior_given
        From global parameters to full vectors, whose other coordinates are drawn from the prior.
    sums_potentials
        Whether prior Potentials tie latent variables together, so that `explicit` has them in its
        likelihood.
    """

    full: Target
    explicit: Target
    reduction: Reduction
    log_mass: float
    prior_given: Program
    sums_potentials: bool = False

    @property
    def target(self) -> Target:
        """The marginal target. If its integral is not exact, this is the surrogate."""
        integral = self.reduction.integral
        is_rough = integral and not integral.is_exact and not self.reduction.has_sines
        # Far below the posterior, Newton's method may not converge, so the surrogate is jagged.
        depth = 50.0 if is_rough else np.inf
        return replace(_with_integral(self.explicit, integral), trusted_depth=depth)

    def covering(self, blocks: list[int]) -> "Reduced":
        """The same target, with its integral taken over all the modes of these blocks."""
        assert self.reduction.integral is not None
        integral = self.reduction.integral.covering(blocks)
        return replace(self, reduction=replace(self.reduction, integral=integral))

    def gaps(self, theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The full log density at conditional draws, less the reduction's. It should be zero."""
        x, implied = self.reduction.complete(theta, rng)
        return self.full.at(x).log_density() - self.explicit.at(theta).log_density() - implied


def estimate_reduced(
    reduced: Reduced,
    target: Target,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context | None = None,
    guide: np.ndarray | None = None,
) -> Estimate:
    """Like `estimate_evidence`, with draws of the global parameters only.

    `target` computes what `reduced.target` does, and `guide` has full vectors. If a check of the
    integration fails, the full target is sampled. The result's `setting` then has the `failure`.
    """
    context = context or Context()
    own_guide = None if guide is None else guide[:, reduced.reduction.kept]
    problems: tuple[str, ...] = ()
    try:
        with np.errstate(all="ignore"):
            may_be_rugged = len(reduced.explicit.discrete) or reduced.reduction.has_sines
            if may_be_rugged and len(reduced.reduction.continuous):
                initial, problems = _starts(reduced, tolerance, rng, context)
                reduced = replace(reduced, explicit=replace(reduced.explicit, initial=initial))
                target = replace(target, initial=initial)
            result = _integrated(reduced, target, draws, tolerance, rng, context, own_guide)
        if problems:
            problems = tuple(dict.fromkeys([*result.problems, *problems]))
            return replace(result, problems=problems, ceiling=np.inf)
        return result
    except (Unsuitable, NoSupport) as error:
        failure = str(error) or "the reduced density was zero wherever it was tried"
        problems = (_UNCOUNTED,) if isinstance(error, SeveralModes) else ()
    result = estimate_evidence(reduced.full, draws, tolerance, rng, context, guide)
    return replace(result, problems=(*result.problems, *problems), setting={"failure": failure})


def _starts(
    reduced: Reduced, tolerance: float, rng: np.random.Generator, context: Context
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The user's initial points, and the global parameters at the full model's highest modes.

    The latent variables' prior is inside the marginal likelihood, where the search cannot weaken
    it. So a lag or a period that shows only under a weak prior is sought in the full model.
    Also returns the one problem of that search which the marginal's own cannot make up for.
    """
    full, given = context.stoppable(reduced.full), reduced.explicit.initial
    allowance = Search.SHARE * total_budget(full, tolerance)
    found = search_modes(full, full.draw(rng, 8), full.effort, allowance, rng)
    highest = found.modes[np.argsort(-found.log_density)[:4]][:, reduced.reduction.kept]
    problems = (UNFINISHED,) if UNFINISHED in found.problems else ()
    return highest if given is None else np.r_[given, highest], problems


def marginal_of(reduced: Reduced) -> Marginal:
    """The reduced density, for measuring a posterior that the full one has sampled."""
    assert reduced.reduction.integral is not None
    cost = reduced.explicit.cost + reduced.reduction.integral.final_cost
    return Marginal(reduced.reduction.kept, cost, partial(_accurate_near, reduced))


def _accurate_near(
    reduced: Reduced, posterior: np.ndarray, tolerance: float, rng: np.random.Generator
) -> tuple[Target, float] | None:
    """The marginal target and its error. None if any check of the integration fails."""
    points = _some(posterior, 12 + 2 * posterior.shape[1], rng)
    with suppress(Unsuitable):
        # Chains on the full model may have missed a block's other modes.
        if np.abs(_missed(reduced, points[:16])[0]).sum(axis=1).max() > tolerance / 4:
            return None
        reduced, integral, _ = _with_rule(reduced, points, tolerance / 2, rng)
        missing, uncertainty = integral.shortfall(_some(posterior, 128, rng))
        errors = np.mean(missing), *np.sqrt([missing.var() / len(missing), np.mean(uncertainty**2)])
        error = float(np.linalg.norm([*errors, _mean_gap(reduced, posterior, rng)]))
        return (reduced.target, error) if error < tolerance / 2 else None
    return None


def _with_rule(
    reduced: Reduced, points: np.ndarray, tolerance: float, rng: np.random.Generator
) -> tuple[Reduced, Integral, Setting]:
    """The reduction with an integral that is accurate near these posterior points."""
    reduction = reduced.reduction
    assert reduction.integral is not None
    starts = reduced.prior_given(points, rng=rng)[0][:, reduction.continuous]
    rule = reduction.integral.choose_setting(points, starts, tolerance, rng)
    integral = reduction.integral.using(rule, points)
    return replace(reduced, reduction=replace(reduction, integral=integral)), integral, rule


def _integrated(
    reduced: Reduced,
    target: Target,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
    guide: np.ndarray | None,
) -> Estimate:
    integral = reduced.reduction.integral
    if integral is None or integral.is_exact:
        result = estimate_evidence(target, draws, tolerance, rng, context, guide)
        return _compared(reduced, replace(result, setting={}), rng)

    covered, multimodal = _multimodal_under_the_prior(reduced, rng), list[int]()
    previous = -np.inf
    for _ in range(_ROUNDS):
        target = reduced.covering(covered).target if covered else target
        rough = estimate_evidence(
            target, _SURROGATE_DRAWS, _SURROGATE_TOLERANCE, rng, context, guide
        )
        blocks, is_misled = _multimodal_near(reduced, covered, rough.draws, tolerance, rng)
        multimodal, covered = sorted({*multimodal, *blocks}), sorted({*covered, *blocks})
        if not is_misled or abs(rough.log_evidence - previous) < _SURROGATE_TOLERANCE:
            break
        previous = rough.log_evidence
    else:
        raise SeveralModes("each search found further modes of the latent variables")
    # If the quadrature rules disagree, all blocks are treated as multimodal before giving up.
    every = list(range(integral.missed(rough.draws[:1]).shape[1]))
    for blocks in (multimodal, every)[: 1 + (multimodal != every)]:
        try:
            wider = reduced.covering(blocks)
            result, setting = _measured(wider, rough.draws, draws, tolerance, rng, context)
            setting |= {"multimodal": blocks}
            result = replace(
                result,
                stages=rough.stages,
                problems=tuple(dict.fromkeys([*rough.problems, *result.problems])),
                ceiling=np.inf if rough.problems else result.ceiling,
                setting=setting,
            )
            accurate = replace(reduced, reduction=reduced.reduction.using(setting))
            return _compared(accurate, result, rng)
        except Unsuitable as error:
            failure = SeveralModes(str(error)) if multimodal else error
    raise failure


def _missed(reduced: Reduced, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At the possible points: what its other modes add to each block, and the log density."""
    assert reduced.reduction.integral is not None
    x = x[np.isfinite(reduced.explicit.at(x).log_density())]
    gains = np.nan_to_num(reduced.reduction.integral.missed(x), posinf=1e9, neginf=0.0)
    logs = reduced.target.at(x).log_density() if gains.size else np.zeros(len(x))
    return gains, logs + gains.sum(axis=1)


def _multimodal_under_the_prior(reduced: Reduced, rng: np.random.Generator) -> list[int]:
    """The blocks whose other modes would make the surrogate jagged at the best prior draws."""
    gains, logs = _missed(reduced, reduced.explicit.draw(rng, 32))
    return np.flatnonzero((gains[np.argsort(-logs)[:4]] > 1).any(axis=0)).tolist()


def _multimodal_near(
    reduced: Reduced,
    covered: list[int],
    posterior: np.ndarray,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[list[int], bool]:
    """The blocks with mass beyond one mode, and whether any not `covered` move the posterior."""
    gains, logs = _missed(reduced, _some(posterior, 16 + 2 * posterior.shape[1], rng))
    if not gains.size:
        return [], False
    errors = np.abs(gains).max(axis=0)
    order = np.argsort(errors)
    blocks = order[errors[order].cumsum() > tolerance / 4]

    # A group's distant mode may have mass only at a scale of the effects that this posterior never
    # visits. So modes are also sought up to 32 sds out along each global parameter.
    multiples = (-32, -16, -8, -4, 4, 8, 16, 32)
    steps = np.concatenate([k * np.diag(posterior.std(axis=0)) for k in multiples])
    far = np.r_[_some(posterior, len(steps), rng) + steps, reduced.explicit.draw(rng, 16)]
    far_gains, far_logs = _missed(reduced, far)
    # Those modes matter if they lift the density to within 15 nats of the posterior's.
    far_gains = far_gains[far_logs > np.median(logs) - 15.0]
    blocks = np.union1d(blocks, np.nonzero(far_gains > 1)[1])

    new = np.setdiff1d(blocks, covered).astype(int)
    shift, far_shift = gains[:, new].sum(axis=1), far_gains[:, new].sum(axis=1)
    return blocks.tolist(), bool(shift.std() > 1 or np.any(far_shift > shift.mean() + 5))


def _measured(
    reduced: Reduced,
    posterior: np.ndarray,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
) -> tuple[Estimate, Setting]:
    """The estimate with an accurate integral, whose rule is chosen at the surrogate's draws."""
    dim, worst = posterior.shape[1], posterior[:0]
    for _ in range(_ROUNDS):
        points = np.concatenate([worst, _some(posterior, 12 + 2 * dim, rng)])
        refined, integral, rule = _with_rule(reduced, points, tolerance, rng)
        accurate = refined.target
        aim = 0.95 * tolerance  # This leaves room for the rule's own error.
        near = estimate_from(accurate, posterior, draws, aim, rng, context) if dim else None
        # If importance sampling fails, MCMC may follow a funnel, but not on a noisy density.
        if near and not (near.problems and isinstance(integral, Refinable)):
            result = near
        else:
            result = estimate_evidence(accurate, draws, aim, rng, context, posterior)
        posterior, checked = result.draws, _beside(result.draws, reduced.explicit, rng)
        missing, uncertainty = integral.shortfall(checked)
        error = np.sqrt(missing.var(ddof=1) / len(missing) + np.mean(uncertainty**2))
        if error < tolerance:
            break
        worst = checked[np.argsort(np.nan_to_num(-np.abs(uncertainty), nan=-np.inf))[: dim + 4]]
    if not error < max(5 * tolerance, 0.05):
        raise Unsuitable("a finer rule of quadrature gave another value")
    log_evidence = result.log_evidence + float(special.logsumexp(missing, b=1 / len(missing)))
    result = replace(result, log_evidence=log_evidence, mcse=float(np.hypot(result.mcse, error)))
    return result, {"rule": rule, "points": points.tolist()}


def _beside(draws: np.ndarray, target: Target, rng: np.random.Generator) -> np.ndarray:
    """Some draws, each moved a little towards its nearest neighbour.

    The draws themselves would be a poor test, as they avoid points where the integral is too low.
    """
    # A finer rule adds nearly the same at all points, so 128 are enough.
    x = _some(draws, 128, rng)
    distances = distance.cdist(*[x / (x.std(axis=0) + 1e-300)] * 2)
    moved = x + 0.2 * (x[np.where(distances > 0, distances, np.inf).argmin(axis=1)] - x)
    return np.where(np.isfinite(target.at(moved).log_density())[:, None], moved, x)


def _with_integral(explicit: Target, integral: Integral | None) -> Target:
    if integral is None:
        return explicit

    def terms(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_prior, log_likelihood = explicit.terms(x)
        possible, logs = np.isfinite(log_prior + log_likelihood), np.full(len(x), -np.inf)
        with np.errstate(all="ignore"):
            logs[possible] = _sum(log_likelihood[possible], integral(x[possible]))
        return log_prior, logs

    def with_gradient(x: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert explicit.gradient is not None
        log_prior, log_likelihood, gradient = explicit.gradient(x, beta)
        possible, logs = np.isfinite(log_prior + log_likelihood), np.full(len(x), -np.inf)
        with np.errstate(all="ignore"):
            inside, slopes = integral.with_gradient(x[possible])
            logs[possible] = _sum(log_likelihood[possible], inside)
            gradient[possible] += beta * slopes
        return log_prior, logs, gradient

    gradient = with_gradient if integral.has_gradient and explicit.gradient else None
    cost, overhead = explicit.cost + integral.cost, explicit.overhead + integral.overhead
    return replace(explicit, terms=terms, gradient=gradient, cost=cost, overhead=overhead)


def _sum(outside: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Huge terms can only cancel, and their rounding error must not attract draws."""
    return np.where(np.maximum(outside, inside) > 1e13, -np.inf, outside + inside)


def _compared(reduced: Reduced, result: Estimate, rng: np.random.Generator) -> Estimate:
    """The result, with the mean gap between the full and the reduced density added to its error."""
    return replace(result, mcse=float(np.hypot(result.mcse, _mean_gap(reduced, result.draws, rng))))


def _mean_gap(reduced: Reduced, draws: np.ndarray, rng: np.random.Generator) -> float:
    integral = reduced.reduction.integral
    cost = reduced.full.work + reduced.explicit.cost + (integral.cost if integral else 0.0)
    points = _some(draws, int(np.clip(1e8 / cost, 32, 512)), rng)  # About 0.1 s of work.
    gaps = np.concatenate([reduced.gaps(points[chunk], rng) for chunk in chunks(len(points), 32)])
    # A draw counts for at most one nat, so one in 500 may lie where rounding error dominates.
    if (mean := float(np.fmin(np.abs(gaps), 1).mean())) > 3e-3:
        raise Unsuitable("the reduced density did not match the full one at posterior draws")
    return mean


def _some(draws: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return draws[rng.integers(len(draws), size=count)]
