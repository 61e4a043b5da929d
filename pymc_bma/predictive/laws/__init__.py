"""Four laws that every prediction obeys, checked on each call, on the graph and at one draw.

A list of recognised operations always misses one. These hold whatever the model is made of.

1. A row's prediction does not depend on the rows that come with it, shares and recurrences aside.
2. New rows, steps and settings never change the fitted past.
3. No path from a changed input to a result is cut, but at a fitted variable or a statistic.
4. A result that has rows has those that were asked for.
"""

from collections.abc import Mapping, Sequence

from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.graph import at_point
from pymc_bma.predictive.growth import GrownGraph, Growth
from pymc_bma.predictive.laws.asked_rows import check_lengths, check_rows
from pymc_bma.predictive.laws.fitted_past import check_past
from pymc_bma.predictive.laws.input_paths import check_inputs_count, check_paths
from pymc_bma.predictive.laws.row_independence import check_alone, check_steps_alone


def check_laws(
    growth: Growth,
    grown: GrownGraph,
    wanted: Sequence[Variable],
    responses: Mapping[Variable, Dimension],
) -> None:
    """Raise a ValueError that names the cause, unless the grown graph obeys all four."""
    graph, needed = growth.graph, growth.needed(wanted)
    # A length that was overridden is no longer computed.
    ends = [grown[v] for v in (*wanted, *needed.intersection(graph.bodies.values()))]
    used = set(ancestors(ends))
    needed = {v for v in needed if grown[v] in used}
    steps = [step for step in graph.steps if not needed.isdisjoint(step.outputs)]
    held = [
        rv for rv in graph.point if rv in graph.model.free or graph.runs_over(rv, growth.appended)
    ]
    point = {grown[rv]: growth.padded(rv, graph.point[rv]) for rv in held if rv in needed}
    batch = at_point(grown.shared, point)
    check_lengths(growth, grown, wanted, steps, needed, batch)
    check_rows(growth, wanted, responses)
    check_paths(growth, grown, wanted, ends)
    check_inputs_count(growth, wanted, responses)
    check_past(growth, grown, wanted, steps, needed, batch)
    if growth.rows and not growth.request.follows:
        check_steps_alone(growth, wanted, steps)
        if not growth.request.same_rows:
            check_alone(growth, wanted)
