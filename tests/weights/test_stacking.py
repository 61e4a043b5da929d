import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pymc_bma.weights import stacking


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 10**6), st.integers(1, 7), st.sampled_from([0.01, 1, 30, 3000]))
def test_stacking_meets_the_conditions_for_a_maximum(seed, models, spread):
    logs = np.random.default_rng(seed).normal(-1000, spread, (models, 40))
    weights = stacking.stack(logs)
    slope = np.exp(logs - stacking.mixture_score(logs, weights)).mean(axis=1)
    assert slope.max() < 1 + 1e-5
    assert_allclose(weights.sum(), 1)


def test_models_that_never_overlap_get_their_shares_of_the_points():
    logs = np.where([[1, 1, 1, 0], [0, 0, 0, 1]], 0, -1e4)
    assert_allclose(stacking.stack(logs), [0.75, 0.25], atol=1e-6)


def test_copies_share_their_weight():
    logs = np.random.default_rng(0).normal(size=(2, 40))
    first, second = stacking.stack(logs)
    assert_allclose(stacking.stack(logs[[0, 1, 0]]), [first / 2, second, first / 2], atol=1e-5)
