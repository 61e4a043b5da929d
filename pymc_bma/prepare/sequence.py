"""A fitted model as a sequence of rows, through which the engine carries particles."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce

import numpy as np
from scipy.special import ndtr, softmax

from pymc_bma.arrays.algebra import add
from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.arrays.program import Program
from pymc_bma.arrays.sums import total
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.engine import Target, estimate_evidence
from pymc_bma.engine.context import Context
from pymc_bma.engine.sequential.carrying import ISLANDS, Population, Rows
from pymc_bma.engine.sequential.checking import Anchor, Stretch, carry_checked
from pymc_bma.prepare.guiding import guide_points
from pymc_bma.prepare.problem import Problem
from pymc_bma.prepare.steps import Steps, at_parameters, one_step_terms
from pymc_bma.prepare.target import target

TOLERANCE = 0.05
"""Nats: about one point of a percentage in a model probability."""

_PARTICLES = (1024, 4096)
"""For a costly density and a cheap one. Half the tolerance takes four times as many."""

_WORK_OF_A_MOVE = 5e7
"""Between those, as many particles as can be evaluated with this work, in rough nanoseconds."""

_MOST_FITS = 64
"""Full fits of one model. Each change of the winning mode takes about log2(rows) of them."""

_PIT_PARTICLES = 1024


@dataclass(frozen=True, eq=False)
class Sequence:
    """A model whose likelihood is split into rows.

    Attributes
    ----------
    rows
        By observed variable, the number of each entry's row.
    steps
        By observed variable, its one-step terms.
    guide
        Draws from the posterior of all the rows, in the problem's coordinates.
    """

    fit: Evidence
    problem: Problem
    rows: Mapping[str, np.ndarray]
    steps: Mapping[str, list[Steps]]
    guide: np.ndarray | None

    @classmethod
    def of(cls, fit: Evidence, problem: Problem, rows: Mapping[str, np.ndarray]) -> "Sequence":
        roles = problem.declared.potentials
        unplaced = [p.name for p in problem.model.potentials if roles[p.name] == "likelihood"]
        unplaced += [p.rv.name for p in problem.integrated if p.is_missing_data]
        if unplaced := [name for name in unplaced if name not in rows]:
            raise EvidenceError(f"{unplaced} are part of its likelihood, but belong to no row.")
        guide = guide_points(problem, fit.stored["posterior"].to_dataset())
        point = np.zeros(0) if guide is None else guide[0]
        steps = {
            name: one_step_terms(problem.density, term, rows[name], point)
            for term in problem.density.terms
            if (name := term.variable.name) in rows
        }
        return cls(fit, problem, rows, steps, guide)

    @cached_property
    def _log_jacobian(self) -> np.ndarray:
        """Of each row, from the modelled scale to the response's own."""
        seen = self.problem.observations
        by_row = [
            np.bincount(r.ravel(), seen[n].log_jacobian.ravel()) for n, r in self.rows.items()
        ]
        return np.sum(by_row, axis=0)

    def _selected(self, start: int, stop: int) -> list[tuple[np.ndarray, Expr]]:
        """The terms of these rows, with the row of each."""
        return [
            (one.rows[index], one.log_density(index))
            for steps in self.steps.values()
            for one in steps
            if len(index := np.flatnonzero((one.rows >= start) & (one.rows < stop)))
        ]

    def _target(self, start: int, stop: int) -> Target:
        problem, density = self.problem, self.problem.density

        def summed(start: int, stop: int) -> Expr:
            return reduce(add, [total(x) for _, x in self._selected(start, stop)], constant(0.0))

        prior = density.sum([t.variable for t in density.terms if t.variable.name not in self.rows])
        prior = add(prior, -problem.mass.log_evidence if problem.mass else 0.0)
        log_prior, log_likelihood = add(prior, summed(0, start)), summed(start, stop)
        return target(problem.model, density, log_prior, log_likelihood, problem.target.draw)

    def _terms(self, start: int, stop: int, x: np.ndarray) -> np.ndarray:
        rows, terms = zip(*self._selected(start, stop))
        result = np.zeros((len(x), stop - start))
        for own, values in zip(rows, Program([self.problem.density.x], terms)(x)):
            order = np.argsort(own, kind="stable")
            distinct, firsts = np.unique(own[order], return_index=True)
            if np.array_equal(own, np.arange(own[0], own[0] + len(own))):
                result[:, own[0] - start : own[-1] + 1 - start] += values
            else:
                result[:, distinct - start] += np.add.reduceat(values[:, order], firsts, axis=1)
        result[~np.isfinite(result)] = -np.inf
        return result

    def carried(
        self, start: int, tolerance: float, rng: np.random.Generator, context: Context
    ) -> Stretch:
        """The evidence of the first k rows, for each k above `start`."""
        whole, count = self.problem.target, len(self._log_jacobian)
        particles = np.clip(_WORK_OF_A_MOVE / whole.work, *_PARTICLES)
        particles = ISLANDS * int(particles * max(1, TOLERANCE / tolerance) ** 2 / ISLANDS)
        mass_error = self.problem.mass.mcse if self.problem.mass else 0.0

        @cache
        def anchor(rows: int) -> Anchor:
            if rows == count:
                log_evidence = self.fit.log_evidence - self._log_jacobian.sum()
                return Anchor(log_evidence, self.fit.mcse, np.zeros((0, whole.dim)))
            if not rows:
                return Anchor(0.0, 0.0, whole.draw(rng, particles))
            if anchor.cache_info().currsize > _MOST_FITS:
                raise EvidenceError(
                    f"its particles cannot follow the posterior from row to row: after "
                    f"{_MOST_FITS} full fits they had reached row {rows} of {count}. Use "
                    "holdout_weights, which needs one fit."
                )
            found = estimate_evidence(
                self._target(0, rows), particles, tolerance / 3, rng, context, self.guide
            )
            if found.problems:
                raise EvidenceError(
                    f"the evidence of its first {rows} rows is unreliable: "
                    f"{'; '.join(found.problems)}. Reparameterise it, or narrow its priors."
                )
            return Anchor(found.log_evidence, np.hypot(found.mcse, mass_error), found.draws)

        rows = Rows(self._target, self._terms)
        stretch = carry_checked(rows, anchor, start, count, tolerance, rng, context)
        return stretch._replace(
            log_evidence=stretch.log_evidence + self._log_jacobian.cumsum()[start:],
            log_density=stretch.log_density + self._log_jacobian[start:],
        )

    def pit(
        self,
        name: str,
        populations: list[Population],
        ties: np.ndarray,
        rng: np.random.Generator,
        *,
        simulated: bool,
    ) -> np.ndarray:
        """Each row's predictive probability of a smaller value, given the earlier rows.

        It is NaN where it is not known. The variable has one entry for each row.
        """
        model, density = self.problem.model, self.problem.density
        seen, rows = self.problem.observations[name], self.rows[name].ravel()
        levels = np.full(len(rows), np.nan)
        if not (variables := [rv for rv in model.observed if rv.name == name]):
            return levels
        lower = at_parameters(density)
        data = lower(variables[0]).param.ravel()
        if simulated:
            unobserved = model.lowering({p.rv: lower(p.rv) for p in density.parameters})
            simulate = Program([density.x], [unobserved(variables[0])])
        ends = [population.rows for population in populations[1:]] + [len(rows)]
        for (start, x), stop in zip(populations, ends):
            x = x[:: max(1, len(x) // _PIT_PARTICLES)]
            below = np.full((len(x), stop - start), np.nan)
            if simulated:
                index = np.argsort(rows)[start:stop]
                excess = simulate(x, rng=rng)[0].reshape(len(x), -1)[:, index] - data[index]
                below = (excess < 0) + (excess == 0) * ties[start:stop]
            for one in self.steps[name]:
                index = np.flatnonzero((one.rows >= start) & (one.rows < stop))
                if one.residual and len(index):
                    (residuals,) = Program([density.x], [one.residual(index)])(x)
                    below[:, one.rows[index] - start] = ndtr(residuals)
            earlier = np.c_[np.zeros(len(x)), self._terms(start, stop, x)[:, :-1]].cumsum(axis=1)
            levels[start:stop] = np.sum(softmax(earlier, axis=0) * below, axis=0)
        is_reversed = seen.response is not None and (seen.response.undo(data * 1.0)[1] < 0).all()
        return 1 - levels if is_reversed else levels
