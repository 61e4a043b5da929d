"""Results over spaces, to and from the package's file format."""

from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr
from formulae.environment import Environment

from pymc_bma.core.storage import Archive, FilePath, pack_evidences, unpack_evidences, write_archive
from pymc_bma.loading import Scales, attach_models
from pymc_bma.selection.choices import ChoiceAverage, among, chosen
from pymc_bma.selection.regression.design import Design
from pymc_bma.selection.regression.families import FAMILIES
from pymc_bma.selection.regression.fits import Regression
from pymc_bma.selection.regression.formulas import Encoder, read_formula
from pymc_bma.selection.regression.gaussian import GaussianModels
from pymc_bma.selection.regression.sampled import SampledModels, Samples
from pymc_bma.selection.space.posterior import SpacePosterior
from pymc_bma.selection.space.space import Space
from pymc_bma.selection.subset_average import Models, SubsetAverage


def pack(kind: str, records: dict[str, Any], header: dict[str, Any], **trees: Any) -> Archive:
    """Dataclasses as an archive: their arrays in groups, and their other fields in the header."""
    for group, record in records.items():
        values = {field.name: getattr(record, field.name) for field in fields(record)}
        arrays = {
            name: xr.Variable([f"{name}_{axis}" for axis in range(value.ndim)], value)
            for name, value in values.items()
            if isinstance(value, np.ndarray)
        }
        trees[group] = xr.DataTree(xr.Dataset(arrays))
        header = header | {group: {name: values[name] for name in values if name not in arrays}}
    return Archive(kind, header, trees)


def unpack[T](archive: Archive, group: str, kind: type[T]) -> T:
    """One of the dataclasses that `pack` stored."""
    plain = {k: tuple(v) if isinstance(v, list) else v for k, v in archive.header[group].items()}
    arrays = {str(name): array.values for name, array in archive.trees[group].data_vars.items()}
    return kind(**plain, **arrays)


def saved_average(archive: Archive) -> xr.DataTree:
    """The average in a file, as a tree of its own."""
    average = archive.trees["average"]
    average.name = None
    return average


def save_subsets(path: FilePath, result: SubsetAverage, average: xr.DataTree) -> None:
    """Write all but the formula, which is code."""
    family, models = result.regression.family, result.models
    records = {"space": result.space, "census": result.posterior, "design": family.design}
    header = {
        "family": next(name for name, kind in FAMILIES.items() if kind is type(family)),
        "g": models.g,
        "shape": result.shape,
        "seed": result.seed,
    }
    if isinstance(models, GaussianModels):
        header["widest"] = models.widest
    elif isinstance(models, SampledModels):
        records["samples"] = models.samples
    write_archive(path, pack("SubsetAverage", records, header, average=average))


def read_subsets(archive: Archive, models: Any, transformed: Scales) -> SubsetAverage:
    """The result that `save_subsets` wrote. `models` is None or `(formula, data)`."""
    if transformed is not None:
        raise ValueError("A result of fit_subsets takes no transformed: its formula says it all.")
    header, design = archive.header, unpack(archive, "design", Design)
    family = FAMILIES[header["family"]](design)
    # A formula may call the functions of whoever called `load`.
    encoder = None if models is None else _encoder(models, design, Environment.capture(2))
    fitted: Models
    if "samples" in header:
        fitted = SampledModels(family, header["g"], unpack(archive, "samples", Samples))
    else:
        fitted = GaussianModels(design, header["g"], header["widest"])
    return SubsetAverage(
        unpack(archive, "space", Space),
        unpack(archive, "census", SpacePosterior),
        fitted,
        Regression(family, encoder),
        tuple(header["shape"]),
        header["seed"],
        saved_average=saved_average(archive),
    )


def save_choices(path: FilePath, result: ChoiceAverage, average: xr.DataTree) -> None:
    """Write all but the builder."""
    records, fits = {"space": result.space, "census": result.posterior}, result.evidences
    write_archive(
        path, pack("ChoiceAverage", records, {}, average=average, fits=pack_evidences(fits))
    )


def read_choices(archive: Archive, models: Any, transformed: Scales) -> ChoiceAverage:
    """The result that `save_choices` wrote. `models` is None or the builder."""
    space, fits = unpack(archive, "space", Space), unpack_evidences(archive.trees["fits"])
    if callable(models):
        built = {name: models(chosen(space, space.member(name))) for name in fits}
        fits = attach_models(fits, built, among(space, transformed, "transformed", fits))
    elif models is not None:
        raise ValueError(
            "For a result of fit_choices, models must be the function that builds them."
        )
    return ChoiceAverage(
        space, unpack(archive, "census", SpacePosterior), fits, saved_average=saved_average(archive)
    )


def _encoder(models: Any, saved: Design, environment: Environment) -> Encoder:
    if not (isinstance(models, tuple | list) and len(models) == 2):
        raise ValueError("For a result of fit_subsets, models must be the pair (formula, data).")
    design, encoder = read_formula(models[0], models[1], "drop", environment)
    same = design.columns == saved.columns and design.x.shape == saved.x.shape
    if not same or not all(
        np.allclose(getattr(design, name), getattr(saved, name), rtol=1e-9, atol=0)
        for name in ("x", "y", "offset", "trials")
    ):
        raise ValueError(
            "The formula and data do not give the values that were fitted: "
            f"{len(saved.y)} rows of {saved.response!r} on {list(saved.columns)}."
        )
    return encoder
