"""Curves, caterpillars and forecasts, and the notes that say what a plot of predictions shows."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pymc_bma as bma
from tests.analysis.test_quantities import normal_fits

QUICK = {"draws": 100, "tolerance": 0.1, "progressbar": False, "random_seed": 1, "cores": 1}
RNG = np.random.default_rng(0)


def axes(collection):
    return collection.get_viz("figure").axes


def note(collection):
    return " ".join(collection.get_viz("figure").get_supxlabel().split())


def times(**labels):
    """theta times an array, where theta is N(0, 1) in one model and N(3, 1) in the other."""
    factor = labels.pop("factor")
    factor = xr.DataArray(factor, labels, list(labels))
    result = normal_fits(low=0, high=3).with_prior([1, 3])
    return bma.average_quantity(result, lambda p: p["theta"] * factor, name="effect")


def test_an_axis_has_the_name_of_its_variable():
    forest, _ = axes(bma.plot_quantity(bma.average_quantity(normal_fits(a=0, b=3), "theta")))
    assert forest.get_xlabel().startswith("theta,")


def test_a_curve_has_a_panel_for_each_dose_and_runs_in_order():
    hours, doses = np.array([4.0, 1, 2, 8, 16]), np.array([1, 10])
    quantity = times(dose=doses, hour=hours, factor=np.outer(doses, hours))
    seen = xr.DataArray([[5.0], [7.0]], {"hour": [3.0, 6.0], "dose": [10]})
    low, high = axes(bma.plot_quantity(quantity, observed=seen, ci_prob=0.9))
    assert (high.get_title(), high.get_xlabel(), low.get_ylabel()) == (
        "dose = 10",
        "hour",
        "effect",
    )
    average, heaviest, _ = (line.get_ydata() / (10 * np.sort(hours)) for line in high.lines)
    assert_allclose(stats.norm.cdf(average[:, None], [0, 3]) @ [0.25, 0.75], 0.5, atol=0.005)
    assert_allclose(heaviest, 3, atol=0.005)
    top = high.collections[0].get_paths()[0].vertices[:, 1].max() / 160
    assert stats.norm.cdf(top, [0, 3]) @ [0.25, 0.75] == pytest.approx(0.95, abs=0.002)
    assert_allclose(high.collections[1].get_offsets(), [[3, 5], [6, 7]])
    assert len(low.collections) == 1
    (both,) = axes(bma.plot_quantity(quantity, by="dose"))
    assert_allclose(both.lines[1].get_ydata(), 10 * both.lines[0].get_ydata())


@pytest.mark.parametrize(
    "labels",
    [
        range(1, 31),
        pd.date_range("2020", periods=30),
        pd.period_range("2020-01", periods=30, freq="M"),
    ],
)
def test_days_make_a_curve(labels):
    (ax,) = axes(bma.plot_quantity(times(day=labels, factor=np.linspace(1, 2, 30))))
    assert ax.get_xlabel() == "day" and len(ax.lines) == 3


@pytest.mark.parametrize("labels", [list(range(1, 57)), [f"${n}$" for n in range(56)]])
def test_districts_are_ranked(labels):
    factor = np.random.default_rng(0).uniform(1, 2, 56)
    (ax,) = axes(bma.plot_quantity(times(district=labels, factor=factor), reference=1))
    shown = [label.get_text().replace("\\", "") for label in ax.get_yticklabels()]
    assert shown == [str(labels[at]) for at in np.argsort(-factor)]
    assert_allclose(ax.collections[0].get_offsets()[:, 0], 3 * np.sort(factor)[::-1], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "week"}, "no dimension 'week'"),
        ({"kind": "forest"}, "at most 12"),
        ({"kind": "bars"}, "kind must be"),
        ({"kind": "forest", "x": "day"}, "are for curves"),
        ({"observed": xr.DataArray([1.0], dims="week")}, "must have the dimensions"),
    ],
)
def test_bad_options_of_a_curve(options, message):
    with pytest.raises(ValueError, match=message):
        bma.plot_quantity(times(day=np.arange(20.0), factor=np.ones(20)), **options)


@pytest.mark.parametrize(
    "labels",
    [None, *(pd.date_range("2020", periods=8, freq="MS", tz=tz) for tz in (None, "Europe/Oslo"))],
)
@pytest.mark.slow
def test_a_forecast_follows_its_history(labels):
    y, models = np.linspace(9, 10, 8), {}
    for rho in (0.99, 0.5):
        with pm.Model(coords=None if labels is None else {"month": labels}) as models[str(rho)]:
            sd, start = pm.Uniform("sd", 0.09, 0.11), pm.Normal.dist(9)
            pm.AR(
                "y",
                [rho],
                sd,
                init_dist=start,
                observed=y,
                dims=list(models[str(rho)].coords) or None,
            )
    result = bma.fit(models, **QUICK)
    (ax,) = axes(bma.plot_forecast(result, 3, history=5, random_seed=0))
    average, slow, fast, past = ax.lines
    assert_allclose(past.get_ydata(), y[-5:])
    assert_allclose(fast.get_ydata(), [5, 2.5, 1.25], atol=0.03)  # It has no draw in the average.
    for line in (average, slow):
        assert_allclose(line.get_ydata(), 10 * 0.99 ** np.arange(1, 4), atol=0.04)
    assert average.get_xdata()[0] == (8 if labels is None else np.datetime64("2020-09-01"))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.slow
def test_a_response_with_gaps_is_shown():
    y = np.array([1, 2, np.nan, 4, 5])
    with pm.Model(coords={"day": range(1, 6)}) as model:
        mu = pm.Normal("b") * pm.Data("t", np.arange(1.0, 6), dims="day")
        pm.Normal("y", mu, observed=y, dims="day")
    result = bma.fit({"line": model}, **QUICK)
    (ax,) = axes(bma.plot_forecast(result, 2, {"t": [6, 7]}))
    assert_allclose(ax.lines[-1].get_xydata(), np.c_[1:6, y])
    (ax,) = axes(bma.plot_predictions(result, "t", overlay=True))
    assert_allclose(ax.collections[0].get_offsets()[:, 1].compressed(), [1, 2, 4, 5])
    assert ax.get_ylabel() == "y"


def regression(mean, y, coords=None, **inputs):
    """A fit of y to b times a function of the inputs, in which b is 1 to within 1e-3."""
    with pm.Model(coords=coords) as model:
        data = {
            name: pm.Data(name, value, dims=("row", "term")[: np.ndim(value)])
            for name, value in inputs.items()
        }
        mu = pm.Deterministic("mu", pm.Normal("b", 1, 1e-3) * mean(**data), dims="row")
        pm.Normal("y", mu, 0.1, observed=y, dims="row")
    return bma.fit({"one": model}, **QUICK)


def test_a_band_says_whether_it_has_noise_and_a_lone_model_lies_on_the_average():
    result = regression(lambda x: x, np.arange(4.0), x=np.arange(4.0))
    plot = bma.plot_predictions(result, "x", overlay=True, ci_prob=0.9)
    assert "90% predictive interval, observation noise included" in note(plot)
    average, model = axes(plot)[0].lines
    assert_allclose(model.get_ydata(), average.get_ydata())
    assert "without observation noise" in note(bma.plot_predictions(result, "x", var_name="mu"))


def test_a_result_and_a_name_stand_for_the_quantity():
    result = normal_fits(low=0, high=3)
    short, long = (result, "theta"), (bma.average_quantity(result, "theta"),)
    drawn = [[x.get_xydata() for x in axes(bma.plot_quantity(*a))[0].lines] for a in (short, long)]
    assert_allclose(*drawn)
    for wrong in ([result], [*long, "theta"], [result.weights, "theta"]):
        with pytest.raises(TypeError, match=r'plot_quantity\(result, "sigma"\)'):
            bma.plot_quantity(*wrong)


@pytest.mark.slow
def test_other_plots_compute_what_they_draw_from_a_result():
    x, models = np.linspace(-1, 1, 20), {"flat": pm.Model(), "line": pm.Model()}
    for slope, model in enumerate(models.values()):
        with model:
            pm.Normal("y", pm.Normal("a") + slope * pm.Data("x", x), observed=np.sin(9 * x))
    result = bma.fit(models, **QUICK)
    assert axes(bma.plot_check(result))[0].get_title().startswith("calibration")
    assert axes(bma.plot_observables(result))[0].get_title() == "y"
    assert "prior width of a" in axes(bma.plot_sensitivity(result, "a"))[0].get_xlabel()
    weights = bma.stacking_weights(result, progressbar=False)
    (ax,) = axes(bma.plot_probabilities(weights))
    assert_allclose(ax.collections[0].get_offsets()[:, 0], sorted(weights.values, reverse=True))


def test_a_periodic_curve_is_resolved():
    t = np.r_[0, 59, RNG.uniform(0, 59, 20)]  # An even grid of 60 would meet one phase only.
    result = regression(lambda t: np.sin(2 * np.pi * t), np.sin(2 * np.pi * t), t=t)
    at, mean = (
        axes(bma.plot_predictions(result, "t", var_name="mu", overlay=True))[0].lines[0].get_data()
    )
    fine = np.linspace(0, 59, 5000)
    assert_allclose(np.interp(fine, at, mean), np.sin(2 * np.pi * fine), atol=0.03)


def test_a_fourier_basis_follows_time():
    t = np.arange(120.0)
    basis = np.column_stack([np.sin(t * np.pi / 6), np.cos(t * np.pi / 6)])
    result = regression(lambda t, F: t / 50 + F[:, 0], t / 50 + basis[:, 0], t=t, F=basis)
    plot = bma.plot_predictions(result, "t", var_name="mu", overlay=True)
    assert_allclose(axes(plot)[0].lines[0].get_ydata(), t / 50 + basis[:, 0], atol=0.01)
    assert "F following t" in note(plot)


@pytest.mark.slow
def test_matrices_and_indicators():
    X = np.column_stack([RNG.normal(size=(31, 2)), np.arange(31) % 3 == 0])
    dose, terms = RNG.normal(size=31), {"term": ["age", "size", "male"]}
    y, (age, size, _) = X @ [1, 2, 4] + dose, np.median(X, axis=0)
    result = regression(lambda X, dose: X @ np.array([1, 2, 4]) + dose, y, terms, X=X, dose=dose)
    options = {"var_name": "mu", "random_seed": 0}
    assert "X at each column's median" in note(bma.plot_predictions(result, "dose", **options))

    plot = bma.plot_predictions(result, "X[age]", by="X[male]", **options)
    for male, line in enumerate(axes(plot)[0].lines):
        expected = line.get_xdata() + 2 * size + 4 * male + np.median(dose)
        assert_allclose(line.get_ydata(), expected, atol=0.01)
    assert f"X[size] = {size:.3g}" in note(plot) and "male" not in note(plot)

    (ax,) = axes(bma.plot_predictions(result, "X[male]", overlay=True, **options))
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "1"]
    assert_allclose(ax.lines[1].get_xdata(), [1, 1])  # A bar, and no band between the levels.

    new = {"X": pd.DataFrame({"male": 0, "size": [1, 2], "age": age}), "dose": [0, 0]}
    (ax,) = axes(bma.plot_predictions(result, "X[size]", new, overlay=True, **options))
    assert_allclose(ax.lines[0].get_xydata(), [[1, age + 2], [2, age + 4]], atol=0.01)
    with pytest.raises(ValueError, match=r"as in 'X\[age\]'"):
        bma.plot_predictions(result, "age")


def test_it_says_when_it_averages_the_fitted_rows():
    x, z = np.repeat([1.0, 2, 3], 4), RNG.normal(size=12)
    plot = bma.plot_predictions(regression(lambda x: x + z, x + z, x=x), "x", var_name="mu")
    assert "the fitted rows, averaged over the rows at each value of x" in note(plot)
    assert_allclose(axes(plot)[0].lines[0].get_ydata(), (x + z).reshape(3, 4).mean(1), atol=0.01)


@pytest.mark.slow
def test_censored_points_are_marked():
    x = np.arange(6.0)
    with pm.Model() as model:
        latent = pm.Normal.dist(pm.Normal("b") * pm.Data("x", x))
        pm.Censored("y", latent, 0.5, 3.5, observed=x.clip(0.5, 3.5))
    plot = bma.plot_predictions(bma.fit({"one": model}, **QUICK), "x", overlay=True)
    marked = [points.get_offsets()[:, 0].tolist() for points in axes(plot)[0].collections[:3]]
    assert marked == [[0], [1, 2, 3], [4, 5]]
    assert "censored" in note(plot)


@pytest.mark.parametrize("x", ["time", "hours"])
@pytest.mark.slow
def test_a_dimension_of_the_response_is_the_axis(x):
    doses, hours = np.array([1.0, 5]), np.array([1.0, 2, 4])
    with pm.Model(coords={"dose": doses, "time": hours}) as model:
        mu = pm.Normal("b", 1, 1e-3) * doses[:, None] / pm.Data("hours", hours, dims="time")
        pm.Normal("y", mu, 0.1, observed=doses[:, None] / hours + 0.1, dims=("dose", "time"))
    result = bma.fit({"one": model}, **QUICK)
    _, high = axes(bma.plot_predictions(result, x, random_seed=0))
    assert (high.get_title(), high.get_xlabel()) == ("dose = 5", x)
    at, mean = high.lines[0].get_data()
    assert (at[0], at[-1], len(at) > 3) == (1, 4, x == "hours")  # Only an input can take a grid.
    assert_allclose(mean, 5 / at, atol=0.03)
    assert_allclose(high.collections[1].get_offsets(), np.c_[hours, 5 / hours + 0.1])
    assert len(axes(bma.plot_predictions(result, x, by="dose"))) == 1


def test_the_grid_is_fine_where_the_inputs_are_dense():
    dose = np.geomspace(0.1, 100, 10)
    result = regression(lambda dose: dose / (1 + dose), dose / (1 + dose), dose=dose)
    (ax,) = axes(bma.plot_predictions(result, "dose", var_name="mu", overlay=True))
    assert_allclose(np.interp(dose, *ax.lines[0].get_data()), dose / (1 + dose), atol=0.01)


@pytest.mark.parametrize(
    ("data", "z", "words"),
    [
        ({"x": [0.0, 9]}, 2, "z = 2"),
        (pd.DataFrame({"x": [0.0, 9], "unused": "a"}), 2, "z = 2"),
        ({"z": 7}, 7, "z = 7"),
        ({"z": [7]}, 7, "z = 7"),
        ({"x": [0.0, 9], "z": 7}, 7, "z = 7"),
    ],
)
def test_inputs_that_data_leaves_out_are_held(data, z, words):
    x, other = np.arange(10.0), np.array([0, 4, 1, 3, 2, 0, 4, 1, 3, 2.0])
    result = regression(lambda x, z: x + z, x + other, x=x, z=other)
    plot = bma.plot_predictions(result, "x", data, var_name="mu", overlay=True)
    at, mean = axes(plot)[0].lines[0].get_data()
    assert (at[0], at[-1]) == (0, 9) and words in note(plot)
    assert_allclose(mean, at + z, atol=0.02)


@pytest.mark.slow
def test_a_curve_for_a_new_group():
    x, group = np.arange(12.0), np.arange(12) % 3
    with pm.Model() as model:
        effect = pm.Normal("effect", 5, shape=3)[pm.Data("group", group)]
        pm.Normal("y", pm.Deterministic("mu", effect + pm.Data("x", x)), observed=x)
    options = {"var_name": "mu", "new_groups": "typical", "overlay": True}
    plot = bma.plot_predictions(bma.fit([model], **QUICK), "x", {"group": 3}, **options)
    at, mean = axes(plot)[0].lines[0].get_data()
    assert_allclose(mean, at + 5)


def test_a_series_gives_the_observed_points():
    quantity = times(hour=[1.0, 2, 4, 8], factor=np.ones(4))
    (ax,) = axes(bma.plot_quantity(quantity, observed=pd.Series([5.0, 7], [3, 6])))
    assert_allclose(ax.collections[1].get_offsets(), [[3, 5], [6, 7]])


def test_the_panels_of_a_forest_are_named_for_the_function():
    def doubled(posterior):
        return posterior["theta"] * xr.DataArray([2, 2], {"lot": ["A", "B"]})

    panels = axes(bma.plot_quantity(normal_fits(a=0, b=3), doubled))
    assert [ax.get_xlabel() for ax in panels] == ["doubled[A]", "doubled[B]"]
