"""Expressions that are affine in the latent variables, as constant sparse matrices.

An *atom* is a number that depends on the global parameters only. Each entry of an affine expression
is a constant linear combination of products of an atom and a latent coordinate. So a sum of squares
over many rows reduces, once, to a Gram matrix of those products. There are usually few atoms, and
the number of rows then has no effect on the cost of a point.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from pymc_bma.arrays import functions as fn
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import apply, cast, multiply
from pymc_bma.arrays.expr import Expr, constant, in_order
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.graph import Unsuitable
from pymc_bma.marginalize.pieces import Piece


@dataclass(frozen=True, eq=False)
class AffineForm:
    """`matrix @ (atom_values[atoms] * [*latent, 1][coordinates])`."""

    matrix: sparse.csr_array
    atoms: np.ndarray
    coordinates: np.ndarray

    def mapped(self, matrix: sparse.csr_array) -> "AffineForm":
        bound = np.diff(self.matrix.indptr)[matrix.indices].sum()
        graph.within_memory(min(bound, matrix.shape[0] * len(self.atoms)))
        return AffineForm(matrix @ self.matrix, self.atoms, self.coordinates)

    def rows(self, index: np.ndarray) -> "AffineForm":
        return self.mapped(graph.selection(index, self.matrix.shape[0]))

    def scaled(self, scale: np.ndarray) -> "AffineForm":
        matrix = self.matrix.copy()
        matrix.data *= np.repeat(scale, np.diff(matrix.indptr))
        matrix.eliminate_zeros()
        return AffineForm(matrix, self.atoms, self.coordinates)


@dataclass(frozen=True, eq=False)
class SparseEntries:
    """A sparse matrix whose values are `weights @ atoms`, with `atoms` a vector expression."""

    rows: np.ndarray
    columns: np.ndarray
    weights: sparse.csr_array
    atoms: Expr


class AffineForms:
    """Finds the forms of expressions, and keeps the table of their atoms. Atom 0 is one."""

    def __init__(self, latent: Expr) -> None:
        self._size = size = latent.size
        self._latent = latent
        self._parts, self._starts = [constant(np.ones(1))], [0, 1]
        identity = sparse.eye_array(size, format="csr")
        self._known = {latent: AffineForm(identity, np.zeros(size, int), np.arange(size))}
        self._active = {latent}

    def of(self, x: Expr) -> AffineForm:
        self._active |= graph.dependents([x], [self._latent])
        for step in in_order([x], lambda e: e in self._known or self._is_opaque(e)):
            if step not in self._known:
                self._known[step] = self._step(step)
        return self._known[x]

    def quadratic(self, pieces: Sequence[Piece]) -> SparseEntries:
        """The upper triangle of M, where the pieces add up to -z'Mz / 2 with z = [*latent, 1]."""
        parts = []
        for piece in pieces:
            left, right = self._factors(piece)
            if not piece.factor.equals(1):
                left = self._times(left, sh.broadcast(piece.factor, piece.rows.shape))
            gram = _gram(left.scaled(piece.weights).matrix, right.matrix, self._size)
            i, j = left.coordinates[gram.row], right.coordinates[gram.col]
            atoms = self._products(left.atoms[gram.row], right.atoms[gram.col])
            values = -gram.data * np.where(i == j, 2, 1)
            parts.append((np.minimum(i, j), np.maximum(i, j), atoms, values))
        return self._entries(*map(np.concatenate, zip(*parts)))

    def slopes(self, form: AffineForm) -> SparseEntries:
        """The matrix that multiplies the latent variables in a form, in row order."""
        cells = form.matrix.tocoo()
        kept = form.coordinates[cells.col] < self._size
        features = cells.col[kept]
        return self._entries(
            cells.row[kept], form.coordinates[features], form.atoms[features], cells.data[kept]
        )

    def latent_part(self, form: AffineForm) -> AffineForm:
        kept = np.flatnonzero(form.coordinates < self._size)
        return AffineForm(form.matrix[:, kept], form.atoms[kept], form.coordinates[kept])

    def stacked(self, forms: Sequence[AffineForm]) -> AffineForm:
        return self._merged(sparse.block_diag([form.matrix for form in forms], "csr"), forms)

    def _entries(
        self, rows: np.ndarray, columns: np.ndarray, atoms: np.ndarray, values: np.ndarray
    ) -> SparseEntries:
        width = self._size + 1
        cells, cell = np.unique(rows.astype(int) * width + columns, return_inverse=True)
        used, atom = np.unique(atoms, return_inverse=True)
        weights = sparse.csr_array((values, (cell, atom)), (len(cells), len(used)))
        return SparseEntries(cells // width, cells % width, weights, self._values(used))

    def _factors(self, piece: Piece) -> tuple[AffineForm, AffineForm]:
        x, rows = piece.x, piece.rows
        if x.applies(np.square):
            return (self.of(x.args[0]).rows(rows),) * 2
        if x.applies(np.multiply):
            left, right = (self.of(x.args[i]).rows(sh.sources(x, i)[rows]) for i in (0, 1))
            return left, right
        return self.of(x).rows(rows), self.of(constant(np.ones(len(rows))))

    def _is_opaque(self, x: Expr) -> bool:
        """Whether each entry of `x` becomes a new atom. Sums and copies of atoms do not."""
        if x in self._active:
            return False
        if x.op == "map":
            return x.param not in (np.add, np.subtract, np.multiply)
        is_design = x.op == "matmul" and x.ndim == 2 and x.args[0].is_constant
        return not (x.op in (*sh.MOVES, "join") or (is_design and x.args[1].size < x.size))

    def _step(self, x: Expr) -> AffineForm:
        if x.is_constant:
            column = sparse.csr_array(x.param.reshape(-1, 1).astype(float))
            return AffineForm(column, np.zeros(1, int), np.full(1, self._size))
        if self._is_opaque(x):
            return self._opaque(x)
        if x.op == "reshape" or x.applies(fn.as_float):
            return self._known[x.args[0]]
        if x.op == "join":
            return self.stacked([self._known[arg] for arg in x.args])
        if x.op == "map":
            return self._elementwise(x)
        if not (found := graph.linear_map(x)):
            raise Unsuitable(f"the step {x.op!r} is not a constant linear map")
        return self._known[found[0]].mapped(found[1])

    def _elementwise(self, x: Expr) -> AffineForm:
        def form(index: int) -> AffineForm:
            known = self._known[x.args[index]]
            return known if x.args[index].size == x.size else known.rows(sh.sources(x, index))

        def times(index: int, factor: Expr) -> AffineForm:
            return self._times(form(index), sh.broadcast(cast(factor, float), x.shape))

        if x.param is np.multiply:
            inner = 0 if x.args[0] in self._active else 1
            return times(inner, x.args[1 - inner])
        if x.param is np.true_divide:
            return times(0, apply(np.reciprocal, cast(x.args[1], float)))
        if x.param is np.where:
            parts = [times(1, x.args[0]), times(2, apply(np.logical_not, x.args[0]))]
        elif x.param in (np.add, np.subtract):
            parts = [form(0), form(1) if x.param is np.add else times(1, constant(-1.0))]
        else:
            raise Unsuitable("a step is not linear in the latent variables")
        return self._merged(sparse.hstack([part.matrix for part in parts], "csr"), parts)

    def _times(self, form: AffineForm, factor: Expr) -> AffineForm:
        """Each row times an entry of an expression that has no latent variable."""
        if factor.is_constant:
            return form.scaled(factor.param.ravel())
        other = self.of(factor)
        if np.diff(other.matrix.indptr).max() > 1:
            other = self._opaque(factor)
        cells = other.matrix.tocoo()
        scale, atom = np.zeros(factor.size), np.zeros(factor.size, int)
        scale[cells.row], atom[cells.row] = cells.data, other.atoms[cells.col]
        matrix = form.scaled(scale).matrix
        width = len(form.atoms)
        of_cells = np.repeat(atom, np.diff(matrix.indptr))
        if of_cells.size and of_cells.min() == of_cells.max():
            pairs, column = of_cells[0] * width + np.arange(width), matrix.indices
        else:
            pairs, column = np.unique(of_cells * width + matrix.indices, return_inverse=True)
        matrix = sparse.csr_array((matrix.data, column, matrix.indptr), (factor.size, len(pairs)))
        atoms = self._products(pairs // width, form.atoms[pairs % width])
        return AffineForm(matrix, atoms, form.coordinates[pairs % width])

    def _merged(self, matrix: sparse.csr_array, forms: Sequence[AffineForm]) -> AffineForm:
        """One form from a matrix that has the columns of several, with equal columns merged."""
        width = self._size + 1
        keys = np.concatenate([form.atoms * width + form.coordinates for form in forms])
        graph.within_memory(matrix.nnz)
        features, column = np.unique(keys, return_inverse=True)
        merged = sparse.csr_array(matrix @ graph.selection(column, len(features)))
        return AffineForm(merged, features // width, features % width)

    def _opaque(self, x: Expr) -> AffineForm:
        identity = sparse.eye_array(x.size, format="csr")
        return AffineForm(identity, self._added(x), np.full(x.size, self._size))

    def _added(self, x: Expr) -> np.ndarray:
        self._parts.append(sh.ravel(cast(x, float)))
        self._starts.append(self._starts[-1] + x.size)
        graph.within_memory(self._starts[-1])
        return np.arange(*self._starts[-2:])

    def _products(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        low, result = np.minimum(a, b), np.maximum(a, b)
        if (new := low > 0).any():
            count = self._starts[-1]
            pairs, pair = np.unique(low[new] * count + result[new], return_inverse=True)
            product = multiply(self._values(pairs // count), self._values(pairs % count))
            result[new] = self._added(product)[pair]
        return result

    def _values(self, atoms: np.ndarray) -> Expr:
        if not len(atoms):
            return constant(np.zeros(0))
        starts = np.array(self._starts)
        part = starts.searchsorted(atoms, side="right") - 1
        used, place = np.unique(part, return_inverse=True)
        offsets = np.cumsum([0, *np.diff(starts)[used]])
        table = sh.join([self._parts[index] for index in used])
        return sh.take(table, offsets[place] + atoms - starts[part])


def _gram(left: sparse.csr_array, right: sparse.csr_array, size: int) -> sparse.coo_array:
    pairs = np.diff(left.indptr).astype(float) @ np.diff(right.indptr)
    graph.within_memory(count := min(pairs, left.shape[1] * right.shape[1]))
    # Such a plan would take seconds to build, and then cost many times what the full density does.
    if count > max(1e6, 20 * size**2, 30 * (left.nnz + right.nnz)):
        raise Unsuitable("each row has many coefficients that vary with the global parameters")
    # A matrix that is over a tenth full is multiplied faster as a dense one.
    if all(part.nnz > 0.1 * np.prod(part.shape) for part in (left, right)):
        return sparse.coo_array(left.toarray().T @ right.toarray())
    return (left.T @ right).tocoo()
