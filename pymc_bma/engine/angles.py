"""Uniform parameters that are really angles, such as a phase on (0, 2 pi).

Their log odds would cut the circle open. That splits a mode at the cut in two, and bends the
straight ridge of two angles whose sum alone is well known, as an orbit's are.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_bma.engine.reparam.bijector import Bijector, Composed, Pullback, transformed
from pymc_bma.engine.target import Intervals, Target

_END = 30.0
"""Log odds at which a variable is at its bound, to within rounding."""


@dataclass(frozen=True)
class Wrapping:
    """From the log odds of a share of a turn to an angle, which repeats every 2 pi."""

    columns: np.ndarray

    def forward(self, x: np.ndarray) -> np.ndarray:
        u = x.copy()
        u[:, self.columns] = 2 * np.pi * (special.expit(x[:, self.columns]) - 0.5)
        return u

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x, share = u.copy(), np.clip((u[:, self.columns] / (2 * np.pi) + 0.5) % 1, 1e-9, 1 - 1e-9)
        x[:, self.columns], slope = special.logit(share), 1 / (2 * np.pi * share * (1 - share))

        def pullback(gradient: np.ndarray) -> np.ndarray:
            gradient = gradient.copy()
            gradient[:, self.columns] = (gradient[:, self.columns] + 2 * share - 1) * slope
            return gradient

        return x, np.log(slope).sum(axis=1), pullback


def with_angles(target: Target) -> tuple[Target, Bijector]:
    """The target with periodic coordinates for its angles, and the bijector to those."""
    # One angle makes no ridge, and a user's code is not called at the very bounds.
    if not (2 <= len(target.log_odds) <= 100 and target.threadsafe):
        return target, Composed(())
    x = np.tile(target.draw(np.random.default_rng(0), 4), (3, len(target.log_odds), 1, 1))
    for i, column in enumerate(target.log_odds):
        x[:, i, :, column] = [[-_END], [_END], [0.3]]
    logs = target.at(x.reshape(-1, target.dim)).log_likelihood
    first, last, between = logs.reshape(x.shape[:3])
    joins = np.abs(last - first) < 1e-6 * np.abs(between - first)
    if len(columns := target.log_odds[joins.all(axis=1)]) < 2:
        return target, Composed(())
    others = ~np.isin(target.intervals.columns, columns)
    wrapped = replace(
        transformed(target, wrapping := Wrapping(columns)),
        periodic=np.union1d(target.periodic, columns),
        log_odds=np.setdiff1d(target.log_odds, columns),
        coefficients=np.setdiff1d(target.coefficients, columns),
        marginal=None,
        intervals=Intervals(*(part[others] for part in target.intervals)),
    )
    return wrapped, wrapping
