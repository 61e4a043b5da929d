"""Message passing along a tree of real scalars, in loops that numba compiles once.

Children come before their parents, and a root is its own parent by a link of zero. The points come
last in every array, so that the inner loops are vectorised.
"""

import numpy as np

from pymc_bma.arrays import simd
from pymc_bma.marginalize.integral import kernel

_SPACING, _NODES = 0.9, 13
"""The lattice on which a state is drawn given its parent, in conditional standard deviations."""


@kernel
def eliminate(
    parents: np.ndarray,
    links: np.ndarray,
    pivots: np.ndarray,
    steps: np.ndarray,
    variances: np.ndarray,
) -> None:
    """Gaussian elimination of a precision matrix, in place.

    `pivots` starts as its diagonal, and `steps` as a vector to solve for. `variances` starts as
    zeros, and ends as the diagonal of the inverse.
    """
    for t in range(len(parents)):
        above = parents[t]
        for p in range(links.shape[1]):
            ratio = links[t, p] / pivots[t, p]
            pivots[above, p] -= ratio * links[t, p]
            steps[above, p] -= ratio * steps[t, p]
    for t in range(len(parents) - 1, -1, -1):
        above = parents[t]
        for p in range(links.shape[1]):
            inverse = 1.0 / pivots[t, p]
            ratio = links[t, p] * inverse
            steps[t, p] = steps[t, p] * inverse - ratio * steps[above, p]
            variances[t, p] = inverse + ratio * ratio * variances[above, p]


@kernel
def pass_upwards(
    parents: np.ndarray,
    correlations: np.ndarray,
    values: np.ndarray,
    analysis: np.ndarray,
    synthesis: np.ndarray,
    means: np.ndarray,
) -> None:
    """Multiply each state's function by the expectations of its children's, given that state.

    `values` has the functions at the nodes, by state, node and point. `analysis` takes those to
    the coefficients of Hermite polynomials, and `synthesis` back. Each function is passed on
    divided by its mean, which goes into `means`.
    """
    _, nodes, points = values.shape
    terms, expected = np.empty((nodes, points)), np.empty((nodes, points))
    scale = np.empty(points)
    for t in range(len(parents)):
        np.dot(analysis, values[t], terms)
        for p in range(points):
            means[t, p] = terms[0, p]
            scale[p] = 1.0 / terms[0, p]
        for k in range(nodes):
            for p in range(points):
                terms[k, p] *= scale[p]
                scale[p] *= correlations[t, p]
        np.dot(synthesis, terms, expected)
        above = parents[t]
        for k in range(nodes):
            for p in range(points):
                # A polynomial may dip below zero where the function is nearly zero.
                values[above, k, p] *= max(expected[k, p], 1e-12)


@kernel
def draw_downwards(
    parents: np.ndarray,
    correlations: np.ndarray,
    logs: np.ndarray,
    nodes: np.ndarray,
    uniforms: np.ndarray,
    z: np.ndarray,
) -> None:
    """Draw each standardised state given its parent, into `z`, which starts as zeros.

    Its density is normal, times a function whose logarithm is interpolated between the nodes. The
    draw is a point of a randomly shifted lattice, picked by its weight.
    """
    last, points = len(nodes) - 1, z.shape[1]
    slopes, bends = np.empty((last, points)), np.zeros((last + 1, points))
    lattice, weights = np.empty((_NODES, points)), np.empty((_NODES, points))
    flat = weights.reshape(-1)
    for t in range(len(parents) - 1, -1, -1):
        _divided_differences(logs[t], nodes, slopes, bends)
        for p in range(points):
            rho = correlations[t, p]
            mean, sd = rho * z[parents[t], p], np.sqrt(max(1 - rho * rho, 0.0))
            first, k = _SPACING * (uniforms[0, t, p] - _NODES / 2), 0
            for j in range(_NODES):
                u = first + _SPACING * j
                lattice[j, p] = mean + sd * u
                x = min(max(mean + sd * u, nodes[0]), nodes[last])
                while x > nodes[k + 1]:
                    k += 1
                rise = (x - nodes[k]) * (slopes[k, p] + bends[k, p] * (x - nodes[k + 1]))
                weights[j, p] = logs[t, k, p] + rise - 0.5 * u * u
        for i in range(len(flat)):
            flat[i] = simd.exp(flat[i])
        for i in range(points, len(flat)):
            flat[i] += flat[i - points]
        for p in range(points):
            picked, share = 0, weights[-1, p] * uniforms[1, t, p]
            for j in range(_NODES - 1):
                picked += weights[j, p] < share
            z[t, p] = lattice[picked, p]


@kernel
def _divided_differences(
    logs: np.ndarray, nodes: np.ndarray, slopes: np.ndarray, bends: np.ndarray
) -> None:
    """The first and second ones between each node and the next, for each point."""
    last, points = slopes.shape
    for k in range(last):
        inverse = 1 / (nodes[k + 1] - nodes[k])
        for p in range(points):
            slopes[k, p] = (logs[k + 1, p] - logs[k, p]) * inverse
    for k in range(1, last):
        inverse = 1 / (nodes[k + 1] - nodes[k - 1])
        for p in range(points):
            bends[k, p] = (slopes[k, p] - slopes[k - 1, p]) * inverse
    for k in range(last):
        for p in range(points):
            # A harmonic mean takes the smaller curvature, so a steep drop causes no overshoot.
            both = bends[k, p] * bends[k + 1, p]
            bends[k, p] = 2 * both / (bends[k, p] + bends[k + 1, p]) if both > 0 else 0.0
