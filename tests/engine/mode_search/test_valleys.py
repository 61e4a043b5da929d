import numpy as np
import pytest

from pymc_bma.engine.mode_search.valleys import has_valley, share_a_ridge
from tests.engine.targets import with_normal_prior


@pytest.mark.parametrize("barrier", [0, 12])
def test_a_bent_ridge_is_followed_unless_a_barrier_crosses_it(barrier):
    """The ridge is the curve `a * b = 1`, as for a factor's scores and its loading."""

    def log_likelihood(x):
        a, b = x.T
        return -1e4 * (a * b - 1) ** 2 - barrier * np.exp(-20 * (a - 1.2) ** 2) + (a**2 + b**2) / 2

    target = with_normal_prior(2, log_likelihood)
    point, ends = np.array([0.2, 5.0]), np.array([[4.0, 0.25]])
    assert has_valley(target, point, ends)
    assert share_a_ridge(target, point, ends) == (not barrier)
