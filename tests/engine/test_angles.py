import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_bma as bma
from pymc_bma.engine import estimate
from pymc_bma.engine.angles import Wrapping


def orbit(upper=2 * np.pi):
    """The data fix the sum of two angles, and say little of either, as for a nearly round orbit."""
    with pm.Model() as model:
        a, b = pm.Uniform("a", 0, upper), pm.Uniform("b", 0, upper)
        pm.Potential("y", 3000 * (pm.math.cos(a + b - 1) - 1) + pm.math.cos(a))
    return model


@pytest.fixture
def periodic(monkeypatch):
    found, wrap = [], estimate.with_angles

    def spy(target):
        target, wrapping = wrap(target)
        found.extend(target.periodic)
        return target, wrapping

    monkeypatch.setattr(estimate, "with_angles", spy)
    return found


def fit(model):
    return bma.sample_evidence(
        model, potentials={"y": "likelihood"}, random_seed=1, progressbar=False
    )


@pytest.mark.slow
def test_a_ridge_of_two_angles_runs_across_their_bounds(periodic):
    found = fit(orbit())
    assert periodic == [0, 1] and found.reliable
    assert found.log_evidence == pytest.approx(np.log(special.i0e(3000) * special.i0(1)), abs=0.03)
    a = found.stored["posterior"]["a"].values
    assert 0 <= a.min() < 0.05 and 2 * np.pi - 0.05 < a.max() <= 2 * np.pi
    assert np.cos(a).mean() == pytest.approx(special.i1(1) / special.i0(1), abs=0.06)


@pytest.mark.slow
def test_part_of_a_turn_is_no_angle(periodic):
    assert fit(orbit(3.0)).reliable and not periodic


def test_wrapping_keeps_the_mass_and_the_gradient():
    u = np.linspace(-3, 3, 7)[:, None]
    wrapping, step = Wrapping(np.array([0])), 1e-6
    (x, log_jacobian, pullback), (x2, log_jacobian2, _) = map(wrapping.inverse, (u, u + step))
    assert wrapping.forward(x) == pytest.approx(u)
    assert np.exp(log_jacobian) == pytest.approx((x2 - x)[:, 0] / step, rel=1e-4)
    change = 3 * (x2 - x)[:, 0] + log_jacobian2 - log_jacobian
    assert pullback(np.full(u.shape, 3.0))[:, 0] == pytest.approx(change / step, rel=1e-4)
