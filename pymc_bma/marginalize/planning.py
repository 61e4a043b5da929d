"""The choice of what to marginalise: the plan with the least counted work.

Integers are summed first. One method for continuous variables may follow. Work is counted in rough
nanoseconds and never timed, so that a seed gives the same result on every machine.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_bma.arrays.algebra import add, where
from pymc_bma.arrays.expr import Expr, constant, in_order
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total
from pymc_bma.engine.settings import Importance
from pymc_bma.marginalize import graph
from pymc_bma.marginalize.candidates import Candidates, integer_sets
from pymc_bma.marginalize.chains.nested_effects import by_running_sums
from pymc_bma.marginalize.chains.random_walks import by_positions
from pymc_bma.marginalize.chains.tree import Tree
from pymc_bma.marginalize.conjugate.exact import Conjugate
from pymc_bma.marginalize.enumeration.counts import Counts
from pymc_bma.marginalize.enumeration.elimination import Elimination
from pymc_bma.marginalize.enumeration.factor_graph import eliminate
from pymc_bma.marginalize.enumeration.sums import BlockStates, sum_out
from pymc_bma.marginalize.fields.laplace import Field
from pymc_bma.marginalize.gaussian.exact import GaussianIntegral
from pymc_bma.marginalize.graph import Unsuitable
from pymc_bma.marginalize.integral import Integral
from pymc_bma.marginalize.pieces import split, summed
from pymc_bma.marginalize.quadrature.adaptive import Quadrature
from pymc_bma.marginalize.reduction import Reduction
from pymc_bma.marginalize.variables import Chosen, Variables

_FEW_GLOBALS = 8
"""A plan that leaves no more global coordinates is taken without trying less exact methods."""

_SEARCHED_GLOBALS = 40
"""Among more real coordinates, an integral without a gradient can measure, but not search."""

_FITTED_GLOBALS = 200
"""In more, no proposal that is fitted to a few thousand draws comes close to the posterior."""

_FUNNELS = 4
"""How much harder the full model is to sample if its effects have several scales."""

type Method = Callable[..., Integral]
"""Builds an integral from the global parameters, the latent variables and the latter's pieces."""


class Plan(NamedTuple):
    """A reduction, with the counted work of a fit that uses it.

    `likelihood` is a function of `theta`. It holds all terms that are outside the integral, except
    the priors of the global parameters. A plan `is_simple` if those parameters are few and have no
    funnel.
    """

    reduction: Reduction
    theta: Expr
    likelihood: Expr
    work: float
    is_simple: bool


def sampling_work(size: int, cost: float, *, has_integers: bool) -> float:
    """The counted work of sampling a hierarchical model whose density has this `cost`."""
    per_point = 3 * cost + 100 + 25 * size + 0.05 * min(size, 300) ** 2
    return _by_chains(size) * per_point * (10 if has_integers else 1)


def _by_chains(size: int) -> float:
    """Roughly the number of evaluations that the engine's MCMC takes in `size` dimensions."""
    return 3e4 * (1 + size / 4)


def _work(size: int, cost: float, integral: Integral | None, *, has_integers: bool) -> float:
    if integral and integral.has_gradient:
        cost, integral = cost + integral.cost, None
    if integral is None:
        # For a costly density of few dimensions, the engine uses importance sampling, not MCMC.
        if cost >= Importance.COSTLY and size <= _FEW_GLOBALS:
            return (5500 + 120 * size**2) * cost * (10 if has_integers else 1)
        return sampling_work(size, cost, has_integers=has_integers)
    # Counts of evaluations for importance sampling, as measured from 2 to 16 dimensions.
    searching = _by_chains(size) if has_integers else 3000 + 60 * size**2 if size else 1
    return searching * (cost + integral.cost) + (2500 + 60 * size**2) * integral.final_cost


class Choice(NamedTuple):
    """The plan that replaces the full model, and one that may measure what that has sampled."""

    replacing: Plan | None
    measuring: Plan | None = None


def best_plans(variables: Variables, work_without: float) -> Choice:
    """A plan replaces the full model if it needs less work than sampling all the variables."""
    best, measuring = None, None
    for integers in integer_sets(variables):
        for plan in _plans(variables, integers):
            has_few, integral = plan.is_simple, plan.reduction.integral
            if has_few and _multiplies_sines(variables, plan):
                return Choice(plan)
            # A few coordinates fewer are not worth the loss of the gradient.
            if not (has_few or integers) and plan.reduction.size < 1.25 * plan.theta.size:
                continue
            # Bridge sampling needs a density without noise, which a field's is not.
            if not (measuring or integers or isinstance(integral, Field)):
                measuring = plan
            limit = work_without * (_FUNNELS if has_few and plan.theta.size > 2 else 1)
            if plan.work < (best.work if best else limit):
                best = plan
                if has_few:
                    return Choice(best, measuring)
        if best:
            break
    return Choice(best, measuring)


def beats_annealing(plan: Plan, size: int, cost: float) -> bool:
    """Whether the plan is still preferred where the full model could be annealed instead."""
    integral = plan.reduction.integral
    if integral is None or integral.is_exact:
        return True
    annealing = 1e9 + 1.5e5 * (2 * cost + 20 * size)  # Measured, for an error of 0.05.
    # A field assumes one mode. Quadrature can count several that Markov chains would miss.
    limit = max(annealing, 5e9) if isinstance(integral, Field) else max(4 * annealing, 8e9)
    return plan.work < limit


def plan_over_modes(variables: Variables) -> Plan | None:
    """A plan for effects whose prior, being heavy-tailed or a mixture, allows distant modes.

    Sampling misses such a mode without any sign, so this plan is taken whatever its work.
    """
    candidates = Candidates(variables, frozenset(), variables.terms)
    with suppress(Unsuitable):
        if chosen := candidates.for_modes():
            plan = _plan(candidates, [], None, chosen, Quadrature)
            return plan if plan.is_simple else None
    return None


def sines(terms: Sequence[Expr]) -> list[Expr]:
    return [x for x in in_order(terms) if x.applies(np.sin) or x.applies(np.cos)]


def _multiplies_sines(variables: Variables, plan: Plan) -> bool:
    """Whether latent coefficients multiply sines whose period or phase is a global parameter.

    As the period varies, the coefficients trace a thin helix, which no sampler can follow.
    """
    own = [variables.inputs[i] for i in plan.reduction.methods]
    latent = graph.dependents(variables.terms, own)
    waves = graph.dependents(variables.terms, sines(variables.terms)) - latent
    products = (x for x in latent if x.applies(np.multiply) or x.op == "matmul")
    meets = any(not waves.isdisjoint(x.args) for x in products)
    return meets and isinstance(plan.reduction.integral, GaussianIntegral)


def _plans(variables: Variables, integers: Chosen) -> Iterator[Plan]:
    terms, tables = variables.terms, []
    states: BlockStates | Elimination | None = None
    supports = [support for i in integers if (support := variables[i].support)]
    if any(one.is_wide for one in supports) and not any(one.goes_lower for one in supports):
        counts = partial(Counts, lowest=variables.limits(integers)[0])
        with suppress(Unsuitable):
            yield _plan(Candidates(variables, frozenset(), terms), [], None, integers, counts)
    if integers:
        latent, given = variables.joined(integers)
        for summation in (sum_out, eliminate):
            with suppress(Unsuitable):
                own = graph.substitute(terms, given)
                terms, table, states = summation(own, latent, variables.limits(integers))
                tables = [table]
                break
        else:
            return
    candidates = Candidates(variables, integers, terms)
    for choose, method in (
        (candidates.for_gaussian, GaussianIntegral),
        (candidates.for_conjugate, Conjugate),
        (candidates.for_quadrature, Quadrature),
        (candidates.for_tree, Tree),
        (candidates.for_field, Field),
    ):
        if chosen := choose():
            with suppress(Unsuitable):
                yield _plan(candidates, tables, states, chosen, method)
    if integers:
        with suppress(Unsuitable):
            yield _plan(candidates, tables, states, frozenset(), None)


def _plan(
    candidates: Candidates,
    tables: list[Expr],
    states: BlockStates | Elimination | None,
    chosen: Chosen,
    method: Method | None,
) -> Plan:
    variables, gone = candidates.variables, chosen | candidates.summed
    if variables.with_descendants(gone) != gone:
        raise Unsuitable("a global parameter's prior depends on a latent variable")
    kept = frozenset(range(len(variables))) - gone
    reals = frozenset(i for i in kept if not variables[i].is_discrete)
    if method and len(variables.columns(reals)) > _FITTED_GLOBALS:
        raise Unsuitable("too many global parameters are left")
    (theta, of_theta), (latent, of_latent) = variables.joined(kept), variables.joined(chosen)

    terms = list(candidates.terms)
    for i in kept:
        terms.remove(variables.priors[i])
    if method is Conjugate:
        # The prior is passed separately, without its constant, which may be too large to subtract.
        for i in chosen:
            terms.remove(variables.priors[i])
        prior = graph.substitute(
            [variables.priors[i] for i in sorted(chosen)], of_theta | of_latent
        )
        method = partial(Conjugate, prior=split(prior, latent)[1])
    # PyMC's parameter checks are known to hold on nearly all of the prior. Those that involve
    # latent variables are dropped here, and left to the comparison with the full density.
    involved = graph.dependents(variables.checks, [variables.inputs[i] for i in gone])
    terms += [where(holds, 0.0, -np.inf) for holds in variables.checks if holds not in involved]
    outputs = graph.substitute([*terms, *tables], of_theta | of_latent)
    own, log_jacobian = latent, constant(0.0)
    # A global integer may switch effects off, and the change of variables is then singular.
    if method in (GaussianIntegral, Tree, Field) and reals == kept:
        outputs, own, log_jacobian = by_positions(outputs, latent)
    terms, tables = outputs[: len(terms)], outputs[len(terms) :]

    methods, integral = dict.fromkeys(candidates.summed, states.method if states else ""), None
    if method:
        without, within = split(terms, latent)
        if method is Tree and reals == kept:
            given, nested_jacobian = by_running_sums(within, latent)
            own, *tables = graph.substitute([own, *tables], given)
            rows = graph.substitute([piece.x for piece in within], given)
            within = [replace(piece, x=x) for piece, x in zip(within, rows)]
            log_jacobian = add(log_jacobian, nested_jacobian)
        terms, integral = [piece.weighted for piece in without], method(theta, latent, within)
        methods |= dict.fromkeys(chosen, integral.method)
    likelihood = add(summed([total(term) for term in terms]), log_jacobian)
    restore = Program([theta, latent], [own, log_jacobian, *tables])
    held, real, whole = (variables.columns(part) for part in (kept, chosen, candidates.summed))
    reduction = Reduction(
        methods, held, real, whole, integral, states, restore, bool(sines(variables.terms))
    )
    work = _work(
        theta.size, Program([theta], [likelihood]).cost, integral, has_integers=reals != kept
    )
    # Group effects that stay beside their scale make a funnel, which needs Markov chains.
    effects = (j for i in reals for j in variables.with_descendants(frozenset([i])) - {i} - gone)
    has_funnel = integral is not None and any(len(variables[j].columns) > 2 for j in effects)
    if integral and not integral.has_gradient and len(variables.columns(reals)) > _SEARCHED_GLOBALS:
        work = np.inf
    is_simple = theta.size <= _FEW_GLOBALS and not has_funnel
    return Plan(reduction, theta, likelihood, work * (_FUNNELS if has_funnel else 1), is_simple)
