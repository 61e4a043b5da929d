"""`pm.ode.DifferentialEquation` for many points at once, by the same solver, SciPy's LSODA.

The points' equations are stacked into one system with a banded Jacobian. LSODA bounds the largest
error over all entries, so each point is solved at least as accurately as it would be alone, while
Python is called once a step and not once a step for each point.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.integrate import ODEintWarning, odeint

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import multiply
from pymc_bma.arrays.expr import Expr, Routine, constant, node
from pymc_bma.arrays.program import Program, example_of
from pymc_bma.arrays.scalar_code import compiled, source_of

TOLERANCES = {"rtol": 1e-9, "atol": 1e-12}
"""Tighter than PyMC's 1.5e-8, so that a point's value hardly depends on those solved beside it."""

_MOST_POINTS = 256
"""The points in one stack. All take the steps that the hardest needs."""

_MOST_STEPS = 2000
"""Between two output times. PyMC allows 500, at its looser tolerances."""

_SHIFT = 1e-6
"""The relative step of the differences that give sensitivities."""

# Neither LSODA nor the filter on its warnings is safe in threads.
_ONE_AT_A_TIME = threading.Lock()


class Rates:
    """The slopes of many points' states. `inputs` are a state, the time and a point's inputs."""

    def __init__(self, inputs: Sequence[Expr], slopes: Expr) -> None:
        self.program, self.source = Program(inputs, [slopes]), source_of(inputs, slopes)
        self.overhead = 3000.0 if self.source else self.program.overhead + 1e4

    def at(self, points: np.ndarray, size: int) -> Callable[[np.ndarray, float], np.ndarray]:
        """The function of the stacked states and the time that LSODA calls."""
        slopes, clock = np.empty((len(points), 1, size)), np.empty((1, 1, 1))
        flat, shape = slopes.ravel(), (len(points), size)
        inputs = np.array(points if self.source else points.T, order="C")
        # A loop of one step, whose row is the time, is just the slopes.
        step = self.source and compiled(self.source)

        def rates(states: np.ndarray, time: float) -> np.ndarray:
            clock[0] = time
            if step:
                step(states.reshape(shape), clock, inputs, slopes)
            else:
                (slopes.T[:, 0],) = self.program.columns(
                    states.reshape(shape).T, clock[0, 0], inputs
                )
            return flat

        return rates


def solved(op: Any, rates: Rates, start: Expr, theta: Expr) -> list[Expr]:
    """The states and their sensitivities. The second are computed only if something uses them."""
    both, times = sh.join([start, theta]), np.array([op.t0, *op.times], float)
    solution = Solution(rates, times, op.n_states, example_of(both))
    return [solution.of(both), Sensitivities(solution).of(both)]


class Solution(Routine):
    """The states at each time but the first, from the start joined to the parameters."""

    solver = "the ODE solver"

    def __init__(self, rates: Rates, times: np.ndarray, size: int, example: np.ndarray) -> None:
        self.rates, self.times, self.size = rates, times, size
        with np.errstate(all="ignore"):
            _, calls = self._stacked(example[None])
        self.calls = 2 * calls  # A stack's hardest point needs about twice the steps of this one.
        self.overhead = self.calls * rates.overhead

    def of(self, both: Expr) -> Expr:
        shape = (len(self.times) - 1, self.size)
        if both.is_constant:
            return constant(self(None, 1, both.param[None])[0])
        return node("routine", [both], self, shape, float)

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        return self.paths(arrays[0][:, None])[:, 0]

    def paths(self, groups: np.ndarray) -> np.ndarray:
        """For points of shape (groups, members, inputs). A group's members share their steps."""
        shape = (*groups.shape[:2], len(self.times) - 1, self.size)
        paths = np.full(shape, np.nan)
        usable = np.flatnonzero(np.isfinite(groups).all(axis=(1, 2)))
        stacks = -(-len(usable) // max(1, _MOST_POINTS // groups.shape[1]))
        waiting = np.array_split(usable, stacks) if stacks else []
        while waiting:
            rows = waiting.pop()
            path, _ = self._stacked(groups[rows].reshape(-1, groups.shape[-1]))
            if path is not None:
                paths[rows] = path.reshape(-1, *shape[1:])
            elif len(rows) > 1:
                # Halving isolates the points at which the solver fails.
                waiting += np.array_split(rows, 2)
        return paths

    def _stacked(self, points: np.ndarray) -> tuple[np.ndarray | None, int]:
        """The paths, or None if the solver failed, and how often the slopes were computed."""
        with _ONE_AT_A_TIME, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ODEintWarning)
            path, report = odeint(
                self.rates.at(points, self.size),
                points[:, : self.size].ravel(),
                self.times,
                ml=self.size - 1,
                mu=self.size - 1,
                mxstep=_MOST_STEPS,
                full_output=True,
                **TOLERANCES,
            )
        failed = any(issubclass(one.category, ODEintWarning) for one in caught)
        # One point's NaN would spoil the control of every other point's error.
        if failed or (len(points) > 1 and not np.isfinite(path).all()):
            return None, _MOST_STEPS
        return path[1:].reshape(-1, len(points), self.size).swapaxes(0, 1), int(report["nfe"][-1])

    def cost(self, node: Expr) -> float:
        return self.calls * (self.rates.program.cost + 25.0 * self.size)

    def pullback(self, node: Expr, cotangent: Expr) -> Sequence[Expr | None]:
        slopes = Sensitivities(self).of(node.args[0])
        return [
            sh.reduce(np.add, multiply(sh.reshape(cotangent, (*node.shape, 1)), slopes), [0, 1])
        ]


class Sensitivities(Routine):
    """Differences between paths that took the same steps, so that the solver's error cancels."""

    def __init__(self, solution: Solution) -> None:
        self.solution, self.solver, self.overhead = solution, solution.solver, solution.overhead

    def of(self, both: Expr) -> Expr:
        shape = (len(self.solution.times) - 1, self.solution.size, both.size)
        return node("routine", [both], self, shape, float)

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        (points,) = arrays
        shifts = _SHIFT * np.where(points == 0, 1.0, points)
        moves = shifts[:, None] * np.eye(points.shape[1] + 1, points.shape[1], k=-1)
        paths = self.solution.paths(points[:, None] + moves)
        return np.moveaxis((paths[:, 1:] - paths[:, :1]) / shifts[..., None, None], 1, -1)

    def cost(self, node: Expr) -> float:
        return (node.shape[-1] + 1) * self.solution.cost(node)
