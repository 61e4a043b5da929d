"""Weights that aim at prediction, and the leave-one-out score of any weights."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xarray as xr

from pymc_bma.averaging.average import EVIDENCE
from pymc_bma.averaging.slots import Seed
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.stacking.loo import MAX_REFITS, all_points, leave_one_out
from pymc_bma.weights import stacking
from pymc_bma.weights.probabilities import over_models

METHODS = {"stacking": lambda logs, _: stacking.stack(logs), "pseudo-BMA+": stacking.pseudo_bma}


def stacking_weights(
    result: ModelAverage,
    var_names: str | Iterable[str] | None = None,
    *,
    method: str = "stacking",
    max_refits: int = MAX_REFITS,
    cores: int | None = None,
    random_seed: Seed = None,
) -> xr.DataArray:
    """Weights for `with_weights`, from the models' leave-one-out densities.

    Parameters
    ----------
    var_names
        The observed variables to predict well. By default all, and each point counts once.
    method
        "stacking" gives the mixture of highest score. "pseudo-BMA+" weighs each model by its own
        score, averaged over resampled data.
    max_refits
        A point with a high Pareto k is scored by refitting the model without it. More such
        points than this, in one variable of one model, are an error.

    Examples
    --------
    >>> result.with_weights(stacking_weights(result)).average()  # doctest: +SKIP
    """
    result = as_model_average(result)
    if method not in METHODS:
        raise ValueError(f"method must be one of {list(METHODS)}, not {method!r}.")
    rng = np.random.default_rng(random_seed)
    logs = all_points(leave_one_out(result, var_names, max_refits, cores, rng).values())
    weights = over_models(result.names, METHODS[method](logs, rng), "weight")
    return weights.assign_attrs(weight_kind=method)


class Score(NamedTuple):
    """A sum of log predictive densities, its standard error over data sets, and its terms."""

    elpd: float
    se: float
    pointwise: np.ndarray

    def __repr__(self) -> str:
        return f"Score(elpd={self.elpd:.2f}, se={self.se:.2f}, points={self.pointwise.size})"


def loo_score(
    result: ModelAverage,
    var_names: str | Iterable[str] | None = None,
    *,
    max_refits: int = MAX_REFITS,
    cores: int | None = None,
    random_seed: Seed = None,
) -> Score:
    """The leave-one-out score of the average, under whichever weights the result carries.

    Each point is left out of evidence weights too. Other weights are held fixed, so the score
    is a little optimistic if they were fitted to these data. The options are those of
    `stacking_weights`.
    """
    result = as_model_average(result)
    rng = np.random.default_rng(random_seed)
    logs = all_points(leave_one_out(result, var_names, max_refits, cores, rng).values())
    if result.weight_kind == EVIDENCE:
        pointwise = stacking.averaging_score(logs, result.log_weights)
    else:
        pointwise = stacking.mixture_score(logs, result.weights.values)
    return Score(float(pointwise.sum()), stacking.total_error(pointwise), pointwise)
