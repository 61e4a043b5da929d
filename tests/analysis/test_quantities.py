import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

from pymc_bma import ModelAverage, average_quantity, fit_subsets
from tests.conjugate import (
    INPUTS,
    SAMPLE,
    assert_moments,
    candidates,
    exact_mixture,
    fit_of,
    result_of,
)
from tests.selection import oracle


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


def normal_fits(**means):
    """Models whose `theta` is normal with an sd of one, at evenly spaced quantiles."""
    z = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[None]
    fits = {name: fit_of(xr.Dataset({"theta": (SAMPLE, mean + z)})) for name, mean in means.items()}
    return ModelAverage.from_evidences(fits)


def test_rows_by_model_with_medians_bounds_and_tails():
    result = normal_fits(low=0, high=3).with_prior([1, 3])
    table = average_quantity(result, "theta").summary(0.95, by_model=True, bound="lower", above=1)
    assert list(table.index) == ["high", "low", "average"]
    assert_allclose(table["weight"], [0.75, 0.25, 1])
    assert_allclose(table["lower95"][:2], [3 - 1.645, -1.645], atol=0.005)

    def cdf(x):
        return stats.norm.cdf(x, [0, 3]) @ [0.25, 0.75]

    average = table.loc["average"]
    found = [cdf(average["median"]), cdf(average["lower95"]), 1 - average["probability_above"]]
    assert_allclose(found, [0.5, 0.05, cdf(1)], atol=0.001)


def test_a_quantity_may_be_infinite_in_some_draws():
    dose = average_quantity(
        normal_fits(one=1), lambda p: (1 / p["theta"]).where(p["theta"] > 0, np.inf)
    )
    row = dose.summary(0.9, above=1e9).iloc[0]
    assert_allclose(row[["mean", "sd", "eti90_ub"]], np.inf)
    expected = [1, 1 / 2.645, stats.norm.cdf(-1)]
    assert_allclose(row[["median", "eti90_lb", "probability_above"]], expected, atol=0.002)


@pytest.mark.slow
def test_a_space_gives_each_of_its_models_a_row():
    result = fit_subsets("y ~ x0 + x1", oracle.table())
    slope = average_quantity(result, lambda p: p["beta"].sel(coefficient="x1"), random_seed=0)
    table, exact = slope.summary(by_model=True), result.coefficients().loc["x1"]
    assert_allclose(table["weight"][:-1], result.weights)
    assert table.loc["x0", "sd"] == 0
    assert table.loc["average", "mean"] == pytest.approx(exact["mean"], abs=0.06 * exact["sd"])
    numbers = average_quantity(result, {"1": 0, "x0": 0, "x1": 1, "x0 + x1": 1})
    assert numbers.summary()["mean"].item() == pytest.approx(exact["inclusion"])


def test_a_variable_may_be_infinite_where_it_is_absent():
    draws = {"theta": (SAMPLE, np.ones((1, 100)))}
    fits = {
        "with": fit_of(xr.Dataset(draws)),
        "without": fit_of(xr.Dataset(draws).rename(theta="b")),
    }
    result = ModelAverage.from_evidences(fits).with_prior([3, 1])
    row = average_quantity(result, "theta", absent=np.inf).summary(above=1e9).iloc[0]
    assert_allclose(row[["median", "mean", "probability_above"]], [1, np.inf, 0.25])
    with pytest.raises(KeyError, match="pass `absent`"):
        average_quantity(result, "theta")
    with pytest.raises(ValueError, match="Only `average_quantity`"):
        result.average(absent={"theta": np.inf})
