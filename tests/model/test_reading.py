"""What is read from a model holds still, and says on which space its density lives."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats

from pymc_bma import EvidenceError, fit

QUIET = {"cores": 1, "random_seed": 0, "progressbar": False}
X = np.linspace(-1, 1, 12)
Y = 2 * X + np.random.default_rng(0).normal(0, 0.5, 12)
SHARES = np.random.default_rng(0).dirichlet([2, 3, 4], 5)


def observing(kind, data, **arguments):
    with pm.Model() as model:
        scale = pm.HalfNormal("scale")
        kind("y", **{name: value(scale) for name, value in arguments.items()}, observed=data)
    return model


@pytest.mark.parametrize("in_a_scan", [False, True])
def test_editing_the_users_arrays_changes_no_result(in_a_scan):
    x, y = X.copy(), Y.copy()
    with pm.Model() as model:
        slope = pm.Normal("slope")
        mean = slope * x
        if in_a_scan:
            mean = pytensor.map(lambda one: one * x, slope[None], return_updates=False)[0]
        pm.Normal("y", pm.Deterministic("mean", mean), observed=y)
    result = fit({"a": model}, **QUIET)
    x += 5
    y -= 5
    tree = result.average(random_seed=0)
    means = tree["posterior"]["slope"].values[..., None] * X
    np.testing.assert_allclose(tree["posterior"]["mean"], means)
    np.testing.assert_allclose(tree["log_likelihood"]["y"], stats.norm.logpdf(Y, means))


@pytest.mark.parametrize(
    ("kind", "data", "arguments"),
    [
        (pm.ZeroSumNormal, Y - Y.mean(), {"sigma": lambda s: s}),
        (pm.Dirichlet, SHARES, {"a": lambda s: s * np.ones(3)}),
        (
            pm.Wishart,
            np.cov(SHARES.T) + np.eye(3),
            {"nu": lambda s: 4, "V": lambda s: s * np.eye(3)},
        ),
    ],
)
def test_densities_on_spaces_of_other_dimensions_are_not_compared(kind, data, arguments):
    models = [observing(kind, data, **arguments), observing(pm.Normal, data, sigma=lambda s: s)]
    with pytest.raises(EvidenceError, match="probabilit"):
        fit(dict(zip("ab", models)), **QUIET)


def test_a_hand_written_density_of_shares_ties_with_the_dirichlet():
    def logp(value, a):
        return pm.logp(pm.Dirichlet.dist(a), value)

    with pm.Model() as by_hand:
        a = pm.HalfNormal("scale") * np.ones(3)
        pm.CustomDist("y", a, logp=logp, signature="(n)->(n)", observed=SHARES)
    built_in = observing(pm.Dirichlet, SHARES, a=lambda s: s * np.ones(3))
    result = fit({"by_hand": by_hand, "built_in": built_in}, normalized=["y"], **QUIET)
    np.testing.assert_allclose(result.weights, 0.5, atol=0.01)


def test_residuals_from_different_theories_explain_the_same_data():
    theories = {"steep": 2.2 * X, "bent": pd.Series(2 * X + 0.2 * X**2)}
    models = {name: pm.Model() for name in theories}
    for name, model in models.items():
        with model:
            pm.Normal("y", pm.Normal("bias"), 0.5, observed=Y - theories[name])
    undo = {name: lambda rest, theory=theory: rest + theory for name, theory in theories.items()}
    result = fit(models, transformed=undo, **QUIET)
    for name, theory in theories.items():
        exact = stats.multivariate_normal(theory, 1 + np.eye(12) / 4).logpdf(Y)
        assert result.evidences[name].log_evidence == pytest.approx(exact, abs=0.03)
    np.testing.assert_allclose(result.average(random_seed=0)["observed_data"]["y"], Y)


def test_a_link_that_leaves_the_support_is_named():
    model = bmb.Model("y ~ x", pd.DataFrame({"x": X, "y": np.exp(Y)}), "gamma")
    with pytest.raises(EvidenceError, match=r"inverse link .*link='log'"):
        fit({"a": model}, **QUIET)
