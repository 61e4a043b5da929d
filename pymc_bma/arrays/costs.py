"""The counted work of each operation, in rough nanoseconds for one point.

Work is counted rather than timed, so that a seed repeats.
"""

from typing import Any

import numpy as np
from scipy import special

from pymc_bma.arrays import functions, log_functions
from pymc_bma.arrays.expr import Expr
from pymc_bma.arrays.simd import VECTORISED

VIEWS = ("reshape", "broadcast", "transpose")

_ENTRY_COST: dict[Any, float] = {
    **dict.fromkeys((np.add, np.subtract, np.multiply, np.square), 0.3),
    **dict.fromkeys((np.power, np.sin, np.cos, functions.softplus, functions.sigmoid), 4.0),
    **dict.fromkeys((special.gammaln, special.psi, special.erfc, special.log_ndtr), 20.0),
    **dict.fromkeys((np.logaddexp, special.erf, special.erfcx, special.ndtr), 20.0),
    **dict.fromkeys((special.gammainc, special.gammaincc, special.betainc, special.ive), 150.0),
    **dict.fromkeys((log_functions.log_rising, log_functions.digamma_difference), 25.0),
    **dict.fromkeys((log_functions.log_erf, log_functions.log_difference), 25.0),
    **dict.fromkeys((log_functions.log_gammainc, log_functions.log_gammaincc), 200.0),
    log_functions.log_betainc: 200.0,
    log_functions.log_beta: 60.0,
}


def cost(x: Expr) -> float:
    if x.op == "routine":
        return x.param.cost(x)
    if x.op == "contraction":
        return x.param.cost
    if x.op == "matmul":
        left, right = x.args
        products = x.size * (0.3 + 0.05 * left.shape[-1])
        if x.ndim == 2 and (left.is_constant or right.is_constant):
            return products + 0.2 * (right if left.is_constant else left).size
        # A product for each point needs both matrices copied, with the points first.
        return products + 0.6 * (left.size + right.size)
    if x.op == "map":
        return x.size * _ENTRY_COST.get(x.param, 1.5)
    if x.op == "simd":
        return x.size * VECTORISED[x.param].cost
    if x.op == "take":
        return 0.5 * x.size
    return 0.0 if x.op in VIEWS else 0.5 * max(x.size, x.args[0].size)
