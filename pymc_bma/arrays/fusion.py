"""The last rewrites before evaluation, which trade a readable graph for faster kernels.

They add the operations "contraction" and "simd", which can be neither analysed nor differentiated.
The choices depend on the graph alone, and so the counted work is the same on every processor.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pymc_bma.arrays import simd
from pymc_bma.arrays.contraction import contraction
from pymc_bma.arrays.costs import cost
from pymc_bma.arrays.expr import Expr, in_order

_WORTH_NUMBA = 3000.0
"""Loading numba takes 0.3 s. A fit repays that if it saves this many nanoseconds at each point."""


def fused(inputs: Collection[Expr], outputs: Sequence[Expr], *, has_numba: bool) -> list[Expr]:
    """Outputs of the same values. `has_numba` says that the caller loads numba in any case."""
    result, saved = _rewritten(inputs, outputs, with_numba=True)
    if has_numba or not 0 < saved < _WORTH_NUMBA:
        return result
    return _rewritten(inputs, outputs, with_numba=False)[0]


def _rewritten(
    inputs: Collection[Expr], outputs: Sequence[Expr], *, with_numba: bool
) -> tuple[list[Expr], float]:
    """The new outputs, and the nanoseconds at each point that numba's kernels save in them."""
    new, saved = dict[Expr, Expr](), 0.0
    for x in in_order(outputs, inputs.__contains__):
        if x in inputs or x.is_constant:
            continue
        op, param, args = x.op, x.param, x.args
        if with_numba and (gain := simd.saving(x)):
            op, saved = "simd", saved + gain
        elif found := contraction(x, inputs, 2 if with_numba else 1):
            spared = sum(map(cost, found.fused))
            gain = cost(x) + spared - found.cost
            # BLAS is faster at a plain total.
            if gain > 0 and (spared or x.size > 1):
                op, param, args = "contraction", found, tuple(one for one, _ in found.factors)
                saved += gain * (len(args) == 2)
        if op != x.op or not new.keys().isdisjoint(args):
            new[x] = replace(x, op=op, param=param, args=tuple(new.get(a, a) for a in args))
    return [new.get(x, x) for x in outputs], saved
