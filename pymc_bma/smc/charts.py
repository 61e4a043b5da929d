"""Changes of variables, and the one that opens the neck of a hierarchical prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from pymc_bma.smc.moments import robust_scale
from pymc_bma.smc.target import Level, Target

type Pullback = Callable[[np.ndarray], np.ndarray]


class Chart(Protocol):
    def straighten(self, x: np.ndarray) -> np.ndarray:
        """The new coordinates `u` of points."""

    def restore(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        """The points, the log Jacobian, and what takes a gradient at them to one in `u`."""


def charted(target: Target, chart: Chart) -> Target:
    """The same integral, over the chart's coordinates."""

    def terms(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, log_jacobian, _ = chart.restore(u)
        base, tilt = target.terms(x)
        return base + log_jacobian, tilt

    def slope(u: np.ndarray, beta: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        assert target.slope is not None
        x, log_jacobian, pullback = chart.restore(u)
        base, tilt, gradient = target.slope(x, beta)
        return base + log_jacobian, tilt, pullback(gradient)

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        return chart.straighten(target.draw(rng, count))

    return replace(target, draw=draw, terms=terms, slope=target.slope and slope)


@dataclass(frozen=True)
class NonCentred:
    """Each level's coordinates in units of their own prior. Parents come before children."""

    levels: Sequence[Level]

    def straighten(self, x: np.ndarray) -> np.ndarray:
        u = x.copy()
        for level in self.levels:
            location, log_scale = level.prior(x)
            u[:, level.columns] = (x[:, level.columns] - location) * np.exp(-log_scale)
        return u

    def restore(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x, log_jacobian, scales = u.copy(), np.zeros(len(u)), []
        for level in self.levels:
            location, log_scale = level.prior(x)
            scales.append(np.exp(log_scale))
            x[:, level.columns] = location + scales[-1] * u[:, level.columns]
            log_jacobian += log_scale.sum(axis=1)

        def pullback(gradient: np.ndarray) -> np.ndarray:
            for level, scale in zip(self.levels[::-1], scales[::-1]):
                own = gradient[:, level.columns]
                gradient = gradient + level.pull(x, own, own * scale * u[:, level.columns] + 1)[0]
                gradient[:, level.columns] = own * scale
            return gradient

        return x, log_jacobian, pullback


def necks(target: Target, x: np.ndarray, rng: np.random.Generator) -> NonCentred:
    """The levels whose prior can get as narrow as the posterior points `x` are spread.

    Their posterior then runs on into a neck that no chain enters as it is written. Where the data
    are much sharper than the prior, the written form is the better one.
    """
    chosen, draws = [], target.draw(rng, 100) if target.levels else x
    for level in target.levels:
        units = NonCentred([level]).straighten(draws)[:, level.columns]
        scales = np.exp(np.quantile(level.prior(x)[1], 0.02, axis=0))
        narrowest = scales * robust_scale(np.nan_to_num(units))[1]
        if np.median(narrowest / robust_scale(x[:, level.columns])[1]) < 1:
            chosen.append(level)
    return NonCentred(chosen)
