"""A recurrence as one routine, so that the graph does not grow with the number of steps."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, multiply
from pymc_bma.arrays.expr import Expr, Routine, constant, in_order, node, placeholder, replaced
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.scalar_code import compiled, source_of

_WORTH_COMPILING = 2e6
"""A loop with more nanoseconds of overhead per call is compiled. A fit makes hundreds of calls."""

_MOST_SHARED = 500_000
"""Bounds the memory of the gradient, which holds every shared entry once for every step."""


def loop(start: Expr, rows: Expr, state: Expr, row: Expr, result: Expr) -> Expr | None:
    """`result` at each row, or None if the steps share too large an array.

    `state` and `row` are placeholders for vectors. The state begins at `start`, and goes on with
    the first entries of `result`. What depends on neither is computed once, outside the loop.
    """
    inside = {state, row}
    shared: dict[Expr, Expr] = {}
    for x in in_order([result]):
        if not inside.isdisjoint(x.args):
            inside.add(x)
            outside = (arg for arg in x.args if arg not in inside and not arg.is_constant)
            shared |= {arg: placeholder(np.zeros(arg.shape, arg.dtype)) for arg in outside}
    if result not in inside or rows.shape[0] * sum(x.size for x in shared) > _MOST_SHARED:
        return None
    routine = Loop([state, row, *shared.values()], replaced(result, shared), rows.shape[0])
    return routine.of(start, rows, *shared)


class Loop(Routine):
    """`inputs` stand for the state, the row and the shared arrays, in the step's `result`."""

    def __init__(
        self, inputs: Sequence[Expr], result: Expr, steps: int, *, forgiving: bool = False
    ) -> None:
        self.inputs, self.result, self.steps = inputs, result, steps
        self.step = Program(inputs, [result], forgiving=forgiving)
        self.overhead = steps * (self.step.overhead + 3000)
        is_long = self.overhead > _WORTH_COMPILING and not forgiving
        self.source = source_of(inputs, result) if is_long else None
        self.points_first = bool(self.source)
        if self.source:
            self.overhead = 2e4

    def of(self, *args: Expr) -> Expr:
        shape = (self.steps, self.result.size)
        # A step may reach a true infinity, such as the log of a transition that cannot happen.
        return node("routine", args, self, shape, float, has_pole=self.result.reaches_infinity)

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        if self.source:
            start, rows, *shared = (np.require(array, float, ["C", "W"]) for array in arrays)
            flat = [np.broadcast_to(a.reshape(len(a), -1), (count, a[0].size)) for a in shared]
            table = np.empty((count, self.steps, self.result.size))
            compiled(self.source)(start, rows, np.hstack([np.empty((count, 0)), *flat]), table)
            return table
        state, rows, *shared = map(np.ascontiguousarray, arrays)
        state = np.broadcast_to(state, (len(state), count))
        table = np.empty((self.steps, self.result.size, count))
        for row, out in zip(rows, table):
            (out[...],) = self.step.columns(state, row, *shared)
            state = out[: len(state)]
        return table

    def cost(self, node: Expr) -> float:
        # Compiled scalar code costs more per entry than NumPy, which vectorises over the points.
        return self.steps * (self.step.cost * (3 if self.source else 1) + self.result.size)

    def forgiving(self) -> Routine:
        return Loop(self.inputs, self.result, self.steps, forgiving=True)

    @cached_property
    def _backward(self) -> "Loop":
        """A loop from the last step to the first, whose state is the cotangent of this one's.

        Its row holds this loop's state and row, and the cotangent of the step's result.
        """
        state, row, *shared = self.inputs
        later = placeholder(np.zeros(state.shape))
        sizes = [state.size, row.size, self.result.size]
        wide_row = placeholder(np.zeros(sum(sizes)))
        pieces = [
            sh.take(wide_row, p) for p in np.split(np.arange(sum(sizes)), np.cumsum(sizes[:2]))
        ]
        weights = add(pieces[2], sh.join([later, constant(np.zeros(sizes[2] - state.size))]))
        weighted = sh.reduce(np.add, multiply(weights, self.result), [0])
        gradients = [gradient(weighted, x) for x in self.inputs if x.dtype.kind == "f"]
        result = replaced(sh.join(gradients), {state: pieces[0], row: pieces[1]})
        return Loop([later, wide_row, *shared], result, self.steps)

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        start, rows, *shared = node.args
        earlier = sh.take(node, sh.positions(node.shape)[:-1, : start.size])
        states = sh.concatenate([sh.reshape(start, (1, start.size)), earlier], 0)
        forward = sh.concatenate([states, rows, sh.broadcast(cotangent, node.shape)], 1)
        backward = sh.take(forward, sh.positions(forward.shape)[::-1])
        table = self._backward.of(constant(np.zeros(start.shape)), backward, *shared)
        places = sh.positions(table.shape)[::-1]
        end = start.size + rows.shape[1]
        gradients: list[Expr | None] = [
            sh.take(table, places[0, : start.size]),
            sh.take(table, places[:, start.size : end]),
        ]
        for x in shared:
            if x.dtype.kind != "f":
                gradients.append(None)
                continue
            each_step = sh.take(table, places[:, end : end + x.size])
            gradients.append(sh.reshape(sh.reduce(np.add, each_step, [0]), x.shape))
            end += x.size
        return gradients
