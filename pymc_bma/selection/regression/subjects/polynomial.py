"""A polynomial in a model's parameters, fitted to the gap between two rules of quadrature."""

from math import comb
from typing import NamedTuple

import numpy as np

SPARE_POINTS = 10  # For a fit, beyond one and a half times its unknowns.
REACH = 4.0  # In half ranges of the fitted points. Further out, the polynomial is constant.
SMALL_SCALE = 0.4  # Of the prior's. Below it a gap is linear in the variance, and above in its log.


class Polynomial(NamedTuple):
    """Of degree 0, 1 or 2. A point's last `scales` coordinates are the logs of group scales."""

    scales: int
    centre: np.ndarray
    half_range: np.ndarray
    degree: int
    coefficients: np.ndarray

    @classmethod
    def fit(
        cls, points: np.ndarray, values: np.ndarray, scales: int, degree: int
    ) -> tuple["Polynomial", float]:
        """By least squares, and its error's root mean square at a point that is left out."""
        low, high = np.quantile(_with_variances(points, scales), [0, 1], axis=0)
        empty = cls(scales, (low + high) / 2, (high - low) / 2, degree, np.empty(0))
        inverse = np.linalg.pinv(terms := empty._terms(points))
        left_out = (values - terms @ (inverse @ values)) / (1 - np.vecdot(terms, inverse.T))
        return empty._replace(coefficients=inverse @ values), float(np.mean(left_out**2) ** 0.5)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        parts = np.array_split(points, 1 + len(points) // 4096)  # There may be many terms.
        return np.concatenate([self._terms(part) @ self.coefficients for part in parts])

    def _terms(self, points: np.ndarray) -> np.ndarray:
        x = (_with_variances(points, self.scales) - self.centre) / self.half_range
        x = np.column_stack([np.ones(len(x)), x.clip(-REACH, REACH)])
        if self.degree < 2:
            return x if self.degree else x[:, :1]
        first, second = np.triu_indices(x.shape[1])
        return x[:, first] * x[:, second]


def points_for(dim: int, degree: int) -> int:
    """How many a fit takes."""
    return 3 * comb(dim + degree, degree) // 2 + SPARE_POINTS


def _with_variances(points: np.ndarray, scales: int) -> np.ndarray:
    log_ratios = 2 * (points[:, -scales:] - np.log(SMALL_SCALE))
    return np.column_stack([points[:, :-scales], np.logaddexp(0, log_ratios)])
