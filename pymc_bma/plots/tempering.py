"""The sampler's record of one fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pymc_bma.core.display import with_error
from pymc_bma.core.evidence import Evidence
from pymc_bma.mixing import PrecisionMixing
from pymc_bma.plots.canvas import GREY, Canvas, Visuals
from pymc_bma.plots.models import heaviest
from pymc_bma.result import as_result
from pymc_bma.selection import SubsetAverage
from pymc_bma.weights.prior import check_names

PATHS = {"beta": "inverse temperature", "ess": "ESS / particles", "acceptance": "acceptance"}


def plot_tempering(
    fit: Any,
    model: str | None = None,
    *,
    backend: str | None = None,
    visuals: Visuals = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Each tempering run's path from prior to posterior, and its evidence beside the final one.

    Parameters
    ----------
    fit, model
        One fit, or a result and the name of a model, by default its heaviest.
    backend, visuals, figure_kwargs
        As for all plots. The visuals are line, point_estimate and ref_line.

    Returns
    -------
    arviz_plots.PlotCollection

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model() as model:
    ...     y = pm.Normal("y", pm.Normal("level"), observed=[0.1, 0.4])
    >>> _ = bma.plot_tempering(bma.sample_evidence(model, progressbar=False))
    """
    if not isinstance(fit, Evidence):
        if isinstance(as_result(fit), SubsetAverage | PrecisionMixing):
            raise TypeError(
                "There is no tempering path: `fit_subsets` finds its evidences in closed form or "
                "from the mode, and `precision_mixing` uses none."
            )
        if model is None:
            model = heaviest(fit.weights.mean([d for d in fit.weights.dims if d != "model"]), 1)[0]
        check_names([model], list(fit.evidences), "model")
        fit = fit.evidences[model]
    if "smc" not in fit.stored or not fit.stored["smc"].sizes.get("stage"):
        raise ValueError("This fit has no tempering path: its evidence needed no sampling.")
    record = fit.stored["smc"].to_dataset().transpose("run", "stage", ...)
    keys = ("line", "point_estimate", "ref_line")
    canvas = Canvas(keys, visuals, backend, figure_kwargs, size=(9, 6), panels=4, columns=2)
    runs = np.arange(record.sizes["run"])
    for run, color in zip(runs, canvas.colors(len(runs))):
        # A run that finished early is padded with stages at temperature one.
        length = min(int((record["beta"][run] < 1).sum()) + 1, record.sizes["stage"])
        for panel, name in enumerate(PATHS):
            path = np.arange(1, length + 1), record[name].values[run, :length]
            canvas.draw("line", "line", *path, panel=panel, color=color)
            canvas.draw("point_estimate", "scatter", *path, panel=panel, color=color, size=12)
        estimate = [record["log_evidence"].values[run] - fit.log_evidence]
        canvas.draw("point_estimate", "scatter", [run], estimate, panel=3, color=color)
    stages = np.arange(1, record.sizes["stage"] + 1)[:: -(-record.sizes["stage"] // 8)]
    for panel, label in enumerate(PATHS.values()):
        canvas.label(panel, xlabel="stage", ylabel=label)
        canvas.draw("ticklabels", "xticks", stages, list(map(str, stages)), panel=panel)
    canvas.backend.yscale(canvas.targets[0], "log")
    canvas.draw("ref_line", "hline", 0, panel=3, color=GREY, linestyle="C1")
    canvas.draw("ticklabels", "xticks", runs, list(map(str, runs)), panel=3)
    canvas.label(3, xlabel="tempering run", ylabel="log evidence minus the final one")
    verdict = f"log evidence {with_error(fit.log_evidence, fit.mcse)}"
    verdict += "" if fit.reliable else " (unreliable)"
    canvas.title(verdict if model is None else f"{model}: {verdict}")
    return canvas.collection
