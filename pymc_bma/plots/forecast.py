"""The observed history, and the averaged forecast that follows it."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.averaging.matching import whole_name
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.errors import check_counts
from pymc_bma.plots.canvas import BLACK, Canvas, Visuals
from pymc_bma.plots.curves import (
    BAND,
    Axis,
    axis_name,
    band_words,
    cells,
    label_panels,
    mean_band,
    panel_grid,
    positions,
)
from pymc_bma.plots.fitted_rows import with_gaps
from pymc_bma.plots.models import each_alone
from pymc_bma.result import as_mixture, as_result


def plot_forecast(
    result: Any,
    steps: int,
    data: Any = None,
    *,
    var_name: str | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    history: int | None = None,
    ci_prob: float | None = None,
    max_models: int = 6,
    random_seed: Seed = None,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The observed history, the averaged forecast with its band, and each model's mean.

    Several series have a panel each.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets` or `fit_choices`.
    steps, data, coords
        As for `ModelAverage.forecast`.
    var_name
        By default the first observed variable. Any other variable is shown without a history.
    history
        How many of the last observed steps to show. By default, all.
    ci_prob
        The probability of the band. By default, ArviZ's.
    max_models
        How many of the heaviest models to show.
    random_seed
        For the forecasts.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are pe_line, ci_band and observed_line.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as model:
    ...     rho, start = pm.Uniform("rho", -1, 1), pm.Normal.dist()
    ...     y = pm.AR("y", [rho], init_dist=start, observed=[0.9, 0.6, 0.7, 0.2])
    >>> _ = bma.plot_forecast(bma.fit({"ar": model}, progressbar=False), 3)
    """
    probability, rng = validate_ci_prob(ci_prob), np.random.default_rng(random_seed)
    check_counts(max_models=max_models, history=1 if history is None else history)
    # With one seed for all the curves, a model that has all the weight lies on the average.
    options: dict[str, Any] = {"coords": coords, "random_seed": int(rng.integers(2**63))}
    tree = as_result(result).forecast(steps, data, var_names=var_name, **options)
    name = var_name or str(next(iter(tree["predictions"].data_vars)))
    average = mean_band(tree["predictions"].dataset[name], probability)
    fits = as_mixture(result, rng)
    responses = {whole_name(str(own)): str(own) for own in fits.matching.observed}
    seen = with_gaps(fits, responses[name]) if name in responses else None
    time = _time_dimension(average, seen, steps, name)
    panels = cells(average, [dim for dim in average.dims if dim not in (BAND, time)])
    grid: dict[str, Any] = panel_grid(len(panels)) | {"sharey": False}
    models = {}
    for title, model in each_alone(result, max_models, rng).items():
        own = model.forecast(steps, data, var_names=name, **options)["predictions"].dataset[name]
        models[title] = mean_band(own, probability).broadcast_like(average.drop_vars([time]))

    keys = ("pe_line", "ci_band", "observed_line")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, **grid)
    past, future = _times(average, seen, time)
    axis, last = Axis(canvas, future), slice(-(history or len(past)), None)
    for panel, cell in enumerate(panels.values()):
        lines = {title: own.isel(cell).transpose(BAND, ...).values for title, own in models.items()}
        styles = axis.overlay(average.isel(cell).values, lines, panel)
        if seen is not None:
            styles = {"observed": {"color": BLACK, "width": 0.8}, **styles}
            path = past[last], seen.isel(cell).values[last]
            canvas.draw("observed_line", "line", *path, panel=panel, **styles["observed"])
            canvas.draw("observed_line", "scatter", *path, panel=panel, color=BLACK, size=4)
    unnamed = str(time).startswith(f"{name}_dim_")
    label_panels(canvas, list(panels), "step" if unnamed else axis_name(average, time), name)
    canvas.legend(styles)
    canvas.note(
        f"Means, and the average's {band_words(probability, is_response=seen is not None)}."
    )
    return canvas.collection


def _time_dimension(
    forecast: xr.DataArray, seen: xr.DataArray | None, steps: int, name: str
) -> Hashable:
    """The dimension that has `steps` entries; of several, one whose labels are new."""
    dims = [dim for dim in forecast.dims[1:] if forecast.sizes[dim] == steps]
    if not dims:
        raise ValueError(f"{name!r} does not have a value for each of the {steps} steps.")
    if seen is None:
        return dims[0]
    return min(dims, key=lambda dim: forecast.get_index(dim).equals(seen.get_index(dim)))


def _times(
    forecast: xr.DataArray, seen: xr.DataArray | None, time: Hashable
) -> tuple[np.ndarray, np.ndarray]:
    """The labels of the past and the future, or the steps' numbers if those do not go on."""
    future = positions(forecast.get_index(time))
    past = future[:0] if seen is None else positions(seen.get_index(time))
    kinds = {past.dtype.kind, future.dtype.kind}
    if (kinds <= set("fiu") or kinds == {"M"}) and (past < future[0]).all():
        return past, future
    return np.arange(len(past)), len(past) + np.arange(len(future))
