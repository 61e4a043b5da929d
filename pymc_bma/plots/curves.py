"""Curves with bands: the drawing that quantities, predictions and forecasts share.

A band is an array whose first axis holds the centre, the lower end and the upper end.
"""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.inputs import as_dates
from pymc_bma.plots.canvas import BLACK, GREY, Canvas

BAND = "__band__"
"""The name of a band's first dimension."""

MOST_PANELS = 12
MOST_CURVES = 10  # In one panel: as many as there are colours.
MOST_TICKS = 12
CENSORED: dict[int, dict[str, Any]] = {
    side: {"marker": marker, "size": 36, "alpha": 0.7} for side, marker in {-1: "v", 1: "^"}.items()
}


class Points(NamedTuple):
    """Observations. `censored` is -1 or 1 where the true value lies below or above `y`."""

    x: np.ndarray
    y: np.ndarray
    censored: np.ndarray | int = 0


class Axis:
    """Curves and bands along numbers or dates; or points and bars at the levels of a factor."""

    def __init__(self, canvas: Canvas, along: np.ndarray, levels: bool = False) -> None:
        levels = levels or along.dtype.kind in "OUSb"
        self.canvas, self.levels = canvas, pd.Index(along) if levels else None
        self.along = np.arange(len(along)) if levels else along
        shown = slice(None, None, -(-len(along) // MOST_TICKS))
        for panel, target in enumerate(canvas.targets):
            if levels:
                ticks = [canvas.literal(as_text(level)) for level in along[shown]]
                canvas.draw("ticklabels", "xticks", self.along[shown], ticks, panel=panel)
                canvas.backend.xlim((-0.5, len(along) - 0.5), target)
            elif along.dtype.kind == "M":
                canvas.date_ticks(panel)

    def dodged(self, place: int, curves: int) -> "Axis":
        """The axis for one of several curves, whose bars would otherwise hide each other."""
        moved = copy(self)
        if self.levels is not None:
            moved.along = self.along + (place - (curves - 1) / 2) * min(0.1, 0.5 / curves)
        return moved

    def scatter(self, points: Points | None, **style: Any) -> None:
        if points is None:
            return
        x, y, censored = np.broadcast_arrays(*points)
        shown = np.ones(len(x), bool)
        if self.levels is not None:
            places = self.levels.get_indexer(x)
            x, shown = self.along[places] - 0.04, places >= 0
        for side in np.unique(censored):
            own = shown & (censored == side)
            marks = CENSORED[side] if side else {}
            self.canvas.draw("observed_scatter", "scatter", x[own], y[own], **style | marks)

    def interval(self, band: np.ndarray, alpha: float, **style: Any) -> None:
        if self.levels is None:
            self.canvas.draw(
                "ci_band", "fill_between_y", self.along, *band[1:3], alpha=alpha, **style
            )
            return
        for at, *ends in zip(self.along, *band[1:3]):
            self.canvas.draw("ci_band", "line", [at, at], ends, width=1.5, **style)

    def centre(self, band: np.ndarray, visual: str = "pe_line", **style: Any) -> None:
        self.canvas.draw(visual, "line", self.along, band[0], **style)
        if visual == "pe_line" and (self.levels is not None or len(self.along) == 1):
            dots = {key: style[key] for key in ("color", "panel") if key in style}
            self.canvas.draw(visual, "scatter", self.along, band[0], size=25, **dots)

    def overlay(
        self, average: np.ndarray, models: Mapping[str, np.ndarray], panel: int = 0
    ) -> dict[str, dict[str, Any]]:
        """The average with its band, and each model's line. Returns the legend's entries."""
        styles: dict[str, dict[str, Any]] = {"average": {"color": BLACK, "width": 2.5}}
        self.interval(average, 0.25, color=GREY, panel=panel)
        if self.levels is None and len(self.along) == 1:  # A band of one point has no area.
            ends = np.repeat(self.along, 2), average[1:3, 0]
            self.canvas.draw("ci_band", "line", *ends, color=GREY, panel=panel)
        self.centre(average, panel=panel, **styles["average"])
        for (title, band), color in zip(models.items(), self.canvas.colors(len(models))):
            styles[title] = {"color": color, "width": 1.2}
            self.centre(band, panel=panel, **styles[title])
        return styles

    def compare(
        self,
        bands: Mapping[str, np.ndarray],
        points: Mapping[str, Points | None],
        panel: int = 0,
        size: float = 10,
    ) -> dict[str, dict[str, Any]]:
        """Several averages, each with its observations. Returns the legend's entries."""
        colors = self.canvas.colors(len(bands))
        styles = {title: {"color": color} for title, color in zip(bands, colors)}
        for place, (title, style) in enumerate(styles.items()):
            own = self.dodged(place, len(styles))
            own.scatter(points.get(title), panel=panel, size=size, **style)
            own.interval(bands[title], 0.2, panel=panel, **style)
            own.centre(bands[title], panel=panel, **style)
        return styles


def as_text(value: Any) -> str:
    """A label, with a number in few digits and a date without its midnight."""
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 999 < abs(float(value)) < 1e9 else f"{value:.3g}"
    if isinstance(value, np.datetime64 | pd.Timestamp):
        return str(pd.Timestamp(value)).removesuffix(" 00:00:00")
    return str(value)


def positions(labels: pd.Index) -> np.ndarray:
    """Labels as a backend can place them: periods at their starts, and durations in days."""
    if (dates := as_dates(labels)) is not None:
        return dates.to_numpy()
    if isinstance(labels, pd.TimedeltaIndex):
        return (labels / pd.Timedelta(days=1)).to_numpy()
    return labels.to_numpy()


def axis_name(array: xr.DataArray, dim: Hashable) -> str:
    """What to call a dimension on an axis."""
    in_days = isinstance(array.get_index(dim), pd.TimedeltaIndex)
    return array[dim].attrs.get("long_name", str(dim)) + " (days)" * in_days


def cells(array: xr.DataArray, dims: Sequence[Hashable]) -> dict[str, dict[Hashable, int]]:
    """The position of each combination of some dimensions' labels, by its title."""
    titles = []
    for dim in dims:
        labels = array.get_index(dim)
        own = [as_text(label) for label in labels]
        own = own if len(set(own)) == len(own) else list(map(str, labels))
        bare = labels.dtype.kind in "OUS" and len(dims) == 1
        titles.append([text if bare else f"{dim} = {text}" for text in own])
    places = product(*(range(array.sizes[dim]) for dim in dims))
    return {", ".join(own): dict(zip(dims, at)) for own, at in zip(product(*titles), places)}


def panel_grid(panels: int) -> dict[str, Any]:
    """The keywords of a `Canvas` for so many panels of curves and a legend."""
    if panels > MOST_PANELS:
        raise ValueError(
            f"This would take {panels} panels. Select at most {MOST_PANELS} combinations of the "
            "other dimensions, as the function given to average_quantity can."
        )
    columns = {1: 1, 2: 2, 4: 2}.get(panels, 3)
    size = (8.5, 4.5) if panels == 1 else (2.3 + 3.2 * columns, 0.9 + 2.7 * -(-panels // columns))
    return {"size": size, "panels": panels, "columns": columns, "sharey": True}


def label_panels(canvas: Canvas, titles: Sequence[str], xlabel: str, ylabel: str) -> None:
    """Each panel's title, and the axes' names along the left and lower edges."""
    for panel, title in enumerate(titles):
        if title:
            canvas.label(panel, title=title)
        if panel + canvas.columns >= len(titles):
            canvas.label(panel, xlabel=xlabel)
        if panel % canvas.columns == 0:
            canvas.label(panel, ylabel=ylabel)


def draw_dimension(
    average: xr.DataArray,
    models: Mapping[str, xr.DataArray],
    observed: xr.DataArray | None,
    x: Hashable,
    by: Sequence[Hashable],
    ylabel: str,
    canvas_options: tuple[Any, ...],
) -> Canvas:
    """Bands along the dimension `x`: a colour for each value of `by`, and a panel for the rest.

    `observed` goes by label, and may have a coordinate `censored`. With `by`, there are no models.
    """
    dims = [dim for dim in average.dims if dim != BAND]
    if unknown := [dim for dim in (x, *by) if dim not in dims]:
        raise ValueError(f"There is no dimension {unknown[0]!r}. The dimensions are {dims}.")
    if x in by or len(colours := cells(average, by)) > MOST_CURVES:
        raise ValueError(f"by must name other dimensions than x, of at most {MOST_CURVES} values.")
    if observed is not None and set(observed.dims) != set(dims):
        raise ValueError(f"observed must have the dimensions {dims}, not {list(observed.dims)}.")
    panels = cells(average, [dim for dim in dims if dim not in (x, *by)])
    keys = ("pe_line", "ci_band", "ref_line", "observed_scatter")
    canvas = Canvas(keys, *canvas_options, **panel_grid(len(panels)))
    along = positions(average.get_index(x))
    order = np.arange(len(along)) if along.dtype.kind in "OUS" else np.argsort(along, kind="stable")
    axis = Axis(canvas, along[order])

    def band(array: xr.DataArray, cell: Mapping[Hashable, int]) -> np.ndarray:
        return array.isel(cell).transpose(BAND, x).values[:, order]

    def points(cell: Mapping[Hashable, int]) -> Points | None:
        labels = {dim: average.get_index(dim)[place] for dim, place in cell.items()}
        if observed is None or any(at not in observed.get_index(d) for d, at in labels.items()):
            return None
        own = observed.isel({d: observed.get_index(d).get_loc(at) for d, at in labels.items()})
        return Points(positions(own.get_index(x)), own.values, own.coords.get("censored", 0))

    for panel, cell in enumerate(panels.values()):
        if by:
            bands = {title: band(average, cell | own) for title, own in colours.items()}
            dots = {title: points(cell | own) for title, own in colours.items()}
            styles = axis.compare(bands, dots, panel)
        else:
            lines = {title: band(own, cell) for title, own in models.items()}
            styles = axis.overlay(band(average, cell), lines, panel)
            axis.scatter(points(cell), panel=panel, color=BLACK, size=10)
    label_panels(canvas, list(panels), axis_name(average, x), ylabel)
    canvas.legend(styles)
    return canvas


def band_words(probability: float, *, is_response: bool) -> str:
    """What a band is, for the note under a figure."""
    if is_response:
        return f"{100 * probability:g}% predictive interval, observation noise included"
    return f"{100 * probability:g}% credible interval, without observation noise"


def mean_band(draws: xr.DataArray, probability: float) -> xr.DataArray:
    """The mean and the equal-tailed interval of draws."""
    values = draws.transpose("chain", "draw", ...).values.astype(float)
    tails = np.quantile(values, [(1 - probability) / 2, (1 + probability) / 2], axis=(0, 1))
    layout = draws.isel(chain=0, draw=0, drop=True)
    return xr.DataArray([values.mean(axis=(0, 1)), *tails], layout.coords, (BAND, *layout.dims))
