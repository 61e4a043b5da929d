"""The exact integral over variables in which the log density is quadratic.

If it is c + b'u - u'Qu / 2, the log integral is c + b'Q⁻¹b / 2 - log|Q| / 2 + n log(2π) / 2, and
the conditional distribution is normal with precision Q. See Rue and Held (2005), "Gaussian Markov
Random Fields", chapter 2.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply
from pymc_bma.arrays.expr import Expr
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.program import Program
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.gaussian.cholesky import LEAST_PIVOT, Factor, Pattern
from pymc_bma.marginalize.gaussian.exchangeable import closed_form
from pymc_bma.marginalize.gaussian.forms import AffineForms
from pymc_bma.marginalize.integral import LOG_ROOT_TWO_PI, Integral, chunks, runs
from pymc_bma.marginalize.pieces import Piece, summed

LARGEST_TERM = 1e10
"""If a log density is the difference of larger numbers, rounding moves it by over 1e-5 nats. A
small pivot magnifies those numbers by its reciprocal."""

SAFE_PIVOT = 100 * LEAST_PIVOT
"""If posterior draws have smaller pivots, the posterior may extend to where factorisation fails."""

_SMALL = 48
"""Up to this size, the overhead of a call outweighs a factorisation, so points are batched."""


class Coefficients(NamedTuple):
    """c, b and the entries of Q. `magnitude` is the size of the terms that add up to c."""

    constant: float
    linear: np.ndarray
    precision: np.ndarray
    magnitude: float


class Quadratic:
    """Pieces of degree two at most. `rows` and `columns` place the upper triangle of Q."""

    def __init__(
        self, theta: Expr, latent: Expr, pieces: Sequence[Piece], forms: AffineForms
    ) -> None:
        entries, self.size = forms.quadratic(pieces), latent.size
        inner = entries.columns < self.size
        last = entries.rows == self.size
        self.rows, self.columns = entries.rows[inner], entries.columns[inner]
        self._linear_rows = entries.rows[~inner & ~last]
        self._weights = entries.weights[np.argsort(~inner, kind="stable")]
        self._constant = -0.5 * entries.weights[last].sum(axis=0)
        self._atom_values, self._atoms = entries.atoms, Program([theta], [entries.atoms])
        self._by_rows = Program([theta, latent], [summed([piece.row_sum for piece in pieces])])
        self.cost = self._atoms.cost + 1.5 * self._weights.nnz

    def at(self, theta: np.ndarray) -> Iterator[Coefficients]:
        count, rows = len(self.rows), self._linear_rows
        for chunk in chunks(len(theta), 1 + 2**18 // (1 + len(self._constant))):
            (atoms,) = self._atoms(theta[chunk])
            sizes = np.abs(atoms) @ np.abs(self._constant)
            for one, constant, magnitude in zip(atoms, atoms @ self._constant, sizes):
                values, linear = self._weights @ one, np.zeros((self.size, 1))
                linear[rows, 0] = -values[count : count + len(rows)]
                yield Coefficients(constant, linear, values[:count], magnitude)

    def precisions(self, theta: np.ndarray) -> np.ndarray:
        """The entries of Q. Both they and `theta` have the points last."""
        return (self._weights @ self._atoms.columns(theta)[0])[: len(self.rows)]

    def by_rows(self, point: np.ndarray, latent: np.ndarray) -> np.ndarray:
        """The value at each column of `latent`, from residuals, which avoids cancellation in Q."""
        return self._by_rows.columns(point[:, None], latent)[0]

    def closed_form(self) -> tuple[Expr, Expr, Expr] | None:
        """For exchangeable blocks: the log integral less its 2π, the pivots, and c's magnitude."""
        atoms, count, rows = self._atom_values, len(self.rows), self._linear_rows
        linear = graph.selection(rows, self.size).T @ -self._weights[count : count + len(rows)]
        found = closed_form(atoms, self.rows, self.columns, self._weights[:count], linear.tocsr())
        if not found:
            return None
        constant, magnitude = (
            sh.reshape(sh.linear(weights[None], x), ())
            for weights, x in ((self._constant, atoms), (abs(self._constant), apply(np.abs, atoms)))
        )
        return add(constant, found.value), found.pivots, magnitude

    def bordered(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each point: the lower triangle of Q with -b below it, c, and the magnitude of c."""
        (atoms,), count = self._atoms(theta), len(self.rows) + len(self._linear_rows)
        below = np.r_[self.columns, np.full(len(self._linear_rows), self.size)]
        matrices = np.zeros((len(theta), self.size + 1, self.size + 1))
        values = (self._weights @ atoms.T)[:count].T
        matrices[:, below, np.r_[self.rows, self._linear_rows]] = values
        return matrices, atoms @ self._constant, np.abs(atoms) @ np.abs(self._constant)


def _if_safe(
    logs: np.ndarray, pivots: np.ndarray, magnitudes: np.ndarray, least_pivot: float = LEAST_PIVOT
) -> np.ndarray:
    """NaN where rounding may have spoilt a value."""
    least = pivots.min(axis=1)
    return np.where((least > least_pivot) & (magnitudes < LARGEST_TERM * least), logs, np.nan)


class GaussianIntegral(Integral):
    method = "exact Gaussian integral"
    is_exact = True

    def __init__(self, theta: Expr, latent: Expr, pieces: Sequence[Piece]) -> None:
        self._quadratic = Quadratic(theta, latent, pieces, AffineForms(latent))
        self._pattern = Pattern(latent.size, self._quadratic.rows, self._quadratic.columns)
        self._size, self._closed = latent.size, None
        if latent.size > _SMALL and (found := self._quadratic.closed_form()):
            self._closed = Program([theta], found)
            with suppress(NotImplementedError):
                self._with_gradient = Program([theta], [*found, gradient(found[0], theta)])
                self.has_gradient = True

    @property
    def cost(self) -> float:
        if self._size <= _SMALL:
            return self._quadratic.cost + 500 + 10 * self._size**2
        return self.final_cost

    @property
    def final_cost(self) -> float:
        if self._closed:
            return self._closed.cost
        return 1e4 + self._quadratic.cost + self._pattern.cost + self._pattern.solve_cost

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        logs = np.full(len(theta), np.nan)
        if self._closed:
            logs, pivots, magnitudes = self._closed(theta)
            logs = _if_safe(logs, pivots, magnitudes)
        for rows, factors, logps in self._batched(theta, LEAST_PIVOT):
            logs[rows] = logps - np.log(np.einsum("pii->pi", factors)[:, :-1]).sum(axis=1)
        return self._completed(theta, logs)

    def with_gradient(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logs, pivots, magnitudes, slopes = self._with_gradient(theta)
        return self._completed(theta, _if_safe(logs, pivots, magnitudes)), slopes

    def _completed(self, theta: np.ndarray, logs: np.ndarray) -> np.ndarray:
        """The log integrals, with those that a batch left undone found one by one."""
        (left,) = np.nonzero(~np.isfinite(logs))
        logs[left] = -np.inf
        for index, factor, _, logp in self._modes(theta[left]):
            logs[left[index]] = logp - factor.log_determinant
        return logs + self._size * LOG_ROOT_TWO_PI

    def _batched(
        self, theta: np.ndarray, least_pivot: float
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For a small integral, the factors of the bordered matrices and the modes' log densities.

        A factor's last row is minus the whitened mode. A log density is NaN if rounding may spoil
        it.
        """
        count = len(theta) if self._size <= _SMALL else 0
        for rows in chunks(count, 2**16 // (self._size + 1) ** 2 + 64):
            matrices, constants, magnitudes = self._quadratic.bordered(theta[rows])
            matrices[:, -1, -1] = 1e300
            try:
                factors = np.linalg.cholesky(matrices)
            except np.linalg.LinAlgError:
                continue
            pivots, diagonals = (np.einsum("pii->pi", x)[:, :-1] for x in (factors, matrices))
            logps = constants + 0.5 * np.vecdot(factors[:, -1, :-1], factors[:, -1, :-1])
            yield rows, factors, _if_safe(logps, pivots**2 / diagonals, magnitudes, least_pivot)

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        noise, logs = rng.standard_normal((len(theta), self._size)), np.full(len(theta), np.nan)
        draws = np.zeros(noise.shape)
        for rows, factors, logps in self._batched(theta, SAFE_PIVOT):
            logs[rows], x = logps, noise[rows] - factors[:, -1, :-1]
            for i in reversed(range(self._size)):
                x[:, i] /= factors[:, i, i]
                x[:, :i] -= factors[:, i, :i] * x[:, i, None]
            draws[rows] = x
        (left,) = np.nonzero(~np.isfinite(logs))
        stretches = [left[run] for run in runs(theta[left])] if len(left) else []
        for index, factor, centre, logp in self._modes(theta[[own[0] for own in stretches]]):
            own = stretches[index]
            logs[own] = logp if factor.least_pivot > SAFE_PIVOT else np.nan
            draws[own] = factor.unwhiten(centre + noise[own].T).T
        return draws, logs - 0.5 * np.vecdot(noise, noise)

    def _modes(self, theta: np.ndarray) -> Iterator[tuple[int, Factor, np.ndarray, float]]:
        """For each point where Q has a factor: that, the whitened mode, and its log density."""
        for index, terms in enumerate(self._quadratic.at(theta)):
            if factor := self._pattern.factor(terms.precision):
                centre = factor.whiten(terms.linear)
                if terms.magnitude < LARGEST_TERM * factor.least_pivot:
                    logp = terms.constant + 0.5 * np.vdot(centre, centre)
                else:
                    logp = self._quadratic.by_rows(theta[index], factor.unwhiten(centre)).item()
                yield index, factor, centre, logp
