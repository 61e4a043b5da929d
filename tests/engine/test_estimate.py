from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pymc_bma.engine import (
    Estimate,
    NoSupport,
    budget,
    checks,
    estimate,
    estimate_evidence,
    estimate_near,
    with_usable_error,
)
from pymc_bma.engine.bridge import diagnostics, sampling
from pymc_bma.engine.bridge.estimator import bridge
from pymc_bma.engine.context import Context
from pymc_bma.engine.mixture import Mixture
from pymc_bma.engine.proposal import Proposal
from pymc_bma.engine.region import Region
from pymc_bma.engine.smc.tempering import Stage
from tests.engine.targets import bumps, with_normal_prior


def assert_right(result, truth, tolerance=0.01):
    assert not result.problems
    assert result.mcse <= tolerance
    assert result.log_evidence == pytest.approx(truth, abs=4 * result.mcse + 1e-9)


def run(target, tolerance=0.01, **options):
    return estimate_evidence(target, 2000, tolerance, np.random.default_rng(0), **options)


def test_constant_likelihood():
    assert_right(run(with_normal_prior(3, lambda x: np.full(len(x), -1e6))), -1e6)


@pytest.mark.slow
@pytest.mark.parametrize("edge", [0.0, 3.0, 7.0])
def test_plateau_of_minus_infinity(edge):
    target = with_normal_prior(2, lambda x: np.where(x[:, 0] > edge, 0, -np.inf), np.zeros_like)
    result = run(target)
    assert_right(result, stats.norm.logsf(edge))
    assert result.draws[:, 0].min() > edge


@pytest.mark.slow
def test_no_support_at_all():
    with pytest.raises(NoSupport):
        run(with_normal_prior(2, lambda x: np.full(len(x), -np.inf), cost=1e5))


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [True, False])
def test_modes_get_their_shares_of_the_draws(gradient):
    target, truth = bumps([[-1, -1], [1, 1]], [0.3, 0.05], [0.8, 0.2], gradient=gradient)
    result = run(target)
    assert_right(result, truth)
    share = np.exp(bumps([[1, 1]], [0.05], [0.2])[1] - truth)
    assert np.mean(result.draws.sum(axis=1) > 1) == pytest.approx(share, abs=0.04)


@pytest.mark.slow
def test_climbing_finds_a_mode_that_tempering_loses():
    target, truth = bumps([[-1] * 6, [1] * 6], [0.4, 0.06], [0.3, 0.7])
    result = run(replace(target, may_hide_modes=True))
    explored = [sum(stage.log_increment for stage in stages) for stages in result.stages]
    assert np.median(explored) < truth - 0.7
    assert_right(result, truth)


def test_a_tighter_tolerance_is_met():
    target, truth = bumps([[1, 0, -1]], [0.2], [1.0])
    assert_right(run(target, 0.001), truth, 0.001)


@pytest.mark.slow
def test_a_run_out_of_budget_reports_the_error_that_it_reached(monkeypatch):
    monkeypatch.setattr(budget, "_BUDGET", 2e7)
    monkeypatch.setattr(budget, "_LEAST_EVALUATIONS", 1e2)
    target, truth = bumps([[1, 0, -1]], [0.2], [1.0])
    result = run(target, 1e-4)
    assert result.mcse > 1e-4
    assert_right(result, truth, 0.05)


def test_an_error_too_large_to_use_is_not_reliable():
    rough = Estimate(0.0, 0.2, np.zeros((1, 1)), ())
    assert "error was still 0.2" in with_usable_error(rough, 0.01).problems[0]
    assert not with_usable_error(rough, 0.02).problems


@pytest.mark.slow
def test_a_hopeless_target_ends_with_its_budget_and_names_its_stages(monkeypatch):
    monkeypatch.setattr(budget, "_BUDGET", 2e9)
    monkeypatch.setattr(budget, "_LEAST_EVALUATIONS", 1e2)
    evaluated, stages = [], []

    def on_a_thin_shell(x):
        evaluated.append(len(x))
        return -1e12 * np.square(np.sin(3 * x).sum(axis=1))

    target = with_normal_prior(8, on_a_thin_shell)
    result = run(target, context=Context(report=lambda stage, _: stages.append(stage)))
    assert result.problems and result.ceiling > result.log_evidence
    assert sum(evaluated) * target.work < 2e9
    assert {"tempering, attempt 1", "bridge sampling, attempt 2"} <= set(stages)


def standard_normal_region():
    target, draws = bumps([[0, 0]], [1.0], [1.0])[0], np.random.default_rng(0).normal(size=(99, 2))
    proposal = Proposal(target, Mixture.of(np.zeros((1, 2)), np.eye(2)[None], 10), None)
    logs = stats.norm.logpdf(draws).sum(axis=1)
    return Region(0.0, 0.01, target, None, None, proposal, proposal, draws, logs, None, ())


def test_a_mode_that_one_search_stumbled_on_is_a_problem():
    region = standard_normal_region()
    once, twice = (
        checks.mass_by_finders(region, [region.draws] * finders + [region.draws[:0]] * 3)
        for finders in (1, 2)
    )
    assert "100% of the posterior" in checks.rare_modes(once)
    assert not checks.rare_modes(twice)


def test_draws_that_the_posterior_excludes_are_a_problem():
    sound = standard_normal_region()
    assert not checks.excluded_draws(sound)
    stuck = replace(sound, log_density=sound.log_density - 5000 * (np.arange(99) == 0))
    assert "1.0% of the draws" in checks.excluded_draws(stuck)


@pytest.mark.slow
def test_too_many_coordinates_beside_an_integer_are_given_up_at_once():
    parts = (lambda x: -x[:, 0], lambda x: -np.eye(1, 2500) + 0 * x)
    result = run(with_normal_prior(2500, *parts, discrete=np.array([1])))
    assert "2,500 parameters are too many" in result.problems[0]


@pytest.mark.slow
def test_a_guide_that_knows_one_mode_does_not_hide_the_other():
    target, truth = bumps([[-1, -1], [1, 1]], [0.1, 0.1], [0.5, 0.5])
    assert_right(run(target, guide=np.random.default_rng(1).normal(1, 0.1, (500, 2))), truth)


def test_a_poor_gaussian_guess_is_corrected():
    target, truth = bumps([[1, 0, -1]], [0.2], [1.0])
    result = estimate_near(target, np.zeros(3), np.eye(3), 1000, 0.01, np.random.default_rng(0))
    assert_right(result, truth)


@pytest.mark.slow
def test_passes_that_contradict_each_other_end_unreliable():
    """The draws stand for a prior of mass one, but the density has only e^-10."""
    target, _ = bumps([[0.5]], [1.0], [1.0], gradient=False)
    result = run(replace(target, terms=lambda x: np.add(target.terms(x), [[-10], [0]])))
    assert "exploring gave" in result.problems[0]
    assert result.ceiling > result.log_evidence + 10


@pytest.mark.slow
def test_a_rise_that_more_effort_does_not_confirm_stays_in_the_error(monkeypatch):
    adapt, rises = sampling.adapt_proposal, iter([0.15, 0.0])
    monkeypatch.setattr(sampling, "adapt_proposal", lambda *a: adapt(*a)._replace(rise=next(rises)))
    result = run(bumps([[1, 0, -1]], [0.2], [1.0])[0])
    assert not result.problems
    assert result.mcse == pytest.approx(0.075, abs=0.001)


def test_one_lucky_tempering_run_does_not_outvote_a_later_attempt():
    lucky = Estimate(0.0, 0.05, np.zeros((1, 1)), ((Stage(1.0, 1.0, 1.0, 3.0),),), ("lost",))
    later = Estimate(0.0, 0.01, np.zeros((1, 1)), ())
    assert not estimate._judged(later, [lucky], bumps([[0]], [1.0], [1.0])[0], 0.01).problems


def test_checks_of_the_explorations():
    assert checks.rare_modes(np.array([0, 0.3, 0, 0, 0.7]))
    assert not checks.rare_modes(np.array([0, 0.01, 0.1, 0, 0.89]))


@pytest.mark.parametrize(
    ("dim", "explored", "fails"),
    [(2, -25, False), (2, 8, True), (2000, 8, False), (2000, 300, True)],
)
def test_tempering_contradicts_a_lower_estimate_unless_few_particles_inflate_it(
    dim, explored, fails
):
    target = bumps([[0] * dim], [1.0], [1.0])[0]
    stages = tuple((Stage(1.0, 1.0, 1.0, explored + noise),) for noise in (-1, 0, 0, 1))
    assert bool(checks.contradiction(target, 0.0, 0.01, stages)) == fails


def test_checks_of_the_measuring_pass():
    rng = np.random.default_rng(3)
    posterior, proposal = rng.normal(0.5, 1, (20, 200)), rng.normal(-0.5, 1, 4000)
    sound = bridge(posterior, proposal)
    assert not diagnostics.heavy_weights(sound, posterior, proposal) and not diagnostics.unsettled(
        sound, 4
    )
    assert "heavy-tailed" in diagnostics.heavy_weights(
        bridge(posterior + 8, proposal), posterior + 8, proposal
    )
    one_run_apart = posterior + (np.arange(200) < 50)
    assert "disagree" in diagnostics.unsettled(bridge(one_run_apart, proposal), 4)
    rising = posterior + np.linspace(0, 1, 20)[:, None]
    assert "drifting" in diagnostics.unsettled(bridge(rising, proposal), 4)
