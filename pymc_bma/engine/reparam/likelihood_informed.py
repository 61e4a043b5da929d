"""Bijectors for collinear coefficients, as of uncentred predictors, powers or a spline basis.

The axes are the generalised eigenvectors of the likelihood's and the prior's curvatures, as in
likelihood-informed subspaces (Cui, Martin, Marzouk, Solonen and Spantini 2014). In them every
tempered distribution is nearly uncorrelated, so few particles can find its shape.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_bma.engine.moments import curvatures, robust_scale
from pymc_bma.engine.reparam.bijector import Pullback, transformed
from pymc_bma.engine.smc.moves import whole_gradient
from pymc_bma.engine.target import Target

_DIMENSIONS = 1500  # The most coefficients that are rotated, since eigenvectors have a cubic cost.
_POINTS = 40  # How many points the density and its gradient are evaluated at.
_PRIOR_DRAWS = 100  # Used to estimate the prior's scales.
_INFLATION = 1.2  # A coefficient with a lower variance inflation factor is left alone.
_LEAST_CURVATURE = 0.1  # A floor on the prior's curvature, in units of its width.
_STRAIGHTER = 2  # The gain in log mass for which bounded coefficients keep their own scale.
_COMPARISONS = 6  # The points are split in so many parts, and all but one must show that gain.


@dataclass(frozen=True)
class Rotated:
    """`x[columns] = centre[columns] + axes @ u[columns]`."""

    columns: np.ndarray
    centre: np.ndarray
    axes: np.ndarray

    @cached_property
    def _log_volume(self) -> float:
        return np.linalg.slogdet(self.axes)[1]

    def forward(self, x: np.ndarray) -> np.ndarray:
        u = x.copy()
        u[:, self.columns] = np.linalg.solve(self.axes, (x - self.centre)[:, self.columns].T).T
        return u

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x = u.copy()
        x[:, self.columns] = self.centre[self.columns] + u[:, self.columns] @ self.axes.T

        def pullback(gradient: np.ndarray) -> np.ndarray:
            gradient[:, self.columns] = gradient[:, self.columns] @ self.axes
            return gradient

        return x, np.full(len(u), self._log_volume), pullback


@dataclass(frozen=True)
class Untransformed:
    """Bounded variables on their own scale, from -1 to 1 or from 0 up, with walls at the ends."""

    log_odds: np.ndarray
    logarithms: np.ndarray

    def forward(self, x: np.ndarray) -> np.ndarray:
        u = x.copy()
        u[:, self.log_odds] = np.tanh(x[:, self.log_odds] / 2)
        u[:, self.logarithms] = np.exp(x[:, self.logarithms])
        return u

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x, between, above = u.copy(), u[:, self.log_odds], u[:, self.logarithms]
        x[:, self.log_odds], speed = 2 * np.arctanh(between), 2 / (1 - between**2)
        x[:, self.logarithms] = logs = np.log(above)

        def pullback(gradient: np.ndarray) -> np.ndarray:
            gradient[:, self.log_odds] = (gradient[:, self.log_odds] + between) * speed
            gradient[:, self.logarithms] = (gradient[:, self.logarithms] - 1) / above
            return gradient

        return x, np.log(speed).sum(axis=1) - logs.sum(axis=1), pullback


def own_scales(target: Target, x: np.ndarray, rng: np.random.Generator) -> Untransformed | None:
    """Undo the transforms of bounded, collinear coefficients, if that straightens their ridge."""
    if not np.isin(np.r_[target.log_odds, target.logarithms], target.coefficients).any():
        return None
    # One comparison can be ten nats off, and needless walls cost far more than a slight bend.
    found = []
    for part in np.array_split(x, _COMPARISONS):
        found.append(_straightening(target, part, rng))
        if found.count(None) > 1:
            return None
    return found[-1] or found[0]


def _straightening(target: Target, x: np.ndarray, rng: np.random.Generator) -> Untransformed | None:
    if not (bent := shared_axes(target, x, rng)):
        return None
    bounded = target.log_odds, target.logarithms
    bijector = Untransformed(*(np.intersect1d(columns, bent.columns) for columns in bounded))
    trial = replace(transformed(target, bijector), coefficients=bent.columns)
    if not (straight := shared_axes(trial, bijector.forward(x), rng)):
        return None
    gain = _log_mass_nearby(trial, straight, rng) - _log_mass_nearby(target, bent, rng)
    return bijector if gain > _STRAIGHTER else None


def _log_mass_nearby(target: Target, bijector: Rotated, rng: np.random.Generator) -> float:
    """A rough log mass near the centre, up to a constant. It is low if the ridge curves away."""
    u = np.tile(bijector.forward(bijector.centre[None]), (_POINTS, 1))
    u[:, bijector.columns] = rng.standard_normal((_POINTS, len(bijector.columns)))
    return np.sort(transformed(target, bijector).at(u).log_density())[-_POINTS // 5]


def shared_axes(target: Target, x: np.ndarray, rng: np.random.Generator) -> Rotated | None:
    """A rotation that decorrelates the coefficients, or None if they are not collinear."""
    columns = np.setdiff1d(target.coefficients, target.discrete)
    if not target.has_gradient or not 1 < len(columns) <= _DIMENSIONS:
        return None
    particles = target.at(x[:: 1 + len(x) // _POINTS])
    gradients = whole_gradient(target, particles.x, 1.0)
    centre = particles.x[np.argsort(-particles.log_density())[len(particles.x) // 4]]
    # A coordinate's conditional sd is about the inverse of the sd of its gradient.
    units = np.minimum(1 / robust_scale(gradients)[1], robust_scale(x)[1])[columns]
    curvature = _curvature_at(target, centre, columns, units, 1.0)
    norms = np.sqrt(np.abs(curvature.diagonal())) + 1e-100
    curvature = curvature / norms / norms[:, None]
    eigenvalues, directions = _spectrum(curvature)
    # Coefficients that are hardly collinear, such as most group effects, stay as they are.
    inflated = directions**2 @ (1 / eigenvalues) > _INFLATION
    if inflated.sum() < 2:
        return None
    columns, units = columns[inflated], (units / norms)[inflated]
    eigenvalues, directions = _spectrum(curvature[np.ix_(inflated, inflated)])
    # In few dimensions the proposal can follow all but extreme correlations by itself.
    if not eigenvalues.max() > _condition(target.dim) * eigenvalues.min():
        return None
    whitening = units[:, None] * directions / np.sqrt(eigenvalues)

    widths = robust_scale(np.nan_to_num(target.draw(rng, _PRIOR_DRAWS)[:, columns]))[1]
    eigenvalues, directions = _spectrum(_curvature_at(target, centre, columns, widths, 0.0))
    # The floor stands in for a prior with no curvature, such as Laplace's.
    prior = np.sqrt(eigenvalues + _LEAST_CURVATURE)[:, None] * directions.T / widths
    return Rotated(columns, centre, whitening @ np.linalg.svd(prior @ whitening)[2].T)


def _curvature_at(
    target: Target, point: np.ndarray, columns: np.ndarray, units: np.ndarray, beta: float
) -> np.ndarray:
    def gradient(x: np.ndarray) -> np.ndarray:
        return whole_gradient(target, x, beta)[:, columns]

    return curvatures(gradient, point[None], columns, units[None])[0]


def _spectrum(curvature: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues made positive, and eigenvectors."""
    values, vectors = np.linalg.eigh(curvature)
    return np.abs(values) + 1e-15 * np.abs(values).max() + 1e-100, vectors


def _condition(dim: int) -> float:
    """The condition number above which rotating pays."""
    return 1000 if dim <= 8 else 10
