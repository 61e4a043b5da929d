"""Align the posterior variables of several models by name and label."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.interactions import own_spellings, respelled, spelling_key
from pymc_bma.averaging.matching import Matching
from pymc_bma.averaging.meanings import conflicts
from pymc_bma.averaging.slots import Slots
from pymc_bma.core.draws import one_draw, out_of_reach, with_variables
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.labels import conform, explicit_labels, gather, layout_of

type Absent = Mapping[str, float | str]
"""What each variable is in the models that lack it: a number, or another variable's name."""

_SCALE = "response's scale"


class AlignmentError(ValueError):
    """Nothing says which entries of a variable correspond between models."""


@dataclass(frozen=True, eq=False)
class Alignment:
    """One variable across models.

    Attributes
    ----------
    layout
        The dimensions and labels of all the entries that any model has.
    entries
        For each model that has the variable, the flat position in `layout` of each of its own
        flattened entries.
    labelled
        Whether the entries were matched by their own labels, as opposed to observed rows.
    spellings
        The models' own names for the variable, which may differ for an interaction.
    """

    name: str
    layout: xr.DataArray
    entries: Mapping[str, np.ndarray]
    labelled: bool = True
    spellings: Mapping[str, str] = field(default_factory=dict)

    def presence(self, models: Sequence[str]) -> np.ndarray:
        """(model, entry) flags: which model has which entry."""
        present = np.zeros((len(models), self.layout.size), bool)
        for row, model in zip(present, models):
            row[self.entries.get(model, [])] = True
        return present

    def spread(self, model: str, fit: Evidence, draws: xr.Dataset, absent: Absent) -> np.ndarray:
        """The variable at some of a model's draws, as (draw, entry), filled in from `absent`."""
        size = draws.sizes["chain"] * draws.sizes["draw"]
        entries = self.entries.get(model, np.zeros(0, int))
        if len(entries):
            name = self.spellings.get(model, self.name)
            own = with_variables(fit, model, draws, [name])[name].values.reshape(size, -1)
            if len(entries) == self.layout.size:
                return own[:, np.argsort(entries)]
        values = np.broadcast_to(
            self._stand_in(model, fit, draws, absent), (size, self.layout.size)
        )
        if len(entries):
            values = values.astype(np.result_type(own, values))
            values[:, entries] = own
        return values

    def _stand_in(self, model: str, fit: Evidence, draws: xr.Dataset, absent: Absent) -> Any:
        """What `absent` puts in the variable's place, following names until one exists."""
        tried: list[str] = []
        value: float | str = self.name
        while isinstance(value, str) and (not tried or value not in one_draw(fit, model, [value])):
            if value in tried or value not in absent:
                raise ValueError(
                    f"Model {model!r} lacks {value!r}. Say what it is there, as in "
                    f"`absent={{{value!r}: 0}}`."
                )
            tried.append(value)
            value = absent[value]
        if not isinstance(value, str):
            return value
        other = with_variables(fit, model, draws, [value])[value]
        if layout_of(other).size == 1:
            return other.values.reshape(-1, 1)
        values = conform(other, self.layout, f"{value!r} of model {model!r}")
        return values.reshape(-1, self.layout.size)


def align(name: str, layouts: Mapping[str, xr.DataArray], matching: Matching) -> Alignment:
    """Match a variable's entries by their labels, or by the observations that they belong to."""
    first = next(iter(layouts.values()))
    if len(layouts) == 1:
        return Alignment(name, first, dict.fromkeys(layouts, np.arange(first.size)))
    labelled = all(explicit_labels(a, d) is not None for a in layouts.values() for d in a.dims)
    by_label = None
    if labelled and all(layout.ndim == first.ndim for layout in layouts.values()):
        by_label = _by_label(name, layouts)
        if by_label.presence(list(layouts)).all():
            return by_label
    if all(matching.row_axes(model, layout) for model, layout in layouts.items()):
        return _by_row(name, layouts, matching)
    if by_label is None:
        shapes = {model: dict(layout.sizes) for model, layout in layouts.items()}
        raise AlignmentError(
            f"The entries of {name!r} cannot be matched by label; its dimensions are {shapes}. "
            "Give it the same number of `dims`, with unique `coords`, in every model, or say "
            "what corresponds with `average_quantity`."
        )
    return by_label


def _by_label(name: str, layouts: Mapping[str, xr.DataArray]) -> Alignment:
    dims = next(iter(layouts.values())).dims
    # The axes go by name where the models use the same names.
    own = {m: dims if set(a.dims) == set(dims) else a.dims for m, a in layouts.items()}
    unions = [
        reduce(pd.Index.append, (a.get_index(own[m][axis]) for m, a in layouts.items())).unique()
        for axis in range(len(dims))
    ]
    shape = tuple(len(union) for union in unions)
    coords = {d: (d, union.to_numpy(), {"labelled": 1}) for d, union in zip(dims, unions)}
    position = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    entries = {}
    for model, layout in layouts.items():
        at = [union.get_indexer(layout.get_index(d)) for union, d in zip(unions, own[model])]
        axes = [own[model].index(dim) for dim in layout.dims]
        entries[model] = position[np.ix_(*at)].transpose(axes).ravel()
    return Alignment(name, xr.DataArray(position, coords, dims), entries)


def _by_row(name: str, layouts: Mapping[str, xr.DataArray], matching: Matching) -> Alignment:
    moved = {
        model: matching.on_common_rows(model, a.copy(data=np.arange(a.size).reshape(a.shape)))
        for model, a in layouts.items()
    }
    layout = next(iter(moved.values()))
    entries = {}
    for model, array in moved.items():
        try:
            order = conform(array.expand_dims(["chain", "draw"]), layout, f"{name!r} of {model!r}")
        except ValueError as error:
            raise AlignmentError(str(error)) from error
        entries[model] = np.argsort(order.ravel())
    return Alignment(name, layout, entries, labelled=False)


def warn_across_scales(name: str, fits: Iterable[Evidence]) -> None:
    """Warn that a variable asked for by name may mean different things in these fits."""
    fits = list(fits)
    if aspect := _what_differs(name, fits, conflicts(fits)):
        what = f"in which its {aspect} differs"
        warnings.warn(
            f"{name!r} is merged across models "
            f"{'whose responses are on different scales' if aspect == _SCALE else what}. If it "
            "is on each model's own scale, convert it first, with `average_quantity`.",
            skip_file_prefixes=(str(Path(__file__).parents[1]),),
            stacklevel=2,
        )


def _what_differs(name: str, holders: Iterable[Evidence], declared: Mapping[str, str]) -> str:
    """Why a name does not mean one thing in the fits that have it. Empty if it does."""
    return _SCALE if len({fit.response_scale for fit in holders}) > 1 else declared.get(name, "")


def align_all(
    evidences: Mapping[str, Evidence],
    matching: Matching,
    names: Sequence[str] | None,
    *,
    shared: bool = False,
) -> dict[str, Alignment]:
    """Align the named variables or, by default, all that are safe to merge.

    With `shared`, the default is only the variables of which every model has every entry.
    """
    draws = {model: one_draw(evidence, model, names) for model, evidence in evidences.items()}
    keys = {(spelling_key(str(n), evidences[m]), str(n)): None for m, d in draws.items() for n in d}
    first_spelling: dict[str, str] = {}
    known = list(dict.fromkeys(first_spelling.setdefault(key, name) for key, name in keys))

    def aligned(name: str) -> Alignment:
        own = own_spellings(name, evidences, draws)
        layouts = {m: respelled(layout_of(draws[m][own[m]]), name, evidences[m]) for m in own}
        if not layouts:
            raise ValueError(f"No model has a variable {name!r}. They have {known}.")
        return replace(align(name, layouts, matching), spellings=own)

    if names is not None:
        for name in names:
            warn_across_scales(name, (evidences[m] for m in own_spellings(name, evidences, draws)))
        return {name: aligned(name) for name in names}
    hidden = {name for evidence in evidences.values() for name in out_of_reach(evidence)}
    found, declared = {}, conflicts(evidences.values())
    for name in known:
        holders = list(own_spellings(name, evidences, draws))
        differs = _what_differs(name, (evidences[model] for model in holders), declared)
        if name in hidden or differs or (shared and len(holders) < len(draws)):
            continue
        try:
            alignment = aligned(name)
        except AlignmentError:
            continue
        if alignment.labelled and (not shared or alignment.presence(holders).all()):
            found[name] = alignment
    return found


def check_absent(absent: Absent | None, *, may_be_infinite: bool = False) -> dict[str, Any]:
    """An `absent` argument as a dict of numbers and names."""
    if absent is not None and not isinstance(absent, Mapping | pd.Series):
        raise TypeError(f"absent maps variables to values, as in {{'beta': 0}}, not {absent!r}.")
    values = {} if absent is None else dict(absent)
    for name, value in values.items():
        is_infinite = isinstance(value, Real) and np.isinf(float(value))
        if not isinstance(value, str | Real) or value != value or is_infinite > may_be_infinite:
            raise ValueError(
                f"absent[{name!r}] must be one finite number or a variable's name, not {value!r}."
                + " Only `average_quantity` takes an infinite one." * bool(is_infinite)
            )
    return values


def mix_posterior(
    evidences: Mapping[str, Evidence],
    weights: xr.DataArray,
    matching: Matching,
    slots: Slots,
    var_names: Sequence[str] | None,
    absent: Absent,
) -> xr.Dataset:
    """The `posterior` group of an average. Its attributes name what means different things."""
    chosen = _choose(evidences, weights, matching, var_names, absent)
    posterior = _mix(evidences, chosen, slots, absent)
    if var_names is None and (left := [n for n in _ambiguous(evidences) if n not in chosen]):
        posterior.attrs["not_averaged"] = ", ".join(left)
        posterior.attrs["because"] = "their link, coding or scale differs between the models"
    return posterior


def _ambiguous(evidences: Mapping[str, Evidence]) -> list[str]:
    """The names that do not mean one thing, among the declared and the shared free variables."""
    fits, declared = evidences.values(), conflicts(evidences.values())
    first, *others = (fit.stored["posterior"].data_vars for fit in fits)
    shared = [str(name) for name in first if all(name in other for other in others)]
    return [n for n in dict.fromkeys([*shared, *declared]) if _what_differs(n, fits, declared)]


def _mix(
    evidences: Mapping[str, Evidence], chosen: Mapping[str, Alignment], slots: Slots, absent: Absent
) -> xr.Dataset:
    if not chosen:
        # ArviZ needs a posterior, and the choice of model is the one parameter left.
        return xr.Dataset({"model_index": slots.label(slots.part)})

    def mix(names: Sequence[str], at: Slots, _: object = None) -> xr.Dataset:
        pieces: dict[str, dict[str, np.ndarray]] = {name: {} for name in names}
        for model, index in at.kept.items():
            held = [chosen[n].spellings[model] for n in names if model in chosen[n].entries]
            draws = with_variables(evidences[model], model, evidences[model].take(index), held)
            for name in names:
                pieces[name][model] = chosen[name].spread(model, evidences[model], draws, absent)
        return gather({name: at.fill(pieces[name], chosen[name].layout) for name in names})

    large = [name for name, alignment in chosen.items() if slots.is_large(alignment.layout.size)]
    if not large:
        return mix(list(chosen), slots)
    # Mix all variables in one example, so that clashing dimensions are renamed consistently.
    example = mix(list(chosen), slots.one_each())
    groups = [[name for name in chosen if name not in large], *([name] for name in large)]
    parts = [slots.lazily(partial(mix, names), example[names]) for names in groups if names]
    merged = xr.merge(parts, compat="override", join="exact")[list(chosen)]
    return merged.assign(merged[groups[0]].load().data_vars)


def _choose(
    evidences: Mapping[str, Evidence],
    weights: xr.DataArray,
    matching: Matching,
    var_names: Sequence[str] | None,
    absent: Absent,
) -> dict[str, Alignment]:
    """The variables of an average. A model with zero weight may lack them."""
    weighty = {m: fit for (m, fit), weight in zip(evidences.items(), weights.values) if weight > 0}
    chosen = align_all(evidences, matching, None, shared=True) if var_names is None else {}
    named = list(dict.fromkeys([*(var_names or ()), *(n for n in absent if n not in chosen)]))
    held = {str(n) for m, fit in weighty.items() for n in one_draw(fit, m, named)} if named else ()
    # With a value for absent entries, the labels of all models count, whatever their weights.
    narrow = [name for name in named if name in held and name not in absent]
    found = align_all(weighty, matching, narrow) if narrow else {}
    if wide := [name for name in named if name not in narrow]:
        found |= align_all(evidences, matching, wide)
    for name in named:
        chosen[name], models = found[name], list(weighty)
        complete = found[name].presence(models).all(axis=1)
        if name not in absent and not complete.all():
            lacking = [model for model, has in zip(models, complete) if not has]
            raise ValueError(
                f"The models {lacking} lack {name!r}, or some of its labels. Say what it is "
                f"there, as in `absent={{{name!r}: 0}}`."
            )
    return chosen
