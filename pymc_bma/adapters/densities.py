"""A model's log density, term by term, and the engine's target made from such terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.graph import Variable, rewrite_graph
from pytensor.tensor.random.basic import ExponentialRV, HalfNormalRV, UniformRV

from pymc_bma.adapters.parameters import Parameter, columns_of
from pymc_bma.adapters.snapshot import Snapshot
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, cast, multiply
from pymc_bma.arrays.expr import Expr, constant, placeholder
from pymc_bma.arrays.gradient import gradient
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total
from pymc_bma.smc import Relabelling, Target

type Draw = Callable[[np.random.Generator, int], np.ndarray]


@dataclass(frozen=True, eq=False)
class Term:
    """One variable's or Potential's log density, and the conditions on its parameters."""

    variable: Variable
    value: Expr
    checks: tuple[tuple[Expr, str], ...]


@dataclass(frozen=True, eq=False)
class Density:
    """Terms as functions of `x`, the coordinates of `parameters`. Jacobians are included."""

    parameters: tuple[Parameter, ...]
    x: Expr
    terms: tuple[Term, ...]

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
    if model.potentials:
        potentials = replace_rvs_by_values(list(model.potentials), **maps)
        steps = ("lower_xtensor", "canonicalize", "stabilize")
        graphs += rewrite_graph(potentials, include=steps, clone=True)
    return dict(zip([*rvs, *model.potentials], graphs))


def density(
    model: Snapshot,
    graphs: Mapping[Variable, Variable],
    parameters: Sequence[Parameter],
    others: Sequence[Variable],
    example: np.ndarray,
) -> Density:
    """The parameters' own terms, then those of `others`. `example` is a point to try code on."""
    x, lower = placeholder(example), model.lowering()
    columns = columns_of(parameters)
    for parameter in parameters:
        coordinates = sh.take(x, columns.searchsorted(parameter.columns))
        lower.bind(model.values[parameter.rv], parameter.value(coordinates))
    terms = []
    for variable in [*(parameter.rv for parameter in parameters), *others]:
        seen = len(lower.checks)
        value = total(cast(lower(graphs[variable]), float))
        terms.append(Term(variable, value, tuple(lower.checks[seen:])))
    return Density(tuple(parameters), x, tuple(terms))


def target(density: Density, base: Expr, tilt: Expr, draw: Draw, parents: set[Variable]) -> Target:
    x, parameters = density.x, density.parameters
    values = Program([x], [base, tilt])
    terms: Callable[..., Sequence[np.ndarray]] = values
    slope = None
    beta = placeholder(np.array(1.0))
    try:
        steepest = gradient(add(base, multiply(beta, tilt)), x)
        slope = _with_scalar(Program([x, beta], [base, tilt, steepest]))
    except NotImplementedError:
        pass
    if values.per_point:
        prior = Program([x], [base])
        terms = _inside_support(terms, prior, [(), ()])
        slope = slope and _inside_support(slope, prior, [(), (), x.shape])

    def places(chosen: Sequence[Parameter]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *map(density.places, chosen)])

    # Scales and hyperparameters are the likeliest to shape the rest.
    small = [p for p in parameters if len(p.columns) <= 3 or x.size <= 8]
    small.sort(key=lambda p: (p.rv not in parents and p.transform is None, len(p.columns)))
    return Target(
        x.size,
        draw,
        terms,
        slope,
        discrete=places([p for p in parameters if p.is_discrete]),
        periodic=places([p for p in parameters if p.is_periodic]),
        leaders=places(small or parameters),
        coefficients=places([p for p in parameters if p.rv not in parents and p.is_coefficient]),
        log_odds=places([p for p in parameters if p.has(UniformRV, "interval")]),
        logarithms=places([p for p in parameters if p.has(HalfNormalRV | ExponentialRV, "log")]),
        relabellings=_relabellings(density),
        cost=values.cost,
        overhead=values.overhead,
        threadsafe=not values.per_point,
    )


def _with_scalar(program: Program) -> Callable[[np.ndarray, float], Sequence[np.ndarray]]:
    return lambda x, beta: program(x, np.full(len(x), beta))


def _inside_support(
    function: Callable[..., Sequence[np.ndarray]], prior: Program, shapes: list[tuple[int, ...]]
) -> Callable[..., Sequence[np.ndarray]]:
    """A user's code is only shown points that the prior allows."""

    def guarded(x: np.ndarray, *rest: float) -> list[np.ndarray]:
        inside = np.isfinite(x).all(axis=1)
        inside[inside] = np.isfinite(prior(x[inside])[0])
        results = [np.full((len(x), *shape), -np.inf) for shape in shapes]
        for result, part in zip(results, function(x[inside], *rest)):
            result[inside] = part
        return results

    return guarded


def _relabellings(density: Density) -> tuple[Relabelling, ...]:
    """For each length, the variables that have an axis so long. The engine tests the symmetry."""
    found: dict[int, tuple[list[np.ndarray], list[np.ndarray]]] = {}
    for parameter in density.parameters:
        places = density.places(parameter).reshape(parameter.shape)
        if parameter.is_discrete or not places.size:
            continue
        if getattr(parameter.transform, "name", None) == "simplex":
            length = parameter.shape[-1] + 1
            found.setdefault(length, ([], []))[1].extend(places.reshape(-1, length - 1))
            continue
        for length in set(parameter.shape):
            rows = np.moveaxis(places, parameter.shape.index(length), -1).reshape(-1, length)
            found.setdefault(length, ([], []))[0].extend(rows)
    return tuple(
        Relabelling(np.array(plain), np.array(simplex, int).reshape(-1, length - 1))
        for length, (plain, simplex) in sorted(found.items())
        if plain and 2 <= length <= 20
    )
