import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import softmax

from pymc_bma import Evidence, fit_choices, load
from tests.selection import oracle

DATA = oracle.table(rows=15, columns=7)
NAMES = list(DATA.columns[:-1])
X = DATA[NAMES] - 2


def exact(chosen):
    """The log evidence and coefficient means, with unit normal priors and noise."""
    x = X[list(chosen)].values
    covariance = np.eye(15) + 4 + x @ x.T
    mean = x.T @ np.linalg.solve(covariance, DATA.y)
    return stats.multivariate_normal(cov=covariance).logpdf(DATA.y), dict(zip(chosen, mean))


def build(chosen):
    with pm.Model(coords={"obs": range(15)}) as model:
        mu = pm.Normal("level", 0, 2)
        for name in chosen:
            mu += pm.Normal(f"b_{name}") * pm.Data(name, X[name].values, dims="obs")
        pm.Normal("y", mu, 1, observed=DATA.y.values, dims="obs")
    return model


DRAWS = xr.DataTree.from_dict(
    {
        "posterior": xr.Dataset({"level": (("chain", "draw"), np.zeros((1, 2)))}),
        "observed_data": xr.Dataset({"y": ("obs", DATA.y.values)}),
        "point_mass": xr.Dataset({"y": ("obs", np.zeros(15, np.int8))}),
    }
)


def finished(chosen):
    """A fit in place of a model, so that a search costs no sampling."""
    return Evidence(exact(chosen)[0], 0.0, DRAWS)


def test_pymc_models_match_their_closed_form(tmp_path):
    result = fit_choices(
        build, ["x1", "x0"], needs={"x1": "x0"}, model_prior="uniform", random_seed=0
    )
    subsets = [(), ("x0",), ("x0", "x1")]
    weights = softmax([exact(chosen)[0] for chosen in subsets])
    expected = [weights[1:].sum(), weights[2]]
    assert (
        abs(result.inclusion.sel(term=["x0", "x1"]) - expected) < 4 * result.inclusion_mcse
    ).all()

    drawn = result.average(absent={"b_x0": 0}, random_seed=1)["posterior"]["b_x0"]
    mean = weights @ [exact(chosen)[1].get("x0", 0) for chosen in subsets]
    assert abs(drawn.mean() - mean) < 0.1 * drawn.std()

    result.save(tmp_path / "result.nc")
    loaded = load(tmp_path / "result.nc", build)
    assert loaded.summary().equals(result.summary())
    assert loaded.predict(X[:2], random_seed=2).equals(result.predict(X[:2], random_seed=2))


def test_search_agrees_with_enumeration_and_builds_no_model_twice():
    built = []

    def counting(chosen):
        built.append(chosen)
        return finished(chosen)

    options = {"needs": {"x3": ["x0"]}, "max_size": 4, "always": "x6", "model_prior": 0.3}
    every = fit_choices(finished, NAMES, **options)
    found = fit_choices(counting, NAMES, method="search", random_seed=0, **options)
    assert len(set(built)) == len(built)
    assert (abs(found.inclusion - every.inclusion) <= 4 * found.inclusion_mcse + 1e-12).all()
    assert found.best_model == every.best_model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"needs": {"x0": "x1", "x1": "x0"}}, "need each other"),
        ({"needs": {"x0": "z"}}, "no term 'z'"),
        ({"method": "enumerate", "max_fits": 10}, "can be enumerated"),
        ({"max_fits": 3}, "more than max_fits=3"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        fit_choices(finished, NAMES, **options)


def test_a_search_takes_options_that_only_some_models_need():
    def penalised(chosen):
        model = build(())
        if chosen:
            with model:
                pm.Potential("penalty", -(model["level"] ** 2))
        return model

    options = {"potentials": {"penalty": "prior"}, "guide": {"x0": None}, "tolerance": 0.1}
    # A prior this sparse starts the search at the model that has neither.
    found = fit_choices(
        penalised, ["x0"], model_prior=0.02, method="search", fit_options=options, random_seed=0
    )
    assert set(found.evidences) == {"1", "x0"}
