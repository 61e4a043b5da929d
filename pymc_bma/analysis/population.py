"""Which model holds across units, such as subjects, that were each fitted on their own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.validate import validate_ci_prob

from pymc_bma.averaging.slots import Seed
from pymc_bma.core import display
from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.tables import as_pandas
from pymc_bma.execution import ONE_BLAS_THREAD
from pymc_bma.interface import Result
from pymc_bma.result import as_model_average
from pymc_bma.weights.frequencies import Frequencies, fit_frequencies
from pymc_bma.weights.prior import PerModel, check_names, in_model_order
from pymc_bma.weights.reliability import check_reliable

_FIGURES = ("frequency", "exceedance", "protected_exceedance")


@dataclass(frozen=True, eq=False, repr=False)
class PopulationProbabilities(display.Shown):
    """How common each model is among units. `population_probabilities` makes one.

    Attributes
    ----------
    weights
        Each unit's posterior model probabilities given all the units, over `unit` and `model`.
        A unit's row goes into its result's `with_weights`.
    omnibus_risk, omnibus_risk_mcse
        The probability that all frequencies are equal, at even prior odds, and its error.

    Examples
    --------
    >>> import pymc_bma as bma
    >>> population = bma.population_probabilities([{"a": 0, "b": -50}] * 8, random_seed=1)
    >>> population.summary()["frequency"].round(2).tolist()
    [0.9, 0.1]
    """

    weights: xr.DataArray
    omnibus_risk: float
    omnibus_risk_mcse: float
    _posterior: Frequencies

    def summary(self, ci_prob: float | None = None) -> pd.DataFrame:
        """One unrounded row per model, in the order given.

        Parameters
        ----------
        ci_prob
            The probability of the interval; by default ArviZ's.

        Returns
        -------
        pandas.DataFrame
            The posterior mean `frequency` and its equal-tailed interval; `exceedance`, the
            probability of being the most frequent; and `protected_exceedance`, which allows that
            all frequencies may be equal. Each `_mcse` includes the errors of the evidences.
        """
        probability, posterior = validate_ci_prob(ci_prob), self._posterior
        bounds = np.quantile(
            posterior.draws, [(1 - probability) / 2, (1 + probability) / 2], axis=0
        )
        columns: dict[str, np.ndarray] = {}
        for name, values, errors in zip(_FIGURES, posterior.figures, posterior.mcse):
            columns |= {name: values, f"{name}_mcse": errors}
            if name == "frequency":
                columns |= {
                    f"eti{100 * probability:g}_{s}": x for s, x in zip(("lb", "ub"), bounds)
                }
        return pd.DataFrame(columns, self.weights.indexes["model"])

    def _display(self) -> list[display.Section]:
        summary = self.summary()
        table = summary.filter(regex="(?<!_mcse)$").map(display.share)
        for name in _FIGURES:
            errors = summary[f"{name}_mcse"]
            table[name] = list(map(display.share_with_error, summary[name], errors))
        risk = display.share_with_error(self.omnibus_risk, self.omnibus_risk_mcse)
        title = f"PopulationProbabilities of {len(table)} models in {len(self.weights)} units"
        note = f"The probability that all frequencies are equal (omnibus risk) is {risk}."
        return [(title, table.rename(index=str).rename_axis(None), [note])]


def population_probabilities(
    evidences: Any, *, concentration: float | PerModel = 1, random_seed: Seed = None
) -> PopulationProbabilities:
    """Compare models across units that need not all follow the same one.

    Each unit draws its model from unknown frequencies, which have a Dirichlet prior (Stephan and
    others 2009; Rigoux and others 2014). The exact posterior is sampled.

    Parameters
    ----------
    evidences
        Results of `fit`, by unit or in a list; their model priors play no part. A unit may also
        map the models' names to an `Evidence` or a log evidence each. Or a table of log evidences,
        with a row for each unit and a column for each model.
    concentration
        Of the Dirichlet prior: one number, or one for each model.
    random_seed
        For the draws of the frequencies.

    Returns
    -------
    PopulationProbabilities

    Raises
    ------
    EvidenceError
        If an unreliable evidence could change its unit's weights.

    Examples
    --------
    >>> import pandas as pd, pymc_bma as bma
    >>> table = pd.DataFrame({"power": [-10, -12, -30], "exponential": [-20, -25, -15]})
    >>> bma.population_probabilities(table, random_seed=1).summary()["frequency"].round(1).tolist()
    [0.6, 0.4]
    """
    table, fits = _read(evidences)
    names, log_evidence = table.columns.tolist(), table.to_numpy(float)
    for unit, row in zip(table.index, log_evidence):
        if not (row < np.inf).all():
            name = names[np.argmin(row < np.inf)]
            raise ValueError(f"Unit {unit!r} has no log evidence for {name!r}, or an infinite one.")
        if not np.isfinite(row).any():
            raise ValueError(f"Unit {unit!r} has an evidence of zero under every model.")
    given = [concentration] * len(names) if isinstance(concentration, Real) else concentration
    alpha = in_model_order(names, given, "concentration")
    if not np.all((alpha > 0) & (alpha < np.inf)):
        raise ValueError(f"concentration must be positive and finite, not {concentration!r}.")
    mcse = np.zeros(table.shape)
    for row, own in zip(mcse, fits.values()):
        row[:] = [getattr(own[name], "mcse", 0.0) for name in names]
    _check_units(fits, names, np.log(alpha))
    with ONE_BLAS_THREAD:
        posterior = fit_frequencies(log_evidence, mcse, alpha, np.random.default_rng(random_seed))
    # A model that is common elsewhere counts for more than it does in a unit alone.
    _check_units(fits, names, np.log(posterior.figures[0]))
    coords = {"unit": table.index.to_flat_index().rename("unit"), "model": names}
    attrs = {"weight_kind": "population"}
    weights = xr.DataArray(posterior.weights, coords, tuple(coords), "weight", attrs)
    risk = posterior.omnibus_risk, posterior.omnibus_risk_mcse
    return PopulationProbabilities(weights, *risk, posterior)


def _check_units(
    fits: Mapping[Any, Mapping[str, Any]], names: list[str], prior: np.ndarray
) -> None:
    for unit, own in fits.items():
        if all(getattr(one, "reliable", True) for one in own.values()):
            continue
        whole = {
            name: one if isinstance(one := own[name], Evidence) else Evidence(one, 0, xr.DataTree())
            for name in names
        }
        try:
            check_reliable(whole, prior)
        except EvidenceError as error:
            raise EvidenceError(f"Unit {unit!r}: {error}", error.fits) from None


def _read(evidences: Any) -> tuple[pd.DataFrame, dict[Any, Mapping[str, Any]]]:
    """The table of log evidences, and each unit's own entries if it was not given as a table."""
    table, fits = as_pandas(evidences), {}
    if isinstance(table, xr.DataArray) and table.ndim == 2:
        table = table.transpose(..., "model", missing_dims="ignore").to_pandas()
    elif isinstance(table, Result | str) or not isinstance(table, Iterable):
        raise TypeError(
            f"evidences must hold results by unit, or be a table, not {type(table).__name__}."
        )
    elif not isinstance(table, pd.DataFrame):
        is_labelled = isinstance(table, Mapping | pd.Series)
        pairs = list(table.items() if isinstance(table, Mapping | pd.Series) else enumerate(table))
        if len(units := dict(pairs)) < len(pairs):
            raise ValueError("Some units have the same label.")
        if not is_labelled and all(
            isinstance(x, list | tuple | np.ndarray) for x in units.values()
        ):
            table = pd.DataFrame(list(units.values()))
        else:
            fits = {unit: _by_model(unit, one) for unit, one in units.items()}
            rows = [{k: getattr(x, "log_evidence", x) for k, x in f.items()} for f in fits.values()]
            table = pd.DataFrame(rows, pd.Index(list(fits), tupleize_cols=False))
    if len(table) < 1 or table.shape[1] < 2:
        raise ValueError(f"This needs a unit and two models, but has the shape {table.shape}.")
    check_names(table.columns.tolist(), table.columns.tolist(), "evidences")
    if not table.index.is_unique:
        raise ValueError(f"The unit {table.index[table.index.duplicated()][0]!r} is there twice.")
    for name, column in table.items():
        if pd.to_numeric(column, errors="coerce").isna().sum() > column.isna().sum():
            raise ValueError(
                f"The column {name!r} does not hold log evidences. If it names the units, make it "
                "the index."
            )
    return table.apply(pd.to_numeric).astype(float), fits


def _by_model(unit: Any, entry: Any) -> Mapping[str, Any]:
    if isinstance(entry, Result):
        return as_model_average(entry).evidences
    if isinstance(entry, xr.DataArray) and entry.ndim == 1:
        entry = entry.to_series()
    if not isinstance(entry, Mapping | pd.Series):
        raise TypeError(
            f"Unit {unit!r} must be a result, or map models to their evidences, not be a "
            f"{type(entry).__name__}. If the keys are models, pass pandas.DataFrame(evidences)."
        )
    return dict(entry.items())
