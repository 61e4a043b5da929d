"""Each model's leave-one-out densities, from ArviZ's PSIS or, where that fails, from refits."""

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr
from arviz_stats.base import array_stats
from scipy.special import log_softmax, logsumexp

from pymc_bma.averaging.matching import Pairing
from pymc_bma.averaging.responses import in_blocks
from pymc_bma.core.draws import as_names, group_of, source_of
from pymc_bma.core.evidence import Evidence
from pymc_bma.result import ModelAverage
from pymc_bma.stacking.censoring import vouched
from pymc_bma.stacking.refitting import Refitter

MAX_REFITS = 20
_REFIT_TOLERANCE = 0.03
_LEAST_DRAWS = 100
_BATCH = 500


class LeftOut(NamedTuple):
    """(model, point) arrays for one observed variable.

    `pit` is the predictive probability of a smaller value. It is NaN unless it was asked for,
    the variable can be simulated and each point is one number.
    """

    log_density: np.ndarray
    pit: np.ndarray


class _Smoothed(NamedTuple):
    """Each point's log density and PIT, and whether its Pareto k is too high."""

    log_density: np.ndarray
    levels: np.ndarray
    doubtful: np.ndarray


# Each fit's `log_density` and `doubtful`, for as long as it lives. They are slow to find and use no
# random numbers, so a seed gives the same results whether or not they are here.
_remembered: WeakKeyDictionary[Evidence, dict[Hashable, tuple[np.ndarray, np.ndarray]]]
_remembered = WeakKeyDictionary()


def observables(result: ModelAverage, var_names: str | Iterable[str] | None = None) -> list[str]:
    """The observed variables that were asked for, or all."""
    known, names = [str(name) for name in result.matching.observed], as_names(var_names)
    if names is not None and (not names or not set(names) <= set(known)):
        raise ValueError(f"Expected some of the observed variables {known}, not {names}.")
    return names or known


def leave_one_out(
    result: ModelAverage,
    var_names: str | Iterable[str] | None,
    max_refits: int,
    cores: int | None,
    rng: np.random.Generator,
    *,
    pit: bool = False,
) -> dict[str, LeftOut]:
    """By observed variable. If one model scores entries jointly, a point is such a block."""
    names, refitter = observables(result, var_names), Refitter.of(_REFIT_TOLERANCE, cores, rng)
    blocks = _common_blocks(result, names)
    found: dict[str, list[np.ndarray]] = {name: [] for name in names}
    # All models break a tie alike. A mean of independent uniforms would not be uniform.
    ties = {name: rng.random(count) for name, count in blocks.items()} if pit else {}
    for model, fit in result.evidences.items():
        known = _remembered.setdefault(fit, {})
        pairs = {name: result.matching.pairings[model][name] for name in names}
        keys = {name: _key(pair, blocks[name]) for name, pair in pairs.items()}
        smoothed = {}
        if pit or not known.keys() >= set(keys.values()):
            smoothed = _smoothed(result, model, blocks, ties, rng)
            known |= {keys[name]: (one.log_density, one.doubtful) for name, one in smoothed.items()}
        for name, pair in pairs.items():
            seen, (kept, doubtful) = result.matching.observed[name], known[keys[name]]
            log_density = kept.copy()
            levels = smoothed[name].levels if pit else np.full(len(kept), np.nan)
            _check_refits(model, name, doubtful, max_refits)
            for point in np.flatnonzero(doubtful):
                entries = np.arange(seen.size).reshape(blocks[name], -1)[point]
                mask = np.zeros(seen.size, bool)
                mask[entries if pair.order is None else pair.order[entries]] = True
                rest, _ = refitter.without(fit, model, {pair.name: mask})
                log_density[point] = refitter.without(fit, model, {})[0] - rest
            found[name].append(np.array([log_density, levels]))
    return {name: LeftOut(*np.stack(arrays, axis=1)) for name, arrays in found.items()}


def _key(pair: Pairing, blocks: int) -> Hashable:
    """One fit may be part of several results, which order or group its entries differently."""
    return pair.name, blocks, None if pair.order is None else pair.order.tobytes()


def _smoothed(
    result: ModelAverage,
    model: str,
    blocks: Mapping[str, int],
    ties: Mapping[str, np.ndarray],
    rng: np.random.Generator,
) -> dict[str, _Smoothed]:
    """One model's importance sampling of each variable; with `ties`, for the PIT too."""
    fit = result.evidences[model]
    source, draws = source_of(fit, model, "leave-one-out"), group_of(fit, "posterior")
    logs = source.log_likelihood(draws)
    simulated = source.posterior_predictive(draws, rng) if ties else xr.Dataset()
    smoothed = {}
    for name, count in blocks.items():
        pair, seen = result.matching.pairings[model][name], result.matching.observed[name]
        terms = in_blocks(_by_draw(logs[pair.name]), pair, seen.size, count)
        if terms is None:
            raise ValueError(
                f"The models score different blocks of {name!r} jointly, so there are no "
                "common points to leave out."
            )
        replicas = None
        if pair.name in simulated and count == seen.size and pair.name not in vouched(source):
            replicas = pair.flatten(_by_draw(simulated[pair.name]))
        smoothed[name] = _importance(terms, replicas, seen.values.ravel(), ties.get(name))
    return smoothed


def all_points(left_out: Iterable[LeftOut]) -> np.ndarray:
    """The (model, point) log densities of several variables, side by side."""
    return np.hstack([one.log_density for one in left_out])


def _by_draw(array: xr.DataArray) -> np.ndarray:
    return array.values.reshape(array.sizes["chain"] * array.sizes["draw"], -1)


def _common_blocks(result: ModelAverage, names: list[str]) -> dict[str, int]:
    counts = []
    for model, fit in result.evidences.items():
        terms = source_of(fit, model, "leave-one-out").log_likelihood(fit.take(np.zeros(1, int)))
        counts.append([terms[result.matching.pairings[model][name].name].size for name in names])
    blocks = dict(zip(names, np.min(counts, axis=0).tolist()))
    if sum(blocks.values()) < 2:
        raise ValueError(
            f"A model scores all of {names} as one term, as a marginal Gaussian process does, so "
            "there are no points to leave out. Give each row a likelihood term of its own."
        )
    return blocks


def _importance(
    terms: np.ndarray,
    replicas: np.ndarray | None,
    values: np.ndarray,
    ties: np.ndarray | None,
) -> _Smoothed:
    draws, count = terms.shape
    if draws < _LEAST_DRAWS:
        raise ValueError(f"Leave-one-out needs {_LEAST_DRAWS} draws of each model, not {draws}.")
    log_density, levels, doubtful = np.empty(count), np.full(count, np.nan), np.zeros(count, bool)
    for start in range(0, count, _BATCH):
        at = slice(start, start + _BATCH)
        logs = np.array(terms[:, at].T, float, order="C")
        log_weights, k = log_softmax(-logs, axis=1), np.zeros(len(logs))
        # Where the largest weight is reached again and again, there is no tail to fit.
        tailed = (logs < logs.min(axis=1, keepdims=True) + 1e-9).mean(axis=1) < 1 / draws**0.5
        if tailed.any():
            with np.errstate(all="ignore"):
                log_weights[tailed], k[tailed] = array_stats.psislw(logs[tailed])
        log_density[at] = logsumexp(log_weights + logs, axis=1)
        # Ties leave k undefined, and then the effective number of draws decides.
        scarce = logsumexp(2 * log_weights, axis=1) > -np.log(_LEAST_DRAWS)
        doubtful[at] = np.where(np.isnan(k), scarce, k > min(0.7, 1 - 1 / np.log10(draws)))
        if replicas is not None and ties is not None:
            # Breaking ties at random makes the PIT of counts uniform too.
            below = (replicas[:, at] < values[at]) + (replicas[:, at] == values[at]) * ties[at]
            levels[at] = np.einsum("ps,sp->p", np.exp(log_weights), below)
    return _Smoothed(log_density, levels, doubtful)


def _check_refits(model: str, name: str, doubtful: np.ndarray, max_refits: int) -> None:
    if (count := doubtful.sum()) > max_refits:
        raise ValueError(
            f"Model {model!r}: the Pareto k is too high at {count} of the {doubtful.size} points "
            f"of {name!r}, and max_refits is {max_refits}. Pass max_refits={count} to refit the "
            "model without each, or leave the model out."
        )
