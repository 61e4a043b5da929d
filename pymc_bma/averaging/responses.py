"""Mix the groups that run over the observations."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pymc_bma.averaging.inputs import by_name
from pymc_bma.averaging.matching import Matching, Pairing
from pymc_bma.averaging.slots import Slots
from pymc_bma.core.draws import group_of
from pymc_bma.core.evidence import Evidence


def fitted_inputs(
    evidences: Mapping[str, Evidence], matching: Matching
) -> dict[str, dict[str, xr.DataArray]]:
    """The `constant_data` by name and then by model, with the rows in their common order."""
    groups = {model: group_of(evidence, "constant_data") for model, evidence in evidences.items()}
    return by_name(
        {
            model: [matching.on_common_rows(model, array) for array in group.values()]
            for model, group in groups.items()
        }
    )


def mix_predictive(
    pieces: Mapping[str, xr.Dataset], matching: Matching, slots: Slots
) -> xr.Dataset:
    """`posterior_predictive`, for the variables that every contributing model can simulate."""
    mixed = {}
    for name, layout in matching.observed.items():
        pairs = {model: matching.pairings[model][str(name)] for model in pieces}
        if all(pair.name in pieces[model] for model, pair in pairs.items()):
            values = {m: pair.flatten(pieces[m][pair.name].values[0]) for m, pair in pairs.items()}
            mixed[name] = slots.fill(values, layout)
    return xr.Dataset(mixed)


def mix_log_likelihood(
    pieces: Mapping[str, xr.Dataset],
    matching: Matching,
    slots: Slots,
    like: xr.Dataset | None = None,
) -> xr.Dataset:
    """`log_likelihood`. If a model scores blocks of entries jointly, all are summed to those.

    `like` is the group at other slots, whose blocks are to be used.
    """
    mixed = {}
    for name, observed in matching.observed.items():
        pairs = {model: matching.pairings[model][str(name)] for model in pieces}
        terms = {model: pieces[model][pair.name].values[0] for model, pair in pairs.items()}
        blocks = min(values[0].size for values in terms.values())
        if like is not None and name in like:
            blocks = like[name][0, 0].size
        summed = {m: in_blocks(terms[m], pair, observed.size, blocks) for m, pair in pairs.items()}
        usable = {model: values for model, values in summed.items() if values is not None}
        if len(usable) == len(summed):
            mixed[name] = slots.fill(usable, _block_layout(observed, blocks))
    return xr.Dataset(mixed)


def in_blocks(terms: np.ndarray, pair: Pairing, entries: int, blocks: int) -> np.ndarray | None:
    """(draw, block) sums in the common order; None if the model's terms straddle the blocks."""
    terms = terms.reshape(len(terms), -1)
    count = terms.shape[1]
    if count % blocks or entries % count:
        return None
    if pair.order is not None:
        width = entries // count
        term = (pair.order // width).reshape(count, width)
        if (term != term[:, :1]).any():
            return None
        terms = terms[:, term[:, 0]]
    return terms if count == blocks else terms.reshape(len(terms), blocks, -1).sum(axis=2)


def _block_layout(observed: xr.DataArray, blocks: int) -> xr.DataArray:
    layout = observed
    while layout.size > blocks:
        layout = layout.isel({layout.dims[-1]: 0}, drop=True)
    if layout.size == blocks:
        return layout
    return xr.DataArray(np.empty(blocks), [(f"{observed.name}_block", np.arange(blocks))])
