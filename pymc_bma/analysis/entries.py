"""Weighted draws of a variable that only some models have, and their quantiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr
from arviz_base.validate import validate_ci_prob
from scipy.special import softmax

from pymc_bma.averaging.moments import entry_names


class Entries(NamedTuple):
    """Draws from all the models, for each flattened entry of a variable.

    Attributes
    ----------
    values, present
        (draw, entry) values, and whether the draw's model has the entry. If not, the value is
        the one that stands in for it.
    log_weights, parts
        For each draw, its unnormalised weight and the number of the fit that it is from.
    inclusion
        For each entry, the weight of the models that have it.
    """

    name: str
    layout: xr.DataArray
    values: np.ndarray
    present: np.ndarray
    log_weights: np.ndarray
    parts: np.ndarray
    inclusion: np.ndarray

    @property
    def names(self) -> list[str]:
        """As `az.summary` writes them."""
        return entry_names(self.name, self.layout)

    def weights(self, entry: int, *, present: bool) -> np.ndarray:
        """The draws' weights given that a model has an entry, or lacks it; zero if none does."""
        logs = np.where(self.present[:, entry] == present, self.log_weights, -np.inf)
        return softmax(logs) if np.isfinite(logs).any() else np.zeros(len(logs))


def interval_columns(
    entries: Entries, ci_prob: float | None, *, given_inclusion: bool
) -> dict[str, np.ndarray]:
    """The bounds of each entry's equal-tailed interval."""
    probability = validate_ci_prob(ci_prob)
    bounds = np.full((2, len(entries.inclusion)), np.nan)
    for entry, inclusion in enumerate(entries.inclusion.clip(0, 1)):
        weights = entries.weights(entry, present=True)
        if not given_inclusion:
            weights = inclusion * weights + (1 - inclusion) * entries.weights(entry, present=False)
        if weights.any():
            levels = [(1 - probability) / 2, (1 + probability) / 2]
            bounds[:, entry] = quantiles(entries.values[:, entry], weights, levels)
    suffix = "_given_inclusion" if given_inclusion else ""
    return {
        f"eti{100 * probability:g}_{side}{suffix}": own for side, own in zip(("lb", "ub"), bounds)
    }


def quantiles(values: np.ndarray, weights: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Along the first axis. Nothing is interpolated, so point masses and infinities stay exact."""
    kept = weights > 0
    return np.quantile(
        values[kept].astype(float), levels, 0, weights=weights[kept], method="inverted_cdf"
    )
