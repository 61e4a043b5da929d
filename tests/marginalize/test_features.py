"""Which formulas may have a second mode, and so need a survey."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_bma.arrays.expr import placeholder
from pymc_bma.lowering.graph import Lowering
from pymc_bma.marginalize.features import is_nested

Y = np.array([0.3, -1.2, 2.0])
FORMULAS = {
    "volatility": (lambda x: (Y / pt.exp(x / 2)) ** 2, False),
    "scaled volatility": (lambda x: (Y / pt.sqrt(Y**2 * pt.exp(x)[::-1])) ** 2, False),
    "volatility with heavy tails": (lambda x: pt.log1p((Y / pt.exp(x / 2)) ** 2), True),
    "volatility in the mean": (lambda x: ((Y - x) / pt.exp(x / 2)) ** 2, True),
    "exponential mean": (lambda x: (Y - pt.exp(x)) ** 2, True),
    "bump": (lambda x: (Y * pt.exp(-(x**2))) ** 2, True),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_only_a_single_exponential_is_not_nested(name):
    (formula, expected), variable, x = FORMULAS[name], pt.vector(shape=(3,)), placeholder(Y)
    assert is_nested(x, Lowering({variable: x})(formula(variable))) == expected
