"""From models to evidences."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pymc as pm

from pymc_bma import execution, options
from pymc_bma.adapters.declarations import Scale
from pymc_bma.adapters.problem import Problem, prepare
from pymc_bma.adapters.recording import data_groups, record
from pymc_bma.adapters.snapshot import Snapshot
from pymc_bma.averaging.draws import group_of
from pymc_bma.averaging.matching import match_observations
from pymc_bma.averaging.slots import Seed
from pymc_bma.errors import EvidenceError, Interrupted
from pymc_bma.evidence import Evidence
from pymc_bma.result import ModelAverage
from pymc_bma.smc import NoSupport, estimate
from pymc_bma.weights.prior import PerModel, log_model_prior

type Transformed = Scale | Mapping[str, Scale]


def fit(
    models: Mapping[str, Any] | Iterable[Any],
    *,
    model_prior: PerModel | None = None,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    explains: Mapping[str, Any] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Mapping[str, Transformed] | None = None,
    cores: int | None = None,
    executor: Executor | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> ModelAverage:
    """Estimate each model's evidence, and weigh the models by their posterior probabilities.

    Every model is checked before any is sampled. The models are not changed.

    Parameters
    ----------
    models
        PyMC models of the same data, by name or in a list. A finished `Evidence` may stand in
        for a model, which is then not fitted again.
    model_prior
        Prior weights, by name or in order. They need not sum to one. Equal by default.
    draws, chains
        The shape of each posterior. They have little bearing on the evidence.
    tolerance
        The Monte Carlo standard error, in nats, to which each log evidence is refined.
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
    cores
        Threads to use: all cores by default, or one for each task on an executor.
    executor
        Any `concurrent.futures.Executor`. Each model is one task.
    random_seed
        Gives the same numbers whatever `cores` and `executor` are.
    progressbar
        Whether to show progress.

    Raises
    ------
    EvidenceError
        If a model has no evidence as written, the models explain different data, or an
        unreliable estimate could change the probabilities. Its `fits` holds the finished models,
        as does that of the `KeyboardInterrupt` after Ctrl-C.

    Examples
    --------
    >>> result = fit({"line": line, "curve": curve}, random_seed=1)  # doctest: +SKIP
    >>> result.summary(reference="line")  # doctest: +SKIP
    """
    named = options.named(models)
    log_model_prior(list(named), model_prior)
    settings = options.Settings(draws, chains, tolerance, cores, executor, progressbar)
    declared = (potentials, explains, normalized, transformed)
    return ModelAverage.from_evidences(
        _evidences(named, declared, settings, random_seed), model_prior
    )


def sample_evidence(
    model: Any = None,
    *,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    explains: Mapping[str, Any] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Transformed | None = None,
    cores: int | None = None,
    executor: Executor | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Evidence:
    """Estimate the evidence of one model, by default that of the enclosing `with` block.

    The options are those of `fit`, but `transformed` is this model's transform itself. A failed
    check does not raise: see the result's `reliable` and `problems`.
    """
    model = pm.modelcontext(model)
    settings = options.Settings(draws, chains, tolerance, cores, executor, progressbar)
    name = getattr(model, "name", "") or "model"
    declared = (potentials, explains, normalized, {name: transformed})
    return _evidences({name: model}, declared, settings, random_seed)[name]


def _evidences(
    models: Mapping[str, Any], declared: tuple[Any, ...], settings: options.Settings, seed: Seed
) -> dict[str, Evidence]:
    finished = {name: model for name, model in models.items() if isinstance(model, Evidence)}
    snapshots = {}
    for name in (name for name in models if name not in finished):
        try:
            snapshots[name] = Snapshot.of(models[name])
        except TypeError as error:
            raise TypeError(f"Model {name!r}: {error}") from None
    declarations = options.declarations(snapshots, models, *declared)
    entropy = np.random.default_rng(seed).integers(2**63)
    streams = dict(zip(models, np.random.default_rng(entropy).spawn(len(models))))

    with (
        execution.workers(settings.cores) as context,
        execution.progress(len(snapshots), shown=settings.progressbar) as report,
    ):
        try:
            problems = {}
            for name, snapshot in snapshots.items():
                with _blaming(name, finished):
                    problems[name] = prepare(
                        snapshot, declarations[name], settings.tolerance, streams[name], context
                    )
            _check_same_data(models, problems, finished)
            jobs = {name: _job(problems[name], settings, streams[name]) for name in problems}
            if settings.executor is None:
                results = execution.run_here(jobs, context, report)
            else:
                results = execution.run_on(settings.executor, jobs, settings.cores, report)
            with closing(results):
                for name, result in results:
                    with _blaming(name, finished):
                        finished[name] = record(
                            problems[name], result(), settings.chains, streams[name]
                        )
        except KeyboardInterrupt:
            raise Interrupted(finished) from None
    return {name: finished[name] for name in models}


def _job(problem: Problem, settings: options.Settings, rng: np.random.Generator) -> execution.Job:
    # The error of the prior's mass takes its share of the tolerance.
    spent = min(problem.mass.mcse, settings.tolerance / 2) if problem.mass else 0.0
    tolerance = np.sqrt(settings.tolerance**2 - spent**2)
    return partial(
        estimate, problem.target, settings.draws * settings.chains, tolerance, *rng.spawn(1)
    )


def _check_same_data(
    names: Collection[str], problems: Mapping[str, Problem], finished: Mapping[str, Evidence]
) -> None:
    if len(names) == 1:
        return
    data = {
        name: (group_of(fit, "observed_data"), group_of(fit, "point_mass"))
        for name, fit in finished.items()
    }
    for name, problem in problems.items():
        for potential, role in problem.declared.potentials.items():
            own = any(p.name == potential for p in problem.model.potentials)
            if own and role == "likelihood" and potential not in problem.observations:
                raise EvidenceError(
                    f"Model {name!r}: say which data the Potential {potential!r} explains, with "
                    f"explains={{{potential!r}: values}}, so that the models can be compared.",
                    finished,
                )
        data[name] = data_groups(problem)
    match_observations({name: data[name] for name in names})


@contextmanager
def _blaming(name: str, finished: Mapping[str, Evidence]) -> Iterator[None]:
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
