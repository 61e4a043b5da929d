import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_bma import EvidenceError, ModelAverage
from tests.conjugate import Regression, Y, candidates, exact_weights, result_of


@pytest.fixture(scope="module")
def result():
    return result_of()


def test_summary(result):
    table = result.summary("z")
    assert list(table.index) == list(candidates())
    assert list(table) == [
        "log_evidence",
        "log_evidence_mcse",
        "log_bayes_factor",
        "prior",
        "probability",
        "probability_mcse",
    ]
    weights = exact_weights(candidates())
    assert_allclose(table["probability"], weights)
    assert_allclose(np.exp(table["log_bayes_factor"]), weights / weights[2])
    assert result.summary()["log_bayes_factor"].max() == 0
    with pytest.raises(ValueError, match="unknown models"):
        result.summary("typo")


def test_prior_odds_multiply_the_posterior_odds_only(result):
    before, after = result.summary("x"), result.with_prior([10, 1, 1, 1]).summary("x")
    odds = [t.loc["flat", "probability"] / t.loc["x", "probability"] for t in (before, after)]
    assert odds[1] == pytest.approx(10 * odds[0])
    assert after["log_bayes_factor"].equals(before["log_bayes_factor"])
    assert result.summary("x").equals(before)


def test_only_evidence_weights_are_called_probabilities(result):
    other = result.with_weights(result.weights.copy(data=[1, 1, 2, 4]))
    assert other.weight_kind == "custom"
    assert_allclose(other.summary()["weight"], [0.125, 0.125, 0.25, 0.5])
    shown = [repr(other), other._repr_html_(), other.weights.name, *other.summary()]
    assert not any("probabilit" in text for text in shown)
    assert other.with_prior(None).summary().equals(result.summary())
    tagged = result.weights.assign_attrs(weight_kind="stacking")
    assert "stacking weights" in repr(result.with_weights(tagged))
    with pytest.raises(ValueError, match="evidence"):
        result.with_weights([1, 1, 1, 1], kind="evidence")


def test_fits_are_computed_on_lookup():
    result = result_of()
    assert "x" in result.fits and "typo" not in result.fits
    assert "idata" not in vars(result.evidences["x"])
    assert result.fits["x"].log_likelihood["y"].shape == (4, 1000, 30)
    with pytest.raises(TypeError):
        result.evidences["x"] = None


def test_it_crosses_processes(result):
    assert pickle.loads(pickle.dumps(result)).summary().equals(result.summary())


def test_names_stay_text():
    result = result_of({"<script>&": Regression(), "a\x1b[31m\n": Regression()})
    assert "<script>" not in result._repr_html_()
    assert "&lt;script&gt;&amp;" in result._repr_html_()
    assert "\x1b" not in repr(result)


def test_a_long_table_is_cut():
    fit = Regression().fit(shape=(1, 2))
    text = repr(ModelAverage.from_evidences({f"m{i}": fit for i in range(50)}))
    assert "30 more models share 0.600" in text


def test_bad_fits():
    with pytest.raises(ValueError, match="'a' is NaN"):
        ModelAverage.from_evidences({"a": Regression().fit(log_evidence=np.nan)})
    with pytest.raises(TypeError, match="'a' to float"):
        ModelAverage.from_evidences({"a": 1.0})
    with pytest.raises(EvidenceError, match="same data") as caught:
        result_of({"a": Regression(), "b": Regression(y=Y + 1)})
    assert list(caught.value.fits) == ["a", "b"]
