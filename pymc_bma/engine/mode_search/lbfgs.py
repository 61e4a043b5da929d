"""L-BFGS from many starting points at once.

Continuous coordinates follow limited-memory BFGS (Nocedal 1980), on the diagonal of Gilbert and
Lemaréchal (1989), which learns each coordinate's scale. Where the target has no gradient, finite
differences stand in. Between runs of L-BFGS, one coordinate at a time hops to a random new value.
That moves integers and change points, of which a gradient says nothing.
"""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.budget import Budget
from pymc_bma.engine.settings import Search
from pymc_bma.engine.smc.moves import gradient_at
from pymc_bma.engine.target import Target

_ITERATIONS = 200  # The most iterations for one start.
_LEAST_STARTS = 2  # The fewest starts of each kind, however costly the density.
_FINISHERS = 16  # This many of the highest unconverged starts go on past the usual iterations.
_MEMORY = (4, 12)  # The fewest and most pairs that L-BFGS keeps. Nocedal and Wright advise 3 to 20.
_FIRST_STEP = 0.1  # The length of the first step, in units of `scale`.
_RADIUS = 2.0  # The trust radius in those units. It doubles whenever it held back a good step.
_FLATTENING = 0.1  # The share of the slope that a step should remove: Wolfe's curvature condition.
_CONVERGED = 3e-3  # A start has converged when the predicted gain is below this.
_PATIENCE = 3  # Steps in a row that must predict so small a gain. Early predictions are too low.
_DIFFERENCE_STEP = 1e-5  # Relative. Large enough for the noise of a differential equation solver.
_FAILED_STEPS = 0.3  # The usual share of rejected steps, whose finite differences are wasted.
_WORK_PER_PAIR = 4  # Counted work for each entry of each remembered pair.
_CALL_ENTRIES = 3000  # The overhead of NumPy's calls, as a number of entries.
_ALTERNATIONS = 3  # How often hopping and optimising take turns.
_HOPPERS = 8  # How many continuous coordinates may hop, besides the integers.
_HOPS = 40  # The most hops in a row.
_HOP_TRIES = 8  # New values that are tried for each hop.
_HOP_GAIN = 0.5  # A hop that gains less log density is not worth optimising from.


class Optima(NamedTuple):
    """Where each start ended, its log density, whether that is a maximum, and the start's row."""

    x: np.ndarray
    log_density: np.ndarray
    converged: np.ndarray
    origin: np.ndarray

    @classmethod
    def joined(cls, *parts: "Optima") -> "Optima":
        return cls(*map(np.concatenate, zip(*parts)))

    def rows(self, index: np.ndarray) -> "Optima":
        return Optima(*(part[index] for part in self))


def maximise_and_hop(
    target: Target,
    x: np.ndarray,
    scale: np.ndarray,
    prior_draws: np.ndarray,
    rng: np.random.Generator,
    budget: Budget,
) -> Optima:
    """Alternate L-BFGS and hops until no hop gains. Modes passed on the way are returned too."""
    found = [maximise(target, x, scale, budget)]
    for _ in range(_ALTERNATIONS):
        hopped, log_density = _hop(target, found[-1].x, prior_draws, rng)
        if not (gained := log_density > found[-1].log_density + _HOP_GAIN).any():
            break
        further = maximise(target, hopped[gained], scale, budget)
        found.append(further._replace(origin=found[-1].origin[gained]))
    return Optima.joined(*found)


def affordable_starts(target: Target, effort: float, most: int) -> int:
    evaluations = 2 if target.has_gradient else 1 + target.dim
    each = Search.USUAL_ITERATIONS * evaluations * target.work * (1 + target.dim / 10)
    return int(np.clip(Search.WORK / each, _LEAST_STARTS, most) * 4**effort)


def _hop(
    target: Target,
    x: np.ndarray,
    prior_draws: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Try random changes to single coordinates and keep the best, for several rounds."""
    columns = np.union1d(target.discrete, target.conditioners[:_HOPPERS])
    log_density = np.full(len(x), -np.inf)
    for _ in range(min(1 + 2 * len(target.discrete), _HOPS) if len(columns) else 0):
        tried = np.repeat(x, _HOP_TRIES, axis=0)
        rows, column = np.arange(len(tried)), rng.choice(columns, len(tried))
        redrawn = prior_draws[rng.integers(len(prior_draws), size=len(tried)), column]
        neighbour = tried[rows, column] + rng.choice([-1, 1], len(tried))
        is_step = np.isin(column, target.discrete) & (rng.random(len(tried)) < 0.5)
        tried[rows, column] = np.where(is_step, neighbour, redrawn)
        log_densities = target.at(tried).log_density().reshape(len(x), -1)
        best = log_densities.argmax(axis=1) + _HOP_TRIES * np.arange(len(x))
        better = log_densities.flat[best] > log_density
        x, log_density = (
            np.where(better[:, None], tried[best], x),
            np.fmax(log_density, log_densities.flat[best]),
        )
    return x, log_density


def differences(
    target: Target,
    x: np.ndarray,
    steps: np.ndarray,
    log_density: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The log densities, unless they are given, and the gradient by forward differences.

    The gradient has the continuous coordinates only, and is zero at a wall.
    """
    columns = np.arange(target.dim)[target.continuous]
    nudged = np.repeat(x[:, None], len(columns) + (log_density is None), axis=1)
    nudged[:, np.arange(len(columns)), columns] += steps
    log_densities = target.at(nudged.reshape(-1, target.dim)).log_density().reshape(len(x), -1)
    log_density = log_densities[:, -1] if log_density is None else log_density
    slopes = (log_densities[:, : len(columns)] - log_density[:, None]) / steps
    return log_density, np.where(np.isfinite(slopes), slopes, 0.0)


def _probe(
    target: Target, x: np.ndarray, scale: np.ndarray, floor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Log densities and gradients.

    Finite differences are skipped at points whose log density is below `floor`, if that saves more
    than the extra call costs.
    """
    if target.has_gradient:
        particles, gradient = gradient_at(target, x, 1.0)
        log_density = particles.log_density()
        return np.where(np.isfinite(log_density), log_density, -np.inf), gradient
    steps = _DIFFERENCE_STEP * np.minimum(scale, 1 + np.abs(x[:, target.continuous]))
    if target.overhead > _FAILED_STEPS * steps.size * target.cost:
        return differences(target, x, steps)
    log_density, gradient = target.at(x).log_density(), np.zeros(steps.shape)
    if (above := log_density > floor).any():
        gradient[above] = differences(target, x[above], steps[above], log_density[above])[1]
    return log_density, gradient


class _Memory(NamedTuple):
    """For each start, its latest steps and changes in gradient, newest first, and a diagonal."""

    steps: np.ndarray  # (starts, pairs, dim)
    falls: np.ndarray
    weights: np.ndarray  # (starts, pairs): one over their product, or zero for no pair yet
    diagonal: np.ndarray  # (starts, dim)

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        used, step, shares = range(self.weights.any(axis=0).sum()), gradient.copy(), []
        for i in used:
            shares.append(self.weights[:, i] * np.vecdot(self.steps[:, i], step))
            step -= shares[i][:, None] * self.falls[:, i]
        step *= self.diagonal
        for i in reversed(used):
            share = shares[i] - self.weights[:, i] * np.vecdot(self.falls[:, i], step)
            step += share[:, None] * self.steps[:, i]
        return step

    def remember(self, rows: np.ndarray, step: np.ndarray, fall: np.ndarray) -> None:
        product, old = np.vecdot(step, fall), self.diagonal[rows]
        for history, new in zip(self, (step, fall, 1 / product)):
            history[rows, 1:], history[rows, 0] = history.take(rows, axis=0)[:, :-1], new
        stretch = (np.vecdot(fall**2, old) / product)[:, None]
        along = step**2 / old / np.vecdot(step**2, 1 / old)[:, None]
        new = 1 / (stretch * (1 - along) / old + fall**2 / product[:, None])
        self.diagonal[rows] = np.where((new > 0) & (new < np.inf), new, old)


class _Iterates(NamedTuple):
    """The starts that have not converged, one in each row."""

    row: np.ndarray  # among all the starts
    x: np.ndarray
    scale: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    fraction: np.ndarray  # of Newton's step, to be tried next
    radius: np.ndarray  # the longest step, in units of the scale
    calm: np.ndarray  # how many steps in a row have predicted a negligible gain


def _rows[T: (_Iterates, _Memory)](record: T, kept: np.ndarray) -> T:
    return type(record)(*(array.take(kept, axis=0) for array in record))


def maximise(target: Target, x: np.ndarray, scale: np.ndarray, budget: Budget) -> Optima:
    """Maximise the density. `scale` is the length of a long first step."""
    if not len(x):
        return Optima(x, np.zeros(0), np.zeros(0, bool), np.zeros(0, int))
    rows, scale = np.arange(len(x)), np.broadcast_to(scale, x.shape)[:, target.continuous]
    log_density, gradient = _probe(target, x, scale, np.full(len(x), -np.inf))
    ends = Optima(x.copy(), log_density.copy(), np.isfinite(log_density) & (not scale.size), rows)
    ones, pairs = np.ones(len(x)), np.clip(2 * scale.shape[1], *_MEMORY)
    iterates = _Iterates(rows, x, scale, log_density, gradient, ones, _RADIUS * ones, 0 * ones)
    first = _FIRST_STEP / (np.linalg.norm(gradient * scale, axis=1)[:, None] + 1)
    steps, falls = np.zeros((2, len(x), pairs, scale.shape[1]))
    memory = _Memory(steps, falls, np.zeros((len(x), pairs)), first * scale**2)
    for iteration in range(_ITERATIONS if scale.size else 0):
        iterates, gain = _stepped(target, iterates, memory)
        target.charge(_WORK_PER_PAIR * pairs * (iterates.scale.size + _CALL_ENTRIES))
        going = iterates.calm < _PATIENCE
        if iteration == Search.USUAL_ITERATIONS:
            going[np.argsort(np.where(going, -iterates.log_density, np.inf))[_FINISHERS:]] = False
        going &= iteration < (_ITERATIONS - 1 if budget.left else Search.USUAL_ITERATIONS)
        if len(kept := np.flatnonzero(going)) == len(going):
            continue
        ends.x[iterates.row], ends.log_density[iterates.row] = iterates.x, iterates.log_density
        # A run can also stall at a boundary, or from rounding in a funnel. That is no maximum.
        is_top = (gain < _HOP_GAIN) & np.isfinite(iterates.log_density)
        ends.converged[iterates.row] = (iterates.calm >= _PATIENCE) & is_top
        if not len(kept):
            break
        iterates, memory = _rows(iterates, kept), _rows(memory, kept)
    return ends


def _stepped(target: Target, old: _Iterates, memory: _Memory) -> tuple[_Iterates, np.ndarray]:
    """Try one step from each iterate. Also returns the gain that the quasi-Newton step predicts."""
    step = memory.newton_step(old.gradient)
    gain, reach = np.vecdot(step, old.gradient), old.radius / np.abs(step / old.scale).max(axis=1)
    taken = np.minimum(old.fraction, reach)
    step, x = step * taken[:, None], old.x.copy()
    step[~np.isfinite(step)] = 0
    x[:, target.continuous] += step
    log_density, gradient = _probe(target, x, old.scale, old.log_density)

    better, fall = log_density > old.log_density, old.gradient - gradient
    flattening = np.vecdot(step, fall) / np.vecdot(step, old.gradient)
    curved = np.flatnonzero(better & (flattening > 1e-8))
    memory.remember(curved, step.take(curved, axis=0), fall.take(curved, axis=0))
    # A step that hardly flattened the slope was too short, and one that failed too long.
    was_short = better & (flattening < _FLATTENING)
    longer = np.where(was_short, 3 * taken, np.minimum(3 * old.fraction, 1))
    is_promising = (old.fraction * gain > _CONVERGED) | was_short
    new = old._replace(
        x=np.where(better[:, None], x, old.x),
        log_density=np.maximum(log_density, old.log_density),
        gradient=np.where(better[:, None], gradient, old.gradient),
        fraction=np.where(better, longer, np.minimum(taken, 1) / 5),
        radius=np.where(better & (reach <= old.fraction), 2 * old.radius, old.radius),
        calm=np.where(is_promising, 0, old.calm + 1),
    )
    return new, gain
