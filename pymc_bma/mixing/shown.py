"""The text and HTML of a result."""

from abc import ABC, abstractmethod

import pandas as pd
import xarray as xr

from pymc_bma import display


class Shown(ABC):
    @abstractmethod
    def _display(self) -> tuple[str, pd.DataFrame, list[str]]:
        """A title, a table and notes."""

    def __repr__(self) -> str:
        return display.as_text(*self._display())

    def _repr_html_(self) -> str:
        return display.as_html(*self._display())


def weight_ranges(weights: xr.DataArray) -> pd.DataFrame:
    """Each model's lowest, mean and highest weight over the rows, as text."""
    table = pd.DataFrame(weights.values, columns=weights["model"].values.tolist())
    ranges = {"lowest weight": table.min(), "mean": table.mean(), "highest": table.max()}
    return pd.DataFrame(ranges).map(display.share)
