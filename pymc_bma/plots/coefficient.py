"""A coefficient that only some models have."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection
from scipy.ndimage import gaussian_filter1d

from pymc_bma.analysis.entries import Entries, quantiles
from pymc_bma.analysis.inclusion import check_zero, gather_entries
from pymc_bma.averaging.average import EVIDENCE
from pymc_bma.averaging.parameters import Absent, align_all, check_absent
from pymc_bma.core.display import share
from pymc_bma.engine.smc.resampling import effective_size
from pymc_bma.plots.canvas import Canvas, Visuals
from pymc_bma.result import as_mixture
from pymc_bma.selection import SubsetAverage

MAX_PANELS = 40
NEGLIGIBLE = 1e-3  # A model with less of the heaviest one's weight would not show.
TAIL = 5e-4  # So much of each tail may lie off the axis.
POINTS = 1024


def plot_coefficient(
    result: Any,
    var_name: str,
    *,
    coords: Mapping[str, Any] | None = None,
    absent: Absent | float | str = 0,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A coefficient's averaged posterior, with the models that lack it as a spike.

    The spike's height is the weight of those models. The density given inclusion is scaled so
    that its peak is the weight of the others.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets` or `fit_choices`.
    var_name
        The variable. For `fit_subsets`, it may also be a term, or one of the coefficients.
    coords
        The labels to show. Each entry has a panel.
    absent
        Its value in the models that lack it: a number, another variable, whose density then
        replaces the spike, or a mapping as in `inclusion_summary`.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are dist and mass.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ed", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_coefficient(result, "Ed")
    """
    absent = check_absent(
        {var_name: 0, **absent} if isinstance(absent, Mapping) else {var_name: absent}
    )
    entries, coords = _entries(result, var_name, coords, absent)
    layout = entries.layout
    positions = xr.DataArray(
        np.arange(layout.size).reshape(layout.shape), layout.coords, layout.dims
    )
    shown = positions.sel(coords or {}).values.ravel()
    if not 0 < len(shown) <= MAX_PANELS:
        raise ValueError(
            f"{var_name!r} has {len(shown)} entries. Choose 1 to {MAX_PANELS} with `coords`."
        )
    columns, titles = min(len(shown), 3), entries.names
    size = (max(6, 3.4 * columns), 0.6 + 2.6 * -(-len(shown) // columns))
    grid = {"panels": len(shown), "columns": columns, "sharey": True}
    canvas = Canvas(("dist", "mass"), visuals, backend, figure_kwargs, size=size, **grid)
    what = "probability" if result.weights.attrs["weight_kind"] == EVIDENCE else "weight"
    for panel, entry in enumerate(shown):
        included = min(entries.inclusion[entry], 1)
        for present, total, color in zip((True, False), (included, 1 - included), canvas.colors(2)):
            weights = total * entries.weights(entry, present=present)
            if weights.any():
                visual = "dist" if present else "mass"
                _draw(
                    canvas,
                    visual,
                    entries.values[:, entry],
                    weights,
                    entries.parts,
                    panel=panel,
                    color=color,
                )
        text = share(included, exact=np.ptp(entries.present[:, entry].astype(int)) == 0)
        canvas.label(panel, title=f"{titles[entry]}\ninclusion {text}")
        if panel % columns == 0:
            canvas.label(panel, ylabel=what)
        canvas.backend.ylim((0, 1.05), canvas.targets[panel])
    if isinstance(absent[var_name], str):
        labels = f"models with {var_name}", f"{absent[var_name]} in the others"
        canvas.legend({label: {"color": color} for label, color in zip(labels, canvas.colors(2))})
    elif not entries.present[:, shown].all():
        spike = f"Spike: the {what} of exclusion, drawn at absent={absent[var_name]:g}"
        canvas.note(f"{spike}. A density peaks at that of inclusion.")
    return canvas.collection


def _entries(result: Any, name: str, coords: Any, absent: Absent) -> tuple[Entries, Any]:
    if isinstance(result, SubsetAverage):
        design = result.regression.family.design
        columns = np.array(design.columns, object)
        if name != "beta":
            columns = columns[
                (columns == name) | design.active(np.array(design.terms, object) == name)
            ]
        if len(columns):
            check_zero(absent[name])
            return result._coefficients, {"coefficient": list(columns), **(coords or {})}
    mixture = as_mixture(result, np.random.default_rng(0))
    alignment = align_all(mixture.evidences, mixture.matching, [name])[name]
    return gather_entries(mixture, alignment, absent)[0], coords


def _draw(
    canvas: Canvas,
    visual: str,
    values: np.ndarray,
    weights: np.ndarray,
    parts: np.ndarray,
    **style: Any,
) -> None:
    """Spikes for repeated values, and a density whose peak is the weight of the rest."""
    totals, smooth = np.bincount(parts, weights), []
    spiked = np.zeros(len(values), bool)
    for part in np.flatnonzero(totals > NEGLIGIBLE * totals.max()):
        own = (parts == part) & (weights > 0)
        if values.dtype.kind == "f" and (values[own] % 1).any() and np.ptp(values[own]):
            smooth.append(own)
        else:
            spiked |= own
    if not smooth:
        spiked = weights > 0
    levels, which = np.unique(values[spiked].astype(float), return_inverse=True)
    masses = np.bincount(which, weights[spiked])
    for level, mass in zip(levels, masses):
        canvas.draw(visual, "line", [level] * 2, [0, mass], width=3, **style)
        canvas.draw(visual, "scatter", [level], [mass], **style)
    if smooth:
        # Each model is smoothed alone, since one bandwidth would blur the narrow ones.
        curves = [_density(values[own], weights[own]) for own in smooth]
        x = np.unique(np.concatenate([grid[::8] for grid, _ in curves]))
        density = sum(np.interp(x, grid, pdf, left=0, right=0) for grid, pdf in curves)
        height = density / np.max(density) * (weights.sum() - masses.sum())
        canvas.draw(visual, "line", x, height, **style)


def _density(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A Gaussian kernel estimate that runs on until it has died out, so that sums have no steps.

    Where the draws pile up against 0 or 1, that is taken as a bound, and the estimate is reflected.
    """
    low, first, third, high = quantiles(values, weights, [TAIL, 0.25, 0.75, 1 - TAIL])
    sd = np.sqrt(np.cov(values, aweights=weights, ddof=0))
    width = 1.2 * min(sd, (third - first) / 1.34 or sd) * effective_size(weights) ** -0.2
    low, high = low - 4 * width, high + 4 * width
    low = 0 if low < 0 <= values.min() else low
    high = next((bound for bound in (0, 1) if values.max() <= bound < high), high)
    counts, edges = np.histogram(values, POINTS, (low, high), weights=weights)
    step = edges[1] - edges[0]
    return edges[:-1] + step / 2, gaussian_filter1d(counts, width / step, mode="reflect") / step
