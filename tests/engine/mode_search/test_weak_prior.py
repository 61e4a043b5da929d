"""Data far from the prior's mean, with lags or periods that show only once the mean is fitted."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_bma as bma
from pymc_bma.engine.mode_search import weak_prior
from pymc_bma.marginalize import estimate
from tests.cases.everyday import black_box, noise, wave
from tests.cases.quadrature import Prior, curve, integers

pytestmark = pytest.mark.slow

NOISE = noise(pm.HalfCauchy, 1, low=0.15, high=50, points=200)
ROWS = np.arange(150)


def lagged(rng, count, longest, **options):
    """The truth is from the true lags alone: any other fits worse by a hundred nats or more."""
    x, lags = rng.normal(size=(count, len(ROWS) + longest)), rng.integers(longest, size=count)

    def basis(as_array, lags):
        return [1.0, *(as_array(own)[ROWS + lag] for own, lag in zip(x, lags))]

    slopes = rng.choice([-1, 1], count) * rng.uniform(1.5, 2, count)
    y = rng.normal(31 + slopes @ basis(np.asarray, lags)[1:], 0.3)
    priors = [integers(0, longest - 1)] * count
    model = curve(y, lambda _, *lags: basis(pt.as_tensor, lags), 1, NOISE, *priors, **options).model
    known = curve(y, lambda _: basis(np.asarray, lags), 1, NOISE)
    return model, known.truth() - count * np.log(longest)


def three_periods(rng):
    """The truth is by quadrature about one of the six orders of the periods."""
    z, t = rng.normal(size=(10, len(ROWS))), np.sort(rng.uniform(0, 90, len(ROWS)))
    periods = (4.1, 7.3, 13.7)
    signal = sum(2.3 * np.sin(2 * np.pi * t / period + 1) for period in periods)
    y = rng.normal(31 + rng.normal(0, 0.3, 10) @ z + signal, 0.3)
    near = [Prior(pm.Uniform, (1, 50), p + p**2 * np.linspace(-8e-4, 8e-4, 21)) for p in periods]

    def basis(xp, *periods):
        return [1.0, *z, *(one for period in periods for one in wave(t)(xp, period))]

    case = curve(y, basis, 1, NOISE, *near)
    return case.model, case.truth() + np.log(6)


CASES = {
    "one lag of 300": lambda rng: lagged(rng, 1, 300),
    "in a black box": lambda rng: lagged(rng, 1, 300, through=black_box),
    "six lags, with the slopes integrated out": lambda rng: lagged(rng, 6, 40),
    "three periods": three_periods,
}


@pytest.mark.parametrize("name", CASES)
def test_the_mode_on_the_side_of_the_data_is_found(name):
    model, truth = CASES[name](np.random.default_rng(0))
    fit = bma.sample_evidence(model, random_seed=1, cores=1, progressbar=False)
    assert fit.reliable
    assert fit.log_evidence == pytest.approx(truth, abs=max(0.05, 3 * fit.mcse))


def test_more_than_a_few_lags_are_swept_too(monkeypatch):
    monkeypatch.setattr(weak_prior, "_FEW_INTEGERS", 0)  # Ten lags would take a minute.
    test_the_mode_on_the_side_of_the_data_is_found("six lags, with the slopes integrated out")


def test_a_search_cut_short_on_the_side_of_the_data_is_reported(monkeypatch):
    """A small budget stands in for thousands of rows."""
    monkeypatch.setattr(estimate, "total_budget", lambda *_: 4e9)
    model, _ = three_periods(np.random.default_rng(0))
    fit = bma.sample_evidence(model, random_seed=1, cores=1, progressbar=False)
    assert not fit.reliable
    assert "the prior conflicts with the data" in str(fit.problems)
