"""Posterior model probabilities and their Monte Carlo errors, in log space."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import expit, log_softmax, logsumexp, softmax

from pymc_bma.weights.prior import PerModel, in_model_order, labels_of, log_model_prior, log_shares


def over_models(names: Sequence[Any], values: np.ndarray, name: str) -> xr.DataArray:
    """One value per model as a labelled array."""
    return xr.DataArray(values, coords={"model": list(names)}, dims="model", name=name)


def log_posterior(
    names: Sequence[Any], log_evidence: np.ndarray, log_prior: np.ndarray
) -> np.ndarray:
    """Bayes' rule. An evidence of zero is allowed, unless every model has one."""
    for name, value in zip(names, log_evidence):
        if not value < np.inf:
            fault = "NaN" if np.isnan(value) else "infinite"
            raise ValueError(f"The log evidence or Bayes factor of model {name!r} is {fault}.")
    possible = np.isfinite(log_evidence + log_prior)
    if not possible.any():
        raise ValueError("Every model has zero evidence or zero prior: none explains the data.")
    # Centre first, or a huge log evidence would round the prior away.
    return log_softmax(log_evidence - log_evidence[possible].max() + log_prior)


def model_probabilities(
    log_evidence: PerModel, *, model_prior: PerModel | None = None
) -> xr.DataArray:
    """Posterior model probabilities from log evidences.

    Parameters
    ----------
    log_evidence
        Each model's log marginal likelihood, by name.
    model_prior
        Need not sum to one. Equal by default.

    Returns
    -------
    xarray.DataArray
        The probabilities over `model`.

    Examples
    --------
    >>> import pymc_bma as bma
    >>> bma.model_probabilities({"a": -10.0, "b": -10.0}, model_prior={"a": 3, "b": 1}).values
    array([0.75, 0.25])
    """
    names, values = _named(log_evidence, "log_evidence")
    log_probability = log_posterior(names, values, log_model_prior(names, model_prior))
    return over_models(names, np.exp(log_probability), "probability")


def probabilities_from_bayes_factors(
    log_bayes_factors: PerModel, *, prior_odds: PerModel | None = None
) -> xr.DataArray:
    """Posterior model probabilities, p_i = BF_i0 a_i / sum_j BF_j0 a_j.

    Parameters
    ----------
    log_bayes_factors
        Each candidate's log Bayes factor against one reference model 0, by name. The
        reference is a candidate only if it is listed, with the value 0.
    prior_odds
        Each candidate's prior odds a_i against the reference. Equal by default.

    Returns
    -------
    xarray.DataArray
        The probabilities over `model`.

    Examples
    --------
    >>> import pymc_bma as bma
    >>> bma.probabilities_from_bayes_factors({"a": 0.0, "b": 0.0}, prior_odds=[1, 3]).values
    array([0.25, 0.75])
    """
    names, values = _named(log_bayes_factors, "log_bayes_factors")
    odds = np.ones(len(names)) if prior_odds is None else prior_odds
    log_probability = log_posterior(names, values, log_shares(names, odds, "prior_odds"))
    return over_models(names, np.exp(log_probability), "probability")


def _named(values: PerModel, what: str) -> tuple[list[Any], np.ndarray]:
    names = labels_of(values) or list(range(len(values)))
    return names, in_model_order(names, values, what)


class Odds(NamedTuple):
    """A set of models against all the others."""

    prior: float
    probability: float
    probability_mcse: float
    log_bayes_factor: float
    log_bayes_factor_mcse: float


def odds_of(
    member: np.ndarray, log_probability: np.ndarray, log_prior: np.ndarray, mcse: np.ndarray
) -> Odds:
    """The odds of the models marked in `member`, with errors by the delta method.

    The Bayes factor is NaN where the prior leaves nothing on one side to compare.
    """
    sides = (member, ~member)
    with np.errstate(invalid="ignore"):
        log_odds, log_prior_odds = (
            logsumexp(values[member]) - logsumexp(values[~member])
            for values in (log_probability, log_prior)
        )
        log_bayes_factor = log_odds - log_prior_odds
    # A model's error enters the log odds in proportion to its share of its own side.
    live = [side & np.isfinite(log_probability) for side in sides]
    parts = [softmax(log_probability[side]) * mcse[side] for side in live if side.any()]
    error = float(np.linalg.norm(np.concatenate(parts)))
    slope = expit(log_odds) * expit(-log_odds)
    return Odds(
        expit(log_prior_odds),
        expit(log_odds),
        slope * error if slope else 0.0,
        log_bayes_factor,
        np.nan if np.isnan(log_bayes_factor) else error,
    )


def probability_mcse(probability: np.ndarray, mcse: np.ndarray) -> np.ndarray:
    """Each probability's error, from independent errors of the log evidences."""
    jacobian = np.diag(probability) - np.outer(probability, probability)
    return np.linalg.norm(jacobian * np.where(jacobian == 0, 0, mcse), axis=1)
