"""A quadratic form that would cost far more than the full density is refused before it is built."""

import numpy as np
import pytest

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, multiply
from pymc_bma.arrays.expr import placeholder
from pymc_bma.marginalize.gaussian.forms import AffineForms
from pymc_bma.marginalize.graph import Unsuitable
from pymc_bma.marginalize.pieces import split


def test_long_rows_of_varying_coefficients():
    matrix, latent = placeholder(np.zeros((200, 100))), placeholder(np.zeros(100))
    rows = sh.reduce(np.add, multiply(matrix, latent), [1])
    with pytest.raises(Unsuitable, match="many coefficients"):
        AffineForms(latent).quadratic(split([apply(np.square, rows)], latent)[1])
