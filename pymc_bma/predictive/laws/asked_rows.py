"""The fourth law: a result that has rows has those that were asked for."""

from collections.abc import Mapping, Sequence

from pytensor.graph import Apply, Variable

from pymc_bma.averaging.inputs import are_dates
from pymc_bma.lowering.compat import ARange
from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.batch import Batch
from pymc_bma.predictive.graph import (
    shapes_in,
)
from pymc_bma.predictive.growth import GrownGraph, Growth, fixed_to_rows, user_of
from pymc_bma.predictive.rows import fitted_labels


def check_lengths(
    growth: Growth,
    grown: GrownGraph,
    wanted: Sequence[Variable],
    steps: Sequence[Apply],
    needed: set[Variable],
    batch: Batch,
) -> None:
    """Every array must have the length that was planned."""
    graph, changes = growth.graph, dict(growth.extra)
    arrays = [v for step in steps for v in (*step.inputs, *step.outputs) if v in needed]
    for v in dict.fromkeys(arrays):
        try:
            shape = shapes_in(batch, [grown[v]]).get(grown[v], ())
        except (ValueError, IndexError, AssertionError) as error:
            raise fixed_to_rows(growth, user_of(growth, v, wanted)) from error
        for dimension, after, before in zip(graph.axes.of(v), shape, graph.axes.shapes.get(v, ())):
            if growth.resized and changes.setdefault(dimension, after - before) != after - before:
                raise fixed_to_rows(growth, user_of(growth, v, wanted))


def check_rows(
    growth: Growth, wanted: Sequence[Variable], responses: Mapping[Variable, Dimension]
) -> None:
    """No result may come back at the fitted rows, or with other rows than its inputs have."""
    graph, axes, request = growth.graph, growth.graph.axes, growth.request
    for entry in growth.statistics.entries & growth.needed(wanted):
        for dimension in set(axes.of(entry.owner.inputs[0])).difference(responses.values()):
            if dimension in growth.rows and growth.rows[dimension] != axes.length(dimension):
                raise fixed_to_rows(growth, user_of(growth, entry, wanted))
    if request.same_rows or request.responses:
        return
    fitted = graph.aliases(growth.rows) | (_other_times(growth) if request.steps else set())
    for v in wanted:
        if graph.runs_over(v, fitted) and not graph.runs_over(v, growth.extra):
            raise fixed_to_rows(growth, v.name)


def _other_times(growth: Growth) -> set[Dimension]:
    """The dimensions of the likelihood that count steps too: of a state, a trend or dates."""
    graph, axes = growth.graph, growth.graph.axes
    behind = graph.behind([*graph.model.observed, *graph.model.potentials], lambda _: False)
    ranges = (s.outputs[0] for s in graph.steps if isinstance(s.op, ARange))
    counting = axes.ordered.union(*map(axes.of, ranges))
    # Cut points and a filter's lags are also ordered, but are short, so go by length.
    rows = max((axes.length(dimension) for dimension in growth.rows), default=0)
    lookups = (one for one in axes.lookups if graph.runs_over(one.step.outputs[0], growth.rows))
    indexed = {axes.dimension(one.axis) for one in lookups} & axes.ordered
    return indexed | {
        dimension
        for dimension in {d for v in behind for d in axes.of(v)}
        if 2 * axes.length(dimension) > rows
        and (dimension in counting or are_dates(fitted_labels(graph, dimension)))
    }
