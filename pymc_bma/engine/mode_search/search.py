"""The search for modes that tempering misses.

Tempering finds a mode only if it has mass at intermediate temperatures, and an important one may
have almost none. These searches have other blind spots, and so complement it:

- Optimising from prior draws and from the user's initial values finds a mode by its basin's size.
- Optimising under a weakened prior, which is then restored, comes from the side of the data. It
  finds the mode that a conflict between prior and data hides behind a first-order phase transition.
- Scans resolve every mode along a rugged coordinate.

Rounds go on until one finds no higher mode, and every mode with mass has been reached twice, up to
symmetries. A mode that was found only once suggests others not yet found (Good 1953).
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.budget import Budget, metered
from pymc_bma.engine.mode_search.census import Census, take_census
from pymc_bma.engine.mode_search.laplace import laplace_mixture
from pymc_bma.engine.mode_search.lbfgs import Optima, affordable_starts, maximise, maximise_and_hop
from pymc_bma.engine.mode_search.recombination import Count, recombine
from pymc_bma.engine.mode_search.scan import quantiles, scan, scanned_optima
from pymc_bma.engine.mode_search.weak_prior import climb, weakened
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.reparam.bijector import Composed, transformed
from pymc_bma.engine.reparam.centring import LocScale
from pymc_bma.engine.settings import Scan, Search
from pymc_bma.engine.smc.moves import gradient_at
from pymc_bma.engine.smc.tempering import Run
from pymc_bma.engine.symmetry.fundamental_domain import fit_domain
from pymc_bma.engine.target import Particles, Target

_PATIENT_WORK = 1e9  # The most work to spend while some modes have been found only once.
_UNSEEN = 0.02  # The share of the mass that may be in modes which were found only once.
_SYMMETRY_MODES = 16  # This many of the highest modes are used to look for symmetries.
_RECOMBINED_DIMENSIONS = 100  # In more dimensions, there are too many pairs of coordinates to swap.
_MOST_STARTS = 80  # The most starts of each kind, however cheap the density.
_KNOWN_STARTS = 8  # Tempered points from which the optimiser starts under the weakened prior.
# Factors on the prior's scale, tried until a step of that size changes the likelihood.
_WIDENINGS = (1, 1e2, 1e4, 1e6, 1e8, 1e10, 1e12)
_SCREENED = (100, 30_000)  # The fewest and the most prior draws among which starts are chosen.
_MIXTURE_SCREENING = 16  # A factor on those numbers, for a target that `may_hide_modes`.
_PRIOR_DRAWS = (200, 2000)  # The fewest and the most that give the prior's scales and quantiles.
_DRAWN_ENTRIES = 3e4  # The most numbers (draws times dimensions) that those draws may hold.

_KNOWN = -1
"""The origin of an optimiser run that only confirms what was found before."""

UNFINISHED = (
    "the prior conflicts with the data, and the budget ended before the modes on the data's side "
    "were searched. Centre and scale the data, or widen the prior"
)


class Findings(NamedTuple):
    """What the search found.

    Attributes
    ----------
    modes
        Where each optimiser run ended, in random order.
    derived
        The modes that came from a scan, or from recombining other modes.
    log_density
        The log density at each row of `modes`.
    scale
        The prior's scale, for each coordinate.
    mode_count
        How many modes have mass, up to symmetries.
    is_complete
        Whether further modes are unlikely.
    """

    modes: np.ndarray
    is_independent: np.ndarray  # for each row, whether it was found without tempering's help
    derived: np.ndarray
    log_density: np.ndarray
    scale: np.ndarray
    is_rugged: bool
    mode_count: int
    is_complete: bool
    problems: tuple[str, ...]


def search_modes(
    target: Target, posterior: np.ndarray, effort: int, allowance: float, rng: np.random.Generator
) -> Findings:
    """`posterior` holds the points that tempering found."""
    target, budget = metered(target, allowance)
    draws = target.draw(rng, int(np.clip(_DRAWN_ENTRIES / target.dim, *_PRIOR_DRAWS)))
    draws = np.concatenate([draws[np.isfinite(draws).all(axis=1)], posterior[:_KNOWN_STARTS]])
    # In a funnel the density has no upper limit, and every optimiser run would end there. So the
    # search is made with all group effects non-centred.
    bijector = Composed((LocScale(target.levels),) if target.levels else ())
    known, drawn = bijector.forward(posterior), bijector.forward(draws)
    found = _search(transformed(target, bijector), known, drawn, effort, rng, budget)
    (modes, log_jacobian, _), derived = (
        bijector.inverse(found.modes),
        bijector.inverse(found.derived),
    )
    logs, scale = found.log_density - log_jacobian, robust_scale(draws)[1]
    return found._replace(modes=modes, derived=derived[0], log_density=logs, scale=scale)


def _search(
    target: Target,
    posterior: np.ndarray,
    draws: np.ndarray,
    effort: int,
    rng: np.random.Generator,
    budget: Budget,
) -> Findings:
    scale = robust_scale(np.nan_to_num(draws))[1]
    ends = _optima(target, posterior, draws, scale, effort, rng, budget)
    problems = [UNFINISHED] if not budget.left and _has_better_fit(target, ends) else []
    for round_ in range(1, Search.ROUNDS + 1):
        before, top = _best(ends), ends.x[ends.log_density.argmax()]
        others, grids = scan(target, top, draws, rng, budget)
        scanned = [
            scanned_optima(target, top, grid, scale, rng, budget) for grid in grids if budget.left
        ]
        ends = Optima.joined(ends, *scanned)
        if len(others):
            nearby = maximise(target, others, scale, budget)
            ends = Optima.joined(
                ends, _known_unless(nearby, nearby.log_density > before + Search.LEAST_GAIN)
            )
        census, count = _census(target, ends, scale, rng)
        # A scan visits every mode by design, so there only the highest need be seen again.
        is_patient = _unseen(target, census) > (0.5 if grids else _UNSEEN)
        is_patient &= budget.spent < _PATIENT_WORK * 4**effort
        if is_patient and not grids:
            more = _optima(target, posterior, draws, scale, effort + round_ / 2, rng, budget)
            ends = Optima.joined(ends, more)
            census, count = _census(target, ends, scale, rng)
            is_patient = _unseen(target, census) > _UNSEEN
        is_rising = _best(ends) > before + Search.LEAST_GAIN
        if not budget.left or not (is_rising or is_patient):
            break

    # In a large model's funnels the optimiser never stops rising. Such points are weighed later.
    if is_rising and (grids or (_unseen(target, census) > 0.5 and not target.suits_annealing)):
        problems.append("the search was still finding higher modes when its budget ended")
    if len(scanned) < len(grids) or any(g.unresolved > Scan.NEGLIGIBLE_SHARE for g in grids):
        problems.append(
            "the likelihood has more modes than the budget could scan. If a parameter is a period "
            "or a frequency, narrow its prior"
        )
    rows = rng.permutation(np.flatnonzero(np.isfinite(ends.log_density)))
    modes, derived, is_closed = ends.x[rows], census.x[: len(census.x) * bool(grids)], True
    logs = ends.log_density[rows]
    if _has_several_modes(target, ends, census):
        census, found, is_closed = recombine(
            target, census, count, draws, rng, budget, is_rugged=bool(grids)
        )
        modes, derived = np.r_[modes, found], np.r_[derived, found]
        logs = np.r_[logs, target.at(found).log_density()]
    is_complete = is_closed and (bool(grids) or _unseen(target, census) <= _UNSEEN)
    is_independent = np.r_[ends.origin[rows] != _KNOWN, np.zeros(len(modes) - len(rows), bool)]
    return Findings(
        *(modes, is_independent, derived, logs, scale, bool(grids)),
        *(len(census.x), is_complete, tuple(problems)),
    )


def _best(ends: Optima) -> float:
    return ends.log_density[ends.converged].max(initial=-np.inf)


def _has_better_fit(target: Target, ends: Optima) -> bool:
    """Whether a lower mode has a far higher likelihood. Rounds go on from the highest only."""
    if not ends.converged.any():
        return False
    modes = target.at(ends.x[ends.converged])
    lead = modes.log_likelihood.max() - modes.log_likelihood[modes.log_density().argmax()]
    return bool(lead > Search.ABOVE_TEMPERING + target.dim)


def _census(
    target: Target, ends: Optima, scale: np.ndarray, rng: np.random.Generator
) -> tuple[Census, Count]:
    """The modes at which optimiser runs converged, and a function that clusters more points."""
    x = ends.x[ends.converged]
    ones = np.ones(len(x), int)
    census = take_census(target, x, ones, scale)
    if len(census.x) < 2:
        return census, partial(take_census, target, scale=scale)
    domain = fit_domain(target, census.x[:_SYMMETRY_MODES], rng)

    def count(x: np.ndarray, counts: np.ndarray) -> Census:
        return take_census(domain.summed(target), domain.canonical(x), counts, scale)

    return count(x, ones), count


def _unseen(target: Target, census: Census) -> float:
    """The estimated share of mass not found. It is zero with integers, where it is unreliable."""
    return 0.0 if len(target.discrete) else census.unseen


def _has_several_modes(target: Target, ends: Optima, census: Census) -> bool:
    """Whether to recombine: there are several modes, however light, and no integers."""
    is_lower = ends.converged & (ends.log_density < _best(ends) - Search.LEAST_GAIN)
    is_plural = len(census.x) > 1 or bool(is_lower.any())
    return is_plural and not len(target.discrete) and target.dim <= _RECOMBINED_DIMENSIONS


def outweighs(target: Target, findings: Findings, run: Run) -> bool:
    """Whether the modes hold far more mass than a tempering run found."""
    if (
        not findings.log_density.max(initial=-np.inf)
        > run.particles.log_density().max() + Search.ABOVE_TEMPERING
    ):
        return False
    log_mass = laplace_mixture(target, findings.modes, findings.scale, 1)[1]
    return log_mass > sum(stage.log_increment for stage in run.stages) + Search.ABOVE_TEMPERING


def _optima(
    target: Target,
    posterior: np.ndarray,
    draws: np.ndarray,
    scale: np.ndarray,
    effort: float,
    rng: np.random.Generator,
    budget: Budget,
) -> Optima:
    count = affordable_starts(target, effort, _MOST_STARTS)
    screened = _screened(target, scale, count, effort, rng)
    known = posterior[rng.integers(len(posterior), size=min(count, int(_KNOWN_STARTS * 4**effort)))]
    starts = np.concatenate([known, screened[: len(known) // 2]])
    reach = _likelihood_scale(target, known[0], scale)
    weak, reached = weakened(target), target.at(known)
    from_data = maximise_and_hop(weak, starts, reach, draws, rng, budget)
    # Prior and data conflict if the fit is far better without the prior's pull.
    bar = reached.log_likelihood.max() + Search.ABOVE_TEMPERING + target.dim
    is_known, in_conflict = from_data.origin < len(known), from_data.log_density.max() > bar
    for own in (from_data.rows(is_known), from_data.rows(~is_known)):
        higher = climb(weak, own, reach, draws, rng, budget, in_conflict=in_conflict)
        from_data = Optima.joined(from_data, higher)
    initial = [] if target.initial is None else [target.initial]
    starts = np.concatenate([known[:1], from_data.x, screened, *initial])
    ends = maximise_and_hop(target, starts, scale, draws, rng, budget)
    # An optimum reached from tempering's points is no independent find, unless it is far higher.
    # With integers, copies of one point would all rise to the same chance mode.
    from_known = np.isin(ends.origin, np.flatnonzero(np.r_[True, from_data.origin < len(known)]))
    level = reached.log_density().max() + Search.ABOVE_TEMPERING + target.dim
    return _known_unless(
        ends, ~from_known | ((ends.log_density > level) & (not len(target.discrete)))
    )


def _known_unless(ends: Optima, is_new: np.ndarray) -> Optima:
    return ends._replace(origin=np.where(is_new, ends.origin, _KNOWN))


def _likelihood_scale(target: Target, point: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The prior's scale, widened where a step of that size would not change the likelihood."""
    found, flat = scale.copy(), np.arange(target.dim)[target.continuous][: Scan.COLUMNS]
    flat, level = np.setdiff1d(flat, target.periodic), target.at(point[None]).log_likelihood
    for factor in _WIDENINGS:
        x = np.tile(point, (len(flat), 1))
        x[np.arange(len(flat)), flat] += factor * scale[flat]
        notices = ~(np.abs(target.at(x).log_likelihood - level) < Scan.LEAST_WIGGLE)
        found[flat[notices]] *= factor
        if not len(flat := flat[~notices]):
            break
    return found


def _screened(
    target: Target, scale: np.ndarray, count: int, effort: float, rng: np.random.Generator
) -> np.ndarray:
    """Starting points: `count` random prior draws, the `count` highest and the `count` steepest.

    A narrow mode shows from nearby as a high density, and from afar as a steep slope.
    """
    size = np.clip(Search.WORK / (2 * target.work), *_SCREENED) * 4**effort
    size *= _MIXTURE_SCREENING / 2**effort if target.may_hide_modes else 1
    x = target.draw(rng, int(min(size, _PRIOR_DRAWS[1])))
    # Some priors are slow to draw from, so further points only follow each coordinate's own spread.
    if more := int(size) - len(x):
        x = np.r_[x, _latin_hypercube(np.nan_to_num(x), more, rng)]
    if target.has_gradient:
        particles, gradient = gradient_at(target, x, 1.0)
        keys = [Particles.checked(*particles).log_likelihood]
        keys.append(np.abs(gradient * scale[target.continuous], order="F").max(axis=1))
    else:
        keys = [target.at(x).log_likelihood]
    usable = np.flatnonzero(np.isfinite(keys[0]))
    if len(usable) > count:
        best = (usable[np.argpartition(-key[usable], count)[:count]] for key in keys)
        usable = np.unique([usable[:count], *best])
    return x[rng.permutation(usable)]


def _latin_hypercube(draws: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points whose coordinates are independent, and each spread as in the draws."""
    # Sorted quantiles are interpolated ten times as fast as random ones.
    levels = np.arange(count) + rng.random(count)
    log_odds = np.log(levels / (count - levels))
    return np.transpose([rng.permutation(quantiles(own, log_odds)) for own in np.sort(draws.T)])
