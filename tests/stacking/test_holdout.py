import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_bma as bma
from tests.lines import QUIET, fit, log_evidence, polynomial


def assert_within_errors(weights, exact):
    assert np.all(abs(weights["log_density"] - exact) < 4 * weights["log_density_mcse"])
    assert weights["log_density_mcse"].max() < 0.03


@pytest.mark.slow
def test_weights_are_the_prior_times_the_joint_density_of_the_new_rows():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-1, 1, 15), rng.uniform(1, 3, 60)]
    y = 0.5 * x + rng.normal(size=75)
    result = fit([polynomial(x[:15], y[:15], d) for d in range(3)], model_prior=[3, 2, 1])
    exact = np.array([log_evidence(x, y, d) - log_evidence(x[:15], y[:15], d) for d in range(3)])
    weights = bma.holdout_weights(result, {"x": x[15:], "y": y[15:]}, **QUIET)
    assert_within_errors(weights, exact)
    assert_allclose(weights, special.softmax(exact + np.log([3, 2, 1])), atol=0.01)
    assert result.with_weights(weights).weight_kind == "held-out"
    frame = pd.DataFrame({"y": y[15:], "note": "extra", "x": x[15:]})
    assert weights.identical(bma.holdout_weights(result, frame, **QUIET))
    with pytest.raises(ValueError, match="'y'"):
        bma.holdout_weights(result, {"x": x[15:]})


@pytest.mark.slow
def test_one_row_is_measured_more_precisely_than_an_evidence():
    rng = np.random.default_rng(3)
    x = rng.normal(size=1001)
    y = 0.5 * x + rng.normal(size=1001)
    result = fit([polynomial(x[:1000], y[:1000], d) for d in range(3)])
    exact = [log_evidence(x, y, d) - log_evidence(x[:1000], y[:1000], d) for d in range(3)]
    weights = bma.holdout_weights(result, {"x": x[1000:], "y": y[1000:]}, **QUIET)
    assert_within_errors(weights, exact)
    assert np.all(weights["log_density_mcse"].values < result.mcse)


def test_held_out_rows_may_hand_the_mass_to_another_mode():
    y = 25 + np.random.default_rng(0).normal(0, 0.5, 100)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.HalfCauchy("sigma", 1), observed=y[:60])

    def exact(y):
        u = np.arange(-5, 9, 0.005)
        values, axes = np.linalg.eigh(np.ones((len(y), len(y))))
        sd = np.sqrt(values.clip(0) + np.exp(2 * u)[:, None])
        logs = stats.norm.logpdf(axes.T @ y, 0, sd).sum(axis=1)
        return special.logsumexp(logs + stats.halfcauchy.logpdf(np.exp(u)) + u)

    weights = bma.holdout_weights(fit([model]), {"y": y[60:]}, **QUIET)
    assert_within_errors(weights, exact(y) - exact(y[:60]))


def test_a_transformed_response_under_another_name_ties_with_the_direct_model():
    y = np.random.default_rng(1).lognormal(size=12)
    with pm.Model() as direct:
        pm.LogNormal("y", pm.Normal("mu"), 1, observed=y[:8])
    with pm.Model() as logged:
        pm.Normal("log_y", pm.Normal("mu"), 1, observed=np.log(y[:8]))
    result = fit({"direct": direct, "logged": logged}, transformed={"logged": "log"})
    z = np.log(y)
    exact = log_evidence(z, z, 0) - log_evidence(z[:8], z[:8], 0) - z[8:].sum()
    assert_within_errors(bma.holdout_weights(result, {"y": y[8:]}, **QUIET), exact)


def test_new_groups_are_integrated_out():
    group = np.repeat(np.arange(6), 3)
    y = np.random.default_rng(2).normal(group % 2)
    with pm.Model() as model:
        mu = pm.Normal("mu") + pm.Normal("u", shape=4)[pm.Data("group", group[:12])]
        pm.Normal("y", mu, 1, observed=y[:12])
    cov = 1 + (group[:, None] == group) + np.eye(18)
    logs = [stats.multivariate_normal(cov=cov[:n, :n]).logpdf(y[:n]) for n in (12, 18)]
    result, new = fit([model]), {"group": group[12:], "y": y[12:]}
    weights = bma.holdout_weights(result, new, new_groups="draw", **QUIET)
    assert_within_errors(weights, logs[1] - logs[0])
    with pytest.raises(ValueError, match="new_groups"):
        bma.holdout_weights(result, new)


@pytest.mark.slow
def test_censored_rows_are_held_out_under_a_changed_noise():
    with pm.Model() as model:
        noisy = pm.Normal.dist(pm.Normal("mu"), pm.Data("sd", 1.0))
        pm.Censored("y", noisy, None, 2.0, observed=[0.3, 2.0, 1.1])
    options = {"cores": 1, "progressbar": False, "random_seed": 1}
    result = bma.fit({"one": model}, **options)
    found = bma.holdout_weights(result, {"y": [2.0, -1.0], "sd": 3.0}, **options)
    mu = np.linspace(-8, 8, 4001)
    posterior = stats.norm.pdf([[0], [0.3], [1.1]], mu).prod(axis=0) * stats.norm.sf(2, mu)
    exact = np.average(stats.norm.sf(2, mu, 3) * stats.norm.pdf(-1, mu, 3), weights=posterior)
    assert found["log_density"].item() == pytest.approx(np.log(exact), abs=0.04)
