"""Simulate data sets from each model, and fit every model to each."""

import inspect
from collections.abc import Generator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pymc_bma import execution, options
from pymc_bma.averaging.matching import match_observations
from pymc_bma.core.errors import EvidenceError, check_counts
from pymc_bma.core.evidence import Evidence
from pymc_bma.engine import NoSupport
from pymc_bma.engine.context import Context
from pymc_bma.fitting import blaming, fit, job_for, key_of
from pymc_bma.interface import Result
from pymc_bma.model.observations import read_data
from pymc_bma.predictive.source import model_source
from pymc_bma.recovery.result import ModelRecovery
from pymc_bma.recovery.simulation import Impossible, Layout, Simulator, check_simulates
from pymc_bma.result import as_model_average
from pymc_bma.target.posterior import posterior_of
from pymc_bma.target.problem import CheckedModel, Problem, check_model
from pymc_bma.target.record import data_groups, judged
from pymc_bma.weights.prior import log_model_prior
from pymc_bma.weights.reliability import check_reliable

_DRAWS = 1000
"""Only the engine's own checks read the posterior draws."""

type Task = tuple[int, int]
"""The number of the true model, and of the simulation."""


def model_recovery(models: Any, *, simulations: int = 100, **fit_options: Any) -> ModelRecovery:
    """Find how often data like these would favour the model that made them.

    Data sets are simulated from each model at its inputs, and all the models are fitted to each.
    The priors stay as they were built, even if they were scaled from the observations.

    Parameters
    ----------
    models
        As in `fit`, and then the parameters are drawn from the priors. Only the shape of the
        observed values matters. For a result, they are drawn from its posteriors.
    simulations
        The number of data sets from each model.
    **fit_options
        As in `fit`. No posterior is kept, so `draws`, `chains` and `guide` have no effect.
        `model_prior` decides which model is chosen, and is by default that of a result. With
        a `checkpoint`, a call with more `simulations` fits only the new ones.

    Returns
    -------
    ModelRecovery

    Raises
    ------
    EvidenceError
        Before any fit, if `fit` would refuse a model, if a likelihood cannot simulate, or if it
        reads the observations or their lags as inputs. Later failures are counted in the result.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as null:
    ...     y = pm.Normal("y", 0, observed=[0.0] * 20)
    >>> with pm.Model() as effect:
    ...     y = pm.Normal("y", pm.Normal("mean", 3), observed=[0.0] * 20)
    >>> models = {"null": null, "effect": effect}
    >>> bma.model_recovery(models, simulations=3, random_seed=1, progressbar=False).confusion.values
    array([[1., 0.],
           [0., 1.]])
    """
    check_counts(simulations=simulations)
    bound = inspect.signature(fit).bind(models, **fit_options)
    bound.apply_defaults()
    given = bound.arguments
    shared = {n: given[n] for n in ("cores", "executor", "progressbar", "checkpoint", "effort")}
    settings = options.Settings(_DRAWS, 1, given["tolerance"], **shared)
    result = as_model_average(models) if isinstance(models, Result) else None
    named = options.named(result.evidences if result else models)
    if len(named) < 2:
        raise ValueError("Model recovery needs at least two models.")
    log_prior = log_model_prior(list(named), given["model_prior"])
    log_prior = result.log_prior if result and given["model_prior"] is None else log_prior
    declared = {n: given[n] for n in ("potentials", "explains", "normalized", "transformed")}
    candidates = {
        name: _unfitted(one, name) if isinstance(one, Evidence) else one
        for name, one in options.candidates(named, **declared, guide=None).items()
    }
    seed = execution.seed_for(settings.checkpoint, given["random_seed"])
    entropy = int(np.random.default_rng(seed).integers(2**63))
    tasks = [(true, number) for number, true in product(range(simulations), range(len(named)))]
    with execution.progress(len(tasks), shown=settings.progressbar) as report:
        fits = result.evidences if result else {}
        study, store = _Study.of(candidates, fits, simulations, settings, entropy)
        found = {task: row for task in tasks if store and (row := store.read(task))}
        with closing(study.run([task for task in tasks if task not in found])) as rows:
            for task, row in rows:
                found[task] = row
                if store:
                    store.write(task, row)
                report("Data sets", len(found))
    table = [
        [_gated([_Refit(*one) for one in found[true, n]], log_prior) for n in range(simulations)]
        for true in range(len(named))
    ]
    return ModelRecovery.of(list(named), table, log_prior, "posterior" if result else "prior")


def _unfitted(evidence: Evidence, name: str) -> options.UnfittedModel:
    source = model_source(evidence, name)
    return options.UnfittedModel(source.model, source.declared)


class _Refit(NamedTuple):
    """One model's evidence for one data set. It is NaN after a failure."""

    log_evidence: float
    mcse: float = 0.0
    problem: str = ""
    ceiling: float = np.inf


def _gated(row: list[_Refit], log_prior: np.ndarray) -> list[tuple[float, float, str]]:
    """Unreliable evidences become NaN where `fit` would refuse them."""
    doubtful = [bool(one.problem and np.isfinite(one.log_evidence)) for one in row]
    try:
        if any(doubtful):
            evidences = {
                str(k): Evidence(value, mcse, xr.DataTree(), None, (problem,) * doubt, ceiling)
                for k, ((value, mcse, problem, ceiling), doubt) in enumerate(zip(row, doubtful))
            }
            # Bayes factors are reported too, and those are probabilities under equal priors.
            for prior in (log_prior, np.zeros(len(row))):
                check_reliable(evidences, prior)
    except EvidenceError:
        row = [one._replace(log_evidence=np.nan) if d else one for one, d in zip(row, doubtful)]
    return [one[:3] for one in row]


@dataclass(frozen=True, eq=False)
class _Study:
    """All that a worker needs. The lists are in the order of the models."""

    models: list[CheckedModel]
    layouts: list[Layout]
    simulators: list[Simulator]
    settings: options.Settings
    entropy: int
    calls_user_code: bool

    @classmethod
    def of(
        cls,
        candidates: Mapping[str, options.UnfittedModel],
        fits: Mapping[str, Evidence],
        simulations: int,
        settings: options.Settings,
        entropy: int,
    ) -> tuple["_Study", execution.TaskStore | None]:
        """Check each model once. The store is for a checkpoint."""
        for name, one in candidates.items():
            with blaming(name, {}):
                check_simulates(one.model, one.declared)
        streams = np.random.default_rng(entropy).spawn(len(candidates))
        models, simulators, jobs, groups = [], [], [], {}
        with execution.workers(settings.cores) as context:
            for (name, one), rng in zip(candidates.items(), streams):
                with blaming(name, {}):
                    read_data(one.model, one.declared)
                    how = settings.tolerance, rng, context, settings.work_limits
                    model, problem = check_model(
                        one.model.with_data_as_inputs(), one.declared, *how
                    )
                    job = job_for(problem, None, settings, rng)
                    jobs.append(job.checked(name, settings.checkpoint, partial(key_of, problem)))
                    simulators.append(Simulator.of(model, fits.get(name), simulations, rng))
                    groups[name] = data_groups(problem)
                    models.append(model)
        layouts = []
        for pairings, model in zip(match_observations(groups).pairings.values(), models):
            data = read_data(model.reading.model, model.declared)
            layouts.append(Layout(pairings, data, model.declared.responses(list(data))))
        study = cls(
            models, layouts, simulators, settings, entropy, any(j.calls_user_code for j in jobs)
        )
        if settings.checkpoint is None:
            return study, None
        # The first data sets tell apart posteriors, generators and transforms.
        key = [job.checkpoint.folder.name for job in jobs if job.checkpoint]
        key += [study._fingerprint(true) for true in range(len(models))]
        return study, execution.TaskStore.of(settings.checkpoint, str(key))

    def _fingerprint(self, true: int) -> str:
        pools, responses = self.simulators[true].pools, self.layouts[true].responses
        try:
            arrays = [*self.simulators[true](0, np.random.default_rng(0)).values()]
        except Impossible:
            arrays = []
        content = b"".join(x.tobytes() for x in (*arrays, *(pool[:1] for pool in pools)))
        return f"{blake2b(content).hexdigest()} {[one.signature for one in responses.values()]}"

    def run(self, tasks: list[Task]) -> Generator[tuple[Task, list[_Refit]]]:
        """Each task with its fits, as they finish."""
        cores, executor = self.settings.cores, self.settings.executor
        portable = replace(self, settings=replace(self.settings, executor=None))
        if self.calls_user_code:
            # Calls of such code may race, so the cores go to one fit at a time, which audits them.
            return execution.run_tasks(partial(portable.fits, cores, executor), tasks, 1, None)
        threads = cores if executor and cores else 1
        return execution.run_tasks(
            partial(portable.fits, threads, None), tasks, execution.core_count(cores), executor
        )

    def fits(self, cores: int | None, executor: Executor | None, task: Task) -> list[_Refit]:
        """Every model's fit to one data set."""
        (true, number), row, measures = task, [], {}
        rng, *streams = np.random.default_rng([self.entropy, *task]).spawn(1 + len(self.models))
        with execution.workers(cores) as context:
            try:
                simulated = self.simulators[true](number, rng)
                self.layouts[true].check(simulated)
            except Exception as error:
                return [_Refit(np.nan, np.nan, _cause(error))] * len(self.models)
            for k, (model, layout) in enumerate(zip(self.models, self.layouts)):
                try:
                    problem = model.observing(layout.converted(simulated, self.layouts[true]))
                    where = (cores, executor, context)
                    row.append(self._fit(problem, streams[k], *where, is_first=not number))
                    measures[k] = layout.point_masses(problem.observations)
                except (Impossible, NoSupport):
                    cause = "the likelihood of the data set is zero wherever it was tried"
                    row.append(_Refit(np.nan if k == true else -np.inf, 0.0, cause))
                except Exception as error:
                    row.append(_Refit(np.nan, np.nan, _cause(error)))
        for k, measure in measures.items():
            if not np.array_equal(measure, measures.get(true, measure)):
                cause = (
                    "it gives a density where the true model gives a probability, or the reverse"
                )
                row[k] = _Refit(np.nan, np.nan, cause)
        return row

    def _fit(
        self,
        problem: Problem,
        rng: np.random.Generator,
        cores: int | None,
        executor: Executor | None,
        context: Context,
        *,
        is_first: bool,
    ) -> _Refit:
        job = job_for(problem, None, self.settings, rng).checked("", None, str)
        job = replace(job, target=replace(job.target, is_one_of_many=not problem.reduced))
        results = execution.run_jobs({"": job}, cores, executor, context, lambda *_: None)
        (estimate,) = [result() for _, result in results]
        points = (
            posterior_of(problem, estimate, 1, rng).points if problem.reduced else estimate.draws
        )
        # The translation of a graph is right for all data sets if it is for one of each kind.
        found = judged(problem, estimate, points, against_pymc=is_first)
        problems = "; ".join(found.problems)
        return _Refit(float(found.log_evidence), float(found.mcse), problems, float(found.ceiling))


def _cause(error: Exception) -> str:
    is_ours = isinstance(error, EvidenceError | Impossible)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
