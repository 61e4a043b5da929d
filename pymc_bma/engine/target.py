"""The density that the engine integrates, and batches of points with their log densities."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pymc_bma.engine.settings import Importance

_FITTED_DIMENSIONS = 36
"""Up to here, mixtures and transport maps can learn a posterior from a few thousand draws."""


def _nothing() -> np.ndarray:
    return np.zeros(0, int)


class Intervals(NamedTuple):
    """Coordinates that are the log odds of a position between constant bounds."""

    columns: np.ndarray = np.zeros(0, int)
    lower: np.ndarray = np.zeros(0)
    upper: np.ndarray = np.zeros(0)


class Level(NamedTuple):
    """Coordinates whose prior location and scale depend on other coordinates.

    `prior` maps points to that location and log scale, each of shape (n, columns). `pull` is its
    vector-Jacobian product: it takes the points, and a cotangent for each of the two.
    """

    columns: np.ndarray
    prior: Callable[[np.ndarray], Sequence[np.ndarray]]
    pull: Callable[[np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]


class Marginal(NamedTuple):
    """The density of some `columns`, with the others integrated out at about this `cost`.

    `accurate` takes posterior draws of those columns, a tolerance and a generator. It gives a
    target that is accurate near the draws, and the error of its log integral, or else None.
    """

    columns: np.ndarray
    cost: float
    accurate: Callable[[np.ndarray, float, np.random.Generator], "tuple[Target, float] | None"]


@dataclass(frozen=True)
class Target:
    """The densities `prior * likelihood ** beta`, whose integral at `beta = 1` is the evidence.

    Points are arrays of shape (n, dim). An integer parameter is a real coordinate that the
    densities round, which turns its sum into an integral.

    Attributes
    ----------
    draw
        Maps `(rng, n)` to prior draws. They only start the search, so they may be approximate.
    terms
        Maps points to their log prior and log likelihood.
    gradient
        Maps points and `beta` to those two terms and the gradient. None if there is no gradient.
    discrete, periodic
        The coordinates that are rounded, and those that repeat every 2 pi.
    conditioners
        The coordinates most likely to set the location or scale of others, likeliest first.
    coefficients
        The coordinates that are neither scales nor hyperparameters, and so may be rotated together.
    log_odds, logarithms
        The coordinates that are the logit, or the log, of a variable with a bounded prior density.
    vectors
        The coordinates of short vectors, which a constraint may require to be sorted.
    simplexes
        Each holds all but the last of three or more log proportions, which sum to zero.
    log_prior
        The first of `terms` alone, if that is cheaper.
    initial
        Points that hold the user's initial values, if there are any.
    is_one_of_many
        Whether it is part of a study that reads no posterior draws.
    may_hide_modes
        Whether the likelihood may be a mixture, whose narrow modes cannot be seen from afar.
    trusted_depth
        More than this many nats below the mode, the log likelihood is too inexact to show modes.
    cost, overhead
        Counted work for `terms`, per point and per call, in rough nanoseconds.
    patience
        The most counted work to spend on an error below `COARSE_TOLERANCE`.
    effort
        Each unit makes the search for modes and the budget four times as large.
    has_bent_ridge
        Whether bounds bend the ridge of collinear coefficients. A normal reference cannot find it.
    marginal
        A density that may measure, with less work, the posterior that this one has sampled.
    charge
        Counts work other than evaluations against the budget.
    """

    dim: int
    draw: Callable[[np.random.Generator, int], np.ndarray]
    terms: Callable[[np.ndarray], Sequence[np.ndarray]]
    gradient: Callable[[np.ndarray, float], Sequence[np.ndarray]] | None = None
    discrete: np.ndarray = field(default_factory=_nothing)
    periodic: np.ndarray = field(default_factory=_nothing)
    conditioners: np.ndarray = field(default_factory=_nothing)
    coefficients: np.ndarray = field(default_factory=_nothing)
    log_odds: np.ndarray = field(default_factory=_nothing)
    logarithms: np.ndarray = field(default_factory=_nothing)
    vectors: tuple[np.ndarray, ...] = ()
    simplexes: tuple[np.ndarray, ...] = ()
    intervals: Intervals = field(default_factory=Intervals)
    log_prior: Callable[[np.ndarray], np.ndarray] | None = None
    levels: tuple[Level, ...] = ()
    initial: np.ndarray | None = None
    is_one_of_many: bool = False
    may_hide_modes: bool = False
    trusted_depth: float = np.inf
    cost: float = 1e3
    overhead: float = 5e4
    threadsafe: bool = True
    patience: float = np.inf
    effort: int = 0
    has_bent_ridge: bool = False
    marginal: Marginal | None = None
    charge: Callable[[float], None] = lambda work: None

    @cached_property
    def continuous(self) -> np.ndarray | slice:
        return np.delete(np.arange(self.dim), self.discrete) if len(self.discrete) else slice(None)

    @property
    def has_gradient(self) -> bool:
        """Whether there is a gradient, and something for it to move."""
        return self.gradient is not None and len(self.discrete) < self.dim

    @property
    def suits_annealing(self) -> bool:
        """Whether it is smooth, and too large for a fitted proposal to come close to it."""
        is_smooth = self.gradient is not None and not len(self.discrete)
        return is_smooth and self.dim > _FITTED_DIMENSIONS and not self.has_bent_ridge

    @property
    def may_skip_chains(self) -> bool:
        """Whether importance sampling from one rough proposal is tried, if there is one mode."""
        # In more dimensions, such a proposal is seldom close enough.
        is_small = self.dim <= 8 and self.cost < Importance.COSTLY
        is_awkward = len(self.discrete) or self.levels or self.may_hide_modes
        return self.is_one_of_many and is_small and not is_awkward

    @property
    def work(self) -> float:
        """The cost of a point, with the engine's own arithmetic."""
        return self.cost + (100 + self.dim * (8 if self.suits_annealing else 25 + 0.05 * self.dim))

    def lanes(self, count: int) -> int:
        """The number of threads' tasks for a batch. Small tasks would only contend for the GIL."""
        # Each task should have 50 times the work of its calls.
        tasks = count * (self.cost + 0.2 * self.dim**2) / (50 * (self.overhead + 2e4))
        tasks = min(tasks, count / 32, 16)
        return 2 ** int(np.log2(max(tasks, 1))) if self.threadsafe else 1

    def few(self, x: np.ndarray) -> np.ndarray:
        """An evenly thinned subset of the points, small enough to be cheap to evaluate."""
        return x[:: 1 + len(x) // int(np.clip(1e7 / self.work, 16, 1000))]

    def at(self, x: np.ndarray) -> "Particles":
        return Particles.checked(x, *(self.terms(x) if len(x) else np.zeros((2, 0))))


class Particles(NamedTuple):
    """Points of shape (n, dim), with their log prior and log likelihood."""

    x: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray

    @classmethod
    def checked(
        cls, x: np.ndarray, log_prior: np.ndarray, log_likelihood: np.ndarray
    ) -> "Particles":
        """Anything but a finite density, as after an overflow, counts as zero."""
        finite = np.isfinite(log_prior + log_likelihood)
        return cls(
            x, np.where(finite, log_prior, -np.inf), np.where(finite, log_likelihood, -np.inf)
        )

    @classmethod
    def joined(cls, parts: Iterable["Particles"]) -> "Particles":
        return cls(*map(np.concatenate, zip(*parts)))

    def rows(self, index: np.ndarray | slice) -> "Particles":
        return Particles(self.x[index], self.log_prior[index], self.log_likelihood[index])

    def log_density(self, beta: float = 1.0) -> np.ndarray:
        return self.log_prior + beta * self.log_likelihood


def reweighted(target: Target, extra: Callable[[np.ndarray], np.ndarray | float]) -> Target:
    """The target with a function added to its log prior, though not to the gradient."""

    def shifted(density: Callable[..., Sequence[np.ndarray]]) -> Callable[..., list[np.ndarray]]:
        def evaluate(x: np.ndarray, *beta: float) -> list[np.ndarray]:
            log_prior, *rest = density(x, *beta)
            return [log_prior + extra(x), *rest]

        return evaluate

    gradient = target.gradient and shifted(target.gradient)
    return replace(target, terms=shifted(target.terms), gradient=gradient, log_prior=None)
