"""Each model's prediction beside the average."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.display import share
from pymc_bma.core.draws import as_names
from pymc_bma.core.errors import check_counts
from pymc_bma.mixing import HierarchicalStacking
from pymc_bma.plots.canvas import BLACK, GREY, Canvas, Visuals
from pymc_bma.plots.curves import FittedRows, one_column
from pymc_bma.plots.models import heaviest
from pymc_bma.result import alone, as_mixture, as_result, leading_models
from pymc_bma.selection import SubsetAverage

MOST_LEVELS = 10  # Of `by`: as many as there are colours.
SHORT_NAME = 8  # A longer one leaves a small panel's label no room for the rest of its line.
MOST_HELD = 4  # Inputs whose held values are named under the axis.


def plot_predictions(
    result: Any,
    x: str,
    data: Any = None,
    *,
    var_name: str | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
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

    Binomial data are shown as proportions.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets`, `fit_choices` or `hierarchical_stacking`.
    x
        The input on the horizontal axis.
    data, coords
        New inputs, as for `predict`. By default `x` runs over its fitted range, other numbers are
        at their medians, factors at their most common levels, and a formula's groups are typical.
    var_name
        An observed variable or a deterministic. By default the first observed variable or, for
        binomial data, its probability.
    overlay
        Whether to draw the models' means and the average in one panel, instead of one each.
    by
        One or more inputs with few values. One panel then shows the average at each combination,
        as in an interaction plot, and no single models.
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
    # Each row's band needs only that row's mixture, so the weights may vary by row.
    models = result.result if isinstance(result, HierarchicalStacking) else result
    if isinstance(as_result(result), SubsetAverage):
        fitted = FittedRows.of_subsets(result)
    else:
        fitted = FittedRows.of_fits(as_mixture(models, rng), var_name)
    name, every_category = var_name or fitted.chance or fitted.response, False
    if fitted.counts or category is not None:
        every_category = category is None
        if every_category and (overlay or by is not None):
            raise ValueError(f"With overlay or by, choose a category from {list(fitted.counts)}.")
        fitted = fitted.of_category(next(iter(fitted.counts)) if every_category else category)
        name = "mu" if name == fitted.response else name
    band = partial(_band, name, x, probability, fitted=fitted, coords=coords, random_seed=rng)
    held: dict[str, Any] = {}
    if data is not None:
        data = as_data(data)
        along, average = band(result, data)
    else:
        try:
            data, held = fitted.along(x, same_rows=False)
            typical = partial(band, new_groups="typical" if fitted.groups - {x} else None)
            along, average = typical(result, data)
            band = typical
        except ValueError:  # A model holds a plain array with a value for each fitted row.
            data, held = fitted.along(x, same_rows=True)
            band = partial(band, same_rows=True)
            along, average = band(result, data)

    curves, points, weights = {}, {}, result.weights
    if isinstance(result, HierarchicalStacking):
        weights = weights.mean([dim for dim in weights.dims if dim != "model"]).rename(
            "mean weight"
        )
    only_averages = every_category or by is not None
    single = overlay or only_averages
    if every_category:
        for title in fitted.counts:
            one = fitted.of_category(title)
            curves[title], points[title] = band(result, data, fitted=one)[1], one.points(x)
    elif by is not None:
        levels = _levels(fitted, as_names(by) or [], x)
        held = {input_: value for input_, value in held.items() if input_ not in levels}
        count = len(one_column(data[x], x))
        for _, cell in levels.drop_duplicates().sort_values(list(levels)).astype(object).iterrows():
            title = (
                f"{cell.index[0]} = {cell.item()}" if len(cell) == 1 else ", ".join(map(str, cell))
            )
            at = {input_: np.repeat(value, count) for input_, value in cell.items()}
            curves[title] = band(result, {**data, **at})[1]
            points[title] = fitted.points(x, (levels == cell).all(axis=1).to_numpy())
    else:
        leaders = leading_models(models, max_models, rng)
        for model in heaviest(weights, max_models):
            weight = share(weights.sel(model=model).item())
            title = f"{model} ({weight})" if overlay else f"{model}\n{weights.name} {weight}"
            curves[title] = band(alone(leaders, model), data)[1]

    panels = 1 if single else 1 + len(curves)
    columns = {1: 1, 2: 2, 4: 2}.get(panels, 3)
    size = (8.5, 4.5) if single else (3.6 * columns, 0.4 + 3 * -(-panels // columns))
    keys = ("pe_line", "ci_band", "ref_line", "observed_scatter")
    grid: dict[str, Any] = {"size": size, "panels": panels, "columns": columns, "sharey": True}
    canvas = Canvas(keys, visuals, backend, figure_kwargs, **grid)
    binomial = fitted.trials is not None
    is_chance = binomial and 0 <= average.min() <= average.max() <= 1
    # A deterministic need not be on the response's scale, so the data are drawn only if asked for.
    with_data = name == fitted.response or is_chance or canvas.visuals.get("observed_scatter")
    axis = _Axis(canvas, along, x in fitted.factors or along.dtype.kind in "OUSb")
    dots = {"color": BLACK, "size": 24} if binomial else {"color": GREY, "size": 8}
    what = f"proportion of {name}" if binomial and name == fitted.response else name
    if fitted.counts:
        what = "probability" if every_category else f"probability of {category}"
    elif name == fitted.chance and fitted.from_formula:
        what = f"probability of {fitted.response}"
    for panel in range(panels):
        if with_data and not only_averages:
            axis.scatter(fitted.points(x), panel=panel, **dots)
        canvas.label(panel, xlabel=x + (_held(held) if single else ""))
        if panel % columns == 0:
            gap = " " if single or len(what) < SHORT_NAME else "\n"
            canvas.label(panel, ylabel=f"{what},{gap}mean and {100 * probability:g}% interval")
    if only_averages:
        styles = {
            title: {"color": color} for title, color in zip(curves, canvas.colors(len(curves)))
        }
        for place, (title, style) in enumerate(styles.items()):
            own = axis.dodged(place - (len(styles) - 1) / 2, len(styles))
            if with_data:
                own.scatter(points[title], **dots | style)
            own.interval(curves[title], 0.2, **style)
            own.mean(curves[title], **style)
        canvas.legend(styles)
    elif overlay:
        _overlay(axis, average, curves)
    else:
        _side_by_side(axis, average, curves)
        canvas.title(_held(held).strip())
    return canvas.collection


def _levels(fitted: FittedRows, names: list[str], x: str) -> pd.DataFrame:
    """The fitted values of the inputs that each get a curve."""
    levels = pd.DataFrame({name: fitted.column(name) for name in names})
    if x in names or not 0 < len(levels.drop_duplicates()) <= MOST_LEVELS:
        raise ValueError(f"by must name other inputs than x, with 1 to {MOST_LEVELS} combinations.")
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
    """The distinct values of `x`, and at each the mean and interval, averaged over its rows."""
    if x not in data:
        raise ValueError(f"There is no input {x!r}. The inputs are {list(data)}.")
    inputs = one_column(data[x], x)
    if (
        fitted.from_formula
        and isinstance(data, Mapping)
        and not any(isinstance(v, Mapping) for v in data.values())
    ):
        data = pd.DataFrame(data)
    draws = result.predict(data, var_names=name, **options)["predictions"][name]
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
    rows = np.broadcast_to([flat.mean(axis=0), *tails], (3, len(inputs)))
    table = pd.DataFrame(rows.T).groupby(inputs, sort=inputs.dtype.kind not in "OUS").mean()
    return table.index.to_numpy(), table.to_numpy().T


def _held(held: Mapping[str, Any]) -> str:
    texts = [f"{n} = {v:.3g}" if isinstance(v, float) else f"{n} = {v}" for n, v in held.items()]
    if len(texts) > MOST_HELD:
        return "\n(other inputs at typical values)"
    return f"\n(at {', '.join(texts)})" if texts else ""


class _Axis:
    """Curves and bands along a number; or points and bars at the levels of a factor."""

    def __init__(self, canvas: Canvas, along: np.ndarray, levels: bool) -> None:
        self.canvas, self.levels = canvas, pd.Index(along) if levels else None
        self.along = np.arange(len(along)) if levels else along
        for panel in range(len(canvas.targets)) if levels else ():
            canvas.draw(
                "ticklabels", "xticks", self.along, list(map(canvas.literal, along)), panel=panel
            )

    def dodged(self, steps: float, curves: int) -> "_Axis":
        """The axis for one of several curves, whose bars would otherwise hide each other."""
        moved = copy(self)
        if self.levels is not None:
            moved.along = self.along + steps * min(0.1, 0.5 / curves)
        return moved

    def scatter(self, points: tuple[np.ndarray, np.ndarray] | None, **style: Any) -> None:
        if points is None:
            return
        x, y = points
        if self.levels is not None:
            places = self.levels.get_indexer(x)
            x, y = self.along[places[places >= 0]] - 0.04, y[places >= 0]
        self.canvas.draw("observed_scatter", "scatter", x, y, **style)

    def interval(self, band: np.ndarray, alpha: float, **style: Any) -> None:
        if self.levels is None:
            self.canvas.draw(
                "ci_band", "fill_between_y", self.along, *band[1:], alpha=alpha, **style
            )
            return
        for at, *ends in zip(self.along, *band[1:]):
            self.canvas.draw("ci_band", "line", [at, at], ends, width=1.5, **style)

    def mean(self, band: np.ndarray, visual: str = "pe_line", **style: Any) -> None:
        self.canvas.draw(visual, "line", self.along, band[0], **style)
        if self.levels is not None and visual == "pe_line":
            dots = {key: style[key] for key in ("color", "panel") if key in style}
            self.canvas.draw(visual, "scatter", self.along, band[0], size=25, **dots)


def _overlay(axis: _Axis, average: np.ndarray, models: Mapping[str, np.ndarray]) -> None:
    styles: dict[str, dict[str, Any]] = {"average": {"color": BLACK, "width": 2.5}}
    axis.interval(average, 0.2, color=GREY)
    axis.mean(average, **styles["average"])
    for (title, band), color in zip(models.items(), axis.canvas.colors(len(models))):
        styles[title] = {"color": color, "width": 1.2}
        axis.mean(band, **styles[title])
    axis.canvas.legend(styles)


def _side_by_side(axis: _Axis, average: np.ndarray, models: Mapping[str, np.ndarray]) -> None:
    average_color, model_color = axis.canvas.colors(2)
    for panel, (title, band) in enumerate([("average", average), *models.items()]):
        style = {"panel": panel, "color": model_color if panel else average_color}
        axis.interval(band, 0.3, **style)
        axis.mean(band, **style)
        if panel:
            axis.mean(average, "ref_line", panel=panel, color=average_color, linestyle="C1")
        axis.canvas.label(panel, title=title)
