"""A model in which one parameter has a wider or narrower prior."""

from dataclasses import replace

import numpy as np
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable, graph_replace

from pymc_bma.lowering.compat import truncated_parts
from pymc_bma.model.compat import untruncated
from pymc_bma.model.snapshot import Snapshot

# Where the scale is, counted from the last of the distribution's parameters.
_SCALES = {
    **dict.fromkeys(("normal", "halfnormal", "lognormal", "studentt", "halfstudentt"), -1),
    **dict.fromkeys(("cauchy", "halfcauchy", "laplace", "logistic", "gumbel"), -1),
    **dict.fromkeys(("exponential", "gamma", "invgamma", "multivariatenormal", "uniform"), -1),
    "zerosumnormal": -2,
    "truncatednormal": -3,
}


def widened(model: Snapshot, name: str, factor: float) -> Snapshot:
    """The model with the scale of the named free variable's prior multiplied by `factor`."""
    (rv,) = (rv for rv in model.free if rv.name == name)
    old = [*model.free, *model.observed, *model.potentials, *model.deterministics]
    new = dict(zip(old, graph_replace(old, {rv: _rescaled(rv, factor)}, strict=False)))
    groups = ("free", "observed", "potentials", "deterministics")
    maps = ("values", "transforms", "initial_values")
    changes: dict = {group: tuple(map(new.get, getattr(model, group))) for group in groups}
    changes |= {one: {new[v]: x for v, x in getattr(model, one).items()} for one in maps}
    return replace(model, **changes)


def _rescaled(rv: Variable, factor: float) -> Variable:
    step, op = rv.owner, rv.owner.op
    if isinstance(op, TruncatedRV):  # The bounds stay, and the distribution between them widens.
        base, (lower, upper) = untruncated(step), truncated_parts(step.inputs)[1]
        base.name = rv.name
        rescaled = op.rv_op(_rescaled(base, factor), lower, upper, op.max_n_steps)
        rescaled.name = rv.name
        return rescaled
    core = getattr(op, "core_op", op)
    kind = type(core).__name__.removesuffix("RV").lower().replace("mvnormal", "multivariatenormal")
    if kind not in _SCALES:
        raise ValueError(
            f"The prior of {rv.name!r} is a {type(core).__name__.removesuffix('RV')}, which has no "
            f"one width. These have: {', '.join(sorted(_SCALES))}."
        )
    symbolic = isinstance(op, SymbolicRandomVariable)
    args = list(op.dist_params(step) if symbolic else step.inputs)
    if kind == "uniform":
        margin = (args[-1] - args[-2]) * np.float64(factor - 1) / 2
        args[-2:] = args[-2] - margin, args[-1] + margin
    else:
        args[_SCALES[kind]] *= np.float64(factor) ** (2 if kind == "multivariatenormal" else 1)
    if symbolic:
        rescaled = op.rv_op(*args, size=op.size_param(step))
    else:
        rescaled = op.make_node(*args).outputs[rv.index]
    rescaled.name = rv.name
    return rescaled
