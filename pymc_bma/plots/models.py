"""Plots with one row or line for each model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pymc_bma.comparison import bayes_factors, model_prior_sensitivity
from pymc_bma.plots.canvas import Canvas, Visuals
from pymc_bma.result import ModelAverage

GREY = "#808080"


def heaviest(weights: xr.DataArray, count: int) -> list[str]:
    """The names of the `count` models of most weight, heaviest first."""
    if count < 1:
        raise ValueError(f"max_models must be at least 1, not {count}.")
    return weights["model"].values[np.argsort(-weights.values, kind="stable")[:count]].tolist()


def _rows_size(count: int) -> tuple[float, float]:
    return 8, 1.4 + 0.35 * count


def _shown(count: int, total: int) -> str:
    return f" (top {count} of {total} models)" if count < total else ""


def plot_probabilities(
    result: ModelAverage,
    *,
    max_models: int = 20,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Prior and posterior model probabilities, with two Monte Carlo errors on each side.

    Weights of any other kind are shown alone. Visuals: point_estimate, error_bar, prior.
    """
    names = heaviest(result.weights, max_models)
    table = result.summary().loc[names]
    keys = ("point_estimate", "error_bar", "prior")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=_rows_size(len(names)))
    heights = canvas.rows(names)
    if "probability" in table:
        canvas.draw("prior", "scatter", table["prior"].values, heights, color=GREY, marker="x")
        canvas.intervals(table["probability"].values, table["probability_mcse"].values, heights)
        canvas.legend(
            {
                "posterior": {"color": canvas.colors(1)[0], "marker": "o"},
                "prior": {"color": GREY, "marker": "x", "width": 0},
            }
        )
        what = "model probability"
    else:
        canvas.intervals(table["weight"].values, np.zeros(len(names)), heights)
        what = f"{result.weight_kind} weight"
    canvas.backend.xlim((-0.03, 1.03), canvas.targets[0])
    canvas.label(xlabel=what + _shown(len(names), len(result.names)))
    return canvas.collection


def plot_bayes_factors(
    result: ModelAverage,
    reference: str | None = None,
    *,
    max_models: int = 20,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Log Bayes factors against `reference`, with two Monte Carlo errors on each side.

    Visuals: point_estimate, error_bar, ref_line.
    """
    table = bayes_factors(result, reference)
    table = table.loc[heaviest(table["log_bayes_factor"].to_xarray(), max_models)]
    keys = ("point_estimate", "error_bar", "ref_line")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=_rows_size(len(table)))
    heights = canvas.rows([n if ok else f"{n} (unreliable)" for n, ok in table["reliable"].items()])
    canvas.draw("ref_line", "vline", 0, color=GREY, linestyle="C1")
    canvas.intervals(
        table["log_bayes_factor"].values, table["log_bayes_factor_mcse"].values, heights
    )
    against = f"log Bayes factor against {result.reference_model(reference)}"
    canvas.label(xlabel=against + _shown(len(table), len(result.names)))
    return canvas.collection


def plot_sensitivity(
    probabilities: xr.DataArray | ModelAverage,
    *,
    max_models: int = 8,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """How the model probabilities move with a prior. Visuals: line, point_estimate.

    Parameters
    ----------
    probabilities
        An array over `model` and one more dimension, whose `long_name` labels the axis. A
        dimension called `scale` is drawn on a log axis. A result stands for its
        `model_prior_sensitivity`.
    """
    if isinstance(probabilities, ModelAverage):
        probabilities = model_prior_sensitivity(probabilities)
    if not isinstance(probabilities, xr.DataArray):
        raise TypeError(f"Expected a DataArray or a result, not {type(probabilities).__name__}.")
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
        canvas.backend.xscale(canvas.targets[0], "log")
    canvas.backend.ylim((-0.03, 1.03), canvas.targets[0])
    default = "scale of the prior" if dim == "scale" else str(dim)
    canvas.label(
        xlabel=curves[dim].attrs.get("long_name", default),
        ylabel="posterior probability" + _shown(len(names), curves.sizes["model"]),
    )
    canvas.legend(styles)
    return canvas.collection
