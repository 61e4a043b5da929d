"""Stacking with weights that vary with the inputs (Yao, Pirš, Vehtari and Gelman 2022)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from scipy.linalg import helmert
from scipy.special import softmax

from pymc_bma.averaging.inputs import as_data, merge_group
from pymc_bma.averaging.pointwise import mix_pointwise
from pymc_bma.averaging.slots import Seed, sample_array
from pymc_bma.core import display
from pymc_bma.core.draws import as_names, group_of
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.labels import layout_of, own_dims
from pymc_bma.core.storage import Archive, FilePath, pack_evidences, unpack_evidences, write_archive
from pymc_bma.fitting import sample_evidence
from pymc_bma.loading import Scales, attach_models
from pymc_bma.mixing.terms import Term, design
from pymc_bma.result import ModelAverage, alone, as_model_average
from pymc_bma.stacking import rows
from pymc_bma.stacking.loo import MAX_REFITS, leave_one_out, observables

KIND = "hierarchical stacking"
_SHAPE = (4, 250)
# Only the draws are used, so the evidence may be rough.
_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class HierarchicalStacking(display.Shown):
    """Weights as functions of the inputs. `hierarchical_stacking` makes one.

    Attributes
    ----------
    result
        The fitted models.
    var_name
        The observed variable to which the weights were fitted.
    inputs
        The weights' inputs at the observations.
    coefficients
        (draw, coefficient, model) posterior draws, which the terms' bases turn into logits.
    """

    result: ModelAverage
    var_name: str
    terms: Sequence[Term]
    inputs: pd.DataFrame
    coefficients: np.ndarray

    @property
    def weights(self) -> xr.DataArray:
        """Posterior draws of the weights at the observations."""
        return self._weights(self.inputs, _rows_of(self.result.matching.observed[self.var_name]))

    def weights_at(self, data: Any) -> xr.DataArray:
        """Posterior draws of the weights, over `chain`, `draw`, `point` and `model`."""
        frame = rows.columns_of(data, self.inputs)
        return self._weights(frame, rows.numbered_rows(len(frame)))

    def average(self, *, random_seed: Seed = None) -> xr.DataTree:
        """The pointwise `posterior_predictive` at the observations."""
        rng, group = np.random.default_rng(random_seed), "posterior_predictive"
        trees = {m: alone(self.result, m).average(random_seed=rng) for m in self.result.names}
        if any(group not in tree or self.var_name not in tree[group] for tree in trees.values()):
            raise ValueError(f"{self.var_name!r} cannot be simulated by all models.")
        pieces = {model: tree[group].to_dataset()[[self.var_name]] for model, tree in trees.items()}
        return mix_pointwise(group, pieces, self.weights, _data_groups(trees), rng)

    def predict(
        self,
        data: Any,
        *,
        coords: Mapping[str, Sequence[Any]] | None = None,
        var_names: str | Iterable[str] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """Pointwise `predictions`, as for `ModelAverage.predict`, with the weights' inputs too."""
        frame, rng = rows.columns_of(data, self.inputs), np.random.default_rng(random_seed)
        own = rows.for_models(as_data(data), self.result, self.inputs)
        names = [self.var_name] if var_names is None else as_names(var_names)
        trees = {
            m: alone(self.result, m).predict(own, coords=coords, var_names=names, random_seed=rng)
            for m in self.result.names
        }
        pieces = {model: tree["predictions"].to_dataset() for model, tree in trees.items()}
        arrays = [array for piece in pieces.values() for array in piece.values() if own_dims(array)]
        along = _rows_of(arrays[0]) if arrays else rows.numbered_rows(len(frame))
        if len(frame) not in (1, along.size):
            raise ValueError(f"{list(frame)} have {len(frame)} rows, but the models {along.size}.")
        weights = self._weights(frame.iloc[np.arange(along.size) % len(frame)], along)
        return mix_pointwise("predictions", pieces, weights, _data_groups(trees), rng)

    def save(self, path: FilePath) -> None:
        """Write the fits and the weights' posterior to a netCDF file, atomically."""
        header = {
            "var_name": self.var_name,
            "terms": self.terms,
            "inputs": list(self.inputs),
            "prior": np.exp(self.result.log_prior).tolist(),
        }
        posterior = xr.Dataset({"value": (("sample", "coefficient", "model"), self.coefficients)})
        trees = {
            "fits": pack_evidences(self.result.evidences),
            "inputs": rows.pack_frame(self.inputs),
            "coefficients": xr.DataTree(posterior),
        }
        write_archive(path, Archive("HierarchicalStacking", header, trees))

    def _as_model_average(self) -> ModelAverage:
        raise TypeError(
            "This needs one weight for each model, and those of `hierarchical_stacking` vary by "
            "row. Its `result` holds the fitted models."
        )

    def _weights(self, frame: pd.DataFrame, along: xr.DataArray) -> xr.DataArray:
        values = softmax(np.hstack(design(self.terms, frame)) @ self.coefficients, axis=-1)
        layout = along.expand_dims(model=self.result.names, axis=-1)
        return sample_array(values, _SHAPE, layout).rename("weight").assign_attrs(weight_kind=KIND)

    def _display(self) -> list[display.Section]:
        terms = ", ".join(f"{term.name!r} ({term.kind})" for term in self.terms)
        title = f"Hierarchical stacking of {self.var_name!r}, with weights that vary with {terms}"
        return [(title, display.weight_ranges(self.weights.mean(["chain", "draw"])), [])]


def _rows_of(array: xr.DataArray) -> xr.DataArray:
    return layout_of(array).isel(dict.fromkeys(own_dims(array)[1:], 0), drop=True)


def _data_groups(trees: Mapping[str, xr.DataTree]) -> dict[str, xr.Dataset]:
    groups = ("observed_data", "constant_data", "predictions_constant_data")
    return {group: merge_group(trees, group) for group in groups}


def hierarchical_stacking(
    result: ModelAverage,
    *,
    linear: str | Iterable[str] = (),
    groups: str | Iterable[str] = (),
    smooth: str | Iterable[str] = (),
    inputs: Any = None,
    var_name: str | None = None,
    scale: float = 2.0,
    max_refits: int = MAX_REFITS,
    cores: int | None = None,
    random_seed: Seed = None,
) -> HierarchicalStacking:
    """Fit weights w(x), a softmax of terms in the inputs, to the leave-one-out densities.

    Parameters
    ----------
    linear, groups, smooth
        The inputs that move the logits in a line, by partially pooled levels, or in a curve.
    inputs
        A frame or mapping with a value for each observation, in the first model's order. By
        default, the models' own inputs.
    var_name
        The observed variable, if there are several.
    scale
        The prior standard deviation of each term of the logits.
    max_refits
        As in `stacking_weights`.

    Examples
    --------
    >>> hierarchical_stacking(result, smooth="x").predict({"x": grid})  # doctest: +SKIP
    """
    result = as_model_average(result)
    name, *others = observables(result, var_name)
    if others:
        raise ValueError(f"Choose one of the observed variables {[name, *others]} with var_name.")
    if len(result.names) < 2:
        raise ValueError("Mixing needs at least two models.")
    if not 0 < scale < np.inf:
        raise ValueError(f"scale must be positive and finite, not {scale!r}.")
    given = {"linear": linear, "groups": groups, "smooth": smooth}
    wanted = [(kind, key) for kind, keys in given.items() for key in as_names(keys) or ()]
    if not wanted:
        raise ValueError("Name an input in linear, groups or smooth, or use `stacking_weights`.")
    data = rows.fitted_columns(result, name) if inputs is None else inputs
    frame = rows.columns_of(data, dict.fromkeys(key for _, key in wanted))
    if (shape := result.matching.observed[name].shape)[:1] != (len(frame),):
        raise ValueError(f"The inputs have {len(frame)} rows, but {name!r} has shape {shape}.")
    terms = tuple(Term.of(kind, key, frame[key]) for kind, key in wanted)

    rng = np.random.default_rng(random_seed)
    logs = leave_one_out(result, name, max_refits, cores, rng)[name].log_density
    # A row with several entries gives each of them its weights.
    points = frame.loc[frame.index.repeat(logs.shape[1] // len(frame))]
    if len(points) != logs.shape[1]:
        raise ValueError(f"A model scores rows of {name!r} jointly, so none can be left out.")
    fit = sample_evidence(
        _weight_model(logs, terms, design(terms, points), scale),
        chains=_SHAPE[0],
        draws=_SHAPE[1],
        tolerance=_TOLERANCE,
        potentials={"score": "likelihood"},
        cores=cores,
        random_seed=rng,
        progressbar=False,
    )
    if not fit.reliable or fit.source is None:
        raise EvidenceError(
            f"The weights could not be sampled reliably: {'; '.join(fit.problems)}. Use fewer "
            "terms or a smaller scale."
        )
    draws = fit.source.deterministics(group_of(fit, "posterior"))["coefficients"].values
    return HierarchicalStacking(result, name, terms, frame, draws.reshape(-1, *draws.shape[2:]))


def _weight_model(
    logs: np.ndarray, terms: Sequence[Term], bases: Sequence[np.ndarray], scale: float
) -> pm.Model:
    # Orthonormal contrasts give every model the same prior, with no reference model.
    contrasts, kinds = helmert(len(logs)), ["intercept", *(term.kind for term in terms)]
    with pm.Model(model=None) as model:
        blocks = [
            pm.Normal(f"z_{i}", shape=(basis.shape[1], len(contrasts)))
            * (pm.HalfNormal(f"sd_{i}", scale) if kind == "groups" else scale)
            for i, (kind, basis) in enumerate(zip(kinds, bases))
        ]
        coefficients = pm.Deterministic("coefficients", pt.concatenate(blocks) @ contrasts)
        weights = pt.special.softmax(coefficients.T @ np.hstack(bases).T, axis=0)
        density = np.exp(logs - logs.max(axis=0))
        pm.Potential("score", pt.log((weights * density).sum(axis=0)))
    return model


def read_hierarchical(archive: Archive, models: Any, transformed: Scales) -> HierarchicalStacking:
    """The result that `HierarchicalStacking.save` wrote."""
    fits, header = unpack_evidences(archive.trees["fits"]), archive.header
    if models is not None:
        fits = attach_models(fits, models, transformed)
    return HierarchicalStacking(
        ModelAverage.from_evidences(fits, header["prior"]),
        header["var_name"],
        tuple(Term(*term) for term in header["terms"]),
        rows.unpack_frame(archive.trees["inputs"], header["inputs"]),
        archive.trees["coefficients"].dataset["value"].values,
    )
