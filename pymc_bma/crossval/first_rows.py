"""The likelihood of a model's first k rows, with its latent variables integrated out.

IBIS degenerates if each particle has a latent variable for every row or group, so particles hold
only the global parameters. Here k is made one more global parameter, which switches off the terms
of later rows. The model is then marginalised once, and the result serves every k.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import softmax

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply, where
from pymc_bma.arrays.expr import Expr, constant, placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.crossval.sequential.ibis import Population
from pymc_bma.engine import Estimate, Target, estimate_evidence
from pymc_bma.engine.context import Context
from pymc_bma.engine.smc.resampling import systematic
from pymc_bma.marginalize.estimate import Reduced, estimate_reduced
from pymc_bma.marginalize.graph import substitute
from pymc_bma.marginalize.planning import Plan, best_plans
from pymc_bma.marginalize.variables import Variable, Variables
from pymc_bma.target.marginalization import variables_of
from pymc_bma.target.problem import Problem

type Terms = Sequence[tuple[np.ndarray, Expr]]
"""Terms of the likelihood, with the row of each entry."""

_SETTING_POINTS = 24
"""The quadrature rule is chosen at this many points, spread over the values of k."""


@dataclass(frozen=True, eq=False)
class FirstRows:
    """The marginalised model. Its `plan` takes the global parameters and, last, k.

    `error` is the change in the log likelihood under a finer quadrature rule, in nats.
    """

    problem: Problem
    reduced: Reduced
    plan: Plan
    error: float = 0.0

    @classmethod
    def of(cls, problem: Problem, terms: Terms) -> "FirstRows | None":
        """None unless the same variables can be integrated out as in the fit."""
        if not (reduced := problem.reduced) or reduced.sums_potentials:
            return None
        density, own = problem.density, _variables(problem, reduced, [])
        size, count = density.x.size, 1 + max(rows.max() for rows, _ in terms)
        x = placeholder(np.r_[density.x.example, count])
        seen = sh.take(x, np.array(size))

        def moved(outputs: Sequence[Expr]) -> list[Expr]:
            return substitute(outputs, {density.x: sh.take(x, np.arange(size))})

        priors = moved([own[i].prior for i in range(len(own))])
        variables = [replace(own[i], prior=prior) for i, prior in enumerate(priors)]
        variables.append(Variable(np.array([size]), constant(np.zeros(1)), may_integrate=False))
        switched = [
            where(apply(np.greater, seen, constant(rows + 0.5)), term, 0.0)
            for (rows, _), term in zip(terms, moved([term for _, term in terms]))
        ]
        checks = moved([holds for term in density.terms for holds, _ in term.checks])
        plan = best_plans(Variables(x, variables, switched, checks), np.inf).replacing
        is_same = plan and np.array_equal(plan.reduction.kept[:-1], reduced.reduction.kept)
        return cls(problem, reduced, plan) if plan and is_same else None

    @property
    def kept(self) -> np.ndarray:
        """The global parameters' coordinates in the full vector."""
        return self.reduced.reduction.kept

    @property
    def cost(self) -> float:
        """Counted work for one point and one number of rows, in rough nanoseconds."""
        integral = self.plan.reduction.integral
        return self._explicit.cost + (integral.final_cost if integral else 0.0)

    @cached_property
    def _explicit(self) -> Program:
        return Program([self.plan.theta], [self.plan.likelihood])

    @cached_property
    def _prior(self) -> Program:
        problem, theta = self.problem, placeholder(self.problem.density.x.example[self.kept])
        roles, density = problem.declared.potentials, problem.density
        kept = [p.rv for p in density.parameters if np.isin(density.places(p), self.kept).all()]
        prior = density.sum(
            kept + [p for p in problem.model.potentials if roles[p.name] == "prior"]
        )
        places = self.kept.searchsorted(np.arange(density.x.size))
        (prior,) = substitute(
            [prior], {density.x: sh.take(sh.join([theta, constant(0.0)]), places)}
        )
        return Program([theta], [add(prior, -self.reduced.log_mass)])

    def accurate(
        self, anchors: Sequence[Population], tolerance: float, rng: np.random.Generator
    ) -> "FirstRows":
        """A copy whose quadrature rule is accurate at these draws. May raise `Unsuitable`."""
        reduction = self.plan.reduction
        if reduction.integral is None or reduction.integral.is_exact:
            return self
        chosen = [anchors[-1 - k % len(anchors)] for k in range(_SETTING_POINTS)]
        points = np.array([[*rng.choice(x), rows] for rows, x in chosen])
        starts = self.reduced.prior_given(points[:, :-1], rng=rng)[0][:, reduction.continuous]
        rule = reduction.integral.choose_setting(points, starts, tolerance, rng)
        # The correction of a coarse rule holds only near these points, so use the fine rule.
        rule = {"level": rule["fine"], "fine": rule["fine"]} if "fine" in rule else rule
        reduction = reduction.using({"rule": rule, "points": points})
        assert reduction.integral is not None
        error = float(np.sqrt(np.mean(reduction.integral.shortfall(points).missing ** 2)))
        return replace(self, plan=self.plan._replace(reduction=reduction), error=error)

    def _log_likelihood(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of the first k rows, for each k in `rows`. The shape is (points, len(rows))."""
        logs = np.zeros((len(x), len(rows)))
        points = np.c_[x.repeat(np.count_nonzero(rows), axis=0), np.tile(rows[rows > 0], len(x))]
        (values,) = self._explicit(points)
        if (integral := self.plan.reduction.integral) and (possible := np.isfinite(values)).any():
            values[possible] += integral(points[possible])
        logs[:, rows > 0] = values.reshape(len(x), -1)
        return np.where(np.isfinite(logs), logs, -np.inf)

    def terms(self, start: int, stop: int, x: np.ndarray) -> np.ndarray:
        """Each of these rows' log density given the earlier ones, of shape (points, rows)."""
        logs = np.diff(self._log_likelihood(x, np.arange(start, stop + 1)))
        return np.where(np.isfinite(logs), logs, -np.inf)

    def target(self, start: int, stop: int) -> Target:
        """A target whose likelihood is of these rows, and whose prior includes the earlier ones."""

        def terms(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            before, after = self._log_likelihood(x, np.array([start, stop])).T
            return self._prior(x)[0] + before, after - before

        return self._over_globals(terms, self.cost)

    def _over_globals(self, terms: Callable[..., Sequence[np.ndarray]], cost: float) -> Target:
        return replace(self.reduced.explicit, terms=terms, gradient=None, cost=cost)

    def fitted(
        self,
        full: Target,
        terms: Terms,
        draws: int,
        tolerance: float,
        rng: np.random.Generator,
        context: Context,
        guide: np.ndarray | None,
    ) -> Estimate:
        """Fit some rows from scratch, marginalised anew. Only the globals' draws are kept."""
        plan = best_plans(
            _variables(self.problem, self.reduced, [x for _, x in terms]), np.inf
        ).replacing
        if plan and np.array_equal(plan.reduction.kept, self.kept):
            explicit = Program([plan.theta], [plan.likelihood])
            own = self._over_globals(lambda x: (*self._prior(x), *explicit(x)), explicit.cost)
            reduced = replace(self.reduced, full=full, explicit=own, reduction=plan.reduction)
            found = estimate_reduced(reduced, reduced.target, draws, tolerance, rng, context, guide)
        else:
            found = estimate_evidence(full, draws, tolerance, rng, context, guide)
        is_full = found.draws.shape[1] == full.dim
        return replace(found, draws=found.draws[:, self.kept]) if is_full else found

    def completed(
        self, start: Population, stop: int, count: int, rng: np.random.Generator
    ) -> Iterator[Population]:
        """Particles with their latent variables drawn, for each k from `start.rows` to `stop`."""
        x = start.x[rng.integers(len(start.x), size=count)]
        logs = self._log_likelihood(x, np.arange(start.rows, stop))
        for rows, weights in enumerate(softmax(logs - logs[:, :1], axis=0).T, start.rows):
            points = np.c_[x[systematic(weights, count, rng)], np.full(count, rows)]
            yield Population(rows, self.plan.reduction.complete(points, rng)[0][:, :-1])


def _variables(problem: Problem, reduced: Reduced, likelihoods: Sequence[Expr]) -> Variables:
    stay = [p for i, p in enumerate(problem.integrated) if i not in reduced.reduction.methods]
    return variables_of(problem.density, likelihoods, stay, problem.target.draw)
