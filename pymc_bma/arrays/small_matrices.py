"""Linear algebra on many tiny matrices, whose rows and columns are the first two axes.

LAPACK is slow on these, so the loops run over a matrix's entries and NumPy vectorises the rest.
"""

import numpy as np

JITTER = 1e-12
"""Added to a precision, so that a flat direction has a finite variance."""


def matvec(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    result = matrices[:, 0] * vectors[0]
    for column in range(1, len(vectors)):
        result += matrices[:, column] * vectors[column]
    return result


def cholesky(matrices: np.ndarray, jitter: float = 0.0) -> np.ndarray:
    """The lower factors. A negative pivot has its sign flipped, and `jitter` is added to each."""
    lower = np.zeros(matrices.shape)
    for j in range(len(lower)):
        column = matrices[j:, j] - matvec(lower[j:, :j], lower[j, :j]) if j else matrices[:, 0]
        lower[j, j] = np.sqrt(np.abs(column[0]) + jitter)
        lower[j + 1 :, j] = column[1:] * (1 / lower[j, j])
    return lower


def covariance_factor(precisions: np.ndarray) -> np.ndarray:
    """The upper triangular S for which S S' is the inverse of each precision matrix."""
    lower, factor = cholesky(precisions, JITTER), np.zeros(precisions.shape)
    for j in range(len(lower)):
        factor[j, j] = 1 / lower[j, j]
        if j:
            factor[:j, j] = -factor[j, j] * matvec(factor[:j, :j], lower[j, :j])
    return factor
