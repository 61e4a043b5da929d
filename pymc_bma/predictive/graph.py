"""A model's graph as it was fitted: its steps, its values at one draw, and its dimensions."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.timeseries import (
    GARCH11RV,
    AutoRegressiveRV,
    EulerMaruyamaRV,
    RandomWalkRV,
)
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.scan.op import Scan
from pytensor.tensor.random.basic import MvNormalRV
from pytensor.tensor.random.type import RandomType

from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.lowering.compat import Cholesky, CumOp, Dot, Reshape, Shape, Shape_i, Subtensor
from pymc_bma.lowering.translations import READS
from pymc_bma.lowering.traversal import detached
from pymc_bma.model import structure
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive.axes import Axes, Axis, Dimension
from pymc_bma.predictive.batch import Batch

SERIES = (AutoRegressiveRV, EulerMaruyamaRV, GARCH11RV, RandomWalkRV)

type Point = Mapping[Variable, np.ndarray]
"""One value of each free variable."""


def by_value(variables: Iterable[Variable], stop: Collection[Variable] = ()) -> set[Variable]:
    """The ancestors on whose values, not just shapes, the variables depend. Ends at `stop`."""
    return set(walk(variables, lambda v: [] if v in stop else value_inputs(v)))


def value_inputs(variable: Variable) -> Sequence[Variable]:
    """The inputs from whose values a variable is computed."""
    step = variable.owner
    return [] if step is None or isinstance(step.op, Shape | Shape_i) else step.inputs


def applies(variable: Variable, kind: Any) -> bool:
    """Whether a variable is the result of this kind of operation, or of its elementwise form."""
    op = variable.owner.op if variable.owner else None
    return isinstance(op, kind) or isinstance(getattr(op, "scalar_op", None), kind)


def is_draw(step: Apply) -> bool:
    """Whether a step takes random numbers."""
    return any(isinstance(v.type, RandomType) for v in step.inputs)


def any_point(model: Snapshot) -> Point:
    """Values of the right shapes that are valid for most parameters, and not all alike."""
    lower, rng = model.lowering(), np.random.default_rng(0)
    return {rv: rng.uniform(0.4, 0.8, lower(rv).shape).astype(rv.dtype) for rv in model.free}


def at_point(given: Mapping[Variable, Expr], point: Point) -> Batch:
    """A batch of one draw. Whole numbers are constants, because shapes may depend on them."""
    batch = Batch(given, 1, np.random.default_rng(0))
    for variable, value in point.items():
        if value.dtype.kind == "f":
            batch.bind(variable, value[None])
        else:
            batch.lowering.bind(variable, constant(value))
    return batch


@dataclass(frozen=True, eq=False)
class FittedGraph:
    """The part of a model behind its responses and some other variables.

    Attributes
    ----------
    steps
        Each comes after those that give its inputs.
    bodies
        For each time series, the recurrence that draws it, written out among the steps.
    point
        The responses' data, and one draw of the free variables.
    batch
        Every array at that point.
    gaps
        For each mask or index that picks a response's rows from the steps of a series, their axis.
    """

    model: Snapshot
    steps: Sequence[Apply]
    bodies: Mapping[Variable, Variable]
    point: Point
    batch: Batch
    axes: Axes
    gaps: Mapping[Variable, Axis]

    @classmethod
    def of(cls, model: Snapshot, wanted: Sequence[Variable], draw: Point) -> "FittedGraph":
        data = [model.values[rv] for rv in model.observed]
        steps, bodies = _with_bodies([*wanted, *model.observed, *data])
        lower = model.lowering()
        point = {**draw, **{rv: lower(x).param for rv, x in zip(model.observed, data)}}
        batch = at_point(lower.given, point)
        variables = [*wanted, *data, *(v for s in steps for v in (*s.inputs, *s.outputs))]
        axes = Axes(shapes_in(batch, [*variables, *point]))
        for step in steps:
            if bodies.keys().isdisjoint(step.outputs):
                axes.read(step)
        for pair in (*bodies.items(), *zip(model.observed, data)):
            for first, second in zip(*(axes.axes(variable)[::-1] for variable in pair)):
                axes.link(first, second)
        gaps = _link_gaps(model, axes)
        _link_named(model, axes)
        return cls(model, steps, bodies, point, batch, axes, gaps)

    def value(self, variable: Variable) -> np.ndarray:
        """A variable at the point."""
        return self.batch.values(variable)[0]

    def picked_rows(self, dimension: Dimension) -> np.ndarray | None:
        """The rows that are observed, if one plain mask or index leaves out the others."""
        gaps = {v: axis for v, axis in self.gaps.items() if self.axes.dimension(axis) == dimension}
        if not gaps or not all(isinstance(index, Constant) for index in gaps):
            return None
        rows = {index: np.arange(self.axes.length(axis)) for index, axis in gaps.items()}
        picks = [own[self.value(index)] for index, own in rows.items()]
        is_one = all(np.array_equal(own, picks[0]) for own in picks)
        return picks[0] if is_one and len(picks[0]) < max(map(len, rows.values())) else None

    def behind(
        self, variables: Iterable[Variable], stop: Callable[[Variable], bool]
    ) -> set[Variable]:
        """Like `by_value`, with the recurrences of time series."""

        def parents(v: Variable) -> Sequence[Variable]:
            body = [self.bodies[v]] if v in self.bodies else []
            return [] if stop(v) else [*value_inputs(v), *body]

        return set(walk(variables, parents))

    def runs_over(self, variable: Variable, dimensions: Collection[Dimension]) -> bool:
        return any(dimension in dimensions for dimension in self.axes.of(variable))

    def aliases(self, rows: Collection[Dimension]) -> set[Dimension]:
        """Other dimensions that hold these rows, before a reshaping or a fixed selection."""
        found, shapes = set(rows), self.axes.shapes
        for step in (step for step in self.steps[::-1] if isinstance(step.op, (*READS, Reshape))):
            source, result = step.inputs[0], step.outputs[0]
            is_turned = self.runs_over(result, found) and not self.runs_over(source, rows)
            if is_turned and np.prod(shapes[source]) >= np.prod(shapes[result]):
                is_fixed = by_value(step.inputs[1:]).isdisjoint(
                    [*self.model.data, *self.model.free]
                )
                # One column of a matrix does not make its columns rows.
                if is_fixed and (result.ndim == source.ndim or not isinstance(step.op, Subtensor)):
                    found.update(set(self.axes.of(source)).difference(self.axes.of(result)))
        return found.difference(rows)

    def recurs_along(self, step: Apply, dimensions: Collection[Dimension]) -> bool:
        """Whether a step is a recurrence along one of these dimensions."""
        axis = self.axes.recurrences.get(step)
        return axis is not None and self.axes.dimension(axis) in dimensions

    def joint_dimensions(self, rv: Variable) -> set[Dimension]:
        """The dimensions along which a variable's entries are drawn together."""
        dimensions = self.axes.of(rv)
        if rv in self.bodies:
            return self.axes.ordered.intersection(dimensions)
        steps = structure.distributions(rv, self.model) or [rv.owner]
        ops = [getattr(step.op, "core_op", step.op) for step in steps]
        joint = max(getattr(op, "ndim_supp", 0) or 0 for op in ops)
        return set(dimensions[max(len(dimensions) - joint, 0) :])

    @cached_property
    def processes(self) -> dict[Variable, Variable]:
        """The covariance matrix of each random variable that is, or drives, a Gaussian process.

        That is a multivariate normal, or the noise that a Cholesky factor multiplies.
        """
        found = {}
        free = set(self.model.free)
        for step in self.steps:
            op = getattr(step.op, "core_op", step.op)
            if isinstance(step.op, MvNormalRV):
                _, found[step.default_output()] = op.dist_params(step)
            elif isinstance(op, Dot):
                for factor, noise in (step.inputs, step.inputs[::-1]):
                    if (covariance := _factored(factor)) is not None:
                        found |= dict.fromkeys(by_value([noise], free) & free, covariance)
        return found

    def process_over(self, rv: Variable) -> Dimension | None:
        """The dimension along which a variable is a process over some inputs, if it is one."""
        if (covariance := self.processes.get(rv)) is None or not self.axes.of(covariance):
            return None
        dimension = self.axes.of(covariance)[-1]
        leaves = (v for v in by_value([covariance], self.model.values) if v.owner is None)
        # The covariance of a design's columns is a statistic of its rows.
        rows = {d for response in self.model.observed for d in self.axes.of(response)[:1]}
        inputs = (v for v in leaves if dimension in rows or not self.runs_over(v, rows))
        has_inputs = any(self.axes.of(v).count(dimension) == 1 for v in inputs)
        return dimension if has_inputs and self.runs_over(rv, [dimension]) else None


def shapes_in(batch: Batch, variables: Iterable[Variable]) -> dict[Variable, tuple[int, ...]]:
    """The shapes of those of the variables that are arrays."""
    lowered = {v: batch(v) for v in dict.fromkeys(variables) if hasattr(v.type, "dtype")}
    return {v: x.shape for v, x in lowered.items() if hasattr(x, "shape")}


def _factored(variable: Variable) -> Variable | None:
    """The matrix of which this is the Cholesky factor, perhaps transposed or scaled."""
    for v in walk([variable], lambda v: value_inputs(v) if getattr(v, "ndim", 0) > 1 else []):
        if v.owner and isinstance(getattr(v.owner.op, "core_op", v.owner.op), Cholesky):
            return v.owner.inputs[0]
    return None


def _is_series(step: Apply) -> bool:
    if isinstance(step.op, CustomSymbolicDistRV):
        inner = list(structure.nodes_in(step.op.inner_outputs))
        is_truncated = structure.uses(inner, TruncatedRV)
        return structure.uses(inner, (CumOp, *SERIES) if is_truncated else (CumOp, Scan))
    return isinstance(step.op, SERIES)


def _with_bodies(outputs: Sequence[Variable]) -> tuple[list[Apply], dict[Variable, Variable]]:
    steps: list[Apply] = []
    bodies: dict[Variable, Variable] = {}

    def add(variables: Sequence[Variable], known: Sequence[Variable]) -> None:
        for step in toposort(variables, known):
            if _is_series(step):
                series = step.default_output()
                bodies[series] = written_out(step.op, step.inputs)[series.index]
                add([bodies[series]], step.inputs)
            steps.append(step)

    add(outputs, [])
    return steps, bodies


def written_out(op: Any, inputs: Sequence[Variable]) -> list[Variable]:
    """Inline an operation's inner graph, applied to these inputs."""
    copies = dict(zip(op.inner_inputs, inputs))
    for inner in toposort(op.inner_outputs):
        copy = detached(inner, [copies.get(v, v) for v in inner.inputs])
        copies |= zip(inner.outputs, copy.outputs)
    return [copies.get(output, output) for output in op.inner_outputs]


def _link_gaps(model: Snapshot, axes: Axes) -> dict[Variable, Axis]:
    """In `mu[seen]`, the response's rows are the steps of `mu` but for some gaps."""
    found = {}
    for one in [*axes.masks, *axes.lookups]:
        step, index, axis = one
        # PyMC writes an imputed response's observed part back under the same mask.
        result = step.inputs[1] if step.inputs[1] in model.observed else step.outputs[0]
        is_pick = isinstance(step.op, READS) or result in model.observed
        if not is_pick or index.ndim != 1 or result.ndim != axis[0].ndim:
            continue
        rows = {d for rv in model.observed for d in axes.of(rv)}
        if axes.dimension((result, axis[1])) in rows and _leaves_gaps(index):
            axes.link(axis, (result, axis[1]))
            found[index] = axis
            axes.lookups[:] = [other for other in axes.lookups if other is not one]
    return found


def _leaves_gaps(index: Variable) -> bool:
    """Whether an index picks time steps in order, perhaps with gaps.

    A fixed stride above 1, such as every 12th step, is a coarser time scale and does not count.
    """
    if index.dtype == "bool" or not isinstance(index, Constant):
        return index.dtype == "bool"
    strides = np.diff(index.data.astype(int))
    return strides.size > 0 and strides.min() >= 1 and not strides.min() == strides.max() > 1


def _link_named(model: Snapshot, axes: Axes) -> None:
    """Axes with one name in `dims` match. Groups may share a name with rows, and stay apart."""
    groups = {axes.dimension(lookup.axis) for lookup in axes.lookups}
    named = [
        (dim, axis)
        for variable in (*model.data, *model.observed, *model.deterministics)
        for dim, axis in zip(model.dims_of(variable), axes.axes(variable))
        if dim is not None and axes.dimension(axis) not in groups
    ]
    first = dict(reversed(named))
    for dim, axis in named:
        if axes.length(axis) == axes.length(first[dim]):
            axes.link(axis, first[dim])
