"""The first law: a row's prediction does not depend on the rows that come with it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import walk
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.xtensor.basic import XOp

from pymc_bma.lowering.compat import Alloc, Join, Reshape, SpecifyShape
from pymc_bma.lowering.graph import Lowering
from pymc_bma.lowering.translations import READS, WRITES
from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.graph import (
    FittedGraph,
    at_point,
    by_value,
    is_draw,
    value_inputs,
)
from pymc_bma.predictive.growth import Growth, fixed_times, grow, user_of
from pymc_bma.predictive.laws.fitted_past import agree

_LEAST_PROBED = 12
"""At least this many fitted rows are predicted alone, since fewer might agree by chance."""

_BY_POSITION = (
    Elemwise,
    DimShuffle,
    Alloc,
    Join,
    Reshape,
    Scan,
    SpecifyShape,
    XOp,
    *READS,
    *WRITES,
)
"""`check_steps_alone` skips these operations, which read other rows at most by position."""


def check_alone(growth: Growth, wanted: Sequence[Variable]) -> None:
    """Predict some fitted rows, in another order and with repeats, and expect their values."""
    graph, axes = growth.graph, growth.graph.axes
    if not (arrays := _row_by_row(growth, wanted)):
        return
    given = [v for v in growth.inputs if graph.runs_over(v, growth.rows)]
    rng, fitted, picks = np.random.default_rng(0), {}, {}
    for dimension, count in growth.rows.items():
        along = (a for v in (*given, *graph.model.observed) for a in axes.axes(v))
        fitted[dimension] = n = next(
            axes.length(a) for a in along if axes.dimension(a) == dimension
        )
        # A graph may hold only for its fitted length, or for multiples of a block.
        size = count if count == n else count * -(-_LEAST_PROBED // count)
        seen = np.arange(n) if (picked := graph.picked_rows(dimension)) is None else picked
        picks[dimension] = seen[np.r_[-1, rng.integers(max(len(seen) - 1, 1), size=size - 1)]]

    probe = replace(
        growth,
        inputs={v: _picked(graph, v, graph.value(v), picks) for v in given},
        changed=frozenset(given),
        extra={d: len(rows) - fitted[d] * (d in growth.replaced) for d, rows in picks.items()},
        rows={d: len(rows) for d, rows in picks.items()},
        replaced={d for d in picks if d in growth.replaced},
    )
    if (culprit := _unlike_fitted(probe, arrays, picks)) is None:
        return
    # An input that is read an entry at a time, in a loop over the rows, shows no axis of rows.
    looped = {
        v: graph.value(v)[rows]
        for v in growth.inputs.keys() - given
        for dimension, rows in picks.items()
        if axes.shapes[v][:1] == (fitted[dimension],) == rows.shape
    }
    probe = replace(probe, inputs={**probe.inputs, **looped})
    if looped and _unlike_fitted(probe, arrays, picks) is None:
        return
    name = user_of(growth, culprit, wanted)
    raise ValueError(
        fixed_times(growth, name)
        or f"{_reads_others(name)} If it has lags or a trend, use `forecast` for the next steps, "
        "and same_rows=True for the fitted ones."
    )


def _unlike_fitted(
    probe: Growth, arrays: Sequence[Variable], picks: Mapping[Dimension, np.ndarray]
) -> Variable | None:
    """The first array that changes when the `picks` of the fitted rows are predicted alone."""
    graph, point = probe.graph, {}
    try:
        grown = grow(probe, arrays)
        for rv in probe.needed(arrays).intersection(graph.model.free):
            values = graph.point[rv]
            for axis in probe.row_axes(rv):
                again = values.take(picks[graph.axes.of(rv)[axis]], axis)
                values = np.concatenate([values, again], axis)
            point[grown[rv]] = values
        batch = at_point(grown.shared, point)
        alone = batch.evaluate([probe.new_rows(v, batch(grown[v])) for v in arrays])
    except (ValueError, IndexError, AssertionError):
        return arrays[0]
    together = graph.batch.evaluate([graph.batch(v) for v in arrays])
    pairs = zip(arrays, alone, together)
    return next(
        (v for v, x, old in pairs if not agree(x[0], _picked(graph, v, old[0], picks))), None
    )


def check_steps_alone(growth: Growth, wanted: Sequence[Variable], steps: Sequence[Apply]) -> None:
    """The same for single operations on the inputs, where rows cannot be predicted alone.

    With the same rows or before a recurrence, a row may read others by their position. A rank or a
    decomposition reads them as a statistic does, but has no fitted value to keep.
    """
    graph, axes, rng = growth.graph, growth.graph.axes, np.random.default_rng(0)
    steps = [s for s in steps if not isinstance(s.op, _BY_POSITION) and s not in axes.recurrences]
    for step in steps:
        result, arrays = step.outputs[0], [v for v in step.inputs if v in axes.shapes]
        if len(growth.axes(result, growth.rows)) != 1 or is_draw(step):
            continue
        behind = by_value(arrays, graph.model.values)
        if behind.isdisjoint(growth.changed) or not behind.isdisjoint(graph.model.values):
            continue
        # A fixed matrix of neighbours goes by position too.
        pairs = [v for v in arrays if len(growth.axes(v, growth.rows)) > 1]
        is_fixed = any(v.owner is None or by_value([v]).isdisjoint(growth.changed) for v in pairs)
        if is_fixed or result not in by_value(graph.model.observed):
            continue
        (axis,) = growth.axes(result, growth.rows)
        n = axes.shapes[result][axis]
        picks = {axes.of(result)[axis]: rng.integers(n, size=_LEAST_PROBED + (n == _LEAST_PROBED))}
        try:
            alone = Lowering({v: _picked(graph, v, graph.value(v), picks) for v in arrays})(result)
            is_right = agree(alone.param, _picked(graph, result, graph.value(result), picks))
        except (ValueError, IndexError, AssertionError):
            is_right = False
        if not is_right:
            raise ValueError(_reads_others(user_of(growth, result, wanted)))


def _picked(
    graph: FittedGraph, variable: Variable, values: np.ndarray, rows: Mapping[Dimension, np.ndarray]
) -> np.ndarray:
    for axis, dimension in enumerate(graph.axes.of(variable)):
        if dimension in rows:
            seen, at = graph.picked_rows(dimension), rows[dimension]
            if seen is not None and values.shape[axis] == len(seen):  # It is behind the mask.
                at = np.searchsorted(seen, at)
            values = values.take(at, axis)
    return values


def _reads_others(name: str) -> str:
    return (
        f"At each row, {name!r} depends on the other rows or on its place among them, as a rank "
        "does: fitted rows that are predicted alone do not get their fitted values. Compute that "
        "part outside the model, and pass it as an input."
    )


def _row_by_row(growth: Growth, wanted: Sequence[Variable]) -> list[Variable]:
    """The last arrays on the way to the wanted ones that involve no draw, share or recurrence."""
    graph, statistics, needed = growth.graph, growth.statistics, growth.needed(wanted)
    processes = growth.appended.intersection(map(graph.process_over, graph.processes))
    latent = [rv for rv in graph.model.free if rv in needed and growth.row_axes(rv)]
    reads_rows = {v for v in growth.inputs if graph.runs_over(v, growth.rows)}
    joint, exempt = set(), {*statistics.shares, *statistics.totals}
    for step in graph.steps:
        outputs = [v for v in step.outputs if v in needed and v not in statistics.kept]
        if not outputs or outputs[0] in graph.model.free:
            continue
        inputs = value_inputs(outputs[0])
        if not reads_rows.isdisjoint(inputs):
            reads_rows.update(outputs)
        if graph.recurs_along(step, growth.rows) or len(growth.axes(outputs[0], processes)) > 1:
            joint.update(outputs)
        if outputs[0] in joint or is_draw(step) or not exempt.isdisjoint(inputs):
            exempt.update(outputs)

    def parts(variable: Variable) -> Iterable[Variable]:
        if variable in joint or (variable not in exempt and variable not in latent):
            return []
        # A value without rows is checked too, if it is computed from the rows and feeds them.
        returns = graph.runs_over(variable, growth.rows)
        return [
            v
            for v in value_inputs(variable)
            if v in exempt or graph.runs_over(v, growth.rows) or (returns and v in reads_rows)
        ]

    ends = [v for v in (*wanted, *latent) if v in exempt or graph.runs_over(v, growth.rows)]
    return [
        v
        for v in walk(ends, parts)
        if v.owner and v in graph.axes.shapes and v not in exempt and v not in latent
    ]
