"""Bambi names an interaction as the formula spells it, but `x:z` and `z:x` are one term."""

from collections.abc import Mapping

import xarray as xr

from pymc_bma.core.draws import group_of
from pymc_bma.core.evidence import Evidence


def spelling_key(name: str, fit: Evidence) -> str:
    """The same for all the spellings of a variable of a Bambi fit."""
    prefix, variables, rest = _parts(name, fit)
    return prefix + ":".join(sorted(variables)) + rest


def own_spellings(
    name: str, fits: Mapping[str, Evidence], draws: Mapping[str, xr.Dataset]
) -> dict[str, str]:
    """What a variable is called in each model that has it."""
    found = {}
    for model, draw in draws.items():
        if name in draw:
            found[model] = name
        elif ":" in name:
            key = spelling_key(name, fits[model])
            for own in map(str, draw):
                if spelling_key(own, fits[model]) == key:
                    found[model] = own
    return found


def respelled(layout: xr.DataArray, name: str, fit: Evidence) -> xr.DataArray:
    """A variable's layout with the labels, such as "u, v", that it has when it is called `name`."""
    own, wanted = (_parts(str(one), fit)[1] for one in (layout.name, name))
    for dim in layout.dims if own != wanted else ():
        labels = [str(label).split(", ") for label in layout[dim].values]
        if str(dim).endswith("__factor_dim") or {len(label) for label in labels} == {1}:
            continue
        factors = own if len(labels[0]) == len(own) else [v for v in own if _is_factor(v, fit)]
        if {len(label) for label in labels} != {len(factors)}:
            raise ValueError(
                f"Write {layout.name!r} as {name!r}, so that its levels can be matched."
            )
        order = [factors.index(variable) for variable in wanted if variable in factors]
        moved = [", ".join(label[place] for place in order) for label in labels]
        layout = layout.assign_coords({dim: (dim, moved, layout[dim].attrs)})
    return layout


def _parts(name: str, fit: Evidence) -> tuple[str, list[str], str]:
    """`sigma_x:z|g_offset` has the parts "sigma_", ["x", "z"] and "|g_offset"."""
    if ":" not in name or not (priors := fit.priors):
        return "", [name], ""
    prefixes = [term.removesuffix("Intercept") for term in priors if term.endswith("Intercept")]
    prefix = max((one for one in prefixes if name.startswith(one)), key=len, default="")
    slope, bar, groups = name.removeprefix(prefix).partition("|")
    return prefix, slope.split(":"), bar + groups


def _is_factor(variable: str, fit: Evidence) -> bool:
    posterior, inputs = group_of(fit, "posterior"), group_of(fit, "constant_data")
    if variable in posterior:
        return posterior[variable].ndim > 2
    return variable not in inputs or inputs[variable].dtype.kind in "OUS"
