"""Annealed importance sampling (Neal 2001), from the reference to the posterior and back.

A path's log weight sums the log ratio of posterior to reference over the rises in `beta`. The two
directions' weights are related as those of bridge sampling are (Crooks 2000), so the same estimator
joins them. With no temperature between the ends, this is bridge sampling.
"""

from typing import NamedTuple

import numpy as np

from pymc_bma.engine.annealing.hamiltonian import (
    QUARTER_PERIOD,
    States,
    steps_for,
    trajectory,
    tuned,
)
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.target import Target


class Schedule(NamedTuple):
    """Inverse temperatures from zero to one, and the step size at each."""

    betas: np.ndarray
    steps: np.ndarray

    @property
    def gradients(self) -> int:
        """The number of gradients that one path evaluates."""
        return 1 + sum(steps_for(QUARTER_PERIOD, step) for step in self.steps[1:-1])

    def resampled(self, count: int, spreads: np.ndarray | None = None) -> "Schedule":
        """The schedule with `count` temperatures between the ends.

        `spreads` is the sd of the log ratio at each present temperature. With it, the new ones are
        spaced so that each step adds about the same variance to the log weights.
        """
        places = np.linspace(0, 1, len(self.betas))
        if spreads is not None:
            lengths = np.r_[0, np.cumsum(np.diff(self.betas) * (spreads[1:] + spreads[:-1]))]
            # Rare points far out count most near the ends, and a pilot seldom sees them.
            places = 0.3 * places + 0.7 * lengths / lengths[-1]
        wanted = np.linspace(0, 1, count + 2)
        return Schedule(*(np.interp(wanted, places, values) for values in self))


def anneal(
    target: Target, states: States, schedule: Schedule, rng: np.random.Generator, *, forward: bool
) -> np.ndarray:
    """The log weights of paths that start at draws from the reference, or from the posterior."""
    order = slice(None, None, 1 if forward else -1)
    betas, steps = schedule.betas[order], schedule.steps[order]
    log_weights = abs(betas[1] - betas[0]) * states.log_ratio
    for beta, following, step in zip(betas[1:], betas[2:], steps[1:]):
        count = steps_for(QUARTER_PERIOD, step)
        states = trajectory(target, states, beta, QUARTER_PERIOD / count, count, rng)[0]
        log_weights += abs(following - beta) * states.log_ratio
        target.charge(0)
    return log_weights


def pilot(
    target: Target, states: States, step: float, count: int, rng: np.random.Generator
) -> tuple[Schedule, float]:
    """Tune a schedule on paths from the posterior. Also gives the variance of their log weights."""
    betas = np.sin(np.linspace(0, np.pi / 2, count + 2)) ** 2
    steps, ratios = [step], [states.log_ratio]
    for beta, before in zip(betas[-2:0:-1], betas[:0:-1]):
        # The part of the force that needs integrating is proportional to beta.
        step = min(step * (before / beta) ** 0.25, QUARTER_PERIOD)
        states, chance = trajectory(
            target, states, beta, step, steps_for(QUARTER_PERIOD, step), rng
        )
        step = tuned(step, chance)
        steps, ratios = [step, *steps], [states.log_ratio, *ratios]
        target.charge(0)
    spreads = robust_scale(np.array([ratios[0], *ratios]).T)[1]
    spreads = np.convolve(np.pad(spreads, 2, "edge"), np.ones(5) / 5, "valid")
    schedule = Schedule(betas, np.array([steps[0], *steps])).resampled(count, spreads)
    # A few paths that stick in a funnel would dominate the variance, yet hardly harm the bridge.
    weights = np.diff(betas) @ np.array(ratios)
    return schedule, float(min(weights.var(), 1.5 * robust_scale(weights[:, None])[1][0] ** 2))
