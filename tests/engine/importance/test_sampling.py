"""Costly densities: right evidences from few evaluations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import pymc_bma as bma
from pymc_bma.engine import estimate_evidence, estimate_from
from tests.cases.black_boxes import BLACK_BOXES
from tests.engine.targets import bumps


@pytest.mark.slow
@pytest.mark.parametrize("name", BLACK_BOXES)
def test_a_black_box_is_right_within_its_calls(name):
    case, calls, allowed = BLACK_BOXES[name]()
    fit = bma.sample_evidence(case.model, random_seed=1, cores=1, progressbar=False)
    assert fit.reliable
    assert fit.log_evidence == pytest.approx(case.truth(), abs=0.03)
    assert calls[0] <= allowed


def test_no_point_is_evaluated_twice_but_for_a_few_checks():
    target, truth = bumps([[1, 0, -1]], [0.05], [1.0], gradient=False)
    seen = []
    costly = replace(target, terms=lambda x: seen.append(x) or target.terms(x), cost=1e6)
    result = estimate_evidence(costly, 4000, 0.01, np.random.default_rng(0))
    assert result.log_evidence == pytest.approx(truth, abs=4 * result.mcse)
    points = np.concatenate(seen)
    assert len(np.unique(points, axis=0)) > 0.95 * len(points)


def test_a_noisy_density_from_a_start_that_is_off():
    target, truth = bumps([[1, 0]], [0.1], [1.0], gradient=False)

    def noisy(x):
        log_prior, log_likelihood = target.terms(x)
        return log_prior, log_likelihood + 0.4 * stats.norm.ppf(1e6 * x[:, 0] % 1) - 0.08

    rng = np.random.default_rng(0)
    start = rng.normal([1.2, 0], 0.1, (500, 2))
    result = estimate_from(replace(target, terms=noisy), start, 2000, 0.01, rng)
    assert not result.problems
    assert result.log_evidence == pytest.approx(truth, abs=4 * result.mcse)
    assert result.draws.mean(axis=0) == pytest.approx([1 / 1.01, 0], abs=0.02)


@pytest.mark.slow
def test_uneven_weights_do_not_pass_at_a_coarse_tolerance():
    """A short sample of such weights usually lacks the largest, and understates its error."""
    target = bumps([[1, 0]], [0.1], [1.0], gradient=False)[0]

    def jagged(x):
        log_prior, log_likelihood = target.terms(x)
        return log_prior, log_likelihood + 1.8 * stats.norm.ppf(1e6 * x[:, 0] % 1)

    rng = np.random.default_rng(0)
    start = rng.normal([1, 0], 0.1, (1000, 2))
    result = estimate_from(replace(target, terms=jagged), start, 1000, 0.1, rng)
    assert result.problems == ("the importance weights are too uneven",)
