"""The frequencies of models in a population, under a Dirichlet prior (Stephan and others 2009).

Each unit's model is summed out, and the engine integrates over the log frequencies plus a common
shift, which has a normal distribution of its own. Log ratios to one model would need no shift, but
under a small concentration they all share that model's long tail, and chains mix slowly.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, gammaln, log_softmax, softmax

from pymc_bma.core.errors import EvidenceError
from pymc_bma.engine import Target, estimate_evidence
from pymc_bma.engine.mixture import log_sum_exp

_FLOOR = 1e-18
"""Frequencies and likelihoods below this count as this. Single precision is three times as fast,
but not for products that are subnormal."""

_WORK, _LEAST_DRAWS, _MOST_DRAWS = 1.5e7, 4000, 400_000
"""The draws times the cost of one. The most give an exceedance to within about 0.001."""

_BATCHES = 40
"""Draws of one chain are adjacent, so the means of so many batches are nearly independent."""

_SHIFT_SD = 0.5
"""A much smaller one would confine the points to a thin, curved sheet."""

_BLOCK_ENTRIES = 2**17


class Frequencies(NamedTuple):
    """`figures` and `mcse` have the mean frequencies, the exceedances and the protected ones."""

    draws: np.ndarray
    figures: np.ndarray
    mcse: np.ndarray
    omnibus_risk: float
    omnibus_risk_mcse: float
    weights: np.ndarray


def fit_frequencies(
    log_evidence: np.ndarray, mcse: np.ndarray, concentration: np.ndarray, rng: np.random.Generator
) -> Frequencies:
    """From arrays over units and models. The errors include those of the evidences."""
    units, models = log_evidence.shape
    # Each unit then has a likelihood of one where all the frequencies are equal.
    likelihood = models * softmax(log_evidence, axis=1)
    target = _target(likelihood, concentration)
    count = int(np.clip(_WORK / target.cost, _LEAST_DRAWS, _MOST_DRAWS)) // _BATCHES * _BATCHES
    estimate = estimate_evidence(target, count, 0.01 if count > 10 * _LEAST_DRAWS else 0.05, rng)
    if estimate.problems:
        raise EvidenceError(
            f"The frequencies could not be sampled: {'; '.join(estimate.problems)}. A "
            "concentration of 1 or more gives their posterior a single mode."
        )
    log_draws = log_softmax(estimate.draws, axis=1)
    draws = np.exp(log_draws)
    values = np.hstack([draws, np.eye(models)[log_draws.argmax(axis=1)]])
    means, risk = values.mean(axis=0), float(expit(-estimate.log_evidence))
    sampling = values.reshape(_BATCHES, -1, 2 * models).mean(axis=1).var(axis=0, ddof=1) / _BATCHES
    weights = _mean_weights(draws, np.ones((count, 1)), likelihood)[0]

    # The delta method. A mean moves with a log evidence by its covariance with that weight.
    slopes = np.zeros((2 * models, units, models))
    if mcse.any():
        some = slice(None, None, 1 + count * units * models**2 // 10**9)
        slopes = _mean_weights(draws[some], values[some] - values[some].mean(axis=0), likelihood)
    steepness, exceedance = risk * (1 - risk), means[models:]
    of_risk, lead = steepness * (likelihood / models - weights), exceedance - 1 / models
    of_protected = (1 - risk) * slopes[models:] - lead[:, None, None] * of_risk
    carried = np.square(np.vstack([slopes, of_protected, of_risk[None]]) * mcse).sum(axis=(1, 2))
    own = (steepness * estimate.mcse) ** 2
    protected = (1 - risk) ** 2 * sampling[models:] + lead**2 * own
    errors = np.sqrt(carried + np.r_[sampling, protected, own])
    figures = np.r_[means, exceedance - risk * lead].reshape(3, models)
    return Frequencies(draws, figures, errors[:-1].reshape(3, -1), risk, float(errors[-1]), weights)


def _mean_weights(draws: np.ndarray, factors: np.ndarray, likelihood: np.ndarray) -> np.ndarray:
    """The mean over the draws of each factor times each unit's probability of each model."""
    total, step = 0.0, 1 + _BLOCK_ENTRIES // len(likelihood)
    for start in range(0, len(draws), step):
        some = np.maximum(draws[start : start + step], _FLOOR)
        scaled = (factors[start : start + step, :, None] * some[:, None]).reshape(len(some), -1)
        total += scaled.T @ (1 / (some @ likelihood.T))
    means = np.reshape(total, (-1, *likelihood.shape[::-1])) / len(draws)
    return means.transpose(0, 2, 1) * likelihood


def _target(likelihood: np.ndarray, concentration: np.ndarray) -> Target:
    units, models = likelihood.shape
    single = np.maximum(likelihood, _FLOOR).astype(np.float32)
    constant = gammaln(concentration.sum()) - gammaln(concentration).sum()
    constant -= np.log(2 * np.pi * _SHIFT_SD**2) / 2
    step = 1 + _BLOCK_ENTRIES // units

    def evaluate(x: np.ndarray, beta: float | None = None) -> list[np.ndarray]:
        shift = log_sum_exp(x.T)
        logs = x - shift[:, None]
        shares = np.maximum(np.exp(logs), _FLOOR)
        log_likelihood, counts = np.empty(len(x)), np.empty_like(shares)
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            mixed = shares[rows].astype(np.float32) @ single.T
            if beta is not None:
                counts[rows] = shares[rows] * ((1 / mixed) @ single)
            log_likelihood[rows] = np.log(mixed, out=mixed).sum(axis=1)
        terms = [logs @ concentration - (shift / _SHIFT_SD) ** 2 / 2 + constant, log_likelihood]
        if beta is None:
            return terms
        pull = concentration.sum() + beta * units + shift[:, None] / _SHIFT_SD**2
        return [*terms, concentration + beta * counts - pull * shares]

    def draw(rng: np.random.Generator, count: int) -> np.ndarray:
        # A gamma variable of a small shape underflows, but its logarithm need not.
        shape = (count, models)
        logs = np.log(rng.gamma(concentration + 1, size=shape))
        logs -= rng.exponential(size=shape) / concentration
        return log_softmax(logs, axis=1) + rng.normal(0, _SHIFT_SD, (count, 1))

    return Target(models, draw, evaluate, evaluate, cost=units * (1 + models / 20))
