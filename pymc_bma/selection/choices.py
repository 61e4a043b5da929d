"""Average over the PyMC models that a function builds from a set of choices."""

import warnings
from ast import literal_eval
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from inspect import signature
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from pymc_bma import execution
from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.errors import check_counts
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.request import Request
from pymc_bma.core.storage import Archive, pack_evidences, unpack_evidences
from pymc_bma.fitting import fit
from pymc_bma.interface import Supplied
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.result import ModelAverage, fit_notes
from pymc_bma.selection.space import options
from pymc_bma.selection.space.cached_kernel import explore_by_fitting
from pymc_bma.selection.space.posterior import SpacePosterior
from pymc_bma.selection.space.product import Options, ProductSpace
from pymc_bma.selection.space.records import POSTERIOR, pack, unpack
from pymc_bma.selection.space.result import SpaceAverage
from pymc_bma.selection.space.space import Space, SpacePrior, find_term, make_space
from pymc_bma.weights.reliability import check_reliable

type Builder = Callable[[Any], Any]


@dataclass(frozen=True, eq=False, repr=False)
class ChoiceAverage(SpaceAverage):
    """Models built from the combinations of some choices. `fit_choices` makes one.

    Attributes
    ----------
    evidences
        The listed models' fits, by name.
    literals
        For choices with options, the `repr` of each option, from which `load` restores it.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> def build(chosen):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("shift") if chosen else 0, observed=[2.1, 1.7, 2.4])
    ...     return model
    >>> list(bma.fit_choices(build, ["shift"], progressbar=False).evidences)
    ['shift', '1']
    """

    evidences: Mapping[str, Evidence]
    literals: tuple[str, ...] = ()

    @cached_property
    def _listed(self) -> ModelAverage:
        names = map(self.space.name, self.posterior.members)
        return self._weighted_average({name: self.evidences[name] for name in names})

    @property
    def mixture(self) -> ModelAverage:
        """The listed models, with the weights by which they stand for the whole space.

        After a search that lists only some models, it is good for averages, but its priors and
        Bayes factors are not those of the space.
        """
        with np.errstate(divide="ignore"):
            log_weights = np.log(self.posterior.share)
        return replace(self._listed, log_weights=log_weights, saved_average=self.saved_average)

    @property
    def fits(self) -> Mapping[str, xr.DataTree]:
        """Each listed model's own DataTree."""
        return self.mixture.fits

    @property
    def _notes(self) -> list[str]:
        return fit_notes(self.evidences)

    def _fit_of(self, position: int) -> Evidence:
        return self.evidences[self.space.name(self.posterior.members[position])]

    def _leading_models(self, count: int, rng: np.random.Generator) -> ModelAverage:
        return self._listed if self._lists_all else super()._leading_models(count, rng)

    def _as_mixture(self, rng: np.random.Generator) -> ModelAverage:
        return self._listed if self._lists_all else self.mixture

    def _as_model_average(self) -> ModelAverage:
        if not self._lists_all:
            raise TypeError(
                f"This needs every model, and the search listed {len(self.evidences):,} of "
                f"{display.count(self.space.count)}. Fit with method='enumerate'."
            )
        return self._listed

    def _average(
        self, var_names: Sequence[str] | None, absent: Mapping[str, Any], rng: np.random.Generator
    ) -> xr.DataTree:
        return self.mixture._average(var_names, absent, rng)

    def _with_variables(
        self, saved: xr.DataTree, var_names: Sequence[str] | None, absent: Mapping[str, Any]
    ) -> xr.DataTree:
        return self.mixture._with_variables(saved, var_names, absent)

    def _predict(self, request: Request, rng: np.random.Generator) -> xr.DataTree:
        return self.mixture._predict(request, rng)

    def _archive(self) -> Archive:
        header = {"options": self.literals} if self.literals else {}
        records = {"space": self.space, POSTERIOR: self.posterior}
        return pack("ChoiceAverage", records, header, fits=pack_evidences(self.evidences))

    @classmethod
    def _restore(cls, archive: Archive, supplied: Supplied) -> Self:
        literals = tuple(archive.header.get("options", ()))
        space = unpack(archive, "space", ProductSpace if literals else Space)
        fits = unpack_evidences(archive.trees["fits"])
        if supplied.models is not None:
            build, values = _builder_and_options(supplied.models, space, literals)
            built = {name: build(chosen(space, space.member(name), values)) for name in fits}
            transformed = among(space, supplied.transformed, "transformed", fits)
            fits = supplied.instead(built, transformed).attach(fits)
        return cls(space, unpack(archive, POSTERIOR, SpacePosterior), fits, literals)


def fit_choices(
    build: Builder,
    choices: Sequence[str] | Options,
    *,
    needs: Mapping[str, str | Iterable[str]] | None = None,
    model_prior: SpacePrior = "beta-binomial",
    always: str | Iterable[str] = (),
    max_size: int | None = None,
    method: Literal["auto", "enumerate", "search"] = "auto",
    tolerance: float | None = None,
    max_fits: int = 1024,
    fit_options: Mapping[str, Any] | None = None,
    random_seed: Seed = None,
    **other_options: Any,
) -> ChoiceAverage:
    """Average the models that `build` makes from all combinations of `choices`.

    Parameters
    ----------
    build
        Returns a model as `fit` takes it. It is given the tuple of the choices that are on or,
        for choices with options, a dict with one option for each.
    choices
        The names of choices that are on or off. Or a mapping from each choice to its options: a
        list, as in `{"link": ["logit", "probit"]}`, if they are equally probable, or else their
        prior weights, as in `{"bias": {None: 2, "small": 1, "large": 1}}`. Inclusion is then by
        option, and a model is named as in "link=logit + bias=None".
    needs
        Maps a choice that is on or off to the others that it cannot go without.
    model_prior, always, max_size
        As in `fit_subsets`, for choices that are on or off.
    method
        "auto" fits every model if there are at most 256, and otherwise searches.
    tolerance
        The Monte Carlo standard error wanted of every inclusion probability; 0.01 by default.
    max_fits
        A search that needs more models than this stops with an error.
    fit_options
        Options of `fit` as a mapping. Only here can its own `tolerance` be given.
    random_seed
        Gives the same numbers whatever `cores` and `executor` are.
    **other_options
        Any other option of `fit`, such as `draws`, `cores`, `executor` or `checkpoint`. Those
        that go by model take names such as "a + b".

    Returns
    -------
    ChoiceAverage

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> def build(chosen):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", pm.Normal("shift") if chosen else 0, observed=[2.1, 1.7, 2.4])
    ...     return model
    >>> bma.fit_choices(build, ["shift"], random_seed=1, progressbar=False).best_model
    'shift'
    >>> def build(chosen):
    ...     with pm.Model() as model:
    ...         pm.Normal("y", chosen["mean"], chosen["sd"], observed=[2.1, 1.7, 2.4])
    ...     return model
    >>> bma.fit_choices(build, {"mean": [0, 1, 2], "sd": [1, 3]}, progressbar=False).best_model
    'mean=2 + sd=1'
    """
    if not callable(build):
        raise TypeError(f"build must be a function of the chosen names, not {build!r}.")
    if twice := sorted(set(fit_options or {}) & set(other_options)):
        raise TypeError(f"{twice} are given both as keywords and in fit_options.")
    given = {**(fit_options or {}), **other_options}
    if unknown := sorted(set(given) - set(signature(fit).parameters)):
        raise TypeError(f"Neither fit_choices nor fit has the options {unknown}.")
    check_counts(max_fits=max_fits)
    tolerance = options.resolve_tolerance(tolerance, 0.01)
    rng = np.random.default_rng(execution.seed_for(given.get("checkpoint"), random_seed))
    if isinstance(choices, Mapping):
        if needs or always or max_size is not None or model_prior != "beta-binomial":
            raise ValueError(
                "needs, model_prior, always and max_size are for choices that are on or off. "
                "Give options their prior weights in choices, as in {'bias': {None: 2, 'PET': 1}}."
            )
        space: Space = ProductSpace.of(choices)
        values = [option for own in choices.values() for option in own]
    else:
        space = make_space(*_arrange(choices, needs or {}), model_prior, always, max_size)
        values = []
    whole = options.enumerates(space, method, 256, max_fits)  # A search would fit about as many.
    fitted: dict[str, Evidence] = {}

    def fit_new(members: np.ndarray) -> list[tuple[float, float]]:
        if len(fitted) + len(members) > max_fits:
            raise ValueError(
                f"The search needs more than max_fits={max_fits} models. Raise that, or narrow "
                "the space with always, max_size or a sparser model_prior."
            )
        models = {space.name(member): build(chosen(space, member, values)) for member in members}
        # An earlier fit goes along, so that a model of other data is refused at once.
        first = {name: fitted[name] for name in list(fitted)[:1]}
        settings = _options_for(models, space, given)
        settings["progressbar"] = whole and settings.get("progressbar", True)
        result = fit(first | models, random_seed=int(rng.integers(2**63)), **settings)
        fitted.update(result.evidences)
        report("Searching", len(fitted))
        return [(fitted[name].log_evidence, fitted[name].mcse) for name in models]

    with execution.progress(None, shown=not whole and given.get("progressbar", True)) as report:
        posterior = explore_by_fitting(space, fit_new, whole, tolerance, rng)
    check_reliable(fitted, space.log_prior(np.array([space.member(name) for name in fitted])))
    for problem in posterior.problems:
        warnings.warn(f"The result is unreliable: {problem}.", stacklevel=2)
    listed = {name: fitted[name] for name in map(space.name, posterior.members)}
    return ChoiceAverage(space, posterior, listed, tuple(map(repr, values)))


def _builder_and_options(
    given: Any, space: Space, literals: Sequence[str]
) -> tuple[Builder, list[Any]]:
    """The builder and the options' values, from what `load` was given and what the file holds."""
    match given:
        case (build, Mapping() as choices) if callable(build) and literals:
            if (terms := ProductSpace.of(choices).terms) != space.terms:
                raise ValueError(f"The saved options are {space.terms}, and not {terms}.")
            return build, [option for own in choices.values() for option in own]
        case build if callable(build):
            try:
                return build, list(map(literal_eval, literals))
            except (ValueError, SyntaxError):
                raise ValueError(
                    "Some options are not plain values, so the file could not hold them. Pass "
                    "models=(build, choices)."
                ) from None
    raise ValueError("For a result of fit_choices, models must be the function that builds them.")


def chosen(space: Space, member: np.ndarray, values: Sequence[Any]) -> Any:
    """What a builder is given for a model. `values` are those of a product's options."""
    if isinstance(space, ProductSpace):
        return space.chosen(member, values)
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
    """The options of `fit` for just these models, since `fit` refuses names that it lacks."""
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
    names = [] if isinstance(choices, str) else list(choices)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise TypeError(
            f"choices must be a list of names, or map names to options, not {choices!r}."
        )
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
