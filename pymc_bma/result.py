"""Fitted models with their weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.average import EVIDENCE, average_fits
from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.matching import Matching, match_observations
from pymc_bma.averaging.parameters import check_absent, mix_posterior
from pymc_bma.averaging.predict import predict_fits
from pymc_bma.averaging.slots import Seed, Slots, describe_weights
from pymc_bma.core import display
from pymc_bma.core.draws import as_names, group_of
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import Archive, FilePath, pack_evidences, unpack_evidences, write_archive
from pymc_bma.weights.gate import check_reliable
from pymc_bma.weights.prior import PerModel, check_names, log_model_prior, log_shares
from pymc_bma.weights.probabilities import log_posterior, over_models, probability_mcse


class Lookup(Mapping[str, Any]):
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


@dataclass(frozen=True, eq=False, repr=False)
class ModelAverage(display.Shown):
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
        result = cls(Lookup(evidences), log_prior, log_prior, "prior", _match(evidences))
        return result._weighed(log_prior)

    def _weighed(self, log_prior: np.ndarray) -> "ModelAverage":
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
        """Each model's own DataTree. Deterministics and log likelihood are computed on lookup."""
        return Lookup(self.evidences, attrgetter("idata"))

    @property
    def priors(self) -> pd.DataFrame:
        """The `prior` in force for each `model` and `parameter`, for the Bambi models."""
        rows = [(name, *one) for name, fit in self.evidences.items() for one in fit.priors.items()]
        table = pd.DataFrame(rows, columns=["model", "parameter", "prior"])
        return table.set_index(["model", "parameter"])

    def reference_model(self, reference: str | None = None) -> str:
        """The model that Bayes factors are against: by default, that of highest evidence."""
        if reference is None:
            return self.names[np.argmax(self.log_evidence)]
        check_names([reference], self.names, "reference")
        return reference

    def summary(self, reference: str | None = None) -> pd.DataFrame:
        """One unrounded row per model, in the order given.

        Bayes factors are against `reference`, by default the model of highest evidence. With
        weights that are not probabilities, `weight` replaces the last three columns.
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
        """The posterior probabilities under another model prior. Nothing is refitted."""
        return self._weighed(log_model_prior(self.names, model_prior))

    def with_weights(self, weights: PerModel, *, kind: str | None = None) -> "ModelAverage":
        """The same fits under other weights, which need not sum to one.

        `kind` names them; by default it is their attribute `weight_kind`, or "custom".
        """
        if kind == EVIDENCE:
            raise ValueError("Only `fit` and `with_prior` give weights of the kind 'evidence'.")
        kind = kind or getattr(weights, "attrs", {}).get("weight_kind", "custom")
        # Attributes survive arithmetic, so they cannot vouch that these are still probabilities.
        kind = "custom" if kind == EVIDENCE else str(kind)
        log_weights = log_shares(self.names, weights, "weights")
        return ModelAverage(self.evidences, self.log_prior, log_weights, kind, self.matching)

    def average(
        self,
        var_names: str | Iterable[str] | None = None,
        *,
        absent: Mapping[str, float] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The averaged fit, as ArviZ takes it.

        Parameters
        ----------
        var_names
            The variables of `posterior`. By default, the scalars that all models share and the
            arrays that they share with the same explicit labels.
        absent
            The value of a variable in the models, or at the labels, that lack it, as in
            `{"beta": 0}`. These variables are included too.
        random_seed
            Without one, a loaded result keeps the draws of its saved average.
        """
        names, values = as_names(var_names), check_absent(absent)
        if self.saved_average is None or random_seed is not None:
            rng = np.random.default_rng(random_seed)
            return average_fits(self.evidences, self.weights, self.matching, names, values, rng)
        tree = self.saved_average.copy(deep=True)
        if names is not None or values:
            slots = Slots.of_average(tree, self.names)
            tree["posterior"] = mix_posterior(self.evidences, self.matching, slots, names, values)
        return tree

    def predict(
        self,
        data: Mapping[str, Any] | pd.DataFrame | pd.Series,
        *,
        coords: Mapping[str, Sequence[Any]] | None = None,
        var_names: str | Iterable[str] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The averaged `predictions` at new inputs.

        Parameters
        ----------
        data
            New `pm.Data` values by name, or a data frame, which may have extra columns, or
            one row of a frame. An input that differs between models takes a mapping from model
            name to values.
        coords
            Labels for the dimensions that change.
        var_names
            Observed variables or deterministics. By default, the observed variables.
        """
        rng, names = np.random.default_rng(random_seed), as_names(var_names)
        return predict_fits(
            self.evidences, self.weights, self.matching, as_data(data), coords or {}, names, rng
        )

    def save(
        self, path: FilePath, *, average: xr.DataTree | None = None, random_seed: Seed = None
    ) -> None:
        """Write the evidences, the posteriors and one average to a netCDF file, atomically.

        Parameters
        ----------
        average
            The average to keep. By default, `self.average(random_seed=random_seed)`.
        """
        if average is None:
            average = self.average(random_seed=random_seed)
        elif not isinstance(average, xr.DataTree) or any(
            average.attrs.get(key) != value for key, value in describe_weights(self.weights).items()
        ):
            raise ValueError("average must come from this result's `average`, with its weights.")
        header = {
            "weight_kind": self.weight_kind,
            "log_prior": self.log_prior.tolist(),
            "log_weights": self.log_weights.tolist(),
        }
        trees = {"fits": pack_evidences(self.evidences), "average": average}
        write_archive(path, Archive("ModelAverage", header, trees))

    @classmethod
    def from_archive(cls, archive: Archive) -> "ModelAverage":
        """The result that `save` wrote, without its models."""
        evidences, header = unpack_evidences(archive.trees["fits"]), archive.header
        average = archive.trees["average"]
        average.name = None
        logs = np.array(header["log_prior"]), np.array(header["log_weights"])
        return cls(Lookup(evidences), *logs, header["weight_kind"], _match(evidences), average)

    def _display(self) -> list[display.Section]:
        table, notes = display.model_table(self.summary())
        notes.append(f"Bayes factors are against {self.reference_model()!r}.")
        for name, evidence in self.evidences.items():
            if not evidence.reliable:
                notes.append(f"Unreliable evidence for {name!r}: {'; '.join(evidence.problems)}.")
        for name in table.index:
            if priors := self.evidences[name].priors:
                notes.append(f"Priors of {name!r}: {'; '.join(map(' ~ '.join, priors.items()))}.")
        count = f"{len(self.names)} model{'s' * (len(self.names) > 1)}"
        return [(f"ModelAverage of {count}, with {self.weight_kind} weights", table, notes)]


def alone(result: ModelAverage, model: str) -> ModelAverage:
    """The result with all the weight on one model."""
    return result.with_weights([name == model for name in result.names])


def as_model_average(result: Any) -> ModelAverage:
    """For functions that read every model's fit. Other results convert, or say why they cannot."""
    if isinstance(result, ModelAverage):
        return result
    if not hasattr(type(result), "_as_model_average"):
        raise TypeError(f"Expected a result of `fit`, not {type(result).__name__}.")
    return result._as_model_average()
