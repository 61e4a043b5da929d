"""Dataclasses of arrays, to and from the package's file format."""

from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from pymc_bma.core.storage import Archive

POSTERIOR = "census"  # The group of a `SpacePosterior`. Its name is part of the format.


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
