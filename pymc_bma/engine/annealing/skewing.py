"""A bijector that removes the skew of single coordinates.

The log of a scale that the data hardly inform has an exponential tail on one side and a wall on the
other. Each adds about a half to the variance of a normal reference's log weights, and the wall
limits the step size. Shrinkage priors have hundreds of them.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from pymc_bma.engine.reparam.bijector import Pullback
from pymc_bma.engine.smc.moves import gradient_at
from pymc_bma.engine.target import Target

_SKEWS = np.linspace(-0.8, 0.8, 33)

_LEAST_SKEW = 0.12
"""Less may be the noise of a few hundred draws."""

_TIED = 6
"""A coordinate with this many times its conditional variance is on a ridge, which would be bent."""


def _skewed(u: np.ndarray, skew: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A map that is quadratic on one side and has slope 1/3 on the other, with two derivatives."""
    v = skew * u
    root = np.sqrt(1 + v * v)
    w = root + v
    rise = w * w / root
    return (1 + 2 * w) * u / 3, (1 + 2 * rise) / 3, 2 / 3 * skew * rise * (2 - v / root) / root


@dataclass(frozen=True)
class Skewing:
    """`x = centre + scale * skewed(u)` in some columns."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    skew: np.ndarray

    def forward(self, x: np.ndarray) -> np.ndarray:
        u, goal = x.copy(), (x[:, self.columns] - self.centre) / self.scale
        own = np.arcsinh(goal)
        for _ in range(20):  # The map is monotone and convex or concave, so Newton converges.
            value, slope, _ = _skewed(own, self.skew)
            own = own - (value - goal) / slope
        u[:, self.columns] = own
        return u

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x, (value, slope, bend) = u.copy(), _skewed(u[:, self.columns], self.skew)
        x[:, self.columns] = self.centre + self.scale * value
        stretch = self.scale * slope

        def pullback(gradient: np.ndarray) -> np.ndarray:
            gradient = gradient.copy()
            gradient[:, self.columns] = gradient[:, self.columns] * stretch + bend / slope
            return gradient

        return x, np.log(stretch).sum(axis=1), pullback


def fit_skewing(target: Target, x: np.ndarray, rng: np.random.Generator) -> Skewing | None:
    """Match each coordinate's quantiles to those of a skewed normal, by least squares."""
    levels = np.linspace(-2.2, 2.2, 12)
    quantiles = np.quantile(x, special.ndtr(levels), axis=0)
    shapes = _skewed(levels, _SKEWS[:, None])[0]
    offsets = shapes - shapes.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(offsets, axis=1)
    products = offsets / norms[:, None] @ quantiles
    best = products.argmax(axis=0)
    scale = products.max(axis=0) / norms[best]
    centre = quantiles.mean(axis=0) - scale * shapes.mean(axis=1)[best]
    ties = x.var(axis=0) * gradient_at(target, x[:: 1 + len(x) // 256], 1.0)[1].var(axis=0)
    columns = np.flatnonzero((np.abs(_SKEWS[best]) > _LEAST_SKEW) & (ties < _TIED) & (scale > 0))
    own = (part[columns] for part in (centre, scale, _SKEWS[best]))
    return Skewing(columns, *own) if len(columns) else None
