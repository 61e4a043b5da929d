"""Which variables to integrate out, and how.

Integers are summed first. Then each mechanism for continuous variables takes as many as it can,
largest first, and the plan with the least counted work wins, if it beats sampling everything.
A variable is taken only together with all whose prior depends on it, so that the prior of those
that remain is still their own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, where
from pymc_bma.arrays.expr import Expr, constant, in_order, placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total
from pymc_bma.engine.latent import graph
from pymc_bma.engine.latent.field import Field
from pymc_bma.engine.latent.gaussian import Gaussian
from pymc_bma.engine.latent.graph import Unsuitable
from pymc_bma.engine.latent.integral import Integral
from pymc_bma.engine.latent.pieces import find_blocks, split, summed
from pymc_bma.engine.latent.quadrature import WIDEST, Quadrature
from pymc_bma.engine.latent.reduction import Reduction
from pymc_bma.engine.latent.sums import sum_out
from pymc_bma.engine.latent.walks import by_positions

LARGE = 8
"""A variable with so many coordinates is likely to have one for each group, row or time."""

_MOST_GLOBALS = 40
"""An integral has no gradient, and without one the sampler cannot search more dimensions."""

_FEW_GLOBALS = 8
"""A plan that leaves no more is taken without looking at the later, less exact mechanisms."""


@dataclass(frozen=True, eq=False)
class Variable:
    """One random variable, as the plan sees it.

    Attributes
    ----------
    columns
        Its coordinates in the full vector.
    prior
        Its log density, not summed.
    may_integrate
        Whether its prior is known to have mass one, and its coordinates cover it once.
    is_linear
        Whether its value is a linear function of its coordinates.
    support
        The values of an integer variable, if they are few.
    """

    columns: np.ndarray
    prior: Expr
    may_integrate: bool = True
    is_linear: bool = True
    is_discrete: bool = False
    support: range | None = None


class Plan(NamedTuple):
    """`likelihood` holds the explicit terms other than the priors of the global parameters."""

    reduction: Reduction
    theta: Expr
    likelihood: Expr
    work: float


def sampling_work(size: int, cost: float, *, has_integers: bool) -> float:
    """The sampler's counted work on a hierarchy that has a gradient, or on integers."""
    evaluations = 3e4 * (1 + size / 4) * (10 if has_integers else 1)
    return evaluations * (3 * cost + 100 + 25 * size + 0.05 * min(size, 300) ** 2)


def plan(
    x: Expr,
    variables: Sequence[Variable],
    likelihoods: Sequence[Expr],
    checks: Sequence[Expr],
    work_without: float,
) -> Plan | None:
    """The best plan, or None if none is found that needs less work than `work_without`.

    `checks` are conditions on parameters, known to hold on nearly all of the prior. Those that
    involve latent variables are left to the comparison with the full density.
    """
    planner = _Planner(x, variables, likelihoods, checks)
    best = None
    for integers in dict.fromkeys([planner.summable(), frozenset[int]()]):
        for found in planner.plans(integers):
            if found.work < (best.work if best else work_without):
                best = found
                if found.reduction.integral and found.theta.size <= _FEW_GLOBALS:
                    return best
        if best:
            return best
    return None


class _Planner:
    """Each variable has an input of its own here. Sets of variables are sets of their numbers."""

    def __init__(
        self,
        x: Expr,
        variables: Sequence[Variable],
        likelihoods: Sequence[Expr],
        checks: Sequence[Expr],
    ) -> None:
        self.variables = variables
        self.inputs = [placeholder(x.example[v.columns]) for v in variables]
        given = {x: sh.join(self.inputs)}
        checks = [holds for holds in checks if holds.size == 1 and not holds.is_constant]
        unchecked = {holds: constant(np.ones(holds.shape, bool)) for holds in checks}
        terms = [*(v.prior for v in variables), *likelihoods]
        self.checks = graph.substitute(checks, given)
        self.terms = graph.substitute(terms, given | unchecked, _without_infinities)
        self.priors = self.terms[: len(variables)]
        self.parents = [set(in_order([prior])) for prior in self.priors]
        self.by_size = sorted(range(len(variables)), key=lambda i: -self.inputs[i].size)

    def plans(self, integers: frozenset[int]) -> Iterator[Plan]:
        try:
            terms, table, states = self.summed(integers)
        except Unsuitable:
            return
        stage = _Stage(self, integers, terms, table, states)
        for build in (stage.gaussian, stage.quadrature, stage.field, stage.sums_alone):
            with suppress(Unsuitable):
                yield build()

    def summable(self) -> frozenset[int]:
        chosen = frozenset[int]()
        for i in self.by_size:
            variable = self.variables[i]
            if variable.support and variable.may_integrate and len(variable.columns) >= LARGE:
                with suppress(Unsuitable):
                    latent, given = self.joined(chosen | {i})
                    _, within = split(graph.substitute(self.terms, given), latent)
                    if find_blocks(within, latent, LARGE - 1):
                        chosen |= {i}
        return chosen

    def summed(self, integers: frozenset[int]) -> tuple:
        if not integers:
            return self.terms, None, None
        latent, given = self.joined(integers)
        supports = [v.support for v in map(self.variables.__getitem__, sorted(integers))]
        sizes = [self.inputs[i].size for i in sorted(integers)]
        lowest, counts = np.repeat([(s.start, len(s)) for s in supports], sizes, axis=0).T
        return sum_out(graph.substitute(self.terms, given), latent, lowest, counts)

    def joined(self, chosen: frozenset[int]) -> tuple[Expr, dict[Expr, Expr]]:
        """One input for all these variables, and what replaces their own."""
        own = [self.inputs[i] for i in sorted(chosen)]
        vector = placeholder(np.concatenate([np.zeros(0), *(x.example for x in own)]))
        ends = np.cumsum([x.size for x in own])
        return vector, {x: sh.take(vector, np.arange(e - x.size, e)) for x, e in zip(own, ends)}

    def with_descendants(self, chosen: frozenset[int]) -> frozenset[int]:
        for i, parents in enumerate(self.parents):
            if any(self.inputs[j] in parents for j in chosen):
                chosen |= {i}
        return chosen

    def columns(self, chosen: frozenset[int]) -> np.ndarray:
        return np.concatenate(
            [np.zeros(0, int), *(self.variables[i].columns for i in sorted(chosen))]
        )


def _without_infinities(x: Expr, args: list[Expr]) -> Expr | None:
    """PyMC guards `0 * log(0)` with a comparison, which is idle if the logarithm is finite."""
    if x.applies(np.equal) and args[1].equals(-np.inf) and not args[0].reaches_infinity:
        return constant(np.zeros(x.shape, bool))
    return None


@dataclass(frozen=True, eq=False)
class _Stage:
    """The choice among continuous variables, once the integers have been summed out."""

    planner: _Planner
    integers: frozenset[int]
    terms: list[Expr]
    table: Expr | None
    states: object

    def grown(self, accepts: Callable[[frozenset[int], frozenset[int]], bool]) -> frozenset[int]:
        """Greedily. `accepts` sees the variables that are chosen so far, and a larger set."""
        planner, chosen = self.planner, frozenset[int]()
        for i in planner.by_size:
            trial = planner.with_descendants(chosen | {i}) - self.integers
            variables = [planner.variables[j] for j in trial]
            if trial != chosen and all(v.may_integrate and not v.is_discrete for v in variables):
                with suppress(Unsuitable):
                    chosen = trial if accepts(chosen, trial) else chosen
        if not chosen:
            raise Unsuitable("no variable is of this kind")
        return chosen

    def degrees(self, chosen: frozenset[int]) -> dict[Expr, float]:
        return graph.degrees(self.terms, {self.planner.inputs[i] for i in chosen})

    def is_large(self, i: int) -> bool:
        return self.planner.inputs[i].size >= LARGE

    def gaussian(self) -> Plan:
        def accepts(_: frozenset[int], trial: frozenset[int]) -> bool:
            degree = self.degrees(trial)
            return all(degree[term] <= 2 for term in self.terms)

        return self.finished(self.grown(accepts), Gaussian, walks=True)

    def quadrature(self) -> Plan:
        def accepts(chosen: frozenset[int], trial: frozenset[int]) -> bool:
            if not all(map(self.is_large, trial)):
                return False
            latent, given = self.planner.joined(trial)
            _, within = split(graph.substitute(self.terms, given), latent)
            return find_blocks(within, latent, WIDEST) is not None

        def build(theta: Expr, latent: Expr, pieces: list) -> Integral:
            return Quadrature(theta, latent, pieces, find_blocks(pieces, latent, WIDEST))

        return self.finished(self.grown(accepts), build, walks=False)

    def field(self) -> Plan:
        planner = self.planner

        def accepts(chosen: frozenset[int], trial: frozenset[int]) -> bool:
            if not all(planner.variables[i].is_linear for i in trial):
                return False
            before, after = self.degrees(chosen), self.degrees(trial)
            own = {x for i in trial for x in planner.parents[i]}
            own -= set(in_order([term for term in self.terms if term not in planner.priors]))
            steps = [x for x in after if x not in own or after[x] > 2]
            if any(map(self.is_large, trial - chosen)):
                # A product of two latent variables would bend the field's one peak into ridges.
                products = [x for x in steps if x.applies(np.multiply) or x.op == "matmul"]
                return not any(all(after[arg] == 1 for arg in x.args) for x in products)
            # A few more coefficients may only add to predictors that have latent variables already.
            joins = [x for x in steps if not x.applies(np.add) and not x.applies(np.subtract)]
            return bool(chosen) and not any(
                after[x] > 2 and after[arg] > before[arg] for x in joins for arg in x.args
            )

        chosen = self.grown(accepts)
        if len(chosen | self.integers) == len(planner.variables):
            # The noise of importance sampling averages out over the values of a global parameter.
            roots = [
                i
                for i in chosen
                if not self.is_large(i)
                and planner.with_descendants(chosen - {i}) - self.integers == chosen - {i}
            ]
            if not roots:
                raise Unsuitable("no global parameter is left")
            chosen -= {min(roots, key=lambda i: planner.inputs[i].size)}
        return self.finished(chosen, Field, walks=True)

    def sums_alone(self) -> Plan:
        if not self.integers:
            raise Unsuitable("there is nothing to sum")
        return self.finished(frozenset(), None, walks=False)

    def finished(
        self,
        chosen: frozenset[int],
        build: Callable[[Expr, Expr, list], Integral] | None,
        *,
        walks: bool,
    ) -> Plan:
        planner, gone = self.planner, chosen | self.integers
        if planner.with_descendants(gone) != gone:
            raise Unsuitable("a global parameter's prior depends on a latent variable")
        kept = frozenset(range(len(planner.variables))) - gone
        (theta, of_theta), (latent, of_latent) = planner.joined(kept), planner.joined(chosen)
        if build and theta.size > _MOST_GLOBALS:
            raise Unsuitable("too many global parameters are left")
        has_integers = any(planner.variables[i].is_discrete for i in kept)

        others = list(self.terms)
        for i in kept:
            others.remove(planner.priors[i])
        involved = graph.dependents(planner.checks, [planner.inputs[i] for i in gone])
        others += [where(holds, 0.0, -np.inf) for holds in planner.checks if holds not in involved]
        tables = [self.table] if self.table else []
        terms = graph.substitute([*others, *tables], of_theta | of_latent)
        own, log_jacobian = latent, constant(0.0)
        # An integer may switch a walk's steps off, and then its positions have no density.
        if walks and not has_integers:
            terms, own, log_jacobian = by_positions(terms, latent)
        terms, tables = terms[: len(others)], terms[len(others) :]
        integral = None
        if build:
            without, within = split(terms, latent)
            terms, integral = [piece.weighted for piece in without], build(theta, latent, within)
        likelihood = add(summed([total(term) for term in terms]), log_jacobian)
        priors = graph.substitute([planner.priors[i] for i in sorted(kept)], of_theta)
        explicit = Program([theta], [summed([likelihood, *map(total, priors)])])

        methods = dict.fromkeys(self.integers, "exact sum")
        methods |= dict.fromkeys(chosen, integral.method) if integral else {}
        columns = map(planner.columns, (kept, chosen, self.integers))
        restore = Program([theta, latent], [own, log_jacobian, *tables])
        reduction = Reduction(methods, *columns, explicit, integral, self.states, restore)
        work = _work(theta.size, explicit.cost, integral, has_integers=has_integers)
        return Plan(reduction, theta, likelihood, work)


def _work(size: int, cost: float, integral: Integral | None, *, has_integers: bool) -> float:
    if integral is None:
        return sampling_work(size, cost, has_integers=has_integers)
    searching = (3000 + 60 * size**2) * (10 if has_integers else 1) if size else 1
    # The accurate integral is needed for the measurement, and again for the conditional draws.
    return searching * (cost + integral.cost) + (2500 + 20 * size**2) * integral.final_cost
