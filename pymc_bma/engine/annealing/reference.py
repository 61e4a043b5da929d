"""A normal distribution fitted to posterior draws and their gradients.

Its covariance is the geometric mean of that of the draws and the inverse of that of the gradients,
as in nutpie's mass matrix. That is exact for a normal posterior, however few the draws. It is kept
as a diagonal with a correction of low rank, and serves both as the Hamiltonian metric and as the
reference from which paths are annealed.
"""

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from pymc_bma.engine.moments import safe_cholesky
from pymc_bma.engine.reparam.bijector import Pullback

_FULL_RANK = 600
"""In more dimensions, only the leading axes of the draws and of the gradients are corrected."""

_LEADING_AXES = 120

_LEAST_STRETCH = 0.07
"""An axis whose log scale is off by less adds only 0.01 to the variance of the log weights."""


class StandardNormal:
    """The reference, in whitened coordinates."""

    @staticmethod
    def log_density(x: np.ndarray) -> np.ndarray:
        return -(np.vecdot(x, x) + x.shape[-1] * np.log(2 * np.pi)) / 2


@dataclass(frozen=True)
class Whitening:
    """A bijector: `x = centre + scale * u`, once `u` is stretched along some orthonormal axes."""

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    stretches: np.ndarray

    @classmethod
    def diagonal(cls, centre: np.ndarray, scale: np.ndarray) -> "Whitening":
        return cls(centre, scale, np.zeros((len(centre), 0)), np.zeros(0))

    @cached_property
    def _log_volume(self) -> float:
        return np.log(self.scale).sum() + np.log(self.stretches).sum()

    @cached_property
    def _correction(self) -> list[np.ndarray]:
        """Its factors, or their product if that is smaller."""
        factors = [self.axes * (self.stretches - 1), np.ascontiguousarray(self.axes.T)]
        if len(self.centre) > _FULL_RANK and self.stretches.min(initial=1) > 0.01:
            # These products are then most of a gradient's cost. Their rounding is harmless.
            return [factor.astype(np.float32) for factor in factors]
        return [factors[0] @ factors[1]] if 2 * len(self.stretches) > len(self.centre) else factors

    def _stretched(self, u: np.ndarray) -> np.ndarray:
        return u + reduce(np.matmul, self._correction, u.astype(self._correction[0].dtype))

    def forward(self, x: np.ndarray) -> np.ndarray:
        u = (x - self.centre) / self.scale
        return u + (u @ self.axes * (1 / self.stretches - 1)) @ self.axes.T

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        x = self._stretched(u)
        x *= self.scale
        x += self.centre
        return x, np.full(len(u), self._log_volume), lambda g: self._stretched(g * self.scale)


def fit_whitening(x: np.ndarray, gradients: np.ndarray, rng: np.random.Generator) -> Whitening:
    """From states of shape (sweeps, chains, dim).

    Half of the chains give the axes and the others their lengths, so that an axis which only noise
    made look long or short is left alone.
    """
    centre, slope = x.mean(axis=(0, 1)), gradients.mean(axis=(0, 1))
    scale = _scales(*(part.reshape(-1, len(centre)) for part in (x - centre, gradients - slope)))
    (first, second), (first_slopes, second_slopes) = (
        [half.reshape(-1, len(centre)) for half in np.array_split(part, 2, axis=1)]
        for part in ((x - centre) / scale, (gradients - slope) * scale)
    )
    axes = _axes(first, first_slopes, rng)
    stretches = _scales(second @ axes, second_slopes @ axes)
    kept = np.abs(np.log(stretches)) > _LEAST_STRETCH
    fit = Whitening(centre, scale, axes[:, kept], stretches[kept])
    # The gradient has mean zero, so a Newton step along its mean removes noise from the centre.
    step = np.clip(fit.inverse(centre[None])[2](slope[None]), -0.5, 0.5)
    return replace(fit, centre=fit.inverse(step)[0][0])


def _scales(offsets: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Each column's scale, from draws and gradients.

    It is capped at twice the draws' sd, since a bounded density may be flat and have no gradient.
    """
    variance, curvature = (np.mean(part**2, axis=0) + 1e-200 for part in (offsets, slopes))
    return np.minimum((variance / curvature) ** 0.25, 2 * np.sqrt(variance))


def _axes(offsets: np.ndarray, slopes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The eigenvectors of the geometric mean, within a space that the draws suffice for."""
    count, dim = offsets.shape
    space = np.eye(dim)[:, : dim * (dim <= min(_FULL_RANK, count / 2))]
    if not space.size:
        rank = min(_LEADING_AXES, count // 4, dim // 2)
        space = np.linalg.qr(np.hstack([_leading(one, rank, rng) for one in (offsets, slopes)]))[0]
    offsets, slopes = offsets @ space, slopes @ space
    root = safe_cholesky(offsets.T @ offsets)
    values, vectors = np.linalg.eigh(root.T @ (slopes.T @ slopes) @ root)
    root = root @ vectors * np.maximum(values, 1e-12 * values.max() + 1e-200) ** -0.25
    return space @ np.linalg.eigh(root @ root.T)[1]


def _leading(rows: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Roughly the leading principal axes (Halko, Martinsson and Tropp 2011)."""
    return rows.T @ np.linalg.qr(rows @ (rows.T @ rng.standard_normal((len(rows), rank))))[0]
