"""A model's variables as the planner of integrals sees them."""

from collections.abc import Collection, Sequence

import numpy as np
from pytensor.graph import Variable as TensorVariable

from pymc_bma.arrays.program import Program
from pymc_bma.engine import Target
from pymc_bma.engine.latent import planning
from pymc_bma.engine.latent.planning import Plan, Variable
from pymc_bma.engine.latent.sums import MOST_STATES
from pymc_bma.model.parameters import Parameter
from pymc_bma.prepare.densities import Density

ENABLED = True
"""Benchmarks turn this off, to measure what integrating latent variables out gains."""

_LEAST_WORK = 3e8
"""A model that takes less counted work to sample as it is would not repay the analysis."""


def plan_for(
    density: Density,
    likelihoods: Sequence[TensorVariable],
    constrained: Collection[Parameter],
    full: Target,
) -> Plan | None:
    """How to integrate latent variables out, if that pays. Those `constrained` must stay."""
    work = planning.sampling_work(full.dim, full.cost, has_integers=bool(len(full.discrete)))
    # A user's own code must only be shown points that the prior allows.
    if not ENABLED or work < _LEAST_WORK or not full.threadsafe:
        return None
    if any(parameter.is_missing_data for parameter in density.parameters):
        return None
    terms = {term.variable: term.pointwise for term in density.terms}
    variables = [
        Variable(
            density.places(p),
            terms[p.rv],
            may_integrate=p not in constrained and not p.is_periodic and bool(len(p.columns)),
            is_linear=getattr(p.transform, "name", None) in (None, "zerosum"),
            is_discrete=p.is_discrete,
            support=_support(density, p, full) if p.is_discrete else None,
        )
        for p in density.parameters
    ]
    checks = [holds for term in density.terms for holds, _ in term.checks]
    return planning.plan(density.x, variables, [terms[v] for v in likelihoods], checks, work)


def _support(density: Density, parameter: Parameter, full: Target) -> range | None:
    """The values that prior draws take, and their neighbours for as long as those are possible."""
    places = density.places(parameter)
    (prior,) = (term.pointwise for term in density.terms if term.variable is parameter.rv)
    if len(places) < planning.LARGE or prior.size != len(places):
        return None
    x, log_prior = full.draw(np.random.default_rng(0), 32), Program([density.x], [prior])
    ends = [np.rint(x[:, places]).min(), np.rint(x[:, places]).max()]
    for side, step in enumerate((-1, 1)):
        while ends[1] - ends[0] < MOST_STATES:
            x[:, places] = ends[side] + step
            if not np.isfinite(log_prior(x)[0]).any():
                break
            ends[side] += step
    return range(int(ends[0]), int(ends[1]) + 1) if ends[1] - ends[0] < MOST_STATES else None
