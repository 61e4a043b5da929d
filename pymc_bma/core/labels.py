"""Labels of dimensions, and putting labelled arrays side by side."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.core.evidence import SAMPLE_DIMS


def own_dims(array: xr.DataArray) -> list[Hashable]:
    """The dimensions other than `chain` and `draw`."""
    return [dim for dim in array.dims if dim not in SAMPLE_DIMS]


def layout_of(array: xr.DataArray) -> xr.DataArray:
    """One draw of `array`: its dimensions, labels and dtype."""
    return array.isel(dict.fromkeys(SAMPLE_DIMS, 0), drop=True, missing_dims="ignore")


def explicit_labels(array: xr.DataArray, dim: Hashable) -> pd.Index | None:
    """The labels that the user gave to `dim`, if they tell its entries apart."""
    if dim not in array.coords or not array.coords.variables[dim].attrs.get("labelled"):
        return None
    index = array.get_index(dim)
    return index if index.is_unique else None


def reordering(labels: pd.Index | None, target: pd.Index | None) -> np.ndarray | None:
    """The positions that put `labels` in the order of `target`, if they are the same set."""
    if labels is None or target is None or len(labels) != len(target):
        return None
    order = labels.get_indexer(target)
    return order if (order >= 0).all() else None


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape without its axes of length one."""
    return tuple(size for size in shape if size != 1)


def gather(arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """One Dataset, with no padding: a dimension whose name is taken by other labels is renamed."""
    taken: dict[Hashable, pd.Index] = {}
    kept = {}
    for name, array in arrays.items():
        for dim in own_dims(array):
            index = array.get_index(dim)
            if dim in arrays or not taken.setdefault(dim, index).equals(index):
                array = array.rename({dim: f"{name}_{dim}"})
        kept[name] = array.reset_coords(drop=True)
    return xr.Dataset(kept)


def conform(array: xr.DataArray, layout: xr.DataArray, what: str) -> np.ndarray:
    """The values, with chains laid end to end, as (draw, *layout.shape), with no broadcasting.

    Dimensions are matched by name and entries by explicit label where both arrays have them,
    and otherwise by position.
    """
    if set(own_dims(array)) == set(layout.dims):
        array = array.transpose(*SAMPLE_DIMS, *layout.dims)
    if without_ones(array.shape[2:]) != without_ones(layout.shape):
        raise ValueError(
            f"{what} has shape {array.shape[2:]}, but {layout.shape} in another model."
        )
    values = array.values.reshape(-1, *array.shape[2:])
    if array.shape[2:] == layout.shape:
        for axis, (dim, target_dim) in enumerate(zip(own_dims(array), layout.dims), start=1):
            labels, target = explicit_labels(array, dim), explicit_labels(layout, target_dim)
            if labels is None or target is None or labels.equals(target):
                continue
            order = reordering(labels, target)
            if order is None:
                raise ValueError(f"{what} has other labels along {dim!r} than in another model.")
            values = values.take(order, axis)
    return values.reshape(len(values), *layout.shape)
