"""A model without some terms of its likelihood."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_bma.model.declarations import Declarations
from pymc_bma.model.observations import pointwise_graphs
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive import new_data


def dependences(model: Snapshot) -> Iterator[tuple[str, str]]:
    """The names of each observed variable or Potential, and of an observed variable it reads."""
    for child in (*model.observed, *model.potentials):
        above = set(ancestors([child])).difference([child])
        read = set(new_data.inputs(model, [child]))
        for rv in model.observed:
            if rv in above or not read.isdisjoint(ancestors([model.values[rv]])):
                yield child.name, rv.name


def reduced(
    model: Snapshot, declared: Declarations, kept: Mapping[str, np.ndarray]
) -> tuple[Snapshot, Declarations]:
    """The same prior, with the kept terms of the likelihood as Potentials."""
    roles = dict(declared.potentials)
    inputs, graphs = pointwise_graphs(model)
    given = {inputs[rv]: rv for rv in model.free}
    given |= {inputs[rv]: model.values[rv] for rv in model.observed}
    logs = {rv.name: graph_replace(graphs[rv], given, strict=False) for rv in model.observed}
    logs |= {p.name: p for p in model.potentials if p.name in kept}
    potentials = [p for p in model.potentials if p.name not in kept]
    for name, log in logs.items():
        if len(kept[name]):
            # A variable of pymc.dims holds its tensor in `values`.
            term = getattr(log, "values", log).ravel()[kept[name]]
            term.name, roles[name] = name, "likelihood"
            potentials.append(term)
    bare = replace(model, observed=(), potentials=tuple(potentials), deterministics=(), bambi=None)
    return bare, Declarations(roles)
