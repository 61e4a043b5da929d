"""A model's free variables as one unconstrained vector, and draws of it from the prior."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pymc.distributions.distribution import PartialObservedRV
from pymc.distributions.mixture import MixtureRV
from pytensor.graph import Variable

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply, cast, divide, multiply, subtract, where
from pymc_bma.arrays.expr import Expr, Routine, constant, node, placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total
from pymc_bma.lowering.graph import Lowering
from pymc_bma.model import structure
from pymc_bma.model.car import SoftZeroSum
from pymc_bma.model.compat import default_transform, same_kind
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.model.transforms import ScalesAndCorrelations, sampling_transform

_FARTHEST = 300.0
"""Draws that underflow or overflow are put this far out on the transformed scale."""


@dataclass(frozen=True, eq=False)
class StandIn(Routine):
    """A reference distribution of independent Cauchys, for a prior that cannot be drawn from."""

    centre: np.ndarray
    scale: np.ndarray

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        return self.centre + self.scale * rng.standard_cauchy((count, len(self.centre)))

    def log_density(self, x: Expr) -> Expr:
        z = divide(subtract(x, constant(self.centre)), constant(self.scale))
        spread = total(apply(np.log1p, apply(np.square, z)))
        return add(multiply(-1.0, spread), -np.log(np.pi * self.scale).sum())


@dataclass(frozen=True, eq=False)
class Parameter:
    """One free variable.

    Attributes
    ----------
    shape, columns
        The shape of its unconstrained value, and where that lies in the vector.
    stand_in
        A reference distribution to start from, if the prior cannot be drawn from or may not have
        mass one. None otherwise.
    is_missing_data
        Whether it is the missing part of a multivariate observation, and so has no prior term.
    """

    rv: Variable
    transform: Any
    shape: tuple[int, ...]
    columns: np.ndarray
    stand_in: StandIn | None
    is_missing_data: bool

    @property
    def is_discrete(self) -> bool:
        return not structure.is_continuous(self.rv)

    @property
    def is_periodic(self) -> bool:
        last = getattr(self.transform, "transform_list", [self.transform])[-1]
        return getattr(last, "name", None) == "circular"

    @property
    def is_coefficient(self) -> bool:
        """Whether it may hold regression coefficients. A few positive numbers are likely scales."""
        kind = getattr(self.transform, "name", None)
        return self.is_linear or kind == "interval" or (kind == "log" and len(self.columns) > 3)

    @property
    def is_linear(self) -> bool:
        """Whether its value is a linear function of its coordinates."""
        return self.transform is None or self.transform.name in ("zerosum", SoftZeroSum.name)

    @property
    def scales(self) -> np.ndarray:
        """Which of its coordinates are the logs of positive numbers."""
        if isinstance(self.transform, ScalesAndCorrelations):
            return self.transform.diagonal
        return np.arange(len(self.columns) * (getattr(self.transform, "name", None) == "log"))

    def has(self, distribution: Any, transform: str) -> bool:
        kind = getattr(self.transform, "name", None)
        return isinstance(self.rv.owner.op, distribution) and kind == transform

    def value(self, coordinates: Expr) -> Expr:
        """What PyMC's value variable holds at these coordinates."""
        x = sh.reshape(coordinates, self.shape)
        return cast(apply(np.rint, x), self.rv.dtype) if self.is_discrete else x

    def bind(self, lower: Lowering, model: Snapshot, coordinates: Expr) -> Expr:
        """Give the variable its constrained value in a lowering, and return that."""
        x = self.value(coordinates)
        if self.transform is not None:
            x = _backward(self.transform, self.rv, model.values[self.rv], x, lower)
        lower.bind(self.rv, x)
        return x


def _backward(transform: Any, rv: Variable, like: Variable, x: Expr, lower: Lowering) -> Expr:
    lower.bind(value := like.type(), x)
    return lower(transform.backward(value, *rv.owner.inputs))


def _unconstrained(rv: Variable, transform: Any, value: Expr, lower: Lowering) -> Expr:
    if transform is None:
        return cast(value, float)
    lower.bind(fresh := rv.type(), value)
    return lower(transform.forward(fresh, *rv.owner.inputs))


@dataclass(frozen=True)
class _Uniform(Routine):
    size: int

    def __call__(self, rng: Any, count: int, *arrays: np.ndarray) -> np.ndarray:
        return rng.uniform(-0.5, 0.5, (count, self.size))


def _drawn(parameter: Parameter, lower: Lowering) -> Expr:
    """Random coordinates, given the variables that are bound so far."""
    size = len(parameter.columns)
    if parameter.stand_in is not None:
        return node("routine", [], parameter.stand_in, (size,), float)
    value = lower(parameter.rv)
    if parameter.is_discrete:
        return add(sh.ravel(value), node("routine", [], _Uniform(size), (size,), float))
    if parameter.is_linear:
        return sh.ravel(_unconstrained(parameter.rv, parameter.transform, value, lower))
    value = where(apply(np.equal, value, 0), np.exp(-_FARTHEST), value)
    x = sh.ravel(_unconstrained(parameter.rv, parameter.transform, value, lower))
    return apply(np.minimum, apply(np.maximum, x, -_FARTHEST), _FARTHEST)


def find_parameters(model: Snapshot) -> tuple[Parameter, ...]:
    lower, parameters, start = model.conditioned(), [], 0
    for rv in model.free:
        transform, nodes = model.transforms[rv], structure.distributions(rv, model)
        rough = _unconstrained(rv, transform, lower(rv), lower)
        op = rv.owner.op
        is_missing_data = isinstance(op, PartialObservedRV) and op.ndim_supp > 0
        stand_in = None
        if is_missing_data:
            data = lower(rv.owner.outputs[0]).param
            stand_in = _stand_in(np.tile(data.reshape(-1, 1), rough.size), rough.size)
        elif not structure.has_known_mass(nodes) or _narrows(rv, nodes, rough, model, lower):
            stand_in = _stand_in(_rough_draws(rv, rough, model, lower), rough.size)
        columns = start + np.arange(rough.size)
        parameter = Parameter(rv, transform, rough.shape, columns, stand_in, is_missing_data)
        parameter.bind(lower, model, _drawn(parameter, lower))
        parameters.append(parameter)
        start += rough.size
    return tuple(parameters)


def _narrows(
    rv: Variable, nodes: Sequence[Any], like: Expr, model: Snapshot, lower: Lowering
) -> bool:
    """Whether the transform is not the default one, and so might cut off part of the support."""
    transform = model.transforms[rv]
    owner = rv.owner if rv.owner in nodes else nodes[0]
    has_default = owner.op.default_output is not None
    own = default_transform(owner.op, owner.default_output()) if has_default else None
    if transform is None:
        # Draws of a simplex or the like lie on a surface. With no transform onto that surface, the
        # density is taken over the whole space, where its mass is not one.
        return own is not None and bool(own.ndim_supp)
    if not same_kind(transform, sampling_transform(rv, own)):
        return True
    if transform.name != "interval":
        return False
    if isinstance(owner.op, MixtureRV) or owner is not rv.owner:
        # PyMC builds a mixture's interval from the bounds of all its components, and may broadcast
        # those against the variable's own axis, which gives each entry a narrower interval.
        return True
    x, value = placeholder(np.zeros(like.shape)), model.values[rv]
    given, whole = (
        _backward(one, rv, value, x, lower) for one in (transform, sampling_transform(rv, own))
    )
    return given is not whole


def _rough_draws(rv: Variable, rough: Expr, model: Snapshot, lower: Lowering) -> np.ndarray:
    """Points that suggest where the prior lies: its draws, or failing that its initial value."""
    try:
        (draws,) = Program([], [sh.ravel(rough)])(count=200, rng=np.random.default_rng(0))
    except NotImplementedError:
        initial = model.initial_values[rv]
        if initial is None or isinstance(initial, str | Variable):
            return np.zeros((1, rough.size))
        value = sh.broadcast(constant(initial), lower(rv).shape)
        x = sh.ravel(_unconstrained(rv, model.transforms[rv], value, lower))
        (draws,) = Program([], [x])(count=1, rng=np.random.default_rng(0))
    return draws


def _stand_in(draws: np.ndarray, size: int) -> StandIn:
    centre, scale = np.zeros(size), np.ones(size)
    for index, column in enumerate(draws.T):
        if (finite := column[np.isfinite(column)]).size:
            low, centre[index], high = np.quantile(finite, [0.25, 0.5, 0.75])
            scale[index] = (high - low) / 2 or 1.0
    return StandIn(centre, scale)


def columns_of(parameters: Collection[Parameter]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *(parameter.columns for parameter in parameters)])


def completion(
    model: Snapshot,
    given: Sequence[Parameter],
    wanted: Sequence[Parameter],
    *,
    constrained: bool = False,
) -> Program:
    """From the coordinates of the given parameters to those wanted, drawing what is missing.

    The result is one vector or, if `constrained`, each variable's own value.
    """
    key = tuple(given), tuple(wanted), constrained
    return model.for_any_data((completion, key), lambda: _completion(model, *key))


def _completion(
    model: Snapshot, given: Sequence[Parameter], wanted: Sequence[Parameter], constrained: bool
) -> Program:
    known = columns_of(given)
    x, lower = placeholder(np.zeros(len(known))), model.conditioned()
    coordinates, values = [], []
    for parameter in wanted:
        if parameter in given:
            coordinates.append(sh.take(x, known.searchsorted(parameter.columns)))
        else:
            coordinates.append(_drawn(parameter, lower))
        values.append(parameter.bind(lower, model, coordinates[-1]))
    return Program([x], values if constrained else [sh.join([*coordinates, constant(np.zeros(0))])])
