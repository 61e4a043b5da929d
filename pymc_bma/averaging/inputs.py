"""New inputs as users give them, and the models' own, kept apart where they share only a name."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import xarray as xr

from pymc_bma.averaging.differences import same_values
from pymc_bma.core.draws import as_names
from pymc_bma.core.labels import explicit_labels, gather, without_ones
from pymc_bma.core.request import Coords, Request
from pymc_bma.core.tables import as_pandas


def read_request(data: Any, coords: Coords | None, var_names: Any, **options: Any) -> Request:
    """The one reader of new data, for predictions, forecasts and held-out rows."""
    new_groups = options["new_groups"]
    if not isinstance(new_groups, str | None) or new_groups not in (None, "draw", "typical"):
        raise ValueError(f"new_groups must be 'draw', 'typical' or None, not {new_groups!r}.")
    if (names := as_names(var_names)) == []:
        raise ValueError("var_names is empty, so there is nothing to predict.")
    return Request(as_data(data), coords or {}, names, **options)


def as_data(data: Any) -> Any:
    """A mapping or a pandas frame, from a mapping, a table of any library or one row of a frame."""
    if isinstance(data, pd.Series):
        return data.to_frame().T.infer_objects()
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame):
        if not len(data):
            raise ValueError("The data frame has no rows.")
        return data
    if not isinstance(data, Mapping):
        raise TypeError(
            f"data must map input names to values or be a DataFrame, not {type(data).__name__}."
        )
    return {
        name: as_data(values) if isinstance(values, Mapping) else as_pandas(values)
        for name, values in data.items()
    }


def row_labels(values: Any, axis: int = 0, dim: Any = None) -> pd.Index | None:
    """The labels along an axis of a Series or a frame, or along `dim` of a DataArray."""
    if isinstance(values, xr.DataArray) and values.ndim > axis:
        return values.indexes.get(dim if dim in values.dims else values.dims[axis])
    if isinstance(values, pd.Series | pd.DataFrame) and values.ndim > axis:
        return values.axes[axis]
    return None


def as_index(labels: Iterable[Any]) -> pd.Index:
    """Labels as an index, in which dates of any type are timestamps."""
    index = labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)
    return pd.to_datetime(index) if index.inferred_type == "date" else index


def are_dates(index: pd.Index | None) -> bool:
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)


def as_dates(labels: pd.Index) -> pd.DatetimeIndex | None:
    """Labels as local times, with periods at their starts, or None if they are not dates."""
    if labels.inferred_type == "string" and labels.str.match(r"\d{4}-\d\d").all():
        # A fit stores periods, and times with a zone, as text.
        local = labels.str.replace(r"(:\d\d)[+-]\d\d:\d\d$", r"\1", regex=True)
        dates = pd.to_datetime(local, format="ISO8601", errors="coerce", utc=True)
        labels = labels if dates.hasnans else dates
    if isinstance(labels, pd.PeriodIndex):
        labels = labels.to_timestamp()
    is_dated = labels.inferred_type in ("date", "datetime", "datetime64")
    return pd.DatetimeIndex(labels).tz_localize(None) if is_dated else None


def is_numbering(index: pd.Index) -> bool:
    """Whether labels only count the rows from zero, as those of any new table do."""
    return index.dtype.kind in "iu" and index.equals(pd.RangeIndex(len(index)))


def in_order_of(
    name: str, values: Any, labels: Iterable[Any], axis: int = 0, dim: Any = None
) -> Any:
    """The rows of labelled values that have these labels, in that order.

    Values go by position if they have no labels, or labels of another kind.
    """
    if (own := row_labels(values, axis, dim)) is None:
        return values
    own, wanted = as_index(own), as_index(labels)
    if own.equals(wanted):
        return values
    found = wanted.isin(own)
    if found.all() and len(own) == len(wanted) and (is_numbering(own) or is_numbering(wanted)):
        raise ValueError(
            f"The index of {name!r} has the numbers of the fitted rows in another order, so its "
            "rows could go by position or by label. Pass arrays, in the order of the fitted rows."
        )
    if is_numbering(own):
        return values
    if found.all() and own.is_unique:
        places = own.get_indexer(wanted)
        if isinstance(values, xr.DataArray):
            return values.isel({dim if dim in values.dims else values.dims[axis]: places})
        return values.take(places, axis=axis)
    # Numbers that match only in part are what is left of a table's own numbering.
    is_related = found.any() and own.dtype.kind not in "iu"
    if is_related or (are_dates(own) and type(own) is type(wanted)):
        raise ValueError(
            f"The input {name!r} needs one row for each of the labels "
            f"{[*map(str, wanted[:3])]} and so on, but has {[*map(str, own[:3])]} and so on. Label "
            "the rows with `coords`, or pass arrays to go by position."
        )
    return values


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


def merge_group(trees: Mapping[str, xr.DataTree], group: str) -> xr.Dataset:
    """`merge_inputs` of one group, from the trees that have it."""
    found = {name: tree[group].dataset.values() for name, tree in trees.items() if group in tree}
    return merge_inputs(by_name(found))
