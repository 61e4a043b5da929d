from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from pymc_bma import model_probabilities, probabilities_from_bayes_factors
from pymc_bma.weights.prior import log_model_prior
from pymc_bma.weights.probabilities import odds_of, probability_mcse


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 10**9), st.integers(1, 1000)), min_size=1, max_size=8))
def test_probabilities_match_exact_fractions(pairs):
    total = sum(evidence * prior for evidence, prior in pairs)
    exact = [float(Fraction(evidence * prior, total)) for evidence, prior in pairs]
    logs = {f"m{i}": np.log(evidence) for i, (evidence, _) in enumerate(pairs)}
    assert_allclose(model_probabilities(logs, model_prior=[p for _, p in pairs]), exact, 1e-12)


@pytest.mark.parametrize("level", [-1e6, 1e6, -1e15])
def test_extreme_evidences(level):
    found = model_probabilities({"a": level, "b": level - 1, "c": -np.inf}, model_prior=[1, 3, 1])
    assert_allclose(found, np.array([np.e, 3, 0]) / (np.e + 3), 1e-12)


def test_the_reference_need_not_be_a_candidate():
    factors = {"a": np.log(6), "b": np.log(2)}
    found = probabilities_from_bayes_factors(factors, prior_odds={"b": 2, "a": 1})
    assert found.to_series().to_dict() == pytest.approx({"a": 0.6, "b": 0.4})
    assert_allclose(probabilities_from_bayes_factors({"null": 0, **factors}), [1 / 9, 6 / 9, 2 / 9])


@pytest.mark.parametrize(
    "prior",
    [
        {"b": 3, "a": 1},
        [1, 3],
        np.array([1, 3], np.float32),
        [0.5e308, 1.5e308],
        pd.Series({"b": 3, "a": 1}, dtype="Int64"),
        pd.Series([1, 3]),
        xr.DataArray([3, 1], {"model": ["b", "a"]}),
    ],
)
def test_forms_of_a_prior(prior):
    assert_allclose(np.exp(log_model_prior(["a", "b"], prior)), [0.25, 0.75])


@pytest.mark.parametrize(
    ("names", "prior", "message"),
    [
        ([], None, "no models"),
        (["a", "a"], None, "duplicate"),
        (["a", "b"], [1, -1], "negative for model 'b'"),
        (["a", "b"], [np.nan, 1], "NaN for model 'a'"),
        (["a", "b"], [np.inf, 1], "infinite"),
        (["a", "b"], [0, 0], "zero for all"),
        (["a", "b"], {"a": 1, "b": 1, "c": 1}, r"unknown models \['c'\]"),
        (["a", "b"], {"a": 1}, r"no value for the models \['b'\]"),
        (["a", "b"], [1, 2, 3], "each of the 2 models"),
        (["a", "b"], "uniform", "one number per model"),
        (["a", "b"], pd.Series([1, 2], ["a", "a"]), "duplicate"),
    ],
)
def test_bad_priors(names, prior, message):
    with pytest.raises(ValueError, match=message):
        log_model_prior(names, prior)


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ({"a": 0, "b": np.nan}, "'b' is NaN"),
        ({"a": np.inf}, "'a' is infinite"),
        ({"a": -np.inf}, "zero evidence"),
        ({}, "no models"),
    ],
)
def test_bad_evidences(logs, message):
    with pytest.raises(ValueError, match=message):
        model_probabilities(logs)


def test_errors_match_simulation():
    logs, mcse = np.array([0, -0.5, -1, -3]), np.array([0.01, 0.03, 0.02, 0.05])
    noisy = softmax(np.random.default_rng(1).normal(logs, mcse, (100_000, 4)), axis=1)
    assert_allclose(probability_mcse(softmax(logs), mcse), noisy.std(axis=0), rtol=0.02)
    member = np.array([True, False, True, False])
    odds = odds_of(member, logs - logsumexp(logs), np.log([0.25] * 4), mcse)
    family = noisy[:, member].sum(axis=1)
    assert_allclose(odds.probability_mcse, family.std(), rtol=0.02)
    assert_allclose(odds.log_bayes_factor_mcse, np.log(family / (1 - family)).std(), rtol=0.02)
