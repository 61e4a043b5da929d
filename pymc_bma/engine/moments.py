"""Scales and covariances from few, heavy-tailed points.

The estimate from gradients is that of nutpie's mass matrix. The cross-validated one is that of
Lam (2016).
"""

from collections.abc import Callable

import numpy as np

HESSIAN_STEP = 0.1  # The step of finite differences, as a share of the density's width.
_POINTS = 1000  # The most points that are sorted for quantiles.
_OUTLIER = 6  # Beyond this many sds, a point counts less.
# Shares of the diagonal to add, in turn, until a Cholesky factor exists.
_JITTERS = (1e-13, 1e-9, 1e-5)
_DENSE = 3  # With fewer points for each dimension, only the diagonal is estimated.
_WALLED = 0.5  # Variance times curvature is at least one, unless a boundary confines the points.
_LEAST_CURVATURE = 0.01  # So that no direction gets more than about three times its sd.


def robust_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and a standard deviation that ignores the outer tenths."""
    columns = values[:: 1 + len(values) // _POINTS].T.copy()
    columns.sort()
    count = columns.shape[1]
    low, middle, high = columns[:, [count // 10, count // 2, -1 - count // 10]].T
    scale = (high - low) / 2.563  # the distance between a standard normal's outer deciles
    if not scale.all():
        scale = np.where(scale > 0, scale, np.ptp(values, axis=0))
    return middle, np.where(scale > 0, scale, 1e-8 * np.abs(middle) + 1e-100)


def _robust_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose cross product is a covariance, in units of the scale, with outliers pulled in.

    Whole rows are weighted, which keeps tight linear relations between columns.
    """
    middle, scale = robust_scale(values)
    # NumPy is slow along a short last axis, so each column is kept together.
    z = (np.subtract(values, middle, order="F") / scale).clip(-1e100, 1e100)
    weights = 1 / np.maximum(np.abs(z).max(axis=1) / _OUTLIER, 1) ** 2
    weights /= weights.sum()
    return (z - weights @ z) * np.sqrt(weights)[:, None], scale


def safe_cholesky(covariance: np.ndarray) -> np.ndarray:
    """The Cholesky factor of a matrix or a stack, with the least jitter that makes it exist."""
    diagonal = (np.abs(covariance) + 1e-300) * np.eye(covariance.shape[-1])
    for jitter in _JITTERS:
        try:
            return np.linalg.cholesky(covariance + jitter * diagonal)
        except np.linalg.LinAlgError:
            continue
    return np.sqrt(diagonal)


def covariance_root(x: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A square root of the geometric mean of cov(x) and the inverse of cov(gradients).

    That mean is exact for a Gaussian, however few the points, and is a good Hamiltonian metric
    otherwise. With few points a dimension the result is the diagonal, as a vector.
    """
    positions, scale = _robust_rows(x)
    slopes, slope_scale = _robust_rows(gradients * scale)
    slopes = slopes * np.minimum(slope_scale, 1e100)
    variance, curvature = (positions**2).sum(axis=0) + 1e-30, (slopes**2).sum(axis=0)
    # A smooth density has variance * curvature >= 1. Less means that a wall confines the points,
    # and the wall then stands in for the missing curvature.
    edge = np.where(variance * curvature < _WALLED, 1 / variance - curvature, 0.0)
    if len(x) < _DENSE * x.shape[1]:
        return scale * (variance / (curvature + edge)) ** 0.25
    factor = safe_cholesky(positions.T @ positions)
    whitened = slopes @ factor
    values, vectors = np.linalg.eigh(whitened.T @ whitened + (factor.T * edge) @ factor)
    return scale[:, None] * (factor @ vectors) * np.maximum(values, _LEAST_CURVATURE) ** -0.25


def cross_validated_root(x: np.ndarray, gradients: np.ndarray | None) -> np.ndarray:
    """Directions from one half of the points, and their variances from the other (Lam 2016).

    A direction that only noise made look thin or wide gets an ordinary variance.
    """
    scale = robust_scale(x)[1]
    halves = [slice(len(x) // 2), slice(len(x) // 2, None)]
    covariance = np.zeros((x.shape[1], x.shape[1]))
    for first, second in (halves, halves[::-1]):
        rows, units = _robust_rows(x[first] / scale)
        root = (rows * units).T
        if gradients is not None and len(rows) >= _DENSE * x.shape[1]:
            root = covariance_root(x[first] / scale, gradients[first] * scale)
        directions = np.linalg.eigh(root @ root.T)[1]
        rows, units = _robust_rows(x[second] / scale)
        variances = (((rows * units) @ directions) ** 2).sum(axis=0)
        covariance += (directions * variances) @ directions.T / 2
    return scale[:, None] * safe_cholesky(covariance)


def along_axes(x: np.ndarray, steps: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Each point moved to both sides along each column, of shape (2, n, columns, dim)."""
    moved = np.tile(x[:, None], (2, 1, len(columns), 1))
    moved[:, :, np.arange(len(columns)), columns] += np.array([-steps, steps])
    return moved


def curvatures(
    gradient: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    columns: np.ndarray,
    units: np.ndarray,
) -> np.ndarray:
    """Minus the Hessians at `x` in each point's `units`, by central differences of the gradient.

    `gradient` takes points to those of its entries that `columns` names.
    """
    sides = along_axes(x, HESSIAN_STEP * units, columns)
    slopes = gradient(sides.reshape(-1, x.shape[1])).reshape(*sides.shape[:-1], len(columns))
    falls = np.subtract(*slopes) * units[:, None] / (2 * HESSIAN_STEP)
    return np.nan_to_num(falls + falls.mT, posinf=0, neginf=0) / 2
