"""Do the data behave as if one of the models were true?"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats
from scipy.special import softmax

from pymc_bma.averaging.inputs import as_dates
from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.draws import group_of
from pymc_bma.crossval import censoring
from pymc_bma.crossval.folds import group_folds, observables
from pymc_bma.crossval.refits import MAX_REFITS, CvOptions
from pymc_bma.crossval.schemes import LeaveOut, Scores
from pymc_bma.result import ModelAverage, as_mixture, leading_models
from pymc_bma.stacking.rows import fitted_columns
from pymc_bma.stacking.scores import LEADING_MODELS
from pymc_bma.weights import stacking

LEVEL = 0.02
"""The significance level of each test of the PIT. The whole check then errs about 5% of the
time."""

LEAST_GAIN = 4.0
"""In nats. A smaller difference in score matters little, and its standard error is unreliable."""

CONFIDENT, STABLE = 0.95, 0.8
"""A model this probable should stay the best in this share of resampled data sets."""

_BINS = 5
"""The test of drift cuts an input into this many bins: enough to show a bend."""

_LEAST_POINTS = 2 * _BINS

_NEGLIGIBLE = 1e-6
"""A model of less weight than this cannot move the PIT, and need not have one."""


@dataclass(frozen=True, eq=False, repr=False)
class AveragingCheck(display.Shown):
    """What `check_averaging` found.

    Attributes
    ----------
    pit : dict of str to numpy.ndarray
        By observed variable, the average's probability of a smaller value at each left-out point.
        Variables that hold the seen and the censored rows of one response are pooled.
    calibration_p : float
        The p-value that these are uniform. NaN if there are none.
    drift_p : float
        The p-value that they change with no input. NaN if there is none to test.
    drift : tuple or None
        The variable and the input with the smallest such p-value, and that input's values.
    gain, gain_se : float
        The score of stacking less that of averaging, and its standard error.
    probabilities, resampled : xarray.DataArray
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
        if failed["drift"] and self.drift and self.drift[2].dtype.kind == "M":
            return (
                f"The average's errors change over {self.drift[1]!r}, so add a model with a trend, "
                "a season or autocorrelated errors."
            )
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
            "not tested" if np.isnan(p) else f"p = {display.share(p, exact=False)}"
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
    leave_out: LeaveOut = "point",
    max_refits: int = MAX_REFITS,
    cores: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> AveragingCheck:
    """Check the assumption behind model probabilities, that one of the models is true.

    Parameters
    ----------
    result : ModelAverage, SubsetAverage or ChoiceAverage
        With its models. Its evidence weights are checked, whichever it carries. Of a large space,
        the 20 most probable models are stacked and resampled.
    leave_out, max_refits, cores, random_seed, progressbar
        As in `stacking_weights`.

    Returns
    -------
    AveragingCheck
        Its `advice` says what to do next, and `plot_check` draws it.

    References
    ----------
    Dawid (1984). Statistical theory: the prequential approach. Journal of the Royal Statistical
    Society A 147, 278-292.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_bma as bma
    >>> y, models = np.random.default_rng(0).normal(size=50), {}
    >>> for name, sigma in {"narrow": 1, "wide": 4}.items():
    ...     with pm.Model() as models[name]:
    ...         _ = pm.Normal("y", pm.Normal("mu"), sigma, observed=y)
    >>> result = bma.fit(models, random_seed=1, progressbar=False)
    >>> bma.check_averaging(result, random_seed=1).advice
    'Nothing speaks against the model probabilities, so use `result.average()`.'
    """
    rng = np.random.default_rng(random_seed)
    if isinstance(result, ModelAverage):
        result = result.with_prior(np.exp(result.log_prior))
    whole, leading = as_mixture(result, rng), leading_models(result, LEADING_MODELS, rng)
    options = CvOptions(rng, cores, progressbar, max_refits)
    if not isinstance(leave_out, str):  # Groups take refits, so they are counted first.
        folds = group_folds(whole, observables(whole), leave_out)
        _check_count(1 + max(codes.max() for codes in folds.values()), "groups")
    scores = own_scores = Scores.of(whole, None, leave_out, options, pit=True)
    _check_count(scores.log_density.shape[1], "points")
    if leading is not whole:
        own_scores = Scores.of(leading, None, leave_out, options)
    pit, drifts = _pit_and_drifts(whole, scores, rng)
    logs = own_scores.log_density
    # Both scores use only the leading models, since those were chosen on these data.
    gain = stacking.stacking_score(logs, rng) - own_scores.averaged(logs, leading.log_weights)
    # To first order, a point's weight moves a log evidence by the point's log density.
    shifts = stacking.resampled_totals(logs, rng) - logs.sum(axis=1)
    resampled = softmax(leading.log_weights + shifts, axis=1)
    return AveragingCheck(
        pit,
        _calibration(pit),
        _smallest([p for p, _ in drifts]),
        min(drifts, key=lambda one: one[0])[1] if drifts else None,
        float(gain.sum()),
        stacking.total_error(gain),
        leading.weights,
        xr.DataArray(resampled, {"model": leading.names}, ("resample", "model")),
    )


def _check_count(count: int, what: str) -> None:
    if count < _LEAST_POINTS:
        raise ValueError(f"The check needs {_LEAST_POINTS} {what}, and there are {count}.")


def _pit_and_drifts(
    result: ModelAverage, scores: Scores, rng: np.random.Generator
) -> tuple[dict[str, np.ndarray], list[tuple[float, tuple[str, str, np.ndarray]]]]:
    """The average's PIT by variable, and the p-value of each input that it might change with."""
    pit = {}
    for name, part in scores.parts.items():
        weights = np.exp(scores.log_probabilities(part.log_density, result.log_weights))
        levels = np.sum(weights * np.where(weights > _NEGLIGIBLE, part.pit, 0), axis=0)
        if not np.isnan(levels).any():
            pit[name] = levels
    sides = censoring.censored_sides(result, rng) if len(scores.parts) > 1 else {}
    if censoring.UNKNOWN in sides.values():
        return {}, []
    if sides:
        logs = {n: scores.averaged(scores.parts[n].log_density, result.log_weights) for n in sides}
        # The variables may be unrelated after all, so keep whichever PIT is more uniform.
        return max(censoring.pooled_pit(pit, logs, sides, rng), pit, key=_calibration), []
    columns = [
        (name, key, column[scores.parts[name].entries])
        for name, levels in pit.items()
        for key, column in _predictors(result, name).items()
        if len(levels) >= _LEAST_POINTS
    ]
    return pit, [(_drift(pit[one[0]], one[2], rng), one) for one in columns]


def _predictors(result: ModelAverage, name: str) -> dict[str, np.ndarray]:
    """The dates and inputs that vary over a variable's rows, but for any made from its values."""
    model, observed = result.names[0], result.matching.observed[name]
    values = observed.values.ravel()
    labels = {str(dim): as_dates(observed.get_index(dim)) for dim in observed.dims}
    dates = {dim: own.to_numpy() for dim, own in labels.items() if own is not None}
    pair = result.matching.pairings[model][name]
    point_mass = group_of(result.evidences[model], "point_mass")[pair.name].values
    point_mass = pair.flatten(point_mass[None])[0].astype(bool)
    return {
        key: column
        for key, column in (dates | fitted_columns(result, name)).items()
        if len(column) == len(values) and len(np.unique(column)) > 1
        if not censoring.reveals_outcome(column, values, point_mass)
    }


def _calibration(pit: Mapping[str, np.ndarray]) -> float:
    """The p-value that every variable's PIT is uniform."""
    return _smallest([stats.kstest(levels, "uniform").pvalue for levels in pit.values()])


def _smallest(p_values: list[float]) -> float:
    """The smallest p-value, with Bonferroni's correction for their number."""
    return float(min(1, len(p_values) * min(p_values))) if p_values else np.nan


def _drift(levels: np.ndarray, column: np.ndarray, rng: np.random.Generator) -> float:
    """The p-value that the PIT has one centre and spread in all bins of an input, and no runs."""
    values, codes = np.unique(column, return_inverse=True)
    if len(values) > _BINS:
        codes = (stats.rankdata(codes, "min") - 1) * _BINS // len(codes)
    if not np.ptp(codes) or not np.ptp(abs(levels - 0.5)):
        return 1.0
    bins = [codes == code for code in np.unique(codes)]
    aspects = (levels, abs(levels - 0.5))
    p_values = [stats.kruskal(*(aspect[at] for at in bins)).pvalue for aspect in aspects]
    if len(values) >= _LEAST_POINTS:
        # Bins miss errors that are alike only among neighbours. The test is one-sided, since under
        # a true model with a latent series, neighbours' left-out errors have opposite signs.
        ordered = levels[np.lexsort([rng.random(len(column)), column])]  # Tied rows may be sorted.
        p_values.append(stats.spearmanr(ordered[:-1], ordered[1:], alternative="greater").pvalue)
    return _smallest(p_values)
