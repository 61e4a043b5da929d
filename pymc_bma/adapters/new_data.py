"""A model at new values of its `pm.Data` inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor.shape import Shape, Shape_i

from pymc_bma.adapters import structure
from pymc_bma.adapters.lowering import Lowering
from pymc_bma.adapters.snapshot import Snapshot
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.program import example_of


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
    found = _by_value(wanted, model.free)
    return [variable for variable in model.data if variable in found]


def changed(
    model: Snapshot, wanted: Sequence[Variable], data: Any, coords: Mapping[str, Sequence[Any]]
) -> tuple[Snapshot, dict[str, np.ndarray]]:
    """The model at the new inputs, with its dimensions and responses resized, and those inputs."""
    before = model.lowering()
    needed = inputs(model, wanted)
    # A scalar is a setting rather than a column, and keeps its value unless given.
    if missing := [v.name for v in needed if v.name not in data and v.ndim and len(data)]:
        raise ValueError(f"The new data lack the inputs {missing}.")
    new = {v: _as_input(v.name, data[v.name], before(v)) for v in needed if v.name in data}

    lengths = {dim: len(labels) for dim, labels in coords.items() if dim in model.dim_lengths}
    for variable, values in new.items():
        for dim, length in zip(model.dims.get(variable.name, ()), values.shape):
            if dim is not None and lengths.setdefault(dim, length) != length:
                raise ValueError(
                    f"The input {variable.name!r} has {length} entries along {dim!r}, but another "
                    f"input or coords has {lengths[dim]}."
                )
    shared = {**model.shared, **{variable: constant(values) for variable, values in new.items()}}
    row_dims = set()
    for rv in model.observed:
        fitted = before(model.values[rv]).shape
        if fitted and (rows := _new_rows(model, rv, fitted[0], new, lengths, data)) is not None:
            shared |= _resized(model, rv, fitted[0], rows)
            if (dim := [*model.dims.get(rv.name, ()), None][0]) is not None:
                lengths[dim] = rows
                row_dims.add(dim)
    shared |= {model.dim_lengths[dim]: constant(length) for dim, length in lengths.items()}

    labels = dict(model.coords)
    for dim, length in lengths.items():
        if dim in coords:
            labels[dim] = coords[dim]
        elif dim in row_dims or length != before(model.dim_lengths[dim]).param:
            labels[dim] = None
    after = replace(model, shared=shared, coords=labels)
    _check_latents(model, after, wanted, row_dims if new else set())
    return after, {variable.name: values for variable, values in new.items()}


def _as_input(name: str, given: Any, fitted: Expr) -> np.ndarray:
    try:
        values = np.asarray(given, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(f"The input {name!r} must hold numbers, as it did in the fit.") from None
    if values.ndim == fitted.ndim - 1 and values.shape == fitted.shape[1:]:
        values = values[None]
    if values.ndim != fitted.ndim or values.shape[1:] != fitted.shape[1:]:
        raise ValueError(
            f"The input {name!r} has shape {values.shape}, but had {fitted.shape} in the fit. Only "
            "the first axis may change."
        )
    if not np.isfinite(values).all():
        raise ValueError(f"The input {name!r} has missing or infinite values.")
    if fitted.dtype.kind != "f" and np.any(values != np.trunc(values)):
        raise ValueError(f"The input {name!r} must hold whole numbers, as it did in the fit.")
    return values.astype(fitted.dtype)


def _new_rows(
    model: Snapshot,
    rv: Variable,
    fitted: int,
    new: Mapping[Variable, np.ndarray],
    lengths: Mapping[str, int],
    data: Any,
) -> int | None:
    """The new length of a response's first axis, if anything says what it is."""
    own = {
        v.name: len(new[v])
        for v in inputs(model, [rv])
        if v in new and model.shared[v].shape[:1] == (fitted,)
    }
    if len(set(own.values())) > 1:
        raise ValueError(f"The inputs of {rv.name!r} have different numbers of rows: {own}.")
    if own:
        return own.popitem()[1]
    if (dim := [*model.dims.get(rv.name, ()), None][0]) in lengths:
        return lengths[dim]
    if any(np.ndim(values) for values in new.values()):
        return None
    # A model without predictors takes the number of rows from the other models' inputs.
    if isinstance(data, pd.DataFrame):
        return len(data)
    return next((len(values) for values in data.values() if np.ndim(values)), None)


def _resized(model: Snapshot, rv: Variable, fitted: int, rows: int) -> dict[Variable, Expr]:
    """PyMC fixes a response's size at that of its data, wherever the inputs lead."""
    before, sizes = model.lowering(), {}
    for step in toposort([rv], [other for other in model.values if other is not rv]):
        if hasattr(step.op, "size_param") and (size := step.op.size_param(step)) is not None:
            old = before(size)
            if old is not None and old.param[:1].tolist() == [fitted]:
                sizes[size] = constant([rows, *old.param[1:]])
    return sizes


def _check_latents(
    before: Snapshot, after: Snapshot, wanted: Sequence[Variable], row_dims: set[str]
) -> None:
    """A parameter that belongs to the fitted rows says nothing about other rows."""
    old, new = before.conditioned(), after.conditioned()
    moved = {v for v in before.data if before.shared.get(v) is not after.shared.get(v)}
    rows = {before.shared[v].shape[0] for v in moved if v.ndim}
    for rv in _by_value(wanted, before.free).intersection(before.free):
        shape = old(rv).shape
        follows = rows.intersection(shape) and not moved.isdisjoint(_by_value([rv], []))
        if follows or row_dims.intersection(before.dims.get(rv.name, ())) or new(rv).shape != shape:
            raise ValueError(
                f"The parameter {rv.name!r} has an entry for each fitted row or label, so its "
                "posterior does not carry over to new ones."
            )
