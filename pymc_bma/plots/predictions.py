"""Each model's prediction beside the average."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection

from pymc_bma.averaging.responses import fitted_inputs
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.display import share
from pymc_bma.plots.canvas import GREY, Canvas, Visuals
from pymc_bma.plots.models import heaviest
from pymc_bma.result import ModelAverage, alone, as_model_average


def plot_predictions(
    result: ModelAverage,
    x: str,
    data: Any = None,
    *,
    var_name: str | None = None,
    coords: Mapping[str, Sequence[Any]] | None = None,
    ci_prob: float | None = None,
    max_models: int = 5,
    random_seed: Seed = None,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The averaged prediction against one input, and a panel for each of the heaviest models.

    Visuals: pe_line, ci_band, ref_line (the average in the models' panels), observed_scatter.

    Parameters
    ----------
    x
        The input on the horizontal axis.
    data, coords
        New inputs, as for `predict`. By default, the inputs that were fitted.
    var_name
        An observed variable or a deterministic. By default the first observed variable.
    """
    result = as_model_average(result)
    probability, rng = validate_ci_prob(ci_prob), np.random.default_rng(random_seed)
    observed = result.matching.observed
    name = var_name or str(next(iter(observed)))
    fitted = fitted_inputs(result.evidences, result.matching)
    if data is None:
        data = {key: {m: a.values for m, a in arrays.items()} for key, arrays in fitted.items()}
    if x not in data:
        raise ValueError(f"There is no input {x!r}. The inputs are {list(data)}.")
    inputs = _one_column(data[x], x)
    order = np.argsort(inputs, kind="stable")

    def band(part: ModelAverage) -> np.ndarray:
        tree = part.predict(data, coords=coords, var_names=name, random_seed=rng)
        return _band(tree["predictions"].dataset[name], len(inputs), probability)[:, order]

    weights = result.weights
    bands = [("average", band(result))]
    for model in heaviest(weights, max_models):
        weight = share(weights.sel(model=model).item())
        bands.append((f"{model}\n{weights.name} {weight}", band(alone(result, model))))

    columns = 2 if len(bands) in (2, 4) else 3
    canvas = Canvas(
        ("pe_line", "ci_band", "ref_line", "observed_scatter"),
        visuals,
        backend,
        figure_kwargs,
        size=(3.6 * columns, 0.4 + 3 * -(-len(bands) // columns)),
        panels=len(bands),
        columns=columns,
        sharey=True,
    )
    response = observed[name if name in observed else next(iter(observed))].values.ravel()
    seen = [a.values.ravel() for a in fitted.get(x, {}).values() if a.size == response.size]
    # Another deterministic than the mean need not be on the response's scale.
    show_data = seen and (name in observed or canvas.visuals.get("observed_scatter"))
    along, (average_color, model_color) = inputs[order], canvas.colors(2)
    for panel, (title, (mean, lower, upper)) in enumerate(bands):
        at = {"panel": panel, "color": model_color if panel else average_color}
        canvas.draw("ci_band", "fill_between_y", along, lower, upper, alpha=0.3, **at)
        if show_data:
            points = (seen[0], response)
            canvas.draw("observed_scatter", "scatter", *points, panel=panel, color=GREY, size=8)
        canvas.draw("pe_line", "line", along, mean, **at)
        if panel:
            style = {"color": average_color, "linestyle": "C1"}
            canvas.draw("ref_line", "line", along, bands[0][1][0], panel=panel, **style)
        canvas.label(panel, title=title, xlabel=x)
        if panel % columns == 0:
            canvas.label(panel, ylabel=f"{name}, mean and {100 * probability:g}% interval")
    return canvas.collection


def _one_column(values: Any, name: str) -> np.ndarray:
    columns = [
        np.asarray(v) for v in (values.values() if isinstance(values, Mapping) else [values])
    ]
    first = columns[0]
    if first.shape[:1] != (first.size,) or any(
        not np.array_equal(first.ravel(), other.ravel()) for other in columns
    ):
        raise ValueError(f"The input {name!r} must be one column, the same in every model.")
    return first.ravel()


def _band(draws: xr.DataArray, rows: int, probability: float) -> np.ndarray:
    """(3, row) mean and equal-tailed interval."""
    flat = draws.values.reshape(draws.sizes["chain"] * draws.sizes["draw"], -1).astype(float)
    if flat.shape[1] not in (1, rows):
        raise ValueError(f"{draws.name!r} has {flat.shape[1]} values for {rows} rows of the input.")
    tails = np.quantile(flat, [(1 - probability) / 2, (1 + probability) / 2], axis=0)
    return np.broadcast_to([flat.mean(axis=0), *tails], (3, rows))
