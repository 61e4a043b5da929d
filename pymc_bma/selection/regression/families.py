"""Likelihoods of a response, given a linear predictor `eta` (..., row).

`shape` holds a family's positive parameters, each (..., 1). Each family's `scores` are the
derivatives of its log density in `eta` and in the logs of those parameters; `information` is the
expected curvature in `eta`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy.special import betaln, digamma, expit, gammaln

from pymc_bma.selection.regression.design import Design, is_constant, standardise

type Shape = Sequence[np.ndarray]


def softplus(x: np.ndarray) -> np.ndarray:
    """log(1 + exp(x)), several times as fast as `logaddexp`."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@dataclass(frozen=True, eq=False)
class Family:
    """A likelihood bound to its data."""

    design: Design
    parameters: ClassVar[tuple[str, ...]] = ()
    discrete: ClassVar[bool] = True

    def check(self) -> None:
        """Refuse a response that the family cannot produce."""
        y = self.design.y
        self._require((self.design.trials == 1).all(), "needs family='binomial'")
        self._require(not self.design.categorical, "has levels, so it needs family='bernoulli'")
        if self.discrete:
            self._require(((y >= 0) & (y % 1 == 0)).all(), "must be whole numbers, 0 or more")
        else:
            self._require(not is_constant(y - self.design.offset), "is constant")

    def _require(self, holds: bool | np.bool_, fault: str) -> None:
        if not holds:
            raise ValueError(f"The response {self.design.response!r} {fault}.")

    @cached_property
    def priors(self) -> tuple[float, list[tuple[float, float]]]:
        """The scale of `eta`; and the normal priors of the intercept and each log parameter."""
        raise NotImplementedError

    def link(self, y: float) -> float:
        """The `eta` at which the mean of one trial is `y`."""
        return y

    def mean(self, eta: np.ndarray) -> np.ndarray:
        """The expected response of one trial."""
        return eta

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        """Pointwise."""
        raise NotImplementedError

    def scores(self, eta: np.ndarray, shape: Shape) -> list[np.ndarray]:
        """Pointwise."""
        raise NotImplementedError

    def information(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        """Pointwise."""
        raise NotImplementedError

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """One response for each `eta`."""
        raise NotImplementedError


class Gaussian(Family):
    """Its evidence is exact, so it needs no derivatives."""

    parameters = ("sigma",)
    discrete = False

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return -(((self.design.y - eta) / shape[0]) ** 2 + np.log(2 * np.pi)) / 2 - np.log(shape[0])

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.normal(eta, shape[0])


class Binomial(Family):
    """With the logit link."""

    def check(self) -> None:
        y = self.design.y
        valid = (y >= 0) & (y % 1 == 0) & (y <= self.design.trials)
        self._require(valid.all(), "must be 0 or 1, or be written 'p(successes, trials)'")

    @cached_property
    def priors(self) -> tuple[float, list[tuple[float, float]]]:
        return 2.0, [(-self.design.offset.mean(), 2.5)]

    def link(self, y: float) -> float:
        return np.log(y / (1 - y))

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return expit(eta)

    @cached_property
    def _log_ways(self) -> np.ndarray:
        y, trials = self.design.y, self.design.trials
        return -np.log1p(trials) - betaln(y + 1, trials - y + 1)

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return self._log_ways + self.design.y * eta - self.design.trials * softplus(eta)

    def scores(self, eta: np.ndarray, shape: Shape) -> list[np.ndarray]:
        return [self.design.y - self.design.trials * expit(eta)]

    def information(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return self.design.trials * expit(eta) * expit(-eta)

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.binomial(trials.astype(int), expit(eta))


class Bernoulli(Binomial):
    """One trial a row."""

    def check(self) -> None:
        self._require((self.design.trials == 1).all(), "needs family='binomial'")
        self._require(np.isin(self.design.y, (0, 1)).all(), "must be 0 or 1, or have two levels")


class Poisson(Family):
    """With the log link."""

    @cached_property
    def priors(self) -> tuple[float, list[tuple[float, float]]]:
        return 1.0, [(-self.design.offset.mean(), 10.0)]

    def link(self, y: float) -> float:
        return np.log(y)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return self.design.y * eta - np.exp(eta) - gammaln(self.design.y + 1)

    def scores(self, eta: np.ndarray, shape: Shape) -> list[np.ndarray]:
        return [self.design.y - np.exp(eta)]

    def information(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return np.exp(eta)

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.poisson(np.exp(eta))


class NegativeBinomial(Poisson):
    """With the log link, and variance mu + mu^2 / alpha."""

    parameters = ("alpha",)

    @cached_property
    def priors(self) -> tuple[float, list[tuple[float, float]]]:
        scale, intercept = super().priors
        return scale, [*intercept, (1.0, 2.0)]

    @cached_property
    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Special functions are slow, and counts repeat."""
        return np.unique(self.design.y, return_inverse=True)

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        y, alpha, (counts, which) = self.design.y, shape[0], self._counts
        log_ways = -np.log(counts + alpha) - betaln(counts + 1, alpha)
        log_odds = eta - np.log(alpha)
        return log_ways[..., which] + y * log_odds - (y + alpha) * softplus(log_odds)

    def scores(self, eta: np.ndarray, shape: Shape) -> list[np.ndarray]:
        y, alpha, (counts, which) = self.design.y, shape[0], self._counts
        log_odds = eta - np.log(alpha)
        slope = y - (y + alpha) * expit(log_odds)
        ways = (digamma(counts + alpha) - digamma(alpha))[..., which]
        return [slope, alpha * (ways - softplus(log_odds)) - slope]

    def information(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        return shape[0] * expit(eta - np.log(shape[0]))

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return rng.poisson(rng.gamma(shape[0], np.exp(eta) / shape[0]))


class StudentT(Family):
    """With the identity link. Its priors take their location and scale from the response."""

    parameters = ("sigma", "nu")
    discrete = False

    @cached_property
    def priors(self) -> tuple[float, list[tuple[float, float]]]:
        response = standardise(self.design.y - self.design.offset)
        sd = float(response.length) / np.sqrt(len(self.design.y))
        return sd, [(float(response.centre), 2.5 * sd), (np.log(sd / 2), 1.5), (np.log(10), 1.0)]

    def log_density(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        sigma, nu = shape
        constant = -betaln(nu / 2, 0.5) - np.log(nu) / 2 - np.log(sigma)
        return constant - (nu + 1) / 2 * np.log1p(((self.design.y - eta) / sigma) ** 2 / nu)

    def scores(self, eta: np.ndarray, shape: Shape) -> list[np.ndarray]:
        sigma, nu = shape
        z = (self.design.y - eta) / sigma
        pull = (nu + 1) * z / (nu + z**2)
        tails = digamma((nu + 1) / 2) - digamma(nu / 2) - np.log1p(z**2 / nu)
        return [pull / sigma, pull * z - 1, (nu * tails + pull * z - 1) / 2]

    def information(self, eta: np.ndarray, shape: Shape) -> np.ndarray:
        sigma, nu = shape
        return np.broadcast_to((nu + 1) / (nu + 3) / sigma**2, eta.shape)

    def simulate(
        self, eta: np.ndarray, shape: Shape, trials: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        return eta + shape[0] * rng.standard_t(shape[1], eta.shape)


FAMILIES: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "bernoulli": Bernoulli,
    "binomial": Binomial,
    "poisson": Poisson,
    "negativebinomial": NegativeBinomial,
    "t": StudentT,
}


def family_name(name: str) -> str:
    """The key in `FAMILIES`, however the name is hyphenated."""
    key = "".join(filter(str.isalpha, str(name).lower()))
    key = {"studentt": "t", "normal": "gaussian"}.get(key, key)
    if key not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}, not {name!r}.")
    return key
