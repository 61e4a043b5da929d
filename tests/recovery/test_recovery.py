from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_bma as bma
from pymc_bma.execution import remote
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.recovery import leakage, simulation, study

QUICK = {"cores": 1, "progressbar": False, "random_seed": 1, "tolerance": 0.05}
ROWS = 8


def model_of(build):
    with pm.Model() as model:
        build()
    return model


def normal_mean(y=np.zeros(ROWS)):  # noqa: B008
    return {
        "null": model_of(lambda: pm.Normal("y", 0, observed=y)),
        "effect": model_of(lambda: pm.Normal("y", pm.Normal("mean"), observed=y)),
    }


def shifted(means=(0, 1)):
    """Models without parameters, whose fits cost next to nothing."""
    return {f"at {m}": model_of(lambda m=m: pm.Normal("y", m, observed=[0.0, 0.0])) for m in means}


def exact_log_bayes_factor(mean):
    return stats.norm.logpdf(mean, 0, np.sqrt(1 + 1 / ROWS)) - stats.norm.logpdf(
        mean, 0, ROWS**-0.5
    )


def from_table(log_evidence, source="prior"):
    names = list("abcd"[: len(log_evidence)])
    cells = [[[(x, 0.0, "") for x in row] for row in own] for own in log_evidence]
    return bma.ModelRecovery.of(names, cells, np.zeros(len(names)), source)


@pytest.fixture
def simulated(monkeypatch):
    """The data sets of a study on one core, which takes the true models in turn."""
    seen, simulate = [], simulation.Simulator.__call__

    def spy(self, *args):
        seen.append(simulate(self, *args))
        return seen[-1]

    monkeypatch.setattr(simulation.Simulator, "__call__", spy)
    return seen


def by_task(values):
    """Values over (true, simulation, model), in the order of `simulated`."""
    return values.transpose("simulation", "true", "model").values.reshape(-1, len(values))


@pytest.mark.slow
def test_a_normal_mean_matches_its_closed_form(simulated):
    count = 60
    recovery = bma.model_recovery(normal_mean(), simulations=count, **QUICK)
    y = np.array([data["y"] for data in simulated])
    logs, errors = by_task(recovery.log_evidence), by_task(recovery.mcse)
    assert logs[:, 0] == pytest.approx(stats.norm.logpdf(y).sum(axis=1))
    gaps = (logs[:, 1] - logs[:, 0] - exact_log_bayes_factor(y.mean(axis=1))) / errors[:, 1]
    assert 0.6 < np.sqrt(np.mean(gaps**2)) < 1.4
    # The effect is chosen where n * mean^2 > (1 + 1 / n) log(1 + n).
    edge = (1 + 1 / ROWS) * np.log(1 + ROWS)
    exact = stats.chi2.sf([edge, edge / (1 + ROWS)], 1)
    found = recovery.confusion.sel(chosen="effect").values
    assert np.all(np.abs(found - exact) < 3 * np.sqrt(exact * (1 - exact) / count))
    assert recovery.confusion.sum("chosen").values == pytest.approx(1)
    assert not recovery.failed.any()
    assert recovery.problems.empty


def test_the_old_observations_play_no_part():
    one, other = (
        bma.model_recovery(normal_mean(y), simulations=1, **QUICK).log_evidence
        for y in (np.zeros(ROWS), np.arange(ROWS) + 50.0)
    )
    xr.testing.assert_identical(one, other)


@pytest.mark.slow
def test_a_prior_that_reads_an_observed_variable_follows_each_data_set(simulated):
    def build(sd):
        first = pm.Normal("first", 0, 3, observed=[0.0])
        pm.Normal("second", pm.Normal("state", first, sd), observed=[0.0])

    models = {str(sd): model_of(lambda sd=sd: build(sd)) for sd in (1, 2)}
    recovery = bma.model_recovery(models, simulations=2, **QUICK)
    first, second = (np.array([data[name] for data in simulated]) for name in ("first", "second"))
    exact = stats.norm.logpdf(first, 0, 3) + stats.norm.logpdf(second, first, np.sqrt([2, 5]))
    assert by_task(recovery.log_evidence) == pytest.approx(exact, abs=0.05)


@pytest.mark.slow
def test_a_result_is_simulated_from_its_posteriors(simulated):
    y = np.full(ROWS, 4.5)
    result = bma.fit(normal_mean(y), model_prior=[3, 1], **QUICK)
    recovery = bma.model_recovery(result, simulations=8, **QUICK)
    means = np.array([data["y"].mean() for data in simulated]).reshape(-1, 2)
    assert means.mean(axis=0) == pytest.approx([0, 4], abs=0.6)
    assert np.exp(recovery.log_prior) == pytest.approx([0.75, 0.25])
    with pytest.raises(ValueError, match="from the priors"):
        recovery.calibration()


@pytest.mark.slow
def test_a_multilevel_model_has_its_exact_evidence(simulated):
    group = np.repeat(np.arange(15), 2)

    def build(scale):
        effect = pm.Normal("effect", pm.Normal("mean"), scale, shape=15)
        pm.Normal("y", effect[group], observed=pm.Data("data", np.zeros(30)))

    models = {str(s): model_of(lambda s=s: build(s)) for s in (0.5, 2)}
    recovery = bma.model_recovery(models, simulations=1, **QUICK)
    covariances = [1 + s**2 * (group == group[:, None]) + np.eye(30) for s in (0.5, 2)]
    exact = [
        [stats.multivariate_normal(cov=c).logpdf(d["y"]) for c in covariances] for d in simulated
    ]
    assert by_task(recovery.log_evidence) == pytest.approx(np.array(exact), abs=0.05)


@pytest.mark.slow
def test_bambi_models_keep_the_priors_that_they_were_built_with(simulated):
    frame = pd.DataFrame({"x": np.linspace(0, 3, 9), "y": np.sin(np.arange(9.0))})
    models = {f: bmb.Model(f, frame, priors={"sigma": 1.0}) for f in ("y ~ 1", "y ~ x")}
    recovery = bma.model_recovery(models, simulations=1, **QUICK)
    x = (frame["x"] - frame["x"].mean()).to_numpy()
    for model, found in zip(models.values(), by_task(recovery.log_evidence).T):
        terms = model.conditional_parameters["mu"].terms
        level = terms["Intercept"].prior.args
        slope = terms["x"].prior.args["sigma"] if "x" in terms else 0
        covariance = np.eye(9) + level["sigma"] ** 2 + slope**2 * np.outer(x, x)
        exact = stats.multivariate_normal(np.full(9, level["mu"]), covariance)
        assert found == pytest.approx([exact.logpdf(data["y"]) for data in simulated], abs=0.05)


def test_data_are_carried_to_each_models_scale_and_order_of_rows(simulated):
    y, means = np.array([1.0, 2, 3]), np.array([0.0, 0.5, 1])
    turned = [2, 0, 1]
    with pm.Model(coords={"row": list("abc")}) as plain:
        pm.Normal("y", means + 1, observed=y, dims="row")
    with pm.Model(coords={"row": list("cab")}) as logged:
        pm.Normal("z", means[turned], observed=np.log(y[turned]), dims="row")
    models = {"plain": plain, "logged": logged}
    recovery = bma.model_recovery(models, simulations=8, transformed={"logged": "log"}, **QUICK)
    own = np.array([d["y"] if "y" in d else np.exp(d["z"])[[1, 2, 0]] for d in simulated])
    exact = [stats.norm.logpdf(own, means + 1), stats.lognorm.logpdf(own, 1, scale=np.exp(means))]
    assert by_task(recovery.log_evidence) == pytest.approx(np.sum(exact, axis=2).T)
    # A negative value rules the logged model out. That is counted, and is no failure.
    assert len(recovery.problems) == (own < 0).any(axis=1).sum() > 0
    assert not recovery.failed.any()


def test_an_ordered_prior_and_an_observed_parent_are_simulated_as_the_evidence_has_them():
    with pm.Model() as model:
        pair = pm.Normal("pair", shape=2, transform=pm.distributions.transforms.ordered)
        x = pm.Normal("x", pair[1] - pair[0], 1e-3, observed=100.0)
        pm.Normal("y", pm.Normal("child", x, 1e-3), 1e-3, observed=100.0)
    declared, rng = bma.options.Declarations(), np.random.default_rng(0)
    checked, _ = study.check_model(Snapshot.of(model), declared, 0.1, rng, study.Context())
    simulate = simulation.Simulator.of(checked, None, 1, rng)
    drawn = pd.DataFrame([simulate(0, rng) for _ in range(400)]).astype(float)
    assert drawn["x"].mean() == pytest.approx(2 / np.sqrt(np.pi), abs=0.15)
    assert drawn["y"].values == pytest.approx(drawn["x"].values, abs=0.01)


def test_data_sets_that_cannot_be_simulated_are_counted_and_shown():
    models = {
        "sane": model_of(lambda: pm.Poisson("y", 2, observed=[1, 2])),
        "vast": model_of(lambda: pm.Poisson("y", 1e30, observed=[1, 2])),
    }
    recovery = bma.model_recovery(models, simulations=2, **QUICK)
    assert recovery.failed.values.tolist() == recovery.summary()["failed"].tolist() == [0, 1]
    assert recovery.confusion.values.tolist() == [[1, 0], [0, 0]]
    assert "overflowed" in repr(recovery)


def test_a_density_is_not_compared_with_a_probability():
    models = {
        "plain": model_of(lambda: pm.Normal("y", 9, observed=[-1.0])),
        "censored": model_of(lambda: pm.Censored("y", pm.Normal.dist(9), upper=0, observed=[-1.0])),
    }
    recovery = bma.model_recovery(models, simulations=1, **QUICK)
    assert recovery.failed.values.tolist() == [0, 1]
    assert "gives a density" in repr(recovery)


@pytest.mark.parametrize(("ceiling", "is_kept"), [(-20.0, True), (-2.0, False)])
def test_an_unreliable_fit_fails_its_data_set_only_if_it_could_matter(ceiling, is_kept):
    row = study._gated([study._Refit(0.0), study._Refit(-30.0, 1.0, "stuck", ceiling)], np.zeros(2))
    assert np.isfinite(row[1][0]) == is_kept
    assert row[1][2] == "stuck"


def test_a_likelihood_that_cannot_simulate_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(study, "check_model", None)
    density = model_of(lambda: pm.CustomDist("y", logp=lambda y: -y, observed=np.ones(ROWS)))
    with pytest.raises(bma.EvidenceError, match=r"'odd'.*cannot simulate"):
        bma.model_recovery({**normal_mean(), "odd": density}, **QUICK)
    potential = model_of(lambda: pm.Potential("p", -(pm.Normal("a") ** 2)))
    with pytest.raises(bma.EvidenceError, match=r"'odd'.*cannot simulate"):
        bma.model_recovery({**normal_mean(), "odd": potential}, potentials={"p": "likelihood"})


def regression(x, y):
    return model_of(lambda: pm.Normal("y", pm.Normal("b") * x, observed=y))


def leaky_models():
    rng = np.random.default_rng(0)
    y, flips, panel = rng.normal(size=40), rng.integers(2, size=60), rng.poisson(5, (12, 6))
    frame = pd.DataFrame({"y": y[2:], "before": y[:-2]})
    with pm.Model() as shared:
        data = pm.Data("data", np.zeros(9))
        pm.Normal("y", pm.Normal("b") * data[:-1], observed=data[1:])
    with pm.Model() as censored:
        pm.Censored("y", pm.Normal.dist(), upper=np.where(y > 1, y, np.inf), observed=y)
    return {
        "lag": regression(y[:-1], y[1:]),
        "short trend": regression(np.sort(y)[:5], np.sort(y)[1:6]),
        "transformed": regression(np.exp(y[:-3]), y[3:]),
        "padded choices": regression(np.r_[0, 2 * flips[:-1] - 1], flips),
        "long panel": regression(panel[:, :-1].ravel(), panel[:, 1:].ravel()),
        "wide panel": regression(y.reshape(4, 10)[:, :-1], y.reshape(4, 10)[:, 1:]),
        "sliced in the graph": regression(pt.constant(y)[:-1], y[1:]),
        "shared placeholder": shared,
        "censored at its own values": censored,
        "bambi": bmb.Model("y ~ before", frame),
    }


def test_inputs_made_from_the_observations_are_refused():
    for name, model in leaky_models().items():
        with pytest.raises(bma.EvidenceError, match=f"{name}.*of the observed 'y'"):
            bma.model_recovery({name: model, "other": model}, **QUICK)


def test_ordinary_inputs_are_not_taken_for_lags():
    rng = np.random.default_rng(0)
    time, x, flips = np.arange(48.0), rng.normal(size=48), rng.integers(2, size=48)
    pairs = [
        (time, time**2),
        (x, np.exp(x)),
        (np.sin(time * np.pi / 6), np.sin(time * np.pi / 6) + 0.01 * x),
        (time % 2, 1 - time % 2),
        (time >= 24, 1.0 * (time >= 20)),
        (flips, np.r_[1 - flips[0], flips[1:]]),
        (flips, np.zeros(48)),
        *((rng.integers(k, size=n), rng.integers(k, size=n)) for k in (2, 3) for n in range(4, 60)),
    ]
    for column, series in pairs:
        assert not leakage._lags(column, series)
    with pm.Model() as scaled:
        data = pm.Data("data", x)
        pm.Normal("y", pm.Normal("mean", data.mean()), observed=data, shape=data.shape)
    series = model_of(lambda: pm.AR("y", [0.5], init_dist=pm.Normal.dist(), observed=x))
    for model in (scaled, series):
        leakage.check_inputs(Snapshot.of(model))


@pytest.mark.slow
def test_cores_and_executors_give_the_same_numbers(monkeypatch):
    monkeypatch.setattr(remote, "PATIENCE", {True: 0, False: 0})
    alone = bma.model_recovery(normal_mean(), simulations=2, **QUICK).log_evidence
    with ThreadPoolExecutor(2) as pool:
        for where in ({"cores": 2}, {"executor": pool}):
            found = bma.model_recovery(normal_mean(), simulations=2, **QUICK | where)
            xr.testing.assert_identical(found.log_evidence, alone)


@pytest.mark.slow
def test_a_model_with_python_code_is_recovered(simulated):
    @pytensor.wrap_py([pt.dscalar], [pt.dscalar])
    def same(x):
        return x

    y = np.zeros(ROWS)
    models = normal_mean() | {
        "effect": model_of(lambda: pm.Normal("y", same(pm.Normal("mean")), observed=y))
    }
    logs = by_task(bma.model_recovery(models, simulations=1, **QUICK).log_evidence)
    exact = exact_log_bayes_factor(np.array([data["y"].mean() for data in simulated]))
    assert logs[:, 1] - logs[:, 0] == pytest.approx(exact, abs=0.1)


def test_a_killed_study_goes_on_and_can_be_extended(tmp_path, monkeypatch):
    fits, done, options = study._Study.fits, [], QUICK | {"checkpoint": tmp_path}

    def dying(*args):
        done.append(args[-1])
        if len(done) == 4:
            raise KeyboardInterrupt
        return fits(*args)

    whole = bma.model_recovery(shifted(), simulations=4, **QUICK)
    monkeypatch.setattr(study._Study, "fits", dying)
    with pytest.raises(KeyboardInterrupt):
        bma.model_recovery(shifted(), simulations=3, **options)
    resumed = bma.model_recovery(shifted(), simulations=4, **options | {"random_seed": None})
    xr.testing.assert_identical(resumed.log_evidence, whole.log_evidence)
    assert len(done) == 8 + 1
    with pytest.warns(UserWarning, match="starts afresh"):
        bma.model_recovery(dict(zip(shifted(), shifted((0, 2)).values())), simulations=1, **options)
    assert len(done) == 8 + 1 + 2


def test_a_study_is_saved_whole(tmp_path):
    cells = [[[(-1.0, 0.1, ""), (-np.inf, 0.0, "zero")]], [[(np.nan, np.nan, "<b>"), (2, 0, "")]]]
    recovery = bma.ModelRecovery.of(["a/b", "<i>"], cells, np.array([0, -np.inf]), "prior")
    recovery.save(tmp_path / "study.nc")
    loaded = bma.load(tmp_path / "study.nc")
    xr.testing.assert_identical(loaded.log_evidence, recovery.log_evidence)
    pd.testing.assert_frame_equal(loaded.problems, recovery.problems)
    assert repr(loaded) == repr(recovery)
    assert "<b>" not in loaded._repr_html_()


def test_bayes_factors_are_against_the_best_rival():
    rows = [[3, 0, -9], [3, 2, -9], [0, -9, 3], [0, np.nan, -9]]
    summary = from_table([rows, rows, rows]).summary()
    shares = summary[["right", "undecided", "misleading", "failed"]].values
    assert (4 * shares).tolist() == [[1, 1, 1, 1], [0, 1, 2, 1], [1, 0, 2, 1]]
    assert (summary["right_mcse"] > 0).all()
    assert from_table([rows] * 3).summary(2).loc["a", "right"] == 0.5


@pytest.mark.parametrize("means", [(0, 1.2), (0, 0.1), (0, 1, 3)])
@pytest.mark.slow
def test_the_score_test_has_its_level_and_finds_a_planted_bias(means):
    rng, means, scores, biases = np.random.default_rng(0), np.array(means), [], []
    for _ in range(150):
        y = rng.normal(means[:, None], size=(len(means), 100))
        logs = stats.norm.logpdf(y[..., None], means)
        logs[y > 1.5] = np.nan  # Failures that depend on the data do no harm.
        recovery = from_table(logs)
        scores.append(recovery.calibration()["z"].iloc[0])
        planted = recovery.log_evidence + 0.7 * (recovery.log_evidence["model"] == "a")
        biases.append(replace(recovery, log_evidence=planted).calibration().iloc[0])
    assert np.mean(scores) == pytest.approx(0, abs=0.3)
    assert np.std(scores) == pytest.approx(1, abs=0.2)
    assert np.median([row["bias"] for row in biases]) == pytest.approx(0.7, abs=0.1)
    assert np.median([row["p_value"] for row in biases]) < 0.001
    assert recovery.probabilities.values == pytest.approx(special.softmax(logs, -1), nan_ok=True)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
@pytest.mark.parametrize(("source", "panels"), [("prior", 3), ("posterior", 2)])
def test_the_plot_shows_failures_and_infinite_bayes_factors(backend, source, panels):
    pytest.importorskip(backend)
    rows = [[0, -np.inf], [0, 1], [np.nan, 0], [500, 0]]
    plots = bma.plot_recovery(from_table([rows, rows[1:] + rows[1:2]], source), backend=backend)
    axes = plots.viz["plot"].values
    assert len(axes) == panels
    if backend == "matplotlib":
        assert [text.get_text() for text in axes[0].texts[:3]] == ["0.50", "0.25", "0.25"]
        assert axes[1].get_xticklabels()[-1].get_text() == "∞"
