"""Read one fit's variables, computing no more of its deterministics than is asked for."""

import json
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence, Source
from pymc_bma.core.labels import layout_of

# A saved fit lists its deterministics here, so that none is mistaken for an absent variable.
DETERMINISTICS = "deterministic_names"


def as_names(var_names: str | Iterable[str] | None) -> list[str] | None:
    """A `var_names` argument as a list without repeats."""
    if var_names is None:
        return None
    return [var_names] if isinstance(var_names, str) else list(dict.fromkeys(var_names))


def group_of(evidence: Evidence, name: str) -> xr.Dataset:
    """A stored group, empty if the fit has none."""
    return evidence.stored[name].to_dataset() if name in evidence.stored else xr.Dataset()


def sample_shape(evidence: Evidence) -> tuple[int, int]:
    """The numbers of chains and draws."""
    sizes = evidence.stored["posterior"].sizes
    return sizes["chain"], sizes["draw"]


def source_of(evidence: Evidence, model: str, purpose: str) -> Source:
    """The fit's source, or an error that says how to get it back."""
    if evidence.source is None:
        raise ValueError(
            f"Model {model!r} is needed for {purpose}, but the result was loaded without it. "
            "Pass `models=` to `load`."
        )
    return evidence.source


def out_of_reach(evidence: Evidence) -> list[str]:
    """The deterministics of a fit that was loaded without its model."""
    return [] if evidence.source else json.loads(evidence.stored.attrs.get(DETERMINISTICS, "[]"))


def one_draw(evidence: Evidence, model: str, names: Collection[str] | None = None) -> xr.Dataset:
    """One draw of every variable within reach, or at least of those in `names` that exist."""
    draw = evidence.take(np.zeros(1, int))
    if names is not None:
        if all(name in draw for name in names):
            return draw
        for name in set(names).intersection(out_of_reach(evidence)):
            source_of(evidence, model, f"the deterministic {name!r}")
    return draw.assign(evidence.source.deterministics(draw)) if evidence.source else draw


def with_variables(
    evidence: Evidence, model: str, draws: xr.Dataset, names: Collection[str]
) -> xr.Dataset:
    """`draws` with those of `names` that are deterministics added."""
    wanted = [name for name in names if name not in draws]
    if not wanted:
        return draws
    return draws.assign(source_of(evidence, model, f"{wanted}").deterministics(draws, wanted))


class _Deferred(xr.backends.BackendArray):
    """Values that xarray computes when they are first read."""

    def __init__(self, compute: Callable[[], np.ndarray], shape: tuple, dtype: np.dtype) -> None:
        self.compute, self.shape, self.dtype = cache(compute), shape, dtype

    def __getitem__(self, key: Any) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, lambda at: self.compute()[at]
        )


def lazy_posterior(evidence: Evidence, model: str) -> xr.Dataset:
    """A copy of the whole posterior, in which a deterministic costs nothing until it is used."""
    free = group_of(evidence, "posterior")
    first = one_draw(evidence, model)

    def compute(name: str) -> np.ndarray:
        return with_variables(evidence, model, free, [name])[name].values

    deferred = {}
    for name in map(str, first):
        if name not in free:
            shape = (*sample_shape(evidence), *layout_of(first[name]).shape)
            values = _Deferred(partial(compute, name), shape, first[name].dtype)
            deferred[name] = xr.Variable(first[name].dims, indexing.LazilyIndexedArray(values))
    labels = first.drop_dims(SAMPLE_DIMS).coords
    return free.copy(deep=True).assign(deferred).assign_coords(labels)
