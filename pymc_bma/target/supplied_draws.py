"""The draws of a pair `(model, idata)`: whether they are this model's, and fit to be its posterior.

The engine samples in any case, so its draws are there to compare with. A difference counts if it
is both significant, allowing for the number of comparisons, and large enough to matter.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy import special, stats

from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import SAMPLE_DIMS
from pymc_bma.model.observations import read_data
from pymc_bma.target.guide import points_of, posterior_in, values_of
from pymc_bma.target.problem import Problem

COMPARED_DRAWS = 1000
"""The fewest draws of the engine that the supplied ones are compared with."""

_LARGEST_R_HAT, _LEAST_ESS = 1.05, 100
"""Looser than the usual 1.01 and 400, which sound runs often miss somewhere in a large model."""

_FALSE_ALARMS = 0.002
_LEAST_EFFECT = 0.2
"""In standard deviations. A mode with 5% of the mass is just above it."""

_BATCHES, _PAIRS = 32, 300

_SCORED_DRAWS = 2000
"""Draws at which the gradient is tested. They show a shift of a fifth of an sd."""


class SuppliedDraws(NamedTuple):
    """The free variables as given, and some of them as (chain, draw, coordinate) of the target.

    `flaw` says why they cannot be a posterior, if that shows without the engine's draws.
    """

    posterior: xr.Dataset
    points: np.ndarray
    flaw: str | None


def read_draws(problem: Problem, idata: Any) -> SuppliedDraws:
    """Refuses the draws of other variables or other data."""
    model, what = problem.model, "its idata"
    given, lower = posterior_in(idata, model, what), model.conditioned()
    variables = (*model.free, *model.deterministics, *model.values.values())
    if model.bambi:
        variables += tuple(model.bambi.spec.backend.model.deterministics)
    known = {variable.name for variable in variables}
    # Bambi's group effects may get offsets that a centred model lacks, and nutpie's transformed
    # values end in two underscores.
    if extra := [
        n for n in map(str, given) if n not in known and not n.endswith(("__", "_offset"))
    ]:
        raise EvidenceError(
            f"its idata has the variables {extra}, which the model lacks. If they are this model's "
            "draws and you added those, drop them. Another model's draws can go in guide=."
        )
    lead = {dim: np.arange(given.sizes[dim]) for dim in SAMPLE_DIMS}
    arrays = {rv.name: values_of(given, rv, model, lower(rv).shape, what) for rv in model.free}
    posterior = model.dataset(arrays, lead)
    if isinstance(idata, xr.DataTree):
        _check_data(problem, idata)
    points = points_of(problem, posterior, what)
    return SuppliedDraws(posterior, points, _flaw(problem, _comparable(problem, points)))


def _check_data(problem: Problem, idata: xr.DataTree) -> None:
    """The order of the rows has no bearing on a posterior, so only the values are compared."""

    def same(a: np.ndarray, b: np.ndarray) -> bool:
        if a.dtype.kind not in "biuf" or b.dtype.kind not in "biuf":
            return True
        a, b = (np.sort(x.astype(float), axis=None) for x in (a, b))
        return a.size == b.size and np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)

    model, data = problem.model, read_data(problem.model, problem.declared)
    groups: Mapping[str, Any] = {name: node.data_vars for name, node in idata.children.items()}
    observed, inputs = groups.get("observed_data", {}), groups.get("constant_data", {})
    differing = [
        rv.name
        for rv in model.observed
        if observed and not any(same(data[rv.name], x.values) for x in observed.values())
    ]
    differing += [name for name in observed if len(observed) > len(data) and name not in data]
    differing += [
        name
        for name, ours in model.constant_data().items()
        if name in inputs and not model.bambi and not same(ours.values, inputs[name].values)
    ]
    if differing:
        raise EvidenceError(
            f"its idata was sampled with other data: {differing} differ. Sample it again, or pass "
            "these draws as a mere hint, in guide=."
        )


def _comparable(problem: Problem, x: np.ndarray) -> np.ndarray:
    # A value that was rounded onto its bound has an infinite coordinate.
    x, target = np.nan_to_num(x, nan=np.nan, posinf=30, neginf=-300), problem.target
    x[..., target.discrete] = np.rint(x[..., target.discrete])
    x[..., target.periodic] %= 2 * np.pi
    return x


def _names(problem: Problem) -> list[str]:
    return [p.rv.name for p in problem.integrated for _ in p.columns]


def _flaw(problem: Problem, theirs: np.ndarray) -> str | None:
    if not (names := _names(problem)):
        return None
    if np.isnan(theirs).any():
        return (
            f"some values of {names[np.isnan(theirs).any(axis=(0, 1)).argmax()]!r} are impossible"
        )
    if theirs.shape[1] < _BATCHES or theirs[..., 0].size < _LEAST_ESS:
        return f"they are too few to check, {theirs.shape[1]} in each chain"
    r_hat, ess = _convergence(theirs)
    if r_hat.max() > _LARGEST_R_HAT:
        return (
            f"they have not converged: {names[r_hat.argmax()]!r} has an R-hat of {r_hat.max():.2f}"
        )
    if ess.min() < _LEAST_ESS:
        return f"{names[ess.argmin()]!r} has an effective sample size of only {ess.min():.0f}"
    return None


def objection(problem: Problem, supplied: SuppliedDraws, own: np.ndarray) -> str | None:
    """Why the supplied draws are not the posterior, of which `own` are the engine's draws."""
    target, names = problem.target, _names(problem)
    if supplied.flaw or not names:
        return supplied.flaw
    theirs, ours = (_comparable(problem, x) for x in (supplied.points, own[None]))
    if (gradient := target.gradient) is not None and target.threadsafe:

        def scores(x: np.ndarray) -> np.ndarray:
            x = x[:, :: max(x[..., 0].size // _SCORED_DRAWS, 1)]
            found = gradient(x.reshape(-1, target.dim), 1.0)[2].reshape(x.shape)
            return np.nan_to_num(found, posinf=0, neginf=0)

        # Stein's identity. Where the density has a wall or a jump, the engine's draws break it too.
        if (effects := _effects(found := scores(theirs), None)).any():
            effects = np.minimum(effects, _effects(found, scores(ours)))
        if effects.any():
            return (
                f"the gradient of the log density in {names[effects.argmax()]!r} does not have "
                "mean zero under them, so they are of another prior, likelihood or data set"
            )
    features, columns = _features(np.quantile(ours[0], [0.05, 0.5, 0.95], axis=0))
    if (effects := _effects(features(theirs), features(ours))).any():
        return (
            f"they lack mass in {names[columns[effects.argmax()]]!r} that the search found, such "
            "as other modes or swapped labels"
        )
    return None


def _features(quantiles: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    """Which side of each quantile a point is on, and which coordinate each of those tells about.

    Pairs of coordinates show modes that are missing from no single one.
    """
    dim = quantiles.shape[1]
    first, second = np.random.default_rng(0).integers(dim, size=(2, min(_PAIRS, 3 * dim**2)))

    def features(x: np.ndarray) -> np.ndarray:
        low, middle, high = (x <= level for level in quantiles)
        return np.concatenate([low, middle, high, middle[..., first] ^ middle[..., second]], axis=2)

    return features, np.r_[np.tile(np.arange(dim), 3), first]


def _batch_means(x: np.ndarray) -> np.ndarray:
    """Of (chain, draw, feature), by batches of consecutive draws within each chain."""
    batches = np.array_split(x, min(-(-_BATCHES // len(x)), x.shape[1]), axis=1)
    return np.concatenate([batch.mean(axis=1) for batch in batches])


def _effects(x: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    """Each feature's difference in mean, from zero or the other's, in sds, if it counts."""
    samples = [x] if other is None else [x, other]
    means = [_batch_means(one) for one in samples]
    gap = np.abs(means[0].mean(axis=0) - (0 if other is None else means[1].mean(axis=0)))
    error = np.sqrt(sum(one.var(axis=0, ddof=1) / len(one) for one in means))
    spread = np.max([one.std(axis=(0, 1)) for one in samples], axis=0)
    limit = stats.t.isf(_FALSE_ALARMS / (2 * x.shape[2]), _BATCHES - 1)
    counts = (gap > limit * error) & (gap > _LEAST_EFFECT * spread)
    return np.where(counts, gap / np.maximum(spread, 1e-300), 0)


def _convergence(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each coordinate's split R-hat and effective sample size, from normal scores of its ranks.

    The R-hat is that of Vehtari and others (2021), and the sample size is from batch means.
    """
    count, half = x[..., 0].size, x.shape[1] // 2
    ranks = stats.rankdata(x.reshape(count, -1), axis=0).reshape(x.shape)
    z = special.ndtri((ranks - 0.375) / (count + 0.25))
    halves, batches = np.concatenate([z[:, :half], z[:, -half:]]), _batch_means(z)
    within, between = (
        halves.var(axis=1, ddof=1).mean(axis=0),
        halves.mean(axis=1).var(axis=0, ddof=1),
    )
    # An integer may rightly never move. If it should, the engine's draws show that.
    moves = np.ptp(x, axis=(0, 1)) > 0
    with np.errstate(all="ignore"):
        r_hat = np.sqrt((half - 1) / half + between / within)
        ess = len(batches) * z.var(axis=(0, 1)) / batches.var(axis=0, ddof=1)
    return np.where(moves, r_hat, 1.0), np.where(moves, ess, count)
