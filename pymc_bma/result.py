"""Fitted models with their weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging import recipe
from pymc_bma.averaging.average import EVIDENCE, average_fits
from pymc_bma.averaging.label_switching import LEAST_WEIGHT, switching_notes
from pymc_bma.averaging.matching import Matching, match_observations
from pymc_bma.averaging.meanings import unmerged_notes
from pymc_bma.averaging.parameters import Absent, mix_posterior
from pymc_bma.averaging.predict import predict_fits
from pymc_bma.averaging.slots import Slots
from pymc_bma.core import display
from pymc_bma.core.advice import with_advice
from pymc_bma.core.draws import group_of
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.request import Request
from pymc_bma.core.storage import Archive, pack_evidences, unpack_evidences
from pymc_bma.interface import Result, Supplied
from pymc_bma.model.shared_priors import unequal_prior_notes
from pymc_bma.weights.prior import PerModel, check_names, log_model_prior, log_shares
from pymc_bma.weights.probabilities import log_posterior, over_models, probability_mcse
from pymc_bma.weights.reliability import check_reliable


class ByModel(Mapping[str, Any]):
    """A read-only mapping by model name, whose values may be computed on lookup."""

    def __init__(self, items: Mapping[str, Any], read: Callable[[Any], Any] | None = None) -> None:
        self._items, self._read = dict(items), read

    def __getitem__(self, name: str) -> Any:
        if name not in self._items:
            raise KeyError(f"There is no model {name!r}. The models are {list(self)}.")
        return self._read(self._items[name]) if self._read else self._items[name]

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<mapping of models {list(self)}>"


def _match(evidences: Mapping[str, Evidence]) -> Matching:
    data = {
        name: (group_of(fit, "observed_data"), group_of(fit, "point_mass"))
        for name, fit in evidences.items()
    }
    try:
        return match_observations(data)
    except EvidenceError as error:
        raise EvidenceError(str(error), evidences) from None


def _check_comparable(evidences: Mapping[str, Evidence]) -> None:
    improper = [name for name, fit in evidences.items() if fit.stored.attrs.get("improper_prior")]
    if 0 < len(improper) < len(evidences):
        raise EvidenceError(
            f"The models {improper[:5]} of `fit_subsets` share an improper prior, whose arbitrary "
            "constant cancels only among themselves. To compare them with other models, write "
            "them in PyMC or Bambi with proper priors.",
            evidences,
        )


@runtime_checkable
class Weighted(Protocol):
    """A result with one weight for each model. One that is not says why in `Result._limit`."""

    @property
    def weights(self) -> xr.DataArray: ...

    def with_prior(self, model_prior: Any) -> "Weighted": ...


@runtime_checkable
class SameData(Weighted, Protocol):
    """A result whose models all explain the same data, and so have one averaged posterior."""

    def _as_model_average(self) -> "ModelAverage":
        """Every model's own fit."""

    def _as_mixture(self, rng: np.random.Generator) -> "ModelAverage":
        """Fits whose mixture is the averaged posterior.

        They need not be the result's models, so their priors and Bayes factors mean nothing.
        """
        return self._as_model_average()

    def _leading_models(self, count: int, rng: np.random.Generator) -> "ModelAverage":
        """The fits of all the models or, of a large space, of the `count` most probable."""
        return self._as_model_average()


@dataclass(frozen=True, eq=False, repr=False)
class ModelAverage(Result, SameData):
    """Models fitted to the same data, with a weight for each. `fit` makes one.

    Attributes
    ----------
    evidences
        Each model's `Evidence`, by name.
    weight_kind
        "evidence" if the weights are posterior model probabilities; otherwise what they are.
    log_prior, log_weights
        Normalised, in the order of `evidences`.
    matching
        How the models' observed variables correspond.
    saved_average
        The average that was in the file, for a result that was loaded.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as null:
    ...     y = pm.Normal("y", 0, observed=[0.2, 0.4, 0.6])
    >>> with pm.Model() as effect:
    ...     y = pm.Normal("y", pm.Normal("mean"), observed=[0.2, 0.4, 0.6])
    >>> result = bma.fit({"null": null, "effect": effect}, random_seed=1, progressbar=False)
    >>> result.with_prior({"null": 1, "effect": 4}).summary()["probability"].round(1).tolist()
    [0.3, 0.7]
    >>> result.with_weights([1, 3]).weights.values
    array([0.25, 0.75])
    """

    evidences: Mapping[str, Evidence]
    log_prior: np.ndarray
    log_weights: np.ndarray
    weight_kind: str
    matching: Matching
    saved_average: xr.DataTree | None = None

    def __post_init__(self) -> None:
        self.log_prior.flags.writeable = self.log_weights.flags.writeable = False

    @classmethod
    def from_evidences(
        cls, evidences: Mapping[str, Evidence], model_prior: PerModel | None = None
    ) -> "ModelAverage":
        """Weigh finished fits by their posterior probabilities.

        Parameters
        ----------
        evidences
            The fits, by name.
        model_prior
            As in `fit`.

        Returns
        -------
        ModelAverage
            As `fit` returns it.

        Raises
        ------
        EvidenceError
            If they explain different data, or an unreliable one could change the probabilities.
        """
        for name, evidence in evidences.items():
            if not isinstance(name, str) or not isinstance(evidence, Evidence):
                raise TypeError(
                    f"evidences must map strings to Evidence, not {name!r} to "
                    f"{type(evidence).__name__}."
                )
        log_prior = log_model_prior(list(evidences), model_prior)
        result = cls(ByModel(evidences), log_prior, log_prior, "prior", _match(evidences))
        return result._weighed(log_prior)

    def _weighed(self, log_prior: np.ndarray) -> "ModelAverage":
        _check_comparable(self.evidences)
        check_reliable(self.evidences, log_prior)
        log_weights = log_posterior(self.names, self.log_evidence, log_prior)
        return ModelAverage(self.evidences, log_prior, log_weights, EVIDENCE, self.matching)

    @property
    def names(self) -> list[str]:
        """The models' names, in the order given."""
        return list(self.evidences)

    @property
    def log_evidence(self) -> np.ndarray:
        """The log evidences, in the order given."""
        return np.array([evidence.log_evidence for evidence in self.evidences.values()], float)

    @property
    def mcse(self) -> np.ndarray:
        """Their Monte Carlo standard errors."""
        return np.array([evidence.mcse for evidence in self.evidences.values()], float)

    @property
    def weights(self) -> xr.DataArray:
        """The weights over `model`. The attribute `weight_kind` says what they are."""
        name = "probability" if self.weight_kind == EVIDENCE else "weight"
        weights = over_models(self.names, np.exp(self.log_weights), name)
        return weights.assign_attrs(weight_kind=self.weight_kind)

    @property
    def fits(self) -> Mapping[str, xr.DataTree]:
        """Each model's own DataTree, made anew on each lookup: see `Evidence.idata`."""
        return ByModel(self.evidences, attrgetter("idata"))

    @property
    def priors(self) -> pd.DataFrame:
        """The `prior` in force for each `model` and `parameter`, for the Bambi models."""
        rows = [(name, *one) for name, fit in self.evidences.items() for one in fit.priors.items()]
        table = pd.DataFrame(rows, columns=["model", "parameter", "prior"])
        return table.set_index(["model", "parameter"])

    def reference_model(self, reference: str | None = None) -> str:
        """The model that Bayes factors are against.

        Parameters
        ----------
        reference
            A name to check. By default, the model of highest evidence is taken.

        Returns
        -------
        str
            Its name.
        """
        if reference is None:
            return self.names[np.argmax(self.log_evidence)]
        check_names([reference], self.names, "reference")
        return reference

    def summary(self, reference: str | None = None) -> pd.DataFrame:
        """One unrounded row per model, in the order given.

        Parameters
        ----------
        reference
            The model that Bayes factors are against; by default that of highest evidence.

        Returns
        -------
        pandas.DataFrame
            `log_evidence`, `log_evidence_mcse`, `log_bayes_factor`, `prior`, `probability` and
            `probability_mcse`. With weights that are not probabilities, `weight` replaces the
            last three.
        """
        baseline = self.evidences[self.reference_model(reference)].log_evidence
        weights = np.exp(self.log_weights)
        columns = {
            "log_evidence": self.log_evidence,
            "log_evidence_mcse": self.mcse,
            "log_bayes_factor": self.log_evidence - baseline,
        }
        if self.weight_kind == EVIDENCE:
            columns["prior"] = np.exp(self.log_prior)
            columns["probability"] = weights
            columns["probability_mcse"] = probability_mcse(weights, self.mcse)
        else:
            columns["weight"] = weights
        return pd.DataFrame(columns, index=pd.Index(self.names, name="model"))

    def with_prior(self, model_prior: PerModel | None) -> "ModelAverage":
        """The posterior probabilities under another model prior. Nothing is refitted.

        Parameters
        ----------
        model_prior
            By name or in order. It need not sum to one. None makes it equal.

        Returns
        -------
        ModelAverage
            The same fits.
        """
        return self._weighed(log_model_prior(self.names, model_prior))

    def with_weights(self, weights: PerModel, *, kind: str | None = None) -> "ModelAverage":
        """The same fits under other weights.

        Parameters
        ----------
        weights
            By name or in order. They need not sum to one.
        kind
            Their name; by default their attribute `weight_kind`, or "custom".

        Returns
        -------
        ModelAverage
            The same fits.
        """
        kind = kind_of(weights, kind)
        log_weights = log_shares(self.names, weights, "weights")
        return ModelAverage(self.evidences, self.log_prior, log_weights, kind, self.matching)

    def _average(
        self, var_names: Sequence[str] | None, absent: Absent, rng: np.random.Generator
    ) -> xr.DataTree:
        return average_fits(self.evidences, self.weights, self.matching, var_names, absent, rng)

    def _with_variables(
        self, saved: xr.DataTree, var_names: Sequence[str] | None, absent: Absent
    ) -> xr.DataTree:
        # `sample_stats` says which draws were used, so free variables need no model.
        slots = Slots.of_average(saved, self.names)
        saved["posterior"] = mix_posterior(
            self.evidences, self.weights, self.matching, slots, var_names, absent
        )
        return recipe.amended(saved, var_names, absent)

    def _predict(self, request: Request, rng: np.random.Generator) -> xr.DataTree:
        return predict_fits(self.evidences, self.weights, self.matching, request, rng)

    def _archive(self) -> Archive:
        header = {
            "weight_kind": self.weight_kind,
            "log_prior": self.log_prior.tolist(),
            "log_weights": self.log_weights.tolist(),
        }
        return Archive("ModelAverage", header, {"fits": pack_evidences(self.evidences)})

    @classmethod
    def _restore(cls, archive: Archive, supplied: Supplied) -> Self:
        fits, header = supplied.attach(unpack_evidences(archive.trees["fits"])), archive.header
        logs = np.array(header["log_prior"]), np.array(header["log_weights"])
        return cls(ByModel(fits), *logs, header["weight_kind"], _match(fits))

    def _as_model_average(self) -> "ModelAverage":
        return self

    def _display(self) -> list[display.Section]:
        table, notes = display.model_table(self.summary())
        notes.append(f"Bayes factors are against {self.reference_model()!r}.")
        notes += fit_notes(self.evidences)
        for name in table.index:
            if priors := self.evidences[name].priors:
                notes.append(f"Priors of {name!r}: {'; '.join(map(' ~ '.join, priors.items()))}.")
        notes += unmerged_notes(self.evidences)
        heavy = np.array(self.names, object)[self.weights.values >= LEAST_WEIGHT]
        notes += switching_notes({m: group_of(self.evidences[m], "posterior") for m in heavy})
        count = f"{len(self.names)} model{'s' * (len(self.names) > 1)}"
        title = f"ModelAverage of {count}, with {self.weight_kind} weights"
        return [("\n".join([*unequal_prior_notes(self.evidences), title]), table, notes)]


def fit_notes(evidences: Mapping[str, Evidence]) -> list[str]:
    """What a printed result says of unreliable fits, and of given draws that were not used."""
    notes = []
    for name, evidence in evidences.items():
        if not evidence.reliable:
            notes.append(f"Unreliable evidence for {name!r}: {with_advice(evidence.problems)}")
        if reason := evidence.resampled_because:
            notes.append(f"The draws given for {name!r} were replaced by new ones: {reason}.")
    return notes


def kind_of(weights: Any, kind: str | None, reserved: str = EVIDENCE) -> str:
    """The name of weights that a user gives. They cannot pass for those that a fit computes."""
    if kind in (EVIDENCE, reserved):
        raise ValueError(f"Only a fit and `with_prior` give weights of the kind {kind!r}.")
    kind = kind or getattr(weights, "attrs", {}).get("weight_kind", "custom")
    # Attributes survive arithmetic, so they cannot vouch that these are still probabilities.
    return "custom" if kind in (EVIDENCE, reserved) else str(kind)


def alone(result: ModelAverage, model: str) -> ModelAverage:
    """The result with all the weight on one model."""
    return result.with_weights([name == model for name in result.names])


def as_result(result: object) -> Result:
    """Refuse anything that is not a result."""
    if not isinstance(result, Result):
        raise TypeError(f"Expected a result, such as that of `fit`, not {type(result).__name__}.")
    return result


def as_weighted(result: object) -> Weighted:
    """Refuse a result whose weights vary by row."""
    if not isinstance(result, Weighted):
        raise _refusal(result, "one weight for each model")
    return result


def as_mixture(result: object, rng: np.random.Generator) -> ModelAverage:
    """`SameData._as_mixture`, or an error that says why the result lacks it."""
    if not isinstance(result, SameData):
        raise _refusal(result, "one posterior for all the rows")
    return result._as_mixture(rng)


def as_model_average(result: object) -> ModelAverage:
    """Every model's own fit, or an error that says why the result lacks them."""
    return _as_same_data(result)._as_model_average()


def leading_models(result: object, count: int, rng: np.random.Generator) -> ModelAverage:
    """Every model's own fit or, of a large space, those of the `count` most probable."""
    return _as_same_data(result)._leading_models(count, rng)


def _as_same_data(result: object) -> SameData:
    if not isinstance(result, SameData):
        raise _refusal(result, "every model's own fit to the same data")
    return result


def _refusal(result: object, need: str) -> TypeError:
    return TypeError(f"This needs {need}. {as_result(result)._limit}")
