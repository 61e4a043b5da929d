import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import pymc_bma as bma
from tests.lines import QUIET


def selected(bend):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(120, 6)), columns=list("abcdef"))
    table["y"] = rng.normal(table["a"] + 0.2 * table["b"] + bend * table["a"] ** 2)
    return bma.fit_subsets("y ~ .", table, progressbar=False, **QUIET)


def test_the_score_of_a_selection_is_that_of_all_its_models():
    result = selected(0)
    every = result._leading_models(64, np.random.default_rng(0))
    pooled, exact = bma.loo_score(result, **QUIET), bma.loo_score(every, **QUIET)
    assert_allclose(pooled.pointwise, exact.pointwise, atol=0.06)
    assert pooled.elpd == pytest.approx(exact.elpd, abs=4 * np.hypot(pooled.mcse, exact.mcse))


def test_the_check_of_a_selection_sees_a_missing_term():
    assert bma.check_averaging(selected(0), **QUIET).passed
    check = bma.check_averaging(result := selected(1), **QUIET)
    assert check.failed["drift"] and check.drift[1] == "a"
    stacked = result.with_weights(bma.stacking_weights(result, **QUIET))
    assert bma.loo_score(stacked, **QUIET).elpd > bma.loo_score(result, **QUIET).elpd - 0.5
