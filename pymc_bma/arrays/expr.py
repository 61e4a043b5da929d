"""The expression graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

type Shape = tuple[int, ...]
type Bounds = tuple[float, float]

TINY = 5e-324
"""A lower bound of `TINY` means that a value is positive in exact arithmetic, but may underflow."""

_WIDEST = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


def widest(dtype: Any) -> np.dtype:
    """Everything is computed in 64 bits, whatever precision the model was written in."""
    return np.dtype(_WIDEST[np.dtype(dtype).kind])


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Expr:
    """One array per point: a constant, an input, or an operation on other expressions.

    A point is one value of the inputs, such as one particle. `bounds` enclose the entries in exact
    arithmetic. `reaches_infinity` says that the expression or an ancestor may be truly infinite, as
    the logarithm of zero is, and not merely overflow.
    """

    op: str
    args: tuple["Expr", ...]
    param: Any
    shape: Shape
    dtype: np.dtype
    bounds: Bounds = (-inf, inf)
    reaches_infinity: bool = False
    example: Any = field(default=None)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def applies(self, function: Callable[..., Any]) -> bool:
        return self.op == "map" and self.param is function

    def equals(self, number: float) -> bool:
        return self.is_constant and self.bounds == (number, number)


class Routine(ABC):
    """An opaque operation, like a PyTensor `Op`."""

    points_first = True
    """Whether its arrays have the points on the first axis. The last axis saves copying them."""

    per_point = False
    """Whether it loops in Python, which is slow and may not be safe in threads."""

    solver: str | None = None
    """Its name in messages, if it runs a solver or a user's function that gives NaN on failure."""

    overhead = 0.0
    """Counted work per call, in rough nanoseconds."""

    @abstractmethod
    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        """Evaluate `count` points. Constant arguments have a single point."""

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        """The cotangent of each argument."""
        raise NotImplementedError

    def cost(self, node: Expr) -> float:
        """Counted work per point, in rough nanoseconds."""
        return (2e4 if self.per_point else 0.0) + 10.0 * max(x.size for x in (node, *node.args))

    def forgiving(self) -> "Routine":
        """A variant in which rounding cannot make a valid argument invalid."""
        return self


_known: WeakValueDictionary[Any, Expr] = WeakValueDictionary()


def node(
    op: str,
    args: Sequence[Expr],
    param: Any,
    shape: Shape,
    dtype: Any,
    bounds: Bounds = (-inf, inf),
    *,
    has_pole: bool = False,
) -> Expr:
    """A hash-consed expression: equal operations on the same arguments are computed once."""
    infinite = has_pole or any(arg.reaches_infinity for arg in args)
    made = Expr(op, tuple(args), param, shape, np.dtype(dtype), bounds, infinite)
    return _known.setdefault((op, tuple(map(id, args)), param, shape), made)


def constant(value: Any) -> Expr:
    array = np.asarray(value)
    array = array.astype(widest(array.dtype), copy=False)
    key = (array.shape, array.dtype, array.tobytes()) if array.size <= 4096 else object()
    if (found := _known.get(key)) is not None:
        return found
    bounds = (-inf, inf)
    if array.size and array.dtype.kind != "c" and not np.isnan(low := float(array.min())):
        bounds = (low, float(array.max()))
    made = Expr(
        "constant", (), array.copy(), array.shape, array.dtype, bounds, inf in map(abs, bounds)
    )
    return _known.setdefault(key, made)


def placeholder(example: np.ndarray) -> Expr:
    """An input. Routines that cannot infer their output shapes are run on the example value."""
    example = np.asarray(example, widest(example.dtype))
    return Expr("input", (), None, example.shape, example.dtype, example=example)


def replaced(output: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """The same formula of other expressions, which must have the shapes of those they replace."""
    new = dict(replacements)
    for x in in_order([output], replacements.__contains__):
        if x not in new and any(arg in new for arg in x.args):
            args = [new.get(arg, arg) for arg in x.args]
            new[x] = node(
                x.op, args, x.param, x.shape, x.dtype, x.bounds, has_pole=x.reaches_infinity
            )
    return new.get(output, output)


def in_order(outputs: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """A topological sort. It is iterative, since unrolled scans are too deep for recursion."""
    seen: set[Expr] = set()
    stack = [(output, False) for output in reversed(list(outputs))]
    while stack:
        current, ready = stack.pop()
        if ready:
            yield current
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if stop is None or not stop(current):
                stack.extend((arg, False) for arg in reversed(current.args))
