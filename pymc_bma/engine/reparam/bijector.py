"""Changes of variables."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from pymc_bma.engine.target import Target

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
