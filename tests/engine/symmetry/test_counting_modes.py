"""Every copy of a mode counts once, and has its share of the draws."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_bma as bma
from benchmarks import generated
from pymc_bma.engine import estimate_evidence
from pymc_bma.engine.mode_search import search
from pymc_bma.engine.mode_search.recombination import Recombined
from pymc_bma.engine.symmetry import fundamental_domain
from pymc_bma.engine.symmetry.signed_permutations import Lift
from tests.cases.symmetric import SYMMETRIC
from tests.engine.targets import bumps, with_normal_prior


def fitted(name):
    case = SYMMETRIC[name]()
    options = getattr(case, "options", {})
    return case, bma.sample_evidence(
        case.model, random_seed=1, cores=1, progressbar=False, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(SYMMETRIC) - {"mixture_6"}))
def test_the_evidence_counts_each_mode_once(name):
    case, fit = fitted(name)
    assert fit.reliable
    assert fit.log_evidence == pytest.approx(case.truth(), abs=0.05)


@pytest.mark.slow
def test_each_sign_has_the_share_that_its_prior_gives_it():
    loadings = fitted("five_factors_off_zero")[1].idata["posterior"]["loading"].values
    sums = loadings.reshape(-1, 5, 3).sum(axis=2)
    expected = special.expit(2 * 0.2 * np.abs(sums)).mean(axis=0)
    assert (sums > 0).mean(axis=0) == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_unequal_modes_have_their_shares():
    x = fitted("separate_ambiguities")[1].idata["posterior"]["x"].values.reshape(-1, 6)
    grid = np.arange(-6, 6, 0.001)[:, None]
    curve = (grid - 0.3) ** 2 * (1 + 0.1 * grid)
    mass = stats.norm.pdf(np.linspace(0.8, 1.4, 6), curve, 0.05) * stats.norm.pdf(grid)
    expected = (mass * (grid > 0.3)).sum(axis=0) / mass.sum(axis=0)
    assert (x > 0.3).mean(axis=0) == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
@given(st.integers(2, 4), st.integers(1, 2), st.booleans(), st.integers(0, 99))
@settings(max_examples=15, deadline=None, derandomize=True)
def test_the_domain_holds_one_copy_of_every_point(components, rows, has_signs, seed):
    rng = np.random.default_rng(seed)
    centres = 3 * rng.permutation(1 + np.arange(components * rows)).reshape(components, rows)
    columns = rng.permutation(components * rows).reshape(components, rows)

    def log_likelihood(x):
        signs = np.array([1, -1][: 1 + has_signs])[:, None, None, None, None]
        logs = -200 * np.square(signs * x[:, columns][:, None] - centres[:, None]).sum(axis=-1)
        return special.logsumexp(logs, axis=(0, 3)).sum(axis=1)

    target, mode = with_normal_prior(components * rows, log_likelihood), np.empty(columns.size)
    mode[columns] = centres
    domain = fundamental_domain.fit_domain(target, rng.normal(mode, 0.05, (100, mode.size)), rng)
    copies = special.factorial(components) * (1 + has_signs) ** components
    assert np.exp(domain.log_copies) == pytest.approx(copies)
    x = rng.normal(size=(50, mode.size))
    assert domain.canonical(domain.scattered(x, rng)) == pytest.approx(domain.canonical(x))
    assert np.isfinite(domain.restricted(target).at(domain.canonical(x)).log_prior).all()


def test_gradients_are_pulled_back_through_a_simplex():
    rng = np.random.default_rng(0)
    lift = Lift.of(with_normal_prior(3, None, simplexes=(np.array([0, 1]),)))
    g = lift.swapped(lift.identity, np.array([0, 2]), np.array([3, 2 + lift.size]))
    slope, step = rng.normal(size=(2, 1, 3))
    assert lift.pull_back(g[None], slope) @ step.T == pytest.approx(slope @ lift.apply(g, step).T)


def test_too_many_unequal_copies_are_a_problem(monkeypatch):
    monkeypatch.setattr(fundamental_domain, "MOST_COPIES", 4)
    target, rng = with_normal_prior(3, None), np.random.default_rng(0)
    target = replace(
        target, terms=lambda x: (-((x - 0.1) ** 2).sum(1), -99 * ((x**2 - 1) ** 2).sum(1))
    )
    domain = fundamental_domain.fit_domain(target, rng.normal(1, 0.03, (50, 3)), rng)
    assert "too many ways to count" in domain.problem


@pytest.mark.slow
def test_a_search_that_keeps_finding_new_modes_is_not_reliable(monkeypatch):
    """Without crossovers, the optimiser reaches only some of the 1,024 modes."""
    monkeypatch.setattr(search, "recombine", lambda t, c, *_, **__: Recombined(c, c.x[:0], True))
    monkeypatch.setattr("pymc_bma.engine.budget._BUDGET", 2e8)
    monkeypatch.setattr("pymc_bma.engine.budget._LEAST_EVALUATIONS", 1e2)
    centres = 0.2 + np.array([[-1], [1]]) * np.linspace(0.8, 1.2, 10)

    def log_likelihood(x):
        return np.logaddexp(*-(((x - centres[:, None]) / 0.02) ** 2) / 2).sum(axis=1)

    target = replace(with_normal_prior(10, log_likelihood), cost=1e4)
    assert estimate_evidence(target, 500, 0.05, np.random.default_rng(0)).problems


@pytest.mark.slow
def test_importance_sampling_is_checked_for_rare_modes_too(monkeypatch):
    seen = []
    monkeypatch.setattr("pymc_bma.engine.checks.rare_modes", lambda shares: seen.append(shares))
    target = replace(bumps([[1, 0]], [0.1], [1.0], gradient=False)[0], cost=1e6)
    result = estimate_evidence(target, 500, 0.05, np.random.default_rng(0))
    assert len(result.stages) == 1 and seen[0][2:].sum() == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
def test_two_spellings_of_a_random_model_agree(seed):
    first, second = (generated.fit(m, seed) for m in generated.generate(seed)[1].values())
    assert first.reliable and second.reliable
    assert first.log_evidence == pytest.approx(second.log_evidence, abs=0.06)
