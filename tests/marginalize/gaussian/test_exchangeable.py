"""Factor scores, whose integral is a multivariate normal density that SciPy can compute."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pymc_bma as bma
from benchmarks.model_parts import generate
from pymc_bma import fitting

Y = np.random.default_rng(0).normal(size=(60, 5))


def reduced_target(model, monkeypatch):
    found, job_for = [], fitting.job_for

    def spy(problem, *rest):
        found.append(problem.reduced.target)
        job_for(problem, *rest)
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "job_for", spy)
    with pytest.raises(KeyboardInterrupt):
        bma.sample_evidence(model, progressbar=False)
    return found[0]


@pytest.mark.parametrize("factors", [1, 3])
@pytest.mark.parametrize("hidden", [0, 25])
def test_the_marginal_density_and_its_gradient(factors, hidden, monkeypatch):
    """The first `hidden` people did not answer the last item, so they have another precision."""
    seen = np.ones(Y.shape, bool)
    seen[:hidden, -1] = False
    with pm.Model() as model:
        loadings = pm.StudentT("loadings", 5, shape=(factors, 5))
        noise = pm.LogNormal("noise", shape=5)
        mean = pm.Normal("scores", shape=(60, factors)) @ loadings
        pm.Normal("y", mean[seen], noise[seen.nonzero()[1]], observed=Y[seen])
    target = reduced_target(model, monkeypatch)

    def by_scipy(x):
        loadings = x[:-5].reshape(factors, 5)
        covariance = loadings.T @ loadings + np.diag(np.exp(2 * x[-5:]))
        first = stats.multivariate_normal(cov=covariance[:4, :4]).logpdf(Y[:hidden, :4]).sum()
        return first + stats.multivariate_normal(cov=covariance).logpdf(Y[hidden:]).sum()

    x = np.random.default_rng(1).normal(0, 0.7, (3, target.dim))
    x[2, -5] = -12  # Here the terms cancel, unless they are computed from residuals.
    assert target.at(x).log_likelihood == pytest.approx([by_scipy(one) for one in x], abs=1e-3)
    _, logs, slopes = target.gradient(x, 1.0)
    assert logs == pytest.approx(target.at(x).log_likelihood)
    steps = 1e-6 * np.eye(target.dim)
    differences = [(by_scipy(x[0] + step) - by_scipy(x[0] - step)) / 2e-6 for step in steps]
    assert slopes[0] - target.gradient(x, 0.0)[2][0] == pytest.approx(differences, abs=1e-4)


def one_factor(y, is_spare, count=2_000_000):
    """The log evidence of four items, by importance sampling of each one's (loading, noise).

    In polar coordinates, the radius is the item's sd, and the correlations depend on the angles.
    """
    rng, squares = np.random.default_rng(0), y.T @ y

    def log_density(x):
        angle, radius = x[..., :4], np.exp(x[..., 4:])
        loading, noise = radius * np.sin(angle), radius * np.cos(angle)
        pull, gain = loading / noise**2, 1 + np.sum((loading / noise) ** 2, axis=-1)
        misfit = noise**-2 @ squares.diagonal() - np.vecdot(pull @ squares, pull) / gain
        volume = np.log(2 * np.pi * noise**2).sum(axis=-1) + np.log(gain)
        prior = np.sum(np.log(radius**2 / np.pi) - radius**2 / 2, axis=-1)
        return prior - (misfit + len(y) * volume) / 2

    if is_spare:
        radii = stats.norm(np.log(y.std(axis=0)), 0.07)
        x = np.c_[rng.uniform(-np.pi / 2, np.pi / 2, (count, 4)), radii.rvs((count, 4), rng)]
        proposal = radii.logpdf(x[:, 4:]).sum(axis=1) - 4 * np.log(np.pi)
    else:
        mean, covariance = np.r_[np.sign(squares[0]), np.log(y.std(axis=0))], 0.01 * np.eye(8)
        for _ in range(4):
            x = (near := stats.multivariate_t(mean, covariance, 10)).rvs(count // 20, rng)
            proposal = near.logpdf(x) - np.log(2)  # The mode has a mirror image.
            weights = special.softmax(log_density(x) - proposal)
            mean, covariance = weights @ x, np.cov(x.T, aweights=weights)
    inside = np.abs(x[:, :4]).max(axis=1) < np.pi / 2 - 1e-4
    return special.logsumexp(log_density(x[inside]) - proposal[inside]) - np.log(len(x))


@pytest.mark.slow
def test_a_spare_factor_has_an_error_that_covers_its_long_tails():
    """Without an allowance for the tails, this fit is five of its errors too low."""
    model = list(generate(1008)[1].values())[1]
    y = model.rvs_to_values[model["y"]].eval()
    truth = sum(one_factor(items, not k) for k, items in enumerate(np.split(y, 3, axis=1)))
    fit = bma.sample_evidence(model, random_seed=1, cores=1, progressbar=False)
    assert fit.reliable and fit.log_evidence == pytest.approx(truth, abs=3 * fit.mcse)
