"""Sums over integer variables that fall into small independent blocks.

The density is written out once for each state of a block, for all blocks at once, and the states
are added up. The result is again an expression, which has a gradient and can be integrated further.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, log_sum_exp, where
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.engine.latent import graph
from pymc_bma.engine.latent.graph import Unsuitable
from pymc_bma.engine.latent.pieces import find_blocks, split

MOST_STATES = 256
"""A block with more states than this is left to the sampler."""

WIDEST = 7
"""The most integers in a block. Eight indicators in one are more likely a choice of predictors."""

_NEGLIGIBLE = np.log(1e-5)
"""The log probability of a last state below which it is safe to end an infinite sum there."""


@dataclass(frozen=True, eq=False)
class States:
    """The states of all blocks.

    Attributes
    ----------
    values
        Each coordinate's value in each state, of shape (states, coordinates).
    block
        Each coordinate's block.
    is_last
        Where a state, of shape (states, blocks), has the last value of a sum that was cut short.
    """

    method: ClassVar = "exact sum"

    values: np.ndarray
    block: np.ndarray
    is_last: np.ndarray

    def draw(self, table: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws and their log probabilities, from log densities by point, state and block.

        The log probability is NaN where a sum was cut too short.
        """
        table = table - table.max(axis=1, keepdims=True)
        running = np.exp(table).cumsum(axis=1)
        state = (running < running[:, -1:] * (1 - rng.random(running[:, :1].shape))).sum(axis=1)
        logs = np.take_along_axis(table, state[:, None], axis=1)[:, 0] - np.log(running[:, -1])
        logs[np.where(self.is_last, table, -np.inf).max(axis=1) > _NEGLIGIBLE] = np.nan
        return self.values[state[:, self.block], np.arange(len(self.block))], logs.sum(axis=1)


def sum_out(
    terms: Sequence[Expr], latent: Expr, lowest: np.ndarray, counts: np.ndarray, goes_on: np.ndarray
) -> tuple[list[Expr], Expr, States]:
    """The terms after summing, the table of log densities by state and block, and the states.

    Each coordinate takes `counts` successive values from `lowest`. Where it `goes_on`, the higher
    values are left out.
    """
    active = graph.dependents(terms, [latent])
    without, within = split([x for x in terms if x in active], latent)
    blocks = find_blocks(within, latent, WIDEST)
    if blocks is None:
        raise Unsuitable("the integers do not fall into small blocks")
    own = np.where(blocks.members >= 0, counts[blocks.members], 1)
    if (count := prod(own.max(axis=1).tolist())) > MOST_STATES:
        raise Unsuitable("a block of integers has too many states")
    graph.within_memory(count * sum(len(piece.rows) for piece in within) / 4)
    slot, block = np.divmod(blocks.places, own.shape[1])
    rows, values, is_last = [], [], []
    for state in map(np.array, np.ndindex(*own.max(axis=1))):
        values.append(lowest + np.minimum(state[slot], counts - 1.0))
        parts = graph.substitute([piece.values for piece in within], {latent: constant(values[-1])})
        is_last.append(np.bincount(block, goes_on * (state[slot] == counts - 1)) > 0)
        exists = constant((state[:, None] < own).all(axis=0))
        rows.append(where(exists, blocks.sums(within, parts), -np.inf))
    table = sh.reshape(sh.join(rows), (count, own.shape[1]))
    # A state that the prior rules out may have no likelihood at all.
    table = where(apply(np.isnan, table), -np.inf, table)
    others = [*(x for x in terms if x not in active), *(piece.weighted for piece in without)]
    return [*others, log_sum_exp(table, [0])], table, States(np.array(values), block, np.array(is_last))
