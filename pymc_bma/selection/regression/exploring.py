"""The posterior over the subsets of a design, by the method that suits its likelihood.

| likelihood | without group terms          | with group terms, or ANOVA priors       |
|------------|------------------------------|-----------------------------------------|
| Gaussian   | closed form                  | importance sampling of a few variances  |
| any other  | a Laplace screen, then SMC   | `fit`, on a PyMC model for each subset  |
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pymc_bma import execution
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.engine.context import Context
from pymc_bma.fitting import fit
from pymc_bma.options import Settings
from pymc_bma.selection.regression.design import check_design
from pymc_bma.selection.regression.families import Family
from pymc_bma.selection.regression.families.continuous import Gaussian
from pymc_bma.selection.regression.gaussian import GaussianModels
from pymc_bma.selection.regression.gibbs import SWEEP_FLOOR
from pymc_bma.selection.regression.glm import Glm
from pymc_bma.selection.regression.grouped import build_grouped, grouped_draws
from pymc_bma.selection.regression.least_squares import QR_FLOOR
from pymc_bma.selection.regression.mixed.models import MixedModels
from pymc_bma.selection.regression.sampled import (
    SampledModels,
    Samples,
    fit_glm,
    glm_of,
    one_row_each,
)
from pymc_bma.selection.space.cached_kernel import SEARCH_SHARE, cached_kernel, explore_by_fitting
from pymc_bma.selection.space.correction import choose, correct
from pymc_bma.selection.space.posterior import SpacePosterior, enumerate_space
from pymc_bma.selection.space.search import SearchSize, search_space
from pymc_bma.selection.space.space import Space
from pymc_bma.weights.gate import check_reliable

BUDGETS = (256, 1024)  # Models to fit after a screen; the second if the first is not enough.
LEAST_DRAWS = 256  # Kept of each fitted model, however improbable.
MAX_FITS = 1024  # Of PyMC models, which take a second or more each.
SEARCH_RESIDUAL = 1e-12  # A search works on the normal equations, and cannot resolve less.


@dataclass(frozen=True, eq=False)
class Task:
    """What to explore. `tolerance` is that of an inclusion probability."""

    family: Family
    g: float | str
    space: Space
    whole: bool
    tolerance: float
    settings: Settings
    rng: np.random.Generator


class Method(NamedTuple):
    """How to explore; the default tolerance; and the most models enumerated unasked, and at all."""

    explore: Callable[[Task], tuple[Any, SpacePosterior]]
    tolerance: float
    quick: int
    limit: int


def method_for(family: Family, g: float | str) -> Method:
    """See the table above."""
    if isinstance(family, Gaussian):
        if family.design.groups or g == "anova":
            return Method(_explore_mixed, 0.01, 2**13, 2**17)
        return Method(_explore_exact, 0.003, 2**21, 2**30)
    if isinstance(g, str):
        raise ValueError(f"g={g!r} is for the Gaussian family only. Give g a fixed value.")
    if family.design.groups:
        return Method(_explore_grouped, 0.01, 256, MAX_FITS)
    return Method(_explore_screened, 0.01, 2**15, 2**18)


def _checked(task: Task, floor: float) -> int:
    """Refuse a design whose models have no g-prior, and return the most columns under it."""
    design, space = task.family.design.under_g_prior(), task.space
    forced = space.forced[[space.terms.index(term) for term in design.terms]]
    optional = np.sort(design.widths[~forced])[::-1]
    widest = int(design.widths[forced].sum() + optional[: space.cap].sum())
    if design.terms:
        check_design(design, widest, forced, floor)
    return widest


def _explore_exact(task: Task) -> tuple[GaussianModels, SpacePosterior]:
    design, space = task.family.design, task.space
    models = GaussianModels(design, task.g, _checked(task, QR_FLOOR if task.whole else SWEEP_FLOOR))
    floor = QR_FLOOR if task.whole else SEARCH_RESIDUAL
    if isinstance(task.g, str) and models.least_residual < floor:
        raise EvidenceError(
            f"The predictors give {design.response!r} exactly, or nearly so, and then the "
            f"evidence under {task.g!r} has no limit. Remove the terms that define it, or fix g."
        )
    with execution.workers(task.settings.cores) as context:
        if task.whole:
            return models, enumerate_space(space, models.log_evidence, task.rng, context.spread)
        kernel, tolerance = models.kernel(space), task.tolerance
        return models, search_space(
            space, kernel, SearchSize(32, 12), tolerance, task.rng, context.spread
        )


def _explore_mixed(task: Task) -> tuple[MixedModels, SpacePosterior]:
    _checked(task, SWEEP_FLOOR)
    models = MixedModels(task.family.design, task.g, int(task.rng.integers(2**63)))
    # The Bayes factor of any two models then has an error safely below the tolerance.
    evidence = partial(models.evidence, tolerance=task.settings.tolerance / 2)
    # Threads only contend for the interpreter while the arrays are small.
    total = task.space.count if task.whole else None
    with _running(task.settings, total, threaded=models.is_large) as run:
        return models, explore_by_fitting(
            task.space, partial(run, evidence), task.whole, task.tolerance, task.rng
        )


def _explore_screened(task: Task) -> tuple[SampledModels, SpacePosterior]:
    _checked(task, QR_FLOOR)
    family, g, space, rng = task.family, float(task.g), task.space, task.rng
    tolerance, size = task.tolerance, task.settings.draws * task.settings.chains

    def approximate(member: np.ndarray) -> float:
        glm = Glm.of(family, g, member)
        return glm.laplace().log_evidence if glm else -np.inf

    def fit_one(job: tuple[np.ndarray, float, np.random.Generator]) -> tuple[np.ndarray, Evidence]:
        member, share, rng = job
        # A model's error counts in proportion to its share, so most can be rough.
        allowed = np.clip(tolerance / 2 / np.sqrt(max(share, 1e-12)), tolerance, 3 * tolerance)
        return fit_glm(family, g, member, _draws_for(share, size), allowed, rng)

    kernel = cached_kernel(space, approximate)
    with execution.ONE_BLAS_THREAD:  # Rounding must not depend on the number of cores.
        if task.whole:
            screen = enumerate_space(space, kernel.log_evidence, rng)
        else:
            screen = search_space(space, kernel, SearchSize(16, 4), SEARCH_SHARE * tolerance, rng)
    for budget in BUDGETS:
        chosen, chance = choose(screen, budget, rng)
        members = screen.members[chosen]
        jobs = zip(members, (screen.share / chance)[chosen], rng.spawn(len(chosen)))
        with _running(task.settings, len(chosen)) as run:
            values, evidences = zip(*run(fit_one, jobs))
        named = dict(zip(map(space.name, members), evidences))
        check_reliable(named, space.log_prior(members) - np.log(chance[chosen]))
        log_evidence, mcse = np.transpose([(e.log_evidence, e.mcse) for e in evidences])
        posterior = correct(space, screen, chosen, chance, log_evidence, mcse)
        if posterior.inclusion_mcse.max() <= tolerance or (chance == 1).all():
            break
    posterior = replace(posterior, method=f"{screen.method} and {len(chosen)} SMC evidences")
    return SampledModels(family, g, Samples.of(members, list(values))), posterior.checked(tolerance)


def _explore_grouped(task: Task) -> tuple[SampledModels, SpacePosterior]:
    _checked(task, QR_FLOOR)
    family, g, space, rng = one_row_each(task.family), float(task.g), task.space, task.rng
    options: dict[str, Any] = vars(task.settings) | {
        "progressbar": task.settings.progressbar and task.whole
    }
    fits: dict[str, Evidence] = {}

    def fit_new(members: np.ndarray) -> list[tuple[float, float]]:
        if len(fits) + len(members) > MAX_FITS:
            raise ValueError(
                f"The search needs more than {MAX_FITS} models, each a full fit. Narrow the space "
                "with always, max_size or a sparser model_prior."
            )
        glms = {space.name(member): (Glm.of(family, g, member), member) for member in members}
        if models := {
            name: build_grouped(glm, member) for name, (glm, member) in glms.items() if glm
        }:
            fits.update(fit(models, random_seed=int(rng.integers(2**63)), **options).evidences)
        return [(fits[n].log_evidence, fits[n].mcse) if n in fits else (-np.inf, 0) for n in glms]

    posterior = explore_by_fitting(space, fit_new, task.whole, task.tolerance, rng)
    check_reliable(fits, space.log_prior(np.array([space.member(name) for name in fits])))
    size, values = task.settings.draws * task.settings.chains, []
    for member, share in zip(posterior.members, posterior.share):
        kept = rng.permutation(size)[: _draws_for(share, size)]
        values.append(grouped_draws(glm_of(family, g, member), fits[space.name(member)], kept))
    return SampledModels(task.family, g, Samples.of(posterior.members, values)), posterior


def _draws_for(share: float, size: int) -> int:
    """Twice what an average of `size` draws takes from a model."""
    return int(np.clip(2 * share * size, min(LEAST_DRAWS, size), size))


@contextmanager
def _running(
    settings: Settings, total: float | None, *, threaded: bool = True
) -> Iterator[Callable[..., list[Any]]]:
    """A `map` with one job for each model, on the threads or the executor, with a progress bar."""
    done = 0

    def run(function: Callable[[Any], Any], jobs: Iterable[Any]) -> list[Any]:
        nonlocal done
        if settings.executor is None:
            results = context.spread(function, jobs)
        else:
            results = settings.executor.map(
                partial(_run_pickled, cloudpickle.dumps(function)), list(jobs)
            )
        finished = []
        for result in results:
            finished.append(result)
            report("Fitting", done := done + 1)
        return finished

    with (
        execution.workers(settings.cores) if threaded else nullcontext(Context()) as context,
        execution.progress(
            None if total is None else int(total), shown=settings.progressbar
        ) as report,
    ):
        yield run


def _run_pickled(function: bytes, job: Any) -> Any:
    with execution.ONE_BLAS_THREAD:
        return cloudpickle.loads(function)(job)
