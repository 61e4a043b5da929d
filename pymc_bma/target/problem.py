"""A model that has passed its checks, as the engine's target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors

from pymc_bma.arrays.algebra import add, subtract
from pymc_bma.arrays.expr import Expr
from pymc_bma.arrays.program import Program
from pymc_bma.core.errors import EvidenceError
from pymc_bma.engine import Estimate, NoSupport, Target, estimate_evidence
from pymc_bma.engine.context import Context
from pymc_bma.marginalize.estimate import Reduced, estimate_reduced, marginal_of
from pymc_bma.marginalize.graph import substitute
from pymc_bma.marginalize.planning import Plan
from pymc_bma.model import structure
from pymc_bma.model.declarations import Declarations
from pymc_bma.model.observations import Observation, observations, read_data
from pymc_bma.model.parameters import Parameter, completion, find_parameters
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.options import WorkLimits
from pymc_bma.target import validity
from pymc_bma.target.densities import Density, Draw, density, log_density_graphs
from pymc_bma.target.marginalization import plan_for
from pymc_bma.target.target import target
from pymc_bma.target.truncation import mass_by_rejection

_NO_LIMITS = WorkLimits()


@dataclass(frozen=True, eq=False)
class Problem:
    """The evidence is the target's integral, times the Jacobians of the observations.

    Attributes
    ----------
    integrated
        The parameters of the target. The others have no bearing on the data, so their posterior
        is their prior given these.
    density, joint
        Their log density as the model states it, before any renormalising: term by term, and as
        a program for the total.
    mass
        The prior's integral, which the target is divided by, where that is not known to be one.
    failure_share
        The share of the prior on which a solver fails, and the likelihood counts as zero.
    reduced
        The target with its latent variables integrated out, where that is possible and pays.
    """

    model: Snapshot
    declared: Declarations
    parameters: tuple[Parameter, ...]
    integrated: tuple[Parameter, ...]
    target: Target
    density: Density
    joint: Program
    mass: Estimate | None
    observations: Mapping[str, Observation]
    failure_share: float
    reduced: Reduced | None
    tolerance: float

    @property
    def searched(self) -> Target:
        """The target to give to `estimator`."""
        return self.reduced.target if self.reduced else self.target

    @property
    def estimator(self) -> Callable[..., Estimate]:
        """Has the signature of `estimate_evidence`."""
        return partial(estimate_reduced, self.reduced) if self.reduced else estimate_evidence


@dataclass(frozen=True, eq=False)
class Reading:
    """A model's parts, before anything is evaluated."""

    model: Snapshot
    graphs: Mapping[Variable, Variable]
    parameters: tuple[Parameter, ...]
    priors: list[Variable]
    likelihoods: list[Variable]

    @classmethod
    def of(cls, model: Snapshot, roles: Mapping[str, str]) -> "Reading":
        structure.check_structure(model, roles)
        priors = [p for p in model.potentials if roles[p.name] == "prior"]
        likelihoods = [*model.observed, *(p for p in model.potentials if p not in priors)]
        return cls(model, log_density_graphs(model), find_parameters(model), priors, likelihoods)

    def behind(self, variables: Sequence[Variable]) -> list[Parameter]:
        """The parameters that the variables depend on, those among them included."""
        # The missing and the observed part of a variable may be outputs of one step.
        found = {variable.owner for variable in ancestors(variables)}
        return [parameter for parameter in self.parameters if parameter.rv.owner in found]

    @property
    def integrated(self) -> list[Parameter]:
        doubtful = [parameter.rv for parameter in self.parameters if parameter.stand_in]
        return self.behind([*self.likelihoods, *self.priors, *doubtful])

    def density(
        self, parameters: Sequence[Parameter], others: list[Variable], draw: Draw
    ) -> Density:
        tries = draw(np.random.default_rng(0), 16)
        example = tries[np.nan_to_num(np.abs(tries).sum(axis=1), nan=np.inf).argmin()]
        return density(self.model, self.graphs, parameters, others, np.nan_to_num(example))

    def sampler(
        self,
        wanted: Sequence[Parameter],
        given: Sequence[Parameter] = (),
        pool: np.ndarray | None = None,
    ) -> Draw:
        """Draws from the prior. The given parameters come from rows of the pool."""
        program = completion(self.model, given, wanted)
        rows = np.zeros((1, 0)) if pool is None else pool
        return lambda rng, count: program(rows[rng.integers(len(rows), size=count)], rng=rng)[0]


def prepare(
    model: Snapshot,
    declared: Declarations,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
    limits: WorkLimits = _NO_LIMITS,
) -> Problem:
    """Run every check on one model, and renormalise its prior if that is needed."""
    return check_model(model, declared, tolerance, rng, context, limits)[1]


@dataclass(frozen=True, eq=False)
class CheckedModel:
    """The part of a `Problem` that does not depend on the observed values.

    `constrained` are the parameters whose prior may not be normalised, and `mass` is its integral.
    """

    reading: Reading
    declared: Declarations
    constrained: list[Parameter]
    mass: Estimate | None
    failure_share: float
    tolerance: float
    limits: WorkLimits

    def observing(self, data: Mapping[str, np.ndarray]) -> Problem:
        """The problem for other observed values. The model must have its data as inputs.

        They are lowered as constants, so that sums over the rows are still taken in advance.
        """
        reading = replace(self.reading, model=self.reading.model.observing(data))
        joint, draw = _joint(reading, self.constrained, self.mass)
        return _problem(replace(self, reading=reading), data, joint, draw)


def check_model(
    model: Snapshot,
    declared: Declarations,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
    limits: WorkLimits = _NO_LIMITS,
) -> tuple[CheckedModel, Problem]:
    """Like `prepare`, with the part that serves for other data too."""
    reading = Reading.of(model, declared.potentials)
    data = read_data(model, declared)
    if not any(values.size for values in data.values()) and len(reading.likelihoods) == len(data):
        raise EvidenceError(
            "it has no data. Give a variable observed=, or declare a likelihood Potential."
        )
    constrained, mass = _prior_mass(reading, tolerance / 2, rng, context, limits)
    joint, draw = _joint(reading, constrained, mass)
    if len(joint.parameters) == len(reading.parameters):
        failure_share = validity.check_defined(joint, draw)
    else:
        draw_all = reading.sampler(reading.parameters, constrained, mass.draws if mass else None)
        others = [*reading.priors, *reading.likelihoods]
        whole = reading.density(reading.parameters, others, draw_all)
        failure_share = validity.check_defined(whole, draw_all)
    checked = CheckedModel(reading, declared, constrained, mass, failure_share, tolerance, limits)
    return checked, _problem(checked, data, joint, draw)


def _joint(
    reading: Reading, constrained: list[Parameter], mass: Estimate | None
) -> tuple[Density, Draw]:
    integrated = reading.integrated
    draw = reading.sampler(integrated, constrained, mass.draws if mass else None)
    return reading.density(integrated, [*reading.priors, *reading.likelihoods], draw), draw


def _problem(
    checked: CheckedModel, data: Mapping[str, np.ndarray], joint: Density, draw: Draw
) -> Problem:
    reading, constrained, mass = checked.reading, checked.constrained, checked.mass
    model, declared, integrated = reading.model, checked.declared, joint.parameters
    # Missing entries have no prior term. So the density that they are drawn from is added to the
    # log prior, and subtracted from the log likelihood.
    borrowed = joint.stand_ins([parameter for parameter in integrated if parameter.is_missing_data])
    prior = joint.sum([*(parameter.rv for parameter in integrated), *reading.priors])
    log_prior = add(add(prior, borrowed), -mass.log_evidence if mass else 0.0)
    log_likelihood = subtract(joint.sum(reading.likelihoods), borrowed)
    posterior = checked.limits.on(target(reading.model, joint, log_prior, log_likelihood, draw))

    @cache
    def plausible() -> dict[Variable, np.ndarray]:
        generator = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            drawn = posterior.at(draw(generator, int(np.clip(1e7 / posterior.work, 64, 2000))))
        best = drawn.x[np.argsort(-drawn.log_likelihood, kind="stable")[[0, 3, 9]]]
        values = completion(model, integrated, reading.parameters, constrained=True)
        return dict(zip(model.free, values(best, rng=generator)))

    seen = observations(model, declared, data, plausible)
    as_written = Program([joint.x], [joint.total])
    if not (reduced := _summed_states(reading, joint, posterior, constrained, mass)):
        plan, measuring = plan_for(joint, reading.likelihoods, constrained, posterior)
        if plan:
            reduced = _reduced(reading, plan, posterior, constrained, mass)
        elif measuring:
            marginal = marginal_of(_reduced(reading, measuring, posterior, constrained, mass))
            posterior = replace(posterior, marginal=marginal)
    parts = (reading.parameters, integrated, posterior, joint, as_written)
    reduced = reduced and replace(reduced, explicit=checked.limits.on(reduced.explicit))
    rest = (mass, seen, checked.failure_share, reduced, checked.tolerance)
    return Problem(model, declared, *parts, *rest)


def _reduced(
    reading: Reading, plan: Plan, full: Target, constrained: list[Parameter], mass: Estimate | None
) -> Reduced:
    """The global parameters keep their own prior. All other terms count as the likelihood."""
    integrated, log_mass = reading.integrated, mass.log_evidence if mass else 0.0
    kept = [p for number, p in enumerate(integrated) if number not in plan.reduction.methods]
    draw = reading.sampler(kept, constrained, mass.draws if mass else None)
    prior = reading.density(kept, reading.priors, draw)
    (log_likelihood,) = substitute([plan.likelihood], {plan.theta: prior.x})
    explicit = target(reading.model, prior, add(prior.total, -log_mass), log_likelihood, draw)
    if plan.reduction.states:
        explicit = replace(explicit, may_hide_modes=True)
    prior_given = completion(reading.model, kept, integrated)
    return Reduced(full, explicit, plan.reduction, log_mass, prior_given)


def _summed_states(
    reading: Reading,
    joint: Density,
    full: Target,
    constrained: list[Parameter],
    mass: Estimate | None,
) -> Reduced | None:
    """The target without the integers whose prior may not be normalised, such as a Markov chain's.

    Prior Potentials are summed along with the likelihood, and so count as part of it.
    """
    if not (states := [p for p in constrained if p.is_discrete]):
        return None
    parameters, log_mass = joint.parameters, mass.log_evidence if mass else 0.0
    others = [term.variable for term in joint.terms[len(parameters) :]]
    plan = plan_for(joint, others, [p for p in constrained if p not in states], full).replacing
    if not (plan and plan.reduction.states and plan.reduction.states.is_complete):
        return None
    kept = [p for number, p in enumerate(parameters) if number not in plan.reduction.methods]
    if all(p in kept for p in states):
        return None
    draw = reading.sampler(kept)
    prior = reading.density(kept, [], draw)
    (log_sum,) = substitute([plan.likelihood], {plan.theta: prior.x})
    explicit = _from_stand_ins(prior, add(log_sum, -log_mass), draw)
    explicit = replace(explicit, may_hide_modes=bool(mass) or explicit.may_hide_modes)
    prior_given = completion(reading.model, kept, parameters)
    return Reduced(full, explicit, plan.reduction, log_mass, prior_given, sums_potentials=True)


def _summed_mass(
    prior: Reduced, tolerance: float, rng: np.random.Generator, context: Context
) -> Estimate:
    """The mass of a prior whose integers are summed out, with draws of the full vector."""
    drawn = prior.target.at(prior.target.draw(rng, 4000))
    logs = drawn.log_likelihood
    # A Markov chain's probabilities have the same sum whatever its transition matrix is.
    if not prior.reduction.integral and np.isfinite(logs).all() and np.ptp(logs) < 1e-9:
        mass = Estimate(float(logs.mean()), 0.0, drawn.x, ())
    else:
        mass = estimate_reduced(prior, prior.target, 4000, tolerance, rng, context)
    if "failure" in (setting := dict(mass.setting or {})):
        return mass
    return replace(mass, draws=prior.reduction.using(setting).complete(mass.draws, rng)[0])


def _from_stand_ins(joint: Density, log_factor: Expr, draw: Draw) -> Target:
    """The parameters' prior times a factor, where `draw` has stand-ins for constrained priors."""
    doubtful = [p for p in joint.parameters if p.stand_in]
    stand_ins = joint.stand_ins(doubtful)
    log_prior = add(joint.sum([p.rv for p in joint.parameters if not p.stand_in]), stand_ins)
    log_ratio = subtract(add(joint.sum([p.rv for p in doubtful]), log_factor), stand_ins)
    return target(joint.model, joint, log_prior, log_ratio, draw)


def _prior_mass(
    reading: Reading,
    tolerance: float,
    rng: np.random.Generator,
    context: Context,
    limits: WorkLimits = _NO_LIMITS,
) -> tuple[list[Parameter], Estimate | None]:
    """The parameters whose prior may not be normalised, with their ancestors, and its mass."""
    doubtful = [p for p in reading.parameters if p.stand_in and not p.is_missing_data]
    if not doubtful and not reading.priors:
        return [], None
    parameters = reading.behind([*(parameter.rv for parameter in doubtful), *reading.priors])
    names = [variable.name for variable in (*(p.rv for p in doubtful), *reading.priors)]
    if any(parameter.is_missing_data for parameter in parameters):
        raise EvidenceError(
            f"the prior of {names} depends on missing data and cannot be normalised."
        )
    if not reading.priors and (
        mass := mass_by_rejection(reading.model, parameters, tolerance, rng)
    ):
        return parameters, mass
    draw = reading.sampler(parameters)
    joint = reading.density(parameters, reading.priors, draw)
    prior = limits.on(_from_stand_ins(joint, joint.sum(reading.priors), draw))
    validity.check_tails(prior, joint)
    try:
        if reduced := _summed_states(reading, joint, prior, parameters, None):
            reduced = replace(reduced, explicit=limits.on(reduced.explicit))
            mass = _summed_mass(reduced, tolerance, rng, context)
        else:
            mass = estimate_evidence(prior, 4000, tolerance, rng, context)
    except NoSupport:
        raise EvidenceError(f"the prior of {names} is zero wherever it was tried.") from None
    if np.abs(mass.draws).max(initial=0) > 1e100:
        raise validity.improper(names, "its draws run off without limit")
    return parameters, mass
