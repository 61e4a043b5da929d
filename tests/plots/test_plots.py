import numpy as np
import pytest
import xarray as xr
from matplotlib.text import Text
from numpy.testing import assert_allclose

import pymc_bma as bma
from tests.conjugate import candidates, exact_mixture, exact_weights, result_of

ODD = r"_a/$\nosuch{$ <b>"
WEIGHTS = exact_weights(candidates())
GRID = {"x": [2.0, -2.0, 0.0], "z": [0, 0, 0]}
PLOTS = {
    "probabilities": bma.plot_probabilities,
    "bayes_factors": bma.plot_bayes_factors,
    "sensitivity": bma.plot_sensitivity,
    "tempering": bma.plot_tempering,
    "predictions": lambda result, **options: bma.plot_predictions(result, "x", **options),
}


@pytest.fixture(scope="module")
def result():
    return result_of(dict(zip([ODD, "x", "z", "zx"], candidates().values())))


def axes(collection):
    return collection.get_viz("figure").axes


@pytest.mark.parametrize("plot", PLOTS.values(), ids=PLOTS)
def test_names_stay_text(result, plot, tmp_path):
    collection = plot(result)
    collection.savefig(tmp_path / "plot.png")  # Read as mathematics, the name would not parse.
    texts = [text.get_text() for text in collection.get_viz("figure").findobj(Text)]
    assert any(ODD in text.replace(r"\$", "$") for text in texts)


def test_probabilities(result):
    (ax,) = axes(bma.plot_probabilities(result, max_models=3))
    prior, posterior = (points.get_offsets()[:, 0] for points in ax.collections)
    assert_allclose(prior, 0.25)
    assert_allclose(posterior, np.sort(WEIGHTS)[:0:-1])
    assert_allclose(
        np.ptp(ax.lines[0].get_xdata()), 4 * result.summary()["probability_mcse"].iloc[0]
    )
    assert "top 3 of 4" in ax.get_xlabel()
    (ax,) = axes(bma.plot_probabilities(result.with_weights([1, 2, 3, 4], kind="stacking")))
    assert ax.get_xlabel() == "stacking weight"


def test_bayes_factors_and_visuals(result):
    (ax,) = axes(bma.plot_bayes_factors(result, "z", visuals={"error_bar": False}))
    assert_allclose(
        ax.collections[0].get_offsets()[:, 0], np.log(np.sort(WEIGHTS)[::-1] / WEIGHTS[2])
    )
    assert len(ax.lines) == 1
    with pytest.raises(ValueError, match="Unknown visuals"):
        bma.plot_bayes_factors(result, visuals={"typo": False})


def test_the_mass_at_zero_is_a_mass(result):
    (ax,) = axes(bma.plot_coefficient(result, "beta", coords={"term": "x"}))
    density, spike = ax.lines
    inclusion = WEIGHTS[[1, 3]].sum()
    assert_allclose(spike.get_xydata(), [[0, 0], [0, 1 - inclusion]])
    assert density.get_ydata().max() == pytest.approx(inclusion)


def test_predictions(result):
    panels = axes(bma.plot_predictions(result, "x", GRID, var_name="mu", random_seed=1))
    mean = exact_mixture(candidates(), GRID)[0][[1, 2, 0]]
    assert_allclose(panels[0].lines[0].get_ydata(), mean, atol=0.035)
    own = candidates()["x"].exact_mu(GRID)[0][[1, 2, 0]]
    assert_allclose(panels[2].lines[0].get_ydata(), own, atol=0.035)
    with pytest.raises(ValueError, match="no input 'q'"):
        bma.plot_predictions(result, "q")


def test_tempering_leaves_out_the_padding(result):
    paths = axes(bma.plot_tempering(result.evidences["x"]))[0].lines
    assert [list(line.get_ydata()) for line in paths] == [[0.01, 0.1, 0.5, 1], [0.02, 0.3, 1]]


def test_sensitivity_to_a_scale():
    curves = xr.DataArray([[0.9, 0.1], [0.2, 0.8]], {"scale": [10, 1], "model": ["a", "b"]})
    (ax,) = axes(bma.plot_sensitivity(curves))
    assert ax.get_xscale() == "log"
    assert_allclose(ax.lines[0].get_xydata(), [[1, 0.2], [10, 0.9]])
    (ax,) = axes(bma.plot_sensitivity(curves.assign_coords(scale=[2, 0.5])))
    assert [label.get_text() for label in ax.get_xticklabels(which="both")] == ["0.5", "2"]
    with pytest.raises(ValueError, match="one more"):
        bma.plot_sensitivity(curves.isel(scale=0))
