"""Many short Hamiltonian chains on the posterior, with a warm-up in windows, as in Stan."""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.annealing.hamiltonian import (
    QUARTER_PERIOD,
    States,
    steps_for,
    trajectory,
    tuned,
)
from pymc_bma.engine.annealing.reference import StandardNormal, Whitening, fit_whitening
from pymc_bma.engine.budget import metered
from pymc_bma.engine.mode_search.valleys import has_valley
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.reparam.bijector import transformed
from pymc_bma.engine.smc.moves import gradient_at
from pymc_bma.engine.target import Target

_WINDOWS = (6, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300, 450, 700)
"""Sweeps between refits of the metric. The warm-up ends as soon as the chains have settled."""

_LAGGING = 5
"""A chain is replaced if its log density is this many sds below the others'."""

_WALLED = 0.5
"""If a larger share of trajectories end outside the support, they are shortened."""

LENGTH = 1.4 * QUARTER_PERIOD
"""The mean length of a trajectory. Slow coordinates, such as a funnel's scale, gain more from fresh
momenta than from longer ones."""

_KEPT = 100
"""The most sweeps that a window keeps."""

_LONG_WINDOW = 60
"""In fewer sweeps, chains that have not met may only be slow, and not at different modes."""


class Kernel(NamedTuple):
    """A metric, a step size, the mean length of a trajectory, and how many make a sweep."""

    whitening: Whitening
    step: float
    length: float = LENGTH
    thin: int = 1


class Trace(NamedTuple):
    """Whitened states, of shape (sweeps, chains, ...), and the last step size."""

    states: States
    step: float
    walled: float = 0.0  # the share of trajectories that ended outside the support

    @property
    def last(self) -> States:
        return States(*(part[-1] for part in self.states))

    @property
    def log_density(self) -> np.ndarray:
        return self.states.log_ratio + StandardNormal.log_density(self.states.u)

    def autocorrelation_time(self, clip: float = np.inf) -> float:
        """The longest autocorrelation time, estimated from the spread of the chains' means.

        It cannot exceed the number of sweeps. The maximum over many coordinates is inflated by
        noise, so it is scaled down. Values are clipped at `clip` sds, as for a bulk ESS.
        """
        values = np.dstack([self.states.u, self.log_density, self.states.log_ratio])
        middle, spread = robust_scale(np.concatenate(values[:: 1 + len(values) // 8]))
        values = np.clip((values - middle) / spread, -clip, clip)
        between, whole = values.mean(axis=0).var(axis=0, ddof=1), values.var(axis=(0, 1))
        times = np.nan_to_num(len(values) * between / whole, nan=len(values))
        noise = 1 + np.sqrt(np.log(len(times)) / values.shape[1])
        return float(max(times[:-2].max() / noise, *times[-2:]))


class WarmedUp(NamedTuple):
    """The tuned kernel, and the points `x` of the last window, as (sweeps, chains, dim).

    `dropped` holds the last point of each chain that was replaced for lagging in log density.
    `is_apart` marks the chains that stayed at other modes than the highest chain.
    """

    kernel: Kernel
    x: np.ndarray
    dropped: np.ndarray
    is_apart: np.ndarray


def sample(
    target: Target,
    states: States,
    kernel: Kernel,
    sweeps: int,
    rng: np.random.Generator,
    *,
    tuning: float = 0.0,
) -> Trace:
    """Run the chains on a target that is whitened already. `tuning` is the rate of adaptation."""
    step, kept, walled = kernel.step, [], []
    for sweep in range(1, sweeps * kernel.thin + 1):
        length = kernel.length * rng.uniform(0.5, 1.5)
        # Once tuned, some trajectories take finer steps, which free the chains in stiff places.
        steps = steps_for(length, step if tuning else step * rng.uniform(0.45, 1.15))
        states, chance = trajectory(
            target, states, 1.0, min(1.15 * step, length / steps), steps, rng
        )
        step = tuned(step, chance, tuning)
        walled.append(np.isnan(chance).mean())
        kept += [states] * (sweep % kernel.thin == 0)
        target.charge(0)
    return Trace(States(*map(np.array, zip(*kept))), step, float(np.mean(walled)))


def warm_up(
    target: Target,
    x: np.ndarray,
    allowance: float,
    rng: np.random.Generator,
    *,
    stop_at_walls: bool = False,
) -> WarmedUp:
    """Refit the metric until the chains have stopped drifting and forget their starts.

    `x` holds the chains' earlier states, of shape (sweeps, chains, dim). One sweep is enough.
    """
    target, budget = metered(target, allowance)
    kernel, first = Kernel(whitening_for(target, x, rng), 0.5), 3 * (len(x) > 1)
    # The previous window helps to fit the metric too, unless the chains have drifted since.
    earlier = [x, gradient_at(target, x.reshape(-1, target.dim), 1.0)[1].reshape(x.shape)]
    x, dropped, before, is_apart = x[-1], x[0, :0], np.inf, np.zeros(x.shape[1], bool)
    for number, sweeps in list(enumerate(_WINDOWS))[first:]:
        whitened, spent = transformed(target, kernel.whitening), budget.spent
        # A poor metric is cheaper to refit than to make up for by many steps.
        length, thin = min(kernel.length, 4 * 2**number * kernel.step), -(-sweeps // _KEPT)
        capped, sweeps = kernel._replace(length=length, thin=thin), sweeps // thin
        start = States.at(whitened, kernel.whitening.forward(x))
        trace = sample(whitened, start, capped, sweeps, rng, tuning=max(1.5 - number / 3, 0.5))
        logs, time = trace.log_density, trace.autocorrelation_time()
        is_drifting, lags = _is_drifting(logs), _lagging(logs)
        u, _, gradients = (part[sweeps // 3 * is_drifting :, ~lags] for part in trace.states)
        xs, gradients = _unwhitened(kernel.whitening, u, gradients - u)
        dropped = np.r_[dropped, kernel.whitening.inverse(trace.last.u[lags])[0]]
        x = np.r_[xs[-1], xs[len(xs) // 2, rng.integers(xs.shape[1], size=lags.sum())]]

        length = 0.6 * length if trace.walled > _WALLED else min(1.2 * kernel.length, LENGTH)
        is_stale = is_drifting or number < 2 or earlier[0].shape[1] != xs.shape[1]
        both = [new if is_stale else np.r_[old, new] for old, new in zip(earlier, (xs, gradients))]
        kernel, earlier = (
            Kernel(fit_whitening(both[0], both[1], rng), trace.step, length, thin),
            [xs, gradients],
        )
        target.charge(0.3 * xs.size * min(target.dim, 300))
        misfit = float(trace.states.log_ratio[sweeps // 2 :, ~lags].var())
        is_improving, before = misfit < 0.6 * before and misfit > 1, misfit
        is_steady, is_mixed = not (is_drifting or lags.any()), time < 0.4 * sweeps
        # Chains are at several modes if none has crossed a valley in two long windows.
        was_apart, is_apart = is_apart, np.zeros(len(x), bool)
        if is_steady and not is_mixed and sweeps >= _LONG_WINDOW:
            is_apart = _at_other_modes(target, xs)
        is_stuck = is_apart.any() and np.array_equal(is_apart, was_apart)
        is_settled = is_stuck or (is_steady and is_mixed and not is_improving)
        if (
            is_settled
            or (length < QUARTER_PERIOD / 2 and stop_at_walls)
            or budget.left < 1.5 * (budget.spent - spent)
        ):
            break
    window = np.concatenate([xs[:-1, np.arange(len(x)) % xs.shape[1]], x[None]])
    return WarmedUp(kernel, window, dropped, is_apart & is_stuck)


def whitening_for(target: Target, x: np.ndarray, rng: np.random.Generator) -> Whitening:
    """Fit a whitening to points of shape (sweeps, chains, dim). One sweep gives a diagonal."""
    gradients = gradient_at(target, x.reshape(-1, target.dim), 1.0)[1]
    if len(x) > 1:
        return fit_whitening(x, gradients.reshape(x.shape), rng)
    (centre, spread), slopes = robust_scale(x[0]), robust_scale(gradients)[1]
    return Whitening.diagonal(centre, np.minimum(np.sqrt(spread / slopes), spread))


def _unwhitened(
    whitening: Whitening, u: np.ndarray, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    flat = (-1, u.shape[-1])
    # The stretch is symmetric, so undoing it for a gradient is the same as for a point.
    slopes = whitening.forward(whitening.centre + whitening.scale * gradients.reshape(flat))
    x = whitening.inverse(u.reshape(flat))[0]
    return x.reshape(u.shape), (slopes / whitening.scale).reshape(u.shape)


def _at_other_modes(target: Target, x: np.ndarray) -> np.ndarray:
    """Which chains a valley parts from the highest one, on the way between their means."""
    means = x.mean(axis=0)
    highest = means[[target.at(means).log_density().argmax()]]
    return np.array([has_valley(target, mean, highest) for mean in means])


def _is_drifting(log_density: np.ndarray) -> bool:
    early, _, late = (part.mean(axis=0) for part in np.array_split(log_density, 3))
    change = late - early
    return bool(abs(change.mean()) > 3 * change.std() / np.sqrt(len(change)))


def _lagging(log_density: np.ndarray) -> np.ndarray:
    """The chains that are far below the others, or that never moved."""
    late = log_density[len(log_density) // 2 :]
    middle, spread = robust_scale(late.reshape(-1, 1))
    lags = (late.max(axis=0) < middle - _LAGGING * spread) | (np.ptp(log_density, axis=0) == 0)
    return lags & (lags.mean() < 0.5)
