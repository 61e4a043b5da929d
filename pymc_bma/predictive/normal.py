"""Conditional distributions of a multivariate normal whose mean and covariance vary by draw.

The formulas are those of Rasmussen and Williams (2006), "Gaussian Processes for Machine
Learning", sections 2.2 and 5.4.2.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg, special

from pymc_bma.arrays.expr import Expr
from pymc_bma.predictive.batch import Batch

_BLOCK_ENTRIES = 2**18
"""Covariance matrices are computed for as many draws at a time as have about this many entries."""


def _covariances(batch: Batch, covariance: Expr) -> Iterator[tuple[slice, np.ndarray]]:
    """Some of the draws with the matrix that they share: one draw, or all if it is constant."""
    if covariance.is_constant:
        yield slice(None), covariance.param.copy()
        return
    program, arrays = batch.program([covariance])
    block = max(1, _BLOCK_ENTRIES // covariance.size)
    for start in range(0, batch.count, block):
        (matrices,) = program(*(array[start : start + block] for array in arrays))
        for k, matrix in enumerate(matrices, start):
            yield slice(k, k + 1), matrix


def conditional_draws(
    batch: Batch, mean: Expr, covariance: Expr, first: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """The entries that follow the `first` ones on the last axis, from standard normal `noise`."""
    (means,), n = batch.evaluate([mean]), first.shape[-1]
    means = means.reshape(batch.count, *[1] * (noise.ndim - means.ndim), *mean.shape)
    residuals = np.broadcast_to(first - means[..., :n], (*noise.shape[:-1], n))
    drawn = np.empty_like(noise)
    stack = covariance.shape[:-2]
    for draws, matrices in _covariances(batch, covariance):
        for place in np.ndindex(stack):
            own = [slice(None) if length == 1 else k for k, length in zip(place, stack)]
            at = (draws, ..., *own, slice(None))
            drawn[at] = _conditioned(matrices[place], residuals[at], noise[at])
    return drawn + means[..., n:]


def _conditioned(covariance: np.ndarray, residuals: np.ndarray, noise: np.ndarray) -> np.ndarray:
    n = residuals.shape[-1]
    old, new = residuals.reshape(-1, n).T, noise.reshape(-1, noise.shape[-1]).T
    # A symmetric matrix is its own transpose, which is in the order that LAPACK takes.
    factor, failed = linalg.lapack.dpotrf(covariance.T, lower=True, clean=False)
    if 0 < failed <= n:
        return np.full(noise.shape, np.nan)
    if failed:
        return _conditioned_singular(covariance, old, new).T.reshape(noise.shape)
    white = linalg.lapack.dtrtrs(factor[:n, :n], old, lower=True)[0]
    whole = linalg.blas.dtrmm(1.0, factor, np.vstack([white, new]), lower=True)
    return whole[n:].T.reshape(noise.shape)


def _conditioned_singular(covariance: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Without noise or jitter, a row that repeats another has no variance left."""
    n = len(old)
    gain = linalg.cho_solve(linalg.cho_factor(covariance[:n, :n]), covariance[:n, n:]).T
    variances, directions = linalg.eigh(covariance[n:, n:] - gain @ covariance[:n, n:])
    is_valid = variances > -1e-6 * covariance.diagonal().max()
    return gain @ old + directions * np.sqrt(np.where(is_valid, variances.clip(0), np.nan)) @ new


def left_out(
    batch: Batch, mean: Expr, covariance: Expr, data: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """The log density of each group of entries given all the others, as (draw, group).

    If every group is one entry, the second result is its distribution function.
    """
    residuals = data - batch.evaluate([mean])[0]
    groups = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    are_points = len(groups) == len(labels)
    logs, levels = np.empty((2, batch.count, len(groups)))
    for draws, matrix in _covariances(batch, covariance):
        factor = linalg.cholesky(matrix.T, lower=True, check_finite=False)
        # The precision matrix is root.T @ root.
        root = linalg.lapack.dtrtri(factor, lower=True)[0]
        scores = residuals[draws] @ root.T @ root
        if are_points:
            precision = np.einsum("ij,ij->j", root, root)
            z = scores / np.sqrt(precision)
            logs[draws, labels] = (np.log(precision / (2 * np.pi)) - z**2) / 2
            levels[draws, labels] = special.ndtr(z)
            continue
        for k, rows in enumerate(groups):
            block = np.linalg.cholesky(root[:, rows].T @ root[:, rows])
            z = linalg.solve_triangular(block, scores[:, rows].T, lower=True, check_finite=False)
            scale = np.log(block.diagonal() / np.sqrt(2 * np.pi)).sum()
            logs[draws, k] = scale - (z**2).sum(axis=0) / 2
    return logs, levels if are_points else None
