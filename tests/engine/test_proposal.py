"""A proposal must be normalised and match its own draws, and a bijector must keep the integral."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pymc_bma.engine import Level
from pymc_bma.engine.bridge.chains import advance
from pymc_bma.engine.bridge.estimator import bridge
from pymc_bma.engine.context import Context
from pymc_bma.engine.mixture import fit_mixture
from pymc_bma.engine.moments import covariance_root
from pymc_bma.engine.proposal import Proposal
from pymc_bma.engine.reparam.bijector import transformed
from pymc_bma.engine.reparam.centring import LocScale
from pymc_bma.engine.reparam.likelihood_informed import Rotated, Untransformed
from pymc_bma.engine.reparam.transport_map import fit_transport_map
from tests.engine.targets import with_normal_prior

seeded = settings(max_examples=10, deadline=None, derandomize=True)
seeds = st.integers(0, 10**6)


def bent_funnel(rng, count):
    z = rng.normal(size=(count, 4))
    second = z[:, 0] ** 2 + np.exp(z[:, 0] / 2) * z[:, 1]
    return np.column_stack([z[:, 0], second, np.exp(z[:, 1] / 2) * z[:, 2], np.exp(z[:, 3])])


def non_centred():
    def prior(x):
        return np.tile(x[:, :1] ** 2, 2), np.tile(x[:, 1:2] / 9, 2)

    def pull(x, by_location, by_scale):
        parts = [2 * x[:, 0] * by_location.sum(axis=1), by_scale.sum(axis=1) / 9]
        return [np.column_stack([*parts, 0 * x[:, 2:]])]

    return LocScale([Level(np.array([2, 3]), prior, pull)])


BIJECTORS = {
    "warp": lambda x: fit_transport_map(x, with_normal_prior(4, None)),
    "splines": lambda x: fit_transport_map(x, with_normal_prior(4, None), splines=True),
    "rescaled": lambda x: non_centred(),
    "rotated": lambda x: Rotated(np.array([0, 2, 3]), x[1], x[2:5, :3]),
    "untransformed": lambda x: Untransformed(np.array([0]), np.array([2])),
}


@pytest.mark.parametrize("kind", BIJECTORS)
@seeded
@given(seeds)
def test_bijectors_invert_and_differentiate(kind, seed):
    rng = np.random.default_rng(seed)
    x = bent_funnel(rng, 2000)
    bijector = BIJECTORS[kind](x)
    u = bijector.forward(x[:1])
    restored, log_jacobian, pullback = bijector.inverse(u)
    np.testing.assert_allclose(restored, x[:1], atol=1e-9)

    above, below = (bijector.inverse(u + step * np.eye(4)) for step in (1e-6, -1e-6))
    jacobian = (above[0] - below[0]) / 2e-6
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobian)[1], atol=1e-5)
    gradient = rng.normal(size=(1, 4))
    expected = jacobian @ gradient[0] + (above[1] - below[1]) / 2e-6
    np.testing.assert_allclose(pullback(gradient)[0], expected, rtol=1e-4, atol=1e-5)


def test_a_warp_straightens_a_bent_funnel():
    x = bent_funnel(np.random.default_rng(1), 5000)
    u = fit_transport_map(x, with_normal_prior(4, None)).forward(x)
    assert stats.kurtosis(x)[1:].min() > 3
    assert np.abs(stats.kurtosis(u)).max() < 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_chain_at_which_the_transport_map_overflows_restarts():
    rng = np.random.default_rng(1)
    x, target = bent_funnel(rng, 2000), with_normal_prior(4, lambda x: np.zeros(len(x)))
    transport = fit_transport_map(x, target)
    mixture = fit_mixture(transport.forward(x), target.discrete, 1, rng)
    x[0, 0] = -1e4
    assert not np.isfinite(transport.forward(x[:1])).all()
    proposal = Proposal(transformed(target, transport), mixture, transport)
    trace = advance(proposal, x[:50], 0.5, 3, 3, rng, Context())
    assert np.isfinite(trace.x).all() and np.isfinite(trace.log_weights).all()


@seeded
@given(seeds, st.integers(1, 4))
def test_a_mixture_draws_from_its_own_normalised_density(seed, components):
    rng = np.random.default_rng(seed)
    level = rng.binomial(2, 0.4, 600)
    x = np.column_stack([rng.normal(level, 1), level + rng.uniform(-0.5, 0.5, 600)])
    mixture = fit_mixture(x, np.array([1]), components, rng)
    drawn = mixture.draw(rng, 40_000)
    known = stats.norm.logpdf(drawn[:, 0], 1, 0.8) + stats.binom.logpmf(
        np.rint(drawn[:, 1]), 2, 0.5
    )
    weights = np.exp(known - mixture.log_density(drawn))
    assert weights.mean() == pytest.approx(1, abs=4.5 * stats.sem(weights))


@seeded
@given(seeds)
def test_gradients_give_a_gaussian_its_covariance_from_few_points(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(5, 5)) * np.logspace(-6, 6, 5)[:, None]
    z = rng.normal(size=(40, 5))
    estimate = np.linalg.solve(root, covariance_root(z @ root.T, -np.linalg.solve(root.T, z.T).T))
    np.testing.assert_allclose(estimate @ estimate.T, np.eye(5), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [0.0, 0.9])
def test_the_error_of_a_bridge_is_honest_for_correlated_chains(memory):
    rng = np.random.default_rng(2)

    def log_weights(x):
        return 7 + stats.norm.logpdf(x) - stats.norm.logpdf(x, 1, 1.5)

    scores = []
    for _ in range(300):
        states = rng.normal(size=(10, 96))
        for sweep in range(1, 10):
            states[sweep] = memory * states[sweep - 1] + np.sqrt(1 - memory**2) * states[sweep]
        result = bridge(log_weights(states), log_weights(rng.normal(1, 1.5, 1000)))
        scores.append((result.log_evidence - 7) / result.mcse)
    assert abs(np.mean(scores)) < 0.25
    assert 0.85 < np.std(scores) < 1.15


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("gap", [10, 1e18])
def test_a_hopeless_bridge_says_so(gap):
    rng = np.random.default_rng(0)
    result = bridge(1e4 * rng.normal(size=(8, 100)), np.r_[-gap, np.full(499, -1e18)])
    assert result.overlap < 2
