"""A model's graph, rewritten as if it had been built for more rows, groups or time steps.

`Growth` is the plan, and `grow` carries it out. A setting is an input with no value for each row.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.graph import Apply, Variable, ancestors
from pytensor.scan.op import Scan
from pytensor.xtensor.type import XTensorType, xtensor_constant

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.core.request import Request
from pymc_bma.lowering.compat import (
    Alloc,
    AllocEmpty,
    ARange,
    DifferentialEquation,
    Eye,
    Join,
    Reshape,
    Shape,
    Shape_i,
    SpecifyShape,
    Subtensor,
)
from pymc_bma.lowering.translations import READS, WRITES
from pymc_bma.predictive import patterns
from pymc_bma.predictive.axes import Dimension, indices_of, size_of
from pymc_bma.predictive.graph import SERIES, FittedGraph, applies, by_value
from pymc_bma.predictive.lags import Lags
from pymc_bma.predictive.regimes import BOUNDED, Regimes
from pymc_bma.predictive.statistics import Statistics


@dataclass(frozen=True, eq=False)
class Growth:
    """How a model's dimensions and inputs change.

    Attributes
    ----------
    inputs
        The given inputs, at the new rows only.
    changed
        Those of them that are not simply the fitted values again.
    extra
        The change in length of each dimension that moves.
    rows
        The number of rows to predict, for those of them that are rows and not groups.
    replaced
        The dimensions whose new entries take the place of the fitted ones. Along the others they
        follow the fitted ones, whose values are held.
    lags
        The arrays that a forecast fills with its own earlier steps.
    """

    graph: FittedGraph
    request: Request
    statistics: Statistics
    inputs: Mapping[Variable, np.ndarray]
    changed: frozenset[Variable]
    extra: Mapping[Dimension, int]
    rows: Mapping[Dimension, int]
    replaced: Collection[Dimension] = ()
    lags: Mapping[Variable, Lags] = field(default_factory=dict)
    _needed: dict[tuple, set[Variable]] = field(default_factory=dict, init=False)

    @cached_property
    def appended(self) -> set[Dimension]:
        return {d for d, extra in self.extra.items() if extra and d not in self.replaced}

    @cached_property
    def resized(self) -> set[Dimension]:
        return {*self.appended, *self.replaced}

    @cached_property
    def times(self) -> set[Dimension]:
        """The dimensions whose fitted entries are the past, which nothing may change."""
        return self.appended & {
            *self.rows,
            *(self.graph.axes.ordered if self.request.follows else ()),
        }

    @cached_property
    def settings(self) -> dict[Variable, np.ndarray]:
        """The changed inputs that have no rows, with their fitted values restored."""
        graph, found = self.graph, {}
        for v in (v for v in self.changed if not graph.runs_over(v, self.rows)):
            old, new = graph.value(v), self.inputs[v]
            both, found[v] = tuple(map(slice, map(min, old.shape, new.shape))), new.copy()
            found[v][both] = old[both]
        return {v: old for v, old in found.items() if not np.array_equal(old, self.inputs[v], True)}

    def shape(self, variable: Variable) -> tuple[int, ...]:
        axes = self.graph.axes
        return tuple(
            axes.length(a) + self.extra.get(axes.dimension(a), 0) for a in axes.axes(variable)
        )

    def axes(self, variable: Variable, dimensions: Collection[Dimension]) -> list[int]:
        """The axes of a variable that run over these dimensions."""
        return [k for k, d in enumerate(self.graph.axes.of(variable)) if d in dimensions]

    def row_axes(self, variable: Variable) -> list[int]:
        """The axes along which new rows follow the fitted ones."""
        return self.axes(variable, self.appended.intersection(self.rows))

    def fitted_part(self, variable: Variable) -> tuple[slice, ...]:
        return tuple(map(slice, self.graph.axes.shapes[variable]))

    def padded(self, variable: Variable, fitted: np.ndarray) -> np.ndarray:
        """Fitted values at a variable's grown shape, repeated from the start."""
        widths = [(0, new - old) for new, old in zip(self.shape(variable), fitted.shape)]
        return np.pad(fitted, widths, "wrap") if widths else fitted

    def new_rows(self, variable: Variable, x: Expr) -> Expr:
        """The grown value of a variable, without the fitted rows."""
        if not (axes := self.row_axes(variable)):
            return x
        fitted = self.graph.axes.shapes[variable]
        new = tuple(slice(fitted[k] if k in axes else 0, None) for k in range(x.ndim))
        return sh.take(x, sh.positions(x.shape)[new])

    def needed(self, wanted: Sequence[Variable]) -> set[Variable]:
        """What must be evaluated. A prior matters only if its variable gets new entries."""
        if (key := tuple(wanted)) not in self._needed:
            graph = self.graph
            # A model with held-out rows is fitted again, with all its priors.
            free = () if self.request.responses else graph.model.free
            fitted = {rv for rv in free if not graph.runs_over(rv, self.resized)}
            self._needed[key] = graph.behind(
                wanted, fitted.union(self.statistics.kept).__contains__
            )
        return self._needed[key]

    def whole(self, variable: Variable) -> np.ndarray:
        """A given input at all the rows of the grown model."""
        values, axes = self.inputs[variable], self.row_axes(variable)
        if len(axes) > 1:
            raise ValueError(
                f"The input {variable.name!r} has an entry for each pair of rows, and none for a "
                "new row with a fitted one. Compute it in the model, from an input for each row."
            )
        return np.concatenate([self.graph.value(variable), values], axes[0]) if axes else values


@dataclass(frozen=True, eq=False)
class GrownGraph:
    """`copies` has the new form of each variable that changed, and `shared` the inputs' values.

    `past` has those of the copies that have no rows, under the fitted settings.
    """

    copies: Mapping[Variable, Variable]
    shared: Mapping[Variable, Expr]
    past: Mapping[Variable, Variable]

    def __getitem__(self, variable: Variable) -> Variable:
        return self.copies.get(variable, variable)


def fixed_times(growth: Growth, name: str) -> str | None:
    """Why a variable has no other rows, if it reads the solution of a `pm.ode` equation."""
    model = growth.graph.model
    named = [v for v in (*model.values, *model.deterministics) if v.name == name]
    if not any(applies(v, DifferentialEquation) for v in ancestors(named)):
        return None
    return (
        f"{name!r} reads a pm.ode.DifferentialEquation, which is solved only at the times that it "
        "was made with. Make it with all the times that you need, keep its solution in a "
        "Deterministic, and observe the fitted times. Other rows can then pick from the solution "
        "by an index, if that and every other array over the rows is a pm.Data."
    )


def fixed_to_rows(growth: Growth, name: str) -> ValueError:
    """The error for a variable that depends on an array which cannot be given new values."""
    if cause := fixed_times(growth, name):
        return ValueError(cause)
    message = (
        f"{name!r} depends on an array or a shape that is fixed to the fitted rows or groups. Put "
        "every predictor, index, bound and number of trials in a pm.Data, and give each its new "
        "values."
    )
    if growth.replaced and not any(growth.extra[d] for d in growth.replaced):
        message += " If these are the fitted rows with some inputs changed, pass same_rows=True."
    if any(rv.name.endswith("_unobserved") for rv in growth.graph.model.free):
        message += " So is an imputed variable that another one reads."
    return ValueError(message)


def grow(growth: Growth, wanted: Sequence[Variable]) -> GrownGraph:
    """The graph behind the wanted variables, with longer arrays and the new inputs."""
    graph, model, kept = growth.graph, growth.graph.model, growth.statistics.kept
    needed, random = growth.needed(wanted), set(model.values)
    is_refitted = bool(growth.request.responses)
    copies = {v: constant_like(v, value) for v, value in kept.items() if v in needed}
    shared = model.lowering().given
    for variable in (*model.data, *model.values, *model.deterministics):
        for dim, axis in zip(model.dims_of(variable), growth.graph.axes.axes(variable)):
            if dim in model.dim_lengths and graph.axes.dimension(axis) in growth.resized:
                shared[model.dim_lengths[dim]] = constant(growth.shape(variable)[axis[1]])
    for leaf in (v for v in needed if v.owner is None):
        if leaf in growth.inputs:
            shared[leaf] = constant(growth.whole(leaf))
        elif leaf in growth.lags:
            copies[leaf] = pytensor.shared(growth.padded(leaf, graph.value(leaf)))
            shared[copies[leaf]] = constant(copies[leaf].get_value())
        elif graph.runs_over(leaf, growth.resized):
            if (values := _continued(growth, leaf)) is None:
                raise fixed_to_rows(growth, user_of(growth, leaf, wanted))
            copies[leaf] = constant_like(leaf, values)

    past = {}
    for v, old in growth.settings.items() if growth.times else ():
        past[v] = constant_like(v, old)
    regimes = Regimes(graph, growth.times, growth.shape, past, is_refitted)
    for step in graph.steps:
        outputs = [v for v in step.outputs if v in needed and v not in kept]
        is_resized = any(graph.runs_over(v, growth.resized) for v in step.outputs)
        if not outputs or (outputs[0] in model.free and not is_resized and not is_refitted):
            continue
        inputs = [copies.get(v, v) for v in step.inputs]
        if isinstance(step.op, Shape | Shape_i) and step.inputs[0] not in needed - kept.keys():
            shape = np.array(growth.shape(step.inputs[0]), "int64")
            length = shape if isinstance(step.op, Shape) else shape[step.op.i]
            copies[outputs[0]] = pt.constant(length)
            continue
        if isinstance(step.op, SpecifyShape) and is_resized:
            copies[outputs[0]] = inputs[0]
            continue
        if is_resized and (tiled := _tiled(growth, step, inputs, regimes)) is not None:
            copies[outputs[0]] = tiled
            continue
        for k, value in _changed_inputs(growth, step, wanted).items():
            inputs[k] = constant_like(step.inputs[k], value)
        if outputs[0] in growth.statistics.of_parameters:
            inputs = [
                new[growth.fitted_part(old)] if graph.runs_over(old, growth.appended) else new
                for old, new in zip(step.inputs, inputs)
            ]
        if is_resized or any(
            new is not old or new in past for new, old in zip(inputs, step.inputs)
        ):
            blank = [_resized(growth, v) for v in step.outputs]
            copies |= zip(step.outputs, regimes.copy(step, inputs, blank))
            is_bounded = isinstance(step.op, BOUNDED)
            if is_refitted and is_resized and (is_bounded or not random.isdisjoint(outputs)):
                copies[outputs[0]] = _rebuilt(copies[outputs[0]], growth.shape(outputs[0]))
    return GrownGraph(copies, shared, past)


def user_of(growth: Growth, variable: Variable, wanted: Sequence[Variable]) -> str:
    """The name of a wanted variable that depends on this one."""
    return next((v for v in wanted if variable in growth.needed([v])), wanted[0]).name


def _continued(growth: Growth, leaf: Variable) -> np.ndarray | None:
    """A plain array at its new length, if its pattern says what that is."""
    graph, request = growth.graph, growth.request
    values, shape = graph.value(leaf), growth.shape(leaf)
    if not isinstance(values, np.ndarray):
        return None
    axes = growth.axes(leaf, growth.resized)
    for index, axis in graph.gaps.items() if axes == growth.row_axes(leaf) else ():
        # A `set_subtensor` may hold its own copy of the index, and PyMC selects missing values by
        # the complement of the mask. So compare values.
        is_observed = index.dtype == leaf.dtype and np.array_equal(values, graph.value(index))
        is_missing = leaf.dtype == "bool" and np.array_equal(~values, graph.value(index))
        if (is_observed or is_missing) and not request.same_rows:
            length, extra = graph.axes.length(axis), shape[0] - len(values)
            return patterns.selecting(values, length, extra, is_observed=is_observed)
    if (plain := patterns.constant_along(values, axes, shape)) is not None:
        return plain
    if request.same_rows and axes == growth.row_axes(leaf):
        return growth.padded(leaf, values)
    is_in_time = request.steps and len(axes) == 1 and axes == growth.axes(leaf, growth.times)
    if is_in_time and (period := patterns.period_of(values, axes[0], is_data=True)):
        return values.take(np.arange(shape[axes[0]]) % period, axes[0])
    return None


def _tiled(
    growth: Growth, step: Apply, inputs: list[Variable], regimes: Regimes
) -> Variable | None:
    """The longer result of a step that repeats a season over the rows, as `tile` does."""
    graph, result = growth.graph, step.outputs[0]
    axes = growth.axes(result, growth.resized)
    if not (growth.request.follows and isinstance(step.op, Reshape | Join | Subtensor)):
        return None
    if axes != growth.axes(result, growth.times) or len(axes) > 1:
        return None
    if any(graph.runs_over(v, growth.resized) for v in step.inputs):
        return None
    is_data = by_value([result]).isdisjoint(graph.model.free)
    if not (period := patterns.period_of(graph.value(result), axes[0], is_data=is_data)):
        return None
    if isinstance(step.op, Reshape):
        # The number of repeats may follow the number of rows.
        shape = np.array(graph.axes.shapes[result])
        shape[axes[0]] = -1
        inputs = [inputs[0], pt.constant(shape)]
    places = np.arange(growth.shape(result)[axes[0]]) % period

    def repeated(inputs: list[Variable]) -> Variable:
        seasons = Apply(step.op, inputs, [_resized(growth, result)]).outputs[0]
        return pt.take(seasons, places, axes[0])

    tiled = regimes.spliced(result, repeated, inputs)
    tiled.name = result.name
    return tiled


def _changed_inputs(growth: Growth, step: Apply, wanted: Sequence[Variable]) -> dict[int, Any]:
    """New values for those of a step's inputs that are lengths, by position."""
    graph, op = growth.graph, step.op
    counts = growth.statistics.counts.get(step, ())
    changed: dict[int, Any] = {k: graph.value(v) for k, v in enumerate(step.inputs) if v in counts}
    arrays = [v for v in step.outputs if graph.runs_over(v, growth.resized)]
    if not arrays:
        return changed
    shape, dimensions = growth.shape(arrays[0]), graph.axes.of(arrays[0])
    moving = growth.axes(arrays[0], growth.resized)

    def lengthen(k: int, dimension: Dimension, by: Any = 1) -> None:
        changed[k] = graph.value(step.inputs[k]) + by * growth.extra.get(dimension, 0)

    if (size := size_of(step)) is not None and moving[0] < (batch := len(graph.value(size))):
        changed[step.inputs.index(size)] = np.array(shape[:batch])
    if isinstance(op, Alloc | AllocEmpty | Eye):
        changed |= {k + isinstance(op, Alloc): shape[k] for k in moving}
    elif isinstance(op, Reshape):
        changed[1] = np.array(shape)
    elif isinstance(op, ARange):
        if dimensions[0] in growth.appended:
            changed |= {k: graph.value(step.inputs[k]) for k in (0, 2)}
            lengthen(1, dimensions[0], changed[2])
        elif not any(applies(v, Shape | Shape_i) for v in by_value(step.inputs)):
            raise fixed_to_rows(growth, user_of(growth, arrays[0], wanted))
    elif isinstance(op, Scan):
        lengths = op.outer_nitsot(list(range(len(step.inputs))))
        for k in (0, *lengths):
            lengthen(k, dimensions[0])
    elif isinstance(op, SERIES):
        # The signature calls the number of steps "(s)".
        earlier = op.extended_signature.split("(s)")[0]
        time = next(d for d in dimensions[::-1] if d in graph.axes.ordered)
        lengthen(earlier.count("("), time)
    elif isinstance(op, READS + WRITES):
        part = step.inputs[1] if isinstance(op, WRITES) else step.outputs[0]
        for (place, _), dimension in zip(indices_of(step), graph.axes.of(step.inputs[0])):
            is_one = isinstance(place, int) and not getattr(step.inputs[place], "ndim", 0)
            if is_one and isinstance(op, WRITES) and dimension in growth.times:
                # `linspace` writes its end point at -1, which stays the last of the fitted rows.
                axis = graph.axes.of(step.inputs[0]).index(dimension)
                if by_value([step.inputs[place]]).isdisjoint(graph.model.values):
                    length = graph.axes.shapes[step.inputs[0]][axis]
                    changed[place] = graph.value(step.inputs[place]) % length
            is_forward = isinstance(place, slice) and place.step is None
            if is_forward and graph.runs_over(part, {dimension} & growth.resized):
                # An end that is counted from the other end moves with the length.
                if place.start is not None and graph.value(step.inputs[place.start]) < 0:
                    lengthen(place.start, dimension, -1)
                if place.stop is not None and graph.value(step.inputs[place.stop]) > 0:
                    lengthen(place.stop, dimension)
    return changed


def constant_like(variable: Variable, value: Any) -> Variable:
    """A constant of the same kind as a variable. Lengths may outgrow a narrow integer type."""
    value = np.asarray(
        value, "int64" if variable.dtype.startswith(("int", "uint")) else variable.dtype
    )
    if isinstance(variable.type, ps.ScalarType):
        return ps.constant(value, dtype=value.dtype.name)
    if isinstance(variable.type, XTensorType):
        return xtensor_constant(value, dims=variable.type.dims)
    return pt.constant(value)


def _resized(growth: Growth, variable: Variable) -> Variable:
    """A new variable of the same type, but with no fixed length where that changes."""
    if not (axes := growth.axes(variable, growth.resized)):
        return variable.type(name=variable.name)
    shape = tuple(None if k in axes else length for k, length in enumerate(variable.type.shape))
    return variable.type.clone(shape=shape)(name=variable.name)


def _rebuilt(rv: Variable, shape: tuple[int, ...]) -> Variable:
    """PyMC derives these densities from an inner graph, which still has the fitted lengths."""
    op = rv.owner.op
    if not isinstance(op, RandomWalkRV | CustomSymbolicDistRV | BOUNDED):
        return rv
    return change_dist_size(rv, shape[: len(shape) - op.ndim_supp])
