"""Each model's prediction beside the average."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.matching import whole_name
from pymc_bma.averaging.responses import fitted_inputs
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.display import shares
from pymc_bma.core.draws import as_names
from pymc_bma.core.errors import check_counts
from pymc_bma.core.labels import own_dims
from pymc_bma.core.request import NewGroups
from pymc_bma.mixing import HierarchicalStacking
from pymc_bma.plots.canvas import BLACK, GREY, Canvas, Visuals
from pymc_bma.plots.curves import (
    MOST_CURVES,
    Axis,
    as_text,
    band_words,
    draw_dimension,
    label_panels,
    mean_band,
)
from pymc_bma.plots.fitted_rows import FittedRows, one_column
from pymc_bma.plots.grid import inputs_along
from pymc_bma.plots.models import each_alone, heaviest
from pymc_bma.result import ModelAverage, alone, as_mixture, as_result, leading_models
from pymc_bma.selection import SubsetAverage

GRIDS = (60, 200, 600, 2000)
"""Points along the axis. The first at which the curve looks smooth is taken."""


def plot_predictions(
    result: Any,
    x: str,
    data: Any = None,
    *,
    var_name: str | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    new_groups: NewGroups = None,
    overlay: bool = False,
    by: str | Iterable[str] | None = None,
    category: str | int | None = None,
    ci_prob: float | None = None,
    max_models: int | None = None,
    random_seed: Seed = None,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The averaged prediction against one input, and those of the heaviest models.

    A note says what the band is and what the other inputs do. Binomial data are proportions,
    and censored values as triangles that point to the true ones.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets`, `fit_choices` or `hierarchical_stacking`.
    x
        What is on the horizontal axis: an input; a column of a matrix, as in "X[age]" or, without
        labels, "X[2]"; or a dimension of the variable. Further dimensions have a panel each.
    data, coords, new_groups
        As for `predict`. Unless `data` gives them, `x` runs over its fitted range, other numbers
        are at their medians, factors at their most common levels, and a formula's groups typical.
    var_name
        An observed variable or a deterministic. By default the first observed variable or, for
        binomial data, its probability if that is a deterministic, and else simulated shares.
    overlay
        Whether to draw the models' means and the average in one panel, instead of one each.
    by
        Inputs, or dimensions, with few values. One panel then shows the average at each
        combination, as in an interaction plot, and no single models.
    category
        For the categorical and multinomial families of `fit_subsets`, the one whose probability
        is shown. By default one panel has the average for each.
    ci_prob
        The probability of the bands. By default, ArviZ's.
    max_models
        How many models to show: by default 5, or 9 in one panel.
    random_seed
        For the predictions.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are pe_line, ci_band, observed_scatter, and ref_line, which
        is the dashed average in the models' panels.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_predictions(result, "Po1", var_name="mu", overlay=True)
    """
    probability, rng = validate_ci_prob(ci_prob), np.random.default_rng(random_seed)
    max_models = (9 if overlay else 5) if max_models is None else max_models
    check_counts(max_models=max_models)
    options, colours = (visuals, backend, figure_kwargs), as_names(by) or []
    data = None if data is None else as_data(data)
    # With one seed for all the curves, a model that has all the weight lies on the average.
    asked: dict[str, Any] = {
        "coords": coords,
        "new_groups": new_groups,
        "random_seed": int(rng.integers(2**63)),
    }
    # Each row's band needs only that row's mixture, so the weights may vary by row.
    models = result.result if isinstance(result, HierarchicalStacking) else result
    if isinstance(as_result(result), SubsetAverage):
        fitted = FittedRows.of_subsets(result)
        name = var_name or fitted.chance or fitted.response
    else:
        mixture = as_mixture(models, rng)
        fitted = FittedRows.of_fits(mixture, var_name).with_columns([x, *colours])
        name = var_name or fitted.chance or fitted.response
        if (dim := _dimension(mixture, name, x)) is not None:
            predict = {"data": data, "var_names": name, **asked}
            where = ""
            if data is None:
                inputs, where = _held_or_fitted(mixture, fitted, x, name)
                predict |= {"data": inputs, "same_rows": not inputs}
            others = {} if colours or models is not result else each_alone(result, max_models, rng)
            canvas = _by_dimension(
                result, others, fitted, x, dim, colours, probability, predict, options
            )
            canvas.note(f"{_summary(probability, name, fitted)}{where}.{_censored(fitted)}")
            return canvas.collection

    every_category = False
    if fitted.counts or category is not None:
        every_category = category is None
        if every_category and (overlay or by is not None):
            raise ValueError(f"With overlay or by, choose a category from {list(fitted.counts)}.")
        fitted = fitted.of_category(next(iter(fitted.counts)) if every_category else category)
        name = "mu" if name == fitted.response else name
    levels = None if by is None else _levels(fitted, colours, x)
    band: partial[tuple[np.ndarray, np.ndarray]] = partial(
        _band, name, x, probability, fitted=fitted, **asked
    )
    held: dict[str, str] = {}
    if data is not None and fitted.split and not set(data) <= set(fitted.inputs):
        data = fitted.apart(data)
    if data is not None and fitted.is_complete(x, data):
        along, average = band(result, data)
    else:
        given = {} if data is None else fitted.named(data)
        has_held_groups = bool(fitted.groups - {x, *given})
        try:
            typical = partial(band, new_groups=new_groups or "typical") if has_held_groups else band
            for points in GRIDS:
                data, held = inputs_along(fitted, x, points, given)
                along, average = typical(result, data)
                if x in given or len(along) != points or _is_smooth(along, average):
                    break
            band = typical
        except ValueError:  # A model holds a plain array with a value for each fitted row.
            if x in given:
                raise
            data, held = inputs_along(fitted, x, None, given)
            band = partial(band, same_rows=True)
            along, average = band(result, data)
    rows = len(one_column(data[x], x))

    curves, dots, weights = {}, {}, result.weights
    if isinstance(result, HierarchicalStacking):
        weights = weights.mean([dim for dim in weights.dims if dim != "model"]).rename(
            "mean weight"
        )
    only_averages = every_category or by is not None
    single = overlay or only_averages
    if every_category:
        for title in fitted.counts:
            one = fitted.of_category(title)
            curves[title], dots[title] = band(result, data, fitted=one)[1], one.points(x)
    elif levels is not None:
        for _, cell in levels.drop_duplicates().sort_values(colours).astype(object).iterrows():
            title = f"{colours[0]} = " * (len(cell) == 1) + ", ".join(map(as_text, cell))
            at = {input_: np.repeat(value, rows) for input_, value in cell.items()}
            curves[title] = band(result, {**data, **at})[1]
            dots[title] = fitted.points(x, (levels == cell).all(axis=1).to_numpy())
    else:
        leaders = leading_models(models, max_models, rng)
        for model in heaviest(weights, max_models):
            weight = shares(weights)[model]
            title = f"{model} ({weight})" if overlay else f"{model}\n{weights.name} {weight}"
            curves[title] = band(alone(leaders, model), data)[1]

    titles = [""] if single else ["average", *curves]
    columns = {1: 1, 2: 2, 4: 2}.get(len(titles), 3)
    size = (8.5, 4.8) if single else (max(3.6 * columns, 8), 0.7 + 3 * -(-len(titles) // columns))
    keys = ("pe_line", "ci_band", "ref_line", "observed_scatter")
    canvas = Canvas(keys, *options, size=size, panels=len(titles), columns=columns, sharey=True)
    binomial = fitted.trials is not None
    is_chance = binomial and 0 <= average.min() <= average[:3].max() <= 1
    # A deterministic need not be on the response's scale, so the data are drawn only if asked for.
    with_data = name == fitted.response or is_chance or canvas.visuals.get("observed_scatter")
    axis = Axis(canvas, along, fitted.is_factor(x, along))
    style = {"color": BLACK, "size": 24} if binomial else {"color": GREY, "size": 8}
    for panel in range(len(titles)) if with_data and not only_averages else ():
        axis.scatter(fitted.points(x), panel=panel, **style)
    if only_averages:
        canvas.legend(axis.compare(curves, dots if with_data else {}, size=24 if binomial else 8))
    elif overlay:
        canvas.legend(axis.overlay(average, curves))
    else:
        _side_by_side(axis, [average, *curves.values()])

    what = f"proportion of {name}" if binomial and name == fitted.response else name
    if fitted.counts:
        what = f"probability of {f'each {fitted.response}' if every_category else category}"
    elif name == fitted.chance and fitted.from_formula:
        what = f"probability of {fitted.response}"
    label_panels(canvas, titles, x, whole_name(what))
    summary = _summary(probability, name, fitted)
    if others_are := [text for input_, text in held.items() if input_ not in colours]:
        summary += f". Other inputs: {', '.join(others_are)}"
    if band.keywords.get("same_rows"):
        summary += ". Arrays that are not pm.Data cannot be held, so these are the fitted rows"
    if rows > len(along):
        summary += f", averaged over the rows at each value of {x}"
    if not single:
        summary += ". Dashes are the average"
    if with_data and binomial:
        summary += ". Points are observed shares" + ", in bins" * fitted.is_binned(x)
    canvas.note(f"{summary}.{_censored(fitted) if with_data else ''}")
    return canvas.collection


def _summary(probability: float, name: str, fitted: FittedRows) -> str:
    is_response = whole_name(name) == whole_name(fitted.response)
    return f"Mean and {band_words(probability, is_response=is_response)}"


def _censored(fitted: FittedRows) -> str:
    return " Triangles are censored." * bool(np.any(fitted.censored))


def _dimension(result: ModelAverage, name: str, x: str) -> str | None:
    """The dimension along which `x` runs, unless `x` is an input and the variable a vector."""
    model, inputs = result.names[0], fitted_inputs(result.evidences, result.matching)
    variables = {**result.evidences[model].first_draw, **result.matching.observed}
    if name not in variables:
        return None
    dims = [str(dim) for dim in own_dims(variables[name])]
    if x not in inputs:
        return x if x in dims else None
    own = next(iter(inputs[x].values()))
    is_table = sum(variables[name].sizes[dim] > 1 for dim in dims) > 1
    return str(own.dims[0]) if is_table and own.ndim == 1 and own.dims[0] in dims else None


def _held_or_fitted(
    result: ModelAverage, fitted: FittedRows, x: str, name: str
) -> tuple[dict[str, Any], str]:
    """Inputs at which only `x` varies, if the models take them, and the words for the note."""
    inputs = fitted_inputs(result.evidences, result.matching)
    if x in inputs:
        dims = {key: next(iter(own.values())).dims[:1] for key, own in inputs.items()}
        beside = {key: own for key, own in fitted.inputs.items() if dims[key] == dims[x]}
        data, held = inputs_along(replace(fitted, inputs=beside), x, GRIDS[1], {})
        with suppress(ValueError):  # A model holds a plain array along that dimension.
            result.predict(data, var_names=name, random_seed=0)
            texts = [*held.values(), *(f"{key} as fitted" for key in inputs if key not in beside)]
            return data, f". Other inputs: {', '.join(texts)}" * bool(texts)
    return {}, ", at the fitted inputs" * bool(inputs)


def _by_dimension(
    result: Any,
    models: Mapping[str, ModelAverage],
    fitted: FittedRows,
    x: str,
    dim: str,
    by: Sequence[str],
    probability: float,
    predict: Mapping[str, Any],
    options: tuple[Any, ...],
) -> Canvas:
    """Predictions along one of their own dimensions, which the input `x` may label."""
    name, tree = predict["var_names"], result.predict(**predict)
    seen = tree["observed_data"].dataset[fitted.response]
    if name == fitted.chance and fitted.trials is not None:
        seen = seen / np.maximum(fitted.trials, 1).reshape(seen.shape)
    if fitted.censored is not None:
        seen = seen.assign_coords(censored=(seen.dims, fitted.censored.reshape(seen.shape)))

    def labelled(array: xr.DataArray, inputs: Any) -> xr.DataArray:
        if x not in fitted.inputs:
            return array
        values = one_column(inputs[x] if x in inputs else fitted.inputs[x], x)
        return array.assign_coords({dim: (dim, values, {"long_name": x})})

    def band(own: xr.DataTree) -> xr.DataArray:
        return labelled(mean_band(own["predictions"].dataset[name], probability), predict["data"])

    average = band(tree)
    lines = {title: band(model.predict(**predict)) for title, model in models.items()}
    asked = name in (fitted.response, fitted.chance) or (options[0] or {}).get("observed_scatter")
    observed = labelled(seen, {}) if asked and set(seen.dims) == set(average.dims[1:]) else None
    return draw_dimension(average, lines, observed, dim, by, name, options)


def _levels(fitted: FittedRows, names: list[str], x: str) -> pd.DataFrame:
    """The fitted values of the inputs that each get a curve."""
    levels = pd.DataFrame({name: fitted.column(name) for name in names})
    if x in names or not 0 < len(levels.drop_duplicates()) <= MOST_CURVES:
        raise ValueError(f"by must name other inputs than x, with 1 to {MOST_CURVES} combinations.")
    return levels


def _band(
    name: str,
    x: str,
    probability: float,
    result: Any,
    data: Any,
    *,
    fitted: FittedRows,
    **options: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of `x`, and a band whose fourth row is the mean's Monte Carlo error.

    Rows with the same value of `x` are averaged.
    """
    if x not in data:
        raise ValueError(f"There is no input {x!r}. The inputs are {list(data)}.")
    inputs = one_column(data[x], x)
    draws = result.predict(fitted.together(data), var_names=name, **options)["predictions"][name]
    if fitted.category is not None:
        draws = draws.sel(category=fitted.category)
    flat = draws.values.reshape(draws.sizes["chain"] * draws.sizes["draw"], -1).astype(float)
    if flat.shape[1] not in (1, len(inputs)):
        raise ValueError(
            f"{name!r} has {flat.shape[1]} values for {len(inputs)} rows of the input."
        )
    if name == fitted.response and fitted.trials is not None:
        flat = flat / np.maximum(fitted.trials_at(data), 1)
    tails = np.quantile(flat, [(1 - probability) / 2, (1 + probability) / 2], axis=0)
    error = flat.std(axis=0) / np.sqrt(len(flat))
    rows = np.broadcast_to([flat.mean(axis=0), *tails, error], (4, len(inputs)))
    table = pd.DataFrame(rows.T).groupby(inputs, sort=inputs.dtype.kind not in "OUS").mean()
    return table.index.to_numpy(), table.to_numpy().T


def _is_smooth(along: np.ndarray, band: np.ndarray) -> bool:
    """Whether most means lie on the line between their neighbours, but for a few pixels or noise.

    A few kinks or jumps stay however fine the grid is.
    """
    mean, error = band[0], band[3]
    place = (along[1:-1] - along[:-2]) / (along[2:] - along[:-2])
    miss = np.abs(mean[:-2] + place * (mean[2:] - mean[:-2]) - mean[1:-1])
    return bool(np.mean(miss > 0.005 * np.ptp(mean) + 3 * error[1:-1]) < 0.2)


def _side_by_side(axis: Axis, bands: Sequence[np.ndarray]) -> None:
    """The average, and then each model with the average dashed."""
    average_color, model_color = axis.canvas.colors(2)
    for panel, band in enumerate(bands):
        style = {"panel": panel, "color": model_color if panel else average_color}
        axis.interval(band, 0.3, **style)
        axis.centre(band, **style)
        if panel:
            axis.centre(bands[0], "ref_line", panel=panel, color=average_color, linestyle="C1")
