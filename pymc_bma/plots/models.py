"""Plots with one row or line for each model."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_bma.analysis.comparison import bayes_factors, model_prior_sensitivity
from pymc_bma.analysis.population import PopulationProbabilities
from pymc_bma.analysis.sensitivity import prior_width_sensitivity
from pymc_bma.core import display
from pymc_bma.core.errors import check_counts
from pymc_bma.plots.canvas import GREY, UNIT, Canvas, Visuals
from pymc_bma.result import ModelAverage, alone, as_weighted, leading_models
from pymc_bma.selection.space.result import SpaceAverage


def heaviest(weights: xr.DataArray, count: int) -> list[str]:
    """The names of the `count` models of most weight, heaviest first."""
    check_counts(max_models=count)
    return weights["model"].values[np.argsort(-weights.values, kind="stable")[:count]].tolist()


def each_alone(result: Any, count: int, rng: np.random.Generator) -> dict[str, ModelAverage]:
    """The heaviest models, each with all the weight, by their entries in a legend."""
    leaders, weights = leading_models(result, count, rng), result.weights
    texts = display.shares(weights)
    return {f"{name} ({texts[name]})": alone(leaders, name) for name in heaviest(weights, count)}


def _rows_size(names: Collection[str]) -> tuple[float, float]:
    return max(8, 6 + 0.08 * max(map(len, names))), 1.4 + 0.35 * len(names)


def _count(result: Any) -> float:
    if isinstance(result, SpaceAverage):
        return result.space.count
    return (result if isinstance(result, xr.DataArray) else result.weights).size


def _shown(count: int, total: float) -> str:
    return f" (top {count} of {display.count(total)} models)" if count < total else ""


def plot_probabilities(
    result: Any,
    *,
    max_models: int = 20,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Prior and posterior model probabilities, with two Monte Carlo errors on each side.

    Weights of any other kind are shown alone. For `population_probabilities`, one panel has each
    model's frequency with its interval, and another its protected exceedance.

    Parameters
    ----------
    result
        Any that has one weight for each model, or that of `population_probabilities`; or the
        weights themselves, as from `stacking_weights`.
    max_models
        How many of the best models to show.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are point_estimate, error_bar and prior; for a population,
        exceedance in place of prior.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq + Ed", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_probabilities(result)
    """
    if isinstance(result, PopulationProbabilities):
        return _plot_population(result, max_models, visuals, backend, figure_kwargs)
    if isinstance(result, xr.DataArray) and result.dims == ("model",):
        weights, whole = result, result.to_dataframe("weight")
    else:
        weights, whole = as_weighted(result).weights, result.summary()
    names = heaviest(weights, max_models)
    table = whole.loc[names]
    keys = ("point_estimate", "error_bar", "prior")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=_rows_size(names))
    heights = canvas.rows(names)
    if "probability" in table:
        canvas.prior_and_posterior(table, heights)
        if isinstance(result, SpaceAverage):  # Among so many, even the best may be improbable.
            top = table[["prior", "probability"]].max(axis=None) + table["probability_mcse"].max()
            canvas.backend.xlim((-0.03 * top, 1.1 * top), canvas.targets[0])
        what = "model probability"
    else:
        error = np.asarray(table.get("weight_mcse", np.zeros(len(names))))
        canvas.intervals(table["weight"].values, error, heights)
        canvas.backend.xlim(UNIT, canvas.targets[0])
        what = f"{weights.attrs.get('weight_kind', 'model')} weight"
    canvas.label(xlabel=what + _shown(len(names), _count(result)))
    return canvas.collection


def _plot_population(
    population: PopulationProbabilities, max_models: int, *style: Any
) -> PlotCollection:
    whole = population.summary()
    table = whole.loc[heaviest(whole["frequency"].to_xarray(), max_models)]
    names, bounds = list(map(str, table.index)), table.filter(like="eti")
    width, height = _rows_size(names)
    grid: dict[str, Any] = {"size": (width + 1, height + 0.9), "panels": 2, "columns": 2}
    canvas = Canvas(("point_estimate", "error_bar", "exceedance"), *style, **grid)
    heights, color = canvas.rows(names), canvas.colors(1)[0]
    for interval, y in zip(bounds.values, heights):
        canvas.draw("error_bar", "line", interval, [y, y], color=color)
    canvas.draw("point_estimate", "scatter", table["frequency"].values, heights, color=color)
    interval = f"frequency: mean and {bounds.columns[0][3:-3]}% interval"
    canvas.label(title="Share of units that follow it", xlabel=interval)

    canvas.rows([""] * len(names), 1)
    for value, y in zip(table["protected_exceedance"], heights):
        bar = np.array([[0, value], [y - 0.25] * 2, [y + 0.25] * 2])
        canvas.draw("exceedance", "fill_between_y", *bar, panel=1, color=color, alpha=1)
    canvas.label(1, title="Probability that it is most common", xlabel="protected exceedance")
    for target in canvas.targets:
        canvas.backend.xlim(UNIT, target)
    canvas.note(
        f"The probability that all models are equally common among the {len(population.weights)} "
        f"units is {display.share(population.omnibus_risk, exact=False)} (omnibus risk). "
        f"The right panel allows for that{_shown(len(table), len(whole))}."
    )
    return canvas.collection


def plot_bayes_factors(
    result: Any,
    reference: str | None = None,
    *,
    max_models: int = 20,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Log Bayes factors, with two Monte Carlo errors on each side.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets` or `fit_choices`.
    reference
        The model that they are against. By default, that of highest evidence.
    max_models
        How many of the best models to show.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are point_estimate, error_bar and ref_line.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq + Ed", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_bayes_factors(result, "1")
    """
    table = bayes_factors(result, reference)
    table = table.loc[heaviest(table["log_bayes_factor"].to_xarray(), max_models)]
    keys = ("point_estimate", "error_bar", "ref_line")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=_rows_size(table.index))
    heights = canvas.rows([n if ok else f"{n} (unreliable)" for n, ok in table["reliable"].items()])
    canvas.draw("ref_line", "vline", 0, color=GREY, linestyle="C1")
    canvas.intervals(
        table["log_bayes_factor"].values, table["log_bayes_factor_mcse"].values, heights
    )
    against = f"log Bayes factor against the model {result.reference_model(reference)!r}"
    canvas.label(xlabel=against + _shown(len(table), _count(result)))
    return canvas.collection


def plot_sensitivity(
    probabilities: Any,
    var_names: str | Iterable[str] | None = None,
    *,
    max_models: int = 8,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """How the model probabilities move with a prior, or as the rows come in.

    Parameters
    ----------
    probabilities
        An array over `model` and one more dimension, as from `prior_width_sensitivity` or
        `sequential_probabilities`. A dimension called `scale` is drawn on a log axis. A result
        stands for its `model_prior_sensitivity`.
    var_names
        With a result, these parameters' `prior_width_sensitivity` is drawn instead, which refits.
    max_models
        How many of the best models to show.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are line and point_estimate.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq + Ed", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_sensitivity(result)
    """
    if var_names is not None:
        probabilities = prior_width_sensitivity(probabilities, var_names)
    elif not isinstance(probabilities, xr.DataArray):
        probabilities = model_prior_sensitivity(probabilities)
    if probabilities.ndim != 2 or "model" not in probabilities.dims:
        raise ValueError(f"Expected the dimension 'model' and one more, not {probabilities.dims}.")
    (dim,) = set(probabilities.dims) - {"model"}
    curves = probabilities.sortby(str(dim))
    names = heaviest(curves.max([dim]), max_models)
    canvas = Canvas(["line", "point_estimate"], visuals, backend, figure_kwargs, size=(8, 4))
    styles = {name: {"color": color} for name, color in zip(names, canvas.colors(len(names)))}
    for name, style in styles.items():
        values = curves.sel(model=name).values
        canvas.draw("line", "line", curves[dim].values, values, **style)
        if len(values) < 20:  # Show where a coarse grid was computed.
            canvas.draw("point_estimate", "scatter", curves[dim].values, values, **style)
    if dim == "scale":
        _log_axis(canvas, curves[dim].values)
    canvas.backend.ylim(UNIT, canvas.targets[0])
    default = {"scale": "scale of the prior", "rows": "rows seen"}.get(str(dim), str(dim))
    canvas.label(
        xlabel=curves[dim].attrs.get("long_name", default),
        ylabel="posterior probability" + _shown(len(names), curves.sizes["model"]),
    )
    canvas.legend(styles)
    return canvas.collection


def _log_axis(canvas: Canvas, grid: np.ndarray) -> None:
    """Label values that were computed, as plain numbers and far enough apart to be read."""
    canvas.backend.xscale(canvas.targets[0], "log")
    ticks, gap = [grid[0]], (grid[-1] / grid[0]) ** (1 / 12)
    for value in grid[1:]:
        if value > ticks[-1] * gap:
            ticks.append(value)
    canvas.draw("ticklabels", "xticks", ticks, [f"{tick:.3g}" for tick in ticks])
    if canvas.name == "matplotlib":  # It would label its minor ticks too, as in 6 x 10^-1.
        canvas.targets[0].set_xticks([], minor=True)
