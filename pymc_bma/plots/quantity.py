"""A forest plot of one quantity: each model's estimate, and the average."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.analysis.quantities import AveragedQuantity
from pymc_bma.core.display import share
from pymc_bma.core.errors import check_counts
from pymc_bma.plots.canvas import BLACK, GREY, Canvas, Visuals

MAX_PANELS = 12


def plot_quantity(
    quantity: AveragedQuantity,
    *,
    ci_prob: float | None = None,
    bound: Literal["both", "lower", "upper"] = "both",
    max_models: int = 20,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A forest plot of a quantity's median and interval in each model, and in the average.

    A point's area grows with the model's weight. An infinite bound ends in an arrow.

    Parameters
    ----------
    quantity
        From `average_quantity`. Each of its entries has a panel.
    ci_prob, bound
        As in `AveragedQuantity.summary`. A one-sided bar runs from the bound to the median.
    max_models
        How many of the heaviest models to show.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are point_estimate, error_bar, ref_line, and numbers, the
        columns of text beside a single entry.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_quantity(bma.average_quantity(result, "sigma", name="noise"))
    """
    if not isinstance(quantity, AveragedQuantity):
        raise TypeError(f"Expected the result of average_quantity, not {type(quantity).__name__}.")
    check_counts(max_models=max_models)
    if (count := quantity.moments.mean.size) > MAX_PANELS:
        raise ValueError(
            f"The quantity has {count} entries. Select at most {MAX_PANELS} in its function."
        )
    percent = f"{100 * validate_ci_prob(ci_prob):g}%"
    whole = quantity.summary(ci_prob, by_model=True, bound=bound)
    tables = {quantity.name: whole}
    if whole.index.nlevels > 1:
        tables = {name: own.droplevel("entry") for name, own in whole.groupby("entry", sort=False)}
    models = len(whole) // count - 1
    rows = [*range(min(models, max_models)), models]
    names = list(next(iter(tables.values())).index[rows])
    numbers = count == 1 and (visuals or {}).get("numbers", True) is not False
    columns = min(count, 4)
    size = (
        2.5 + 0.08 * max(map(len, names)) + (6 if count == 1 else 2.4 * columns),
        (1.3 + 0.35 * len(rows)) * -(-count // columns),
    )
    grid = (
        {"panels": 2, "columns": 2, "width_ratios": [3, 2]}
        if numbers
        else {"panels": count, "columns": columns}
    )
    keys = ("point_estimate", "error_bar", "ref_line", "numbers")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=size, **grid)
    interval = f"{percent} interval" if bound == "both" else f"{percent} {bound} bound"
    for panel, (name, table) in enumerate(tables.items()):
        table = table.iloc[rows]
        heights = canvas.rows(names if panel % columns == 0 else [""] * len(names), panel)
        _forest(canvas, panel, table, heights)
        canvas.label(panel, xlabel=f"{name}, median and {interval}" if count == 1 else name)
    if numbers:
        _numbers(canvas, table, heights, interval)
    else:
        canvas.title(f"median and {interval}" if count > 1 else "")
    return canvas.collection


def _forest(canvas: Canvas, panel: int, table: pd.DataFrame, heights: np.ndarray) -> None:
    values = table.loc[:, "median":].to_numpy()
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    margin = 0.08 * (high - low) or 0.5
    drawn = values.clip(low - margin, high + margin)
    canvas.draw("ref_line", "vline", drawn[-1, 0], panel=panel, color=GREY, linestyle="C1", width=1)
    for row, (y, weight) in enumerate(zip(heights, table["weight"])):
        last = row == len(heights) - 1
        style: dict[str, Any] = {"panel": panel, "color": BLACK if last else canvas.colors(1)[0]}
        canvas.draw(
            "error_bar",
            "line",
            [drawn[row].min(), drawn[row].max()],
            [y, y],
            width=2.5 if last else 1.5,
            **style,
        )
        for end in set(drawn[row][np.isinf(values[row])]):
            canvas.draw(
                "error_bar", "scatter", [end], [y], marker=">" if end > high else "<", **style
            )
        if np.isfinite(values[row, 0]):
            point = (
                {"marker": "D", "size": 70} if last else {"marker": "s", "size": 12 + 130 * weight}
            )
            canvas.draw("point_estimate", "scatter", [values[row, 0]], [y], **point, **style)


def _numbers(canvas: Canvas, table: pd.DataFrame, heights: np.ndarray, interval: str) -> None:
    """The second panel holds only text."""
    values = table.loc[:, "median":].to_numpy()
    finite = values[np.isfinite(values)]
    # Three digits of the typical width between the values, and the same decimals in every row.
    scale = (
        np.median(np.ptp(values[np.isfinite(values).all(axis=1)], axis=1))
        if np.isfinite(values).all(axis=1).any()
        else 0
    )
    decimals = max(0, 1 - int(np.floor(np.log10(scale or np.abs(finite).max(initial=0) or 1))))
    form = f".{decimals + 1}f" if decimals < 6 and np.abs(finite).max(initial=0) < 1e6 else ".3g"
    texts = [[f"{value:{form}}" for value in row] for row in values]
    columns = {
        (0.12, "weight"): [*map(share, table["weight"].iloc[:-1]), ""],
        (0.38, "median"): [row[0] for row in texts],
        (0.76, interval): [" to ".join(row[1:]) for row in texts],
    }
    canvas.rows([""] * len(heights), 1)
    canvas.backend.xlim((0, 1), canvas.targets[1])
    canvas.backend.remove_axis(canvas.targets[1], axis="both")
    for (x, header), cells in columns.items():
        for y, text in zip([0.85, *heights], [header, *cells]):
            canvas.draw("numbers", "text", x, y, text, panel=1, color=BLACK, size=10)
