"""The averaged fit."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from pymc_bma.averaging.inputs import merge_inputs
from pymc_bma.averaging.matching import Matching
from pymc_bma.averaging.parameters import mix_posterior
from pymc_bma.averaging.responses import fitted_inputs, mix_log_likelihood, mix_predictive
from pymc_bma.averaging.slots import Slots, build_tree, describe_weights, stream
from pymc_bma.core.draws import sample_shape, source_of
from pymc_bma.core.evidence import Evidence

EVIDENCE = "evidence"


def draw_slots(
    evidences: Mapping[str, Evidence], weights: xr.DataArray, rng: np.random.Generator
) -> Slots:
    """Share out the slots among the fits."""
    shapes = {model: sample_shape(evidence) for model, evidence in evidences.items()}
    return Slots.by_weight(weights.values, shapes, rng)


def average_fits(
    evidences: Mapping[str, Evidence],
    weights: xr.DataArray,
    matching: Matching,
    var_names: Sequence[str] | None,
    absent: Mapping[str, float],
    rng: np.random.Generator,
) -> xr.DataTree:
    """Mix the fits by `weights`, whose attribute `weight_kind` says what they are."""
    slots = draw_slots(evidences, weights, rng)
    sources = {m: source_of(evidences[m], m, "a new average") for m in slots.kept}
    draws = {model: evidences[model].take(index) for model, index in slots.kept.items()}
    groups = {
        "posterior": mix_posterior(evidences, matching, slots, var_names, absent),
        "posterior_predictive": mix_predictive(
            {m: sources[m].posterior_predictive(draws[m], stream(rng)) for m in draws},
            matching,
            slots,
        ),
    }
    # Leave-one-out reweights the draws as one posterior, which only evidence weights make them.
    if weights.attrs["weight_kind"] == EVIDENCE:
        groups["log_likelihood"] = mix_log_likelihood(
            {model: sources[model].log_likelihood(draws[model]) for model in draws}, matching, slots
        )
    groups["observed_data"] = matching.observed.copy(deep=True)
    groups["constant_data"] = merge_inputs(fitted_inputs(evidences, matching))
    return build_tree(slots, groups, describe_weights(weights))
