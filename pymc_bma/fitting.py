"""From models to evidences."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import pymc as pm

from pymc_bma import execution, options
from pymc_bma.averaging.matching import match_observations
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.draws import group_of
from pymc_bma.core.errors import EvidenceError, Interrupted
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import FilePath
from pymc_bma.engine import NoSupport
from pymc_bma.model.declarations import Scale
from pymc_bma.model.digest import digest_of
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.target.guide import guide_points
from pymc_bma.target.problem import Problem, prepare
from pymc_bma.target.reattach import equipped
from pymc_bma.target.record import data_groups, record
from pymc_bma.target.supplied_draws import COMPARED_DRAWS, read_draws
from pymc_bma.weights.prior import PerModel, log_model_prior

type Transformed = Scale | Mapping[str, Scale]


def fit(
    models: Mapping[str, Any] | Iterable[Any],
    *,
    model_prior: PerModel | None = None,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float | None = None,
    effort: int = 0,
    potentials: Mapping[str, str] | None = None,
    explains: Mapping[str, Any] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Mapping[str, Transformed] | None = None,
    guide: Mapping[str, Any] | None = None,
    cores: int | None = None,
    executor: Executor | None = None,
    checkpoint: FilePath | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> ModelAverage:
    """Estimate each model's evidence, and weigh the models by their posterior probabilities.

    Every model is checked before any is sampled. The models are not changed.

    Parameters
    ----------
    models
        PyMC or Bambi models of the same data, by name or in a list. A finished `Evidence` may
        stand in for a model, which is then not fitted again. So may a pair `(model, idata)`, with
        draws from `pm.sample`, nutpie or Bambi. If those pass the checks they become the fit's
        posterior; otherwise they serve as a `guide`, and the printed result says why.
    model_prior
        Prior weights, by name or in order. They need not sum to one. Equal by default.
    draws, chains
        The shape of each posterior. They have little bearing on the evidence.
    tolerance
        The Monte Carlo standard error, in nats, to which each log evidence is refined. By
        default 0.01 if that takes no more than about five seconds of counted work, and else 0.05.
    effort
        From 0 to 3. Each step makes the search for modes and the budget four times as large. It is
        for a model whose evidence came out unreliable.
    potentials
        The role of each `pm.Potential`, by name: "prior", which is then renormalised, or
        "likelihood", which vouches that it is a normalised density of data.
    explains
        The data of each likelihood Potential, by name: integers if it is a probability, floats
        if it is a density.
    normalized
        Observed variables whose hand-written densities you vouch for, so that they are not checked.
    transformed
        For each model of a transformed response, "log", "log2", "log10", "log1p", "logit" or the
        function that undoes the transform; with several responses, a mapping from their names.
    guide
        For any of the models, posterior draws that you have, from `pm.sample`, nutpie or Bambi.
        They add to what the sampler finds for itself, so draws that miss a mode do no harm.
    cores
        How many cores to use. By default all, once the fit has run long enough for that to pay.
        With an executor, the threads of each task: one by default.
    executor
        Any `concurrent.futures.Executor`. Each model is one task, unless its evaluations are
        costly enough to be spread over the workers.
    checkpoint
        A folder. If the process is killed, the same call goes on from what is there, and gives
        the numbers of an unbroken run. Without a `random_seed`, the stored one is used.
    random_seed
        Gives the same numbers whatever `cores` and `executor` are.
    progressbar
        Whether to show progress.

    Returns
    -------
    ModelAverage
        The fits, with the models' posterior probabilities as weights.

    Raises
    ------
    EvidenceError
        If a model has no evidence as written, the models explain different data, or an
        unreliable estimate could change the probabilities. Its `fits` holds the finished models,
        as does that of the `KeyboardInterrupt` after Ctrl-C.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as null:
    ...     y = pm.Normal("y", 0, observed=[0.2, 0.4, 0.6])
    >>> with pm.Model() as effect:
    ...     y = pm.Normal("y", pm.Normal("mean"), observed=[0.2, 0.4, 0.6])
    >>> result = bma.fit({"null": null, "effect": effect}, random_seed=1, progressbar=False)
    >>> result.weights.values.round(1)
    array([0.6, 0.4])
    """
    named = options.named(models)
    log_model_prior(list(named), model_prior)
    settings = options.Settings(
        draws, chains, tolerance, cores, executor, progressbar, checkpoint, effort
    )
    candidates = options.candidates(named, potentials, explains, normalized, transformed, guide)
    evidences = measure_models(candidates, settings, random_seed, same_data=True)
    return ModelAverage.from_evidences(evidences, model_prior)


def add_models(
    result: ModelAverage,
    models: Mapping[str, Any],
    *,
    model_prior: PerModel | None = None,
    **fit_options: Any,
) -> ModelAverage:
    """A result with further models. Only these are fitted.

    Parameters
    ----------
    result
        A result that keeps every model's fit.
    models
        The new models, by name.
    model_prior
        For all the models, old and new. It may be left out if the result's is equal.
    **fit_options
        As in `fit`.

    Returns
    -------
    ModelAverage
        The old and the new models, with their posterior probabilities as weights.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as null:
    ...     y = pm.Normal("y", 0, observed=[0.2, 0.4, 0.6])
    >>> with pm.Model() as effect:
    ...     y = pm.Normal("y", pm.Normal("mean"), observed=[0.2, 0.4, 0.6])
    >>> result = bma.fit({"null": null}, progressbar=False)
    >>> bma.add_models(result, {"effect": effect}, progressbar=False).names
    ['null', 'effect']
    """
    result = as_model_average(result)
    if not isinstance(models, Mapping):
        raise TypeError(f"models must map new names to models, not be a {type(models).__name__}.")
    if taken := [name for name in options.named(models) if name in result.names]:
        raise ValueError(f"The result already has the models {taken}. Choose other names.")
    if model_prior is None and np.ptp(np.exp(result.log_prior)) > 1e-12:
        raise ValueError(
            "The result's model prior is not equal, so pass model_prior for all models."
        )
    return fit({**result.evidences, **models}, model_prior=model_prior, **fit_options)


def sample_evidence(
    model: Any = None,
    idata: Any = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float | None = None,
    effort: int = 0,
    potentials: Mapping[str, str] | None = None,
    explains: Mapping[str, Any] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Transformed | None = None,
    guide: Any = None,
    cores: int | None = None,
    executor: Executor | None = None,
    checkpoint: FilePath | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate the evidence of one model.

    Parameters
    ----------
    model
        A PyMC or Bambi model; by default that of the enclosing `with` block.
    idata
        Posterior draws of it, which are treated as those of a pair in `fit`.
    transformed, guide
        As in `fit`, but this model's own, with no mapping by model name.
    draws, chains, tolerance, effort, potentials, explains, normalized
        As in `fit`.
    cores, executor, checkpoint, random_seed, progressbar
        As in `fit`.

    Returns
    -------
    Evidence
        A failed check does not raise: see its `reliable` and `problems`.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model():
    ...     y = pm.Binomial("y", 9, pm.Beta("rate", 1, 1), observed=6)
    ...     fit = bma.sample_evidence(random_seed=1, progressbar=False)
    >>> round(fit.log_evidence, 1)
    -2.3
    """
    model = pm.modelcontext(model) if idata is None else (pm.modelcontext(model), idata)
    settings = options.Settings(
        draws, chains, tolerance, cores, executor, progressbar, checkpoint, effort
    )
    name = options.name_of(model) or "model"
    own = ({name: transformed}, {name: guide})
    candidates = options.candidates({name: model}, potentials, explains, normalized, *own)
    return measure_models(candidates, settings, random_seed)[name]


def measure_models(
    models: Mapping[str, options.UnfittedModel | Evidence],
    settings: options.Settings,
    seed: Seed,
    *,
    same_data: bool = False,
) -> dict[str, Evidence]:
    """Check all the models that are not fitted yet, and then fit them.

    With `same_data`, one check is that they can be compared.
    """
    finished = {name: model for name, model in models.items() if isinstance(model, Evidence)}
    waiting = {name: model for name, model in models.items() if not isinstance(model, Evidence)}
    entropy = np.random.default_rng(execution.seed_for(settings.checkpoint, seed)).integers(2**63)
    streams = dict(zip(models, np.random.default_rng(entropy).spawn(len(models))))

    with (
        execution.workers(settings.cores) as context,
        execution.progress(len(waiting), shown=settings.progressbar) as report,
    ):
        try:
            problems, jobs, supplied, reserves = {}, {}, {}, {}
            for name, one in waiting.items():
                with blaming(name, finished):
                    how = settings.tolerance, streams[name], context, settings.work_limits
                    problem = problems[name] = prepare(one.model, one.declared, *how)
                    job = job_for(problem, one.guide, settings, streams[name])
                    kept = name, settings.checkpoint, partial(key_of, problem)
                    if one.idata is not None:
                        supplied[name] = read_draws(problem, one.idata)
                        job = _guided(job, problem, one.idata, settings.chains)
                        # Annealing's draws are costly, and few are needed to confirm sound ones.
                        if job.target.suits_annealing and not supplied[name].flaw:
                            reserves[name] = job.checked(*kept)
                            job = replace(job, draws=_compared_draws(settings.chains))
                    jobs[name] = job.checked(*kept)
            if same_data:
                _check_same_data(models, problems, finished)
            while jobs:
                where = settings.cores, settings.executor, context, report
                with closing(execution.run_jobs(jobs, *where)) as results:
                    jobs = {}
                    for name, result in results:
                        with blaming(name, finished):
                            rest = settings.chains, streams[name], supplied.get(name)
                            found = record(problems[name], result(), *rest)
                        if (
                            name in reserves
                            and found.stored["smc"].attrs["supplied_draws"] != "kept"
                        ):
                            jobs[name] = reserves.pop(name)
                        else:
                            finished[name] = equipped(found)
        except KeyboardInterrupt:
            raise Interrupted(finished) from None
    return {name: finished[name] for name in models}


def job_for(
    problem: Problem, guide: Any, settings: options.Settings, rng: np.random.Generator
) -> execution.Job:
    """The call of the engine for one model."""
    # The error of the prior's mass takes its share of the tolerance.
    spent = min(problem.mass.mcse, settings.tolerance / 2) if problem.mass else 0.0
    tolerance = np.sqrt(settings.tolerance**2 - spent**2)
    points = None if guide is None else guide_points(problem, guide)
    draws, stream = settings.draws * settings.chains, rng.spawn(1)[0]
    return execution.Job(problem.estimator, problem.searched, draws, tolerance, stream, points)


def _guided(job: execution.Job, problem: Problem, idata: Any, chains: int) -> execution.Job:
    """With a pair's draws among its guide, and enough draws of its own to compare them with."""
    guides = [x for x in (job.guide, guide_points(problem, idata, "its idata")) if x is not None]
    draws = max(job.draws, _compared_draws(chains))
    return replace(job, guide=np.concatenate(guides) if guides else None, draws=draws)


def _compared_draws(chains: int) -> int:
    return -(-COMPARED_DRAWS // chains) * chains


def key_of(problem: Problem) -> str:
    """All that decides a job's numbers, but for its own arguments and the user's Python code."""
    model, terms = problem.model, problem.density.terms
    roles = [problem.declared.potentials[potential.name] for potential in model.potentials]
    return f"{version('pymc-bma')} {roles} {digest_of(model, [term.graph for term in terms])}"


def _check_same_data(
    names: Collection[str], problems: Mapping[str, Problem], finished: Mapping[str, Evidence]
) -> None:
    data = {
        name: (group_of(fit, "observed_data"), group_of(fit, "point_mass"))
        for name, fit in finished.items()
    }
    for name, problem in problems.items():
        for potential, role in problem.declared.potentials.items():
            own = any(p.name == potential for p in problem.model.potentials)
            unexplained = own and role == "likelihood" and potential not in problem.observations
            if unexplained and len(names) > 1:
                raise EvidenceError(
                    f"Model {name!r}: say which data the Potential {potential!r} explains, with "
                    f"explains={{{potential!r}: values}}, so that the models can be compared.",
                    finished,
                )
        with blaming(name, finished):
            data[name] = data_groups(problem)
    match_observations({name: data[name] for name in names})


@contextmanager
def blaming(name: str, finished: Mapping[str, Evidence]) -> Iterator[None]:
    """A failure names its model, and carries the fits that are finished."""
    try:
        yield
    except EvidenceError as error:
        raise EvidenceError(f"Model {name!r}: {error}", finished) from None
    except NoSupport:
        raise EvidenceError(
            f"Model {name!r}: the likelihood is zero wherever it was tried, even far outside the "
            "prior. Check that the data lie within the support of their distribution.",
            finished,
        ) from None
    except Exception as error:
        message = f"Model {name!r} failed with {type(error).__name__}: {error}"
        raise EvidenceError(message, finished) from error
