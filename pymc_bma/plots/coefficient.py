"""A coefficient that only some models have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from arviz_stats.base import array_stats
from scipy.special import softmax

from pymc_bma.analysis.comparison import all_draws
from pymc_bma.averaging.average import EVIDENCE
from pymc_bma.averaging.moments import entry_names
from pymc_bma.averaging.parameters import align_all, check_absent
from pymc_bma.core.display import share
from pymc_bma.plots.canvas import Canvas, Visuals
from pymc_bma.result import ModelAverage, as_model_average

MAX_PANELS = 40


def plot_coefficient(
    result: ModelAverage,
    var_name: str,
    *,
    coords: Mapping[str, Any] | None = None,
    absent: float = 0,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A coefficient's averaged posterior, with the models that lack it as a mass at `absent`.

    The spike's height is the weight of those models. The density given inclusion is scaled so
    that its peak is the weight of the others. Visuals: dist, mass.

    Parameters
    ----------
    coords
        The labels to show. Each entry has a panel.
    """
    result = as_model_average(result)
    check_absent({var_name: absent})
    alignment = align_all(result.evidences, result.matching, [var_name])[var_name]
    layout = alignment.layout
    positions = xr.DataArray(
        np.arange(layout.size).reshape(layout.shape), layout.coords, layout.dims
    )
    entries = positions.sel(coords or {}).values.ravel()
    if not 0 < len(entries) <= MAX_PANELS:
        raise ValueError(
            f"{var_name!r} has {len(entries)} entries. Choose 1 to {MAX_PANELS} with `coords`."
        )
    draws = [all_draws(result, alignment, model, absent)[:, entries] for model in result.names]
    present = alignment.presence(result.names)[:, entries]
    titles = np.array(entry_names(var_name, layout))[entries]
    columns = min(len(entries), 3)
    size = (max(6, 3.4 * columns), 0.6 + 2.6 * -(-len(entries) // columns))
    grid = {"panels": len(entries), "columns": columns, "sharey": True}
    canvas = Canvas(("dist", "mass"), visuals, backend, figure_kwargs, size=size, **grid)
    for panel, title in enumerate(titles):
        log_weights = np.where(present[:, panel], result.log_weights, -np.inf)
        included = np.exp(log_weights).sum()
        if included > 0:
            _draw_included(canvas, panel, [d[:, panel] for d in draws], log_weights)
        if not present[:, panel].all():
            color, mass = canvas.colors(2)[1], 1 - included
            canvas.draw("mass", "line", [absent] * 2, [0, mass], panel=panel, color=color, width=3)
            canvas.draw("mass", "scatter", [absent], [mass], panel=panel, color=color)
        canvas.label(panel, title=f"{title}\ninclusion {share(included)}")
        if panel % columns == 0:
            canvas.label(
                panel, ylabel="probability" if result.weight_kind == EVIDENCE else "weight"
            )
        canvas.backend.ylim((0, 1.05), canvas.targets[panel])
    return canvas.collection


def _draw_included(
    canvas: Canvas, panel: int, draws: list[np.ndarray], log_weights: np.ndarray
) -> None:
    """Each model is smoothed alone, since one bandwidth would blur the narrow ones."""
    weights, included = softmax(log_weights), np.exp(log_weights).sum()
    parts = [(w, values) for w, values in zip(weights, draws) if w > 1e-3 * weights.max()]
    color = canvas.colors(1)[0]
    smooth, masses = [], dict[float, float]()
    for weight, values in parts:
        if values.dtype.kind == "f" and np.ptp(values):
            smooth.append((weight, *array_stats.kde(values.astype(float))[:2]))
            continue
        for value, count in zip(*np.unique(values.astype(float), return_counts=True)):
            masses[value] = masses.get(value, 0) + included * weight * count / len(values)
    for value, mass in masses.items():
        canvas.draw("dist", "line", [value] * 2, [0, mass], panel=panel, color=color, width=3)
    if smooth:
        x = np.unique(np.concatenate([grid[::4] for _, grid, _ in smooth]))
        density = sum(w * np.interp(x, grid, pdf, left=0, right=0) for w, grid, pdf in smooth)
        height = density / np.max(density) * (included - sum(masses.values()))
        canvas.draw("dist", "line", x, height, panel=panel, color=color)
