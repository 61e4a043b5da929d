"""Newton's method for many small independent blocks at once.

Vectors have the shape (width, blocks, points), and matrices one more axis in front.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.latent.integral import Derivatives

_MOST_STEPS = 24
"""Near the posterior five are plenty. Far from it, a poor mode only understates a low density."""

_PROBES = 24
_MOST_DROP, _MOST_NARROWINGS = 3.0, 6
"""Two standard deviations out, a normal density is 2 nats down. A block that is further down on
both sides has a flat top, whose curvature overstates its width."""


class Peaks(NamedTuple):
    """Each block's normal approximation, with covariance `spread @ spread.T`.

    `given` is what `Derivatives.given` computed for these points.
    """

    given: Sequence[np.ndarray]
    mode: np.ndarray
    height: np.ndarray
    spread: np.ndarray
    converged: np.ndarray

    @property
    def log_volume(self) -> np.ndarray:
        return np.log(np.einsum("ii...->i...", self.spread).prod(axis=0))

    def distance(self, gap: np.ndarray) -> np.ndarray:
        """The length of a vector in standard deviations."""
        z = np.zeros(gap.shape)
        for i in reversed(range(len(z))):
            z[i] = (gap[i] - (self.spread[i] * z).sum(axis=0)) / self.spread[i, i]
        return np.sqrt((z * z).sum(axis=0))


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    result = matrices[:, 0] * vectors[0]
    for column in range(1, len(vectors)):
        result += matrices[:, column] * vectors[column]
    return result


def climb(
    density: Derivatives, given: Sequence[np.ndarray], starts: Sequence[np.ndarray], least: float
) -> Peaks:
    """From the better of one or two starts, until the squared step, in sds, is under `least`."""
    x = starts[0]
    if len(starts) > 1:
        first, second = (density.value.columns(start, *given)[0] for start in starts)
        x = np.where(second > np.fmax(first, -np.inf), starts[1], x)
    width, count, points = x.shape
    shapes = (count, points), x.shape, (width, *x.shape)
    state = [x, *map(np.broadcast_to, density.curvature.columns(x, *given), shapes)]
    mode, top, root = map(np.empty, (x.shape, shapes[0], shapes[2]))
    found = Peaks(given, mode, top, root, np.empty(shapes[0], bool))
    live: np.ndarray = np.arange(points)
    damping: np.ndarray = np.ones(shapes[0])
    for steps_left in reversed(range(_MOST_STEPS)):
        x, height, slope, hessian = state
        spread = _inverse_root(hessian)
        whitened = times(spread.swapaxes(0, 1), slope)
        step = times(spread, whitened) * damping
        decrement = times(whitened[None], whitened)[0]
        moving = decrement * damping**2 > least
        done = ~moving.any(axis=0) | (not steps_left)
        # Points that are done leave the batch together, since that means copying every array.
        if 2 * done.sum() >= len(done):
            close = decrement <= least
            results = np.where(close, x + step, x), height, spread, close
            if done.all() and len(done) == points:
                return Peaks(given, *results)
            for whole, part in zip(found[1:], results):
                whole[..., live[done]] = part[..., done]
            if done.all():
                break
            live, step, damping = live[~done], step[..., ~done], damping[..., ~done]
            state = [a[..., ~done] for a in state]
            given = [a[..., ~done] if a.shape[-1] > 1 else a for a in given]
        trial = state[0] + step
        new = [trial, *density.curvature.columns(trial, *given)]
        # Rounding must not refuse the tiny steps of blocks that have arrived.
        better = new[1] >= state[1] - 1e-9
        if better.all():
            state = [np.broadcast_to(a, b.shape) for a, b in zip(new, state)]
        else:
            state = [np.where(better, a, b) for a, b in zip(new, state)]
        damping = np.where(better, np.minimum(4 * damping, 1.0), damping / 4)
    return found


def is_concave(density: Derivatives, theta: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether every block curves downwards along its axes, at random points near `theta` and 0."""
    rng = np.random.default_rng(0)
    for centre in (theta, 0 * theta) * (_PROBES // 2):
        point = np.where(theta == np.rint(theta), theta, centre + rng.normal(size=theta.shape))
        given = density.given.columns(point[:, None])
        hessian = density.curvature.columns(rng.normal(0, 2, (*shape, 1)), *given)[2]
        if np.any(hessian.diagonal() > 1e-9):
            return False
    return True


def narrowed(density: Derivatives, peaks: Peaks) -> Peaks:
    """The peaks, with each axis no wider than the block itself is."""
    spread = np.array(peaks.spread)
    for axis in range(len(spread)):
        for _ in range(_MOST_NARROWINGS):
            ends = (peaks.mode + step * spread[:, axis] for step in (-2, 2))
            drop = peaks.height - np.fmax(
                *(density.value.columns(x, *peaks.given)[0] for x in ends)
            )
            # The fourth root is exact for the flattest top that is common.
            spread[:, axis] *= np.fmax(np.fmin(drop / _MOST_DROP, 1e4), 1) ** -0.25
            if not np.any(drop > 2 * _MOST_DROP):
                break
    return peaks._replace(spread=spread)


def _inverse_root(hessian: np.ndarray) -> np.ndarray:
    """The upper triangular S with S S' = (-H)⁻¹. Where H curves upwards, its sign is turned."""
    width = len(hessian)
    if width == 1:
        return 1 / np.sqrt(np.abs(hessian) + 1e-12)
    lower, inverse = np.zeros((2, *hessian.shape))
    for j in range(width):
        column = -hessian[j:, j] - sum(lower[j:, k] * lower[j, k] for k in range(j))
        inverse[j, j] = scale = 1 / np.sqrt(np.abs(column[0]) + 1e-12)
        lower[j + 1 :, j] = column[1:] * scale
        for i in range(j):
            inverse[i, j] = -scale * sum(lower[j, k] * inverse[i, k] for k in range(i, j))
    return inverse
