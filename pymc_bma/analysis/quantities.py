"""Average any function of the models' posteriors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.validate import validate_ci_prob

from pymc_bma.averaging.average import draw_slots
from pymc_bma.averaging.moments import Moments, entry_names, mixture_moments, part_moments
from pymc_bma.averaging.slots import Seed, build_tree, describe_weights
from pymc_bma.core import display
from pymc_bma.core.draws import lazy_posterior, out_of_reach, sample_shape, source_of
from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence
from pymc_bma.core.labels import conform, layout_of
from pymc_bma.result import ModelAverage, as_model_average
from pymc_bma.weights.prior import check_names

type Quantity = Callable[[xr.Dataset], Any] | str | float


@dataclass(frozen=True, eq=False, repr=False)
class AveragedQuantity(display.Shown):
    """A quantity of interest, averaged over models.

    Attributes
    ----------
    idata
        Its draws, in the group `posterior`.
    moments
        From every draw of every model and the exact weights, for each flattened entry.
    """

    name: str
    idata: xr.DataTree
    moments: Moments

    def summary(self, ci_prob: float | None = None) -> pd.DataFrame:
        """Mean, sd, an equal-tailed interval, and the variance within and between models."""
        probability = validate_ci_prob(ci_prob)
        draws = self.idata["posterior"].dataset[self.name]
        flat = draws.values.reshape(-1, self.moments.mean.size).astype(float)
        lower, upper = np.quantile(flat, [(1 - probability) / 2, (1 + probability) / 2], axis=0)
        columns = {
            "mean": self.moments.mean,
            "sd": self.moments.sd,
            f"eti{100 * probability:g}_lb": lower,
            f"eti{100 * probability:g}_ub": upper,
            "within_variance": self.moments.within,
            "between_variance": self.moments.between,
        }
        return pd.DataFrame(columns, index=entry_names(self.name, layout_of(draws)))

    def _display(self) -> list[display.Section]:
        table = self.summary()
        hidden = len(table) - display.MAX_ROWS
        title = f"Quantity averaged with {self.idata.attrs['weight_kind']} weights"
        notes = [f"{hidden} more rows are in `summary()`."] if hidden > 0 else []
        return [(title, table.head(display.MAX_ROWS).map("{:.4g}".format), notes)]


def average_quantity(
    result: ModelAverage,
    quantity: Quantity | Mapping[str, Quantity],
    *,
    name: str = "quantity",
    random_seed: Seed = None,
) -> AveragedQuantity:
    """Average a function of each model's posterior.

    Parameters
    ----------
    quantity
        A function that takes a posterior `Dataset` and returns an array that keeps `chain` and
        `draw`; a variable's name; or a number. A mapping gives each model its own.
    name
        What the result calls it.

    Examples
    --------
    >>> average_quantity(result, {"flat": 0, "line": lambda p: 10 * p["slope"]}).summary()
    """
    result = as_model_average(result)
    per_model = quantity if isinstance(quantity, Mapping) else dict.fromkeys(result.names, quantity)
    check_names(list(per_model), result.names, "quantity")
    if missing := [model for model in result.names if model not in per_model]:
        raise ValueError(f"quantity has no entry for the models {missing}.")
    weights = result.weights
    slots = draw_slots(result.evidences, weights, np.random.default_rng(random_seed))
    live = [model for model, weight in zip(result.names, weights.values) if weight > 0]
    layout, parts, pieces = None, {}, {}
    # Numbers go last: they take their shape from the other models.
    for model in sorted(live, key=lambda model: isinstance(per_model[model], Real)):
        evidence, recipe = result.evidences[model], per_model[model]
        if isinstance(recipe, Real):
            layout = xr.DataArray(0) if layout is None else layout
            values = np.broadcast_to(recipe, (np.prod(sample_shape(evidence)), layout.size))
        else:
            array = _evaluate(recipe, evidence, model, name)
            layout = layout_of(array).reset_coords(drop=True) if layout is None else layout
            values = conform(array, layout, f"The quantity of model {model!r}")
        if not np.isfinite(values).all():
            raise ValueError(f"The quantity of model {model!r} is NaN or infinite in some draws.")
        parts[model] = part_moments(values)
        if model in slots.kept:
            pieces[model] = values[slots.kept[model]]
    assert layout is not None  # Some weight is positive.
    posterior = xr.Dataset({name: slots.fill(pieces, layout)})
    moments = mixture_moments(
        weights.values[weights.values > 0, None], np.array([parts[model] for model in live])
    )
    tree = build_tree(slots, {"posterior": posterior}, describe_weights(weights))
    return AveragedQuantity(name, tree, moments)


def _evaluate(recipe: Any, evidence: Evidence, model: str, name: str) -> xr.DataArray:
    """The quantity at all of a model's draws, with `chain` and `draw` leading."""
    if not isinstance(recipe, str) and not callable(recipe):
        raise TypeError(
            f"The quantity of model {model!r} must be a function, a variable's name or a "
            f"number, not {type(recipe).__name__}."
        )
    posterior, shape = lazy_posterior(evidence, model), sample_shape(evidence)
    try:
        value = posterior[recipe] if isinstance(recipe, str) else recipe(posterior)
    except Exception as error:
        if any(repr(hidden) in str(error) for hidden in out_of_reach(evidence)):
            source_of(evidence, model, "its deterministics")
        error.add_note(f"This was the quantity of model {model!r}, which has {list(posterior)}.")
        raise
    if isinstance(value, np.ndarray) and value.shape[:2] == shape:
        dims = [f"{name}_dim_{axis}" for axis in range(value.ndim - 2)]
        value = xr.DataArray(value, dims=(*SAMPLE_DIMS, *dims))
    if not isinstance(value, xr.DataArray) or tuple(map(value.sizes.get, SAMPLE_DIMS)) != shape:
        raise ValueError(
            f"The quantity of model {model!r} must be one array with a value for every chain "
            "and draw. Do not reduce over them; give a constant as a plain number."
        )
    return value.transpose(*SAMPLE_DIMS, ...)
