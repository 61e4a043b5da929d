"""Average models that cover different observations."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_bma import options
from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.pointwise import mix_pointwise
from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.draws import group_of
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import Archive, FilePath, pack_evidences, unpack_evidences, write_archive
from pymc_bma.fitting import measure_models
from pymc_bma.loading import Scales, attach_models
from pymc_bma.mixing.coverage import (
    Domains,
    all_rows,
    as_labels,
    check_shared_values,
    covering,
    united,
)
from pymc_bma.model.observations import read_data
from pymc_bma.result import Lookup, ModelAverage
from pymc_bma.stacking.refitting import Refitter, check_separable
from pymc_bma.stacking.rows import pack_frame, unpack_frame
from pymc_bma.weights.domains import Part, corrected_weights, find_cells, needed_parts
from pymc_bma.weights.prior import PerModel, log_model_prior
from pymc_bma.weights.probabilities import over_models

KIND = "domain-corrected evidence"


@dataclass(frozen=True, eq=False, repr=False)
class DomainAverage(display.Shown):
    """Models on different domains, with their weights. `fit_domains` makes one.

    Attributes
    ----------
    evidences
        Each model's fit to its own observations.
    domains
        The labels of the models that do not cover everything.
    rows
        The labels of all observations.
    columns
        Each model's `prior`, `log_supplied`, `log_weight` and `weight_mcse`.
    """

    evidences: Mapping[str, Evidence]
    domains: Domains
    rows: pd.Index
    columns: Mapping[str, Sequence[float]]

    @property
    def weights(self) -> xr.DataArray:
        """The weights over `model`, before they are renormalised at a point."""
        weights = over_models(list(self.evidences), np.exp(self.columns["log_weight"]), "weight")
        return weights.assign_attrs(weight_kind=KIND)

    def summary(self) -> pd.DataFrame:
        """One row per model. `log_supplied` is the others' log density for the data it lacks."""
        columns = {
            "observations": covering(self.evidences, self.domains, self.rows).sum(axis=1),
            "log_evidence": [fit.log_evidence for fit in self.evidences.values()],
            "log_evidence_mcse": [fit.mcse for fit in self.evidences.values()],
            "log_supplied": self.columns["log_supplied"],
            "prior": self.columns["prior"],
            "weight": self.weights.values,
            "weight_mcse": self.columns["weight_mcse"],
        }
        return pd.DataFrame(columns, pd.Index(list(self.evidences), name="model"))

    def weights_at(self, labels: Iterable[Any]) -> xr.DataArray:
        """The weights at each label, renormalised over the models that cover it."""
        index = as_labels(labels, "labels")
        covered = covering(self.evidences, self.domains, index).T
        logs = np.where(covered, self.columns["log_weight"], -np.inf)
        if len(bare := index[np.isneginf(logs).all(axis=1)]):
            raise ValueError(
                f"No model with any weight covers {len(bare)} of the points, such as "
                f"{bare[:3].tolist()}. A domain lists the labels to predict too."
            )
        coords = [(self.rows.name, index.to_numpy()), ("model", list(self.evidences))]
        return xr.DataArray(
            softmax(logs, axis=1), coords, name="weight", attrs={"weight_kind": KIND}
        )

    def average(self, *, random_seed: Seed = None) -> xr.DataTree:
        """The pointwise `posterior_predictive` at all observations."""
        rng, pieces, covered = np.random.default_rng(random_seed), {}, self._covered(self.rows)
        for model, mask in covered.items():
            tree = self._alone(model).average(random_seed=rng)
            if "posterior_predictive" not in tree:
                raise ValueError(f"Model {model!r} cannot simulate its observed variables.")
            pieces[model] = tree["posterior_predictive"].dataset.sel(
                {self.rows.name: self.rows[mask]}
            )
        weights = self.weights_at(self.rows)
        return mix_pointwise("posterior_predictive", pieces, weights, self._data(), rng, covered)

    def predict(
        self,
        data: Any,
        *,
        coords: Mapping[str, Sequence[Any]] | None = None,
        var_names: str | Iterable[str] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """Pointwise `predictions`. Each model sees only the rows that it covers.

        The options are those of `ModelAverage.predict`. The rows' labels come from `coords`, or
        from a frame's index if that is named after the dimension of the rows.
        """
        data, dim, coords = as_data(data), self.rows.name, dict(coords or {})
        if isinstance(data, pd.DataFrame) and data.index.name == dim:
            coords.setdefault(dim, data.index)
        if dim not in coords:
            raise ValueError(f"Label the new rows, with `coords={{{dim!r}: labels}}`.")
        labels = as_labels(coords[dim], f"coords[{dim!r}]").rename(dim)
        if not labels.is_unique or not len(labels):
            raise ValueError(f"The labels of {dim!r} must be unique, and there must be some.")
        weights, covered = self.weights_at(labels), self._covered(labels)
        inputs = {model: group_of(fit, "constant_data") for model, fit in self.evidences.items()}
        known = {name for group in inputs.values() for name in group}
        if isinstance(data, Mapping) and (unknown := set(data) - known):
            raise ValueError(f"No model has the inputs {sorted(unknown, key=str)}.")
        trees, rng = {}, np.random.default_rng(random_seed)
        for model, mask in covered.items():
            own = _own_rows(data, inputs[model], mask, self.evidences[model], dim)
            trees[model] = self._alone(model).predict(
                own, coords={**coords, dim: labels[mask]}, var_names=var_names, random_seed=rng
            )
        key = "predictions_constant_data"
        new = united((tree[key].to_dataset() for tree in trees.values() if key in tree), labels)
        pieces = {model: tree["predictions"].to_dataset() for model, tree in trees.items()}
        return mix_pointwise(
            "predictions", pieces, weights, {key: new, **self._data()}, rng, covered
        )

    def save(self, path: FilePath) -> None:
        """Write the fits, the domains and the weights to a netCDF file, atomically."""
        trees = {
            f"domain_{i}": pack_frame(pd.DataFrame({"label": labels}))
            for i, labels in enumerate(self.domains.values())
        }
        header = {"domains": list(self.domains), "columns": self.columns}
        trees["fits"] = pack_evidences(self.evidences)
        write_archive(path, Archive("DomainAverage", header, trees))

    def _as_model_average(self) -> ModelAverage:
        raise TypeError(
            "This needs models of the same data, and those of `fit_domains` cover different "
            "observations. Use its `summary`, `average` and `predict`, or pass `fit` the models "
            "on the rows that they share."
        )

    def _alone(self, model: str) -> ModelAverage:
        return ModelAverage.from_evidences({model: self.evidences[model]})

    def _covered(self, labels: pd.Index) -> dict[str, np.ndarray]:
        masks = zip(self.evidences, covering(self.evidences, self.domains, labels))
        return {model: mask for model, mask in masks if mask.any()}

    def _data(self) -> dict[str, xr.Dataset]:
        return {
            key: united((group_of(fit, key) for fit in self.evidences.values()), self.rows)
            for key in ("observed_data", "constant_data")
        }

    def _display(self) -> list[display.Section]:
        table = self.summary().rename_axis(None)
        text = table[["observations"]].assign(
            prior=table["prior"].map(display.share),
            weight=list(map(display.with_error, table["weight"], table["weight_mcse"])),
        )
        return [(f"DomainAverage of {len(self.rows)} observations, with {KIND} weights", text, [])]


def _own_rows(data: Any, inputs: xr.Dataset, mask: np.ndarray, fit: Evidence, dim: str) -> Any:
    """The new data that one model takes, at the rows that it covers."""

    def cut(name: str, values: Any) -> Any:
        if np.shape(values)[:1] != mask.shape:
            raise ValueError(f"{name} must have a row for each of the {len(mask)} labels.")
        return values[mask]

    if isinstance(data, pd.DataFrame):
        return cut("The frame", data)
    fitted = group_of(fit, "observed_data").sizes[dim]
    return {
        name: cut(f"The input {name!r}", np.atleast_1d(values))
        if inputs[name].shape[:1] == (fitted,)
        else values
        for name, values in data.items()
        if name in inputs
    } or pd.DataFrame({dim: np.flatnonzero(mask)})


def fit_domains(
    models: Mapping[str, Any] | Iterable[Any],
    domains: Mapping[str, Iterable[Any]],
    *,
    model_prior: PerModel | None = None,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Mapping[str, Any] | None = None,
    cores: int | None = None,
    random_seed: Seed = None,
) -> DomainAverage:
    """Fit and weigh models that cover different observations. Other options are as in `fit`.

    Parameters
    ----------
    models
        PyMC models or their fits. Each observes the rows of its own domain, under shared labels.
    domains
        For each model that does not cover everything, the labels at which it is defined: those
        that are observed and those that are to be predicted.

    Examples
    --------
    >>> fit_domains({"drop": drop, "shell": shell}, {"shell": heavy_nuclei})  # doctest: +SKIP
    """
    named, rng = options.named(models), np.random.default_rng(random_seed)
    log_prior = log_model_prior(list(named), model_prior)
    settings = options.Settings(draws, chains, tolerance, cores, None, False)
    given = options.per_model(domains, named, "domains")
    declared = {m: as_labels(labels, f"The domain of {m!r}") for m, labels in given.items()}
    candidates = options.candidates(named, potentials, None, normalized, transformed, None)
    rows = all_rows({model: _observed(one) for model, one in candidates.items()}, declared)
    fits = {m: measure_models({m: one}, settings, rng)[m] for m, one in candidates.items()}
    check_shared_values(fits, rows.name)

    covers, cell = find_cells(covering(fits, declared, rows))
    refitter = Refitter.of(tolerance, cores, rng)

    def evidence_of(part: Part) -> tuple[float, float]:
        model, fit = list(fits.items())[part[0]]
        observed = group_of(fit, "observed_data")
        mask = ~np.isin(cell[rows.get_indexer(observed.get_index(rows.name))], list(part[1]))
        dropped = {str(name): mask for name in observed if mask.any()}
        if dropped:
            check_separable(fit, model, dropped)
        return refitter.without(fit, model, dropped)

    parts = {part: evidence_of(part) for part in needed_parts(covers)}
    columns = {"prior": np.exp(log_prior), **corrected_weights(covers, log_prior, parts)}
    return DomainAverage(Lookup(fits), declared, rows, {k: tuple(v) for k, v in columns.items()})


def _observed(one: options.Candidate | Evidence) -> xr.Dataset:
    if isinstance(one, Evidence):
        return group_of(one, "observed_data")
    return one.model.dataset(read_data(one.model, one.declared))


def read_domains(archive: Archive, models: Any, transformed: Scales) -> DomainAverage:
    """The result that `DomainAverage.save` wrote."""
    fits = unpack_evidences(archive.trees["fits"])
    if models is not None:
        fits = attach_models(fits, models, transformed)
    domains = {
        model: pd.Index(unpack_frame(archive.trees[f"domain_{i}"], ["label"])["label"])
        for i, model in enumerate(archive.header["domains"])
    }
    rows = all_rows({model: _observed(fit) for model, fit in fits.items()}, domains)
    return DomainAverage(Lookup(fits), domains, rows, archive.header["columns"])
