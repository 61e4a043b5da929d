"""A model in which one parameter has a wider or narrower prior."""

from dataclasses import replace

from pytensor.graph import graph_replace

from pymc_bma.model.compat import rescaled
from pymc_bma.model.snapshot import Snapshot


def widened(model: Snapshot, name: str, factor: float) -> Snapshot:
    """The model with the scale of the named free variable's prior multiplied by `factor`."""
    (rv,) = (rv for rv in model.free if rv.name == name)
    old = [*model.free, *model.observed, *model.potentials, *model.deterministics]
    new = dict(zip(old, graph_replace(old, {rv: rescaled(rv, factor)}, strict=False)))
    groups = ("free", "observed", "potentials", "deterministics")
    maps = ("values", "transforms", "initial_values")
    changes: dict = {group: tuple(map(new.get, getattr(model, group))) for group in groups}
    changes |= {one: {new[v]: x for v, x in getattr(model, one).items()} for one in maps}
    return replace(model, **changes)
