"""A changed setting that holds from the new rows on, while the fitted ones keep the fitted value.

A setting is an input without a value for each row, such as a harvest rate. All that follows from
it is computed twice, once for each value, until it meets the rows. There the two are spliced.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Apply, Variable
from pytensor.scan.op import Scan
from pytensor.tensor.random.op import RandomVariable
from pytensor.xtensor.type import XTensorType, as_xtensor

from pymc_bma.lowering.compat import Subtensor
from pymc_bma.predictive.axes import Axis, Dimension, indices_of
from pymc_bma.predictive.graph import FittedGraph, is_draw, value_inputs, written_out

BOUNDED = CensoredRV | TruncatedRV


@dataclass(frozen=True, eq=False)
class Regimes:
    """Copies the steps of a fitted graph into a grown one.

    Attributes
    ----------
    times
        The dimensions along which the new regime follows the fitted one.
    shape
        Gives the grown shape of a variable of the fitted graph.
    past
        For each grown variable that depends on a changed setting and does not run over time, the
        same under the fitted settings. It fills up as steps are copied.
    is_refitted
        Whether the density of the fitted rows is needed. A prediction only draws the new ones.
    """

    graph: FittedGraph
    times: Collection[Dimension]
    shape: Callable[[Variable], tuple[int, ...]]
    past: dict[Variable, Variable]
    is_refitted: bool

    def copy(self, step: Apply, inputs: list[Variable], outputs: list[Variable]) -> list[Variable]:
        """The outputs of a step's copy, which has these inputs, and outputs of these types."""
        old = [self.past.get(v, v) for v in inputs]

        def applied(inputs: Sequence[Variable]) -> list[Variable]:
            return Apply(step.op, inputs, [v.type(name=v.name) for v in outputs]).outputs

        if self.past.keys().isdisjoint(inputs):
            return Apply(step.op, inputs, outputs).outputs
        graph = self.graph
        if isinstance(step.op, Scan) and graph.axes.of(step.outputs[0])[0] in self.times:
            return self._scan(step, inputs, outputs)
        named = [v for v in step.outputs if v in graph.model.values]
        timed = [v for v in step.outputs if graph.runs_over(v, self.times)]
        if timed and (named or is_draw(step)):
            return applied(self._parameters(step, timed[0], inputs))
        if named:
            is_fitted = self.is_refitted or named[0] in graph.model.free
            return applied(old if is_fitted else inputs)
        results = []
        for v, before, after in zip(step.outputs, applied(old), applied(inputs)):
            if v not in timed:
                self.past[after] = before
            results.append(_where(self._is_new(v), after, before) if v in timed else after)
            results[-1].name = v.name
        return results

    def spliced(
        self,
        variable: Variable,
        build: Callable[[list[Variable]], Variable],
        inputs: list[Variable],
    ) -> Variable:
        """The grown form of a variable that runs over time, which `build` makes from the inputs."""
        if self.past.keys().isdisjoint(inputs):
            return build(inputs)
        old = [self.past.get(v, v) for v in inputs]
        return _where(self._is_new(variable), build(inputs), build(old))

    @cached_property
    def _spare(self) -> dict[Axis, int]:
        """How many entries at the end of each axis no fitted row reads, as in `states[:n]`."""
        graph, axes = self.graph, self.graph.axes
        spare = {axis: 0 for rv in graph.model.observed for axis in axes.axes(rv)}
        rows: dict[Dimension, int] = {}
        for axis in (*spare, *graph.gaps.values()):
            rows[axes.dimension(axis)] = max(axes.length(axis), rows.get(axes.dimension(axis), 0))
        for step in graph.steps[::-1]:
            after = {
                axes.dimension(a): spare[a]
                for v in step.outputs
                for a in axes.axes(v)
                if a in spare
            }
            for axis in (a for v in value_inputs(step.outputs[0]) for a in axes.axes(v)):
                if (count := after.get(axes.dimension(axis))) is None:
                    continue
                picks = list(indices_of(step)) if isinstance(step.op, Subtensor) else []
                if axis[1] < len(picks) and isinstance(pick := picks[axis[1]][1], slice):
                    stop = None if pick.stop is None else int(graph.value(pick.stop))
                    count += axes.length(axis) - slice(stop).indices(axes.length(axis))[1]
                # A lag drops the last fitted step, which is the past all the same.
                beyond = max(axes.length(axis) - rows[axes.dimension(axis)], 0)
                spare[axis] = min(count, beyond, spare.get(axis, count))
        return spare

    def _fitted_length(self, axis: Axis) -> int:
        """How many entries belong to the past. An array may extend beyond the last fitted row."""
        return self.graph.axes.length(axis) - self._spare.get(axis, 0)

    def _is_new(self, variable: Variable) -> np.ndarray:
        """A mask that broadcasts against the grown variable."""
        axes, places = self.graph.axes, np.indices(self.shape(variable), sparse=True)
        mask = np.zeros((1,) * variable.ndim, bool)
        for axis, place in zip(axes.axes(variable), places):
            if axes.dimension(axis) in self.times:
                mask = mask | (place >= self._fitted_length(axis))
        return mask

    def _parameters(self, step: Apply, rv: Variable, inputs: list[Variable]) -> list[Variable]:
        """A distribution's inputs, with each setting's value at each row."""
        op, mask = step.op, self._is_new(rv)
        # A bounded distribution's copy is valid only once it is rebuilt, as it is for a refit.
        if isinstance(op, RandomVariable) or (isinstance(op, BOUNDED) and self.is_refitted):
            batch, cores = mask.shape[: rv.ndim - op.ndim_supp], _core_ndims(op)
            if np.prod(batch) == mask.size and cores is not None:
                first = len(inputs) - len(cores)
                return inputs[:first] + [
                    _where(mask.reshape(batch + (1,) * core), v, self.past[v])
                    if v in self.past
                    else v
                    for v, core in zip(inputs[first:], cores)
                ]
        if self.is_refitted:
            raise ValueError(
                f"A changed setting is a parameter of {rv.name or op.name!r}, which has one value "
                "for the fitted and the held-out rows. Give that input a value for each row."
            )
        return inputs

    def _scan(self, step: Apply, inputs: list[Variable], outputs: list[Variable]) -> list[Variable]:
        """A scan that reads each changed setting as a sequence."""
        op, info = step.op, step.op.info
        first = len(inputs) - info.n_non_seqs
        axes, steps = self.graph.axes, self.graph.value(step.inputs[0])
        times = [(v, 0) for v in step.outputs if self.graph.runs_over(v, self.times)]
        read = [axis for axis in times if axis in self._spare] or times
        spare = min(axes.length(axis) - self._fitted_length(axis) for axis in read)
        extra = self.shape(step.outputs[0])[0] - axes.length(times[0])
        is_new = np.arange(steps + extra) >= steps - spare
        blanks = [v.type() for v in op.inner_inputs]
        settings = dict(zip(op.inner_non_seqs(blanks), inputs[first:]))
        sequences = {
            inner: _where(is_new.reshape(-1, *[1] * v.ndim), v, self.past[v])
            for inner, v in settings.items()
            if v in self.past
        }
        moved = len(sequences)
        scan = Scan(
            [*sequences, *(v for v in blanks if v not in sequences)],
            written_out(op, blanks),
            replace(info, n_seqs=info.n_seqs + moved, n_non_seqs=info.n_non_seqs - moved),
        )
        starts = [self.past.get(v, v) for v in inputs[1:first]]
        fixed = [v for inner, v in settings.items() if inner not in sequences]
        return Apply(scan, [inputs[0], *sequences.values(), *starts, *fixed], outputs).outputs


def _core_ndims(op: Any) -> Sequence[int] | None:
    """For each parameter, which are a distribution's last inputs, its own number of axes."""
    if isinstance(op, CensoredRV):
        return 0, 0
    if isinstance(op, TruncatedRV):
        base = op.base_rv_op
        return (*base.ndims_params, 0, 0) if isinstance(base, RandomVariable) else None
    return op.ndims_params


def _where(is_new: np.ndarray, new: Variable, old: Variable) -> Variable:
    if isinstance(new.type, XTensorType):
        return as_xtensor(pt.where(is_new, new.values, old.values), dims=new.type.dims)
    return pt.where(is_new, new, old)
