"""The bijectors that bring a posterior close enough to its normal reference for short paths."""

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import pymc_bma as bma
from pymc_bma.engine import attempts, estimate_evidence
from pymc_bma.engine.annealing import sampling
from pymc_bma.engine.annealing.skewing import Skewing
from pymc_bma.engine.reparam.likelihood_informed import Untransformed
from pymc_bma.target import marginalization
from tests.cases.collinear import positive_effects
from tests.cases.large import MODELS, TRUTHS
from tests.engine.targets import with_normal_prior


@pytest.fixture
def misfits(monkeypatch):
    """The variance of the log ratio between posterior and reference, which sets a path's length."""
    found, schedule = [], sampling._schedule

    def spy(target, trace, *rest):
        found.append(trace.states.log_ratio.var())
        return schedule(target, trace, *rest)

    monkeypatch.setattr(sampling, "_schedule", spy)
    return found


@given(st.floats(-0.8, 0.8), st.floats(0.01, 100))
@settings(max_examples=25, deadline=None, derandomize=True)
def test_skewing_is_a_bijector_with_its_jacobian_and_gradient(skew, scale):
    skewing = Skewing(np.array([0]), *np.array([[1.0], [scale], [skew]]))
    u, step = np.linspace(-8, 8, 17)[:, None], 1e-6
    (x, log_jacobian, pullback), (x2, log_jacobian2, _) = map(skewing.inverse, (u, u + step))
    assert skewing.forward(x) == pytest.approx(u, abs=1e-9)
    assert np.exp(log_jacobian) == pytest.approx((x2 - x)[:, 0] / step, rel=1e-4)
    change = (x2 - x)[:, 0] / scale + log_jacobian2 - log_jacobian
    assert pullback(np.full(u.shape, 1 / scale))[:, 0] == pytest.approx(change / step, abs=1e-4)


@pytest.mark.slow
def test_skewing_shortens_the_paths_of_many_log_scales(misfits, monkeypatch):
    """The posterior of each coordinate is that of the log of a unit exponential."""
    target = with_normal_prior(
        60,
        lambda x: (x - np.exp(x) - stats.norm.logpdf(x)).sum(axis=1),
        lambda x: 1 - np.exp(x) + x,
    )
    result = estimate_evidence(target, 2000, 0.05, np.random.default_rng(0))
    assert not result.problems and result.log_evidence == pytest.approx(0, abs=3 * result.mcse)
    assert result.draws.mean() == pytest.approx(special.digamma(1), abs=0.02)
    monkeypatch.setattr(sampling, "fit_skewing", lambda *_: None)
    estimate_evidence(target, 2000, 0.05, np.random.default_rng(0))
    assert misfits[0] < misfits[-1] / 3


@pytest.mark.slow
def test_partial_centring_shortens_the_paths_of_local_scales(misfits, monkeypatch):
    y = np.r_[np.linspace(-0.3, 0.3, 16), np.linspace(1, 4, 8)]
    with pm.Model() as model:
        beta = pm.LogNormal("scale", -1, 1.5, shape=24) * pm.Normal("z", shape=24)
        pm.Normal("y", beta, 0.2, observed=y)

    def given_log_scale(s):
        return stats.norm.pdf(s, -1, 1.5) * stats.norm.pdf(y, 0, np.hypot(0.2, np.exp(s)))

    truth = np.log(integrate.quad_vec(given_log_scale, -12, 10)[0]).sum()
    monkeypatch.setattr(marginalization, "ENABLED", False)
    options = {"random_seed": 1, "tolerance": 0.05, "progressbar": False}
    fit = bma.sample_evidence(model, **options)
    assert fit.reliable and fit.log_evidence == pytest.approx(truth, abs=3 * fit.mcse)
    monkeypatch.setattr(sampling, "partial_centring", lambda *_: None)
    bma.sample_evidence(model, **options)
    assert misfits[0] < misfits[-1] / 2


@pytest.mark.parametrize(
    ("build", "is_needed"),
    [(MODELS["marketing_mix"], False), (lambda: positive_effects(30, 300).model, True)],
)
@pytest.mark.slow
def test_bounded_coefficients_keep_their_scale_only_for_a_sure_gain(build, is_needed, monkeypatch):
    """Weak advertising effects pile up at zero, where a wall would slow the chains tenfold."""
    found = []

    def stop(target, domain, bijector, *_):
        found.append(any(isinstance(step, Untransformed) for step in bijector.steps))
        raise RuntimeError

    monkeypatch.setitem(attempts._ESTIMATORS, False, stop)
    for seed in range(5):
        with pytest.raises(bma.EvidenceError):
            bma.sample_evidence(build(), random_seed=seed, cores=1, progressbar=False)
    assert found == [is_needed] * 5


@pytest.mark.slow
def test_the_work_of_bijectors_counts_against_a_fine_error():
    """Partial centring doubles the cost of this density, so that 0.01 would take 20 seconds."""
    fit = bma.sample_evidence(MODELS["student_t_walk"](), random_seed=2, progressbar=False)
    assert fit.reliable and 0.02 < fit.mcse <= 0.05
    assert fit.log_evidence == pytest.approx(TRUTHS["student_t_walk"][0], abs=3 * fit.mcse)
