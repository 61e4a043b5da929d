"""A model's variables as the planner of integrals sees them."""

from collections.abc import Collection, Sequence

import numpy as np
from pytensor.graph import Variable as TensorVariable

from pymc_bma.arrays.expr import Expr
from pymc_bma.arrays.program import Program
from pymc_bma.engine import Target
from pymc_bma.engine.latent.planning import Plan, best_plan, sampling_work, sines
from pymc_bma.engine.latent.sums import MOST_STATES
from pymc_bma.engine.latent.variables import LARGE, Variable, Variables
from pymc_bma.model.parameters import Parameter
from pymc_bma.prepare.densities import Density, Draw

ENABLED = True
"""Benchmarks turn this off, to measure what integrating latent variables out gains."""

_LEAST_SIZE = 12
"""A model with fewer coordinates is quick to sample as it is, and would not repay the analysis."""


def plan_for(
    density: Density,
    likelihoods: Sequence[TensorVariable],
    constrained: Collection[Parameter],
    full: Target,
) -> Plan | None:
    """How to integrate latent variables out, if that pays. Those `constrained` must stay."""
    terms = {term.variable: term.pointwise for term in density.terms}
    own = [terms[variable] for variable in likelihoods]
    # Indicators and their coefficients are hard to sample however few they are.
    is_small = full.dim < _LEAST_SIZE and len(full.discrete) < 2
    # A user's own code must only be shown points that the prior allows.
    if not ENABLED or not full.threadsafe or (is_small and not sines(own)):
        return None
    if any(parameter.is_missing_data for parameter in density.parameters):
        return None
    work = sampling_work(full.dim, full.cost, has_integers=bool(len(full.discrete)))
    variables = variables_of(density, own, constrained, full.draw)
    return best_plan(variables, 0.0 if is_small else work)


def variables_of(
    density: Density, likelihoods: Sequence[Expr], constrained: Collection[Parameter], draw: Draw
) -> Variables:
    """`draw` gives points at which to try the priors of integers."""
    priors = {term.variable: term.pointwise for term in density.terms}
    variables = [
        Variable(
            density.places(p),
            priors[p.rv],
            p not in constrained and not p.is_periodic and bool(len(p.columns)),
            getattr(p.transform, "name", None) in (None, "zerosum"),
            p.is_discrete,
            *_support(density, p, priors[p.rv], draw),
        )
        for p in density.parameters
    ]
    checks = [holds for term in density.terms for holds, _ in term.checks]
    return Variables(density.x, variables, likelihoods, checks)


def _support(
    density: Density, parameter: Parameter, prior: Expr, draw: Draw
) -> tuple[range | None, bool]:
    """The lowest values that the prior of a large integer variable allows, and if it goes on."""
    places = density.places(parameter)
    if not parameter.is_discrete or len(places) < LARGE or prior.size != len(places):
        return None, False
    x, log_prior = draw(np.random.default_rng(0), 16).copy(), Program([density.x], [prior])
    low, high = (int(end) for end in np.quantile(np.rint(x[:, places]), [0, 1]).clip(-1e9, 1e9))

    def allows(value: int) -> bool:
        x[:, places] = value
        return bool(np.isfinite(log_prior(x)[0]).any())

    if allows(low - MOST_STATES):
        return None, False
    while allows(low - 1):
        low -= 1
    if high >= low + MOST_STATES or allows(low + MOST_STATES):
        return range(low, low + MOST_STATES), True
    while allows(high + 1):
        high += 1
    return range(low, high + 1), False
