"""Average models that cover different observations."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pymc_bma import options
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.draws import group_of
from pymc_bma.core.evidence import Evidence
from pymc_bma.fitting import measure_models
from pymc_bma.mixing.coverage import all_rows, as_labels, check_shared_values, covering
from pymc_bma.mixing.domain_average import DomainAverage
from pymc_bma.model.observations import read_data
from pymc_bma.result import Lookup
from pymc_bma.stacking.refitting import Refitter, check_separable
from pymc_bma.weights.domains import Part, find_cells, needed_parts
from pymc_bma.weights.prior import PerModel, log_model_prior


def fit_domains(
    models: Mapping[str, Any] | Iterable[Any],
    domains: Mapping[str, Iterable[Any]],
    *,
    model_prior: PerModel | None = None,
    draws: int = 1000,
    chains: int = 4,
    tolerance: float = 0.01,
    potentials: Mapping[str, str] | None = None,
    normalized: str | Collection[str] | None = None,
    transformed: Mapping[str, Any] | None = None,
    cores: int | None = None,
    random_seed: Seed = None,
) -> DomainAverage:
    """Fit and weigh models that cover different observations. Other options are as in `fit`.

    Parameters
    ----------
    models
        PyMC models or their fits. Each observes the rows of its own domain, under shared labels.
    domains
        For each model that does not cover everything, the labels at which it is defined: those
        that are observed and those that are to be predicted.

    Examples
    --------
    >>> fit_domains({"drop": drop, "shell": shell}, {"shell": heavy_nuclei})  # doctest: +SKIP
    """
    named, rng = options.named(models), np.random.default_rng(random_seed)
    log_model_prior(list(named), model_prior)
    settings = options.Settings(draws, chains, tolerance, cores, None, False)
    given = options.per_model(domains, named, "domains")
    declared = {m: as_labels(labels, f"The domain of {m!r}") for m, labels in given.items()}
    candidates = options.candidates(named, potentials, None, normalized, transformed, None)
    rows = all_rows({model: _observed(one) for model, one in candidates.items()}, declared)
    fits = {m: measure_models({m: one}, settings, rng)[m] for m, one in candidates.items()}
    check_shared_values(fits, rows.name)

    covers, cell = find_cells(covering(fits, declared, rows))
    refitter = Refitter.of(tolerance, cores, rng)

    def evidence_of(part: Part) -> tuple[float, float]:
        model, fit = list(fits.items())[part[0]]
        observed = group_of(fit, "observed_data")
        mask = ~np.isin(cell[rows.get_indexer(observed.get_index(rows.name))], list(part[1]))
        dropped = {str(name): mask for name in observed if mask.any()}
        if dropped:
            check_separable(fit, model, dropped)
        return refitter.without(fit, model, dropped)

    parts = {part: evidence_of(part) for part in needed_parts(covers)}
    return DomainAverage(Lookup(fits), Lookup(declared), rows, {}, parts).with_prior(model_prior)


def _observed(one: options.Candidate | Evidence) -> xr.Dataset:
    if isinstance(one, Evidence):
        return group_of(one, "observed_data")
    return one.model.dataset(read_data(one.model, one.declared))
