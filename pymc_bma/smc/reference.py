"""The normalised distribution against which the evidence is measured."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pymc_bma.smc.mixture import Mixture, fit_mixture
from pymc_bma.smc.moments import covariance_root
from pymc_bma.smc.moves import gradient_at
from pymc_bma.smc.target import Target
from pymc_bma.smc.warp import Warp, fit_warp

_CLOSE = 0.3
"""A variance of log weights below which a better fit would cost more than it saves."""


@dataclass(frozen=True)
class Reference:
    """A mixture over the straightened coordinates `u`, and the target over the same."""

    target: Target
    mixture: Mixture
    warp: Warp | None

    def straighten(self, x: np.ndarray) -> np.ndarray:
        return self.warp.straighten(x) if self.warp else x

    def restore(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """The points, and the log Jacobian."""
        return self.warp.restore(u)[:2] if self.warp else (u, 0.0)


class Candidate(NamedTuple):
    """A reference, with the mean and variance of its log weights at held-out posterior points."""

    mean: float
    variance: float
    reference: Reference


def fit_reference(
    target: Target,
    train: np.ndarray,
    test: np.ndarray,
    test_log_density: np.ndarray,
    rng: np.random.Generator,
    *,
    plain: bool = False,
) -> Candidate:
    """The simplest reference that is close at the test points, or else the closest."""

    def judge(warp: Warp | None) -> "Judge":
        return Judge(target, warp, train, test, test_log_density)

    judges = [judge(None)]
    best = judges[0].single(rng)
    if not best.variance < _CLOSE and not plain and len(target.discrete) < target.dim:
        judges.append(judge(fit_warp(train, target)))
        best = _better(best, judges[1].single(rng))
    if best.variance < _CLOSE:
        return best
    most = min(len(train) // (4 * target.dim + 20), 64)
    scores = [candidate.mean for candidate in (j.single(rng) for j in judges)]
    components, stalled = 2, [0] * len(judges)
    while components <= most and not best.variance < _CLOSE and min(stalled) < 2:
        for index, judge_ in enumerate(judges):
            if stalled[index] < 2:
                candidate = judge_.mixed(components, rng)
                gained = candidate.mean < scores[index] - 0.05
                hopeless = candidate.mean > best.mean + 0.3 and not gained
                stalled[index] = 0 if gained else stalled[index] + 1 + hopeless
                scores[index] = min(scores[index], candidate.mean)
                best = _better(best, candidate)
        components *= 2
    return best


def _better(simple: Candidate, other: Candidate) -> Candidate:
    """The mean log weight is the Kullback-Leibler divergence, up to a constant."""
    return other if other.mean < simple.mean - 0.02 else simple


class Judge:
    """Fits mixtures under one warp, and scores them."""

    def __init__(
        self,
        target: Target,
        warp: Warp | None,
        train: np.ndarray,
        test: np.ndarray,
        test_log_density: np.ndarray,
    ) -> None:
        self.warp, self.target = warp, warp.of(target) if warp else target
        self.train, self.test, self.log_density = train, test, test_log_density
        self._single: Candidate | None = None
        if warp:
            self.train, self.test = warp.straighten(train), warp.straighten(test)
            self.train = self.train[np.abs(self.train).max(axis=1) < 1e50]
            self.log_density = test_log_density + warp.restore(self.test)[1]

    def _scored(self, mixture: Mixture) -> Candidate:
        log_weights = np.nan_to_num(self.log_density - mixture.log_density(self.test), nan=np.inf)
        # A lone stray point should count against a fit, but not settle the choice.
        middle = np.median(log_weights)
        log_weights = np.minimum(log_weights, middle + 20 + np.sqrt(self.target.dim))
        reference = Reference(self.target, mixture, self.warp)
        return Candidate(log_weights.mean(), log_weights.var(), reference)

    def mixed(self, components: int, rng: np.random.Generator) -> Candidate:
        stride = max(1, len(self.train) // (components * (20 * self.target.dim + 100) + 1000))
        return self._scored(
            fit_mixture(self.train[::stride], self.target.discrete, components, rng)
        )

    def single(self, rng: np.random.Generator) -> Candidate:
        if self._single is None:
            target, train = self.target, self.train
            mixture = fit_mixture(train, target.discrete, 1, rng)
            self._single = self._scored(mixture)
            if target.slope and not len(target.discrete) and len(train) < 5 * target.dim**2:
                some = train[:: max(1, len(train) // (8 * target.dim + 200))]
                sharper = self._scored(_from_gradients(mixture, target, some))
                self._single = _better(self._single, sharper)
        return self._single


def _from_gradients(mixture: Mixture, target: Target, x: np.ndarray) -> Mixture:
    """In many dimensions, gradients pin a near-Gaussian down with far fewer points."""
    gradients = gradient_at(target, x, 1.0)[1]
    root = covariance_root(x, gradients)
    if root.ndim == 1:
        return replace(mixture, roots=np.diag(root)[None]).with_tails_of(x)
    mean = x.mean(axis=0) + root @ (root.T @ gradients.mean(axis=0))
    return replace(mixture, means=mean[None], roots=root[None]).with_tails_of(x)
