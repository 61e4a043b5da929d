"""Refusals that take a look at the densities: undefined terms and improper priors."""

from collections.abc import Sequence

import numpy as np

from pymc_bma.arrays.program import Program
from pymc_bma.core.errors import EvidenceError
from pymc_bma.engine import Target
from pymc_bma.engine.target import Particles
from pymc_bma.model.parameters import Parameter
from pymc_bma.prepare.densities import Density, Draw

_REAL_PART = 0.002
"""A share of the prior that, if lost, moves the log evidence by a fifth of the usual tolerance."""


def check_defined(density: Density, draw: Draw) -> float:
    """Refuse a model whose terms are NaN, or have invalid parameters, on a real part of the prior.

    A point counts only if it is still at fault when nothing may overflow or underflow. Data
    outside a distribution's support are no fault: their likelihood is truly zero.
    """
    outputs = [x for t in density.terms for x in (t.value, *(holds for holds, _ in t.checks))]
    plain = Program([density.x], outputs)
    count = int(np.clip(1e7 / (plain.cost + 25 * density.x.size + 1), 256, 4000))
    # The verdict is about the model, so it must not depend on the user's seed.
    x = draw(np.random.default_rng(0), count)
    x = x[~np.isinf(x).any(axis=1)]
    x = np.where(np.isnan(x), 0.0, x)
    suspect = np.any([fault for fault, _ in _faults(density, plain(x))], axis=0)
    if suspect.sum() <= _REAL_PART * count:
        return 0.0
    forgiving = Program([density.x], outputs, forgiving=True)
    faults = _faults(density, forgiving(x[suspect]))
    fault, what = max(faults, key=lambda pair: pair[0].sum())
    if sum(fault.sum() for fault, _ in faults) > max(_REAL_PART * count, 1):
        raise EvidenceError(
            f"{what} on about {fault.sum() / count:.1%} of the prior, so the evidence would "
            "silently lose that part. Give the parameters priors that keep it valid (a HalfNormal "
            "for a scale, say), and check the inputs for NaN."
        )
    return 0.0


def _faults(density: Density, results: Sequence[np.ndarray]) -> list[tuple[np.ndarray, str]]:
    """Each point is blamed on the first thing that goes wrong there."""
    values, faults = iter(results), []
    possible = np.ones(len(results[0]), bool)
    priors = {parameter.rv for parameter in density.parameters}
    for term in density.terms:
        value, name = next(values), term.variable.name
        for _, demand in term.checks:
            holds = next(values).reshape(len(value), -1).all(axis=1)
            faults.append((possible & ~holds, f"the parameters of {name!r} are invalid ({demand})"))
            possible = possible & holds
        undefined = ~(value < 1e90)
        faults.append((possible & undefined, f"the log density of {name!r} is NaN or infinite"))
        possible = possible & ~undefined & ((value > -1e90) | (term.variable not in priors))
    return faults


def improper(names: Sequence[str], evidence: str) -> EvidenceError:
    return EvidenceError(
        f"the prior of {', '.join(map(repr, names))} is improper: {evidence}. The evidence is "
        "then undefined. Use a proper prior whose width you can defend, for Bayes factors depend "
        "on it."
    )


def check_tails(prior: Target, density: Density) -> None:
    """Refuse a prior whose mass does not thin out along a variable's axes, or along a ridge."""
    with np.errstate(all="ignore"):
        drawn = prior.at(prior.draw(np.random.default_rng(0), 256 + prior.dim))
        start = drawn.x[drawn.log_density().argmax()]
        for parameter in density.parameters:
            if not parameter.is_periodic and _stays_heavy(prior, start, density, parameter):
                raise improper([parameter.rv.name], "its density does not fall off in the tails")
        for ridge in _ridges(prior, drawn.x[np.isfinite(drawn.log_likelihood)]):
            heights = prior.at(start + np.array([[0.0], [1e6], [1e12]]) * ridge).log_density()
            if np.ptp(heights) < 0.5:
                moved = [
                    p for p in density.parameters if abs(ridge[density.places(p)]).max() > 1e-6
                ]
                raise improper([p.rv.name for p in moved], "its density is flat along a line")


def _stays_heavy(prior: Target, start: np.ndarray, density: Density, parameter: Parameter) -> bool:
    """Looks along each of the variable's axes, and along all of them at once."""
    places = density.places(parameter)
    directions = np.zeros((min(len(places), 50) + 1, prior.dim))
    directions[np.arange(len(directions) - 1), places[:50]] = directions[-1, places] = 1
    directions = np.concatenate([directions, -directions])

    def probe(near: float, far: float) -> tuple[np.ndarray, Particles, Particles]:
        inner, outer = (prior.at(start + r * directions) for r in (near, far))
        return outer.log_density() + np.log(far / near) > inner.log_density() - 0.01, inner, outer

    if parameter.transform is None:
        heavy, inner, outer = probe(1e6, 1e12) if parameter.is_discrete else probe(1e20, 1e40)
    else:
        # On a log scale floating point ends soon after this, unless the density stays in log space.
        heavy, inner, outer = probe(300, 600)
        still_heavy, _, farthest = probe(1e6, 1e12)
        heavy &= still_heavy | ~np.isfinite(farthest.log_likelihood)
    if parameter.stand_in is None:
        # A prior of mass one, however vague, is only undone by a Potential that keeps growing.
        heavy &= outer.log_likelihood > inner.log_likelihood + 1
    return bool(heavy.any())


def _ridges(prior: Target, x: np.ndarray) -> np.ndarray:
    """Directions at right angles to the gradient at every point, each with its opposite."""
    free = np.setdiff1d(np.arange(prior.dim), [*prior.discrete, *prior.periodic])
    if prior.gradient is None or not 1 < len(free) <= 500:
        return np.zeros((0, prior.dim))
    slopes = prior.gradient(x, 1.0)[2][:, free]
    slopes = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes = np.vstack([slopes[np.isfinite(slopes).all(axis=1)], np.zeros((len(free),) * 2)])
    _, sizes, axes = np.linalg.svd(slopes, full_matrices=False)
    ridges = np.zeros((np.sum(sizes < 1e-8), prior.dim))
    ridges[:, free] = axes[sizes < 1e-8]
    return np.concatenate([ridges, -ridges])
