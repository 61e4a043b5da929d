"""Model weights from data that were held out of the fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.predict import own_data
from pymc_bma.averaging.slots import Seed
from pymc_bma.core.draws import group_of
from pymc_bma.core.evidence import Evidence
from pymc_bma.fitting import measure_models
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.options import Candidate, Settings
from pymc_bma.predictive.held_out import with_held_out
from pymc_bma.predictive.source import model_source
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.stacking.sequential import check_reliable
from pymc_bma.weights.probabilities import log_posterior, over_models, probability_mcse


def holdout_weights(
    result: ModelAverage,
    data: Any,
    *,
    coords: Mapping[str, Sequence[Any]] | None = None,
    new_groups: str | None = None,
    tolerance: float = 0.01,
    cores: int | None = None,
    random_seed: Seed = None,
) -> xr.DataArray:
    """Weights from how well each model predicts responses that it was not fitted to.

    A weight is the model prior times the joint density of the held-out responses, given the fitted
    data. That density is the evidence of both parts over that of the fitted one, so each model is
    fitted once more, with its search for modes. Averaging the likelihood over the posterior draws
    would be cheaper, but is wrong without any sign if the new rows favour another mode.

    Parameters
    ----------
    result : ModelAverage
        With its models.
    data : mapping or data frame
        New inputs, as for `ModelAverage.predict`, and their responses under the names of the
        observed variables. A transformed response is on its original scale. The rows of a time
        series follow the fitted ones.
    coords : mapping, optional
        Labels for the dimensions that change.
    new_groups : {"draw"}, optional
        Allows groups that were not fitted. Their effects are integrated out.
    tolerance : float
        The Monte Carlo standard error, in nats, of each new evidence.
    cores : int, optional
        Threads to use. By default, all cores.
    random_seed : int or numpy.random.Generator, optional
        Gives the same numbers whatever `cores` is.

    Returns
    -------
    xarray.DataArray
        Weights over `model`, for `ModelAverage.with_weights`, with the coordinates `log_density`,
        `log_density_mcse` and `weight_mcse`.

    Raises
    ------
    EvidenceError
        If either evidence of a model is unreliable.

    References
    ----------
    Neufcourt, Cao, Nazarewicz, Olsen and Viens (2019). Neutron drip line in the Ca region from
    Bayesian model averaging. Physical Review Letters 122, 062502.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> models = {}
    >>> for name, power in {"line": 1, "square": 2}.items():
    ...     with pm.Model() as models[name]:
    ...         mu = pm.Normal("b") * pm.Data("x", [0.0, 0.5, 1.0]) ** power
    ...         _ = pm.Normal("y", mu, 0.2, observed=[0.1, 0.4, 1.0])
    >>> result = bma.fit(models, random_seed=1, progressbar=False)
    >>> weights = bma.holdout_weights(result, {"x": [2.0, 3.0], "y": [3.9, 9.2]}, random_seed=1)
    >>> weights.values.round(2)
    array([0., 1.])
    >>> result.with_weights(weights).weight_kind
    'held-out'
    """
    result, data = as_model_average(result), as_data(data)
    settings = Settings(100, 1, tolerance, cores, None, False)
    candidates, log_jacobians = {}, []
    for model, fit in result.evidences.items():
        check_reliable(fit, model)
        source = model_source(fit, model)
        pairs = result.matching.pairings[model]
        own = own_data(data, model, source.inputs())
        renamed = {p.name: own[n] for n, p in pairs.items() if n in own and p.name not in own}
        own = {**own, **renamed} if isinstance(own, Mapping) else own.assign(**renamed)
        try:
            both, declared, log_jacobian = with_held_out(source, own, coords, new_groups)
        except ValueError as error:
            raise ValueError(f"Model {model!r}: {error}") from error
        name = f"{model}, with the held-out rows"
        candidates[name] = Candidate(both, declared, _guide(fit, source.model, both))
        log_jacobians.append(log_jacobian)

    # One at a time, since the data need not look the same without their transforms.
    rng = np.random.default_rng(random_seed)
    refits = [measure_models({n: one}, settings, rng)[n] for n, one in candidates.items()]
    for name, refit in zip(candidates, refits):
        check_reliable(refit, name)
    log_density = np.add([refit.log_evidence for refit in refits], log_jacobians)
    log_density -= result.log_evidence
    mcse = np.hypot([refit.mcse for refit in refits], result.mcse)
    weights = np.exp(log_posterior(result.names, log_density, result.log_prior))
    figures = {
        "log_density": ("model", log_density),
        "log_density_mcse": ("model", mcse),
        "weight_mcse": ("model", probability_mcse(weights, mcse)),
    }
    labelled = over_models(result.names, weights, "weight").assign_coords(figures)
    return labelled.assign_attrs(weight_kind="held-out")


def _guide(fit: Evidence, before: Snapshot, after: Snapshot) -> xr.Dataset | None:
    """The fitted draws, so that the new fit knows their modes, unless a parameter has grown."""
    old, new = before.lowering(), after.lowering()
    same = all(old(a).shape == new(b).shape for a, b in zip(before.free, after.free))
    return group_of(fit, "posterior") if same else None
