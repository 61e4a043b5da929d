from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pymc_bma as bma


def by_quadrature(logs, concentration, nodes):
    """The midpoint rule over the quantiles of a broken stick."""
    models, levels = logs.shape[1], (np.arange(nodes) + 0.5) / nodes
    breaks = [
        stats.beta.ppf(levels, concentration[k], sum(concentration[k + 1 :]))
        for k in range(models - 1)
    ]
    left, parts = 1.0, []
    for grid in np.meshgrid(*breaks):
        parts.append(left * grid.ravel())
        left = left - parts[-1]
    r, likelihood = np.column_stack([*parts, left]), np.exp(logs)
    mixed = r @ likelihood.T
    mass = mixed.prod(axis=1)
    risk = 1 / (1 + mass.mean() / likelihood.mean(axis=1).prod())
    mass /= mass.sum()
    exceedance = np.bincount(r.argmax(axis=1), mass, models)
    order = r[:, 0].argsort()
    return {
        "frequency": mass @ r,
        "exceedance": exceedance,
        "protected_exceedance": (1 - risk) * exceedance + risk / models,
        "risk": risk,
        "weights": likelihood * ((mass[:, None] / mixed).T @ r),
        "interval": np.interp([0.05, 0.95], mass[order].cumsum(), r[order, 0]),
    }


def evidence(value, mcse=0.0, **fields):
    return bma.Evidence(value, mcse, xr.DataTree(), **fields)


@pytest.mark.parametrize(
    ("concentration", "spread"), [([1, 1], 2), ([0.3, 2], 0.5), ([1, 1, 1], 2), ([0.5] * 3, 0.5)]
)
@pytest.mark.slow
def test_it_matches_quadrature(concentration, spread):
    logs = spread * np.random.default_rng(0).normal(size=(15, len(concentration)))
    logs[0, 0] = -np.inf
    exact = by_quadrature(logs, concentration, 20_000 if len(concentration) == 2 else 600)
    found = bma.population_probabilities(logs - 1e4, concentration=concentration, random_seed=1)
    summary = found.summary(0.9)
    for name in ("frequency", "exceedance", "protected_exceedance"):
        assert summary[name].values == pytest.approx(exact[name], abs=0.005)
    assert summary.loc[0, ["eti90_lb", "eti90_ub"]].values == pytest.approx(
        exact["interval"], abs=0.005
    )
    assert found.omnibus_risk == pytest.approx(exact["risk"], abs=0.005)
    assert found.weights.values == pytest.approx(exact["weights"], abs=0.005)


def test_many_decided_units_give_a_dirichlet_posterior():
    counts = np.array([40, 35, 30, 30, 25, 25, 15, 0])
    logs = np.repeat(np.where(np.eye(8), 0, -100), counts, axis=0)
    found = bma.population_probabilities(logs, random_seed=1)
    assert found.summary()["frequency"].values == pytest.approx((counts + 1) / 208, abs=0.002)
    log_beta = special.gammaln(counts + 1).sum() - special.gammaln(208) + special.gammaln(8)
    assert special.logit(found.omnibus_risk) == pytest.approx(-200 * np.log(8) - log_beta, abs=0.1)


@pytest.mark.slow
def test_a_small_concentration_is_sampled_when_most_models_are_absent():
    counts = np.r_[500, 480, 20, np.zeros(17, int)]
    logs = np.repeat(np.where(np.eye(20), 0, -100), counts, axis=0)
    found = bma.population_probabilities(logs, concentration=0.05, random_seed=1).summary()
    assert found["frequency"].values == pytest.approx((counts + 0.05) / 1001, abs=0.002)
    exact = stats.beta.sf(0.5, 500.05, 480.05)
    assert found["exceedance"][0] == pytest.approx(exact, abs=4 * found["exceedance_mcse"][0])


@pytest.mark.slow
def test_errors_of_the_evidences_carry_into_the_figures():
    rng = np.random.default_rng(0)
    logs = rng.normal(size=(12, 2)) + np.array([1, 0])
    units = [{"a": evidence(a, 0.2), "b": evidence(b, 0.1)} for a, b in logs]
    found = bma.population_probabilities(units, random_seed=1)
    noisy = [by_quadrature(rng.normal(logs, [0.2, 0.1]), [1, 1], 400) for _ in range(2000)]
    for name in ("frequency", "exceedance", "protected_exceedance"):
        spread = np.std([one[name] for one in noisy], axis=0)
        assert found.summary()[f"{name}_mcse"].values == pytest.approx(spread, rel=0.15)
    assert found.omnibus_risk_mcse == pytest.approx(np.std([x["risk"] for x in noisy]), rel=0.15)


@pytest.mark.slow
def test_an_unreliable_evidence_is_refused_if_the_population_makes_it_matter():
    doubtful = {"a": evidence(-30, problems=("stuck",), ceiling=-8), "b": evidence(0)}
    bma.population_probabilities([doubtful, *[{"a": -9, "b": 0}] * 30])
    with pytest.raises(bma.EvidenceError, match=r"Unit 0.*stuck"):
        bma.population_probabilities([doubtful, *[{"a": 0, "b": -9}] * 30])


@pytest.mark.slow
def test_a_units_weights_go_into_its_result_and_the_plot_shows_the_frequencies():
    def result(y, means):
        models = {}
        for mean in means:
            with pm.Model() as models[f"at {mean}"]:
                pm.Normal("y", mean, observed=y)
        return bma.fit(models, cores=1, progressbar=False)

    results = {"ann": result(0.0, (0, 1)), ("bo", 2): result(-2.0, (1, 0))}
    results["ann"] = replace(results["ann"], log_prior=np.log([0.1, 0.9]))
    found = bma.population_probabilities(results, random_seed=1)
    exact = by_quadrature(stats.norm.logpdf([[0], [-2]], [0, 1]), [1, 1], 1000)
    shrunk = results["bo", 2].with_weights(found.weights.isel(unit=1))
    assert shrunk.weights.values[::-1] == pytest.approx(exact["weights"][1], abs=0.005)
    assert shrunk.weight_kind == "population"
    assert found.weights.sel(unit="ann").values == pytest.approx(exact["weights"][0], abs=0.005)
    assert "omnibus risk" in repr(found)
    left, right = bma.plot_probabilities(found).get_viz("figure").axes
    dots = left.collections[0].get_offsets()
    lengths = [bar.get_paths()[0].vertices[:, 0].max() for bar in right.collections]
    assert lengths == found.summary()["protected_exceedance"].tolist()
    assert dots[:, 0].tolist() == pytest.approx(exact["frequency"], abs=0.005)


@pytest.mark.slow
def test_every_form_of_a_table_gives_the_same_numbers():
    table = pd.DataFrame({"a": [-1, -4, -2], "b": [-3, -1, -2]})
    forms = [
        table.values.tolist(),
        table.astype("Float64"),
        xr.DataArray(table.values.T, {"model": ["a", "b"]}, ("model", "subject")),
        {unit: row[::-1] if unit else row for unit, row in table.iterrows()},
    ]
    expected = bma.population_probabilities(table, random_seed=1).weights.values
    for form in forms:
        found = bma.population_probabilities(form, random_seed=1)
        assert found.weights.values == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(
    ("evidences", "options", "cause"),
    [
        ([{"a": 0, "b": 0}, {"a": 0}], {}, "Unit 1 has no log evidence for 'b'"),
        ([[-np.inf, -np.inf]], {}, "zero under every model"),
        (pd.DataFrame({"who": ["x"], "a": [0], "b": [0]}), {}, "'who'.*index"),
        ({"a": [0, 1], "b": [1, 0]}, {}, "If the keys are models"),
        ([[0.0]], {}, "two models"),
        ([], {}, "a unit"),
        ([[0, 1]], {"concentration": 0}, "positive"),
    ],
)
def test_bad_input_names_its_cause(evidences, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        bma.population_probabilities(evidences, **options)
