"""The interface of all integrals over latent variables, and the tools that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numba import njit

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.expr import Expr, in_order
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.newton import Arrays, newton_step
from pymc_bma.arrays.program import Program
from pymc_bma.marginalize import graph

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)

kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})

type Setting = dict[str, Any]
"""How an integral is to be computed, in values that JSON can hold."""


KINKED = "the likelihood is straight between kinks, so its curvature says nothing of its width"


class Shortfall(NamedTuple):
    """By point, the finest rule's log integral less that in use, and less the next finest."""

    missing: np.ndarray
    uncertainty: np.ndarray


class Integral(ABC):
    """The integral over the latent variables, as a function of the global parameters.

    `theta` has the shape (points, globals). An integral that is not exact starts as a surrogate.
    `choose_setting` then finds how it must be computed to be accurate at some posterior draws, and
    `using` returns that accurate version.
    """

    method: str
    is_exact = False
    has_gradient = False

    @property
    @abstractmethod
    def cost(self) -> float:
        """Counted work per point, in rough nanoseconds."""

    @property
    def final_cost(self) -> float:
        """A guess at the `cost` of the accurate version."""
        return self.cost

    @property
    def overhead(self) -> float:
        """Counted work per call. The first points of a batch have no good start for Newton."""
        return 1e5 + (0.0 if self.is_exact else 1.5 * self.cost)

    @abstractmethod
    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """The logarithm of the integral at each point."""

    def with_gradient(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same with its gradient, if it `has_gradient`."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """One conditional draw for each point, and this method's log integrand there."""

    def missed(self, theta: np.ndarray) -> np.ndarray:
        """What further modes add to each block's log integral, of shape (points, blocks).

        The result has no columns if a search for modes is needless or impossible.
        """
        return np.zeros((len(theta), 0))

    def covering(self, blocks: Sequence[int]) -> Self:
        """The version that integrates over all the modes of these blocks."""
        return self

    def choose_setting(
        self, theta: np.ndarray, starts: np.ndarray, tolerance: float, rng: np.random.Generator
    ) -> Setting:
        """`starts` has a prior draw of the latent variables for each point, to seek other modes."""
        return {}

    def using(self, setting: Setting, theta: np.ndarray) -> Self:
        """The accurate version, which is fastest near these points."""
        return self

    def shortfall(self, theta: np.ndarray) -> Shortfall:
        """The error at as many of the first points as is affordable. It is zero if unbiased."""
        return Shortfall(*np.zeros((2, len(theta))))


class Staged:
    """A log density of latent coordinates, of shape (width, blocks), evaluated in two stages.

    `condition` computes, once, the arrays that depend on the global parameters alone. These are
    then `given` to each call of `log_density`. All arrays except `theta` have the points last.
    """

    def __init__(
        self, theta: Expr, coordinates: Expr, outputs: Sequence[Expr], *, has_numba: bool = False
    ) -> None:
        active = graph.dependents(outputs, [coordinates])
        met = in_order(outputs, lambda x: x not in active)
        fixed = [x for x in met if x not in active and not x.is_constant]
        self.inputs, self.shape = [coordinates, *fixed], coordinates.shape
        self.output = outputs[0]
        self.given = Program([theta], fixed)
        self.value = Program(self.inputs, outputs[:1], has_numba=has_numba)
        self.largest = max(x.size for x in active)
        # Arrays should fit the cache, but with under 8 points NumPy's inner loops are slow.
        self.chunk = int(np.clip(2**17 // self.largest, 12, 256))

    def condition(self, theta: np.ndarray) -> Arrays:
        return self.given.columns(theta.T.copy())

    def log_density(self, x: np.ndarray, given: Arrays) -> np.ndarray:
        return self.value.columns(x, *given)[0]


class Derivatives(Staged):
    """Log densities of independent blocks, with their gradients and Hessians."""

    newton = staticmethod(newton_step)

    def __init__(
        self, theta: Expr, coordinates: Expr, value: Expr, *, has_numba: bool = False
    ) -> None:
        def gradient_of(x: Expr) -> Expr:
            try:
                return gradient(sh.reduce(np.add, sh.ravel(x), [0]), coordinates)
            except NotImplementedError:
                raise graph.Unsuitable("the density has no derivatives") from None

        grad = gradient_of(value)
        rows = [gradient_of(sh.take(grad, row)) for row in sh.positions(grad.shape)]
        hessian = sh.reshape(sh.join(rows), (len(rows), *grad.shape))
        outputs = [value, grad, hessian]
        super().__init__(theta, coordinates, outputs, has_numba=has_numba)
        self.with_gradient, self.with_hessian = (
            Program(self.inputs, outputs[:count], has_numba=has_numba) for count in (2, 3)
        )
        self.is_straight = hessian.equals(0)
        self.has_kinks = any(x.applies(np.sign) for x in graph.dependents([grad], [coordinates]))

    def derivatives(self, x: np.ndarray, given: Arrays) -> Arrays:
        return self.with_hessian.columns(x, *given)


def probes(example: np.ndarray) -> np.ndarray:
    """Random points near an example and near zero. Integers keep their values."""
    centres = example * (np.arange(24)[:, None] % 2)
    moved = centres + np.random.default_rng(0).normal(size=centres.shape)
    return np.where(example == np.rint(example), example, moved)


@dataclass(frozen=True, eq=False)
class LinearFit:
    """A least-squares fit of arrays to the global parameters, such as of modes to start Newton."""

    centre: np.ndarray
    mode: np.ndarray
    slopes: np.ndarray

    @classmethod
    def fit(cls, theta: np.ndarray, modes: np.ndarray) -> "LinearFit":
        """Both arguments have the points first."""
        centre, mode = theta.mean(axis=0), modes.mean(axis=0)
        inverse = np.linalg.pinv(theta - centre, rtol=1e-6)
        return cls(centre, mode, np.tensordot(modes - mode, inverse, (0, 1)))

    def only(self, blocks: np.ndarray) -> "LinearFit":
        return LinearFit(
            self.centre, self.mode.take(blocks, axis=1), self.slopes.take(blocks, axis=1)
        )

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        """The fitted values, with the points last."""
        return self.mode[..., None] + self.slopes @ (theta - self.centre).T


def chunks(count: int, size: int) -> Iterator[slice]:
    """Slices of nearly equal length, about `size`. A short last one would be slow."""
    ends = np.linspace(0, count, 1 + max(round(count / size), count > 0)).round().astype(int)
    return (slice(start, stop) for start, stop in pairwise(ends.tolist()))


def runs(theta: np.ndarray) -> list[slice]:
    """Runs of equal points, as resampling leaves them, which can share one factorisation."""
    starts = [0, *(1 + np.flatnonzero((theta[1:] != theta[:-1]).any(axis=1))), len(theta)]
    return [slice(a, b) for a, b in pairwise(starts)]
