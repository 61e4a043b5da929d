"""A target that is one of many is measured without Markov chains, where that is safe."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import integrate, stats

from pymc_bma.engine import estimate, estimate_evidence
from tests.engine.targets import bumps, with_normal_prior

pytestmark = pytest.mark.slow


@pytest.fixture
def by_chains(monkeypatch):
    """One entry for each time that Markov chains were run."""
    calls, run = [], estimate.by_chains
    monkeypatch.setattr(estimate, "by_chains", lambda *args: calls.append(1) or run(*args))
    return calls


def one_of_many(target, seed=0, tolerance=0.01):
    target = replace(target, is_one_of_many=True)
    return estimate_evidence(target, 1000, tolerance, np.random.default_rng(seed))


def test_a_skewed_posterior_gets_an_honest_error(by_chains):
    """Each coordinate is a log rate, under which no event was seen."""
    target = with_normal_prior(2, lambda x: -5 * np.exp(x).sum(axis=1), lambda x: -5 * np.exp(x))
    each = integrate.quad(lambda x: stats.norm.pdf(x) * np.exp(-5 * np.exp(x)), -10, 5)[0]
    found = [one_of_many(target, seed) for seed in range(20)]
    z = np.array([(one.log_evidence - 2 * np.log(each)) / one.mcse for one in found])
    assert not by_chains
    assert all(one.mcse <= 0.01 and not one.problems for one in found)
    assert abs(z.mean()) < 3 / np.sqrt(len(z))
    assert 0.55 < z.std() < 1.45


def test_a_second_mode_goes_to_the_chains(by_chains):
    target, truth = bumps([[-1.0, 0], [1, 0.5]], [0.2, 0.03], [0.5, 0.5])
    assert one_of_many(target).log_evidence == pytest.approx(truth, abs=0.04)
    assert by_chains


@pytest.mark.parametrize("tolerance", [0.01, 0.1])
def test_a_curved_ridge_goes_to_the_chains(by_chains, tolerance):
    def gap(x):
        return (x[:, 1] - x[:, 0] ** 2) / 0.02

    target = with_normal_prior(
        2,
        lambda x: stats.norm.logpdf(gap(x)) - np.log(0.02),
        lambda x: gap(x)[:, None] * np.c_[2 * x[:, 0], -np.ones(len(x))] / 0.02,
    )
    sd = np.hypot(1, 0.02)
    truth = np.log(
        integrate.quad(lambda x: stats.norm.pdf(x) * stats.norm.pdf(x**2, 0, sd), -9, 9)[0]
    )
    found = one_of_many(target, tolerance=tolerance)
    assert found.log_evidence == pytest.approx(truth, abs=4 * found.mcse)
    assert by_chains
