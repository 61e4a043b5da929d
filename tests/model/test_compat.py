"""These fail when a library moves or changes a private name that the package uses."""

import bambi as bmb
import pandas as pd
import pymc as pm

from pymc_bma.model import compat


def test_pymc():
    assert isinstance(pm.HurdleGamma.dist(0.5, 1, 1).owner.op, compat.HurdleRV)
    packed = pm.LKJCholeskyCov.dist(2, 2, pm.Exponential.dist(1), compute_corr=False)
    assert isinstance(packed.owner.op, compat.LKJCholeskyCovRV)
    scale = pm.HalfNormal.dist()
    assert compat.default_transform(scale.owner.op, scale).name == "log"


def test_bambi():
    model = bmb.Model("y ~ 1", pd.DataFrame({"y": [0.0, 1.0]}))
    spaces = compat.namespaces(model.parameters["mu"].design.env)
    assert any(space is globals() for space in spaces)
