"""The engine's estimate as an `Evidence`."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from pymc_bma.core.evidence import Evidence
from pymc_bma.engine import Estimate, with_usable_error
from pymc_bma.engine.smc.tempering import Stage
from pymc_bma.model.shared_priors import SCALED_PRIORS, describe_scaling
from pymc_bma.predictive.bambi_source import source_for
from pymc_bma.target.posterior import posterior_of
from pymc_bma.target.problem import Problem
from pymc_bma.target.supplied_draws import COMPARED_DRAWS, SuppliedDraws, objection
from pymc_bma.target.verification import verify


def data_groups(problem: Problem) -> tuple[xr.Dataset, xr.Dataset]:
    """The groups `observed_data` and `point_mass`."""
    seen = problem.observations.items()
    return (
        problem.model.dataset({name: one.values.copy() for name, one in seen}),
        problem.model.dataset({name: one.point_mass.astype(np.int8) for name, one in seen}),
    )


def judged(
    problem: Problem, estimate: Estimate, points: np.ndarray, *, against_pymc: bool = True
) -> Estimate:
    """The model's evidence from the target's, with all its errors and failed checks.

    `points` are posterior draws of the target's full vector.
    """
    if doubts := verify(problem.density, problem.joint, points, against_pymc=against_pymc):
        estimate = replace(estimate, problems=(*estimate.problems, *doubts), ceiling=np.inf)
    if mass := problem.mass:
        problems = (*estimate.problems, *(f"for the prior's mass, {p}" for p in mass.problems))
        estimate = replace(
            estimate, mcse=float(np.hypot(estimate.mcse, mass.mcse)), problems=problems
        )
    log_jacobian = _log_jacobian(problem)
    return replace(
        with_usable_error(estimate, problem.tolerance),
        log_evidence=estimate.log_evidence + log_jacobian,
        ceiling=estimate.ceiling + log_jacobian,
    )


def _log_jacobian(problem: Problem) -> float:
    return float(sum(one.log_jacobian.sum() for one in problem.observations.values()))


def record(
    problem: Problem,
    estimate: Estimate,
    chains: int,
    rng: np.random.Generator,
    supplied: SuppliedDraws | None = None,
) -> Evidence:
    model, declared = problem.model, problem.declared
    posterior = posterior_of(problem, estimate, chains, rng)
    estimate = judged(problem, estimate, posterior.points)
    observed, point_mass = data_groups(problem)

    # A few values of the density, by which a model can later be recognised.
    points = posterior.points[:: max(1, len(posterior.points) // 8)][:8]
    (log_density,) = problem.joint(points)
    fingerprint = xr.Dataset(
        {"point": (("probe", "coordinate"), points), "log_density": ("probe", log_density)}
    )
    responses = {name: one.response for name, one in problem.observations.items() if one.response}
    fingerprint.attrs["declared"] = json.dumps(
        {
            "parameters": [parameter.rv.name for parameter in problem.integrated],
            "potentials": {p.name: declared.potentials[p.name] for p in model.potentials},
            "normalized": list(declared.normalized),
            "transformed": {name: response.name for name, response in responses.items()},
        }
    )
    groups = {
        "posterior": posterior.draws,
        "observed_data": observed,
        "constant_data": model.constant_data(),
        "point_mass": point_mass,
        "smc": _stage_table(estimate.stages, _log_jacobian(problem)),
        "fingerprint": fingerprint,
    }
    if supplied:
        own = posterior.points
        if len(own) < COMPARED_DRAWS and problem.reduced and not supplied.flaw:
            some = np.linspace(0, len(estimate.draws) - 1, COMPARED_DRAWS).astype(int)
            reduction = problem.reduced.reduction.using(dict(estimate.setting or {}))
            own = reduction.complete(estimate.draws[some], rng)[0]
        reason = objection(problem, supplied, own)
        groups["posterior"] = posterior.draws if reason else supplied.posterior
        groups["smc"].attrs["supplied_draws"] = reason or "kept"
    if posterior.methods:
        groups["smc"].attrs["integrated_out"] = json.dumps(posterior.methods)
    else:
        failure = (estimate.setting or {}).get("failure")
        groups["smc"].attrs["not_integrated_because"] = failure or _why_no_plan(problem)
    if problem.failure_share:
        groups["smc"].attrs["solver_failure_share"] = problem.failure_share
    if mass := problem.mass:
        groups["smc"].attrs |= {
            "log_prior_mass": mass.log_evidence,
            "log_prior_mass_mcse": mass.mcse,
        }
    kept = {name: group for name, group in groups.items() if len(group) or name == "posterior"}
    stored = xr.DataTree.from_dict(kept)
    if model.bambi:
        stored.attrs["priors"] = json.dumps(model.bambi.priors())
        stored.attrs[SCALED_PRIORS] = describe_scaling(model.bambi.spec)
    return Evidence(
        estimate.log_evidence,
        estimate.mcse,
        stored,
        source_for(model, problem.observations, declared),
        estimate.problems,
        estimate.ceiling,
        ", ".join(sorted(r.signature for r in responses.values())),
    )


def _why_no_plan(problem: Problem) -> str:
    if not problem.target.threadsafe:
        return "it calls Python code, which must see only points that the prior allows"
    if any(parameter.is_missing_data for parameter in problem.integrated):
        return "it imputes entries of a multivariate observation"
    if problem.target.marginal:
        return "the search needs the full model's gradient; an integral may still have measured it"
    return "no variables were found whose integral would be less work than sampling them"


def _stage_table(runs: Sequence[Sequence[Stage]], log_jacobian: float) -> xr.Dataset:
    length = max(map(len, runs))
    finished = Stage(beta=1.0, ess=1.0, acceptance=0.0, log_increment=0.0)
    table = np.array([[*run, *[finished] * (length - len(run))] for run in runs], float)
    table[:, 0, -1] += log_jacobian
    columns = {name: (("run", "stage"), table[..., i]) for i, name in enumerate(Stage._fields)}
    return xr.Dataset(
        {**columns, "log_evidence": ("run", table[..., -1].sum(axis=1))},
        {"run": np.arange(len(runs)), "stage": np.arange(length)},
    )
