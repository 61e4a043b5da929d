"""New values of a model's inputs, checked and laid out as the fitted ones were."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pytensor.graph import Variable

from pymc_bma.model.snapshot import Snapshot


def rows_in(data: Any) -> int | None:
    """How many rows the new data have, if they hold anything but scalars."""
    if isinstance(data, pd.DataFrame):
        return len(data)
    return next((len(values) for values in data.values() if np.ndim(values)), None)


def check_aligned(columns: Mapping[str, Any]) -> None:
    """Rows go by position, which would mismatch Series with one index in different orders."""
    series = {name: one.index for name, one in columns.items() if isinstance(one, pd.Series)}
    for (name, index), (other, labels) in zip(series.items(), list(series.items())[1:]):
        if not index.equals(labels) and set(index) == set(labels):
            raise ValueError(f"The inputs {name!r} and {other!r} have their rows in other orders.")


def look_up(model: Snapshot, variable: Variable, data: Any) -> Any:
    """An input's entry in the data, or None. A frame gives a matrix by its columns' labels."""
    if variable.name in data:
        return data[variable.name]
    if isinstance(data, pd.DataFrame) and variable.ndim == 2:
        labels = model.coords.get(model.dims_of(variable)[1])
        if labels is not None and all(label in data for label in labels):
            return data[list(labels)]
    return None


def as_input(model: Snapshot, variable: Variable, given: Any, *, per_row: bool) -> np.ndarray:
    """The given values, of the fitted type and, but for the first axis, the fitted shape."""
    name, fitted = variable.name, model.shared[variable]
    if isinstance(given, pd.Series | pd.DataFrame | xr.DataArray):
        given = _by_label(model, variable, given, per_row)
    try:
        if np.asarray(given).dtype.kind in "cmM":
            raise TypeError
        values = np.ma.filled(np.ma.asarray(given, dtype=float), np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"The input {name!r} must hold numbers, as it did in the fit.") from None
    if values.ndim == fitted.ndim - 1 and values.shape == fitted.shape[1:]:
        values = values[None]
    if values.ndim != fitted.ndim or values.shape[1:] != fitted.shape[1:]:
        raise ValueError(
            f"The input {name!r} has shape {values.shape}, but had {fitted.shape} in the fit. Only "
            "the first axis may change."
        )
    if not values.size:
        raise ValueError(f"The input {name!r} has no rows.")
    if not np.isfinite(values).all():
        raise ValueError(f"The input {name!r} has missing or infinite values.")
    if fitted.dtype.kind != "f" and np.any(values != values.astype(fitted.dtype)):
        raise ValueError(
            f"The input {name!r} must hold whole numbers or booleans, as it did in the fit. To "
            "predict between them, give its pm.Data floats."
        )
    return values.astype(fitted.dtype)


def _by_label(model: Snapshot, variable: Variable, given: Any, per_row: bool) -> np.ndarray:
    """Labelled values in the model's order. The rows are new, so their labels say nothing."""
    dims = model.dims_of(variable)[variable.ndim - given.ndim :]
    if isinstance(given, xr.DataArray):
        given = given.transpose(*dims) if set(given.dims) == set(dims) else given
        axes = [given.get_index(dim) for dim in given.dims]
    else:
        axes = given.axes
    values = np.asarray(given)
    for axis, (dim, index) in enumerate(zip(dims, axes)):
        is_rows = axis == 0 and given.ndim == variable.ndim
        if (labels := model.coords.get(dim)) is None or (is_rows and per_row):
            continue
        if index.is_unique and len(index) == len(labels) and set(index) == set(labels):
            values = values.take(index.get_indexer(list(labels)), axis)
        elif not is_rows and not index.equals(pd.RangeIndex(len(index))):
            raise ValueError(
                f"The input {variable.name!r} has the labels {list(index)} along {dim!r}, but had "
                f"{list(labels)} in the fit."
            )
    return values
