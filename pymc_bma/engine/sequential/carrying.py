"""The evidence of the first k rows for every k, by iterated batch importance sampling.

Particles from the posterior of some first rows are weighted by the likelihood of the next rows, for
as long as their effective number allows. Then they are resampled and moved (Chopin 2002). A row
that is too surprising to take whole is taken in by tempering.

The particles live on islands that resample apart, so the spread of the islands' estimates gives the
Monte Carlo error (Vergé, Dubarry, Del Moral and Moulines 2015).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.context import Context
from pymc_bma.engine.mixture import fit_mixture, log_sum_exp
from pymc_bma.engine.reparam.bijector import transformed
from pymc_bma.engine.reparam.choice import choose_bijector
from pymc_bma.engine.reparam.folding import plain_fold
from pymc_bma.engine.smc import moves
from pymc_bma.engine.smc.rejuvenation import rejuvenate
from pymc_bma.engine.smc.resampling import next_temperature_step, systematic
from pymc_bma.engine.target import Particles, Target

ISLANDS = 16
"""Enough to know the error to within a fifth of itself."""

_ESS_FRACTION = 0.5
"""Particles are moved when their effective number falls below this share: the usual choice."""

_MOST_TEMPERATURES = 200
"""For one row. Even a prior that is 1e100 times too wide needs fewer."""

_BLOCK_ENTRIES = 2**19
"""Particles times rows that are weighted at once, so that the work stays in the cache."""

_COMPONENTS = {1: 30, 6: 10}
"""The sizes of mixture that fresh proposals are drawn from, each with its largest dimension."""

_LEAST_ACCEPTANCE = 0.35
"""Below this, repeating fresh proposals would cost more than following the gradient."""

_UNMOVED = 0.1
"""Proposals are repeated until at most this share of the particles is expected to remain a copy."""


@dataclass(frozen=True)
class Rows:
    """A likelihood that is a product over rows, each given those before it.

    Attributes
    ----------
    target
        `(start, stop)` to a target whose likelihood is that of those rows, and whose prior is the
        model's prior times the likelihood of the earlier ones.
    terms
        `(start, stop, x)` to the log likelihood of each of those rows, of shape (n, rows).
    """

    target: Callable[[int, int], Target]
    terms: Callable[[int, int, np.ndarray], np.ndarray]


class Population(NamedTuple):
    """Points from the posterior of the first `rows` rows."""

    rows: int
    x: np.ndarray


class Path(NamedTuple):
    """Each island's log density of the rows so far, given those before the start.

    `log_density` has shape (islands, rows). It is minus infinity where no particle survived.
    """

    log_density: np.ndarray
    populations: list[Population]


def carry(
    rows: Rows, start: Population, stop: int, rng: np.random.Generator, context: Context
) -> Path:
    """Carry the particles, whose number is a multiple of `ISLANDS`, on to `stop` rows."""
    path = np.full((ISLANDS, stop - start.rows), -np.inf)
    populations, level = [start], np.zeros(ISLANDS)
    step = moves.first_step(start.x.shape[1])
    while (first := populations[-1].rows) < stop and np.isfinite(level).any():
        context.stop_if_cancelled()
        x = populations[-1].x
        gains, log_weights = _weighted(rows, populations[-1], stop)
        last = first + max(gains.shape[1], 1)
        if not gains.size:
            x, gain, step = _tempered(rows.target(first, last), x, step, rng)
            gains = gain[:, None]
        elif last < stop:
            x = x[_resampled(log_weights, rng)]
            x, step = _moved(rows.target(0, last), x, 1.0, step, rng)
        path[:, first - start.rows : last - start.rows] = level[:, None] + gains
        level = level + gains[:, -1]
        populations.append(Population(last, x))
    return Path(path, populations[:-1])


def _weighted(rows: Rows, population: Population, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Each island's log density of as many next rows as the weights allow, and the last weights."""
    (row, x), gains = population, [np.zeros((ISLANDS, 0))]
    log_weights = np.zeros(len(x))
    while row < stop:
        end = min(stop, row + int(np.clip(row // 2, 4, max(_BLOCK_ENTRIES // len(x), 4))))
        logs = rows.terms(row, end, x).cumsum(axis=1) + log_weights[:, None]
        top = logs.max(axis=0)
        weights = np.exp(logs - top)
        sums = weights.reshape(ISLANDS, -1, end - row).mean(axis=1)
        ess = sums.mean(axis=0) ** 2 * len(x) / np.einsum("ij,ij->j", weights, weights)
        taken = int(np.argmin(np.append(ess >= _ESS_FRACTION, False)))
        gains.append(np.log(sums[:, :taken]) + top[:taken])
        log_weights = logs[:, taken - 1] if taken else log_weights
        if row + taken < end:
            break
        row = end
    return np.hstack(gains), log_weights


def _tempered(
    target: Target, x: np.ndarray, step: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, float]:
    """The particles after one row, each island's log density of it, and the next step size."""
    beta, gain = 0.0, np.zeros(ISLANDS)
    for _ in range(_MOST_TEMPERATURES):
        logs = target.at(x).log_likelihood
        if not (possible := np.isfinite(logs)).any():
            break
        rise = next_temperature_step(logs[possible], 1 - beta, _ESS_FRACTION)
        beta = 1.0 if rise == 1 - beta else beta + rise
        gain += log_sum_exp(rise * logs.reshape(ISLANDS, -1).T) - np.log(len(x) // ISLANDS)
        x, step = _moved(target, x[_resampled(rise * logs, rng)], beta, step, rng)
        if beta == 1:
            return x, gain, step
    return x, np.full(ISLANDS, -np.inf), step


def _resampled(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Within each island. One with no survivor takes the others' particles, but has no weight."""
    chosen = []
    for island in np.arange(len(log_weights)).reshape(ISLANDS, -1):
        pool = island if np.isfinite(log_weights[island]).any() else np.arange(len(log_weights))
        weights = np.exp(log_weights[pool] - log_weights[pool].max())
        chosen.append(pool[systematic(weights, len(island), rng)])
    return np.concatenate(chosen)


def _moved(
    target: Target, x: np.ndarray, beta: float, step: float, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """By fresh proposals, which cost one evaluation each, or else by all the engine's moves."""
    fold = plain_fold(target)
    target, x = fold.of(target), fold.fold(x)
    if not target.levels:
        particles, suffices = _refreshed(target, x, beta, rng)
        if suffices:
            return particles.x, step
        x = particles.x
    # The first rows leave a hierarchy close to its prior, which is a funnel.
    bijector = choose_bijector(target, x, rng)
    target = transformed(target, bijector)
    particles, suffices = _refreshed(target, bijector.forward(x), beta, rng)
    if not suffices:
        effort = int(target.may_hide_modes)
        particles, step, _ = rejuvenate(target, particles, beta, step, effort, rng)
    return bijector.inverse(particles.x)[0], step


def _refreshed(
    target: Target, x: np.ndarray, beta: float, rng: np.random.Generator
) -> tuple[Particles, bool]:
    """The particles after independent proposals, and whether enough of those were accepted."""
    particles = target.at(x)
    for components in (count for count, most in _COMPONENTS.items() if target.dim <= most):
        # Each half moves by what the other has seen. Tuning on itself would inflate the evidence.
        halves, unmoved = np.split(particles.x, 2)[::-1], 1.0
        mixtures = [fit_mixture(half, target.discrete, components, rng) for half in halves]
        while unmoved > _UNMOVED:
            particles, acceptance = moves.independent(target, particles, beta, mixtures, rng)
            if acceptance < _LEAST_ACCEPTANCE:
                break
            unmoved *= 1 - acceptance
        else:
            return particles, True
    return particles, False
