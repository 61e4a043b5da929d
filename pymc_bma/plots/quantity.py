"""An averaged quantity beside each model's: as a forest, a curve or a caterpillar."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import product
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.analysis.quantities import AveragedQuantity, Quantity, average_quantity
from pymc_bma.averaging.parameters import Absent
from pymc_bma.core.display import share
from pymc_bma.core.draws import as_names
from pymc_bma.core.errors import check_counts
from pymc_bma.core.labels import layout_of
from pymc_bma.interface import Result
from pymc_bma.plots.canvas import BLACK, GREY, Canvas, Visuals
from pymc_bma.plots.curves import BAND, MOST_PANELS, as_text, axis_name, draw_dimension, positions

LEAST_POINTS = 4  # Fewer are shown one by one, and not as a curve.
MOST_NAMED_ROWS = 100  # Of a caterpillar. More names would not fit on a page.


def plot_quantity(
    quantity: Any,
    var_name: Quantity | Mapping[str, Quantity] | None = None,
    *,
    absent: Absent | float | str | None = None,
    kind: Literal["auto", "forest", "curve", "caterpillar"] = "auto",
    x: str | None = None,
    by: str | Iterable[str] | None = None,
    observed: xr.DataArray | pd.Series | None = None,
    reference: float | None = None,
    ci_prob: float | None = None,
    bound: Literal["both", "lower", "upper"] = "both",
    max_models: int | None = None,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A quantity's averaged median and interval, beside each model's.

    Parameters
    ----------
    quantity
        From `average_quantity`, or a result of `fit`, `fit_subsets` or `fit_choices`.
    var_name, absent
        With a result: the variable or function to average, as `average_quantity` takes them.
    kind
        A "curve" runs along one dimension, with a panel for each value of the others. A "forest"
        has a panel for each entry and a row for each model. A "caterpillar" has a row for each
        entry, ranked. By default, a dimension of numbers or dates gives a curve, and otherwise
        up to 12 entries give a forest.
    x
        The dimension along which a curve runs. By default, the longest of numbers or dates.
    by
        Dimensions whose values share a panel, as one averaged curve each, with no single models.
    observed
        Points to draw with the curves. It has the quantity's dimensions, with labels of its own.
    reference
        A value to mark by a line, such as a relative risk of 1.
    ci_prob, bound
        As in `AveragedQuantity.summary`. A one-sided interval runs from the bound to the median.
    max_models
        How many of the heaviest models to show: by default 20 in a forest, and otherwise 6.
    backend, visuals, figure_kwargs
        As for all plots. Curves have the visuals pe_line, ci_band, observed_scatter and ref_line.
        The others have point_estimate, error_bar and ref_line; a forest also has numbers, the
        text beside a single entry, and a caterpillar has models.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> _ = bma.plot_quantity(result, "sigma")
    """
    if isinstance(quantity, Result) and var_name is not None:
        quantity = average_quantity(quantity, var_name, absent=absent, random_seed=0)
    elif not isinstance(quantity, AveragedQuantity) or var_name is not None or absent is not None:
        raise TypeError(
            'Give a result and a variable, as in `plot_quantity(result, "sigma")`, or else only '
            'a quantity, as in `plot_quantity(average_quantity(result, "sigma"))`.'
        )
    if kind not in ("auto", "forest", "curve", "caterpillar"):
        raise ValueError(f"kind must be 'auto', 'forest', 'curve' or 'caterpillar', not {kind!r}.")
    if max_models is not None:
        check_counts(max_models=max_models)
    table = quantity.summary(ci_prob, by_model=True, bound=bound)
    average, models = _bands(quantity, table, max_models or 6)
    along = x or _curve_dimension(average)
    wants_curve = x is not None or by is not None or observed is not None
    if wants_curve and kind not in ("auto", "curve"):
        raise ValueError(f"x, by and observed are for curves, and not for a {kind}.")
    if kind == "auto":
        few = average[0].size <= MOST_PANELS
        kind = "curve" if along or wants_curve else "forest" if few else "caterpillar"

    percent, options = f"{100 * validate_ci_prob(ci_prob):g}%", (visuals, backend, figure_kwargs)
    interval = f"{percent} interval" if bound == "both" else f"{percent} {bound} bound"
    name, colours = quantity.label, as_names(by) or []
    if kind == "forest":
        canvas = _forests(name, quantity.name, table, interval, max_models or 20, options)
    elif kind == "caterpillar":
        canvas = _caterpillar(name, average, models, options)
    else:
        if not (dims := [dim for dim in average.dims[1:] if dim not in colours]):
            raise ValueError(f"{name!r} has no dimension for a curve to run along.")
        along = along if x or along in dims else max(dims, key=average.sizes.__getitem__)
        if isinstance(observed, pd.Series):
            has_one_level = observed.index.nlevels == 1
            observed = (observed.rename_axis(along) if has_one_level else observed).to_xarray()
        canvas = draw_dimension(average, models, observed, along, colours, name, options)
    if kind != "forest":
        credible = interval.replace(" ", " credible ", 1)
        noise = ", without observation noise" * (kind == "curve")
        canvas.note(f"Medians, and the average's {credible}{noise}.")
    if reference is not None:
        for panel in range(min(len(canvas.targets), average[0].size)):
            mark = "hline" if kind == "curve" else "vline"
            canvas.draw("ref_line", mark, reference, panel=panel, color=GREY, width=1)
    return canvas.collection


def _bands(
    quantity: AveragedQuantity, table: pd.DataFrame, max_models: int
) -> tuple[xr.DataArray, dict[str, xr.DataArray]]:
    """The rows of the summary by model, back in the quantity's shape."""
    (draws,) = quantity.idata["posterior"].data_vars.values()
    layout = layout_of(draws)
    values = table.loc[:, "median":].to_numpy()
    ends = np.column_stack([values[:, 0], values.min(axis=1), values.max(axis=1)])
    *bands, average = (
        xr.DataArray(own.T.reshape(3, *layout.shape), layout.coords, (BAND, *layout.dims))
        for own in ends.reshape(-1, layout.size, 3)
    )
    rows = table.iloc[:: layout.size]
    titles = map(
        "{} ({})".format, rows.index.get_level_values(0), _shares(rows["weight"].iloc[:-1])
    )
    return average, dict(zip(titles, bands[:max_models]))


def _shares(weights: pd.Series) -> list[str]:
    """Only models of some weight are listed, so none of several has it all."""
    return [share(weight, exact=len(weights) == 1) for weight in weights]


def _curve_dimension(average: xr.DataArray) -> Hashable | None:
    """The longest dimension whose labels are numbers or dates, if they do not just name things."""
    found = []
    for dim in average.dims[1:]:
        labels = positions(average.get_index(dim))
        if labels.dtype.kind not in "fiuM" or len(labels) < LEAST_POINTS:
            continue
        if labels.dtype.kind in "iu" and (np.diff(labels) == 1).all():
            # 1, 2, 3 may be days or districts. Only days have neighbours that are alike, which
            # von Neumann's ratio measures: it is 2 for independent values, and 0 for a curve.
            medians = average[0].where(np.isfinite)
            steps, spread = medians.diff(dim) ** 2, (medians - medians.mean([dim])) ** 2
            if dim not in average.coords or "_dim_" in str(dim) or steps.sum() > spread.sum():
                continue
        found.append(dim)
    return max(found, key=average.sizes.__getitem__, default=None)


def _caterpillar(
    name: str, average: xr.DataArray, models: Mapping[str, xr.DataArray], options: tuple[Any, ...]
) -> Canvas:
    """A row for each entry, from the highest median down."""
    labels = map(average.get_index, average.dims[1:])
    names = np.array([", ".join(map(as_text, entry)) for entry in product(*labels)])
    order = np.argsort(-average.values[0].ravel(), kind="stable")
    centre, low, high = average.values.reshape(3, -1)[:, order]
    named = len(names) <= MOST_NAMED_ROWS
    size = (8, 1.6 + min(0.3, max(0.14, 6 / len(names))) * len(names)) if named else (8, 7)
    canvas = Canvas(("point_estimate", "error_bar", "ref_line", "models"), *options, size=size)
    rows = ", ".join(axis_name(average, dim) for dim in average.dims[1:])
    if named:
        heights = canvas.rows(names[order].tolist())
    else:
        heights, rows = len(names) - np.arange(len(names)), f"rank of {rows}, from the lowest"
    finite = average.values[np.isfinite(average.values)]
    limits = (finite.min(), finite.max()) if finite.size else (0, 0)
    # One line with gaps, since thousands of lines are slow to draw.
    bars = np.column_stack([low, high, np.full(len(low), np.nan)]).clip(*limits).ravel()
    canvas.draw("error_bar", "line", bars, np.repeat(heights, 3), color=GREY, width=1.2)
    styles: dict[str, dict[str, Any]] = {"average": {"color": BLACK, "marker": "o"}}
    for (title, own), color in zip(models.items(), canvas.colors(len(models))) if named else ():
        styles[title] = {"color": color}
        medians = own.values[0].ravel()[order]
        canvas.draw("models", "scatter", medians, heights, color=color, marker="|", size=50)
    canvas.draw("point_estimate", "scatter", centre, heights, color=BLACK, size=12)
    canvas.label(xlabel=name, ylabel=rows)
    canvas.legend(styles)
    return canvas


def _forests(
    name: str,
    stored: str,
    whole: pd.DataFrame,
    interval: str,
    max_models: int,
    options: tuple[Any, ...],
) -> Canvas:
    """A point's area grows with the model's weight. An infinite bound ends in an arrow.

    `stored` is the name that the table's entries start with.
    """
    tables = {name: whole}
    if whole.index.nlevels > 1:
        tables = {
            name + key.removeprefix(stored): own.droplevel("entry")
            for key, own in whole.groupby("entry", sort=False)
        }
    if (count := len(tables)) > MOST_PANELS:
        raise ValueError(f"A forest has at most {MOST_PANELS} entries, and {name!r} has {count}.")
    models = len(whole) // count - 1
    rows = [*range(min(models, max_models)), models]
    names = list(next(iter(tables.values())).index[rows])
    numbers = count == 1 and (options[0] or {}).get("numbers", True) is not False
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
    canvas = Canvas(keys, *options, size=size, **grid)
    for panel, (name, table) in enumerate(tables.items()):
        table = table.iloc[rows]
        heights = canvas.rows(names if panel % columns == 0 else [""] * len(names), panel)
        _forest(canvas, panel, table, heights)
        canvas.label(panel, xlabel=f"{name}, median and {interval}" if count == 1 else name)
    if numbers:
        _numbers(canvas, table, heights, interval)
    else:
        canvas.title(f"median and {interval}" if count > 1 else "")
    if models > max_models:
        canvas.note(f"The {max_models} heaviest models are shown. The average is of all.")
    return canvas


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
        (0.12, "weight"): [*_shares(table["weight"].iloc[:-1]), ""],
        (0.38, "median"): [row[0] for row in texts],
        (0.76, interval): [" to ".join(row[1:]) for row in texts],
    }
    canvas.rows([""] * len(heights), 1)
    canvas.backend.xlim((0, 1), canvas.targets[1])
    canvas.backend.remove_axis(canvas.targets[1], axis="both")
    for (x, header), cells in columns.items():
        for y, text in zip([0.85, *heights], [header, *cells]):
            canvas.draw("numbers", "text", x, y, text, panel=1, color=BLACK, size=10)
