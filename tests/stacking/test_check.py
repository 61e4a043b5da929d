from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import pymc_bma as bma
from tests.lines import QUIET, arms, covariance, fit, polynomial, vee


def test_it_is_quiet_with_the_true_model_and_its_pit_is_exact():
    rng = np.random.default_rng(0)
    x = rng.normal(size=80)
    y = 1 + 2 * x + rng.normal(size=80)
    result = fit({"flat": polynomial(x, y, 0), "line": polynomial(x, y, 1)})
    check = bma.check_averaging(result, **QUIET)
    assert check.passed
    assert "Nothing speaks" in repr(check)
    precision = np.linalg.inv(covariance(x, 1))
    assert_allclose(
        check.pit["y"], stats.norm.cdf(precision @ y / np.diag(precision) ** 0.5), atol=0.035
    )


def test_it_speaks_when_each_model_is_half_right():
    check = bma.check_averaging(fit(arms(*vee(np.random.default_rng(0), 100))), **QUIET)
    assert check.failed["calibration"] and check.failed["stacking"]
    assert "'x'" in check.advice and "hierarchical_stacking" in check.advice
    assert "stacking_weights" in replace(check, drift_p=1).advice
    assert "another likelihood" in replace(check, drift_p=1, gain=0).advice


def test_confidence_that_rests_on_chance_is_unstable():
    x = np.linspace(-2, 2, 60)
    check = bma.check_averaging(fit(arms(x, abs(x) + 0.01 * x)), **QUIET)
    assert check.probabilities.max() > 0.99
    assert abs(check.stability - 0.5) < 0.1
    assert check.failed["stability"]


def test_counts_are_calibrated():
    with pm.Model() as model:
        pm.Poisson(
            "y", pm.Exponential("rate", 1), observed=np.random.default_rng(0).poisson(0.5, 300)
        )
    assert bma.check_averaging(fit([model]), **QUIET).passed


@pytest.mark.parametrize("labels", [pd.date_range, pd.period_range])
@pytest.mark.parametrize("correlation", [0, 0.5])
def test_errors_that_are_alike_on_neighbouring_dates_are_drift(labels, correlation):
    rng = np.random.default_rng(0)
    y = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=150))
    order, days = rng.permutation(150), labels("2020-01-01", periods=150, freq="D")
    check = bma.check_averaging(fit([polynomial(np.ones(150), y[order], 0, days[order])]), **QUIET)
    assert (check.drift_p < 1e-4) if correlation else check.passed
    assert ("autocorrelated" in check.advice) == bool(correlation)
    assert bma.plot_check(check).get_viz("figure").axes[1].get_xlabel() == "obs"


def test_rows_that_are_sorted_by_the_response_are_no_drift():
    rng = np.random.default_rng(0)
    x, y = rng.integers(12, size=300) / 10, np.sort(rng.normal(size=300))
    assert bma.check_averaging(fit([polynomial(x, y, 0)]), **QUIET).passed


def test_too_few_groups_are_refused_before_any_refit():
    result = fit([polynomial(np.arange(12.0), np.arange(12.0), 0)])
    with pytest.raises(ValueError, match="needs 10 groups, and there are 3"):
        bma.check_averaging(result, leave_out=np.arange(12) // 4, max_refits=0, **QUIET)
