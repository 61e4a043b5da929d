"""Expressions flattened into a list of NumPy calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from pymc_bma.arrays.costs import VIEWS, cost
from pymc_bma.arrays.expr import Expr, in_order
from pymc_bma.arrays.fusion import fused
from pymc_bma.arrays.kernels import ArrayKernel, kernel
from pymc_bma.arrays.simd import KERNELS

_CACHE_ENTRIES = 2**17
"""Points are taken in blocks whose largest array has about this many entries."""

_MOST_ENTRIES = 2**22
"""Where a call has much overhead, blocks grow until their largest array has this many entries."""

# Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise it returns
# each temporary to the system, and page faults triple the time.
np.empty(31 * 2**20, np.uint8)


@dataclass(frozen=True, slots=True)
class _Step:
    kernel: ArrayKernel
    args: tuple[int, ...]
    result: int
    is_routine: bool
    overwrite: int | None
    release: tuple[int, ...]


class Program:
    """Evaluates outputs from inputs. All arrays have the points first. Safe in threads.

    A `forgiving` program clips values short of overflow and underflow. `altered` may replace the
    function that computes each expression. For `has_numba`, see `fused`.

    Attributes
    ----------
    cost
        Estimated nanoseconds per point, from a count of the operations.
    overhead
        The same per call.
    per_point
        Whether some routine loops over the points in Python.
    """

    def __init__(
        self,
        inputs: Sequence[Expr],
        outputs: Sequence[Expr],
        *,
        forgiving: bool = False,
        has_numba: bool = False,
        altered: Callable[[Expr, ArrayKernel], ArrayKernel] | None = None,
    ) -> None:
        given = set(inputs)
        if not (forgiving or altered):
            outputs = fused(given, outputs, has_numba=has_numba)
        needed = [x for x in in_order(outputs, given.__contains__) if x not in given]
        slot = {x: index for index, x in enumerate([*inputs, *needed])}
        computed = [x for x in needed if not x.is_constant]
        last_use = {arg: x for x in computed for arg in x.args}
        kept = {*outputs, *(arg for x in computed if _may_be_view(x) for arg in x.args)}

        self._initial = [x.param[..., None] if x.is_constant else None for x in slot]
        self._dtypes = [x.dtype for x in inputs]
        self._outputs = [(slot[x], x.shape, x.dtype) for x in outputs]
        self._steps = []
        for x in computed:
            dying = [arg for arg in x.args if last_use[arg] is x and arg not in outputs]
            # A fresh array that nothing else sees can hold the result.
            spare = [
                slot[arg]
                for arg in dying
                if arg.op in ("map", "simd", "contraction")
                and arg not in kept
                and arg not in given
                and not _may_be_view(arg)
                if (arg.shape, arg.dtype) == (x.shape, x.dtype)
            ]
            takes_out = x.param in KERNELS if x.op == "simd" else isinstance(x.param, np.ufunc)
            in_place = spare and takes_out and not (forgiving or altered)
            call = kernel(x, forgiving=forgiving)
            step = _Step(
                altered(x, call) if altered else call,
                tuple(slot[arg] for arg in x.args),
                slot[x],
                x.op == "routine",
                spare[0] if in_place else None,
                tuple(slot[arg] for arg in dying),
            )
            self._steps.append(step)

        largest = max((x.size for x in computed if x.op not in VIEWS), default=1)
        self.cost = sum(map(cost, computed))
        routines = [x.param for x in computed if x.op == "routine"]
        self.overhead = 1000.0 * len(computed) + sum(routine.overhead for routine in routines)
        self._block = _block_size(largest, self.overhead / (self.cost + 1))
        self.per_point = any(routine.per_point for routine in routines)

    def __call__(
        self,
        *arrays: np.ndarray,
        count: int | None = None,
        rng: np.random.Generator | None = None,
        out: list[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        count = len(arrays[0]) if count is None else count
        results = out or [np.empty((count, *shape), dtype) for _, shape, dtype in self._outputs]
        # Blocks are of equal size, since a short last one would pay the overhead for few points.
        size = ceil(count / ceil(count / self._block)) if count else 1
        with np.errstate(all="ignore"):
            for start in range(0, count, size):
                rows = slice(start, min(start + size, count))
                block = (
                    np.ascontiguousarray(array[rows].transpose(*range(1, array.ndim), 0), dtype)
                    for array, dtype in zip(arrays, self._dtypes)
                )
                values = self._run(block, rows.stop - start, rng)
                for result, (slot, shape, _) in zip(results, self._outputs):
                    result[rows] = values[slot].transpose(-1, *range(len(shape)))
        return results

    def columns(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """The outputs with the points last, from inputs with the points last, in one block.

        An input with a single point stands for all, and an output may have a single point too.
        Nothing is copied, so outputs may be views of inputs or constants: do not write to them.
        """
        count = max((array.shape[-1] for array in arrays), default=1)
        with np.errstate(all="ignore"):
            values = self._run(arrays, count, None)
        return [values[slot] for slot, _, _ in self._outputs]

    def _run(self, arrays: Iterable[np.ndarray], count: int, rng: Any) -> list[Any]:
        values: list[Any] = self._initial.copy()
        values[: len(self._dtypes)] = arrays
        for step in self._steps:
            args = [values[slot] for slot in step.args]
            if step.overwrite is not None and values[step.overwrite].shape[-1] == count:
                values[step.result] = step.kernel(*args, out=values[step.overwrite])
            elif step.is_routine:
                values[step.result] = step.kernel(rng, count, *args)
            else:
                values[step.result] = step.kernel(*args)
            for slot in step.release:
                values[slot] = None
        return values


def _may_be_view(x: Expr) -> bool:
    return x.op in (*VIEWS, "take", "routine") or x.applies(np.real) or x.applies(np.imag)


def _block_size(largest: int, break_even: float) -> int:
    """How many points to evaluate at once. `break_even` points cost as much as one call."""
    largest = max(largest, 1)
    cached = 1 if largest > _CACHE_ENTRIES else max(4, _CACHE_ENTRIES // largest)
    return max(cached, min(int(5 * break_even), _MOST_ENTRIES // largest))


def example_of(x: Expr) -> np.ndarray:
    """The expression's value when each input takes its example value."""
    if x.is_constant:
        return x.param
    if x.example is None:
        known = [e for e in in_order([x], lambda e: e.example is not None) if e.example is not None]
        run = Program(known, [x])
        x.example = run(*(e.example[None] for e in known), count=1, rng=np.random.default_rng(0))[
            0
        ][0]
    return np.asarray(x.example)
