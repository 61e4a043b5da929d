"""Merge the models' inputs, keeping apart those that share only a name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import xarray as xr

from pymc_bma.averaging.differences import same_values
from pymc_bma.averaging.labels import explicit_labels, gather, without_ones


def by_name(inputs: Mapping[str, Iterable[xr.DataArray]]) -> dict[str, dict[str, xr.DataArray]]:
    """Each model's arrays, regrouped by their name and then by model."""
    grouped: dict[str, dict[str, xr.DataArray]] = defaultdict(dict)
    for model, arrays in inputs.items():
        for array in arrays:
            grouped[str(array.name)][model] = array
    return dict(grouped)


def agree(arrays: Iterable[xr.DataArray]) -> bool:
    """Whether the arrays hold the same values under the same explicit labels."""
    first, *others = arrays
    return all(_same(first, other) for other in others)


def _same(a: xr.DataArray, b: xr.DataArray) -> bool:
    if without_ones(a.shape) != without_ones(b.shape):
        return False
    labels = [(explicit_labels(a, dim), explicit_labels(b, dim)) for dim in a.dims]
    if any(one is not None and two is not None and not one.equals(two) for one, two in labels):
        return False
    return same_values(a.values.ravel(), b.values.ravel())


def merge_inputs(inputs: Mapping[str, Mapping[str, xr.DataArray]]) -> xr.Dataset:
    """One variable for an input on which the models agree, and `name (model)` for the others."""
    merged = {}
    for name, arrays in inputs.items():
        if agree(arrays.values()):
            merged[name] = next(iter(arrays.values()))
            continue
        for model, array in arrays.items():
            # A DataTree reads a slash as a level.
            merged[f"{name} ({model.replace('%', '%25').replace('/', '%2F')})"] = array
    return gather(merged).copy(deep=True)
