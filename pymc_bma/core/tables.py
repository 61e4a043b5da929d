"""Tables and columns of other libraries, such as Polars and Arrow, as those of pandas."""

from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd


def as_pandas(data: Any) -> Any:
    """A table as a `DataFrame` and a column as a `Series`. Anything else is returned as it is.

    A lazy table is collected. An enumeration or ordered dictionary keeps its order of levels.
    """
    if isinstance(data, pd.DataFrame | pd.Series | pd.Index):
        return data
    table = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.DataFrame):
        return pd.DataFrame({column.name: _series(column) for column in table.iter_columns()})
    return _series(table) if isinstance(table, nw.Series) else data


def _series(column: Any) -> pd.Series:
    """Goes through NumPy, because Polars' own `to_pandas` needs Arrow to be installed."""
    if column.dtype in (nw.Enum, nw.Categorical):
        values = column.to_list()
        if not nw.is_ordered_categorical(column):
            return pd.Series(values, name=column.name, dtype="category")
        levels = column.cat.get_categories().to_list()
        return pd.Series(pd.Categorical(values, levels, ordered=True), name=column.name)
    if column.dtype == nw.Decimal:
        column = column.cast(nw.Float64)
    return pd.Series(column.to_numpy(), name=column.name)
