"""The functions of `fit`'s result, and `load`, on the other kinds of result."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_bma as bma
from tests.lines import QUIET
from tests.selection.test_choices import NAMES, finished

X = np.linspace(-1, 1, 20)
Y = np.exp(0.5 * X + np.random.default_rng(0).normal(size=20))
NEW = pd.DataFrame({"x": [0.3]}, pd.Index([7], name="obs"))
# No file can hold these functions.
UNDO = {"1": pm.math.exp, "slope": pm.math.exp}
ROUGH = {"transformed": UNDO, "tolerance": 0.1, "draws": 250}


def build(chosen):
    with pm.Model(coords={"obs": range(20)}) as model:
        x = pm.Data("x", X, dims="obs")
        mu = pm.Normal("level") + (pm.Normal("slope") if chosen else 0) * x
        pm.Normal("y", pm.Deterministic("mu", mu, dims="obs"), observed=np.log(Y), dims="obs")
    return model


MODELS = {"1": build(()), "slope": build(("slope",))}


@pytest.fixture(scope="module")
def results():
    choices = bma.fit_choices(build, ["slope"], model_prior=0.3, fit_options=ROUGH, random_seed=1)
    plain = bma.fit(choices.evidences)
    return {
        "choices": choices,
        "search": bma.fit_choices(
            finished, NAMES, method="search", model_prior=0.05, random_seed=0
        ),
        "subsets": bma.fit_subsets("y ~ x", pd.DataFrame({"x": X, "y": Y})),
        "domains": bma.fit_domains(choices.evidences, {}),
        "stacking": bma.hierarchical_stacking(plain, linear="x", **QUIET),
        "precision": bma.precision_mixing(choices.evidences, NEW, random_seed=1),
    }


def test_enumerated_choices_keep_their_prior(results):
    row = bma.inclusion_summary(results["choices"]).loc["slope"]
    own = results["choices"].inclusion_summary().loc["slope"]
    columns = ["prior", "probability", "log_bayes_factor"]
    assert_allclose(row[columns], own[columns])
    assert row["prior"] == pytest.approx(0.3)


def test_enumerated_choices_can_be_stacked(results):
    weights = bma.stacking_weights(results["choices"])
    assert_allclose(results["choices"].with_weights(weights).weights, weights)


@pytest.mark.parametrize("kind", ["choices", "search", "subsets", "domains"])
def test_any_fixed_weights_are_plotted(results, kind):
    (ax,) = bma.plot_probabilities(results[kind], max_models=1).get_viz("figure").axes
    assert_allclose(ax.collections[-1].get_offsets()[:, 0], results[kind].weights.max())
    assert f"top 1 of {128 if kind == 'search' else 2} models" in ax.get_xlabel()


@pytest.mark.parametrize("kind", ["choices", "domains"])
def test_tempering_is_plotted_wherever_fits_are_kept(results, kind):
    figure = bma.plot_tempering(results[kind], "slope").get_viz("figure")
    assert f"{results[kind].evidences['slope'].log_evidence:.3f}" in figure.get_suptitle()


@pytest.mark.parametrize("kind", ["choices", "domains", "stacking", "precision"])
def test_load_takes_the_function_of_a_transformed_response(results, kind, tmp_path):
    path, models = tmp_path / "result.nc", build if kind == "choices" else MODELS
    results[kind].save(path)
    with pytest.raises(ValueError, match="transformed="):
        bma.load(path, models)
    loaded = bma.load(path, models, transformed=UNDO)
    before, after = (r.predict(NEW, random_seed=1)["predictions"] for r in (results[kind], loaded))
    assert after.equals(before)
