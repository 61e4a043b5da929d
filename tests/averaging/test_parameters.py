import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from pymc_bma import ModelAverage
from pymc_bma.averaging.parameters import mix_posterior
from pymc_bma.averaging.slots import Slots
from tests.conjugate import candidates, fit_of, labelled, result_of


def mixed(posteriors, var_names=None, absent=None):
    """The posterior of an average with one draw from each model, in order."""
    fits = {f"m{i}": fit_of(p.expand_dims(["chain", "draw"])) for i, p in enumerate(posteriors)}
    result = ModelAverage.from_evidences(fits)
    slots = Slots(result.names, np.arange(len(fits))[None], np.zeros((1, len(fits)), int))
    group = mix_posterior(fits, result.weights, result.matching, slots, var_names, absent or {})
    return group.isel(chain=0)


def vector(dim="term", name="beta", **values):
    return xr.Dataset({name: (dim, list(values.values()))}, labelled(dim, list(values)))


def test_entries_go_by_label():
    found = mixed([vector(x=1, z=2), vector("feature", z=20, x=10)])
    assert_array_equal(found["beta"].sel(term=["x", "z"]), [[1, 2], [10, 20]])


def test_axes_go_by_name():
    coords = labelled("i", ["a", "b"]) | labelled("j", ["c", "d", "e"])
    one = xr.Dataset({"w": (("i", "j"), np.arange(6.0).reshape(2, 3))}, coords)
    found = mixed([one, one.isel(j=[2, 0, 1]).transpose("j", "i")])
    assert_array_equal(found["w"], [one["w"], one["w"]])


def test_absent_fills_models_and_labels_and_pads_nothing():
    first = vector(x=1, z=2).assign(gamma=("term", [5, 6]))
    posteriors = [first, vector(w=3, x=4), xr.Dataset({"a": 1})]
    assert list(mixed(posteriors)) == ["model_index"]
    found = mixed(posteriors, absent={"beta": 0.5, "gamma": 0})
    expected = [[1, 2, 0.5], [4, 0.5, 3], [0.5] * 3]
    assert_array_equal(found["beta"].sel(term=["x", "z", "w"]), expected)
    assert_array_equal(found["gamma"], [[5, 6], [0, 0], [0, 0]])


def test_positions_are_not_labels():
    plain = xr.Dataset({"a": 1.0, "beta": ("beta_dim_0", [1.0, 2.0])}, {"beta_dim_0": [0, 1]})
    assert list(mixed([plain, plain])) == ["a"]
    with pytest.raises(ValueError, match="'beta' cannot be matched by label"):
        mixed([plain, plain], ["beta"])
    with pytest.raises(ValueError, match="cannot be matched by label"):
        mixed([vector(x=1), xr.Dataset({"beta": 1.0})], absent={"beta": 0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "beta"}, r"\['flat', 'x', 'z'\] lack 'beta'.*absent="),
        ({"var_names": ["slope"]}, "No model has a variable 'slope'"),
        ({"absent": {"slope": 0}}, "No model has a variable 'slope'"),
        ({"absent": {"beta": np.nan}}, "finite number"),
        ({"absent": 0}, "maps variables to values"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        result_of(candidates()).average(**options)


def test_a_model_of_no_weight_need_not_have_the_variable():
    posteriors = {"null": xr.Dataset({"a": 0.0}), "few": vector(x=1), "many": vector(x=2, z=3)}
    fits = {name: fit_of(p.expand_dims(["chain", "draw"])) for name, p in posteriors.items()}
    result = ModelAverage.from_evidences(fits, [0, 1, 0])
    slots = Slots(result.names, np.ones((1, 1), int), np.zeros((1, 1), int))
    for absent, expected in (({}, [1]), ({"beta": 0}, [1, 0])):
        group = mix_posterior(fits, result.weights, result.matching, slots, ["beta"], absent)
        assert group["beta"].values.ravel().tolist() == expected
    with pytest.raises(ValueError, match="lack 'a'"):
        mix_posterior(fits, result.weights, result.matching, slots, ["a"], {})
