"""Tables of Bayes factors: for models, for families of models and for coefficients."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pymc_bma.averaging.average import EVIDENCE
from pymc_bma.averaging.moments import entry_names, mixture_moments, part_moments
from pymc_bma.averaging.parameters import Alignment, align_all, check_absent
from pymc_bma.core.draws import as_names, group_of, with_variables
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.weights.prior import check_names
from pymc_bma.weights.probabilities import Odds, odds_of


def bayes_factors(result: ModelAverage, reference: str | None = None) -> pd.DataFrame:
    """Each model's `log_bayes_factor` against `reference`, its error, and whether it is `reliable`.

    The reference is by default the model of highest evidence.
    """
    result = as_model_average(result)
    reference = result.reference_model(reference)
    baseline = result.evidences[reference]
    table = result.summary(reference)[["log_bayes_factor"]]
    error = np.where(table.index == reference, 0, np.hypot(result.mcse, baseline.mcse))
    reliable = [fit.reliable and baseline.reliable for fit in result.evidences.values()]
    return table.assign(log_bayes_factor_mcse=error, reliable=reliable)


def _odds_table(result: ModelAverage, members: Iterable[np.ndarray]) -> pd.DataFrame:
    """A row for each set of models against the rest; only its `weight` if that is all there is."""
    mcse = result.mcse
    rows = [odds_of(member, result.log_weights, result.log_prior, mcse) for member in members]
    table = pd.DataFrame(rows, columns=Odds._fields)
    if result.weight_kind == EVIDENCE:
        return table
    return table[["probability"]].rename(columns={"probability": "weight"})


def family_summary(result: ModelAverage, families: Mapping[str, Iterable[str]]) -> pd.DataFrame:
    """The prior, probability and Bayes factor of each family of models against all the others.

    Parameters
    ----------
    families
        The models' names in each family. Families may overlap, and need not cover all models.
    """
    result = as_model_average(result)
    members = []
    for family, models in families.items():
        names = as_names(models)
        if not names:
            raise ValueError(f"The family {family!r} has no models.")
        check_names(names, result.names, f"The family {family!r}")
        members.append(np.isin(result.names, names))
    return _odds_table(result, members).set_axis(pd.Index(list(families), name="family"))


def inclusion_summary(
    result: ModelAverage,
    var_names: str | Iterable[str] | None = None,
    *,
    absent: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """One row for each coefficient: how probable it is that it belongs, and how large it is.

    Parameters
    ----------
    var_names
        By default the variables in `absent`, or without it all that some model lacks.
    absent
        A variable's value in the models, or at the labels, that lack it. The averaged `mean`
        and `sd` are columns only if this settles them for every row.

    Returns
    -------
    DataFrame
        The odds of the models that have the coefficient against the others, as in
        `family_summary`; `mean` and `sd`; `mean_given_inclusion` and `sd_given_inclusion`.
    """
    result = as_model_average(result)
    values = check_absent(absent)
    names = as_names([*(as_names(var_names) or []), *values]) or None
    alignments = align_all(result.evidences, result.matching, names)
    if names is None:
        alignments = {name: a for name, a in alignments.items() if _is_optional(result, a)}
    if not alignments:
        raise ValueError("No coefficient is in some models only. Name variables with var_names.")
    tables = [_inclusion_rows(result, a, values.get(name)) for name, a in alignments.items()]
    return pd.concat(tables, join="inner")


def _is_optional(result: ModelAverage, alignment: Alignment) -> bool:
    per_row = result.matching.row_axes(next(iter(alignment.entries)), alignment.layout)
    return not per_row and not alignment.presence(result.names).all()


def all_draws(result: ModelAverage, alignment: Alignment, model: str, absent: float) -> np.ndarray:
    """Every draw that a model has of one variable, as (draw, entry)."""
    evidence = result.evidences[model]
    held = [alignment.name] if model in alignment.entries else []
    draws = with_variables(evidence, model, group_of(evidence, "posterior"), held)
    return alignment.spread(model, draws, absent)


def _inclusion_rows(
    result: ModelAverage, alignment: Alignment, absent: float | None
) -> pd.DataFrame:
    present = alignment.presence(result.names)
    parts = np.array(
        [part_moments(all_draws(result, alignment, model, absent or 0)) for model in result.names]
    )
    # Entries that the same models hold share their odds.
    patterns, pattern_of = np.unique(present, axis=1, return_inverse=True)
    table = _odds_table(result, patterns.T).iloc[pattern_of]
    table.index = entry_names(alignment.name, alignment.layout)
    log_weights = result.log_weights[:, None]
    if absent is not None or present.all():
        averaged = mixture_moments(np.exp(log_weights), parts)
        table = table.assign(mean=averaged.mean, sd=averaged.sd)
    with np.errstate(invalid="ignore"):  # Undefined where only models of zero weight have it.
        given = mixture_moments(softmax(np.where(present, log_weights, -np.inf), axis=0), parts)
    return table.assign(mean_given_inclusion=given.mean, sd_given_inclusion=given.sd)


def model_prior_sensitivity(
    result: ModelAverage, model: str | None = None, *, priors: Iterable[float] | None = None
) -> xr.DataArray:
    """The posterior probabilities over `model` and `prior`, as one model's prior is varied.

    Parameters
    ----------
    model
        The model whose prior probability varies, by default the one of highest evidence. The
        others share the rest in the proportions that they have.
    priors
        The prior probabilities to try. By default 0.01 to 0.99.
    """
    result = as_model_average(result)
    if model is not None:
        check_names([model], result.names, "model")
    model = result.reference_model(model)
    grid = np.linspace(0.01, 0.99, 99) if priors is None else np.array(list(priors), float)
    if grid.ndim != 1 or not grid.size or not ((grid >= 0) & (grid <= 1)).all():
        raise ValueError(f"priors must list probabilities between 0 and 1, not {grid}.")
    chosen = np.array(result.names) == model
    others = np.where(chosen, -np.inf, result.log_prior)
    if not np.isfinite(others).any():
        raise ValueError(f"No model but {model!r} has a positive prior, so nothing can vary.")
    shares = softmax(others)
    logs = [result.with_prior(p * chosen + (1 - p) * shares).log_weights for p in grid]
    return xr.DataArray(
        np.exp(logs).T,
        coords={
            "model": result.names,
            "prior": ("prior", grid, {"long_name": f"prior probability of {model}"}),
        },
        dims=("model", "prior"),
        name="probability",
    )
