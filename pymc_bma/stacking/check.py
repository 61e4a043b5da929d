"""Do the data behave as if one of the models were true?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from scipy.special import softmax

from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.draws import group_of
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.stacking import censoring
from pymc_bma.stacking.loo import MAX_REFITS, all_points, leave_one_out, observables
from pymc_bma.stacking.rows import fitted_columns
from pymc_bma.weights import stacking

LEVEL = 0.02
"""Of each of the two tests of calibration."""

LEAST_GAIN = 4.0
CONFIDENT, STABLE = 0.95, 0.8
_BINS, _LEAST_POINTS = 5, 10


@dataclass(frozen=True, eq=False, repr=False)
class AveragingCheck(display.Shown):
    """What `check_averaging` found.

    Attributes
    ----------
    pit
        By observed variable, the average's probability of a smaller value at each left-out point.
    calibration_p
        The p-value that these are uniform. NaN if there are none.
    drift_p, drift
        The p-value that they move with no input; and the variable and input that come closest,
        with that input's values.
    gain, gain_se
        The leave-one-out score of stacking less that of averaging, and its standard error.
    probabilities, resampled
        The model probabilities, and the same over `resample` for bootstrapped data.
    """

    pit: Mapping[str, np.ndarray]
    calibration_p: float
    drift_p: float
    drift: tuple[str, str, np.ndarray] | None
    gain: float
    gain_se: float
    probabilities: xr.DataArray
    resampled: xr.DataArray

    @property
    def stability(self) -> float:
        """The share of the resampled data sets in which the most probable model stays so."""
        return float(np.mean(self.resampled.values.argmax(1) == self.probabilities.values.argmax()))

    @property
    def failed(self) -> dict[str, bool]:
        """Whether each part speaks against the assumption."""
        confident = self.probabilities.values.max() > CONFIDENT
        return {
            "calibration": bool(self.calibration_p < LEVEL),
            "drift": bool(self.drift_p < LEVEL),
            "stacking": bool(self.gain > max(2 * self.gain_se, LEAST_GAIN)),
            "stability": bool(confident and self.stability < STABLE),
        }

    @property
    def passed(self) -> bool:
        """Whether nothing speaks against the probabilities."""
        return not any(self.failed.values())

    @property
    def advice(self) -> str:
        """What to do next."""
        failed, use = self.failed, "use `result.with_weights(stacking_weights(result))`"
        if failed["drift"] and self.drift:
            return (
                f"The average's errors change with {self.drift[1]!r}, so try "
                "`hierarchical_stacking` on that input, or add a model that follows it."
            )
        if failed["stacking"]:
            return f"Stacking predicts better by {self.gain:.1f} ± {self.gain_se:.1f}, so {use}."
        if failed["calibration"]:
            return (
                "The average is miscalibrated and stacking is not clearly better, so add a model "
                "with another likelihood."
            )
        if failed["stability"]:
            return (
                f"The best model loses in {1 - self.stability:.0%} of resampled data sets, so do "
                f"not trust its probability, and {use}."
            )
        return "Nothing speaks against the model probabilities, so use `result.average()`."

    def _display(self) -> list[display.Section]:
        calibration, drift = (
            "not tested" if np.isnan(p) else f"p = {display.share(p)}"
            for p in (self.calibration_p, self.drift_p)
        )
        gain = f"gains {display.with_error(self.gain, self.gain_se, 1)}"
        columns = {
            "found": [calibration, drift, gain, f"best stays best in {self.stability:.0%}"],
            "verdict": ["fails" if failed else "" for failed in self.failed.values()],
        }
        title = f"Check of model averaging: {'passed' if self.passed else 'failed'}"
        return [(title, pd.DataFrame(columns, list(self.failed)), [self.advice])]


def check_averaging(
    result: ModelAverage,
    *,
    max_refits: int = MAX_REFITS,
    cores: int | None = None,
    random_seed: Seed = None,
) -> AveragingCheck:
    """Check the assumption behind model probabilities, that one of the models is true.

    The options are those of `stacking_weights`. `plot_check` draws the result.

    Examples
    --------
    >>> print(check_averaging(result).advice)  # doctest: +SKIP
    """
    result = as_model_average(result)
    names, rng = observables(result), np.random.default_rng(random_seed)
    result = result.with_prior(np.exp(result.log_prior))
    left_out = leave_one_out(result, names, max_refits, cores, rng, pit=True)
    logs = all_points(left_out.values())
    if logs.shape[1] < _LEAST_POINTS:
        raise ValueError(f"The check needs {_LEAST_POINTS} points, and there are {logs.shape[1]}.")
    pit = {
        name: (stacking.left_out_probabilities(log_density, result.log_weights) * own).sum(axis=0)
        for name, (log_density, own) in left_out.items()
        if not np.isnan(own).any()
    }
    drifts = []
    if not (sides := censoring.censored_sides(result, rng)):
        drifts = [
            (_drift(levels, column), (name, key, column))
            for name, levels in pit.items()
            for key, column in _predictors(result, name).items()
            if len(column) == len(levels) >= _LEAST_POINTS
        ]
    elif censoring.UNKNOWN in sides.values():
        pit = {}
    else:
        scores = {
            name: stacking.averaging_score(left_out[name].log_density, result.log_weights)
            for name in sides
        }
        # The variables may be unrelated after all, so the models get the benefit of the doubt.
        pit = max(censoring.pooled_pit(pit, scores, sides, rng), pit, key=_calibration)
    gain = stacking.stacking_score(logs, rng) - stacking.averaging_score(logs, result.log_weights)
    # To first order, a point's weight moves a log evidence by the point's log density.
    shifts = stacking.resampled_totals(logs, rng) - logs.sum(axis=1)
    resampled = softmax(result.log_weights + shifts, axis=1)
    return AveragingCheck(
        pit,
        _calibration(pit),
        _smallest([p for p, _ in drifts]),
        min(drifts, key=lambda one: one[0])[1] if drifts else None,
        float(gain.sum()),
        stacking.total_error(gain),
        result.weights,
        xr.DataArray(resampled, {"model": result.names}, ("resample", "model")),
    )


def _predictors(result: ModelAverage, name: str) -> dict[str, np.ndarray]:
    """The inputs that vary over a variable's rows, but for those that are made from its values."""
    model, values = result.names[0], result.matching.observed[name].values.ravel()
    pair = result.matching.pairings[model][name]
    point_mass = group_of(result.evidences[model], "point_mass")[pair.name].values
    point_mass = pair.flatten(point_mass[None])[0].astype(bool)
    return {
        key: column
        for key, column in fitted_columns(result, name).items()
        if len(column) == len(values) and len(np.unique(column)) > 1
        if not censoring.reveals_outcome(column, values, point_mass)
    }


def _calibration(pit: Mapping[str, np.ndarray]) -> float:
    """The p-value that every variable's PIT is uniform."""
    return _smallest([stats.kstest(levels, "uniform").pvalue for levels in pit.values()])


def _smallest(p_values: list[float]) -> float:
    """With Bonferroni's correction."""
    return float(min(1, len(p_values) * min(p_values))) if p_values else np.nan


def _drift(levels: np.ndarray, column: np.ndarray) -> float:
    """The p-value that the PIT has one centre and one spread in all bins of an input."""
    values, codes = np.unique(column, return_inverse=True)
    if len(values) > _BINS:
        codes = (stats.rankdata(codes, "min") - 1) * _BINS // len(codes)
    if not np.ptp(codes) or not np.ptp(abs(levels - 0.5)):
        return 1.0
    bins = [codes == code for code in np.unique(codes)]
    aspects = (levels, abs(levels - 0.5))
    return _smallest([stats.kruskal(*(aspect[at] for at in bins)).pvalue for aspect in aspects])
