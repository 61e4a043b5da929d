"""From a request for predictions to the growth of a model that answers it, or to a refusal."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pytensor.graph import Variable

from pymc_bma.core.request import Request
from pymc_bma.lowering.graph import Lowering
from pymc_bma.predictive import checks
from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.graph import FittedGraph, by_value
from pymc_bma.predictive.growth import GrownGraph, Growth, fixed_to_rows, grow, user_of
from pymc_bma.predictive.hsgp import check_boundary
from pymc_bma.predictive.inputs import wrong_shape
from pymc_bma.predictive.lags import find_lags
from pymc_bma.predictive.laws import check_laws
from pymc_bma.predictive.rows import (
    Inputs,
    count_rows,
    given_inputs,
    lengths_along,
    names_of,
    read_inputs,
    row_dimensions,
)
from pymc_bma.predictive.statistics import find_statistics

_MOST_SKIPPED_GROUPS = 10_000
"""Every group up to the largest index is drawn, so an index this far out is refused as an ID."""


def plan(
    graph: FittedGraph, wanted: Sequence[Variable], request: Request
) -> tuple[Growth, GrownGraph]:
    """How the model must change to give the wanted variables, and the graph that results."""
    given = given_inputs(graph, wanted, request)
    responses = row_dimensions(graph, given, request)
    inputs = read_inputs(graph, given, responses.values(), request)
    rows = count_rows(graph, inputs, responses, request)
    if not request.follows and request.new_groups is None and _are_fitted(graph, inputs, rows):
        request = replace(request, same_rows=True)
    groups = _count_others(graph, wanted, inputs, rows, request)
    # An index may be computed from the inputs, and the index of one level may be looked up by
    # that of another. So the graph grows until every index is in range.
    while True:
        growth = _growth(graph, wanted, request, inputs, responses, rows, groups)
        # A response that is fed back must be drawn too, with its own inputs and lags.
        feeding = [rv for lag in growth.lags.values() for rv in lag.responses]
        if more_wanted := [rv for rv in dict.fromkeys(feeding) if rv not in wanted]:
            return plan(graph, [*wanted, *more_wanted], request)
        checks.check_parameters(growth, wanted)
        checks.check_request(growth, wanted, responses)
        checks.check_order(growth, wanted)
        grown = grow(growth, wanted)
        if not (more := _groups_lacking(growth, grown, wanted)):
            checks.check_settings(growth, wanted)
            check_laws(growth, grown, wanted, responses)
            check_boundary(growth, grown, wanted)
            return growth, grown
        groups |= more


def _are_fitted(graph: FittedGraph, inputs: Inputs, rows: Collection[Dimension]) -> bool:
    """Whether the rows' inputs are all given again as they were."""
    used = by_value(graph.model.observed, graph.model.free)
    per_row = [
        v for v in graph.model.data if graph.runs_over(v, rows) and (v in used or v in inputs)
    ]
    return bool(per_row) and all(v in inputs and _is_unchanged(graph, v, inputs) for v in per_row)


def _is_unchanged(graph: FittedGraph, variable: Variable, inputs: Inputs) -> bool:
    return np.array_equal(inputs[variable], graph.value(variable), equal_nan=True)


def _count_others(
    graph: FittedGraph,
    wanted: Sequence[Variable],
    inputs: Inputs,
    rows: dict[Dimension, int],
    request: Request,
) -> dict[Dimension, int]:
    """The number of new groups that the inputs and `coords` add, for each dimension of groups.

    Inputs that are neither per row nor per group, such as a grid for a plot, add to `rows`.
    """
    axes, model, used = graph.axes, graph.model, by_value(wanted)
    lookups = [one for one in axes.lookups if one.step.outputs[0] in used]
    indexed = {axes.dimension(one.axis) for one in lookups}
    by_input = {axes.dimension(one.axis) for one in lookups if _inputs_of(graph, one.positions)}
    processes = {graph.process_over(rv) for rv in model.values if rv in used}
    groups = {}
    for dimension in by_input.difference(rows):
        for dim in (dim for dim in names_of(graph, dimension) if dim in request.coords):
            if (extra := len(request.coords[dim]) - axes.length(dimension)) > 0:
                groups[dimension] = extra
    for v, values in inputs.items():
        for axis, length in zip(axes.axes(v), values.shape):
            dimension, extra = axes.dimension(axis), length - axes.length(axis)
            has_parameters = any(
                graph.runs_over(rv, [dimension]) for rv in model.free if rv in used
            )
            if dimension in rows:
                continue
            if dimension in by_input and (extra >= 0 or not has_parameters):
                groups[dimension] = extra or groups.get(dimension, 0)
            elif dimension in by_input:
                raise checks.lacks_groups(v, length, axes.length(axis))
            elif dimension in indexed and extra:
                raise checks.fixed_length(v, axes.length(axis))
            elif dimension in processes - indexed or (extra and not has_parameters):
                if len(set((own := lengths_along(graph, dimension, inputs, request)).values())) > 1:
                    raise ValueError(f"The inputs have different numbers of rows: {own}.")
                rows[dimension] = length
            elif extra:
                raise wrong_shape(v.name, values, graph.value(v))
    return groups


def _inputs_of(graph: FittedGraph, variable: Variable) -> list[Variable]:
    used = by_value([variable], graph.model.values)
    return [v for v in graph.model.data if v in used]


def _growth(
    graph: FittedGraph,
    wanted: Sequence[Variable],
    request: Request,
    inputs: Inputs,
    responses: Mapping[Variable, Dimension],
    rows: dict[Dimension, int],
    groups: dict[Dimension, int],
) -> Growth:
    """New rows replace the fitted ones or, if they depend on those, are appended to them."""
    axes, model = graph.axes, graph.model
    changed = frozenset(
        v
        for v in inputs
        if not _is_unchanged(graph, v, inputs)
        or (graph.runs_over(v, rows) and not request.same_rows)
    )
    moved = {
        *rows,
        *groups,
        *(d for d in graph.aliases(responses.values()) for v in changed if d in axes.of(v)),
    }
    statistics = find_statistics(
        graph,
        wanted,
        moved,
        responses.values(),
        changed,
        follows=request.follows,
        keep_all=bool(request.responses),
    )
    growth = Growth(graph, request, statistics, inputs, changed, groups | rows, rows)
    needed = growth.needed(wanted)
    random = [rv for rv in model.values if rv in needed]
    extra, replaced = dict(growth.extra), set()
    for dimension, count in rows.items():
        processes = [rv for rv in random if graph.process_over(rv) == dimension]
        if request.same_rows:
            if not any(_is_redrawn(graph, rv, changed) for rv in processes):
                extra[dimension] = 0
        elif not request.follows and not any(_ties(graph, rv, dimension) for rv in random):
            # Every array along the dimension has one length here: `checks` refuses lags.
            along = [v for v in (*inputs, *responses) if graph.runs_over(v, [dimension])]
            extra[dimension] = count - axes.shapes[along[0]][axes.of(along[0]).index(dimension)]
            replaced.add(dimension)
    for dimension, count in groups.items():
        # A table that only looks values up may change freely.
        has_table = any(graph.runs_over(v, [dimension]) for v in inputs)
        if count and has_table and not any(graph.runs_over(rv, [dimension]) for rv in random):
            replaced.add(dimension)
    growth = replace(growth, extra=extra, replaced=replaced)
    lags = {}
    for v in growth.needed(wanted) if request.follows else ():
        if v.owner is None and v not in inputs and (along := growth.row_axes(v)):
            time = axes.of(v)[along[0]]
            alike = {rv: d for rv, d in responses.items() if rows.get(d) == rows[time]}
            if lag := find_lags(graph, v, time, alike):
                lags[v] = lag
    return replace(growth, lags=lags)


def _is_redrawn(graph: FittedGraph, rv: Variable, changed: Collection[Variable]) -> bool:
    """Whether a process must be conditioned on the fitted rows, although the rows are the same."""
    model = graph.model
    behind = by_value([*rv.owner.inputs, graph.processes[rv]], model.values)
    return rv in model.observed or not behind.isdisjoint(changed)


def _ties(graph: FittedGraph, rv: Variable, dimension: Dimension) -> bool:
    """Whether a random variable makes new rows along this dimension depend on the fitted ones."""
    if rv in graph.model.free:
        return graph.runs_over(rv, [dimension])
    if dimension in graph.joint_dimensions(rv):
        return True
    # The mask in `mu[seen]` belongs to the fitted rows, so new ones follow them, all observed. A
    # recurrence would then go on, where it must start afresh.
    return (
        graph.picked_rows(dimension) is not None
        and dimension not in graph.axes.ordered
        and not by_value([rv]).isdisjoint(graph.gaps)
    )


def _groups_lacking(
    growth: Growth, grown: GrownGraph, wanted: Sequence[Variable]
) -> dict[Dimension, int]:
    """The number of new groups that the first index which is out of range calls for."""
    graph, needed, lower = growth.graph, growth.needed(wanted), Lowering(grown.shared)
    for step, positions, axis in graph.axes.lookups:
        behind = by_value([positions], graph.model.values)
        dimension = graph.axes.dimension(axis)
        if step.outputs[0] not in needed or not behind.isdisjoint(graph.model.values):
            continue
        if behind.isdisjoint(growth.inputs):
            is_counted = any(graph.runs_over(v, [dimension]) for v in behind)
            if dimension in growth.rows and dimension in growth.replaced and not is_counted:
                raise fixed_to_rows(growth, user_of(growth, step.outputs[0], wanted))
            continue
        names = ", ".join(repr(v.name) for v in growth.inputs if v in behind)
        values, length = lower(grown[positions]).param, growth.shape(axis[0])[axis[1]]
        # NumPy counts a negative index from the end, and pandas codes an unseen level as -1.
        if values.min() < 0 <= graph.value(positions).min() or values.min() < -length:
            raise ValueError(
                f"The input {names} has the negative index {values.min()}. Number new groups "
                f"from {graph.axes.length(axis)} up, and pass new_groups."
            )
        if values.max() >= length:
            is_far = values.max() - length > values.size + _MOST_SKIPPED_GROUPS
            if is_far or dimension in growth.rows or dimension in growth.replaced:
                raise ValueError(
                    f"The input {names} has the index {values.max()}, but there are {length} "
                    "entries to choose from. Number new groups consecutively after those."
                )
            return {dimension: int(values.max()) + 1 - graph.axes.length(axis)}
    return {}
