"""Averaged predictions at new inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.average import draw_slots
from pymc_bma.averaging.inputs import agree, are_dates, as_index, by_name, merge_inputs
from pymc_bma.averaging.matching import Matching, whole_name
from pymc_bma.averaging.parameters import warn_across_scales
from pymc_bma.averaging.responses import fitted_inputs
from pymc_bma.averaging.slots import Slots, build_tree, describe_weights, stream
from pymc_bma.core.draws import source_of
from pymc_bma.core.errors import naming
from pymc_bma.core.evidence import Evidence, Source
from pymc_bma.core.labels import conform, gather, layout_of, own_dims
from pymc_bma.core.request import Request
from pymc_bma.weights.prior import check_names


def predict_fits(
    evidences: Mapping[str, Evidence],
    weights: xr.DataArray,
    matching: Matching,
    request: Request,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Predict with each model at its share of the draws, and mix."""
    var_names = request.var_names
    sources = {model: source_of(fit, model, "predictions") for model, fit in evidences.items()}
    if var_names is None or any(name in matching.observed for name in var_names):
        _check_bounds(sources)
    fitted = fitted_inputs(evidences, matching)
    requests = requests_by_model(request, evidences, matching, fitted)
    for name in var_names or ():
        if name not in matching.observed:
            warn_across_scales(name, (e for e, w in zip(evidences.values(), weights.values) if w))

    def predict(model: str, index: np.ndarray) -> tuple[xr.Dataset, xr.Dataset]:
        with naming(model):
            return sources[model].predict(
                evidences[model].take(index), requests[model], stream(rng)
            )

    slots = draw_slots(evidences, weights, rng)
    # Whether a missing input is an error must not depend on which models the seed gave slots.
    for (model, own), weight in zip(requests.items(), weights.values):
        is_unused = weight > 0 and model not in slots.kept
        if is_unused and sources[model].inputs(own.var_names).difference(own.data):
            predict(model, np.zeros(1, int))
    predictions, inputs = {}, {}
    for model, index in slots.kept.items():
        predictions[model], inputs[model] = predict(model, index)
    new_rows = bool(request.steps) or (len(request.data) > 0 and not request.same_rows)
    mixed = mix_predictions(predictions, matching, slots, var_names, new_rows=new_rows)
    groups = {
        "predictions": mixed,
        "predictions_constant_data": _on_predicted_rows(inputs, matching, mixed),
        "observed_data": matching.observed.copy(deep=True),
        "constant_data": merge_inputs(fitted),
    }
    return build_tree(slots, groups, describe_weights(weights))


def requests_by_model(
    request: Request,
    evidences: Mapping[str, Evidence],
    matching: Matching,
    fitted: Mapping[str, Mapping[str, xr.DataArray]],
    *,
    is_table: bool = False,
) -> dict[str, Request]:
    """What each model is asked, under its own names, once the inputs' names have been checked.

    `fitted` is from `fitted_inputs`. A frame may have columns that no model reads, and so may a
    mapping that `is_table`.
    """
    if request.same_rows:
        _check_one_order(matching)
    data, wanted, needs = _dated(request.data, matching), {}, {}
    for model, fit in evidences.items():
        wanted[model] = request.var_names and [
            _own_name(matching, model, n) for n in request.var_names
        ]
        source = source_of(fit, model, "predictions")
        with naming(model):
            needs[model] = source.inputs(wanted[model])
    if not is_table and not isinstance(data, pd.DataFrame):
        _check_known(data, set(fitted).union(*needs.values()), matching)
    _check_shared(data, needs, fitted)
    if not request.steps:
        data = _with_rows_first(data, fitted, matching)
    return {
        model: replace(
            request,
            data=_own_data(data, model, needs[model]),
            coords=_own_coords(matching, model, request.coords),
            var_names=wanted[model],
        )
        for model in evidences
    }


def _dated(data: Any, matching: Matching) -> Any:
    """A frame's column of dates labels its rows, if it has the name of the response's dimension."""
    if not isinstance(data, pd.DataFrame) or are_dates(data.index):
        return data
    for dim in (dim for dim in matching.observed.dims if dim in data):
        labels = as_index(data[dim])
        if are_dates(matching.observed.get_index(dim)) and labels.inferred_type == "string":
            labels = pd.to_datetime(labels, format="ISO8601", errors="coerce")
        if are_dates(labels) and not labels.hasnans:
            return data.set_axis(labels)
    return data


def _check_bounds(sources: Mapping[str, Source]) -> None:
    latent = [model for model, source in sources.items() if source.drops_bounds]
    if 0 < len(latent) < len(sources):
        raise ValueError(
            f"Bambi predicts the censored or truncated response of {latent} without its bounds, "
            "and the other models predict it as it is observed, so the draws cannot be mixed. "
            "Predict a parameter with var_names, or write all the models in PyMC."
        )


def _own_name(matching: Matching, model: str, name: str) -> str:
    pairs = matching.pairings[model]
    return pairs[name].name if name in pairs else name


def _common_dims(matching: Matching, model: str) -> dict[Any, Any]:
    pairs = matching.pairings[model].values()
    return {dim: common for pair in pairs for dim, (common, _) in pair.axes.items()}


def _own_coords(matching: Matching, model: str, coords: Mapping[str, Any]) -> dict[str, Any]:
    """Labels for the new rows reach a model under its own name for their dimension."""
    renamed = {common: dim for dim, common in _common_dims(matching, model).items()}
    return {renamed.get(dim, dim): labels for dim, labels in coords.items()}


def _check_one_order(matching: Matching) -> None:
    for model, pairs in matching.pairings.items():
        if any(pair.order is not None for pair in pairs.values()):
            raise ValueError(
                f"With same_rows the inputs go by position, but model {model!r} has its rows in "
                "another order than the first. Fit all the models to the rows in one order."
            )


def _with_rows_first(
    data: Any, fitted: Mapping[str, Mapping[str, xr.DataArray]], matching: Matching
) -> Any:
    """A model without predictors counts its rows in the first array, so that must have rows."""
    if isinstance(data, pd.DataFrame):
        return data
    lengths, first = [array.shape[:1] for array in matching.observed.values() if array.ndim], {}
    for name, values in data.items():
        arrays = list(fitted.get(name, {}).values())
        if arrays and all(array.shape[:1] in lengths for array in arrays):
            is_one_row = np.isscalar(values) and arrays[0].ndim == 1
            first[name] = [values] if is_one_row else values
    return first | {name: values for name, values in data.items() if name not in first}


def _own_data(data: Any, model: str, needs: frozenset[str]) -> Any:
    """The data with this model's entry of each input that differs between the models."""
    if isinstance(data, pd.DataFrame):
        return data
    own = {}
    for name, value in data.items():
        if not isinstance(value, Mapping):
            own[name] = value
        elif model in value:
            own[name] = value[model]
        elif value and name not in needs:
            # A model without inputs still has to learn how many rows there are.
            own[name] = next(iter(value.values()))
    return own


def _check_known(data: Any, known: set[str], matching: Matching) -> None:
    responses = {pair.name for pairs in matching.pairings.values() for pair in pairs.values()}
    if unknown := set(data) - known - responses - set(map(whole_name, responses)):
        raise ValueError(
            f"No model has the inputs {sorted(unknown, key=str)}. They have {sorted(known)}."
        )


def _check_shared(
    data: Any, needs: Mapping[str, frozenset[str]], fitted: Mapping[str, Mapping[str, xr.DataArray]]
) -> None:
    for name in data:
        if isinstance(data[name], Mapping):
            check_names(list(data[name]), list(needs), f"The input {name!r}")
            continue
        users = {m: array for m, array in fitted.get(name, {}).items() if name in needs[m]}
        if users and not agree(users.values()):
            raise ValueError(
                f"The input {name!r} means different things in the models {list(users)}: they "
                f"were fitted to different values of it. Give each its own, as in "
                f"`{{{name!r}: {{{next(iter(users))!r}: ...}}}}`, or name the inputs apart."
            )


def mix_predictions(
    pieces: Mapping[str, xr.Dataset],
    matching: Matching,
    slots: Slots,
    var_names: Sequence[str] | None,
    *,
    new_rows: bool = True,
) -> xr.Dataset:
    """Each model's predictions, under the common names, as one group.

    `new_rows` go by position, whatever labels a model has kept from its fit.
    """
    mixed = {}
    for name in var_names or [str(name) for name in matching.observed]:
        own = {model: _own_name(matching, model, name) for model in pieces}
        # At new rows, a response with gaps comes whole, under the user's name for it.
        if whole := [
            m for m in pieces if own[m] not in pieces[m] and whole_name(own[m]) in pieces[m]
        ]:
            own |= {model: whole_name(own[model]) for model in whole}
            name = whole_name(name)
        if lacking := [model for model in pieces if own[model] not in pieces[model]]:
            if var_names is None:
                continue
            raise ValueError(f"The models {lacking} cannot predict {name!r}.")
        arrays = {m: _with_common_dims(matching, m, pieces[m][own[m]]) for m in pieces}
        layout = layout_of(max(arrays.values(), key=lambda array: bool(own_dims(array))))
        for model, array in arrays.items():
            if new_rows:
                arrays[model] = array.drop_vars(list(matching.observed.dims), errors="ignore")
            # A model without predictors has one expected value, which holds at every row.
            if layout.ndim and not own_dims(array) and name not in matching.observed:
                arrays[model] = array.expand_dims(dict(layout.sizes))
        values = {m: conform(a, layout, f"{name!r} of model {m!r}") for m, a in arrays.items()}
        mixed[name] = slots.fill(values, layout, copy=False).rename(name)
        # A row that one model cannot predict has no average. xarray's mean would skip that model.
        for first in (x[0] for x in values.values() if x.dtype.kind == "f"):
            if np.isnan(first).any():
                mixed[name].values[:, :, np.isnan(first)] = np.nan
    if not mixed:
        raise ValueError("No observed variable can be simulated by all models. Pass var_names.")
    responses = {name: array for name, array in mixed.items() if name in matching.observed}
    return gather({n: _on_rows_of(a, responses.values()) for n, a in mixed.items()} | responses)


def _with_common_dims(matching: Matching, model: str, array: xr.DataArray) -> xr.DataArray:
    dims = _common_dims(matching, model)
    return array.rename({dim: dims[dim] for dim in array.dims if dims.get(dim, dim) != dim})


def _on_rows_of(array: xr.DataArray, others: Iterable[xr.DataArray]) -> xr.DataArray:
    """Give an unnamed leading dimension the name of an equally long one that leads in `others`."""
    unnamed = f"{array.name}_dim_0"
    for other in others:
        for dim in own_dims(other)[:1]:
            if dim not in array.dims and array.sizes.get(unnamed) == other.sizes[dim]:
                return array.rename({unnamed: dim}).assign_coords({dim: other[dim].variable})
    return array


def _on_predicted_rows(
    inputs: Mapping[str, xr.Dataset], matching: Matching, predictions: xr.Dataset
) -> xr.Dataset:
    """The new inputs, along the same dimension as the predictions."""
    placed = {
        model: [
            _on_rows_of(_with_common_dims(matching, model, array), predictions.values())
            for array in group.values()
        ]
        for model, group in inputs.items()
    }
    return merge_inputs(by_name(placed))
