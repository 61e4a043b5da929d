from dataclasses import replace

import numpy as np
import pymc as pm
from numpy.testing import assert_allclose
from scipy import stats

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
