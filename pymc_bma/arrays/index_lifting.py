"""Lifts an index through an expression, so that only the selected entries are computed."""

from collections.abc import Mapping

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, multiply
from pymc_bma.arrays.expr import Expr, constant

type Multiple = tuple[Expr, np.ndarray]
"""A scalar that varies, and the constant array that it multiplies."""

_DEPTH = 40
"""How many operations deep the entries are followed. An unrolled scan goes far deeper."""

_FEW = 0.7
"""If more than this share of an array's entries is selected, it is as cheap to compute them all."""


class _Tangled(Exception):
    """Many paths want different entries of the same arrays, as in the steps of an unrolled scan."""


def entries(x: Expr, rows: np.ndarray, multiples: Mapping[Expr, Multiple] | None = None) -> Expr:
    """`take(x, rows)` for a vector of rows. `multiples` gives shorter formulas for some arrays."""
    lifted: dict[tuple[Expr, bytes], Expr] = {}
    known, met = multiples or {}, set[Expr]()

    def lift(x: Expr, rows: np.ndarray, depth: int) -> Expr:
        key = x, rows.tobytes()
        if key not in lifted:
            met.add(x)
            # Each array may be computed in a few parts. With more, the calls outweigh the saving.
            if len(lifted) > 100 + 3 * len(met):
                raise _Tangled
            lifted[key] = computed(x, rows, depth - 1) if depth else sh.take(x, rows)
        return lifted[key]

    def computed(x: Expr, rows: np.ndarray, depth: int) -> Expr:
        if x in known:
            scalar, array = known[x]
            return multiply(scalar, constant(array.ravel()[rows]))
        if x.op == "reshape":
            return lift(x.args[0], rows, depth + 1)
        if x.op == "map":
            args = [
                sh.reshape(arg, ())
                if arg.size == 1
                else lift(sh.broadcast(arg, x.shape), rows, depth)
                for arg in map(sh.compact, x.args)
            ]
            return sh.broadcast(apply(x.param, *args), rows.shape)
        if x.op in sh.MOVES:
            inner, sources = x.args[0], sh.sources(x)[rows]
            used, place = np.unique(sources, return_inverse=True)
            if len(used) == len(rows) < inner.size:
                return lift(inner, sources, depth)
            if len(used) < _FEW * inner.size:
                return sh.take(lift(inner, used, depth), place)
        if x.op == "reduce" and len(rows) < _FEW * x.size:
            (inner,), (function, axes) = x.args, x.param
            groups = np.moveaxis(sh.positions(inner.shape), axes, range(len(axes)))
            own = groups.reshape(-1, x.size)[:, rows]
            return sh.reduce(function, sh.reshape(lift(inner, own.ravel(), depth), own.shape), [0])
        if x.op == "scatter" and x.args[1].is_constant and len(rows) < _FEW * x.size:
            (used, place), targets = np.unique(rows, return_inverse=True), x.args[1].param
            if len(own := np.flatnonzero(np.isin(targets, used))):
                index = constant(used.searchsorted(targets[own]))
                return sh.take(sh.scatter(lift(x.args[0], own, depth), index, len(used)), place)
        if x.op == "join" and len(x.args) <= _DEPTH and len(rows) < x.size:
            starts = np.cumsum([0, *(part.size for part in x.args)])
            source = starts.searchsorted(rows, side="right") - 1
            parts = [
                sh.take(part, own) if len(own) >= part.size else lift(part, own, depth)
                for k, part in enumerate(x.args)
                if len(own := rows[source == k] - starts[k]) and part.dtype == x.dtype
            ]
            if sum(part.size for part in parts) == len(rows):
                return sh.take(sh.join(parts), source.argsort(kind="stable").argsort())
        if x.op == "matmul" and x.args[0].is_constant and x.shape[1:] == (1,):
            return sh.ravel(sh.matmul(constant(x.args[0].param[rows]), x.args[1]))
        return sh.take(x, rows)

    try:
        return lift(x, rows, _DEPTH) if len(rows) else sh.take(x, rows)
    except _Tangled:
        return sh.take(x, rows)
