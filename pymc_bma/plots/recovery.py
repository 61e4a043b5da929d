"""The three views of a recovery study."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_plots import PlotCollection
from scipy.stats import beta

from pymc_bma.plots.canvas import BLACK, GREY, UNIT, Canvas, Visuals
from pymc_bma.recovery import ModelRecovery

_BINS = 5


def plot_recovery(
    recovery: ModelRecovery,
    *,
    threshold: float = 10,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The confusion matrix, the Bayes factors under each true model, and the calibration.

    The last is drawn only for simulations from the priors. It bins all the models' probabilities,
    and shows how often the model was true, with a 95% interval.

    Parameters
    ----------
    recovery
        From `model_recovery`.
    threshold
        The Bayes factor that counts as decisive. It and its inverse are dashed lines.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are cell, share, simulation, ref_line, point_estimate and
        error_bar.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> models = {}
    >>> for mean in (0, 1):
    ...     with pm.Model() as models[f"mean {mean}"]:
    ...         y = pm.Normal("y", mean, observed=[0.0, 0.0])
    >>> _ = bma.plot_recovery(bma.model_recovery(models, simulations=10, progressbar=False))
    """
    if not isinstance(recovery, ModelRecovery):
        raise TypeError(
            "Expected a recovery study, as in `plot_recovery(model_recovery(models))`, not "
            f"{type(recovery).__name__}."
        )
    recovery.summary(threshold)  # It refuses a bad threshold.
    names, panels = recovery.names, 2 + (recovery.simulated_from == "prior")
    keys = ("cell", "share", "simulation", "ref_line", "point_estimate", "error_bar")
    width = max(3.2, 0.6 * len(names)) + 0.05 * min(max(map(len, names)), 50)
    size = (panels * width, max(3.8, 2 + 0.45 * len(names)))
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=size, panels=panels, columns=panels)
    _confusion(canvas, recovery)
    _bayes_factors(canvas, recovery, threshold)
    if panels == 3:
        _calibration(canvas, recovery)
    bars = " Bars are 95% confidence intervals." * (panels == 3)
    canvas.note(f"Each Bayes factor is of one data set, and is decisive beyond the dashes.{bars}")
    return canvas.collection


def _confusion(canvas: Canvas, recovery: ModelRecovery) -> None:
    shares, columns = recovery.confusion.values, recovery.names
    if (failed := recovery.failed.values).any():
        shares, columns = np.column_stack([shares, failed]), [*columns, "(failed)"]
    heights = canvas.rows(recovery.names)
    for (row, x), share in np.ndenumerate(shares):
        y, color = heights[row], canvas.colors(1)[0] if x < len(heights) else GREY
        corners = np.array([[x - 0.48, x + 0.48], [y - 0.48] * 2, [y + 0.48] * 2])
        canvas.draw("cell", "fill_between_y", *corners, color=color, alpha=0.05 + 0.65 * share)
        canvas.draw("share", "text", x, y, f"{share:.2f}", color=BLACK)
    labels = [canvas.literal(name) for name in columns]
    slant = {"rotation": 90} if len(labels) * max(map(len, labels)) > 30 else {}
    canvas.draw("ticklabels", "xticks", np.arange(len(labels)), labels, **slant)
    canvas.label(title="Confusion", xlabel="most probable model", ylabel="true model")


def _bayes_factors(canvas: Canvas, recovery: ModelRecovery, threshold: float) -> None:
    """The axis is the inverse hyperbolic sine of the decades, which may run to thousands."""
    places = np.arcsinh(recovery.log_bayes_factor.values / np.log(10))
    limit = np.arcsinh(np.log10(threshold))
    finite = np.r_[places[np.isfinite(places)], -limit, limit]
    low, high = finite.min() - 0.2, finite.max() + 0.2
    decades = np.r_[0, 1, 10 ** np.arange(1, 9)] if high - low > 7 else np.r_[0, 1, 3, 10, 30, 100]
    ticks = {
        np.arcsinh(d): f"1e{d}" if abs(d) > 1 else f"{10.0**d:g}"
        for d in np.union1d(-decades, decades)
        if low <= np.arcsinh(d) <= high and (abs(d) != 1 or high - low < 12)
    }
    if np.isinf(places).any():  # A data set that no rival could have made.
        high += 0.2 * (high - low)
        ticks[high] = "∞"
    jitter = np.linspace(-0.3, 0.3, places.shape[1])
    dots = {"color": canvas.colors(1)[0], "alpha": 0.5, "size": 10}
    for row, y in zip(places, canvas.rows(recovery.names, panel=1)):
        canvas.draw("simulation", "scatter", row.clip(low, high), y + jitter, panel=1, **dots)
    for x in (-limit, limit):
        canvas.draw("ref_line", "vline", x, panel=1, color=GREY, linestyle="C1")
    canvas.draw("ticklabels", "xticks", list(ticks), list(ticks.values()), panel=1)
    canvas.label(1, title="Bayes factors", xlabel="true model against best rival")


def _calibration(canvas: Canvas, recovery: ModelRecovery) -> None:
    p, color = recovery.probabilities.values, canvas.colors(1)[0]
    is_true = np.broadcast_to(np.eye(len(p))[:, None], p.shape)[~np.isnan(p)]
    p = p[~np.isnan(p)]
    bins = np.minimum(p * _BINS, _BINS - 1).astype(int)
    canvas.draw("ref_line", "line", [0, 1], [0, 1], panel=2, color=GREY, linestyle="C1")
    for own in (bins == number for number in np.unique(bins)):
        x, hits, count = p[own].mean(), is_true[own].sum(), own.sum()
        # Clopper and Pearson's interval.
        low = beta.ppf(0.025, hits, count - hits + 1) if hits else 0.0
        high = beta.ppf(0.975, hits + 1, count - hits) if hits < count else 1.0
        canvas.draw("error_bar", "line", [x, x], [low, high], panel=2, color=color)
        canvas.draw("point_estimate", "scatter", [x], [hits / count], panel=2, color=color)
    canvas.backend.xlim(UNIT, canvas.targets[2])
    canvas.backend.ylim(UNIT, canvas.targets[2])
    canvas.label(2, title="Calibration", xlabel="model probability", ylabel="share true")
