"""Read a saved result of any kind."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pymc_bma.core.evidence import Evidence
from pymc_bma.core.storage import Archive, FilePath, read_archive
from pymc_bma.options import per_model
from pymc_bma.prepare.attaching import attach
from pymc_bma.result import Lookup, ModelAverage
from pymc_bma.weights.prior import check_names

type Scales = Mapping[str, Any] | None
"""The `transformed` option, by model."""


def attach_models(
    evidences: Mapping[str, Evidence], models: Any, transformed: Scales
) -> dict[str, Evidence]:
    """The fits with their models, each checked against what was stored."""
    names = list(evidences)
    if not isinstance(models, Mapping):
        if not isinstance(models, list | tuple) or len(models) != len(names):
            raise ValueError(f"models must map the names {names} to models, or list them in order.")
        models = dict(zip(names, models))
    check_names(list(models), names, "models")
    if missing := [name for name in names if name not in models]:
        raise ValueError(f"models lacks {missing}, which the file holds.")
    scales = per_model(transformed, names, "transformed")
    return {
        name: attach(fit, models[name], name, scales.get(name)) for name, fit in evidences.items()
    }


def _read_model_average(archive: Archive, models: Any, transformed: Scales) -> ModelAverage:
    result = ModelAverage.from_archive(archive)
    if models is None:
        return result
    return replace(result, evidences=Lookup(attach_models(result.evidences, models, transformed)))


READERS: dict[str, Callable[[Archive, Any, Scales], Any]] = {"ModelAverage": _read_model_average}


def load(path: FilePath, models: Any = None, *, transformed: Scales = None) -> Any:
    """Read a result that `save` wrote.

    Parameters
    ----------
    path
        The netCDF file. It holds no code, and nothing in it is executed.
    models
        The models, by name or in order; `(formula, data)` for a result of `fit_subsets`; the
        builder for one of `fit_choices`. They are checked against the file, and are needed only
        for new draws of predictions or deterministics.
    transformed
        For each model that `fit` was given a function for, that function: no file can hold it.
    """
    archive = read_archive(path)
    if archive.kind not in READERS:
        raise ValueError(
            f"{path} holds a {archive.kind!r}, which this version cannot read. Upgrade pymc_bma."
        )
    if transformed is not None and models is None:
        raise ValueError("transformed goes with `models`.")
    return READERS[archive.kind](archive, models, transformed)
