"""What results and long calls say to the user."""

import re

import numpy as np
import pymc as pm
import pytest

import pymc_bma as bma
from pymc_bma.core.display import with_error

QUICK = {"draws": 25, "tolerance": 0.1, "progressbar": False, "random_seed": 1, "cores": 1}
Y = np.linspace(-1, 1, 12)


def fit_means(*means):
    models = {}
    for mean in means:
        with pm.Model() as models[f"at {mean}"]:
            pm.Normal("y", mean + pm.Data("x", 0 * Y), observed=Y)
    return bma.fit(models, **QUICK)


def printed_rows(result):
    return [re.split(r"\s{2,}", line) for line in str(result).splitlines() if line[:3] == "at "]


def test_no_probability_is_rounded_to_certainty_and_the_order_is_that_of_the_summary():
    result = fit_means(100, 3, 0)  # The last has the probability 1.0 as a float, and the first 0.0.
    rows = printed_rows(result)
    assert [row[0] for row in rows] == list(result.summary().index)
    assert [row[-1].split()[0] for row in rows] == ["<0.001", f"{np.exp(-54):.1e}", ">0.999"]
    certain = printed_rows(result.with_prior([0, 1, 0]))
    assert [row[-1].split()[0] for row in certain] == ["0.000", "1.000", "0.000"]


def test_no_error_is_rounded_to_zero():
    table = [{"b": -1, "a": 0}, {"b": 2, "a": 0}] + [{"a": 0, "b": -50}] * 30
    text = str(bma.population_probabilities(table, random_seed=1))
    assert text.index("\nb ") < text.index("\na ")
    assert "0.000" not in text and "1.000" not in text
    assert with_error(0.5, 0.0003) == "0.500 ± 3e-04" and with_error(0.5, 0) == "0.500 ± 0.000"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        bma.stacking_weights,
        bma.sequential_probabilities,
        bma.observable_weights,
        lambda result, **options: bma.loo_score(result, leave_out="future", **options),
        lambda result, **options: bma.holdout_weights(result, {"x": [0], "y": [1.0]}, **options),
    ],
)
def test_calls_that_may_refit_show_progress(call, capsys):
    result = fit_means(0, 1)
    call(result, cores=1, progressbar=False)
    assert not capsys.readouterr().err
    call(result, cores=1)
    assert re.search("Done .*2/2", capsys.readouterr().err)


@pytest.mark.slow
def test_an_average_says_why_it_has_no_replicates():
    with pm.Model() as model:
        pm.Potential("y", pm.logp(pm.Normal.dist(pm.Normal("mu")), Y))
    result = bma.fit({"a": model}, potentials={"y": "likelihood"}, explains={"y": Y}, **QUICK)
    average = result.average()
    assert "posterior_predictive" not in average and "Potential" in average.attrs["not_simulated"]
    assert "not_simulated" not in fit_means(0).average().attrs


@pytest.mark.slow
def test_new_times_of_an_equation_are_refused_as_such_and_the_remedy_works():
    times = np.arange(1.0, 5)
    solve = pm.ode.DifferentialEquation(
        lambda y, t, p: [-p[0] * y[0]], times, n_states=1, n_theta=1
    )

    def fitted(rows, seen):
        with pm.Model(coords={"row": range(seen)}) as model:
            path = solve([1.0], [pm.Normal("rate", 0.5, 1e-3)])[:, 0]
            mu = pm.Deterministic("mu", rows(path), dims="row")
            pm.Normal("y", mu, 0.1, observed=np.exp(-times[:seen] / 2), dims="row")
        return bma.fit({"decay": model}, **QUICK)

    whole = fitted(lambda path: path, 4)
    for later in ([5.0, 6.0], times + 4):
        with pytest.raises(ValueError, match="only at the times that it was made with"):
            whole.predict({}, coords={"row": later})
    early = fitted(lambda path: path[pm.Data("at", [0, 1])], 2)
    last = early.predict({"at": [3]}, var_names="mu")["predictions"]["mu"]
    assert last.mean() == pytest.approx(np.exp(-2), abs=0.002)
