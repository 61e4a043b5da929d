"""A model's log density, term by term."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph import Variable, rewrite_graph

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply, cast, where
from pymc_bma.arrays.expr import Expr, constant, in_order, placeholder
from pymc_bma.arrays.sums import total
from pymc_bma.core.errors import EvidenceError
from pymc_bma.lowering.graph import Lowering
from pymc_bma.lowering.indexing import VaryingIndex
from pymc_bma.lowering.opaque import SolverFailure
from pymc_bma.model.compat import lkj_correction
from pymc_bma.model.parameters import Parameter, columns_of, completion
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.model.structure import is_continuous
from pymc_bma.target.categories import cheaply_checked

type Draw = Callable[[np.random.Generator, int], np.ndarray]

_EXAMPLES = 8
"""A user's function is tried at up to so many prior draws, to learn the shape of its result."""


@dataclass(frozen=True, eq=False)
class Term:
    """One variable's or Potential's log density, and the conditions on its parameters.

    `graph` is PyMC's pointwise log density, `pointwise` its translation, and `value` the sum.
    """

    variable: Variable
    graph: Variable
    pointwise: Expr
    value: Expr
    checks: tuple[tuple[Expr, str], ...]


@dataclass(frozen=True, eq=False)
class Density:
    """Terms as functions of `x`, the coordinates of `parameters`. Jacobians are included.

    `given` holds what the inputs of the terms' graphs stand for.
    """

    model: Snapshot
    parameters: tuple[Parameter, ...]
    x: Expr
    terms: tuple[Term, ...]
    given: Mapping[Variable, Any]

    def sum(self, variables: Sequence[Variable]) -> Expr:
        values = [term.value for term in self.terms if term.variable in variables]
        return reduce(add, values, constant(0.0))

    @property
    def total(self) -> Expr:
        return self.sum([term.variable for term in self.terms])

    def places(self, parameter: Parameter) -> np.ndarray:
        return columns_of(self.parameters).searchsorted(parameter.columns)

    def stand_ins(self, parameters: Sequence[Parameter]) -> Expr:
        logs = [
            parameter.stand_in.log_density(sh.take(self.x, self.places(parameter)))
            for parameter in parameters
            if parameter.stand_in
        ]
        return reduce(add, logs, constant(0.0))


def log_density_graphs(model: Snapshot) -> dict[Variable, Variable]:
    """PyMC's own pointwise log density of each random variable and Potential."""
    rvs = [*model.free, *model.observed]
    maps = {"rvs_to_values": dict(model.values), "rvs_to_transforms": dict(model.transforms)}
    graphs = transformed_conditional_logp(rvs, **maps) if rvs else []
    for index, rv in enumerate(rvs):
        if (correction := lkj_correction(rv, rv)) is not None:
            graphs[index] += replace_rvs_by_values([correction], **maps)[0]
    if model.potentials:
        potentials = replace_rvs_by_values(list(model.potentials), **maps)
        steps = ("lower_xtensor", "canonicalize", "stabilize")
        graphs += rewrite_graph(potentials, include=steps, clone=True)
    return dict(zip([*rvs, *model.potentials], graphs))


def _within_tables(pointwise: Expr, own: Expr, indices: Sequence[VaryingIndex]) -> Expr:
    """A discrete prior that looks its own value up in a table has no mass outside that table.

    As written, a negative value would count from the table's end, and double the mass.
    """
    sources = {one for one in in_order([own]) if one.dtype.kind == "i" and not one.is_constant}
    for index, length in indices:
        if not sources.isdisjoint(in_order([index])):
            within = (apply(np.greater_equal, index, 0), apply(np.less, index, length))
            holds = sh.reduce(np.logical_and, sh.ravel(apply(np.bitwise_and, *within)), [0])
            pointwise = where(holds, pointwise, -np.inf)
    return pointwise


def density(
    model: Snapshot,
    graphs: Mapping[Variable, Variable],
    parameters: Sequence[Parameter],
    others: Sequence[Variable],
    example: np.ndarray,
) -> Density:
    """The parameters' own terms, then those of `others`. `example` is a point to try code on."""
    rng = np.random.default_rng(0)
    for _ in range(_EXAMPLES):
        try:
            return _translated(model, graphs, parameters, others, example)
        except SolverFailure as failure:
            cause = failure
            example = completion(model, [], parameters)(np.zeros((1, 0)), rng=rng)[0][0]
    raise EvidenceError(
        f"{cause}, and failed at each of {_EXAMPLES} draws from the prior."
    ) from cause


def _translated(
    model: Snapshot,
    graphs: Mapping[Variable, Variable],
    parameters: Sequence[Parameter],
    others: Sequence[Variable],
    example: np.ndarray,
) -> Density:
    def priors() -> tuple[Expr, Lowering, list[Term]]:
        x, lower, columns = placeholder(example), model.lowering(), columns_of(parameters)
        for parameter in parameters:
            coordinates = sh.take(x, columns.searchsorted(parameter.columns))
            lower.bind(model.values[parameter.rv], parameter.value(coordinates))
        return x, lower, [_term(model, p.rv, graphs[p.rv], lower) for p in parameters]

    x, earlier, own = model.for_any_data((density, *parameters, example.tobytes()), priors)
    # The translation goes on from where the priors left it, with this model's data.
    lower = model.lowering()
    lower.given, lower.known = earlier.given | lower.given, earlier.known | lower.known
    terms = [_term(model, variable, graphs[variable], lower) for variable in others]
    return Density(model, tuple(parameters), x, (*own, *terms), lower.given)


def _term(model: Snapshot, variable: Variable, graph: Variable, lower: Lowering) -> Term:
    seen, indexed = len(lower.checks), len(lower.indices)
    pointwise = cast(lower(cheaply_checked(variable, graph, model)), float)
    checks = tuple(lower.checks[seen:])
    if variable in model.free and not is_continuous(variable):
        own = lower.given[model.values[variable]]
        pointwise = _within_tables(pointwise, own, lower.indices[indexed:])
    return Term(variable, graph, pointwise, total(pointwise), checks)
