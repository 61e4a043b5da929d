"""Many small trees in one group of a file.

netCDF takes about 10 ms for each variable, and a fit has twenty. Here all arrays of one dtype lie
end to end in one variable, and a JSON `manifest` says where each belongs. Equal arrays, such as
the data of every model, are stored once.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b
from math import prod
from typing import Any

import numpy as np
import xarray as xr


def pack_trees(trees: Sequence[xr.DataTree]) -> xr.Dataset:
    """The trees as a few long variables."""
    runs: dict[str, list[np.ndarray]] = defaultdict(list)
    ends: dict[str, int] = defaultdict(int)
    starts: dict[tuple[str, bytes], int] = {}

    def entry(variable: xr.Variable) -> dict[str, Any]:
        values = variable.values
        dtype, flat = values.dtype.str, values.ravel()
        about = {"dims": variable.dims, "shape": values.shape, "attrs": variable.attrs}
        if values.dtype.kind in "OU":
            return about | {"dtype": dtype, "text": flat.tolist()}
        flat = flat.view(np.int64) if values.dtype.kind in "mM" else flat
        key = run, _ = flat.dtype.name, blake2b(flat.tobytes()).digest()
        if key not in starts:
            starts[key] = ends[run]
            ends[run] += flat.size
            runs[run].append(flat)
        return about | {"dtype": dtype, "run": run, "start": starts[key]}

    def group(node: xr.DataTree) -> dict[str, Any]:
        variables = {name: entry(variable) for name, variable in node.variables.items()}
        return {"attrs": node.attrs, "coords": list(node.coords), "variables": variables}

    manifest = [{path: group(node) for path, node in tree.subtree_with_keys} for tree in trees]
    text = json.dumps(manifest, default=lambda value: value.tolist())
    arrays = {name: np.concatenate(parts) for name, parts in runs.items()}
    arrays["manifest"] = np.frombuffer(text.encode(), np.uint8)
    return xr.Dataset({name: (f"{name}_entry", values) for name, values in arrays.items()})


def unpack_trees(packed: xr.Dataset) -> list[xr.DataTree]:
    """The trees that `pack_trees` took."""
    runs = {name: variable.values for name, variable in packed.variables.items()}

    def variable(entry: dict[str, Any]) -> xr.Variable:
        if "text" in entry:
            flat = np.array(entry["text"], entry["dtype"])
        else:
            flat = runs[entry["run"]][entry["start"] :][: prod(entry["shape"])].view(entry["dtype"])
        return xr.Variable(entry["dims"], flat.reshape(entry["shape"]), entry["attrs"])

    def group(about: dict[str, Any]) -> xr.Dataset:
        variables = {name: variable(entry) for name, entry in about["variables"].items()}
        coords = {name: variables.pop(name) for name in about["coords"]}
        return xr.Dataset(variables, coords, about["attrs"])

    manifest = json.loads(runs["manifest"].tobytes())
    return [xr.DataTree.from_dict({p: group(g) for p, g in tree.items()}) for tree in manifest]
