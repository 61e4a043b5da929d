"""Formulas that overflow as written, and that PyMC's compiler would rearrange, stay exact."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

from pymc_bma.arrays.expr import placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.lowering.graph import Lowering

X = np.array([-2000.0, -40.0, 0.3, 40.0, 2000.0])
SLOPES = np.array([1.0, 2.0, 0.5])

FORMULAS = {
    "softplus": (lambda x: pt.log(1 + pt.exp(x)), np.logaddexp(0, X)),
    "odds": (lambda x: pt.log(pt.exp(x) / (1 + pt.exp(x))), special.log_expit(X)),
    "logistic": (lambda x: pt.log(1 / (1 + pt.exp(-x))), special.log_expit(X)),
    "complement": (lambda x: pt.log(1 - 1 / (pt.exp(-x) + 1)), special.log_expit(-X)),
    "two terms": (lambda x: pt.log(pt.exp(x) + 3 * pt.exp(x)), X + np.log(4)),
    "many terms": (
        lambda x: pt.log(pt.exp(x * SLOPES).sum()),
        special.logsumexp(X[:, None] * SLOPES, axis=1),
    ),
    "shares": (
        lambda x: pt.log(pt.exp(x * SLOPES) / pt.exp(x * SLOPES).sum()),
        special.log_softmax(X[:, None] * SLOPES, axis=1),
    ),
    "near one": (lambda x: pt.log(1 - pt.exp(-1e-30 * x**2)), np.log(1e-30 * X**2)),
    "normal tail": (lambda x: pt.log(pt.erfc(x)), np.log(2) + special.log_ndtr(-np.sqrt(2) * X)),
    "determinant": (lambda x: pt.linalg.slogdet(x * np.eye(100))[1], 100 * np.log(abs(X))),
    "log determinant": (lambda x: pt.log(pt.linalg.det(x * np.eye(100))), 100 * np.log(abs(X))),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_far_from_zero(name):
    formula, expected = FORMULAS[name]
    variable, x = pt.dscalar(), placeholder(X[2])
    (values,) = Program([x], [Lowering({variable: x})(formula(variable))])(X)
    np.testing.assert_allclose(values, expected, rtol=1e-12, atol=1e-12)
