"""The full model's chains find the posterior, and a marginal density measures it."""

import numpy as np
import pytest

import pymc_bma as bma
from pymc_bma.engine.annealing import sampling
from pymc_bma.marginalize import estimate
from tests.cases.large import TRUTHS, irt_2pl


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
