import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from pymc_bma import EvidenceError
from pymc_bma.averaging.matching import match_observations
from tests.conjugate import Y, labelled

POSITIVE = np.exp(Y)


def data(values, mass=0, name="y", dims=None, coords=None):
    dims = dims or [f"{name}_dim_{axis}" for axis in range(np.ndim(values))]
    observed = xr.Dataset({name: (dims, values)}, coords)
    return observed, observed.copy(data={name: np.broadcast_to(mass, np.shape(values))})


def both(one, two):
    return tuple(xr.merge(groups) for groups in zip(one, two))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (data(POSITIVE[:-1]), "other rows, 30 values against 29"),
        (data(POSITIVE[::-1]), "another order"),
        (data(Y), r"y and log y.*transformed=\{'b': 'log'\}"),
        (data(np.sqrt(POSITIVE)), "sqrt y"),
        (data(POSITIVE * 1000), "transform"),
        (data(POSITIVE.clip(max=5)), "censored in 'b'"),
        (data(np.r_[POSITIVE[:3], 99, POSITIVE[4:]]), "99.0 at position 3"),
        (data(POSITIVE, 1), "'b' gives the probability of discrete counts and 'a' a continuous"),
        (data(POSITIVE, POSITIVE > 5), "censoring"),
        (both(data(POSITIVE), data(Y, name="v")), "numbers of observed variables"),
        ((xr.Dataset(), xr.Dataset()), "'b' has no observed data"),
    ],
)
def test_differences_are_named(other, message):
    with pytest.raises(EvidenceError, match=message):
        match_observations({"a": data(POSITIVE), "b": other})


@pytest.mark.parametrize(
    ("a", "b"),
    [(1e-12 * Y, 1e-12 * Y[::-1]), (1e9 + Y, 1e9 + Y[::-1]), ([10**9, 1], [10**9 + 1, 1])],
)
def test_the_tolerance_hides_no_real_difference(a, b):
    with pytest.raises(EvidenceError):
        match_observations({"a": data(a), "b": data(b)})


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_round_off_is_no_difference(unit):
    values = unit * POSITIVE
    back = np.exp(np.log(values).astype(np.float32))
    matching = match_observations({"a": data(values), "b": data(back[:, None], name="v")})
    assert matching.pairings["b"]["y"].name == "v"


def test_variables_pair_by_value_before_name():
    first, second = both(data(Y), data(-Y, name="v")), both(data(-Y), data(Y, name="v"))
    pairs = match_observations({"a": first, "b": second}).pairings["b"]
    assert {name: pair.name for name, pair in pairs.items()} == {"y": "v", "v": "y"}
    first, second = both(data(Y), data(Y, name="v")), both(data(Y, name="v"), data(Y))
    assert match_observations({"a": first, "b": second}).pairings["b"]["y"].name == "y"


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.permutations(range(4)), st.permutations(range(3)), st.booleans())
def test_labels_settle_the_order(rows, columns, transposed):
    coords = labelled("row", list("abcd")) | labelled("column", [10, 20, 30])
    first = data(Y[:12].reshape(4, 3), dims=("row", "column"), coords=coords)
    second = tuple(group.isel(row=rows, column=columns) for group in first)
    second = tuple(group.transpose("column", "row") if transposed else group for group in second)
    matching = match_observations({"a": first, "b": second})
    assert_array_equal(matching.pairings["b"]["y"].flatten(second[0]["y"].values[None])[0], Y[:12])
    assert matching.on_common_rows("b", second[0]["y"]).transpose("row", ...).equals(first[0]["y"])
