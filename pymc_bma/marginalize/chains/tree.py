"""Adaptive quadrature over scalars that a normal prior links in chains or trees.

Each state has its own likelihood, as in stochastic volatility or counts over time. The integrand is
Laplace's approximation, which is again a normal tree, times one remainder for each state. The mean
of their product is found from the leaves up, with each function held at the Gauss-Hermite nodes of
its state's marginal. The work is proportional to the number of states.

For standard normal x and y of correlation r, the k-th Hermite polynomial has E[He(x) | y] =
r^k He(y), which is Mehler's formula. So a step along the tree is exact for polynomials however
tight the link, where a filter on a grid would need nodes closer together than the step is long.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy import sparse, special
from scipy.sparse.csgraph import breadth_first_order, connected_components

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays import simd
from pymc_bma.arrays.expr import Expr, placeholder
from pymc_bma.arrays.newton import Arrays, BlockModes, maximize
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.chains import grid_filter, message_passing
from pymc_bma.marginalize.features import Polynomials, is_nested
from pymc_bma.marginalize.gaussian.cholesky import LEAST_PIVOT
from pymc_bma.marginalize.gaussian.exact import SAFE_PIVOT, Quadratic
from pymc_bma.marginalize.gaussian.forms import AffineForms
from pymc_bma.marginalize.graph import SeveralModes, Unsuitable
from pymc_bma.marginalize.integral import KINKED, LOG_ROOT_TWO_PI, Derivatives
from pymc_bma.marginalize.modes import is_concave, modes_by_chunk
from pymc_bma.marginalize.pieces import LatentBlocks, Piece, by_degree, find_blocks, summed
from pymc_bma.marginalize.refinement import FINAL_DECREMENT, SURROGATE_DECREMENT, Refinable
from pymc_bma.marginalize.repeats import merged_rows

_ORDERS = (3, 5, 7, 9, 13, 19, 27, 39, 55, 77)
"""The number of nodes of each rule."""


_FINER = 0.8
"""For `grid_filter`, the ratio of each level's spacing to that of the level before."""

_exp, _log = simd.fastest(np.exp), simd.fastest(np.log)


class GaussianTree(NamedTuple):
    """The Laplace approximation at each point. Arrays have the shape (states, points).

    `correlations` are those of each state with its parent. `least_pivot` is as in `cholesky`.
    """

    sds: np.ndarray
    correlations: np.ndarray
    log_volume: np.ndarray
    least_pivot: np.ndarray


class TreeDensity:
    """The log density of the states, in the tree's order and with the shape (1, states).

    It is a `normal` part plus each state's `own` likelihood. The arrays that are `given` are the
    diagonal of the prior precision, each state's entry with its parent, and then both parts'
    inputs.
    """

    def __init__(self, theta: Expr, latent: Expr, pieces: Sequence[Piece]) -> None:
        quadratic, others = by_degree(merged_rows(pieces, latent)[0], latent)
        if not (blocks := find_blocks(others, latent, 1)):
            raise Unsuitable("a row depends on several latent variables")
        self._quadratic = Quadratic(theta, latent, quadratic, AffineForms(latent))
        self.order, self.parents = _tree(latent.size, self._quadratic.rows, self._quadratic.columns)
        self.rank = rank = np.argsort(self.order)
        rows, columns = rank[self._quadratic.rows], rank[self._quadratic.columns]
        self._places = np.minimum(rows, columns) + latent.size * (rows != columns)

        x = placeholder(np.zeros((1, latent.size)))
        of_rows = tuple(np.where(b < 0, -1, rank[blocks.members[0, b]]) for b in blocks.of_rows)
        parts = [summed([piece.row_sum for piece in quadratic]), *(p.values for p in others)]
        normal, *values = graph.substitute(parts, {latent: sh.take(x, rank)})
        self.normal = Derivatives(theta, x, sh.reshape(normal, (1,)))
        own = LatentBlocks(self.order[None], of_rows).sums(others, values)
        self.own = Derivatives(theta, x, own, has_numba=True)
        if self.own.is_straight:
            raise Unsuitable(KINKED)
        self.may_have_modes = is_nested(x, self.own.output) or not is_concave(
            self.own, theta.example
        )
        self.shape, self.chunk = x.shape, min(self.normal.chunk, self.own.chunk, 64)
        self.setup_cost = self._quadratic.cost + self.own.given.cost + self.normal.given.cost

    @cached_property
    def polynomials(self) -> Polynomials:
        return Polynomials(self.own.inputs, self.own.output)

    def condition(self, theta: np.ndarray) -> Arrays:
        matrix, columns = np.zeros((2 * len(self.order), len(theta))), theta.T.copy()
        matrix[self._places] = self._quadratic.precisions(columns)
        parts = (part.given.columns(columns) for part in (self.normal, self.own))
        return [*np.split(matrix, 2), *(array for part in parts for array in part)]

    def parts(self, given: Arrays) -> tuple[Arrays, Arrays]:
        """The inputs of the normal part, and those of the states' own likelihoods."""
        end = 1 + len(self.normal.inputs)
        return given[2:end], given[end:]

    def log_density(self, x: np.ndarray, given: Arrays) -> np.ndarray:
        normal, own = self.parts(given)
        return self.normal.log_density(x, normal) + _sum(self.own.log_density(x, own))

    def derivatives(self, x: np.ndarray, given: Arrays) -> Arrays:
        """A likelihood's positive curvature counts as zero, to keep the precision positive."""
        normal, own = self.parts(given)
        logp, grad = self.normal.with_gradient.columns(x, *normal)
        logps, slopes, hessians = self.own.with_hessian.columns(x, *own)
        return logp + _sum(logps), grad + slopes, np.maximum(-hessians[0], 0.0)

    def newton(self, grad: np.ndarray, weights: np.ndarray, given: Arrays) -> Arrays:
        pivots, step = given[0] + weights[0], grad.copy()
        message_passing.eliminate(self.parents, given[1], pivots, step[0], np.zeros(pivots.shape))
        return step, _sum(step[0] * grad[0])[None], weights

    def laplace(self, modes: BlockModes) -> GaussianTree:
        diagonal, links = modes.given[0] + modes.scale[0], modes.given[1]
        pivots, (unused, variances) = diagonal.copy(), np.zeros((2, *diagonal.shape))
        message_passing.eliminate(self.parents, links, pivots, unused, variances)
        sds = np.sqrt(variances)
        log_volume = len(sds) * LOG_ROOT_TWO_PI - 0.5 * _sum(_log(pivots))
        correlations = -links * sds[self.parents] / (pivots * sds)
        return GaussianTree(sds, correlations, log_volume, (pivots / diagonal).min(axis=0))


class Tree(Refinable):
    """The whole tree is one block. If it has several modes, `grid_filter` integrates it."""

    method = "quadrature along a chain or tree"
    levels = len(_ORDERS)
    _is_on_grids = False

    def __init__(self, theta: Expr, latent: Expr, pieces: Sequence[Piece]) -> None:
        self._states = TreeDensity(theta, latent, pieces)

    @property
    def cost(self) -> float:
        if self._is_on_grids:
            spacing, size = _FINER**self.level, len(self._states.order)
            return self._cost(round(50 / spacing), 20) + 6e3 * size / spacing**2
        return self._cost(_ORDERS[self.level], 2 if self.guess else 6)

    @property
    def final_cost(self) -> float:
        return self._cost(7, 2)

    def _cost(self, order: int, newton_steps: int) -> float:
        states, size = self._states, len(self._states.order)
        step = (
            states.own.with_hessian.cost
            + states.normal.with_gradient.cost
            + 10 * size
            + 1e5 / states.chunk
        )
        node = states.own.value.cost + size * (5 + 0.1 * order)
        return states.setup_cost + (1 + newton_steps) * step + order * node

    def covering(self, blocks: Sequence[int]) -> Self:
        wider = copy(self)
        wider._is_on_grids = bool(blocks)
        if blocks:
            # Each state then has up to hundreds of nodes, so fewer points are taken at a time.
            wider._states = states = copy(self._states)
            states.chunk = min(states.chunk, max(2**13 // len(states.order), 8))
        return wider

    def missed(self, theta: np.ndarray) -> np.ndarray:
        if not self._states.may_have_modes:
            return super().missed(theta)
        # Compare fine grids with a fine rule about the one mode, and with the surrogate.
        whole = self.covering([0]).by_rule(theta, 3)
        gain, jump = (whole - self.by_rule(theta, k) for k in (6, self.level))
        # The errors of these two rules explain a gap of up to 0.01.
        return np.where(np.abs(gain) < 0.01, 0.0, jump)[:, None]

    def by_rule(self, theta: np.ndarray, level: int) -> np.ndarray:
        logs = np.empty(len(theta))
        for chunk, modes in self._modes(theta):
            laplace = self._states.laplace(modes)
            found, on_grids = np.zeros(len(modes.log_density[0])), self._on_grids(modes, laplace)
            if not on_grids.all():
                # Away from a mode the remainders are huge, and no polynomial follows them.
                plain = modes.log_density[0] + laplace.log_volume
                found = self._upwards(modes, laplace, _ORDERS[level])[0]
                found = np.where(modes.converged[0], found, plain)
            if on_grids.any():
                found = np.where(on_grids, self._summed(modes, laplace, _FINER**level)[0], found)
            logs[chunk] = np.where(laplace.least_pivot > LEAST_PIVOT, found, -np.inf)
        return logs

    def _modes(
        self, theta: np.ndarray, starts: np.ndarray | None = None
    ) -> Iterator[tuple[slice, BlockModes]]:
        states, guess = self._states, None if self._is_on_grids else self.guess
        own = None if starts is None else starts.T[None, states.order]
        least = FINAL_DECREMENT if guess else SURROGATE_DECREMENT
        for chunk, modes in modes_by_chunk(states, theta, guess, own, least):
            if not self._is_on_grids:
                yield chunk, modes
                continue
            # A start from the path through the data may lead to a higher mode.
            features = states.polynomials.along(0, modes.mode, states.parts(modes.given)[1])
            middle = np.mean(features.hull(0.0), axis=0)
            start = np.where(np.isnan(middle), modes.mode, middle)
            other = maximize(states.derivatives, modes.given, start, least, states.newton)
            is_higher = other.log_density[0] > np.fmax(modes.log_density[0], -np.inf)
            parts = (np.where(is_higher, a, b) for a, b in zip(other[1:], modes[1:]))
            yield chunk, BlockModes(modes.given, *parts)

    def _on_grids(self, modes: BlockModes, laplace: GaussianTree) -> np.ndarray:
        """Which points are summed on grids."""
        widest = grid_filter.STIFFEST * grid_filter.steps(modes.given[0])
        return np.all(laplace.sds <= widest, axis=0) & self._is_on_grids

    def _summed(
        self,
        modes: BlockModes,
        laplace: GaussianTree,
        spacing: float,
        rng: np.random.Generator | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log integral by `grid_filter` and, given a generator, a draw."""
        states, path = self._states, modes.mode[0]
        (normal, own), (diagonal, links) = states.parts(modes.given), modes.given[:2]
        features = states.polynomials.along(0, modes.mode, own)
        features = features.plus(modes.mode, 1 / np.sqrt(modes.scale))
        step, shift = grid_filter.steps(diagonal), rng.random(path.shape) if rng else 0.0
        nodes, logs = grid_filter.lattices(
            states.parents, features, path, laplace.sds, step, spacing, shift
        )
        for row, x in zip(logs, nodes):
            row += states.own.log_density(x[None], own)
        logs[~(logs < np.inf)] = -np.inf
        logp, grad = states.normal.with_gradient.columns(modes.mode, *normal)
        totals, offsets = np.full(path.shape[1], -np.inf), np.zeros(path.shape[::-1])
        for p in np.flatnonzero(self._on_grids(modes, laplace)):
            arrays = (links[:, p], diagonal[:, p], grad[0, :, p], nodes[..., p] - path[:, p])
            link, pivot, rise, grid, table = (a.T.copy() for a in (*arrays, logs[..., p]))
            tree = states.parents, link, pivot, rise, grid
            totals[p] = grid_filter.sum_upwards(*tree, table, 8 + 2 / spacing)
            if rng:
                table += rng.gumbel(size=table.shape)
                grid_filter.pick_downwards(*tree, table, offsets[p])
        return logp[0] + totals, modes.mode + offsets.T

    def _upwards(
        self, modes: BlockModes, laplace: GaussianTree, order: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log integral, and each state's remainder times the messages from its children."""
        states, (nodes, analysis, synthesis) = self._states, _hermite(order)
        (normal, own), sds = states.parts(modes.given), laplace.sds
        logp, grad = states.normal.with_gradient.columns(modes.mode, *normal)
        at_mode = states.own.log_density(modes.mode, own)
        linear, square = grad[0] * sds, 0.5 * modes.scale[0] * sds**2
        values = np.empty((len(sds), order, sds.shape[1]))
        values[:, nodes == 0] = 1.0
        for k in np.flatnonzero(nodes):
            logs = states.own.log_density(modes.mode + nodes[k] * sds, own) - at_mode
            logs += nodes[k] * (linear + nodes[k] * square)
            # A far node may overflow where the density is as good as zero. `fmax` drops that NaN.
            values[:, k] = _exp(np.fmax(logs, -300.0, out=logs), out=logs)
        means = np.empty(sds.shape)
        message_passing.pass_upwards(
            states.parents, laplace.correlations, values, analysis, synthesis, means
        )
        return logp[0] + laplace.log_volume + _sum(at_mode + _log(means)), values

    def modes(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([np.moveaxis(modes.mode, -1, 0) for _, modes in self._modes(theta)])

    def least_level(self, theta: np.ndarray, starts: np.ndarray) -> int:
        if self._is_on_grids:
            return 0
        for (_, first), (_, second) in zip(self._modes(theta), self._modes(theta, starts)):
            sds = self._states.laplace(first).sds
            distance = (np.abs(second.mode - first.mode)[0] / sds).max(axis=0)
            # The nodes of the fine rules reach a second mode that is within four sds.
            if np.any((distance > 4.0) & (second.log_density > first.log_density - 10)):
                raise SeveralModes("the latent variables have several modes")
        return 0

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # Draws interpolate between nodes, which from level 4 on are under one sd apart.
        states, order = self._states, _ORDERS[max(self.fine - 1, 4)]
        draws, logs = np.empty((len(states.order), len(theta))), np.empty(len(theta))
        for chunk, modes in self._modes(theta):
            laplace = states.laplace(modes)
            values, z = self._upwards(modes, laplace, order)[1], np.zeros(laplace.sds.shape)
            _log(np.fmax(values, 1e-100, out=values), out=values)
            nodes, uniforms = _hermite(order)[0], rng.random((2, *z.shape))
            message_passing.draw_downwards(
                states.parents, laplace.correlations, values, nodes, uniforms, z
            )
            x = modes.mode + laplace.sds * z
            if (on_grids := self._on_grids(modes, laplace)).any():
                x = np.where(on_grids, self._summed(modes, laplace, _FINER, rng)[1], x)
            draws[states.order, chunk] = x
            logps = states.log_density(x, modes.given)[0]
            logs[chunk] = np.where(laplace.least_pivot > SAFE_PIVOT, logps, np.nan)
        return draws.T, logs


def _sum(x: np.ndarray) -> np.ndarray:
    # BLAS adds up a tall, thin array several times faster than a ufunc does.
    return np.ones(len(x)) @ x


@cache
def _hermite(order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nodes, and the matrices from values there to orthonormal polynomials and back."""
    nodes, weights = hermegauss(order)
    synthesis = hermevander(nodes, order - 1) / np.sqrt(special.factorial(np.arange(order)))
    analysis = synthesis.T * weights / weights.sum()
    return nodes, np.ascontiguousarray(analysis), np.ascontiguousarray(synthesis)


def _tree(size: int, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An order that has children before parents, and the position in it of each one's parent."""
    apart = rows != columns

    def links(a: np.ndarray, b: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(a)), (a, b)), (size + 1,) * 2)

    count, label = connected_components(links(rows[apart], columns[apart]), directed=False)
    if not apart.any() or apart.sum() != size + 1 - count:
        raise Unsuitable("the latent variables form no tree")
    # An extra root joins all the trees, so that one search covers them.
    roots = np.unique(label[:size], return_index=True)[1]
    whole = links(np.r_[rows[apart], roots], np.r_[columns[apart], np.full(len(roots), size)])
    order, above = breadth_first_order(whole, size, directed=False)
    order, above[roots] = order[:0:-1], roots
    return order, np.argsort(order)[above[order]]
