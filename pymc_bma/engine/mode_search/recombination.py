"""Modes that follow from those already found, though no exact symmetry relates them.

If a model's components are nearly exchangeable, swapping their values in one mode leads close to
another, so the optimiser starts from such images. And if separate parts of a model each have
several modes, all their combinations are modes, so it also starts from crossovers, which mix the
coordinates of two modes. A scan of a period misses the modes in which a wave's amplitude has the
other sign and its phase makes up for that, so on a rugged target those are tried too.
"""

from collections.abc import Callable
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy import special

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.mode_search.census import DEPTH, Census
from pymc_bma.engine.mode_search.lbfgs import maximise
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.symmetry.signed_permutations import Lift
from pymc_bma.engine.target import Target

_WORK = 1e8
"""Counted work for one step of the search for exchanges, which is quadratic in the pairs."""

_PAIRS = (6, 150)
"""The fewest and most pairs of coordinates to swap. Those with similar priors come first."""

_STEPS = 8
"""The most pairs in one exchange: the parameters of one component."""

_EXCHANGES = 16
"""How many of the best exchanges the optimiser starts from."""

_CROSSOVERS = 12
"""How many crossovers are tried for each known mode, in each round."""

_LEVELS = 16
"""Prior quantiles at which a coordinate is tried, to make up for another's change of sign."""

_NEGLIGIBLE = 0.003
"""The search ends when a round adds no more than this share of the mass."""

type Count = Callable[[np.ndarray, np.ndarray], Census]
"""Clusters points, each with its count of optimiser runs, into modes up to symmetry."""


class Recombined(NamedTuple):
    """All the modes, the new points that led to them, and whether the search ran to its end."""

    census: Census
    found: np.ndarray
    is_complete: bool


def recombine(
    target: Target,
    census: Census,
    count: Count,
    prior_draws: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
    *,
    is_rugged: bool,
) -> Recombined:
    """Add images and crossovers of the modes, until they lead to no new mass."""
    scale, top = robust_scale(prior_draws)[1], census.x[:1]
    exchanges = _exchanges(target, top[0], prior_draws)
    ends = maximise(target, _images(target, top, exchanges), scale, budget)
    lowest = census.log_density[0] - DEPTH
    is_useful = [
        log > lowest and _mass(count(np.r_[top, x[None]], np.ones(2, int))) > _NEGLIGIBLE + level
        for level in [_mass(count(top, np.ones(1, int)))]
        for x, log in zip(ends.x, ends.log_density)
    ]
    exchanges, frontier, found = exchanges[np.array(is_useful, bool)], census.x, top[:0]
    while budget.left:
        starts = [_images(target, frontier, exchanges), _crossovers(target, census, count, rng)]
        starts += _compensated_flips(target, frontier, prior_draws) if is_rugged else []
        ends = maximise(target, np.concatenate(starts), scale, budget)
        x = ends.x[ends.log_density > census.log_density[0] - DEPTH]
        # A derived mode was not found by luck. Counting it twice keeps it out of `Census.unseen`.
        new = count(np.r_[census.x, x], np.r_[census.counts, np.full(len(x), 2)])
        is_rising, found = _mass(new) > _mass(census) + _NEGLIGIBLE, np.r_[found, x]
        census, frontier = new, _beyond(new, census)
        if not is_rising:
            return Recombined(census, found, True)
    return Recombined(census, found, False)


def _mass(census: Census) -> float:
    return float(special.logsumexp(census.log_density))


def _beyond(new: Census, old: Census) -> np.ndarray:
    """The modes of `new` that are not at the very points of `old`."""
    return new.x[~np.isin(new.log_density, old.log_density)]


def _crossovers(
    target: Target, census: Census, count: Count, rng: np.random.Generator
) -> np.ndarray:
    """New high points that take each coordinate from one of two modes.

    They take it from the mode that differs more from a third, so that both modes' changes combine.
    """
    if len(census.x) < 3:
        return census.x[:0]
    chosen = rng.choice(len(census.x), (3, _CROSSOVERS * len(census.x)), p=census.shares)
    first, second, third = census.x[np.unique(chosen, axis=1)]
    x = np.unique(np.where(np.abs(first - third) > np.abs(second - third), first, second), axis=0)
    x = x[target.at(x).log_density() > census.log_density[0] - DEPTH]
    return _beyond(count(np.r_[census.x, x], np.ones(len(census.x) + len(x), int)), census)


def _compensated_flips(target: Target, x: np.ndarray, prior_draws: np.ndarray) -> list[np.ndarray]:
    """Each mode with one sign changed, if moving one other coordinate undoes most of the loss."""
    lift, flips, found = Lift.of(target), _signed(target, prior_draws), []
    levels = np.quantile(prior_draws, (np.arange(_LEVELS) + 0.5) / _LEVELS, axis=0)
    most = max(int(_WORK / (1 + len(flips) * levels.size * target.work)), 4)
    for mode, column in product(x[:most], flips):
        sign = lift.swapped(lift.identity, column, lift.negative(column))
        flipped = _images(target, mode[None], sign[None])
        is_moved = np.delete(np.eye(target.dim, dtype=bool), column, axis=0)
        tried = np.where(is_moved[:, None], levels, flipped).reshape(-1, target.dim)
        top, low, *logs = target.at(np.r_[mode[None], flipped, tried]).log_density()
        if -np.inf < low < top and top - max(logs, default=low) < (top - low) / 4:
            found.append(tried[[np.argmax(logs)]])
    return found


def _signed(target: Target, prior_draws: np.ndarray) -> np.ndarray:
    """The coordinates whose priors are centred near zero."""
    middle, spread = robust_scale(_values(target, prior_draws)[:, : target.dim])
    return np.flatnonzero(np.abs(middle) < spread)


def _values(target: Target, x: np.ndarray) -> np.ndarray:
    """Lifted points with each interval on its own scale, since their bounds may differ."""
    x, (columns, lower, upper) = x.copy(), target.intervals
    x[:, columns] = lower + (upper - lower) * special.expit(x[:, columns])
    return Lift.of(target)(x)


def _images(target: Target, x: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """The image of every point under every permutation. A value out of bounds gives NaN."""
    images = Lift.of(target).project(_values(target, x)[:, permutations]).reshape(-1, target.dim)
    columns, lower, upper = target.intervals
    images[:, columns] = special.logit((images[:, columns] - lower) / (upper - lower))
    return images


def _exchanges(target: Target, mode: np.ndarray, prior_draws: np.ndarray) -> np.ndarray:
    """Permutations that begin with one swap, and add others while that restores the density."""
    lift = Lift.of(target)

    def log_densities(permutations: np.ndarray) -> np.ndarray:
        return target.at(_images(target, mode[None], permutations)).log_density()

    middle, spread = robust_scale(_values(target, prior_draws)[:, : lift.size])
    pairs = np.array([*combinations(range(lift.size), 2)], int).reshape(-1, 2).T
    unlike = np.abs(np.subtract(*middle[pairs])) / np.hypot(*spread[pairs])
    unlike += np.abs(np.subtract(*np.log(spread[pairs])))
    most = int(np.clip(np.sqrt(_WORK / target.work), *_PAIRS))
    pairs = pairs[:, np.argsort(unlike, kind="stable")[:most]]
    # Swapping the components of a two-component mixture turns its weight w into 1 - w, which
    # negates logit(w). So each coordinate whose prior is centred near zero may also change sign.
    flips = _signed(target, prior_draws)[:most]
    moves = [
        lift.swapped(lift.identity, *pair) for pair in (*pairs.T, *np.c_[flips, flips + lift.size])
    ]
    if not len(swaps := np.array(moves, int).reshape(-1, 2 * lift.size)):
        return swaps
    logs = log_densities(swaps)
    swaps, logs = swaps[np.isfinite(logs)], logs[np.isfinite(logs)]
    states, finished = swaps, [(swaps[:0], logs[:0])]
    for _ in range(_STEPS):
        is_apart = ~((states != lift.identity) @ (swaps != lift.identity).T)
        rows, columns = np.nonzero(is_apart)
        tried = np.full(is_apart.shape, -np.inf)
        tried[rows, columns] = log_densities(np.take_along_axis(states[rows], swaps[columns], 1))
        gains = tried.max(axis=1, initial=-np.inf) > logs + 0.5
        finished.append((states[~gains], logs[~gains]))
        if not gains.any():
            break
        longer = np.take_along_axis(states[gains], swaps[tried[gains].argmax(axis=1)], axis=1)
        states, kept = np.unique(longer, axis=0, return_index=True)
        logs = tried[gains].max(axis=1)[kept]
    states, logs = map(np.concatenate, zip(*finished))
    # Swapping two nearly equal values scores best but stays in the same mode, so demand a valley.
    between = target.at((mode + _images(target, mode[None], states)) / 2).log_density()
    states, logs = states[between < logs - 0.5], logs[between < logs - 0.5]
    states, kept = np.unique(states, axis=0, return_index=True)
    return states[np.argsort(-logs[kept], kind="stable")[:_EXCHANGES]]
