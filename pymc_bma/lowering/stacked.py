"""Operations with no translation of their own that NumPy or SciPy can still do for all points."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.linalg.decomposition.eigen import Eigh
from pytensor.tensor.linalg.products import Expm
from pytensor.tensor.math import Argmax
from pytensor.tensor.sort import ArgSortOp, SortOp
from scipy import linalg


def stacked_form(step: Apply, output: int) -> Callable[..., np.ndarray] | None:
    """A function that gives one output from arrays with an extra first axis, if there is one."""
    op = step.op
    if isinstance(op, SortOp | ArgSortOp):
        order: Any = np.sort if isinstance(op, SortOp) else np.argsort
        return partial(order, axis=op.axis + 1, kind=op.kind)
    if isinstance(op, Argmax):
        return partial(_argmax, range(step.inputs[0].ndim) if op.axis is None else op.axis)
    if isinstance(op, SearchsortedOp) and len(step.inputs) == 2:
        return partial(_search, np.less if op.side == "left" else np.less_equal)
    if isinstance(op, Eigh) and len(step.inputs) == 1:
        return partial(_where_finite, partial(_eigh, output, "L" if op.lower else "U"))
    return partial(_where_finite, linalg.expm) if isinstance(op, Expm) else None


def _argmax(axes: Any, x: np.ndarray) -> np.ndarray:
    last = np.moveaxis(x, [axis + 1 for axis in axes], range(-len(axes), 0))
    return last.reshape(*last.shape[: x.ndim - len(axes)], -1).argmax(axis=-1)


def _search(before: np.ufunc, knots: np.ndarray, x: np.ndarray) -> np.ndarray:
    return before(knots.reshape(len(x), *[1] * (x.ndim - 1), -1), x[..., None]).sum(axis=-1)


def _eigh(output: int, triangle: Any, matrices: np.ndarray) -> np.ndarray:
    return np.linalg.eigh(matrices, triangle)[output]


def _where_finite(function: Callable[..., np.ndarray], matrices: np.ndarray) -> np.ndarray:
    """LAPACK would fail the whole stack for one matrix."""
    finite = np.isfinite(matrices).all(axis=(1, 2))
    result = function(np.where(finite[:, None, None], matrices, 0.0))
    result[~finite] = np.nan
    return result
