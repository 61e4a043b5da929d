import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import signal, stats

import pymc_bma as bma
from pymc_bma.execution import Job
from pymc_bma.target import marginalization

QUIET = {"cores": 1, "progressbar": False, "random_seed": 1}
Y = np.array([0.3, 1.1, 0.7])
MEAN, SD = Y.sum() / 4, 0.5


def level(y=Y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("level"), observed=y)
    return model


def chains(*shape, correlation=0.5):
    """Standard normal draws of four chains, correlated as a sampler's are."""
    noise = np.random.default_rng(0).normal(size=(4, 600, *shape))
    return signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], noise, axis=1)[:, 100:]


def idata_of(observed=None, **variables):
    posterior = {
        name: (("chain", "draw", *[f"{name}_dim_0"] * (x.ndim - 2)), x)
        for name, x in variables.items()
    }
    groups = {"posterior": xr.Dataset(posterior)}
    if observed is not None:
        groups["observed_data"] = xr.Dataset({"y": ("row", observed)})
    return xr.DataTree.from_dict(groups)


@pytest.mark.slow
def test_sound_draws_become_the_posterior_unchanged(tmp_path):
    draws = MEAN + SD * chains()
    pair = (level(), idata_of(Y, level=draws))
    result = bma.fit({"given": pair, "plain": level()}, draws=50, **QUIET)
    assert np.array_equal(result.fits["given"]["posterior"]["level"], draws)
    assert result.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(Y), abs=0.03
    )
    assert "replaced" not in repr(result)
    assert result.average()["posterior"]["level"].mean() == pytest.approx(MEAN, abs=0.15)
    result.save(tmp_path / "fit.nc")
    loaded = bma.load(tmp_path / "fit.nc", [pair, level()])
    assert np.array_equal(loaded.fits["given"]["posterior"]["level"], draws)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda z: z + 0.5, "gradient.*'level'"),
        (lambda z: np.r_[z[:3], 2 + 0 * z[3:]], "R-hat"),
        (lambda z: 0.5 * z, "lack mass"),
        (lambda z: z[:, :10], "too few"),
        (lambda z: np.sort(z.reshape(4, 4, -1), axis=2).reshape(z.shape), "effective sample size"),
    ],
)
def test_unsound_draws_only_guide(spoil, cause):
    idata = idata_of(level=MEAN + SD * spoil(chains()))
    result = bma.fit([(level(), idata)], **QUIET)
    assert pd.Series([repr(result)]).str.contains(f"were replaced.*{cause}").item()
    found = result.fits["model_0"]["posterior"]["level"]
    assert [found.mean(), found.std()] == pytest.approx([MEAN, SD], abs=0.05)


@pytest.mark.parametrize("modes", [1, 2])
def test_draws_of_half_the_modes_are_noticed_and_the_evidence_counts_all(modes):
    with pm.Model() as model:
        pm.Normal("y", abs(pm.Normal("x")), 0.1, observed=2.0)
    signs = np.random.default_rng(1).choice([1, -1][:modes], size=(4, 500))
    draws = signs * (2 / 1.01 + chains() * 0.1 / np.sqrt(1.01))
    fit = bma.sample_evidence(model, idata_of(x=draws), **QUIET)
    assert fit.log_evidence == pytest.approx(np.log(2 * stats.norm.pdf(2, 0, 1.01**0.5)), abs=0.03)
    assert ("lack mass in 'x'" in repr(fit)) == (modes == 1)
    assert (fit.idata["posterior"]["x"] > 0).mean() == pytest.approx(0.5, abs=0.06)


def test_a_wall_in_the_density_is_no_objection():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 1), observed=[3.0])
    draws = stats.pareto(3, scale=3).ppf(stats.norm.cdf(chains()))
    assert bma.sample_evidence(model, idata_of(top=draws), **QUIET).resampled_because is None


@pytest.mark.parametrize("shift", [0, 0.5])
@pytest.mark.slow
def test_latent_variables_that_are_integrated_out_are_checked_too(shift):
    y, z = np.linspace(-1, 1, 80), chains(81)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", pm.Normal("mean"), shape=80), observed=y)
    mean = z[..., 0] / np.sqrt(41)
    z[..., 7] += shift
    effect = (y + mean[..., None]) / 2 + z[..., 1:] / np.sqrt(2)
    fit = bma.sample_evidence(model, idata_of(mean=mean, effect=effect), **QUIET)
    assert "integrated_out" in fit.stored["smc"].attrs
    assert ("'effect'" in repr(fit)) == bool(shift)


@pytest.mark.slow
def test_bambis_draws_keep_their_intercept():
    frame = pd.DataFrame({"x": np.arange(8.0) + 10, "y": np.sin(np.arange(8.0))})
    model = bmb.Model("y ~ x", frame)
    idata = bma.sample_evidence(model, draws=500, **QUIET | {"random_seed": 2}).idata
    fit = bma.sample_evidence(model, idata, **QUIET)
    assert np.array_equal(fit.idata["posterior"]["Intercept"], idata["posterior"]["Intercept"])


@pytest.mark.parametrize(
    ("idata", "cause"),
    [
        (idata_of(Y + np.array([0, 0, 0.01]), level=chains()), r"other data: \['y'\]"),
        (idata_of(level=chains(), slope=chains()), r"\['slope'\], which the model lacks"),
        (idata_of(level=chains(2)), "has shape"),
        (np.zeros(3), "must be what pm.sample"),
    ],
)
def test_draws_of_other_variables_or_data_are_refused(idata, cause):
    with pytest.raises(bma.EvidenceError, match=cause):
        bma.fit({"a": (level(), idata)}, **QUIET)


def test_draws_alone_get_an_error_that_shows_the_pair():
    idata = idata_of(level=chains())
    for models in (idata, {"a": idata}, [idata], (level(), idata)):
        with pytest.raises(TypeError, match=r"\(model, idata\)"):
            bma.fit(models)
    with pytest.raises(TypeError, match=r"\(model, idata\)"):
        bma.sample_evidence(idata)


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 0.5])
def test_annealing_makes_all_its_draws_only_if_the_supplied_ones_fail(shift, monkeypatch):
    y, sizes, run = np.linspace(-1, 1, 50), [], Job.run
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("effect", shape=50), observed=y)
    monkeypatch.setattr(marginalization, "ENABLED", False)
    monkeypatch.setattr(
        Job, "run", lambda job, *a, **k: sizes.append(job.draws) or run(job, *a, **k)
    )
    draws = y / 2 + (chains(50) + shift) / np.sqrt(2)
    fit = bma.sample_evidence(model, idata_of(effect=draws), **QUIET)
    assert fit.log_evidence == pytest.approx(stats.norm.logpdf(y, 0, 2**0.5).sum(), abs=0.03)
    assert sizes == ([1000, 4000] if shift else [1000])
    assert fit.stored["posterior"].sizes["draw"] == (1000 if shift else 500)


@pytest.mark.slow
def test_fit_choices_says_that_draws_were_replaced():
    def build(chosen):
        return (level(), idata_of(Y, level=MEAN + 3 + SD * chains())) if chosen else level()

    assert "given for 'own' were replaced" in repr(bma.fit_choices(build, ["own"], **QUIET))
