"""Likelihoods of counts: with the logit link if they have a number of trials, or else the log."""

from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import betaln, digamma, expit, gammaln, logit

from pymc_bma.arrays.functions import softplus
from pymc_bma.arrays.simd import fastest
from pymc_bma.selection.regression.families.base import Family, Params, Priors


class Binomial(Family):
    """Successes in a known number of trials."""

    discrete = has_trials = True

    def check(self) -> None:
        y = self.design.y
        valid = (y >= 0) & (y % 1 == 0) & (y <= self.design.trials)
        self.require(valid.all(), "must be 0 or 1, or be written 'p(successes, trials)'")

    @cached_property
    def priors(self) -> Priors:
        return Priors(2.0, [(-self.design.mean(self.design.offset), 2.5)])

    def start(self) -> float:
        design = self.design
        share = (design.weights @ design.y + 0.5) / (design.weights @ design.trials + 1)
        return logit(share) - design.mean(design.offset)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return expit(eta)

    def in_scipy(self, eta: np.ndarray, shape: Params, trials: np.ndarray) -> tuple[Any, ...]:
        return stats.binom, trials.astype(int), expit(eta)

    def in_pymc(self, eta: Any, shape: Params) -> tuple[Any, dict[str, Any]]:
        return pm.Binomial, {"n": self.design.trials.astype(int), "p": pm.math.sigmoid(eta)}

    @cached_property
    def _log_choose(self) -> np.ndarray:
        y, trials = self.design.y, self.design.trials
        return -np.log1p(trials) - betaln(y + 1, trials - y + 1)

    def log_density(self, eta: np.ndarray, shape: Params) -> np.ndarray:
        return self._log_density(eta, fastest(softplus, self.design.y.size)(eta))

    def _log_density(self, eta: np.ndarray, log_total: np.ndarray) -> np.ndarray:
        return self.design.y * eta - self.design.trials * log_total + self._log_choose

    def expansion(self, eta: np.ndarray, shape: Params) -> tuple[np.ndarray, ...]:
        log_total = fastest(softplus, self.design.y.size)(eta)
        chance = fastest(np.exp, self.design.y.size)(eta - log_total)
        hits = self.design.trials * chance
        return self._log_density(eta, log_total), self.design.y - hits, hits * (1 - chance)

    def scores(self, eta: np.ndarray, free: Params) -> list[np.ndarray]:
        return [self.design.y - self.design.trials * expit(eta)]

    def information(self, eta: np.ndarray, free: Params) -> np.ndarray:
        return self.design.trials * expit(eta) * expit(-eta)


class Bernoulli(Binomial):
    """One trial a row."""

    response_kind = "binary"

    def check(self) -> None:
        self.require((self.design.trials == 1).all(), "needs family='binomial'")
        self.require(np.isin(self.design.y, (0, 1)).all(), "must be 0 or 1, or have two levels")

    def in_pymc(self, eta: Any, shape: Params) -> tuple[Any, dict[str, Any]]:
        return pm.Bernoulli, {"logit_p": eta}


class BetaBinomialFamily(Binomial):
    """Each row's chance of success has a beta distribution, of concentration `kappa`."""

    parameters = ("kappa",)
    log_density, scores, information = Family.log_density, Family.scores, Family.information
    expansion = Family.expansion

    @cached_property
    def priors(self) -> Priors:
        return super().priors.and_then((np.log(10), 2.0))

    def in_scipy(self, eta: np.ndarray, shape: Params, trials: np.ndarray) -> tuple[Any, ...]:
        return stats.betabinom, trials.astype(int), shape[0] * expit(eta), shape[0] * expit(-eta)

    def in_pymc(self, eta: Any, shape: Params) -> tuple[Any, dict[str, Any]]:
        alpha, beta = (shape[0] * pm.math.sigmoid(side) for side in (eta, -eta))
        return pm.BetaBinomial, {"n": self.design.trials.astype(int), "alpha": alpha, "beta": beta}


class Poisson(Family):
    """Counts whose variance is their mean."""

    discrete = True

    @cached_property
    def priors(self) -> Priors:
        return Priors(1.0, [(-self.design.mean(self.design.offset), 10.0)])

    def start(self) -> float:
        design = self.design
        return np.log(design.mean(design.y) + 0.5 / design.size) - design.mean(design.offset)

    def mean(self, eta: np.ndarray) -> np.ndarray:
        return np.exp(eta)

    def in_scipy(self, eta: np.ndarray, shape: Params, trials: np.ndarray) -> tuple[Any, ...]:
        return stats.poisson, np.exp(eta)

    def in_pymc(self, eta: Any, shape: Params) -> tuple[Any, dict[str, Any]]:
        return pm.Poisson, {"mu": pm.math.exp(eta)}

    @cached_property
    def _log_factorial(self) -> np.ndarray:
        return gammaln(self.design.y + 1)

    def log_density(self, eta: np.ndarray, shape: Params) -> np.ndarray:
        return self.design.y * eta - np.exp(eta) - self._log_factorial

    def expansion(self, eta: np.ndarray, shape: Params) -> tuple[np.ndarray, ...]:
        mean = np.exp(eta)
        return self.log_density(eta, shape), self.design.y - mean, mean

    def log_zero(self, eta: np.ndarray, shape: Params) -> np.ndarray:
        """The log probability of a count of zero."""
        return -np.exp(eta)

    def scores(self, eta: np.ndarray, free: Params) -> list[np.ndarray]:
        return [self.design.y - np.exp(eta)]

    def information(self, eta: np.ndarray, free: Params) -> np.ndarray:
        return np.exp(eta)


class NegativeBinomial(Poisson):
    """Counts with the variance mu + mu^2 / alpha."""

    parameters: tuple[str, ...] = ("alpha",)

    @cached_property
    def priors(self) -> Priors:
        return super().priors.and_then((1.0, 2.0))

    def in_scipy(self, eta: np.ndarray, shape: Params, trials: np.ndarray) -> tuple[Any, ...]:
        return stats.nbinom, shape[0], expit(np.log(shape[0]) - eta)

    def in_pymc(self, eta: Any, shape: Params) -> tuple[Any, dict[str, Any]]:
        return pm.NegativeBinomial, {"mu": pm.math.exp(eta), "alpha": shape[0]}

    @cached_property
    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct counts and each row's index, so that special functions run once for each."""
        return np.unique(self.design.y, return_inverse=True)

    def log_density(self, eta: np.ndarray, shape: Params) -> np.ndarray:
        y, alpha, (counts, which) = self.design.y, shape[0], self._counts
        log_choose = -np.log(counts + alpha) - betaln(counts + 1, alpha)
        log_odds = eta - np.log(alpha)
        return log_choose[..., which] + y * log_odds - (y + alpha) * softplus(log_odds)

    def log_zero(self, eta: np.ndarray, shape: Params) -> np.ndarray:
        return -shape[0] * softplus(eta - np.log(shape[0]))

    def expansion(self, eta: np.ndarray, shape: Params) -> tuple[np.ndarray, ...]:
        share = expit(eta - np.log(shape[0]))
        pull = (self.design.y + shape[0]) * share
        return self.log_density(eta, shape), self.design.y - pull, pull * (1 - share)

    def scores(self, eta: np.ndarray, free: Params) -> list[np.ndarray]:
        y, alpha, (counts, which) = self.design.y, np.exp(free[0]), self._counts
        log_odds = eta - free[0]
        slope = y - (y + alpha) * expit(log_odds)
        ways = (digamma(counts + alpha) - digamma(alpha))[..., which]
        return [slope, alpha * (ways - softplus(log_odds)) - slope]

    def information(self, eta: np.ndarray, free: Params) -> np.ndarray:
        return np.exp(free[0]) * expit(eta - free[0])
