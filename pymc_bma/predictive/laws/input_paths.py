"""The third law: no path from a changed input to a result is cut."""

from collections.abc import Mapping, Sequence

import numpy as np
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from pymc_bma.lowering.graph import Lowering
from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.graph import (
    by_value,
    value_inputs,
)
from pymc_bma.predictive.growth import GrownGraph, Growth


def check_paths(
    growth: Growth, grown: GrownGraph, wanted: Sequence[Variable], ends: Sequence[Variable]
) -> None:
    """Each changed input must reach every array in the grown graph that it reached before."""
    graph, model, needed = growth.graph, growth.graph.model, growth.needed(wanted)
    before = {v: frozenset([v]) for v in growth.changed if v in model.data}
    if not before:
        return
    none: frozenset[Variable] = frozenset()
    after = dict(before)
    for step in toposort(ends):
        reached = none.union(*(after.get(v, none) for v in value_inputs(step.outputs[0])))
        after |= dict.fromkeys(step.outputs, reached)
    fitted = model.values if growth.request.responses else model.free
    for step in graph.steps:
        for output in (v for v in step.outputs if v in needed and v not in growth.statistics.kept):
            if output in fitted and not graph.runs_over(output, growth.rows):
                continue
            now = after.get(grown[output], none)
            inputs = [v for v in value_inputs(output) if v in before]
            if grown[output] in after or output in wanted:
                cut = [v for v in inputs if not before[v] <= now]
                if lost := [v for v in cut if not _is_same_length(grown, step, v)]:
                    raise _ignored(next(iter(before[lost[0]] - now)), "a length or a constant")
                inputs = [v for v in inputs if v not in cut]
            if inputs:
                before[output] = none.union(*(before[v] for v in inputs))


def _is_same_length(grown: GrownGraph, step: Apply, length: Variable) -> bool:
    """Whether an input of a step was overridden with the value that it has anyway."""
    copy = grown[step.outputs[0]].owner
    if copy is None or copy.op != step.op:
        return False
    planned, own = copy.inputs[step.inputs.index(length)], Lowering(grown.shared)(grown[length])
    return isinstance(planned, Constant) and np.array_equal(planned.data, own.param)


def check_inputs_count(
    growth: Growth, wanted: Sequence[Variable], responses: Mapping[Variable, Dimension]
) -> None:
    """Refuse a changed input that has no effect, unless it enters only by a statistic of rows."""
    graph, model, statistics = growth.graph, growth.graph.model, growth.statistics
    if not (statistics.kept or statistics.entries):
        return
    # An entry of a lengthened input is one of the fitted ones.
    stale = {v for v in statistics.entries if graph.runs_over(v.owner.inputs[0], growth.appended)}
    stop = {*statistics.kept, *stale, *(rv for rv in model.free if not growth.row_axes(rv))}
    reached = graph.behind(wanted, stop.__contains__)
    rows = {*responses.values(), *graph.aliases(responses.values())}
    rows |= growth.extra.keys() - growth.rows.keys()
    for last in reached.intersection(stop).difference(model.free):
        behind = by_value([last], model.values)
        for v in (behind & growth.changed) - reached - by_value(model.values.values()):
            if not graph.runs_over(v, rows):
                raise _ignored(v, "a summary that keeps its fitted value")
            is_alike = len(np.union1d(growth.inputs[v], graph.value(v))) == 1
            if not (behind.isdisjoint(stale) or is_alike):
                raise _ignored(v, "one of its fitted entries")


def _ignored(variable: Variable, what: str) -> ValueError:
    return ValueError(
        f"The new values of {variable.name!r} would be ignored, because the model reads it as "
        f"{what}. Write that part for whole arrays, or compute it outside the model and pass it as "
        "an input."
    )
