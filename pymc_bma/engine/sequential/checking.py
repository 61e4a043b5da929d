"""Carried evidences, checked against full fits.

Particles cannot cross to a mode that wins only after more rows, and their weights give no sign of
it. So the rows are cut into stretches, with a full fit and its mode search at each cut. Particles
start from one fit and must arrive at the evidence of the next. If they do not, the stretch is cut
in two, down to a single row, whose density is then the ratio of two full fits.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.context import Context
from pymc_bma.engine.mixture import log_sum_exp
from pymc_bma.engine.sequential.carrying import ISLANDS, Path, Population, Rows, carry

_CUTS = (1 / 16, 1 / 2)
"""Shares of the rows. The posterior changes most among the first rows, so one cut is early."""

_LEAST_CUT = 10
"""Rows. With fewer the posterior is often a funnel, which is slow to fit."""

_ERRORS = 3.0
"""Two estimates disagree if they are this many standard errors apart."""

_ALLOWED_ERROR = {1: 2, 15: 5}
"""In tolerances, by dimension, since each adds resamplings. Beyond five, checks prove little."""


class Anchor(NamedTuple):
    """A full fit to some first rows."""

    log_evidence: float
    mcse: float
    draws: np.ndarray


class Stretch(NamedTuple):
    """What is known of consecutive rows.

    Attributes
    ----------
    log_evidence, mcse
        Of all the rows up to and including each.
    log_density
        Of each row, given those before it.
    noise
        Of shape (islands, rows). Summed over any rows, its squares add up to the Monte Carlo
        variance of the sum of their `log_density`.
    populations
        The particles, each time that they were moved.
    """

    log_evidence: np.ndarray
    mcse: np.ndarray
    log_density: np.ndarray
    noise: np.ndarray
    populations: list[Population]


def carry_checked(
    rows: Rows,
    anchor: Callable[[int], Anchor],
    start: int,
    stop: int,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
) -> Stretch:
    """The rows from `start` to `stop`. `anchor` fits the first so many rows, and remembers."""

    def stretches(first: int, last: int, path: Path | None = None) -> Iterator[Stretch]:
        before, after = anchor(first), anchor(last)
        if path is None:
            path = carry(rows, Population(first, before.draws), last, rng, context)
        stretch = _summed(before, path, first, last)
        miss = abs(stretch.log_evidence[-1] - after.log_evidence)
        # The constant allows for rounding where there is no parameter, and so no error.
        agrees = miss <= _ERRORS * np.hypot(stretch.mcse[-1], after.mcse) + 1e-6
        variance = stretch.mcse**2 - before.mcse**2
        allowed = np.interp(before.draws.shape[1], [*_ALLOWED_ERROR], [*_ALLOWED_ERROR.values()])
        if agrees and variance.max() <= (allowed * tolerance) ** 2:
            yield stretch
        elif last == first + 1:
            yield _ratio(before, after, first)
        else:
            # A disagreement could start anywhere, but it is known where the error has grown.
            half = np.argmax(variance > variance.max() / 2) + 1 if agrees else (last - first) // 2
            middle = min(first + int(half), last - 1)
            yield from stretches(first, middle, path)
            yield from stretches(middle, last)

    cuts = [cut for share in _CUTS if (cut := int(share * stop)) >= max(2 * start, _LEAST_CUT)]
    with np.errstate(all="ignore"):
        parts = [one for ends in pairwise([start, *cuts, stop]) for one in stretches(*ends)]
    *arrays, populations = zip(*parts)
    log_evidence, mcse, log_density, noise = map(np.hstack, arrays)
    return Stretch(log_evidence, mcse, log_density, noise, [p for one in populations for p in one])


def _summed(before: Anchor, path: Path, first: int, last: int) -> Stretch:
    """The islands' mean, as far as `last` rows."""
    islands = path.log_density[:, : last - first]
    total = log_sum_exp(islands)
    deviation = (np.exp(islands - total) - 1 / ISLANDS) * np.sqrt(ISLANDS / (ISLANDS - 1))
    gain = total - np.log(ISLANDS)
    return Stretch(
        before.log_evidence + gain,
        np.hypot(before.mcse, np.linalg.norm(deviation, axis=0)),
        np.diff(gain, prepend=0),
        np.diff(deviation, prepend=0),
        [population for population in path.populations if population.rows < last],
    )


def _ratio(before: Anchor, after: Anchor, row: int) -> Stretch:
    return Stretch(
        np.array([after.log_evidence]),
        np.array([after.mcse]),
        np.array([after.log_evidence - before.log_evidence]),
        np.full((ISLANDS, 1), np.hypot(before.mcse, after.mcse) / np.sqrt(ISLANDS)),
        [Population(row, before.draws)],
    )
