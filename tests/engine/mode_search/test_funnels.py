"""Where the noise can vanish the density is unbounded, and every optimiser run ends in a funnel."""

import itertools
from dataclasses import replace

import numpy as np
import pymc as pm
import pytest

import pymc_bma as bma
from pymc_bma.engine import estimate
from pymc_bma.engine.mode_search import missed_mass, search
from tests.engine.targets import bumps

pytestmark = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    found = []

    def spy_on(module, name):
        run = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: found.append(name) or run(*args))

    spy_on(estimate, "by_chains")
    spy_on(missed_mass, "_measured_apart")
    return found


def test_such_ends_cost_no_further_chains_and_no_second_attempt(calls):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 70))
    with pm.Model() as model:
        scales = pm.HalfCauchy("tau", 0.05) * pm.HalfCauchy("local", 1, shape=70)
        mean, y = x @ (scales * pm.Normal("z", shape=70)), x[:, 0] - x[:, 1] + rng.normal(size=60)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    assert bma.sample_evidence(model, tolerance=0.1, random_seed=1, progressbar=False).reliable
    assert calls == ["by_chains"]


@pytest.mark.parametrize("is_annealed", [True, False])
def test_a_search_that_still_rises_is_a_problem_only_where_its_ends_are_not_weighed(
    is_annealed, monkeypatch
):
    target = bumps([[0] * 40], [0.5], [1.0])[0]
    heights = itertools.count()
    monkeypatch.setattr(search, "_best", lambda ends: next(heights))
    monkeypatch.setattr(search, "_unseen", lambda *_: 1.0)
    rng = np.random.default_rng(0)
    target = replace(target, has_bent_ridge=not is_annealed)
    found = search.search_modes(target, rng.normal(0, 0.4, (32, 40)), 0, 1e7, rng)
    assert not found.is_complete and bool(found.problems) != is_annealed
