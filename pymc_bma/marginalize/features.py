"""The places where a log density may change quickly along a line, read from its formula.

Each observation, prior and mixture component enters through a polynomial in the latent variables,
such as a squared residual. The polynomial's vertex or root is the centre of a *feature*, which is
found in this way however narrow it is and however far from the prior's draws.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add
from pymc_bma.arrays.expr import Expr, constant, in_order
from pymc_bma.arrays.program import Program
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.pieces import Piece, find_blocks

_STEP = 4096.0
"""Differences of a polynomial are exact at any step, and a long one suffers less from rounding."""

_PRODUCTS_AND_POWERS = (np.multiply, np.true_divide, np.square, np.sqrt, np.reciprocal)


class Features(NamedTuple):
    """Centres and scales of shape (features, points), sorted by the block that each is in."""

    block: np.ndarray
    centres: np.ndarray
    scales: np.ndarray

    def plus(self, centres: np.ndarray, scales: np.ndarray) -> "Features":
        """These features and further ones, which have the shape (more, blocks, points)."""
        more, blocks, points = centres.shape
        block = np.r_[self.block, np.tile(np.arange(blocks), more)]
        order = np.argsort(block, kind="stable")
        centres, scales = (
            np.concatenate([old, new.reshape(-1, points)])[order]
            for old, new in ((self.centres, centres), (self.scales, scales))
        )
        return Features(block[order], centres, scales)

    @property
    def starts(self) -> np.ndarray:
        """The position of each block's first feature, followed by the number of all features."""
        return np.searchsorted(self.block, np.arange(self.block[-1] + 2))

    def hull(self, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """For each block, the interval that extends `reach` scales beyond all its features."""
        first, margin = self.starts[:-1], reach * self.scales
        low = np.fmin.reduceat(self.centres - margin, first)
        return low, np.fmax.reduceat(self.centres + margin, first)


class Polynomials:
    """The largest parts of `value` that are at most quadratic in `x`, of shape (width, blocks)."""

    def __init__(self, inputs: list[Expr], value: Expr) -> None:
        """`inputs` holds `x`, followed by the arrays that do not depend on it."""
        x = inputs[0]
        degree = graph.degrees([value], [x])
        parts = dict.fromkeys(
            arg
            for step in in_order([value])
            if degree[step] > 2
            for arg in step.args
            if degree[arg] == 2 or (degree[arg] == 1 and _bends(step))
        )
        # A row of NaNs gives every block at least one entry.
        flat = sh.join([sh.ravel(part) for part in (add(x, np.nan), *parts)])
        rows = Piece(flat, np.arange(flat.size), np.ones(flat.size), constant(1.0))
        blocks = find_blocks([rows], x, x.size)
        assert blocks is not None
        (used,) = np.nonzero(blocks.of_rows[0] >= 0)
        block = blocks.members[0, blocks.of_rows[0][used]] % x.shape[1]
        order = np.argsort(block, kind="stable")
        self._block, self._rows, self._program = block[order], used[order], Program(inputs, [flat])
        self.count = len(used)

    def along(self, axis: int, x: np.ndarray, given: Sequence[np.ndarray]) -> Features:
        """The features on the line through `x`. A polynomial that is constant on it gives NaNs."""
        step = _STEP * (np.arange(len(x)) == axis)[:, None, None]
        below, here, above = (
            self._program.columns(x + k * step, *given)[0][self._rows] for k in (-1, 0, 1)
        )
        slope, bend = (above - below) / 2, above + below - 2 * here
        is_curved = np.abs(bend) > 1e-12 * (np.abs(above) + np.abs(below))
        centres = x[axis, self._block] - _STEP * np.where(is_curved, slope / bend, here / slope)
        scales = _STEP / np.where(is_curved, np.sqrt(np.abs(bend)), np.abs(slope))
        unusable = np.where(np.isfinite(centres + scales) & (scales > 0), 0.0, np.nan)
        return Features(self._block, centres + unusable, scales + unusable)


def is_nested(x: Expr, value: Expr) -> bool:
    """Whether a nonlinear function of `x` passes through another, as in a mixture.

    That can make a second mode in a small region, which random points would not reveal.
    """
    degree = graph.degrees([value], [x])
    # Products and powers of exponentials are one exponential, as in a variance that follows `x`.
    exponentials: set[Expr] = set()
    for step in in_order([value]):
        inner = {arg for arg in step.args if degree[arg]}
        keeps_form = step.op in sh.MOVES or any(map(step.applies, _PRODUCTS_AND_POWERS))
        is_simple = step.applies(np.exp) and degree[step.args[0]] == 1
        if is_simple or (keeps_form and inner and inner <= exponentials):
            exponentials.add(step)

    def bends_again(step: Expr) -> bool:
        inner = [degree[arg] for arg in step.args if degree[arg]]
        is_scaling = (step.applies(np.multiply) or step.applies(np.where)) and len(inner) == 1
        return _bends(step) and not is_scaling and max(inner, default=0) > 1

    return any(bends_again(step) for step in in_order([value]) if step not in exponentials)


def _bends(step: Expr) -> bool:
    return step.op == "map" and step.param not in (np.add, np.subtract)
