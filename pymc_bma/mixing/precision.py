"""Mix independent predictions of one quantity in proportion to their precisions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma import options
from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.moments import part_moments
from pymc_bma.averaging.slots import Seed, sample_array, tree_of
from pymc_bma.core import display
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import Archive, FilePath, pack_evidences, unpack_evidences, write_archive
from pymc_bma.loading import Scales, attach_models
from pymc_bma.result import Lookup, ModelAverage
from pymc_bma.stacking import rows
from pymc_bma.weights.prior import check_names

KIND = "precision"

type Predictor = Callable[[pd.DataFrame], tuple[Any, Any]] | Evidence


@dataclass(frozen=True, eq=False, repr=False)
class PrecisionMixing(display.Shown):
    """Predictions with their own variances. `precision_mixing` makes one.

    Attributes
    ----------
    models
        By name. A function is None in a result that was loaded without it.
    inputs
        The inputs at which `parts` holds each model's `mean` and `variance`.
    """

    models: Mapping[str, Predictor | None]
    var_name: str
    inputs: pd.DataFrame
    parts: xr.Dataset

    @property
    def weights(self) -> xr.DataArray:
        """The weights over `point` and `model`."""
        variance = self.parts["variance"]
        least = variance.min("model")
        # Ratios neither overflow nor fail where a variance is zero.
        ratio = (least / variance.where(variance > least)).fillna(1)
        return (ratio / ratio.sum("model")).rename("weight").assign_attrs(weight_kind=KIND)

    @property
    def moments(self) -> xr.Dataset:
        """The mixture's exact `mean` and `variance` over `point`."""
        weights = self.weights.drop_attrs()
        mean = (weights * self.parts["mean"].where(weights > 0, 0)).sum("model")
        variance = weights.max("model") * self.parts["variance"].min("model")
        return xr.Dataset({"mean": mean, "variance": variance})

    def at(self, data: Any, *, random_seed: Seed = None) -> "PrecisionMixing":
        """The same mixture at other inputs."""
        frame = rows.columns_of(data, self.inputs)
        parts = _parts(self.models, self.var_name, frame, np.random.default_rng(random_seed))
        return replace(self, inputs=frame, parts=parts)

    def weights_at(self, data: Any) -> xr.DataArray:
        """The weights at other inputs."""
        return self.at(data, random_seed=0).weights

    def predict(
        self, data: Any = None, *, draws: int = 1000, chains: int = 4, random_seed: Seed = None
    ) -> xr.DataTree:
        """Normal `predictions`, independent from point to point. By default at `inputs`."""
        options.Settings(draws, chains, 1, None, None, False)
        rng = np.random.default_rng(random_seed)
        mix = self if data is None else self.at(data, random_seed=rng)
        mean, variance = mix.moments.values()
        values = rng.normal(mean, np.sqrt(variance), (chains * draws, mean.size))
        groups = {
            "predictions": xr.Dataset({self.var_name: sample_array(values, (chains, draws), mean)}),
            "predictions_constant_data": rows.over_rows(mix.inputs, mean),
            "moments": mix.moments,
            "weights": mix.weights.to_dataset(),
        }
        return tree_of(groups, {"weight_kind": KIND})

    def save(self, path: FilePath) -> None:
        """Write the inputs, each model's mean and variance, and any fits, but no function."""
        fits = {name: fit for name, fit in self.models.items() if isinstance(fit, Evidence)}
        header = {
            "names": list(self.models),
            "var_name": self.var_name,
            "inputs": list(self.inputs),
        }
        trees = {
            "fits": pack_evidences(fits),
            "inputs": rows.pack_frame(self.inputs),
            "parts": xr.DataTree(self.parts),
        }
        write_archive(path, Archive("PrecisionMixing", header, trees))

    def _display(self) -> list[display.Section]:
        title = f"Precision mixing of {self.var_name!r} at {len(self.inputs)} points"
        return [(title, display.weight_ranges(self.weights), [])]


def precision_mixing(
    models: Mapping[str, Predictor], data: Any, *, var_name: str = "mu", random_seed: Seed = None
) -> PrecisionMixing:
    """Weigh each model by one over its variance. Their errors must be independent.

    Parameters
    ----------
    models
        By name, a function from a frame of inputs to a mean and a variance, which is infinite
        where the model says nothing. Or an `Evidence`, whose draws of `var_name` give both.
    data
        The inputs, as a frame or a mapping of columns.
    var_name
        The name of the predicted quantity.

    Examples
    --------
    >>> models = {"a": lambda d: (1.0, 1.0), "b": lambda d: (5.0, 3.0)}
    >>> precision_mixing(models, {"x": [0.0]}).moments["mean"].item()
    2.0
    """
    named = options.named(models)
    if not isinstance(var_name, str) or "/" in var_name or var_name == rows.POINT:
        raise ValueError(f"var_name must be text without a slash, other than {rows.POINT!r}.")
    frame = rows.columns_of(data, as_data(data))
    parts = _parts(named, var_name, frame, np.random.default_rng(random_seed))
    return PrecisionMixing(Lookup(named), var_name, frame, parts)


def _parts(
    models: Mapping[str, Any], var_name: str, frame: pd.DataFrame, rng: np.random.Generator
) -> xr.Dataset:
    found = [_moments(name, model, var_name, frame, rng) for name, model in models.items()]
    mean, variance = np.transpose(found, (1, 2, 0))
    if len(bare := np.flatnonzero(np.isinf(variance).all(axis=1))):
        raise ValueError(f"Every model has an infinite variance at the rows {bare[:5].tolist()}.")
    exact = np.ma.masked_array(mean, variance > 0)
    if len(torn := np.flatnonzero((exact.max(axis=1) > exact.min(axis=1)).filled(False))):
        raise ValueError(f"Models with no variance disagree at the rows {torn[:5].tolist()}.")
    dims, coords = (rows.POINT, "model"), {rows.POINT: np.arange(len(frame)), "model": list(models)}
    return xr.Dataset({"mean": (dims, mean), "variance": (dims, variance)}, coords)


def _moments(
    name: str, model: Any, var_name: str, frame: pd.DataFrame, rng: np.random.Generator
) -> np.ndarray:
    """(2, row) mean and variance."""
    if model is None:
        raise ValueError(f"Model {name!r} is needed at new inputs. Pass `models=` to `load`.")
    if isinstance(model, Evidence):
        alone = ModelAverage.from_evidences({name: model})
        tree = alone.predict(frame, var_names=var_name, random_seed=rng)
        draws = tree["predictions"].dataset[var_name]
        given = tuple(part_moments(draws.values.reshape(-1, *draws.shape[2:])))
    elif callable(model):
        given = model(frame.copy())
    else:
        raise TypeError(
            f"Model {name!r} must be a function or an Evidence, not {type(model).__name__}."
        )
    try:
        mean, variance = (np.broadcast_to(np.asarray(x, float), len(frame)) for x in given)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Model {name!r} must give a mean and a variance for each of the {len(frame)} rows."
        ) from error
    if not (variance >= 0).all() or not np.isfinite(mean[variance < np.inf]).all():
        raise ValueError(
            f"Model {name!r} gives a negative or NaN variance, or a mean that is not finite. "
            "Where it is not defined, give an infinite variance."
        )
    return np.array([mean, variance])


def read_precision(archive: Archive, models: Any, transformed: Scales) -> PrecisionMixing:
    """The result that `PrecisionMixing.save` wrote."""
    header, fits = archive.header, unpack_evidences(archive.trees["fits"])
    names, given = header["names"], {}
    if models is not None:
        given = dict(models if isinstance(models, Mapping) else zip(names, models))
        check_names(list(given), names, "models")
        fits = attach_models(
            fits, {name: given[name] for name in fits if name in given}, transformed
        )
    mix = PrecisionMixing(
        Lookup({name: fits.get(name, given.get(name)) for name in names}),
        header["var_name"],
        rows.unpack_frame(archive.trees["inputs"], header["inputs"]),
        archive.trees["parts"].to_dataset(),
    )
    for name in (name for name in given if name not in fits):
        stored = mix.parts.sel(model=name).to_dataarray().values
        found = _moments(name, given[name], mix.var_name, mix.inputs, np.random.default_rng(0))
        if not np.allclose(found, stored, atol=0, equal_nan=True):
            raise ValueError(f"Model {name!r} is not the one that was saved: its values differ.")
    return mix
