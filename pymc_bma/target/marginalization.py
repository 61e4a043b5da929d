"""The translation of a model's variables and terms for `marginalize`, and the choice of a plan."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from pytensor.graph import Variable as TensorVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import BernoulliRV, CategoricalRV, NormalRV

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import where
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.program import Program
from pymc_bma.engine import Target
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.enumeration.sums import MOST_STATES
from pymc_bma.marginalize.pieces import Piece, find_blocks
from pymc_bma.marginalize.planning import (
    Choice,
    beats_annealing,
    best_plans,
    plan_over_modes,
    sampling_work,
    sines,
)
from pymc_bma.marginalize.variables import LARGE, IntegerSupport, Variable, Variables
from pymc_bma.model.parameters import Parameter
from pymc_bma.target.densities import Density, Draw

ENABLED = True
"""Benchmarks turn this off, to measure what integrating latent variables out gains."""


_WINDOW = 256
"""The number of terms of a sum whose support is infinite, or too wide to be enumerated."""

_FAR = 10**6


def plan_for(
    density: Density,
    likelihoods: Sequence[TensorVariable],
    constrained: Collection[Parameter],
    full: Target,
) -> Choice:
    """How to integrate latent variables out, if that pays. Those `constrained` must stay."""
    terms = {term.variable: term.pointwise for term in density.terms}
    own = [terms[variable] for variable in likelihoods]
    # A small model is quick to sample as it is, unless it has indicators and their coefficients.
    is_small = full.dim < 12 and len(full.discrete) < 2
    # A user's own code must only be shown points that the prior allows.
    if not ENABLED or not full.threadsafe:
        return Choice(None)
    if any(parameter.is_missing_data for parameter in density.parameters):
        return Choice(None)
    if is_small and not sines(own) and not any(map(_may_be_robust, density.parameters)):
        return Choice(None)
    work = sampling_work(full.dim, full.cost, has_integers=bool(len(full.discrete)))
    variables = variables_of(density, own, constrained, full.draw)
    plan, measuring = best_plans(variables, 0.0 if is_small else work)
    if plan and (not full.suits_annealing or beats_annealing(plan, full.dim, full.cost)):
        return Choice(plan)
    return Choice(plan_over_modes(variables), measuring if full.suits_annealing else None)


def _may_be_robust(parameter: Parameter) -> bool:
    """Whether it may hold effects with a heavy-tailed or a mixture prior."""
    is_plain = parameter.transform is None and not parameter.is_discrete
    return (
        is_plain and len(parameter.columns) > 1 and not isinstance(parameter.rv.owner.op, NormalRV)
    )


def variables_of(
    density: Density, likelihoods: Sequence[Expr], constrained: Collection[Parameter], draw: Draw
) -> Variables:
    """The variables as the planner sees them. `draw` gives points at which to probe supports."""
    priors = {term.variable: term.pointwise for term in density.terms}
    supports = _Supports(density, draw)
    variables = [
        Variable(
            density.places(p),
            priors[p.rv],
            p not in constrained and not p.is_periodic and bool(len(p.columns)),
            p.is_linear,
            p.is_discrete,
            supports.of(p),
        )
        for p in density.parameters
    ]
    checks = [holds for term in density.terms for holds, _ in term.checks]
    return Variables(density.x, variables, likelihoods, checks)


class _Supports:
    """The values over which to sum each integer variable."""

    def __init__(self, density: Density, draw: Draw) -> None:
        self._density, self._draw = density, draw
        self._integers = {p.rv: p for p in density.parameters if p.is_discrete}
        self._known: dict[TensorVariable, tuple[int, int]] = {}
        # Many small variables may be the steps of a chain that was built in a Python loop.
        sizes = [len(p.columns) for p in self._integers.values()]
        self._may_be_unrolled = sum(size for size in sizes if size < LARGE) >= LARGE

    @cached_property
    def _draws(self) -> np.ndarray:
        return self._draw(np.random.default_rng(0), 48)

    def of(self, parameter: Parameter) -> IntegerSupport | None:
        """All of the variable's values, or else a window about its prior draws."""
        # Unlike a count, a label has no order, so each of its values must be looked at.
        is_label = isinstance(parameter.rv.owner.op, BernoulliRV | CategoricalRV)
        is_many = len(parameter.columns) >= LARGE or (is_label and self._may_be_unrolled)
        if not (parameter.is_discrete and is_many):
            return None
        low, high = self._ends(parameter)
        if high - low < (MOST_STATES if is_label else _WINDOW):
            return IntegerSupport(low, high - low + 1)
        draws = self._draws[:, self._density.places(parameter)]
        least, middle, usual = np.quantile(draws, [0, 0.5, 0.9]).clip(-_FAR, _FAR)
        if low > -_FAR:
            return IntegerSupport(low, _WINDOW, goes_higher=True, is_wide=usual - low > _WINDOW / 2)
        if middle - least < _WINDOW / 4:
            return IntegerSupport(int(middle) - _WINDOW // 2, _WINDOW, True, True)
        return None

    def _ends(self, parameter: Parameter) -> tuple[int, int]:
        """The lowest and highest values that the prior allows, or else `_FAR` ones."""
        rv, op = parameter.rv, parameter.rv.owner.op
        if isinstance(op, BernoulliRV):
            return 0, 1
        if isinstance(op, CategoricalRV) and (count := rv.owner.inputs[-1].type.shape[-1]):
            return 0, count - 1
        if rv not in self._known:
            self._known[rv] = self._searched_ends(parameter)
        return self._known[rv]

    def _searched_ends(self, parameter: Parameter) -> tuple[int, int]:
        """A limit may be random, and the data may call for one that the prior never draws.

        So the prior is tried with its parents at their own extremes too.
        """
        density, draws, rng = self._density, self._draws, np.random.default_rng(0)
        places = density.places(parameter)
        prior = next(term.pointwise for term in density.terms if term.variable is parameter.rv)
        if prior.size != len(places):
            if (checks := _range_checks(prior, density.x, places)) is None:
                return -_FAR, _FAR
            prior = where(checks, 0.0, -np.inf)
        x, parents = draws.copy(), set(ancestors(parameter.rv.owner.inputs, list(self._integers)))
        for other in (p for p in density.parameters if p.rv in parents):
            own = x[:, density.places(other)]
            extremes = self._ends(other) if other.is_discrete else (own - 14, own + 14, _FAR * own)
            picks = rng.integers(1 + len(extremes), size=(len(x), 1))
            x[:, density.places(other)] = np.choose(picks, [own, *extremes])
        x, log_prior = np.r_[draws[:16], x], Program([density.x], [prior])

        def allows(value: int) -> bool:
            x[:, places] = value
            return bool(np.isfinite(log_prior(x)[0]).any())

        def last(value: int, step: int) -> int:
            """The support may have gaps, so jumps of many lengths are tried."""
            jumps = [step * k for k in (*range(1, 9), *2 ** np.arange(4, 20))]
            if allows(step * _FAR):
                return step * _FAR
            while jump := next((k for k in reversed(jumps) if allows(value + k)), 0):
                value += int(jump)
                jumps = [k for k in jumps if abs(k) <= max(abs(jump), 8)]
            return value

        # A stand-in for the prior also draws impossible values.
        levels = [0.5, 0.5] if parameter.stand_in else [0, 1]
        low, high = np.quantile(np.rint(draws[:, places]), levels).clip(-_FAR, _FAR).astype(int)
        if parameter.stand_in and not allows(low):
            return -_FAR, _FAR
        return last(int(low), -1), last(int(high), 1)


def _range_checks(prior: Expr, x: Expr, places: np.ndarray) -> Expr | None:
    """The conditions on single values that guard a joint prior, such as a Markov chain's.

    None unless each of the coordinates at `places` has one.
    """
    checks, checked = list[Expr](), set[int]()
    while True:
        prior = prior.args[0] if prior.op == "reshape" else prior
        if (holds := graph.guards(prior, prior.args)) is None:
            return sh.join(checks) if checked >= set(places) else None
        rows = Piece(holds, np.arange(holds.size), np.ones(holds.size), constant(1.0))
        if holds in graph.dependents([holds], [x]) and (blocks := find_blocks([rows], x, 1)):
            read = np.r_[blocks.members[0], -1][blocks.of_rows[0]]
            checks.append(sh.take(holds, np.flatnonzero(np.isin(read, places))))
            checked |= set(read)
        prior = prior.args[1]
