"""Plots of the check of averaging, of scores by observable, and of weights that vary."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from arviz_base.validate import validate_ci_prob
from arviz_plots import PlotCollection
from scipy import stats

from pymc_bma.mixing import HierarchicalStacking, PrecisionMixing
from pymc_bma.plots.canvas import GREY, UNIT, Canvas, Visuals
from pymc_bma.plots.models import heaviest
from pymc_bma.stacking.check import LEVEL, AveragingCheck, check_averaging
from pymc_bma.stacking.observables import observable_summary
from pymc_bma.stacking.rows import columns_of


def plot_check(
    check: Any,
    *,
    max_models: int = 8,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The four parts of `check_averaging`.

    Parameters
    ----------
    check
        Its result, or a result of fitting, which is then checked.
    max_models
        How many of the best models to show.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are line, ci_band, observed_scatter, point_estimate,
        error_bar and ref_line.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_bma as bma
    >>> x, models = np.linspace(-1, 1, 20), {"flat": pm.Model(), "line": pm.Model()}
    >>> for slope, model in enumerate(models.values()):
    ...     with model:
    ...         y = pm.Normal("y", pm.Normal("a") + slope * pm.Data("x", x), observed=np.sin(9 * x))
    >>> result = bma.fit(models, progressbar=False)
    >>> _ = bma.plot_check(bma.check_averaging(result))
    """
    if not isinstance(check, AveragingCheck):
        check = check_averaging(check)
    keys = ("line", "ci_band", "observed_scatter", "point_estimate", "error_bar", "ref_line")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=(10, 6.5), panels=4, columns=2)
    untested = {"calibration": not check.pit, "drift": check.drift is None}
    for panel, (part, failed) in enumerate(check.failed.items()):
        verdict = ": not tested" if untested.get(part) else ": fails" * failed
        canvas.label(panel, title=part + verdict)

    styles = {name: {"color": c} for name, c in zip(check.pit, canvas.colors(len(check.pit) or 1))}
    for name, levels in check.pit.items():
        limit = stats.kstwo.isf(LEVEL / len(check.pit), len(levels)) * np.ones(2)
        canvas.draw("ci_band", "fill_between_y", [0, 1], -limit, limit, alpha=0.15, **styles[name])
        excess = (np.arange(len(levels)) + 0.5) / len(levels) - np.sort(levels)
        canvas.draw("line", "line", np.sort(levels), excess, **styles[name])
    canvas.label(0, xlabel="leave-one-out PIT", ylabel="ECDF less uniform")
    if len(styles) > 1:
        canvas.legend(styles)
    if check.drift is not None:
        name, column, x = check.drift
        canvas.draw(
            "observed_scatter", "scatter", x, check.pit[name], panel=1, size=8, **styles[name]
        )
        if x.dtype.kind == "M":
            canvas.date_ticks(1)
        canvas.label(1, xlabel=column, ylabel="leave-one-out PIT")

    canvas.draw("ref_line", "vline", 0, panel=2, color=GREY, linestyle="C1")
    canvas.intervals(np.array([check.gain]), np.array([check.gain_se]), canvas.rows([""], 2), 2)
    canvas.label(2, xlabel="leave-one-out score of stacking less averaging")

    names, color = heaviest(check.probabilities, max_models), canvas.colors(1)[0]
    heights = canvas.rows(names, 3)
    ends = check.resampled.sel(model=names).quantile([0.05, 0.95], "resample").values.T
    for interval, y in zip(ends, heights):
        canvas.draw("error_bar", "line", interval, [y, y], panel=3, color=color)
    centres = check.probabilities.sel(model=names).values
    canvas.draw("point_estimate", "scatter", centres, heights, panel=3, color=color)
    canvas.backend.xlim(UNIT, canvas.targets[3])
    canvas.label(3, xlabel="probability, and 90% of resampled data sets")
    canvas.note(
        "A calibrated average stays in the shaded band. The bar of stacking reaches two standard "
        "errors to each side."
    )
    return canvas.collection


def plot_observables(
    summary: Any,
    *,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """For each observed variable, how far each model is behind the best.

    Parameters
    ----------
    summary
        The table from `observable_summary`, or a result, for which it is computed.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are point_estimate, error_bar and ref_line.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_bma as bma
    >>> x, models = np.linspace(-1, 1, 20), {"flat": pm.Model(), "line": pm.Model()}
    >>> for slope, model in enumerate(models.values()):
    ...     with model:
    ...         y = pm.Normal("y", pm.Normal("a") + slope * pm.Data("x", x), observed=np.sin(9 * x))
    >>> result = bma.fit(models, progressbar=False)
    >>> _ = bma.plot_observables(bma.observable_summary(result))
    """
    if not isinstance(summary, pd.DataFrame):
        summary = observable_summary(summary)
    if "observable" not in summary.index.names:
        raise TypeError("Expected a result, or the whole table from `observable_summary(result)`.")
    tables = list(summary.groupby("observable", sort=False))
    canvas = Canvas(
        ("point_estimate", "error_bar", "ref_line"),
        visuals,
        backend,
        figure_kwargs,
        size=(10, 0.3 + 1.2 * len(tables) + 0.35 * len(summary)),
        panels=2 * len(tables),
        columns=2,
    )
    for row, (name, table) in enumerate(tables):
        evidence = table["log_evidence"] - table["log_evidence"].max()
        sides = {
            "log evidence given the others": (evidence, table["log_evidence_mcse"]),
            "leave-one-out score": (table["elpd_diff"], table["elpd_diff_se"]),
        }
        for panel, (what, (centre, error)) in enumerate(sides.items(), 2 * row):
            heights = canvas.rows(list(table.index.get_level_values("model")), panel)
            canvas.draw("ref_line", "vline", 0, panel=panel, color=GREY, linestyle="C1")
            canvas.intervals(centre.values, error.values, heights, panel)
            canvas.label(panel, title=name, xlabel=f"{what}, less the best")
    canvas.note("Bars reach two standard errors: Monte Carlo on the left, sampling on the right.")
    return canvas.collection


def plot_weights(
    mix: HierarchicalStacking | PrecisionMixing,
    x: str,
    data: Any = None,
    *,
    ci_prob: float | None = None,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Each model's weight against one input.

    The weights are curves if `x` is a number and the only input that varies, and otherwise points.

    Parameters
    ----------
    mix
        From `hierarchical_stacking` or `precision_mixing`.
    x
        The input on the horizontal axis.
    data
        The inputs. By default, the mixture's own.
    ci_prob
        The probability of the intervals. By default, ArviZ's.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are pe_line, ci_band, point_estimate and error_bar.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_bma as bma
    >>> x, models = np.linspace(-1, 1, 20), {"flat": pm.Model(), "line": pm.Model()}
    >>> for slope, model in enumerate(models.values()):
    ...     with model:
    ...         y = pm.Normal("y", pm.Normal("a") + slope * pm.Data("x", x), observed=np.sin(9 * x))
    >>> result = bma.fit(models, progressbar=False)
    >>> _ = bma.plot_weights(bma.hierarchical_stacking(result, linear="x", progressbar=False), "x")
    """
    if not isinstance(mix, HierarchicalStacking | PrecisionMixing):
        raise TypeError(
            "plot_weights shows how weights vary with an input, as in "
            f"`plot_weights(hierarchical_stacking(result, smooth={x!r}), {x!r})`. "
            f"For a {type(mix).__name__}, use plot_probabilities."
        )
    probability = validate_ci_prob(ci_prob)
    frame = columns_of(mix.inputs if data is None else data, dict.fromkeys([x, *mix.inputs]))
    weights = mix.weights if data is None else mix.weights_at(frame)
    frame = frame.drop_duplicates().sort_values(x, kind="stable")
    draws = weights.values.reshape(-1, *weights.shape[-2:])[:, frame.index]
    lower, upper = np.quantile(draws, [(1 - probability) / 2, (1 + probability) / 2], axis=0)
    keys = ("pe_line", "ci_band", "point_estimate", "error_bar")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=(8, 4))

    along, numeric = frame[x].to_numpy(), frame[x].dtype.kind in "iuf"
    if not numeric:
        along, levels = pd.factorize(frame[x])
        canvas.draw("ticklabels", "xticks", range(len(levels)), list(map(canvas.literal, levels)))
    names = weights["model"].values.tolist()
    styles = {name: {"color": color} for name, color in zip(names, canvas.colors(len(names)))}
    settled = frame[x].is_unique
    curve = numeric and (frame.drop(columns=x).nunique() == 1).all()
    for style, mean, low, high in zip(styles.values(), draws.mean(axis=0).T, lower.T, upper.T):
        if curve:
            canvas.draw("ci_band", "fill_between_y", along, low, high, alpha=0.25, **style)
            canvas.draw("pe_line", "line", along, mean, **style)
            continue
        canvas.draw("point_estimate", "scatter", along, mean, size=10 if numeric else 30, **style)
        for at, *ends in zip(along, low, high) if settled and not numeric else ():
            canvas.draw("error_bar", "line", [at, at], ends, **style)
    canvas.backend.ylim(UNIT, canvas.targets[0])
    canvas.label(xlabel=x, ylabel=f"{weights.attrs['weight_kind']} weight")
    canvas.legend(styles)
    if isinstance(mix, HierarchicalStacking):
        intervals = f" and {100 * probability:g}% credible intervals"
        canvas.note(f"Means{intervals * bool(curve or (settled and not numeric))} of the weights.")
    return canvas.collection
