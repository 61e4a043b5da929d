"""Triangular systems and the gradient of a Cholesky factor, against NumPy."""

import numpy as np
import pytest

from pymc_bma.arrays.algebra import multiply
from pymc_bma.arrays.expr import constant, placeholder
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.linalg import cholesky, solve_lower
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total


@pytest.mark.parametrize("shape", [(5, 5), (70, 70), (2, 70, 70)])
def test_the_gradient_of_a_factor(shape):
    rng = np.random.default_rng(0)
    roots, changes = rng.normal(size=(2, 3, *shape))
    matrices, changes = roots @ roots.mT + np.eye(shape[-1]), changes + changes.mT
    x, weights = placeholder(matrices[0]), rng.normal(size=shape)
    slopes = gradient(total(multiply(constant(weights), cholesky(x))), x)
    (found,) = Program([x], [slopes])(matrices)
    high, low = (np.linalg.cholesky(matrices + step * changes) for step in (1e-6, -1e-6))
    expected = ((high - low) * weights).reshape(3, -1).sum(axis=1) / 2e-6
    assert (found * changes).reshape(3, -1).sum(axis=1) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("stack", "shape"),
    [((), (1, 1)), ((), (3, 40)), ((2,), (5, 5)), ((1,), (3, 20, 2)), ((), (20, 9)), ((), (70, 1))],
)
def test_a_triangular_system_of_any_shape(stack, shape, transposed):
    rng, size = np.random.default_rng(0), shape[-2]
    # What is above the diagonal must be ignored.
    full = rng.normal(size=(4, *stack, size, size)) + 9 * np.eye(size)
    right, lower = rng.normal(size=shape), np.tril(full)
    x = placeholder(full[0])
    (found,) = Program([x], [solve_lower(x, constant(right), transposed=transposed)])(full)
    expected = np.linalg.solve(lower.mT if transposed else lower, right)
    np.testing.assert_allclose(found, expected, atol=1e-12)
