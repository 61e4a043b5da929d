"""Forecasts, against closed forms and recursions written by hand."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal

import pymc_bma as bma
from pymc_bma.predictive.batch import Batch
from tests.predictive.fixed import DRAWS, assert_joint, predict

N, H = 40, 4
Y = np.random.default_rng(0).normal(size=N).cumsum()
START = pm.Normal.dist(0, 5)


def autoregression(past, rho, constant=0.0, sd=2.0):
    """The moments of the next steps."""
    path, response = list(past), [0.0] * len(rho) + [1.0]
    for _ in range(H):
        path.append(constant + np.dot(rho, path[: -len(rho) - 1 : -1]))
        response.append(np.dot(rho, response[: -len(rho) - 1 : -1]))
    shocks = sd * np.tril(linalg.toeplitz(response[len(rho) : -1]))
    return np.array(path[-H:]), shocks @ shocks.T


def scanned(name, s, **kwargs):
    def dist(s, size):
        def step(last, rng, s):
            rng, noise = pm.Normal.dist(0, s, rng=rng, return_next_rng=True)
            return 0.5 * last + 1 + noise, rng

        states = [pt.zeros((), "float64"), pt.random.shared_rng(seed=None)]
        return pytensor.scan(step, None, states, [s], n_steps=N, return_updates=False)[0]

    return pm.CustomDist(name, s, dist=dist, **kwargs)


def summed(name, s, **kwargs):
    return pm.CustomDist(name, s, dist=lambda s, n: pm.Normal.dist(1, s, size=n).cumsum(), **kwargs)


SERIES = {
    "AR": (lambda n, s, **k: pm.AR(n, [0.5, 0.3], s, init_dist=START, **k), [0.5, 0.3], 0),
    "AR, constant": (
        lambda n, s, **k: pm.AR(n, [1, 0.5], s, constant=True, init_dist=START, **k),
        [0.5],
        1,
    ),
    "walk": (lambda n, s, **k: pm.GaussianRandomWalk(n, 1, s, init_dist=START, **k), [1], 1),
    "SDE": (
        lambda n, s, **k: pm.EulerMaruyama(
            n, 0.25, lambda x, s: (-2 * x, 2 * s), (s,), init_dist=START, **k
        ),
        [0.5],
        0,
    ),
    "scan": (scanned, [0.5], 1),
    "cumsum": (summed, [1], 1),
}


@pytest.mark.parametrize("kind", SERIES)
def test_observed_and_latent_series(kind):
    series, rho, constant = SERIES[kind]
    mean, covariance = autoregression(Y, rho, constant)
    with pm.Model() as observed:
        series("y", pm.HalfNormal("s"), observed=Y)
    assert_joint(predict(observed, {}, steps=H)["y"], mean, covariance)
    with pm.Model() as latent:
        level = series("level", pm.HalfNormal("s"), shape=N)
        pm.Normal("y", level + pm.Data("x", Y), observed=Y)
    drawn = predict(latent, {"x": np.arange(H)}, ["y", "level"], steps=H, level=Y)
    assert_joint(drawn["y"], mean + np.arange(H), covariance + np.eye(H))
    assert_joint(drawn["y"] - drawn["level"].values, np.arange(H), np.eye(H))
    for model in (observed, latent):
        with pytest.raises(ValueError, match="forecast"):
            predict(model, {"x": np.arange(H)}, level=Y, new_groups="draw")


def filtered(z):
    return pytensor.scan(lambda z, last: 0.5 * last + z, z, pt.zeros(()), return_updates=False)


@pytest.mark.parametrize(
    ("build", "length", "rho"),
    [
        (pt.cumsum, N, 1),
        (lambda z: pt.concatenate([[0.0], z]).cumsum(), N - 1, 1),
        (lambda z: z.cumsum() - z.cumsum().mean() + Y.cumsum().mean(), N, 1),
        (filtered, N, 0.5),
    ],
)
def test_states_computed_from_innovations(build, length, rho):
    with pm.Model() as model:
        pm.Normal("y", build(pm.Normal("z", 0, 2, shape=length)), observed=Y)
    last = Y[:length] @ rho ** np.arange(length)[::-1]
    mean, covariance = autoregression([last], [rho])
    assert_joint(predict(model, {}, steps=H, z=Y[:length])["y"], mean, covariance + np.eye(H))


@pytest.mark.parametrize("form", ["array", "data", "lag as data"])
def test_a_regression_on_its_own_lags(form):
    with pm.Model() as model:
        y = pm.Data("series", Y) if form == "data" else Y
        first = pm.Data("lag", Y[1:-1]) if form == "lag as data" else y[1:-1]
        rho = pm.Normal("rho", shape=2)
        pm.Normal("y", rho[0] * first + rho[1] * y[:-2], pm.HalfNormal("s"), observed=y[2:])
    assert_joint(predict(model, {}, steps=H, rho=[0.5, 0.3])["y"], *autoregression(Y, [0.5, 0.3]))


def test_a_matrix_of_lags_of_two_series():
    series = np.c_[Y, np.sin(Y)]
    with pm.Model() as model:
        design = np.c_[np.ones(N - 2), series[1:-1], series[:-2]]
        pm.Normal("y", pt.dot(design, pm.Normal("b", shape=(5, 2))), 2, observed=series[2:])
    b = np.array([[1, 0], [0.5, 0], [0, 0.9], [0.3, 0], [0, -0.2]])
    first, second = autoregression(Y, [0.5, 0.3], 1), autoregression(np.sin(Y), [0.9, -0.2])
    drawn = predict(model, {}, steps=H, b=b)["y"].values.swapaxes(-1, -2)
    assert_joint(drawn, [first[0], second[0]], linalg.block_diag(first[1], second[1]))


def smoothed(y, gain):
    def step(y, last, gain):
        return last + gain * (y - last)

    return pytensor.scan(step, pt.as_tensor(y), pt.zeros(()), gain, return_updates=False)


FEEDBACK = {
    "lag": lambda y, r: r * y,
    "scan": smoothed,
    "cumsum": lambda y, r: (r * y).cumsum() / 200,
    "sum": lambda y, r: (pt.stack([r, -r / 3]) * np.c_[y, y]).sum(axis=1),
    "sort": lambda y, r: pt.sort(pt.stack([r * y, r * y]), axis=0)[0],
}


@pytest.mark.parametrize("rows", [40, 100])
@pytest.mark.parametrize("kind", FEEDBACK)
def test_feedback_leaves_the_innovations_white(kind, rows):
    """Each mean is a linear filter of the path before it. A sort cannot be done stepwise."""
    y = np.random.default_rng(0).normal(size=rows)
    with pm.Model() as model:
        pm.Normal("y", FEEDBACK[kind](y[:-1], pm.Normal("r")), observed=y[1:])
    weights = {
        "lag": [0.6],
        "scan": 0.6 * 0.4 ** np.arange(rows + H),
        "cumsum": np.full(rows + H, 0.003),
        "sum": [0.4],
        "sort": [0.6],
    }[kind]
    drawn = predict(model, {}, steps=H, r=0.6)["y"].values[0]
    means = signal.lfilter(weights, 1, np.c_[np.tile(y, (len(drawn), 1)), drawn])
    assert_joint(drawn - means[:, rows - 1 : -1], np.zeros(H), np.eye(H))


def test_feedback_takes_one_evaluation_however_long_the_forecast(monkeypatch):
    y, calls, evaluate = np.random.default_rng(0).normal(size=100), [], Batch.evaluate
    with pm.Model() as model:
        level = smoothed(y[:-1], pm.Normal("r")) + pm.Normal("shock", shape=99)
        pm.Normal("y", level, observed=y[1:])
    monkeypatch.setattr(Batch, "evaluate", lambda *args: calls.append(1) or evaluate(*args))
    drawn = predict(model, {}, steps=200, r=0.1, shock=np.zeros(99))["y"].values[0]
    assert len(calls) < 100
    assert drawn[:, -1].var() == pytest.approx(2 * (1 + 199 * 0.1**2), rel=0.12)


def test_two_responses_that_feed_each_other():
    first, second = Y, np.cos(Y)
    with pm.Model() as model:
        r = pm.Normal("r")
        a = pm.Normal("a", r * second[:-1], observed=first[1:])
        pm.Normal("b", a - r * first[:-1], observed=second[1:])
    drawn = predict(model, {}, steps=H, r=0.5)
    a, b = (np.c_[np.full(DRAWS, old[-1]), drawn[n][0]] for n, old in (("a", first), ("b", second)))
    shocks = np.c_[a[:, 1:] - 0.5 * b[:, :-1], b[:, 1:] - a[:, 1:] + 0.5 * a[:, :-1]]
    assert_joint(shocks, np.zeros(2 * H), np.eye(2 * H))


def test_exponential_smoothing_of_the_data():
    with pm.Model() as model:
        level = pytensor.scan(
            lambda y, last, gain: last + gain * (y - last),
            pt.as_tensor(Y[:-1]),
            pt.zeros(()),
            pm.Beta("gain", 1, 1),
            return_updates=False,
        )
        pm.Normal("y", level, observed=Y[1:])
    shocks = np.eye(H) + 0.3 * np.tri(H, k=-1)
    mean = np.full(H, 0.3 * Y @ 0.7 ** np.arange(N)[::-1])
    assert_joint(predict(model, {}, steps=H, gain=0.3)["y"], mean, shocks @ shocks.T)


def test_garch_goes_on_from_its_last_variance():
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfNormal("omega"), 0.2, 0.7, initial_vol=1.0, observed=Y)
    drawn, variance, white = predict(model, {}, steps=H)["y"].values[0], 1.0, []
    for y in Y:
        variance = 2 + 0.2 * y**2 + 0.7 * variance
    for y in drawn.T:
        white.append(y / np.sqrt(variance))
        variance = 2 + 0.2 * y**2 + 0.7 * variance
    assert_joint(np.transpose(white), np.zeros(H), np.eye(H))


def test_a_panel_and_a_walk_of_vectors():
    panel, within = np.array([Y, -Y]), np.array([[1, 0.5], [0.5, 2]])
    with pm.Model() as model:
        pm.AR("y", [0.5], pm.HalfNormal("s"), init_dist=START, observed=panel)
        start = pm.MvNormal.dist(np.zeros(2), within)
        pm.MvGaussianRandomWalk("z", np.zeros(2), cov=within, init_dist=start, observed=panel.T)
    drawn, (mean, covariance) = predict(model, {}, steps=H), autoregression(Y, [0.5])
    assert_joint(drawn["y"], [mean, -mean], np.kron(np.eye(2), covariance))
    assert_joint(drawn["z"], [panel[:, -1]] * H, np.kron(autoregression(Y, [1], sd=1)[1], within))


def test_a_walk_that_is_indexed_by_period_and_a_trend():
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", 0, 2, init_dist=START, shape=N // 2)
        pm.Normal("y", level[pm.Data("t", np.arange(N) // 2)] + pt.arange(N) / N, observed=Y)
    periods = np.array([0, 0, 1, 1])
    drawn = predict(model, {"t": 20 + periods}, steps=H, level=Y[:20])["y"]
    covariance = 4 * (1 + np.minimum.outer(periods, periods)) + np.eye(H)
    assert_joint(drawn, Y[19] + 1 + np.arange(H) / N, covariance)


@pytest.mark.parametrize(
    ("mean", "data", "message"),
    [
        (lambda x: x, {}, r"lack the inputs \['x'\]"),
        (lambda x: x, {"x": [1, 2]}, "4 steps"),
        (lambda x: np.sqrt(np.arange(N)), {}, "pm.Data"),
        (lambda x: x[::-1].cumsum()[::-1], {"x": np.ones(H)}, "fitted ones too"),
    ],
)
def test_what_a_forecast_lacks_is_named(mean, data, message):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * mean(pm.Data("x", np.sin(Y))), observed=Y)
    with pytest.raises(ValueError, match=message):
        predict(model, data, steps=H)


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-01-31", periods=N + H, freq="ME"),
        pd.bdate_range("2020-01-01", periods=N + H),
        pd.period_range("2020Q1", periods=N + H, freq="Q"),
        pd.Index(1900 + 5 * np.arange(N + H)),
    ],
)
def test_regular_labels_go_on(labels):
    with pm.Model(coords={"time": labels[:N]}) as model:
        pm.Normal("y", pm.Normal("m"), observed=Y, dims="time")
    found = predict(model, {}, steps=H).get_index("time")
    assert found.astype(str).tolist() == labels[N:].astype(str).tolist()


def test_each_path_of_an_average_comes_from_one_model():
    with pm.Model() as walk:
        pm.GaussianRandomWalk("y", pm.Normal("drift"), 1, init_dist=START, observed=Y)
    with pm.Model() as level:
        pm.Normal("y", pm.Normal("m", 0, 10), 1, observed=Y)
    result = bma.fit({"walk": walk, "level": level}, random_seed=1, progressbar=False)
    tree = result.with_weights([1, 1]).forecast(H, random_seed=1)
    paths, source = tree["predictions"]["y"].values, tree["sample_stats"]["source_model"].values
    ahead = 1 + np.arange(H)
    covariance = np.minimum.outer(ahead, ahead) + np.outer(ahead, ahead) / N
    assert_joint(paths[source == "walk"], Y[-1] + ahead * (Y[-1] - Y[0]) / N, covariance)
    assert_joint(paths[source == "level"], [Y.sum() / (N + 0.01)] * H, np.eye(H) + 1 / (N + 0.01))
    assert_allclose(np.mean(source == "walk"), 0.5)


@pytest.mark.parametrize("dtype", ["datetime64[ns]", str])
def test_a_column_of_dates_labels_the_steps(dtype):
    days = pd.date_range("2020-01-01", periods=8)
    with pm.Model(coords={"day": days[:5]}) as model:
        x = pm.Data("x", np.arange(5.0), dims="day")
        pm.Normal("y", pm.Normal("b", 1, 1e-4) * x, 1e-3, observed=np.arange(5.0), dims="day")
    result = bma.fit([model], draws=50, progressbar=False, random_seed=1)
    future = pd.DataFrame({"day": days[5:].astype(dtype), "x": [5.0, 6, 7]})
    found = result.forecast(3, future[::-1])["predictions"]["y"]
    assert_allclose(found.mean(["chain", "draw"]), [5, 6, 7], atol=0.01)
    with pytest.raises(ValueError, match="one row for each"):
        result.forecast(2, future[1:])
