import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

from pymc_bma import load
from pymc_bma.arrays import simd
from pymc_bma.selection import fit_subsets
from pymc_bma.selection.regression import methods
from pymc_bma.selection.regression.glm import Glm
from tests.selection import oracle

ROWS = 20
FORMULAS = {
    "bernoulli": "flag ~ x0",
    "binomial": "p(hits, n) ~ x0",
    "poisson": "hits ~ x0 + offset(log(n))",
    "negativebinomial": "hits ~ x0 + offset(log(n))",
    "t": "y ~ x0",
}


def table(rows=ROWS, columns=3):
    data, rng = oracle.table(rows, columns), np.random.default_rng(1)
    n, chance = rng.integers(2, 9, rows), expit(0.7 * data.x0 - 0.4 * data.x1 - 0.6)
    flag = np.where(rng.random(rows) < chance, "yes", "no")
    return data.assign(n=n, hits=rng.binomial(n, chance), flag=flag)


def by_prior_draws(family, data, count=400_000):
    """The documented priors and SciPy's densities: the log evidence, its error, and E[beta]."""
    rng, sd = np.random.default_rng(2), data.y.std(ddof=0)
    scale, level, width = {
        "bernoulli": (2, 0, 2.5),
        "binomial": (2, 0, 2.5),
        "t": (sd, data.y.mean(), 2.5 * sd),
    }.get(family, (1, -np.log(data.n).mean(), 10))
    x, n, hits = (data.x0 - data.x0.mean()).values, data.n.values, data.hits.values
    beta = rng.normal(0, scale / x.std(), (count, 1))
    eta, (u, v) = rng.normal(level, width, (count, 1)) + beta * x, rng.normal(size=(2, count, 1))
    alpha = np.exp(1 + 2 * u)
    logs = {
        "bernoulli": lambda: stats.bernoulli.logpmf((data.flag == "yes").values, expit(eta)),
        "binomial": lambda: stats.binom.logpmf(hits, n, expit(eta)),
        "poisson": lambda: stats.poisson.logpmf(hits, n * np.exp(eta)),
        "negativebinomial": lambda: stats.nbinom.logpmf(
            hits, alpha, 1 / (1 + n * np.exp(eta) / alpha)
        ),
        "t": lambda: stats.t.logpdf(data.y.values, 10 * np.exp(v), eta, sd / 2 * np.exp(1.5 * u)),
    }[family]().sum(axis=1)
    weights = np.exp(logs - logsumexp(logs))
    return logsumexp(logs) - np.log(count), np.linalg.norm(weights), weights @ beta[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("family", FORMULAS)
def test_evidence_and_posterior_match_plain_monte_carlo(family):
    data = table()
    result = fit_subsets(FORMULAS[family], data, family=family, random_seed=0)
    expected, error, mean = by_prior_draws(family, data)
    row, beta = result.summary().loc["x0"], result.coefficients().loc["x0"]
    assert abs(row["log_evidence"] - expected) < 4 * np.hypot(error, row["log_evidence_mcse"]) < 0.2
    assert abs(beta["mean_given_inclusion"] - mean) < 0.25 * beta["sd_given_inclusion"]

    average = result.average(random_seed=1)
    (observed,), (drawn,) = (average[g].values() for g in ("observed_data", "posterior_predictive"))
    totals = drawn.sum("obs")
    assert abs(totals.mean() - observed.sum()) < 0.5 * totals.std()
    (predicted,) = result.predict(data, random_seed=2)["predictions"].values()
    assert abs(predicted.sum("obs").mean() - totals.mean()) < 0.1 * totals.std()


@pytest.mark.parametrize("family", FORMULAS)
def test_gradients_match_finite_differences(family):
    result = fit_subsets(FORMULAS[family], table(), family=family, draws=10, random_seed=0)
    glm = Glm.of(result.regression.family, 5.0, np.array([True]))
    point, steps = np.linspace(0.1, 0.4, glm.dim), 1e-6 * np.eye(glm.dim)
    expected = (sum(glm._terms(point + steps)) - sum(glm._terms(point - steps))) / 2e-6
    np.testing.assert_allclose(glm._gradient(point[None], 1.0)[2][0], expected, rtol=1e-5)


def test_a_long_binomial_likelihood_matches_scipy_in_vector_code(monkeypatch):
    monkeypatch.setattr(simd, "_NUMPY_IS_FAST", False)
    data, eta = table(1200), np.linspace(-12, 12, 2400).reshape(2, -1)
    result = fit_subsets(FORMULAS["binomial"], data, family="binomial", draws=10, random_seed=0)
    family, n, hits = result.regression.family, data.n.values, data.hits.values
    logs, slope, _ = family.expansion(eta, [])
    for found in (logs, family.log_density(eta, [])):
        np.testing.assert_allclose(found, stats.binom.logpmf(hits, n, expit(eta)), atol=1e-9)
    np.testing.assert_allclose(slope, hits - n * expit(eta), atol=1e-9)


@pytest.mark.parametrize("family", FORMULAS)
def test_units_and_cores_change_nothing(family):
    data = table()
    one, two = (
        fit_subsets(FORMULAS[family], rows, family=family, cores=cores, random_seed=1).inclusion
        for rows, cores in ((data, 1), (data.assign(x0=5e9 - 1e9 * data.x0), 2))
    )
    np.testing.assert_allclose(one, two, atol=1e-6)


@pytest.mark.slow
def test_a_biased_screen_and_a_search_are_corrected(monkeypatch):
    data, options = table(40, 6), {"family": "bernoulli", "model_prior": "uniform", "g": 4.0}
    formula = "flag ~ x0 + x1 + x2 + x3 + x4 + x5"
    every = fit_subsets(formula, data, random_seed=0, **options)
    laplace = Glm.laplace

    def biased(glm, guess):
        fit = laplace(glm, guess)
        return fit._replace(log_evidence=fit.log_evidence + 0.8 * (2 in glm.columns))

    monkeypatch.setattr(Glm, "laplace", biased)
    monkeypatch.setattr(methods, "BUDGETS", (32,))
    for method in ("enumerate", "search"):
        some = fit_subsets(formula, data, method=method, tolerance=0.04, random_seed=1, **options)
        error = np.hypot(some.inclusion_mcse, every.inclusion_mcse)
        assert (abs(some.inclusion - every.inclusion) < 4 * error).all()
        listed = some.summary()
        truth = every.summary().loc[listed.index, "probability"].sum()
        assert listed.attrs["total_probability"] == pytest.approx(truth, abs=0.08)
        assert "The others have 0." in repr(some)


@pytest.mark.slow
def test_separated_data_have_an_evidence():
    data = table().assign(flag=lambda data: data.x0 > 2)
    result = fit_subsets("flag ~ x0", data, family="bernoulli", random_seed=0)
    expected, error, _ = by_prior_draws(
        "bernoulli", data.assign(flag=np.where(data.flag, "yes", ""))
    )
    row = result.summary().loc["x0"]
    assert abs(row["log_evidence"] - expected) < 4 * np.hypot(error, row["log_evidence_mcse"])


@pytest.mark.slow
def test_save_and_load(tmp_path):
    result = fit_subsets("hits ~ x0 + x1", table(), family="negative-binomial", draws=50)
    result.save(tmp_path / "result.nc")
    loaded = load(tmp_path / "result.nc")
    assert loaded.average(random_seed=1).equals(result.average(random_seed=1))
    assert loaded.fits["x1"].equals(result.fits["x1"])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("hits ~ x0", {"family": "bernoulli"}, "0 or 1"),
        ("hits ~ x0", {"family": "binomial"}, "successes, trials"),
        ("y ~ x0", {"family": "poisson"}, "whole numbers"),
        ("flag ~ x0", {}, "family='bernoulli'"),
        ("p(hits, n) ~ x0", {}, "family='binomial'"),
        ("flag ~ x0", {"family": "bernoulli", "g": "hyper-g"}, "Gaussian family only"),
    ],
)
def test_a_response_that_does_not_suit_the_family(formula, options, message):
    with pytest.raises(ValueError, match=message):
        fit_subsets(formula, table(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [15, 50])
def test_a_zero_inflated_model_with_two_modes(seed):
    """Successes rise with x and then stop. In one case the nearest mode is 16 nats too low, and
    in the other the second has a fifth of the mass. The truth is a sum over a grid."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rng.choice([60, 200]))
    level, slope, edge = rng.uniform(-0.5, 2), rng.uniform(0, 2), rng.uniform(-1, 1)
    y = rng.binomial(5, expit(level + slope * x)) * (x < edge)
    data = pd.DataFrame({"x": x, "y": y})
    result = fit_subsets("p(y, 5) ~ x", data, family="zero_inflated_binomial", random_seed=0)

    a, b = np.meshgrid(np.arange(-5, 3, 0.1), np.arange(-5, 3, 0.1))
    base = stats.binom.pmf(y, 5, expit(a[..., None] + b[..., None] * stats.zscore(x)))
    prior = stats.norm.logpdf(a, 0, 2.5) + stats.norm.logpdf(b, 0, 2)
    logs = [
        np.log(expit(c) * base + expit(-c) * (y == 0)).sum(-1)
        + prior
        + stats.norm.logpdf(c, 0, 1.5)
        for c in np.arange(-4, 6, 0.15)
    ]
    truth = logsumexp(logs) + np.log(0.1 * 0.1 * 0.15)
    assert result.summary().loc["x", "log_evidence"] == pytest.approx(truth, abs=0.05)


def test_a_near_normal_posterior_takes_few_evaluations(monkeypatch):
    counts, terms = [], Glm._terms
    monkeypatch.setattr(Glm, "_terms", lambda glm, x: counts.append(len(x)) or terms(glm, x))
    fit_subsets("flag ~ x0 + x1", table(300), family="bernoulli", draws=100, cores=1, random_seed=0)
    assert sum(counts) < 4 * 2_000
