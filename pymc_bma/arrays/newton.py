"""Damped Newton's method for many independent blocks of variables, at many points at once.

A point is one value of the parameters that the blocks share. Vectors have the shape (width, blocks,
points), matrices have one more axis in front, and log densities have the shape (blocks, points).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pymc_bma.arrays import simd
from pymc_bma.arrays.small_matrices import JITTER, covariance_factor, matvec

type Arrays = Sequence[np.ndarray]


class BlockModes(NamedTuple):
    """Each block's Laplace approximation, whose covariance is `scale @ scale.T`.

    `given` holds the arrays, with the points last, on which the blocks are conditioned.
    """

    given: Arrays
    mode: np.ndarray
    log_density: np.ndarray
    scale: np.ndarray
    converged: np.ndarray

    @property
    def log_volume(self) -> np.ndarray:
        """The log determinant of `scale`."""
        return simd.in_place(np.log, np.einsum("ii...->i...", self.scale).prod(axis=0))

    def distance(self, offset: np.ndarray) -> np.ndarray:
        """The Mahalanobis length of an offset from the mode."""
        z = np.zeros(offset.shape)
        for i in reversed(range(len(z))):
            z[i] = (offset[i] - (self.scale[i] * z).sum(axis=0)) / self.scale[i, i]
        return np.sqrt((z * z).sum(axis=0))


def newton_step(gradient: np.ndarray, hessian: np.ndarray, given: Arrays = ()) -> Arrays:
    """The step, its squared length in standard deviations (the decrement), and the `scale`."""
    if len(gradient) == 1:
        # The same in fewer passes, for the commonest case.
        variance = np.abs(hessian[0], dtype=float)
        variance += JITTER
        step = np.reciprocal(variance, out=variance) * gradient
        return step, step[0] * gradient[0], np.sqrt(variance, out=variance)[None]
    scale = covariance_factor(-hessian)
    whitened = matvec(scale.swapaxes(0, 1), gradient)
    return matvec(scale, whitened), matvec(whitened[None], whitened)[0], scale


def maximize(
    derivatives: Callable[[np.ndarray, Arrays], Arrays],
    given: Arrays,
    x: np.ndarray,
    tolerance: float,
    solve: Callable[[np.ndarray, np.ndarray, Arrays], Arrays] = newton_step,
    max_steps: int = 24,
) -> BlockModes:
    """Step from `x` until each block's Newton decrement is below `tolerance`.

    `derivatives(x, given)` returns the log density, its gradient and its Hessian. Near the
    posterior five steps are plenty. Far from it, a poor mode only understates a low density.
    """

    def state_at(x: np.ndarray) -> list[np.ndarray]:
        found = derivatives(x, own)
        return [x, *(np.broadcast_to(a, (*a.shape[:-1], x.shape[-1])) for a in found)]

    def kept(arrays: Arrays, points: np.ndarray) -> list[np.ndarray]:
        return [a.compress(points, axis=-1) if a.shape[-1] == len(points) else a for a in arrays]

    own, live, ended = given, np.arange(x.shape[-1]), list[Arrays]()
    state, damping = state_at(x), np.ones(1)
    for steps_left in reversed(range(max_steps)):
        x, log_density, gradient, hessian = state
        step, decrement, scale = solve(gradient, hessian, own)
        moving = decrement > tolerance / damping**2
        done = (np.ones(len(moving), np.float32) @ moving == 0) | (not steps_left)
        # Dropping points from the batch copies every array, so it waits until half are done.
        if 2 * done.sum() >= len(done):
            close = decrement <= tolerance
            mode = x + step if close.all() else np.where(close, x + step, x)
            if done.all() and not ended:
                return BlockModes(given, mode, log_density, scale, close)
            ended.append(kept([live, mode, log_density, scale, close], done))
            if done.all():
                break
            live, step, damping, *state = kept([live, step, damping, *state], ~done)
            own = kept(own, ~done)
        new = state_at(state[0] + step * damping)
        # The margin keeps rounding error from rejecting the tiny steps of converged blocks.
        better = new[1] >= state[1] - 1e-9
        if better.all():
            state, damping = new, np.minimum(4 * damping, 1.0)
        else:
            state = [np.where(better, a, b) for a, b in zip(new, state)]
            damping = np.where(better, np.minimum(4 * damping, 1.0), damping / 4)
    live, *results = (np.concatenate(parts, axis=-1) for parts in zip(*ended))
    return BlockModes(given, *(a.take(np.argsort(live), axis=-1) for a in results))
