"""Where the noise can vanish the density is unbounded, and every optimiser run ends in a funnel."""

import numpy as np
import pymc as pm
import pytest

import pymc_bma as bma
from pymc_bma.engine import estimate
from pymc_bma.engine.mode_search import missed_mass

pytestmark = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    found = []
    for module, name in ((estimate, "by_chains"), (missed_mass, "_measured_apart")):

        def spy(*args, name=name, run=getattr(module, name)):
            found.append(name)
            return run(*args)

        monkeypatch.setattr(module, name, spy)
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
