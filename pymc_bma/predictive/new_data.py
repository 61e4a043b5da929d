"""A model at new values of its `pm.Data` inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.xtensor.indexing import Index

from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.program import example_of
from pymc_bma.lowering.graph import Lowering
from pymc_bma.lowering.translations import READS
from pymc_bma.model import structure
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive.inputs import as_input, check_aligned, look_up, rows_in

type Inputs = Mapping[Variable, np.ndarray]

type Point = Mapping[Variable, Expr]
"""A placeholder for each free variable."""


def simulable(model: Snapshot) -> list[Variable]:
    """The observed variables that can be drawn: all but those with a density and no generator."""

    def can_draw(rv: Variable) -> bool:
        if any(map(structure.is_hand_written, structure.distributions(rv, model))):
            try:
                example_of(_at_ones(model)(rv))
            except NotImplementedError:
                return False
        return True

    return list(filter(can_draw, model.observed))


def _at_ones(model: Snapshot) -> Lowering:
    lower = model.lowering()
    for rv in model.free:
        lower.bind(rv, constant(np.ones(lower(rv).shape, rv.dtype)))
    return lower


def outputs(model: Snapshot, var_names: Sequence[str] | None) -> list[Variable]:
    """The variables to predict."""
    if var_names is None:
        return simulable(model)
    known = {v.name: v for v in (*model.observed, *model.deterministics)}
    if unknown := [name for name in var_names if name not in known]:
        raise ValueError(f"It cannot predict {unknown}. It can predict {list(known)}.")
    return [known[name] for name in var_names]


def _by_value(variables: Sequence[Variable], stop: Sequence[Variable]) -> set[Variable]:
    """What the variables depend on, other than for their shapes."""

    def parents(variable: Variable) -> Sequence[Variable]:
        step = variable.owner
        ends = step is None or variable in stop or isinstance(step.op, Shape | Shape_i)
        return [] if ends else step.inputs

    return set(walk(variables, parents))


def inputs(model: Snapshot, wanted: Sequence[Variable]) -> list[Variable]:
    """The `pm.Data` that the variables depend on, given the parameters."""
    found = _by_value(wanted, model.free)
    return [variable for variable in model.data if variable in found]


def changed(
    model: Snapshot,
    wanted: Sequence[Variable],
    data: Any,
    coords: Mapping[str, Sequence[Any]],
    point: Point,
) -> tuple[Snapshot, dict[str, np.ndarray]]:
    """The model at the new inputs, with its dimensions and responses resized, and those inputs."""
    before = model.lowering(point)
    shapes = {rv: before(model.values[rv]).shape for rv in model.observed}
    fitted = {rv: shape[0] for rv, shape in shapes.items() if shape}
    per_row = [v for v in model.data if v.ndim and model.shared[v].shape[0] in fitted.values()]
    new = _read(model, wanted, data, per_row)
    _check_parameters(model, wanted, data, coords, per_row)
    rows = {
        rv: count for rv in fitted if (count := _new_rows(model, rv, new, data, coords)) is not None
    }
    moved = {v: values for v, values in new.items() if v in per_row}
    as_fitted = moved and all(np.array_equal(x, model.shared[v].param) for v, x in moved.items())
    after = resized(model, new, rows, coords)
    if rows and not as_fitted:
        # A few rows stand in for the new ones, of which there may be one, or as many as were
        # fitted. Either would hide a mismatch.
        few = min({2, 3, 5, 7}.difference(fitted.values()), default=11)
        tried = {v: np.resize(model.shared[v].param, (few, *x.shape[1:])) for v, x in moved.items()}
        probe = resized(model, tried, dict.fromkeys(rows, few), {}).lowering(point)
        _check_rows(model, wanted, {fitted[rv] for rv in rows}, before, probe)
        kept = _statistics(model, wanted, rows, moved, before, probe)
        after = replace(after, shared={**after.shared, **kept})
    _check_indices(model, wanted, new, before, after.lowering(point))
    return after, {variable.name: values for variable, values in new.items()}


def _read(
    model: Snapshot, wanted: Sequence[Variable], data: Any, per_row: Collection[Variable]
) -> Inputs:
    """Inputs that do not run over the rows are settings, and keep their values unless given."""
    found = {v: look_up(model, v, data) for v in inputs(model, wanted)}
    given = {v: values for v, values in found.items() if values is not None}
    if len(data) and (missing := [v.name for v in found if v in per_row and v not in given]):
        raise ValueError(f"The new data lack the inputs {missing}. They have {list(data)[:50]}.")
    settings = [v.name for v in inputs(model, model.observed) if v in given and v not in per_row]
    if settings and isinstance(data, pd.DataFrame):
        raise ValueError(
            f"The inputs {settings} do not have a value for each row, so they cannot be columns "
            "of a frame. Leave them out to keep their values, or pass a mapping."
        )
    check_aligned({v.name: values for v, values in given.items() if v in per_row})
    return {v: as_input(model, v, values, per_row=v in per_row) for v, values in given.items()}


def _new_rows(
    model: Snapshot,
    rv: Variable,
    new: Inputs,
    data: Any,
    coords: Mapping[str, Sequence[Any]],
) -> int | None:
    """The new length of a response's first axis, if anything says what it is."""
    fitted, dim = model.lowering()(model.values[rv]).shape[0], model.dims_of(rv)[0]
    used = inputs(model, [rv])
    own = {
        v.name: len(values)
        for v, values in new.items()
        if v.ndim and model.shared[v].shape[0] == fitted
        if v in used or (dim is not None and model.dims_of(v)[0] == dim)
    }
    if len(set(own.values())) > 1:
        raise ValueError(f"The inputs of {rv.name!r} have different numbers of rows: {own}.")
    if own:
        return own.popitem()[1]
    for v in used:
        if v in new and new[v].shape != model.shared[v].shape:
            raise ValueError(
                f"The input {v.name!r} had {model.shared[v].shape[0]} entries for {fitted} rows of "
                f"{rv.name!r}, as with lags or missing responses, so its length cannot change."
            )
    if dim in coords:
        return len(coords[dim])
    # A model without predictors takes the number of rows from the other models' inputs.
    return None if any(v.ndim for v in new) else rows_in(data)


def resized(
    model: Snapshot, new: Inputs, rows: Mapping[Variable, int], coords: Mapping[str, Sequence[Any]]
) -> Snapshot:
    """The model with these inputs, and with so many rows of these responses."""
    before = model.lowering()
    lengths = {dim: len(labels) for dim, labels in coords.items() if dim in model.dim_lengths}
    shapes = {v: x.shape for v, x in new.items()} | {rv: (count,) for rv, count in rows.items()}
    for variable, shape in shapes.items():
        for dim, length in zip(model.dims_of(variable), shape):
            if dim is not None and lengths.setdefault(dim, length) != length:
                raise ValueError(
                    f"The input {variable.name!r} has {length} entries along {dim!r}, but another "
                    f"input or coords has {lengths[dim]}."
                )
    shared = {**model.shared, **{variable: constant(values) for variable, values in new.items()}}
    shared |= {model.dim_lengths[dim]: constant(length) for dim, length in lengths.items()}
    # PyMC fixes a response's size at that of its data, wherever the inputs lead.
    for rv, count in rows.items():
        fitted = before(model.values[rv]).shape[0]
        for step in toposort([rv], [other for other in model.values if other is not rv]):
            if (size := _size_of(step)) is not None:
                old = before(size)
                if old is not None and old.param[:1].tolist() == [fitted]:
                    shared[size] = constant([count, *old.param[1:]])
    labels, row_dims = dict(model.coords), [model.dims_of(rv)[0] for rv in rows]
    for dim, length in lengths.items():
        if dim in coords or dim in row_dims or length != before(model.dim_lengths[dim]).param:
            labels[dim] = coords.get(dim)
    return replace(model, shared=shared, coords=labels)


def _size_of(step: Apply) -> Variable | None:
    if isinstance(step.op, TruncatedRV):
        return next(v for v in step.inputs if not isinstance(v.type, RandomType))
    if isinstance(step.op, SymbolicRandomVariable) and not step.op.extended_signature:
        return None
    return step.op.size_param(step) if hasattr(step.op, "size_param") else None


def _check_parameters(
    model: Snapshot,
    wanted: Sequence[Variable],
    data: Any,
    coords: Mapping[str, Sequence[Any]],
    per_row: Collection[Variable],
) -> None:
    """A parameter's draws belong to the labels and the prior that it was fitted with."""
    used = _by_value(wanted, model.free)
    for rv in (rv for rv in model.free if rv in used):
        for dim in model.dims_of(rv):
            fitted = model.coords.get(dim)
            if dim in coords and fitted is not None and list(coords[dim]) != list(fitted):
                raise ValueError(
                    f"The parameter {rv.name!r} has an entry for each fitted label of {dim!r}, so "
                    "its posterior does not carry over to other labels."
                )
        for v in _by_value([rv], []).intersection(model.data).difference(used, per_row):
            if v.name in data and not np.array_equal(data[v.name], model.shared[v].param):
                raise ValueError(
                    f"The input {v.name!r} acts only on the prior of {rv.name!r}, which is fitted "
                    "already, so new values of it would be ignored."
                )


def _check_rows(
    model: Snapshot, wanted: Sequence[Variable], fitted: set[int], before: Lowering, probe: Lowering
) -> None:
    """Refuse to predict what is tied to the fitted rows."""
    for variable in wanted:
        used = _by_value([variable], model.free)
        for rv in used.intersection(model.observed):
            steps = structure.distributions(rv, model)
            if rv.ndim and any((getattr(s.op, "ndim_supp", 0) or 0) >= rv.ndim for s in steps):
                raise ValueError(
                    f"The rows of {rv.name!r} are drawn jointly, as in a marginal Gaussian process "
                    "or a time series, so new ones would have to be conditioned on the data."
                )
        try:
            shape = probe(variable).shape
            if shape != before(variable).shape or fitted.isdisjoint(shape[:1]):
                continue
        except (ValueError, IndexError, AssertionError):
            pass
        for rv in used.intersection(model.free):
            if fitted.intersection(before(rv).shape):
                raise ValueError(
                    f"The parameter {rv.name!r} has an entry for each fitted row, so its "
                    "posterior does not carry over to new ones."
                )
        raise ValueError(
            f"{variable.name!r} depends on an array or a shape that is fixed to the fitted rows. "
            "Put every predictor, index, bound and number of trials in a pm.Data, and give each "
            "its new values."
        )


def _statistics(
    model: Snapshot,
    wanted: Sequence[Variable],
    responses: Collection[Variable],
    moved: Inputs,
    before: Lowering,
    probe: Lowering,
) -> dict[Variable, Expr]:
    """Summaries over the rows within the likelihood, like the mean in `x - x.mean()`.

    The coefficients were fitted with these values, so new rows must not change them.
    """
    likelihood, reached, kept = set(ancestors(responses, model.free)), set(moved), {}
    for step in toposort(wanted, model.free):
        if reached.isdisjoint(step.inputs) or isinstance(step.op, Shape | Shape_i):
            continue
        reached.update(step.outputs)
        for variable in likelihood.intersection(step.outputs):
            old = before(variable)
            if isinstance(old, Expr) and probe(variable).shape == old.shape:
                kept[variable] = old
    return kept


def _check_indices(
    model: Snapshot, wanted: Sequence[Variable], new: Inputs, before: Lowering, after: Lowering
) -> None:
    """NumPy counts a negative index from the end, and pandas codes an unseen level as -1."""
    for step in toposort(wanted, model.free):
        if not isinstance(step.op, (*READS, Index)):
            continue
        for index in step.inputs[1:]:
            if not (names := [v.name for v in inputs(model, [index]) if v in new]):
                continue
            old, values = before(index), after(index)
            try:
                after(step.outputs[0])
                if values.is_constant and np.min(values.param) < 0 <= np.min(old.param):
                    raise IndexError(f"index {np.min(values.param)} is negative")
            except IndexError as error:
                raise ValueError(
                    f"The input {', '.join(map(repr, names))} is out of range for the fitted "
                    f"groups: {error}."
                ) from None
