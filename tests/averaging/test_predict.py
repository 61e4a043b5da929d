import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from tests.conjugate import (
    INPUTS,
    ROWS,
    Regression,
    Y,
    assert_moments,
    candidates,
    exact_mixture,
    result_of,
)

NEW = {"x": [-4.0, 0.0, 6.0], "z": [3, 0, -5]}


@pytest.fixture(scope="module")
def result():
    return result_of()


@pytest.mark.parametrize("rows", [1, 3])
def test_predictions_are_the_exact_mixture(result, rows):
    new = {name: values[:rows] for name, values in NEW.items()}
    labels = list("abc")[:rows]
    tree = result.predict(new, coords={"obs": labels}, var_names=["y", "mu"], random_seed=1)
    mean, within, between = exact_mixture(candidates(), new)
    assert_moments(tree.predictions["mu"], mean, within + between)
    assert_moments(tree.predictions["y"], mean, within + between + 1)
    assert tree.predictions["obs"].values.tolist() == labels
    assert tree.predictions_constant_data["z"].values.tolist() == new["z"]


def test_a_frame_may_have_extra_columns_in_any_order(result):
    frame = pd.DataFrame({"note": list("abc"), "z": NEW["z"], "x": NEW["x"]})
    tree = result.predict(frame, random_seed=1)
    xr.testing.assert_identical(tree, result.predict(NEW, random_seed=1))
    assert az.plot_lm(tree, x="x", group="predictions", smooth=False).get_viz("figure").axes
    plt.close("all")


def test_other_names_and_shapes_merge():
    other = Regression(("x",), response="v", dim="row", column=True)
    models = {"a": Regression(("x",)), "b": other}
    new = {"x": NEW["x"]}
    tree = result_of(models).predict(new, coords={"obs": list("abc")}, var_names="y", random_seed=1)
    mean, within, between = exact_mixture(models, new)
    assert tree.predictions["y"].dims == ("chain", "draw", "obs")
    assert list(tree.predictions_constant_data.data_vars) == ["x"]
    assert_moments(tree.predictions["y"], mean, within + between + 1)


def test_new_rows_ignore_the_order_of_the_fitted_ones():
    labels, back = np.arange(ROWS), {"x": INPUTS["x"][::-1]}
    models = {
        "a": Regression(("x",), row_labels=labels),
        "b": Regression(("x",), back, Y[::-1], row_labels=labels[::-1]),
    }
    result = result_of(models)
    mu = result.predict({"x": labels}, var_names="mu", random_seed=1).predictions["mu"]
    intercept = result.average(random_seed=1).posterior["a"]
    assert_allclose(mu[..., 0], intercept)


def test_a_scalar_expectation_holds_at_every_row():
    class Constant(Regression):
        def predict(self, *arguments):
            predictions, inputs = super().predict(*arguments)
            return predictions.isel(obs=0, drop=True), inputs

    models, new = {"flat": Constant(), "x": Regression(("x",))}, {"x": NEW["x"]}
    mean, within, between = exact_mixture(models, new)
    tree = result_of(models).predict(new, var_names="mu", random_seed=1)
    assert_moments(tree.predictions["mu"], mean, within + between)


def test_an_ambiguous_input_is_given_per_model():
    models = {"raw": Regression(("x",)), "scaled": Regression(("x",), {"x": 2 * INPUTS["x"]})}
    result = result_of(models)
    with pytest.raises(ValueError, match="'x' means different things"):
        result.predict({"x": [1.0]})
    tree = result.predict({"x": {"raw": [5.0], "scaled": [10.0]}}, var_names="mu", random_seed=1)
    draws = result.average(random_seed=1)
    x = xr.where(draws.sample_stats["source_model"] == "raw", 5, 10)
    expected = draws.posterior["a"] + draws.posterior["beta"][..., 0] * x
    assert_allclose(tree.predictions["mu"][..., 0], expected)


@pytest.mark.parametrize(
    ("data", "var_names", "message"),
    [
        (NEW | {"xx": [1]}, None, r"No model has the inputs \['xx'\]"),
        ({"x": [1]}, None, r"Model 'z': Missing inputs \['z'\]"),
        (NEW, "nu", "cannot predict 'nu'"),
        (NEW, [], "nothing to predict"),
        (NEW | {"x": {"typo": [1]}}, None, r"unknown models \['typo'\]"),
        (np.zeros(3), None, "not ndarray"),
    ],
)
def test_bad_requests(result, data, var_names, message):
    with pytest.raises((ValueError, TypeError), match=message):
        result.with_prior([1, 1, 1e-12, 1e-12]).predict(data, var_names=var_names)
