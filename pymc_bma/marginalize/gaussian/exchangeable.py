"""The Gaussian integral over many small blocks that share a precision matrix, as an expression.

In a factor model each person's scores are such a block. The blocks' linear terms then matter only
through their sum of outer products, so a few rows of a QR factor stand for all the people. That is
as cheap as a marginal likelihood written by hand, and has a gradient.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, divide, log, multiply, subtract
from pymc_bma.arrays.expr import Expr, constant

_WIDEST = 6
_MOST_ATOMS = 500
_LEAST_BLOCKS = 10
"""For each distinct precision matrix. With fewer, little is saved."""


class ClosedForm(NamedTuple):
    """`b'Q⁻¹b / 2 - log|Q| / 2`, and each pivot's share of its diagonal entry of Q."""

    value: Expr
    pivots: Expr


def closed_form(
    atoms: Expr, rows: np.ndarray, columns: np.ndarray, q: sparse.csr_array, b: sparse.csr_array
) -> ClosedForm | None:
    """None unless the blocks are exchangeable.

    `q @ atoms` are the entries of Q at `rows` and `columns`, in its upper triangle, and b is
    `b @ atoms`.
    """
    size = b.shape[0]
    count, block = connected_components(sparse.coo_array((rows + 1, (rows, columns)), (size, size)))
    width = size // count
    if width > _WIDEST or atoms.size > _MOST_ATOMS or np.any(np.bincount(block) != width):
        return None
    members = np.argsort(block, kind="stable").reshape(count, width)
    slot = np.argsort(members.ravel()) % width
    entries = np.full((count, width, width), len(rows))  # An entry that is absent takes a zero row.
    entries[block[rows], slot[columns], slot[rows]] = np.arange(len(rows))
    q = sparse.vstack([q, sparse.csr_array((1, atoms.size))], "csr")
    # Entries that agree at random values of the atoms have the same formula.
    probe = (q @ np.random.default_rng(0).random(atoms.size))[entries]
    _, first, kind = np.unique(probe, axis=0, return_index=True, return_inverse=True)
    if len(first) * _LEAST_BLOCKS > count:
        return None
    roots = [
        _root(b[members[kind == k].ravel()].reshape((-1, width * atoms.size)).tocsr())
        for k in range(len(first))
    ]
    of_rows = np.repeat(np.arange(len(first)), [len(root) for root in roots])
    stacked = np.concatenate(roots).reshape(-1, width, atoms.size)
    linear = [sh.linear(stacked[:, i], atoms) for i in range(width)]
    lower = {
        (i, j): sh.linear(q[entries[first, i, j]].toarray(), atoms)
        for i in range(width)
        for j in range(i + 1)
    }
    return _eliminated(lower, linear, of_rows, np.bincount(kind))


def _root(matrix: sparse.csr_array) -> np.ndarray:
    """Few rows with the same cross product."""
    used = np.union1d(matrix.indices, [0])
    factor = np.linalg.qr(matrix[:, used].toarray(), mode="r")
    root = np.zeros((len(factor), matrix.shape[1]))
    root[:, used] = factor
    return root


def _eliminated(
    lower: dict[tuple[int, int], Expr], linear: list[Expr], of_rows: np.ndarray, counts: np.ndarray
) -> ClosedForm:
    """Gaussian elimination, for all the distinct matrices at once."""
    value, shares, diagonal = constant(0.0), [], [lower[k, k] for k in range(len(linear))]
    for k in range(len(linear)):
        pivot = lower[k, k]
        squares = divide(multiply(linear[k], linear[k]), sh.take(pivot, of_rows))
        logs = multiply(constant(counts.astype(float)), log(pivot))
        gain, loss = (sh.reduce(np.add, x, [0]) for x in (squares, logs))
        value = add(value, multiply(0.5, subtract(gain, loss)))
        shares.append(divide(pivot, diagonal[k]))
        for i in range(k + 1, len(linear)):
            ratio = divide(lower[i, k], pivot)
            linear[i] = subtract(linear[i], multiply(sh.take(ratio, of_rows), linear[k]))
            for j in range(k + 1, i + 1):
                lower[i, j] = subtract(lower[i, j], multiply(ratio, lower[j, k]))
    return ClosedForm(value, sh.join(shares))
