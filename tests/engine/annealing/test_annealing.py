"""Annealing both ways, on targets of many dimensions whose integrals are products of known ones."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from pymc_bma.engine import estimate_evidence
from pymc_bma.engine.annealing.hamiltonian import States
from pymc_bma.engine.annealing.paths import pilot
from pymc_bma.engine.annealing.reference import fit_whitening
from pymc_bma.engine.bridge import diagnostics
from pymc_bma.engine.bridge.estimator import bridge
from pymc_bma.engine.bridge.production import measure
from pymc_bma.engine.budget import Budget
from pymc_bma.engine.context import Context
from pymc_bma.engine.region import Assignment
from tests.engine.targets import bumps, with_normal_prior

GRID = np.arange(-12, 12, 0.002)


def run(target, tolerance=0.05):
    return estimate_evidence(target, 2000, tolerance, np.random.default_rng(0))


def skewed(dim):
    """Poisson counts of zero, at rates `exp(3 * x)` along rotated axes."""
    rotation = stats.ortho_group.rvs(dim, random_state=0)

    def slope(x):
        return -3 * np.exp(3 * x @ rotation) @ rotation.T

    target = with_normal_prior(dim, lambda x: -np.exp(3 * x @ rotation).sum(axis=1), slope)
    mass = stats.norm.pdf(GRID) * np.exp(-np.exp(3 * GRID)) * 0.002
    return target, dim * np.log(mass.sum()), rotation, mass / mass.sum()


@pytest.mark.slow
def test_a_skewed_posterior_has_its_evidence_and_its_draws():
    target, truth, rotation, marginal = skewed(80)
    result = run(target)
    assert not result.problems and result.mcse <= 0.05
    assert result.log_evidence == pytest.approx(truth, abs=3 * result.mcse)
    values = result.draws @ rotation
    assert values.mean() == pytest.approx(marginal @ GRID, abs=0.01)
    assert np.mean(values**2) == pytest.approx(marginal @ GRID**2, rel=0.02)


@pytest.mark.slow
def test_thousands_of_coordinates_are_measured():
    target = with_normal_prior(2000, lambda x: -x[:, 0], lambda x: -np.eye(1, 2000) + 0 * x)
    result = estimate_evidence(
        replace(target, conditioners=np.arange(2)), 500, 0.05, np.random.default_rng(0)
    )
    assert not result.problems
    assert result.log_evidence == pytest.approx(0.5, abs=3 * result.mcse + 1e-6)


@pytest.mark.slow
def test_an_impatient_fit_settles_for_the_coarse_tolerance():
    target, truth, *_ = skewed(40)
    result = run(replace(target, patience=1e8), 0.01)
    assert not result.problems and 0.02 < result.mcse <= 0.05
    assert result.log_evidence == pytest.approx(truth, abs=3 * result.mcse)


@pytest.mark.slow
def test_two_modes_of_many_dimensions_are_both_counted():
    """The second mode's mass is known only once it has been measured on its own."""
    target, truth = bumps([[-0.5] * 40, [0.6] * 40], [0.3, 0.25], [0.5, 0.5])
    result = run(target)
    assert not result.problems
    assert result.log_evidence == pytest.approx(truth, abs=max(3 * result.mcse, 0.02))


@given(st.integers(2, 30), st.integers(0, 99))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_the_reference_is_exact_for_a_normal_posterior(dim, seed):
    rng = np.random.default_rng(seed)
    root = stats.ortho_group.rvs(dim, random_state=rng) * np.geomspace(0.01, 100, dim)
    z = rng.normal(size=(10, 32, dim))
    fit = fit_whitening(3 + z @ root.T, -z @ np.linalg.inv(root), rng)
    whitened = fit.forward(3 + np.r_[np.zeros((1, dim)), root.T])
    assert whitened[0] == pytest.approx(0, abs=0.05)
    assert np.linalg.svd(whitened[1:] - whitened[0])[1] == pytest.approx(1, abs=0.08)


def test_chains_that_miss_mass_disagree_with_the_paths_from_the_reference():
    rng = np.random.default_rng(0)
    backward, forward = rng.normal(0.5, 1, (40, 32)), rng.normal(-0.5, 1, 1280)
    assert not diagnostics.directions_disagree(bridge(backward, forward), forward)
    forward += np.where(rng.random(1280) < 0.05, special.logit(0.97), 0)
    assert diagnostics.directions_disagree(bridge(backward, forward), forward)


def two_skewed_modes(dim, gap):
    """A mixture of two products of log-gamma densities, whose likelihood is that over the prior."""
    is_apart, shares = np.arange(dim) < 10, np.log([[0.3], [0.7]])
    scales = np.where(is_apart, [[[-3.0]], [[2.5]]], 3.0)

    def parts(x):
        z = scales * x - 3 * gap * is_apart
        return z, shares + (2 * z - np.exp(z) + np.log(abs(scales))).sum(axis=2)

    def slope(x):
        z, logs = parts(x)
        return x + (special.softmax(logs, axis=0)[..., None] * scales * (2 - np.exp(z))).sum(axis=0)

    def log_likelihood(x):
        return special.logsumexp(parts(x)[1], axis=0) - stats.norm.logpdf(x).sum(axis=1)

    return with_normal_prior(dim, log_likelihood, slope)


@pytest.mark.slow
def test_each_of_two_skewed_modes_gets_its_own_reference():
    result = run(two_skewed_modes(150, 1.0))
    assert not result.problems
    assert result.log_evidence == pytest.approx(0, abs=3 * result.mcse)
    assert np.mean(result.draws[:, :10].mean(axis=1) > 0) == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize(("negligible", "batches"), [(-np.inf, 2), (5.0, 1)])
def test_mass_that_cannot_matter_is_not_measured_further(negligible, batches):
    rng, sizes, budget = np.random.default_rng(0), [], Budget(1e6)

    def weigh(sweeps):
        sizes.append(sweeps)
        budget.charge(sweeps)
        return rng.normal(1, 2**0.5, (sweeps, 32)), rng.normal(-1, 2**0.5, 32 * sweeps)

    assignment = Assignment(100, 0.04, rng, Context(), budget, negligible=negligible)
    found = measure(weigh, 8, budget, assignment).bridge
    assert min(len(sizes), 2) == batches
    assert found.log_evidence == pytest.approx(0, abs=3 * found.mcse)


def test_a_few_stuck_paths_do_not_lengthen_the_schedule():
    """One start in 64 lies in a spike, which a short path cannot leave."""

    def spike(x):
        return 200 * np.exp(-1e8 * np.square(x - 5).sum(axis=1))

    target = with_normal_prior(2, lambda x: x[:, 0] + spike(x), lambda x: np.eye(1, 2) + 0 * x)
    rng = np.random.default_rng(0)
    states = States.at(target, np.r_[[[5.0, 5.0]], rng.normal([1, 0], 1, (63, 2))])
    assert pilot(target, states, 1.0, 4, rng)[1] < 1
