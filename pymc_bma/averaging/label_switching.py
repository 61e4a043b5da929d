"""Recognise label switching in draws, where it makes each component's summary meaningless."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.stats import rankdata

from pymc_bma.averaging.moments import entry_names
from pymc_bma.core.labels import layout_of
from pymc_bma.core.lazy import is_lazy

LEAST_WEIGHT = 0.01  # A lighter model hardly shows in an average.
MOST_ENTRIES = 100  # A longer array holds rows or groups, and not components.
VALLEY = 2  # Between two modes, the density is this many times lower than at either.
ALIKE = 0.15  # Two entries share a marginal if their distribution functions differ by less.


def switching(values: np.ndarray) -> np.ndarray:
    """Flags for the columns of (draw, entry) values that trade places with another.

    Two such columns have the same marginal, with several modes, and tend to be in different ones.
    Equal marginals alone would also flag effects that the data do not tell apart.
    """
    flags, count = np.zeros(values.shape[1], bool), len(values)
    if values.dtype.kind != "f" or len(flags) < 2:
        return flags
    finite = np.flatnonzero(np.isfinite(values).all(axis=0))
    if len(columns := finite[_is_multimodal(values[:, finite])]) < 2:
        return flags
    ranks = rankdata(values[:, columns], axis=0)
    repel = np.corrcoef(ranks.T) < -4 / np.sqrt(count)  # Four standard errors.
    ordered = np.sort(values[:, columns], axis=0)
    for i, j in np.argwhere(np.triu(repel)):
        distance = np.abs(np.searchsorted(ordered[:, i], ordered[:, j]) - np.arange(count)).max()
        flags[columns[[i, j]]] |= distance < ALIKE * count
    return flags


def _is_multimodal(values: np.ndarray) -> np.ndarray:
    """The gap between neighbouring quantiles is in inverse proportion to the density there."""
    levels = np.linspace(0, 1, 2 + int(np.sqrt(len(values)) / 2))
    gaps = np.diff(np.quantile(values, levels, axis=0), axis=0)
    below, above = np.minimum.accumulate(gaps), np.minimum.accumulate(gaps[::-1])[::-1]
    # Tied values, such as indicators, have no density.
    return (gaps > 0).all(axis=0) & (gaps > VALLEY * np.maximum(below, above)).any(axis=0)


def switching_entries(name: str, layout: xr.DataArray, parts: Iterable[np.ndarray]) -> list[str]:
    """The entries of one array that trade places in any of some models' (draw, entry) values."""
    if layout.size > MOST_ENTRIES:
        return []
    flags = np.any([np.zeros(layout.size, bool), *map(switching, parts)], axis=0)
    return np.array(entry_names(name, layout), object)[flags].tolist()


def switching_variables(posterior: xr.Dataset) -> list[str]:
    """The variables that have such entries. Components may also be scalars made in a loop."""
    columns = {
        str(name): array.values.reshape(array.shape[0] * array.shape[1], -1)
        for name, array in posterior.data_vars.items()
        if array.dtype.kind == "f"
        and 0 < layout_of(array).size <= MOST_ENTRIES
        and not is_lazy(array.variable)
    }
    if not columns:
        return []
    owners = np.repeat(list(columns), [values.shape[1] for values in columns.values()])
    return list(dict.fromkeys(owners[switching(np.hstack(list(columns.values())))].tolist()))


def _message(what: str) -> str:
    return (
        f"Label switching in {what}: exchangeable components trade places from draw to draw, so "
        "each label's summary blends them all, and equal means are no finding. Give the components "
        "an ordered prior (`transform=pm.distributions.transforms.ordered`), or sort each draw in "
        "a function for `average_quantity`."
    )


def warn_of_switching(names: Sequence[str]) -> None:
    """Warn, if there are any names."""
    if names:
        inside = (str(Path(__file__).parents[1]),)
        warnings.warn(_message(", ".join(names)), stacklevel=2, skip_file_prefixes=inside)


def switching_notes(posteriors: Mapping[str, xr.Dataset]) -> list[str]:
    """A sentence for a printed result, if any model's labels switch."""
    found = {model: switching_variables(own) for model, own in posteriors.items()}
    places = [f"{', '.join(names)} of {model!r}" for model, names in found.items() if names]
    return [_message("; ".join(places))] if places else []
