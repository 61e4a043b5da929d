"""Adaptive Gauss-Hermite quadrature, and draws, about the mode of each of many small blocks.

The nodes of a rule are shifted and scaled by each block's Laplace approximation. See Liu and Pierce
(1994), "A note on Gauss-Hermite quadrature". Arrays have the shapes that `newton` describes.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from pymc_bma.arrays import simd
from pymc_bma.arrays.newton import BlockModes
from pymc_bma.arrays.small_matrices import matvec

type BlockLogDensity = Callable[[np.ndarray], np.ndarray]
"""From coordinates of shape (width, blocks, points) to one value for each block and point."""


@cache
def product_rule(orders: tuple[int, ...], negligible: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, with `orders` of them along each axis, and log weights for a plain integral.

    Corners of the grid that have less than a `negligible` share of the weight are left out.
    """
    nodes, weights = np.empty((1, 0)), np.ones(1)
    for order in orders:
        x, own = hermegauss(order)
        nodes = np.column_stack([np.repeat(nodes, order, axis=0), np.tile(x, len(nodes))])
        weights = np.outer(weights, own).ravel()
        kept = weights > negligible * weights.sum()
        nodes, weights = nodes[kept], weights[kept]
    return nodes, np.log(weights) + (nodes**2).sum(axis=1) / 2


def log_integrals(
    log_density: BlockLogDensity, modes: BlockModes, nodes: np.ndarray, log_weights: np.ndarray
) -> np.ndarray:
    """Each block's log integral at each point, by a rule for standardised coordinates."""
    total = np.zeros(modes.log_density.shape)
    for node, log_weight in zip(nodes, log_weights):
        x = matvec(modes.scale, node) + modes.mode if node.any() else modes.mode
        term = log_density(x) - modes.log_density
        term += log_weight
        # A far node may overflow where the density is as good as zero. `fmax` drops that NaN.
        total += simd.in_place(np.exp, np.fmax(term, -700.0, out=term))
    return simd.in_place(np.log, total) + modes.log_density + modes.log_volume


def unstandardized(
    log_density: BlockLogDensity, modes: BlockModes, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that lie `z` standard deviations from the mode, and their log density."""
    x = modes.mode + matvec(modes.scale, z)
    return x, np.fmax(log_density(x), -np.inf)


def metropolis_draws(
    log_density: BlockLogDensity, modes: BlockModes, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A draw of each nearly normal block, and its log density, by independence Metropolis."""
    # The proposal is logistic. At a scale of 0.6 it is nowhere below 0.9 of the normal density.
    # A skewed block falls slowly on one side, and gets a proposal whose tail is as long.
    axes = 3 * np.eye(len(modes.mode))[..., None, None]
    sides = np.max(
        [[unstandardized(log_density, modes, s * z)[1] for z in axes] for s in (1, -1)], 0
    )
    scales = np.fmax(2.4 / np.fmax(modes.log_density - sides, 0.8), 0.6)

    def proposal() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        low = rng.random(modes.mode.shape)
        high = 1 - low
        x, logp = unstandardized(log_density, modes, scales * simd.in_place(np.log, low / high))
        weight = simd.in_place(np.exp, logp - modes.log_density)
        for density in low * high:
            weight /= density
        return x, logp, weight

    (x, logp, weight), total_variation, steps = proposal(), 1.0, 0
    rejections, points = np.zeros(len(weight)), weight.shape[1]
    # The error that is left is under a tenth of the Monte Carlo error of 4,000 draws.
    while total_variation > 2e-3:
        new_x, new_logp, new_weight = proposal()
        ratios = np.fmin(new_weight / weight, 1)
        rejections += 1 - ratios @ np.full(points, 1 / points)
        # Few are rejected, so putting those back is faster than `np.where` would be.
        rejected = np.flatnonzero(rng.random(weight.shape) > ratios)
        for new, old in zip((*new_x, new_logp, new_weight), (*x, logp, weight)):
            new.put(rejected, old.take(rejected))
        x, logp, weight, steps = new_x, new_logp, new_weight, steps + 1
        # The first proposal errs by about the worst block's rejection rate. Each step shrinks the
        # error by a somewhat larger factor, since the chain lingers in states of high weight.
        rate = rejections.max() / steps
        total_variation = rate * np.clip(1.7 * rate, 0.1, 0.9) ** steps
    return x, logp
