import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_bma as bma
from tests.conjugate import SAMPLE, candidates, exact_weights, fit_of, result_of


@pytest.fixture(scope="module")
def result():
    return result_of()


def pair(log_evidence):
    fits = {
        "without": fit_of(xr.Dataset({"a": (SAMPLE, [[0.0, 1.0]])})),
        "with": fit_of(xr.Dataset({"b": (SAMPLE, [[1.0, 3.0]])}), log_evidence=log_evidence),
    }
    return bma.ModelAverage.from_evidences(fits)


def test_inclusion_of_three_tenths_and_a_mean_of_two():
    row = bma.inclusion_summary(pair(np.log(3 / 7)), absent={"b": 0}).loc["b"]
    expected = {
        "probability": 0.3,
        "log_bayes_factor": np.log(3 / 7),
        "mean": 0.6,
        "sd": np.sqrt(0.3 * 5 - 0.36),
        "mean_given_inclusion": 2,
        "sd_given_inclusion": 1,
    }
    assert row[list(expected)].to_dict() == pytest.approx(expected)


def test_an_underflowing_probability_keeps_its_factor_and_value():
    row = bma.inclusion_summary(pair(-5000)).loc["b"]
    assert [row["log_bayes_factor"], row["mean_given_inclusion"]] == pytest.approx([-5000, 2])
    assert f"{row['bayes_factor']:.2e}" == "3.37e-2172"


def test_coefficients_match_their_closed_forms(result):
    models, weights = candidates(), exact_weights(candidates())
    table = bma.inclusion_summary(result, absent={"beta": 0})
    for term in "xz":
        held = [
            (w, m, 1 + m.terms.index(term))
            for w, m in zip(weights, models.values())
            if term in m.terms
        ]
        inclusion = sum(w for w, _, _ in held)
        mean = sum(w * m.exact()[0][i] for w, m, i in held)
        square = sum(w * (m.exact()[0][i] ** 2 + m.exact()[1][i, i]) for w, m, i in held)
        row = table.loc[f"beta[{term}]"]
        assert row["probability"] == pytest.approx(inclusion)
        assert np.exp(row["log_bayes_factor"]) == pytest.approx(inclusion / (1 - inclusion))
        # The posterior sd is about 0.22, so four standard errors are under 0.014.
        assert row["mean_given_inclusion"] == pytest.approx(mean / inclusion, abs=0.014)
        assert row["mean"] == pytest.approx(mean, abs=0.014 * inclusion)
        assert row["sd"] == pytest.approx(np.sqrt(square - mean**2), rel=0.04)


def test_nothing_is_filled_unasked(result):
    table = bma.inclusion_summary(result)
    assert list(table.index) == ["beta[x]", "beta[z]"]
    assert "mean" not in table and table.notna().all(axis=None)


def test_the_order_of_models_does_not_matter(result):
    backwards = bma.ModelAverage.from_evidences(dict(reversed(list(result.evidences.items()))))
    tables = [bma.inclusion_summary(r, absent={"beta": 0}) for r in (result, backwards)]
    pd.testing.assert_frame_equal(*tables, check_like=True)


def test_families(result):
    weights = exact_weights(candidates())
    table = bma.family_summary(result.with_prior([3, 1, 1, 1]), {"slopes": ["x", "z", "zx"]})
    factor = weights[1:].mean() / weights[0]
    row = table.loc["slopes", ["prior", "probability", "log_bayes_factor"]]
    assert_allclose(row, [0.5, factor / (1 + factor), np.log(factor)])
    other = bma.family_summary(result.with_weights([1, 1, 1, 1]), {"one": "flat"})
    assert other.to_dict() == {"weight": {"one": pytest.approx(0.25)}}
    with pytest.raises(ValueError, match="unknown models"):
        bma.family_summary(result, {"slopes": ["typo"]})


def test_bayes_factor_errors(result):
    errors = bma.bayes_factors(result, "x")["log_bayes_factor_mcse"]
    assert_allclose(errors, np.array([1, 0, 1, 1]) * 0.01 * np.sqrt(2))


def test_sensitivity_to_the_model_prior(result):
    curves = bma.model_prior_sensitivity(result, "x", priors=[0, 0.25, 0.7, 1])
    expected = exact_weights(candidates()) * [1, 7, 1, 1]
    assert_allclose(curves.sel(prior=0.7), expected / expected.sum())
    assert_allclose(curves.sel(prior=0.25), result.weights)
    assert curves.sel(model="x", prior=[0, 1]).values.tolist() == [0, 1]
    with pytest.raises(ValueError, match="between 0 and 1"):
        bma.model_prior_sensitivity(result, priors=[2])
