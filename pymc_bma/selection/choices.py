"""Average over the PyMC models that a function builds from a set of choices."""

import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

import numpy as np
import xarray as xr

from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import FilePath
from pymc_bma.fitting import fit
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.options import check_counts
from pymc_bma.result import ModelAverage
from pymc_bma.selection.space import options
from pymc_bma.selection.space.cached_kernel import cached_kernel
from pymc_bma.selection.space.correction import with_errors
from pymc_bma.selection.space.posterior import enumerate_space
from pymc_bma.selection.space.result import SpaceAverage
from pymc_bma.selection.space.search import SearchSize, search_space
from pymc_bma.selection.space.space import ModelPrior, Space, find_term, make_space
from pymc_bma.weights.gate import check_reliable
from pymc_bma.weights.prior import PerModel

type Builder = Callable[[tuple[str, ...]], Any]


@dataclass(frozen=True, eq=False, repr=False)
class ChoiceAverage(SpaceAverage):
    """Models built from subsets of some choices. `fit_choices` makes one.

    Attributes
    ----------
    evidences
        The listed models' fits, by name.
    """

    evidences: Mapping[str, Evidence]

    @cached_property
    def _listed(self) -> ModelAverage:
        members = self.posterior.members
        fits = {name: self.evidences[name] for name in map(self.space.name, members)}
        log_prior = self.space.log_prior(members)
        return ModelAverage.from_evidences(fits, np.exp(log_prior - log_prior.max()))

    @property
    def mixture(self) -> ModelAverage:
        """The listed models, with the weights by which they stand for the whole space.

        After a search that lists only some models, it is good for averages, but its priors and
        Bayes factors are not those of the space.
        """
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.posterior.share)
        return replace(self._listed, log_weights=log_weights, saved_average=self.saved_average)

    def _as_model_average(self) -> ModelAverage:
        if len(self.evidences) < self.space.count:
            raise TypeError(
                f"This needs every model, and the search listed {len(self.evidences):,} of "
                f"{display.count(self.space.count)}. Fit with method='enumerate'. For quantities, "
                "coefficients and predictions, `result.mixture` stands for the whole space."
            )
        return self._listed

    @property
    def fits(self) -> Mapping[str, xr.DataTree]:
        """Each listed model's own DataTree."""
        return self.mixture.fits

    def with_weights(self, weights: PerModel, *, kind: str | None = None) -> ModelAverage:
        """As `ModelAverage.with_weights`, if every model is listed."""
        return self._as_model_average().with_weights(weights, kind=kind)

    def average(self, *args: Any, **kwargs: Any) -> xr.DataTree:
        """As `ModelAverage.average`, over the whole space."""
        return self.mixture.average(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> xr.DataTree:
        """As `ModelAverage.predict`, over the whole space."""
        return self.mixture.predict(*args, **kwargs)

    def save(self, path: FilePath, *, random_seed: Seed = None) -> None:
        """Write the result, its fits and one average to a netCDF file, atomically."""
        from pymc_bma.selection.saving import save_choices  # It imports this class.

        save_choices(path, self, self.average(random_seed=random_seed))


def fit_choices(
    build: Builder,
    choices: Sequence[str],
    *,
    needs: Mapping[str, str | Iterable[str]] | None = None,
    model_prior: ModelPrior = "beta-binomial",
    always: str | Iterable[str] = (),
    max_size: int | None = None,
    method: Literal["auto", "enumerate", "search"] = "auto",
    tolerance: float | None = None,
    max_fits: int = 1024,
    fit_options: Mapping[str, Any] | None = None,
    random_seed: Seed = None,
) -> ChoiceAverage:
    """Average the models that `build` makes from all subsets of `choices`.

    Parameters
    ----------
    build
        Takes the tuple of the choices that are on, and returns a model as `fit` takes it.
    needs
        Maps a choice to the others that it cannot go without.
    model_prior, always, max_size
        As in `fit_subsets`.
    method
        "auto" fits every model if there are at most 256, and otherwise searches.
    tolerance
        The Monte Carlo standard error wanted of every inclusion probability; 0.01 by default.
    max_fits
        A search that needs more models than this stops with an error.
    fit_options
        Passed to `fit`, as in `{"draws": 500}`.
    """
    if not callable(build):
        raise TypeError(f"build must be a function of the chosen names, not {build!r}.")
    check_counts(max_fits=max_fits)
    tolerance, rng = options.resolve_tolerance(tolerance, 0.01), np.random.default_rng(random_seed)
    space = make_space(*_arrange(choices, needs or {}), model_prior, always, max_size)
    whole = options.enumerates(space, method, 256, max_fits)
    fitted: dict[str, Evidence] = {}

    def fit_new(members: np.ndarray) -> np.ndarray:
        if len(fitted) + len(members) > max_fits:
            raise ValueError(
                f"The search needs more than max_fits={max_fits} models. Raise that, or narrow "
                "the space with always, max_size or a sparser model_prior."
            )
        models = {space.name(member): build(chosen(space, member)) for member in members}
        # An earlier fit goes along, so that a model of other data is refused at once.
        first = {name: fitted[name] for name in list(fitted)[:1]}
        settings = {"progressbar": whole, **_options_for(models, space, fit_options or {})}
        result = fit(first | models, random_seed=int(rng.integers(2**63)), **settings)
        fitted.update(result.evidences)
        return np.array([fitted[name].log_evidence for name in models])

    if whole:
        posterior = enumerate_space(space, fit_new, rng.spawn(1)[0], 1)
    else:
        kernel = cached_kernel(space, lambda member: fit_new(member[None])[0])
        posterior = search_space(
            space, kernel, SearchSize(16, 1, tempered=False), 0.8 * tolerance, rng, 1
        )
    check_reliable(fitted, space.log_prior(np.array([space.member(name) for name in fitted])))
    listed = {name: fitted[name] for name in map(space.name, posterior.members)}
    posterior = with_errors(space, posterior, np.array([one.mcse for one in listed.values()]))
    result = ChoiceAverage(space, posterior.checked(tolerance), listed)
    for problem in result.problems:
        warnings.warn(f"The result is unreliable: {problem}.", stacklevel=2)
    return result


def chosen(space: Space, member: np.ndarray) -> tuple[str, ...]:
    """What a builder is given for a model."""
    return tuple(term for term, flag in zip(space.terms, member) if flag)


def among(space: Space, values: Any, option: str, models: Container[str]) -> dict[str, Any]:
    """An option by model name, for just these models: a search meets only part of its space."""
    if not isinstance(values, Mapping | None):
        raise TypeError(f"{option} must map the names of models, such as 'a + b', to a value each.")
    named = {space.name(space.member(name)): value for name, value in (values or {}).items()}
    return {name: value for name, value in named.items() if name in models}


def _options_for(
    models: Mapping[str, Any], space: Space, given: Mapping[str, Any]
) -> dict[str, Any]:
    """`fit` refuses names that it does not meet, and these are only some of the models."""
    own = dict(given)
    for option in {"transformed", "guide"}.intersection(own):
        own[option] = among(space, own[option], option, models)
    if isinstance(own.get("potentials"), Mapping):
        new = [Snapshot.of(model) for model in models.values() if not isinstance(model, Evidence)]
        held = {potential.name for model in new for potential in model.potentials}
        own["potentials"] = {name: role for name, role in own["potentials"].items() if name in held}
    return own


def _arrange(
    choices: Sequence[str], needs: Mapping[str, str | Iterable[str]]
) -> tuple[list[str], np.ndarray]:
    """The choices, each after those it needs, and the matrix of who needs whom."""
    names = [] if isinstance(choices, str | Mapping) else list(choices)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(f"choices must be a list of names, not {choices!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"choices has repeated names: {names}.")
    parents: dict[str, list[str]] = {name: [] for name in names}
    for child, wanted in needs.items():
        listed = [wanted] if isinstance(wanted, str) else wanted
        parents[names[find_term(names, child)]] = [names[find_term(names, one)] for one in listed]
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(names, ()))
    for child, wanted in parents.items():
        sorter.add(child, *wanted)
    try:
        order = list(sorter.static_order())
    except CycleError as error:
        raise ValueError(f"The choices {error.args[1]} need each other. Make them one.") from None
    return order, np.array([[other in parents[name] for other in order] for name in order])
