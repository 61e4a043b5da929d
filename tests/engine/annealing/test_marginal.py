"""The full model's chains find the posterior, and a marginal density measures it."""

import numpy as np
import pytest

import pymc_bma as bma
from pymc_bma.engine import estimate_evidence
from pymc_bma.engine.annealing import sampling
from pymc_bma.marginalize import estimate
from tests.cases.large import TRUTHS, irt_2pl
from tests.engine.targets import bumps


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_over_forty_globals_are_measured_on_a_marginal_that_passes_its_checks(
    is_sound, monkeypatch
):
    found, weigh = [], sampling.marginal_weights
    monkeypatch.setattr(
        sampling, "marginal_weights", lambda *a: found.append(weigh(*a)) or found[-1]
    )
    if not is_sound:
        monkeypatch.setattr(estimate.Reduced, "gaps", lambda _, x, rng: np.full(len(x), 0.5))
    fit = bma.sample_evidence(irt_2pl(), random_seed=1, cores=1, progressbar=False)
    truth, error = TRUTHS["irt_2pl"]
    assert bool(found[0]) == is_sound and fit.reliable
    assert fit.log_evidence == pytest.approx(truth, abs=3 * np.hypot(fit.mcse, error))
    assert fit.stored["posterior"]["ability"].shape == (4, 1000, 300)


@pytest.mark.slow
def test_paths_take_over_from_a_poor_marginal_proposal_with_the_same_chains(monkeypatch):
    calls, rng = [], np.random.default_rng(0)

    def far_apart(states):
        return rng.normal(30, 1, len(states.u)), rng.normal(-30, 1, len(states.u))

    monkeypatch.setattr(sampling, "marginal_weights", lambda *a: calls.append(a) or (far_apart, 0))
    target, truth = bumps([np.ones(50)], [0.5], [1.0])
    result = estimate_evidence(target, 1000, 0.05, rng)
    assert len(calls) == 1 and not result.problems
    assert result.log_evidence == pytest.approx(truth, abs=0.01 + 3 * result.mcse)
