"""How probable it is that each coefficient, or each term, belongs in the model."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import softmax

from pymc_bma.analysis.entries import Entries, interval_columns
from pymc_bma.analysis.odds import (
    ModelSpace,
    Regressions,
    for_weights,
    model_odds,
    odds_table,
    term_table,
)
from pymc_bma.analysis.terms import is_group_term
from pymc_bma.averaging.interactions import spelling_key
from pymc_bma.averaging.label_switching import LEAST_WEIGHT, switching_entries, warn_of_switching
from pymc_bma.averaging.moments import entry_names, mixture_moments, part_moments
from pymc_bma.averaging.parameters import Absent, Alignment, align_all, check_absent
from pymc_bma.core.draws import as_names, group_of
from pymc_bma.result import ModelAverage, as_mixture, as_result

LEAST_DRAWS = 200  # Of each model, for intervals. A model keeps more in proportion to its weight.


def inclusion_summary(
    result: Any,
    var_names: str | Iterable[str] | None = None,
    *,
    absent: Absent | None = None,
    by: Literal["coefficient", "term"] = "coefficient",
    matched: bool = False,
    group_effects: bool = False,
    ci_prob: float | None = None,
) -> pd.DataFrame:
    """How probable it is that each coefficient or term belongs, and how large it is.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets` or `fit_choices`.
    var_names
        By default the variables in `absent`, or without it all that some model lacks.
    absent
        A variable's value in the models, or at the labels, that lack it: a number, or the name
        of another variable. The averaged columns are given only if this settles every row.
    by
        "term" gives one row, with only the odds, for each term of a formula or each choice. In
        a PyMC model, a term is a variable, or one of its labels if those vary between models.
    matched
        Compare only pairs of models that differ in just that term, and that have no interaction
        containing it. This implies `by="term"`.
    group_effects
        Whether the table by term lists group terms, such as `1|subject`.
    ci_prob
        The probability of the equal-tailed intervals. By default, ArviZ's.

    Returns
    -------
    pandas.DataFrame
        The odds of the models that have the coefficient against the others, as in
        `family_summary`; its mean, sd and interval; and those again `_given_inclusion`.

    References
    ----------
    van den Bergh and others (2020), A tutorial on conducting and interpreting a Bayesian ANOVA
    in JASP, L'Année psychologique 120.

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> list(bma.inclusion_summary(result).index)
    ['beta[Po1]', 'beta[Ineq]']
    >>> list(bma.inclusion_summary(result, by="term").index)
    ['Po1', 'Ineq']
    """
    if by not in ("coefficient", "term"):
        raise ValueError(f"by must be 'coefficient' or 'term', not {by!r}.")
    values = check_absent(absent)
    names = as_names([*(as_names(var_names) or []), *values]) or None
    if by == "term" or matched:
        return _by_term(as_result(result), names, matched, group_effects)
    if isinstance(result, Regressions) and names in (None, ["beta"]):
        check_zero(values.get("beta", 0))
        return result._coefficient_rows(ci_prob)
    mixture = as_mixture(result, np.random.default_rng(0))
    alignments = _alignments(mixture, names)
    tables = [_rows(mixture, one, values, ci_prob) for one in alignments.values()]
    table = pd.concat(tables, join="inner")
    # The models that a search lists stand for the others in probability, but not in prior.
    sampled = isinstance(result, ModelSpace) and not result._lists_all
    return (
        table.drop(columns=table.filter(regex="prior|bayes_factor|mcse").columns)
        if sampled
        else table
    )


def check_zero(absent: object) -> None:
    """Refuse any other value for the coefficients of `fit_subsets`."""
    if absent != 0:
        raise ValueError(f"An excluded coefficient is zero, so absent cannot be {absent!r}.")


def _alignments(result: ModelAverage, names: list[str] | None) -> dict[str, Alignment]:
    """The named variables, or those that some model lacks and that are not one value to a row."""
    found = align_all(result.evidences, result.matching, names)
    if names is None:
        found = {
            name: one
            for name, one in found.items()
            if not result.matching.row_axes(next(iter(one.entries)), one.layout)
            and not one.presence(result.names).all()
        }
    if not found:
        raise ValueError("No coefficient is in some models only. Name variables with var_names.")
    return found


def _by_term(
    result: Any, names: list[str] | None, matched: bool, group_effects: bool
) -> pd.DataFrame:
    if isinstance(result, ModelSpace):
        table = result.inclusion_summary(matched=matched, group_effects=group_effects)
    else:
        result = as_mixture(result, np.random.default_rng(0))
        terms = term_members(result)
        members = np.transpose(list(terms.values()))
        table = for_weights(result, term_table(model_odds(result), list(terms), members, matched))
        if not group_effects and names is None:
            table = table[[not is_group_term(name) for name in table.index]]
    if names is None:
        return table
    variables = table.index.str.replace(r"\[.*", "", regex=True)
    if unknown := [name for name in names if name not in [*table.index, *variables]]:
        raise ValueError(f"There are no terms {unknown}. The terms are {list(table.index)}.")
    return table[table.index.isin(names) | variables.isin(names)]


def term_members(result: ModelAverage) -> dict[str, np.ndarray]:
    """Each term that some model lacks, with flags for the models that have it."""
    fits, terms = result.evidences.values(), {}
    if all(fit.priors for fit in fits):  # Bambi has one prior for each term.
        keys = [{spelling_key(name, fit): name for name in fit.priors} for fit in fits]
        for key in dict.fromkeys(key for own in keys for key in own):
            first = next(own[key] for own in keys if key in own)
            terms[first] = np.array([key in own for own in keys])
        if optional := {name: flags for name, flags in terms.items() if not flags.all()}:
            return optional
    terms = {}
    for name, alignment in _alignments(result, None).items():
        present = alignment.presence(result.names)
        if (present == present[:, :1]).all():
            terms[name] = present[:, 0]
        else:
            terms |= dict(zip(entry_names(name, alignment.layout), present.T))
    return terms


def gather_entries(
    result: ModelAverage, alignment: Alignment, absent: Absent
) -> tuple[Entries, np.ndarray]:
    """A variable's draws from all the models, and the (model, 2, entry) moments of each model."""
    present, absent = alignment.presence(result.names), {alignment.name: 0, **absent}
    shares = np.maximum(np.exp(result.log_weights), _given_inclusion(result, present).max(axis=1))
    kept, moments = [], []
    for (model, fit), share in zip(result.evidences.items(), shares):
        values = alignment.spread(model, fit, group_of(fit, "posterior"), absent)
        moments.append(part_moments(values))
        step = int(np.clip(1 / max(4 * share, 1e-9), 1, max(len(values) // LEAST_DRAWS, 1)))
        kept.append(values[::step].copy())
    heavy = (values for values, share in zip(kept, shares) if share >= LEAST_WEIGHT)
    warn_of_switching(switching_entries(alignment.name, alignment.layout, heavy))
    counts = np.array(list(map(len, kept)))
    parts = np.repeat(np.arange(len(kept)), counts)
    log_weights, inclusion = (
        (result.log_weights - np.log(counts))[parts],
        np.exp(result.log_weights) @ present,
    )
    entries = Entries(
        alignment.name,
        alignment.layout,
        np.concatenate(kept),
        present[parts],
        log_weights,
        parts,
        inclusion,
    )
    return entries, np.array(moments)


def _given_inclusion(result: ModelAverage, present: np.ndarray) -> np.ndarray:
    """(model, entry) weights; zero for an entry that only models of no weight have."""
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(
            softmax(np.where(present, result.log_weights[:, None], -np.inf), axis=0)
        )


def _rows(
    result: ModelAverage, alignment: Alignment, absent: Absent, ci_prob: float | None
) -> pd.DataFrame:
    present = alignment.presence(result.names)
    entries, parts = gather_entries(result, alignment, absent)
    # Entries that the same models hold share their odds.
    patterns, pattern_of = np.unique(present, axis=1, return_inverse=True)
    table = for_weights(result, odds_table(model_odds(result), patterns.T)).iloc[pattern_of]
    table.index = entries.names
    if alignment.name in absent or present.all():
        averaged = mixture_moments(np.exp(result.log_weights[:, None]), parts)
        bounds = interval_columns(entries, ci_prob, given_inclusion=False)
        table = table.assign(mean=averaged.mean, sd=averaged.sd, **bounds)
    weights = _given_inclusion(result, present)
    given = mixture_moments(np.where(weights.any(axis=0), weights, np.nan), parts)
    bounds = interval_columns(entries, ci_prob, given_inclusion=True)
    return table.assign(mean_given_inclusion=given.mean, sd_given_inclusion=given.sd, **bounds)
