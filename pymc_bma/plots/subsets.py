"""Plots with one row for each term of a space of models."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_bma.options import check_counts
from pymc_bma.plots.canvas import GREY, Canvas, Visuals
from pymc_bma.selection.space.result import SpaceAverage
from pymc_bma.selection.subset_average import SubsetAverage


def _leading_terms(result: SpaceAverage, count: int) -> np.ndarray:
    if not isinstance(result, SpaceAverage):
        raise TypeError(
            f"This plot needs a result of fit_subsets or fit_choices, not {type(result).__name__}."
        )
    check_counts(max_terms=count)
    return np.argsort(-result.posterior.inclusion, kind="stable")[:count]


def _size(rows: int) -> tuple[float, float]:
    return 8, 1.6 + 0.24 * rows


def plot_inclusion(
    result: SpaceAverage,
    *,
    max_terms: int = 50,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Prior and posterior inclusion probabilities, with two Monte Carlo errors on each side.

    Visuals: point_estimate, error_bar, prior, guide.
    """
    terms = _leading_terms(result, max_terms)
    table = result.inclusion_summary().iloc[terms]
    keys = ("point_estimate", "error_bar", "prior", "guide")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=_size(len(terms)))
    heights = canvas.rows(list(table.index))
    for height, probability in zip(heights, table["probability"]):
        canvas.draw("guide", "line", [0, probability], [height, height], color=GREY, alpha=0.3)
    canvas.prior_and_posterior(table, heights)
    total = len(result.space.terms)
    shown = f" (top {len(terms)} of {total} terms)" if len(terms) < total else ""
    canvas.label(xlabel=f"inclusion probability{shown}")
    return canvas.collection


def plot_top_models(
    result: SpaceAverage,
    *,
    max_models: int = 50,
    max_terms: int = 50,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The terms of the most probable models. Each model is a column as wide as its probability.

    A term with one coefficient is coloured by the sign of its mean in that model.
    Visuals: cell, border.
    """
    terms = _leading_terms(result, max_terms)
    check_counts(max_models=max_models)
    members = result.posterior.members[:max_models]
    edges = np.cumsum([0, *result.summary(top=max_models)["probability"]])
    kinds = np.full(members.shape, "included", object)
    if isinstance(result, SubsetAverage):
        design = result.regression.family.design
        means = result.models.moments(members)[0][:, design.starts[:-1]]
        kinds = np.where(design.widths == 1, np.where(means > 0, "positive", "negative"), kinds)

    canvas = Canvas(("cell", "border"), visuals, backend, figure_kwargs, size=_size(len(terms)))
    colors = dict(zip(("positive", "negative", "included"), canvas.colors(3)))
    heights = canvas.rows([result.space.terms[term] for term in terms])
    cells = np.where(members, kinds, "")[:, terms]
    for height, row in zip(heights, cells.T):
        # Neighbours of one kind are drawn as one bar.
        breaks = [0, *(np.flatnonzero(row[1:] != row[:-1]) + 1), len(row)]
        for start, stop in pairwise(breaks):
            if row[start]:
                bar = edges[[start, stop]], np.full(2, height - 0.42), np.full(2, height + 0.42)
                canvas.draw("cell", "fill_between_y", *bar, color=colors[row[start]], alpha=1)
    for edge in edges[1:-1]:
        canvas.draw("border", "vline", edge, color="white", width=0.5)
    canvas.legend({k: {"color": color, "width": 6} for k, color in colors.items() if k in cells})
    canvas.backend.xlim((0, edges[-1]), canvas.targets[0])
    canvas.label(xlabel=f"cumulative probability of the top {len(members)} models")
    return canvas.collection
