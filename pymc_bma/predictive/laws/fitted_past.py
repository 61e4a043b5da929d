"""The second law: new rows, steps and settings never change the fitted past."""

from collections.abc import Mapping, Sequence

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.index_lifting import entries
from pymc_bma.lowering.verification import confirm_values
from pymc_bma.predictive.batch import Batch
from pymc_bma.predictive.checks import BY_HAND
from pymc_bma.predictive.graph import (
    is_draw,
)
from pymc_bma.predictive.growth import GrownGraph, Growth, user_of

_RELATIVE = 1e-5
"""A larger relative change in a fitted value is more than rounding. It is loose because PyMC's
kernels take the root of a squared distance after cancellation, which loses half the digits."""

_MOST_COMPARED = 2**20
"""Larger covariance matrices are not compared with PyTensor's: it is slow, and the fit did so."""


def agree(new: np.ndarray, old: np.ndarray) -> bool:
    """Whether fitted values have come back, but for rounding."""
    scale = np.abs(old[np.isfinite(old)], dtype=float).max(initial=0)
    return new.shape == old.shape and np.allclose(new, old, 0, _RELATIVE * scale, equal_nan=True)


def check_past(
    growth: Growth,
    grown: GrownGraph,
    wanted: Sequence[Variable],
    steps: Sequence[Apply],
    needed: set[Variable],
    batch: Batch,
) -> None:
    """PyTensor must agree with the grown graph's values, and the fitted entries keep theirs."""
    graph = growth.graph
    draws = [step for step in steps if is_draw(step)]
    effects = [lookup.axis[0] for lookup in graph.axes.lookups]
    parts = [v for v in (*wanted, *effects, *(v for s in draws for v in s.inputs)) if v in needed]
    parts = [v for v in dict.fromkeys(parts) if v.owner and graph.axes.shapes.get(v) is not None]
    parts = [v for v in parts if not _is_random(grown[v], batch.lowering.given)]
    compared = [grown[v] for v in (*wanted, *parts)]
    pairs = [v for v in parts if len(growth.axes(v, growth.appended)) > 1]
    if all(np.prod(growth.shape(v)) <= _MOST_COMPARED for v in pairs):
        confirm_values(batch.lowering, compared, list(batch.arrays), list(batch.arrays.values()))

    held = {
        v: grown[v]
        for v in parts
        if graph.runs_over(v, growth.appended) and not _may_change(growth, v)
    }
    # With held-out rows, the fitted ones are scored again, so each of their parameters counts.
    for step in draws if growth.request.responses else ():
        rv = step.outputs[-1]
        if isinstance(step.op, RandomVariable) and graph.runs_over(rv, growth.times):
            for old, new in zip(*map(step.op.dist_params, (step, grown[rv].owner))):
                if new is not old and not _is_random(new, batch.lowering.given):
                    held[old] = new
    if not held:
        return
    wholes = {v: batch(new) for v, new in held.items()}
    places = {v: sh.positions(x.shape)[growth.fitted_part(v)] for v, x in wholes.items()}
    now = batch.evaluate([entries(x, np.ravel(places[v])) for v, x in wholes.items()])
    for v, new, old in zip(held, now, graph.batch.evaluate([graph.batch(v) for v in held])):
        if not agree(new.ravel(), old.ravel()):
            raise ValueError(
                f"With more rows or groups, {user_of(growth, v, wanted)!r} would change at the "
                f"fitted ones too, so their posterior does not carry over. {BY_HAND}"
            )


def _is_random(variable: Variable, known: Mapping[Variable, object]) -> bool:
    return any(isinstance(v.type, RandomType) for v in ancestors([variable], known))


def _may_change(growth: Growth, variable: Variable) -> bool:
    """Whether an array's fitted entries may change: replaced rows, or effects of a new setting."""
    graph, behind = growth.graph, growth.needed([variable])
    replaced = growth.rows.keys() - growth.appended
    return (
        graph.runs_over(variable, growth.replaced)
        or any(graph.runs_over(v, replaced) for v in behind & growth.changed)
        or not (graph.runs_over(variable, growth.times) or behind.isdisjoint(growth.settings))
    )
