import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from pymc_bma import average_quantity
from tests.conjugate import INPUTS, assert_moments, candidates, exact_mixture, result_of


def test_both_variance_parts_match_their_closed_forms():
    def at_five(posterior):
        return posterior["a"] + 5 * posterior["beta"].sum("term")

    recipes = {"flat": "a", "x": at_five, "z": at_five, "zx": lambda p: at_five(p).values}
    models = candidates()
    quantity = average_quantity(result_of(models), recipes, name="far", random_seed=1)
    mean, within, between = exact_mixture(models, {"x": [5], "z": [5]})
    row = quantity.summary().loc["far"]
    # About four standard errors of 4,000 draws a model.
    assert row["mean"] == pytest.approx(mean[0], abs=0.035)
    assert row["within_variance"] == pytest.approx(within[0], rel=0.07)
    assert row["between_variance"] == pytest.approx(between[0], rel=0.07)
    assert row["sd"] ** 2 == pytest.approx(row["within_variance"] + row["between_variance"])
    assert_moments(quantity.idata.posterior["far"], mean[0], within[0] + between[0])
    assert "between_variance" in repr(quantity)
    # No deterministic was used, so none was computed beyond one draw.
    assert all(model.calls == [1] for model in models.values())


def test_deterministics_and_arrays():
    quantity = average_quantity(result_of(), lambda p: p["mu"].isel(obs=[3, 1]), random_seed=1)
    mean, within, between = (part[[3, 1]] for part in exact_mixture(candidates(), INPUTS))
    assert_moments(quantity.idata.posterior["quantity"], mean, within + between)
    assert list(quantity.summary(ci_prob=0.5).index) == ["quantity[3]", "quantity[1]"]


def test_constants_vary_only_between_models():
    result = result_of().with_weights([7, 3, 0, 0])
    row = average_quantity(result, {"flat": 0, "x": 2, "z": 9, "zx": 9}).summary().iloc[0]
    assert_allclose(row[["mean", "within_variance", "between_variance"]], [0.6, 0, 0.84])
    assert_allclose(row[["eti89_lb", "eti89_ub"]], [0, 2])


def test_a_function_cannot_change_the_fit():
    def doubled(posterior):
        posterior["a"] *= 2
        return posterior["a"]

    result = result_of()
    first, second = (average_quantity(result, doubled, random_seed=1).idata for _ in range(2))
    xr.testing.assert_identical(first, second)


@pytest.mark.parametrize(
    ("quantity", "message"),
    [
        (lambda p: p["a"].mean(), "every chain and draw"),
        (lambda p: p["a"] * np.nan, "NaN"),
        (lambda p: p["beta"], "quantity of model 'flat'"),
        ({"flat": 0}, "no entry for the models"),
        ({"flat": 0, "x": "beta", "z": "beta", "zx": "beta"}, "other labels along 'term'"),
        ({"flat": 0, "x": "a", "z": "a", "zx": "beta"}, r"has shape \(2,\)"),
        ([1], "must be a function"),
    ],
)
def test_bad_quantities(quantity, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        average_quantity(result_of(), quantity)
