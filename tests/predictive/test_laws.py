"""The four laws of prediction: what obeys them is given, and what breaks one is noticed."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import special, stats

from pymc_bma.predictive import growth, planning, regimes
from tests.predictive.fixed import DRAWS, assert_joint, conditional, predict
from tests.predictive.random_graphs import CALLS, held_out_density, outcome

pytestmark = pytest.mark.filterwarnings("ignore:Data in y contains missing")

N = 40
T = np.arange(N)
X, Y = np.random.default_rng(1).normal(size=(2, N))
DAYS = pd.date_range("2020-01-01", periods=N + 4)
SEEN = ~np.isin(T, [5, 20, N - 1])
START = pm.Normal.dist()


def with_mean(mean, labels=None):
    with pm.Model(coords={} if labels is None else {"row": labels}) as model:
        mu = mean(pm.Data("x", X, dims="row"), pm.Normal("b"))
        pm.Normal("y", pm.Deterministic("mu", mu, dims="row"), observed=Y, dims="row")
    return model


def mu(model, data, **options):
    return predict(model, data, ["mu"], count=2, **options)["mu"].values[0, 0]


@pytest.mark.slow
def test_random_graphs_agree_with_plain_numpy():
    found = [outcome(seed, CALLS[seed % len(CALLS)]) for seed in range(125)]
    assert [about for verdict, about in found if verdict == "wrong"] == []
    assert sum(verdict == "refused" for verdict, _ in found) <= 10


# The rewriting, broken on purpose


def without_statistics(monkeypatch):
    find = planning.find_statistics
    monkeypatch.setattr(
        planning, "find_statistics", lambda *a, **k: replace(find(*a, **k), kept={})
    )


def test_a_mean_that_is_computed_anew_breaks_the_first_law(monkeypatch):
    model = with_mean(lambda x, b: b * (x - x.mean()))
    assert_allclose(mu(model, {"x": [3.0]}), 2 * (3 - X.mean()))
    without_statistics(monkeypatch)
    with pytest.raises(ValueError, match="predicted alone"):
        mu(model, {"x": [3.0]})


def test_a_setting_that_reaches_the_past_breaks_the_second_law(monkeypatch):
    model = with_mean(lambda x, b: (pm.Data("h", 1.0) * x).cumsum())
    assert_allclose(mu(model, {"x": 1, "h": 3}, steps=1), X.sum() + 3)
    monkeypatch.setattr(regimes, "_where", lambda is_new, new, old: new)
    with pytest.raises(ValueError, match="fitted ones too"):
        mu(model, {"x": 1, "h": 3}, steps=1)


def test_a_step_that_keeps_its_fitted_input_breaks_the_third_law(monkeypatch):
    model = with_mean(lambda x, b: b * pt.exp(x))
    assert_allclose(mu(model, {"x": X + 1}, same_rows=True), 2 * np.exp(X + 1))
    frozen = lambda _, step, __: {0: X} if model["x"] in step.inputs else {}  # noqa: E731
    monkeypatch.setattr(growth, "_changed_inputs", frozen)
    with pytest.raises(ValueError, match="'x' would be ignored"):
        mu(model, {"x": X + 1}, same_rows=True)


def test_a_range_that_keeps_its_length_breaks_the_fourth_law(monkeypatch):
    model = with_mean(lambda x, b: b * pt.arange(N))
    assert_allclose(mu(model, {}, steps=2), [2 * N, 2 * N + 2])
    monkeypatch.setattr(growth, "_changed_inputs", lambda *_: {})
    with pytest.raises(ValueError, match="fixed to the fitted rows"):
        mu(model, {}, steps=2)


# Rows alone

READERS = {
    "qr": lambda x: pt.linalg.qr(pt.stack([x, x**2], axis=1), mode="economic")[0][:, 1],
    "rank": lambda x: pt.argsort(pt.argsort(x)) / N,
    "rank, summed": lambda x: (x[:, None] > x).sum(axis=1).cumsum() / N,
}


@pytest.mark.parametrize("options", [{}, {"same_rows": True}])
@pytest.mark.parametrize("name", READERS)
def test_a_row_that_reads_the_others_is_refused(name, options):
    with pytest.raises(ValueError, match="depends on the other rows"):
        mu(with_mean(lambda x, b: b * READERS[name](x)), {"x": X**2}, **options)


def test_a_lag_or_a_neighbour_is_clear_only_at_the_same_rows():
    model = with_mean(lambda x, b: b * pt.concatenate([[0.0], x[:-1]]))
    assert_allclose(mu(model, {"x": Y}, same_rows=True), 2 * np.r_[0, Y[:-1]])
    with pytest.raises(ValueError, match="forecast"):
        mu(model, {"x": Y[:5]})
    near = np.roll(np.eye(N), 1, 0) + np.roll(np.eye(N), -1, 0)
    model = with_mean(lambda x, b: b * pt.dot(near, x))
    assert_allclose(mu(model, {"x": Y}, same_rows=True), 2 * near @ Y)


def test_a_whitened_design_keeps_its_fitted_factor():
    design = np.c_[X, Y]
    with pm.Model() as model:
        x = pm.Data("X", design)
        white = x @ pt.linalg.inv(pt.linalg.cholesky(x.T @ x)).T
        pm.Normal("y", pm.Deterministic("mu", white @ pm.Normal("b", shape=2)), observed=Y)
    fitted = np.linalg.solve(np.linalg.cholesky(design.T @ design), design.T).T @ [1.0, 3.0]
    assert_allclose(mu(model, {"X": design[:5]}, b=[1.0, 3.0]), fitted[:5])


def test_shares_within_consecutive_rows():
    model = with_mean(lambda x, b: pt.special.softmax((b * x).reshape((-1, 4)), axis=1).ravel())
    assert_allclose(mu(model, {"x": Y[:4]}), np.exp(2 * Y[:4]) / np.exp(2 * Y[:4]).sum())


def test_a_prior_scaled_by_the_predictor():
    model = with_mean(lambda x, b: pm.Normal("c", 0, 2.5 / x.std()) * x)
    assert_allclose(mu(model, {"x": [1.0, 2.0]}), [2, 4])


def test_a_statistic_keeps_its_value_behind_a_reshaping():
    with pm.Model() as model:
        x = pm.Data("x", X.reshape(4, 10))
        mean = pm.Deterministic("mu", pm.Normal("b") * (x - x.mean()))
        pm.Normal("y", mean.ravel(), observed=Y)
    found = mu(model, {"x": X.reshape(4, 10) + 1}, same_rows=True)
    assert_allclose(found.ravel(), 2 * (X + 1 - X.mean()))


# Entries of an input


def looping(dims):
    hours = np.array([1.0, 2, 4])
    with pm.Model(coords={"hour": hours}) as model:
        dose, k = pm.Data("dose", [1.0, 2.0], dims=dims and dims[0]), pm.LogNormal("k")
        curves = pt.stack([dose[i] * pt.exp(-k * hours) for i in range(2)])
        pm.Normal("y", pm.Deterministic("mu", curves), observed=np.ones((2, 3)), dims=dims)
    return model


@pytest.mark.parametrize("dims", [None, ("arm", "hour")])
@pytest.mark.parametrize("same_rows", [False, True])
def test_new_doses_reach_a_model_that_loops_over_them(same_rows, dims):
    found = mu(looping(dims), {"dose": [10.0, 20.0]}, same_rows=same_rows)
    assert_allclose(found[:, 0], np.exp(-2) * np.array([10, 20]))
    with pytest.raises(ValueError, match=r"fixed to the fitted rows|fitted shape"):
        mu(looping(dims), {"dose": [10.0, 20.0, 30.0]}, same_rows=same_rows)


def test_a_loop_over_one_input_beside_another():
    def mean(x, b):
        dose = pm.Data("dose", Y)
        return pt.stack([b * dose[i] for i in range(N)]) + x

    assert_allclose(mu(with_mean(mean), {"x": Y, "dose": X}), 2 * X + Y)


def test_a_column_that_is_read_at_its_first_row():
    model = with_mean(lambda x, b: pm.Data("dose", np.ones(N), dims="row")[0] * pt.exp(b * x))
    assert_allclose(mu(model, {"x": [0.0, 1.0], "dose": [5, 5]}), [5, 5 * np.exp(2)])
    assert_allclose(mu(model, {"x": 0, "dose": 1}, steps=1), 1)
    with pytest.raises(ValueError, match="'dose' would be ignored"):
        mu(model, {"x": 0, "dose": 5}, steps=1)


def test_a_baseline_that_a_what_if_changes_is_unclear():
    model = with_mean(lambda x, b: b * (x - x[0]))
    assert_allclose(mu(model, {"x": X + T}, same_rows=True), 2 * (X + T - X[0]))
    with pytest.raises(ValueError, match="unclear"):
        mu(model, {"x": X + 1}, same_rows=True)


def test_a_sum_over_something_else_than_rows_is_not_kept():
    model = with_mean(lambda x, b: b * x * pm.Data("doses", [1.0, 2.0]).sum())
    assert_allclose(mu(model, {"x": [1.0], "doses": [2.0, 3.0]}), 10)
    with pytest.raises(ValueError, match="'doses' would be ignored"):
        mu(model, {"x": [1.0], "doses": [2.0, 3.0, 4.0]})


# Settings


@pytest.mark.parametrize("indexed", [False, True])
def test_a_new_harvest_rate_goes_on_from_the_fitted_stock(indexed):
    def harvested(stock, r, h):
        return stock + r * stock * (1 - stock / 10) - h * stock

    with pm.Model() as model:
        settings = [pm.LogNormal("r"), pm.Data("harvest", 0.0)]
        start = pt.ones((), "float64")
        stock = pytensor.scan(harvested, None, start, settings, n_steps=N, return_updates=False)
        stock = stock[pm.Data("t", T)] if indexed else stock
        pm.Normal("y", pm.Deterministic("mu", stock), observed=Y)
    path = [1.0]
    for h in [0] * N + [0.4] * 2:
        path.append(harvested(path[-1], 0.3, h))
    data = {"harvest": 0.4} | ({"t": [N, N + 1]} if indexed else {})
    assert_allclose(mu(model, data, steps=2, r=0.3), path[-2:])


SERIES = {
    "walk": lambda h, **k: pm.GaussianRandomWalk("y", 0, h, init_dist=START, **k),
    "AR": lambda h, **k: pm.AR("y", [1.0], h, init_dist=START, **k),
    "lag": lambda h, observed: pm.Normal("y", observed[:-1], h, observed=observed[1:]),
}


@pytest.mark.parametrize("kind", SERIES)
def test_a_series_goes_on_with_a_new_noise(kind):
    with pm.Model() as model:
        SERIES[kind](pm.HalfNormal("s") * pm.Data("h", 1.0), observed=Y)
    drawn = predict(model, {"h": 1.5}, steps=2)["y"]
    assert_joint(drawn, [Y[-1]] * 2, 9 * np.array([[1, 1], [1, 2]]))
    held = {"y": [1.0, 3.0], "h": 1.5}
    if kind == "AR":
        with pytest.raises(ValueError, match="value for each row"):
            held_out_density(model, held, {})
    else:
        expected = stats.norm([Y[-1], 1], 3).logpdf([1, 3]).sum()
        assert_allclose(held_out_density(model, held, {}), expected)


RUNNING_ON = {
    "convolution": (lambda x, h: pt.signal.convolve1d(x, pt.stack([0, h]))[:N], [3 * X[-1], 3]),
    "scan": (
        lambda x, h: pytensor.scan(
            lambda s, h: s + h, None, x.sum() * 0, h, n_steps=N + 10, return_updates=False
        )[:N],
        [N + 3, N + 6],
    ),
    "season": (lambda x, h: pt.tile(h * pm.Normal("s", shape=12), 4)[:N], 3 * X[4:6]),
}


@pytest.mark.parametrize("kind", RUNNING_ON)
def test_a_setting_holds_from_the_next_step_in_an_array_that_is_longer_than_the_rows(kind):
    build, expected = RUNNING_ON[kind]
    model = with_mean(lambda x, b: build(x, pm.Data("h", 1.0)))
    assert_allclose(mu(model, {"x": 1, "h": 3}, steps=2, s=X[:12]), expected)


@pytest.mark.parametrize("seen", [slice(None), SEEN])
def test_a_lag_reads_the_last_fitted_step_under_the_fitted_setting(seen):
    with pm.Model() as model:
        start, h = pt.zeros((), "float64"), pm.Normal("b") * pm.Data("h", 1.0)
        total = pytensor.scan(lambda s, h: s + h, None, start, h, n_steps=N, return_updates=False)
        mean = pm.Deterministic("mu", pt.concatenate([[0.0], total[:-1]]))
        pm.Normal("y", mean[seen], observed=Y[seen])
    assert_allclose(mu(model, {"h": 3}, steps=2), [2 * N, 2 * N + 6])


def test_a_setting_in_named_dimensions():
    with pm.Model(coords={"row": T}) as model:
        mean = pmd.Normal("b") * pmd.Data("h", 1.0, dims=()) * pmd.Data("x", X, dims="row")
        pmd.Normal("y", pmd.Deterministic("mu", mean), observed=pmd.as_xtensor(Y, dims=["row"]))
    assert_allclose(mu(model, {"x": [1, 2], "h": 3}, steps=2), [6, 12])


def test_a_setting_in_the_mean_of_a_process_moves_the_new_rows():
    with pm.Model() as model:
        shift = pm.Data("shift", 0.0)
        gp = pm.gp.Marginal(mean_func=lambda _: shift, cov_func=pm.gp.cov.ExpQuad(1, 2.0))
        gp.marginal_likelihood("y", pm.Data("x", X)[:, None], Y, sigma=pm.HalfNormal("s"))
    x = np.r_[X, 0.5]
    kernel = np.exp(-((x - x[:, None]) ** 2) / 8) + 4 * np.eye(N + 1)
    mean, covariance = conditional(np.zeros(N + 1), kernel, Y)
    assert_joint(predict(model, {"x": [0.5], "shift": 10})["y"], mean + 10, covariance)


# Gaps, seasons and lags


@pytest.mark.parametrize("how", ["nan", "mask", "index"])
def test_a_latent_walk_with_gaps(how):
    with pm.Model(coords={"day": DAYS[:N]}) as model:
        level = pm.GaussianRandomWalk("level", 0, 2, init_dist=START, dims="day")
        mean = level + pm.Data("x", X, dims="day")
        if how == "nan":
            pm.Normal("y", mean, observed=np.where(SEEN, Y, np.nan), dims="day")
        else:
            pm.Normal("y", mean[SEEN if how == "mask" else T[SEEN]], observed=Y[SEEN])
    options = {"steps": 2, "level": Y, "y_unobserved": np.zeros(3)}
    drawn = predict(model, {"x": [1, 2]}, ["y", "level"], **options)
    assert_joint(drawn["y"], Y[-1] + np.array([1, 2]), [[5, 4], [4, 9]])
    assert drawn["level"].get_index("day").equals(DAYS[N : N + 2])


def test_an_observed_series_goes_on_from_its_imputed_end():
    with pm.Model() as model:
        pm.AR("y", [0.5], init_dist=START, observed=np.where(SEEN, Y, np.nan))
    assert_joint(predict(model, {}, steps=1, y_unobserved=[0, 0, 6.0])["y"], [3], [[1]])


def test_a_panel_with_gaps_has_new_rows_and_steps():
    panel = np.where(SEEN, Y, np.nan).reshape(2, 20)
    with pm.Model(coords={"unit": ["a", "b"], "day": DAYS[:20]}) as model:
        mean = pm.Normal("b", dims="unit")[:, None] * pm.Data("x", X[:20], dims="day")
        pm.Normal("y", mean, pm.HalfNormal("s", shape=(2, 1)), observed=panel, dims=("unit", "day"))
    values = {"b": [1.0, 3.0], "s": [[1.0], [2.0]], "y_unobserved": np.zeros(3)}
    for options in ({}, {"steps": 1}):
        drawn = predict(model, {"x": [2.0]}, **options, **values)["y"]
        assert_joint(drawn, [2, 6], np.diag([1, 4]))


def test_a_deterministic_of_a_response_with_gaps():
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", X)
        pm.Deterministic("mu", 2 * pm.Normal("y", mean, 1e-9, observed=np.where(SEEN, Y, np.nan)))
    assert_allclose(mu(model, {"x": [1, 2]}, steps=2, y_unobserved=np.zeros(3)), [4, 8])


@pytest.mark.parametrize("index", [lambda: 2 * T, lambda: pm.Data("t", 2 * T)])
def test_a_forecast_is_never_of_the_fitted_steps(index):
    with pm.Model() as model:
        mean = pm.Deterministic("mu", pm.Normal("b") * pt.arange(2 * N))
        pm.Normal("y", mean[index()], observed=Y)
    with pytest.raises(ValueError, match="fixed to the fitted rows"):
        mu(model, {}, steps=2)


SEASONS = {
    "tile": lambda s: pt.tile(s, 4)[:N],
    "long tile": lambda s: pt.tile(s, 30)[:N],
    "joined": lambda s: pt.concatenate([s, s, s, s[:4]]),
    "index": lambda s: s[T % 12],
    "indicators": lambda s: pt.dot(np.eye(12)[T % 12], s),
}


@pytest.mark.parametrize("kind", SEASONS)
def test_seasons_go_on(kind):
    model = with_mean(lambda x, b: SEASONS[kind](pm.Normal("s", shape=12)))
    assert_allclose(mu(model, {}, steps=30, s=X[:12]), X[np.arange(N, N + 30) % 12])


def test_two_spells_are_no_season():
    with pytest.raises(ValueError, match="fixed to the fitted rows"):
        mu(with_mean(lambda x, b: b * (T // 10 % 2)), {}, steps=2)
    spells = lambda x, b: pt.concatenate([pt.full(10, b), pt.full(20, -b), pt.full(10, b)])  # noqa: E731
    with pytest.raises(ValueError, match="fixed to the fitted rows"):
        mu(with_mean(spells), {}, steps=2)


def test_an_evenly_spaced_trend_is_right_at_its_last_step():
    found = mu(with_mean(lambda x, b: b * pt.geomspace(1, 2, N)), {}, steps=12)
    assert_allclose(found, 2 * 2 ** (np.arange(N, N + 12) / (N - 1)), rtol=1e-5)


@pytest.mark.parametrize("form", ["apart", "matrix", "same step", "same step, matrix"])
def test_series_that_read_each_other(form):
    first = X[1:] if "same" in form else X[:-1]
    with pm.Model() as model:
        c = pm.Normal("c")
        mean = pt.dot(np.c_[first, Y[:-1]], pt.stack([c, 0])) if "matrix" in form else c * first
        pm.Normal("v", mean, observed=Y[1:])
        pm.Normal("u", c * Y[:-1], observed=X[1:])
    drawn = predict(model, {}, steps=3, c=0.5)
    u, v = (np.c_[np.full(DRAWS, old[-1]), drawn[n][0]] for n, old in (("u", X), ("v", Y)))
    read = u[:, 1:] if "same" in form else u[:, :-1]
    assert_joint(np.c_[u[:, 1:] - v[:, :-1] / 2, v[:, 1:] - read / 2], np.zeros(6), np.eye(6))
    assert predict(model, {}, ["u"], steps=3, count=2)["u"].shape == (1, 2, 3)


def test_a_panel_with_time_on_its_second_axis():
    panel = np.array([X, Y])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * panel[:, :-1], observed=panel[:, 1:])
    mean = np.outer(panel[:, -1], [0.5, 0.25])
    covariance = np.kron(np.eye(2), [[1, 0.5], [0.5, 1.25]])
    assert_joint(predict(model, {}, steps=2, b=0.5)["y"], mean, covariance)


def test_a_long_lag_counts_unless_it_could_be_chance():
    for y in (Y, (Y > 0) * 1.0):
        with pm.Model() as model:
            pm.Normal("y", pm.Deterministic("mu", pm.Normal("b") * y[:18]), observed=y[12:30])
        if y is Y:
            assert_allclose(mu(model, {}, steps=3), 2 * Y[18:21])
    with pytest.raises(ValueError, match="fixed to the fitted rows"):
        mu(model, {}, steps=3)


# Labels


def test_rows_are_matched_by_label():
    labels = [f"row {k}" for k in T]
    table = pd.DataFrame({"x": Y}, labels).sort_index()
    model = with_mean(lambda x, b: b * x, labels)
    for data in (table, {"x": xr.DataArray(table["x"], dims="row")}):
        assert_allclose(mu(model, data, same_rows=True), 2 * Y)
    assert_allclose(mu(model, table, coords={"row": labels}), 2 * Y)
    with pytest.raises(ValueError, match="one row for each"):
        mu(model, table.rename({"row 3": "other"}), same_rows=True)


def test_a_shuffled_numbering_could_go_by_position_or_by_label():
    with pytest.raises(ValueError, match="by position or by label"):
        mu(with_mean(lambda x, b: b * x, T[::-1]), pd.DataFrame({"x": Y}), same_rows=True)


def test_steps_are_matched_by_date():
    model = with_mean(lambda x, b: (b * x).cumsum(), DAYS[:N])
    future = pd.DataFrame({"x": Y[:4], "y": X[:4]}, DAYS[N:])
    expected = 2 * (X.sum() + Y[:4].cumsum())
    assert_allclose(mu(model, future[::-1], steps=4), expected)
    found = held_out_density(model, future[::-1], {})
    assert_allclose(found, stats.norm(expected).logpdf(X[:4]).sum())
    with pytest.raises(ValueError, match="one row for each"):
        mu(model, future[1:], steps=3)
    with pytest.raises(ValueError, match=r"afresh.*forecast"):
        mu(model, future)
    assert_allclose(mu(model, {"x": Y[:4]}), 2 * Y[:4].cumsum())


def test_dates_that_run_backwards_have_no_next_step():
    with pytest.raises(ValueError, match="order of time"):
        mu(with_mean(lambda x, b: b * pt.arange(N), DAYS[:N][::-1]), {}, steps=2)


# Typical groups, the boundary of an HSGP, and size

TYPICAL = {
    "truncated": (
        lambda **k: pm.TruncatedNormal("a", 1, 3, lower=0, **k),
        stats.truncnorm(-1 / 3, np.inf, 1, 3).mean(),
    ),
    "bounded": (
        lambda **k: pm.TruncatedNormal("a", 1, 3, lower=0, upper=4, **k),
        stats.truncnorm(-1 / 3, 1, 1, 3).mean(),
    ),
    "half-normal": (lambda **k: pm.HalfNormal("a", 3, **k), stats.halfnorm(0, 3).mean()),
    "log-normal": (lambda **k: pm.LogNormal("a", 1, 3, **k), np.e),
    "logit-normal": (
        lambda **k: pm.LogitNormal("a", 1, 1, **k),
        stats.norm(1, 1).expect(special.expit),
    ),
    "Cauchy": (lambda **k: pm.Cauchy("a", 1, 3, **k), 1),
    "half-Cauchy": (lambda **k: pm.HalfCauchy("a", 3, **k), 3),
    "truncated gamma": (
        lambda **k: pm.Truncated("a", pm.Gamma.dist(2, 1), upper=3, **k),
        stats.gamma(2).expect(ub=3, conditional=True),
    ),
}


@pytest.mark.parametrize("prior", TYPICAL)
def test_a_typical_group_sits_at_its_priors_location(prior):
    build, expected = TYPICAL[prior]
    model = with_mean(lambda x, b: build(shape=2)[pm.Data("g", T % 2)])
    found = mu(model, {"g": [0, 2]}, a=[0.25, 0.5], new_groups="typical")
    assert_allclose(found, [0.25, expected], rtol=1e-4)


@pytest.mark.parametrize("boundary", [{"c": 1.5}, {"L": [1.5 * 19.5]}])
def test_an_hsgp_ends_at_its_boundary(boundary):
    with pm.Model() as model:
        gp = pm.gp.HSGP(m=[8], cov_func=pm.gp.cov.ExpQuad(1, 6.0), **boundary)
        pm.Normal("y", gp.prior("mu", pm.Data("t", T[:, None] * 1.0)), observed=Y)
    values = {"mu_hsgp_coeffs": X[:8]}
    assert mu(model, {"t": [[-9.0], [48.0]]}, **values).shape == (2,)
    for t in (-10.0, 49.0):
        with pytest.raises(ValueError, match="past its boundary"):
            mu(model, {"t": [[t]]}, **values)


LONG = {
    "AR": lambda s, y: pm.AR("y", [s / 4], init_dist=START, observed=y),
    "GARCH": lambda s, y: pm.GARCH11("y", s, 0.2, 0.7, initial_vol=1.0, observed=y),
    "lag": lambda s, y: pm.Normal("y", pm.Deterministic("mu", s * y[:-1]), observed=y[1:]),
}


@pytest.mark.parametrize("kind", LONG)
def test_one_step_needs_no_array_of_draws_by_history(kind):
    steps, draws = 500, 20_000
    with pm.Model() as model:
        LONG[kind](pm.HalfNormal("s"), np.random.default_rng(0).normal(size=steps))
    tracemalloc.start()
    try:
        predict(model, {}, ["mu" if kind == "lag" else "y"], steps=1, count=draws)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * steps * draws / 2


# Each likelihood, and its log density at 0.5 and 5 for a location and a scale.
BOUNDED = {
    "censored": (
        lambda mu, sd, top: pm.Censored("y", pm.Normal.dist(mu, sd), None, top, observed=Y),
        lambda mu, sd: stats.norm.logpdf(0.5, mu[0], sd) + stats.norm.logsf(5, mu[1], sd),
    ),
    "truncated": (
        lambda mu, sd, top: pm.Truncated("y", pm.Logistic.dist(mu, sd), None, top, observed=Y),
        lambda mu, sd: sum(
            stats.logistic.logpdf([0.5, 5], mu, sd) - stats.logistic.logcdf(5, mu, sd)
        ),
    ),
    "truncated normal": (
        lambda mu, sd, top: pm.TruncatedNormal("y", mu, sd, upper=top, observed=Y),
        lambda mu, sd: sum(stats.norm.logpdf([0.5, 5], mu, sd) - stats.norm.logcdf(5, mu, sd)),
    ),
    "mixed": (
        lambda mu, sd, _: pm.NormalMixture("y", [0.5, 0.5], pt.stack([mu, -mu], 1), sd, observed=Y),
        lambda mu, sd: np.log(stats.norm.pdf([0.5, 5], [mu, -mu], sd).mean(axis=0)).sum(),
    ),
}


@pytest.mark.parametrize(("sd", "top"), [(1.5, 5.0), (1.0, 4.0)], ids=["kept", "changed"])
@pytest.mark.parametrize("kind", BOUNDED)
def test_held_out_rows_of_a_bounded_or_mixed_likelihood_have_their_own_settings(kind, sd, top):
    build, density = BOUNDED[kind]
    with pm.Model() as model:
        build(pm.Normal("b") * pm.Data("x", X), pm.Data("sd", sd), pm.Data("top", top))
    held = {"x": [1.0, 2.0], "y": [0.5, 5.0], "sd": 1.5} | ({} if kind == "mixed" else {"top": 5.0})
    assert_allclose(held_out_density(model, held, {}), density(np.array([2.0, 4]), 1.5))


@pytest.mark.parametrize("count", [1, 3, N])
@pytest.mark.parametrize("seen", [SEEN, T[SEEN]], ids=["mask", "index"])
def test_new_rows_of_a_response_that_a_mask_picks(seen, count):
    with pm.Model() as model:
        x = pm.Data("x", X)
        mean = pm.Normal("b") * (x - x.mean())
        pm.Normal("y", mean[seen] + x[seen] ** 2, 1e-9, observed=Y[seen])
    new = np.linspace(3, 1, count)
    drawn = predict(model, {"x": new}, count=2)["y"].values[0, 0]
    assert_allclose(drawn, 2 * (new - X.mean()) + new**2, atol=1e-6)


@pytest.mark.parametrize("other", ["rank", "two masks", "predictor"])
def test_a_mask_hides_nothing_that_is_unknown_at_new_rows(other):
    with pm.Model() as model:
        mean = pm.Normal("b") * pm.Data("x", X)
        if other == "two masks":
            pm.Normal("z", mean[~SEEN], observed=Y[~SEEN])
        extra = {"rank": pt.argsort(pt.argsort(model["x"][SEEN])), "predictor": T[SEEN]}
        pm.Normal(
            "y",
            mean[T[SEEN] if other == "predictor" else SEEN] + extra.get(other, 0),
            observed=Y[SEEN],
        )
    with pytest.raises(ValueError, match=r"other rows|fixed to the fitted rows|would change"):
        predict(model, {"x": [1.0, 2.0]})
