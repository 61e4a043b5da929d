"""Average any function of the models' posteriors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base.validate import validate_ci_prob

from pymc_bma.analysis.entries import quantiles
from pymc_bma.averaging.average import draw_slots
from pymc_bma.averaging.label_switching import LEAST_WEIGHT, switching_entries, warn_of_switching
from pymc_bma.averaging.moments import MixtureMoments, entry_names, mixture_moments, part_moments
from pymc_bma.averaging.parameters import Absent, align_all, check_absent
from pymc_bma.averaging.slots import Seed, build_tree, describe_weights
from pymc_bma.core import display
from pymc_bma.core.draws import group_of, out_of_reach, sample_shape, source_of
from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence
from pymc_bma.core.labels import conform, layout_of
from pymc_bma.result import ModelAverage, as_mixture, leading_models
from pymc_bma.weights.prior import check_names

type Quantity = Callable[[xr.Dataset], Any] | str | float
type Parts = Mapping[str, tuple[float, np.ndarray]]
"""By model, its weight and its (draw, entry) values."""

AVERAGE = "average"
LEADING = 20  # Of a space, so many models have rows of their own: about what a figure holds.
KEPT_ENTRIES = 2**24  # Past this many numbers in all, each model's draws are thinned.


@dataclass(frozen=True, eq=False, repr=False)
class AveragedQuantity(display.Shown):
    """A quantity of interest, averaged over models. `average_quantity` makes one.

    Attributes
    ----------
    name
        What it is called.
    idata
        Its draws, in the group `posterior`.
    moments
        From every draw of every model and the exact weights, for each flattened entry.
    label
        What plots call it: `name` if one was given, or else the variable's or the function's.

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> bma.average_quantity(result, "sigma").idata["posterior"]["quantity"].shape
    (4, 1000)
    """

    name: str
    idata: xr.DataTree
    moments: MixtureMoments
    _mixture: Parts
    _models: Callable[[], Parts]
    label: str

    def summary(
        self,
        ci_prob: float | None = None,
        *,
        by_model: bool = False,
        bound: Literal["both", "lower", "upper"] = "both",
        above: float | None = None,
        below: float | None = None,
    ) -> pd.DataFrame:
        """The mean, sd, median and interval, and the variance within and between models.

        Parameters
        ----------
        ci_prob
            The probability of the interval. By default, ArviZ's.
        by_model
            Whether to give each model's row and `weight`, heaviest first, before the row
            "average". Of a space of models, the 20 most probable are given.
        bound
            "lower" gives only the value that is exceeded with the probability `ci_prob`, such as
            the lower limit of a benchmark dose, and "upper" the reverse.
        above, below
            Each adds the probability that the quantity is strictly on that side of this value.

        Returns
        -------
        pandas.DataFrame
            If some draws are infinite, so are the mean and the sd, but quantiles are still right.

        Examples
        --------
        >>> import pymc_bma as bma
        >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
        >>> noise = bma.average_quantity(result, "sigma")
        >>> list(noise.summary(0.95, by_model=True, bound="lower", above=300))[:6]
        ['weight', 'mean', 'sd', 'median', 'lower95', 'probability_above']
        """
        probability = validate_ci_prob(ci_prob)
        percent, tail = f"{100 * probability:g}", 1 - probability
        bounds = {
            "both": {f"eti{percent}_lb": tail / 2, f"eti{percent}_ub": 1 - tail / 2},
            "lower": {f"lower{percent}": tail},
            "upper": {f"upper{percent}": probability},
        }
        if bound not in bounds:
            raise ValueError(f"bound must be one of {list(bounds)}, not {bound!r}.")
        levels = {"median": 0.5, **bounds[bound]}
        layout = layout_of(self.idata["posterior"].dataset[_stored(self.name)])

        def rows(parts: Parts, moments: MixtureMoments) -> pd.DataFrame:
            values = np.concatenate([own for _, own in parts.values()])
            weights = np.concatenate([np.full(len(own), w / len(own)) for w, own in parts.values()])
            columns = {"mean": moments.mean, "sd": moments.sd}
            columns |= dict(zip(levels, quantiles(values, weights, list(levels.values()))))
            if above is not None:
                columns["probability_above"] = np.average(values > above, 0, weights)
            if below is not None:
                columns["probability_below"] = np.average(values < below, 0, weights)
            columns |= {"within_variance": moments.within, "between_variance": moments.between}
            return pd.DataFrame(columns, entry_names(self.name, layout))

        average = rows(self._mixture, self.moments)
        if not by_model:
            return average
        models = sorted(self._models().items(), key=lambda item: -item[1][0])
        tables = [
            rows({model: (1.0, values)}, _moments(np.ones(1), [_own_moments(values)])).assign(
                weight=weight
            )
            for model, (weight, values) in models
        ]
        keys = [*(model for model, _ in models), AVERAGE]
        table = pd.concat(
            [*tables, average.assign(weight=1.0)], keys=keys, names=["model", "entry"]
        )
        table = table[["weight", *average.columns[:-2]]]
        return table if layout.ndim else table.droplevel("entry")

    def _display(self) -> list[display.Section]:
        table = self.summary()
        hidden = len(table) - display.MAX_ROWS
        title = f"Quantity averaged with {self.idata.attrs['weight_kind']} weights"
        notes = [f"{hidden} more rows are in `summary()`."] if hidden > 0 else []
        return [(title, table.head(display.MAX_ROWS).map("{:.4g}".format), notes)]


def average_quantity(
    result: Any,
    quantity: Quantity | Mapping[str, Quantity],
    *,
    absent: Absent | float | str | None = None,
    name: str = "quantity",
    random_seed: Seed = None,
) -> AveragedQuantity:
    """Average a function of each model's posterior.

    Parameters
    ----------
    result
        Of `fit`, `fit_subsets` or `fit_choices`.
    quantity
        A function that takes a posterior `Dataset` and returns an array that keeps `chain` and
        `draw`; a variable's name; or a number. A mapping gives each model its own. It may be
        infinite in some draws.
    absent
        If `quantity` is a variable's name, what it is in the models that lack it: a number,
        even an infinite one, another variable's name, or a mapping as in `inclusion_summary`.
    name
        What the result calls it.
    random_seed
        The same seed gives the same draws.

    Returns
    -------
    AveragedQuantity

    Examples
    --------
    >>> import pymc_bma as bma
    >>> result = bma.fit_subsets("y ~ Po1 + Ineq", bma.load_dataset("uscrime"))
    >>> effect = bma.average_quantity(result, lambda p: 10 * p["beta"].sel(coefficient="Po1"))
    >>> effect.summary()["median"].round(-1).tolist()
    [120.0]
    """
    rng = np.random.default_rng(random_seed)
    if absent is not None and not isinstance(quantity, str):
        raise ValueError("absent goes with the name of a variable as the quantity.")
    stand_ins = check_absent(
        absent if absent is None or isinstance(absent, Mapping) else {str(quantity): absent},
        may_be_infinite=True,
    )
    mixture = as_mixture(result, rng)
    # The mixture of a result of `fit_subsets` is one pool of draws, and not the models' own fits.
    pooled = not set(mixture.names) & set(result.weights["model"].values)
    if pooled and isinstance(quantity, Mapping):
        mixture, pooled = _every_model(result, rng), False
    weights = mixture.weights
    slots = draw_slots(mixture.evidences, weights, rng)
    parts, pieces, own_moments = {}, {}, []
    for model, weight, layout, values in _each_model(mixture, quantity, stand_ins, name):
        own_moments.append(_own_moments(values))
        step = -(-values.size * len(mixture.names) // KEPT_ENTRIES)
        parts[model] = weight, values[::step].copy()
        if model in slots.kept:
            pieces[model] = values[slots.kept[model]]
        posterior_layout = layout
    posterior = xr.Dataset({_stored(name): slots.fill(pieces, posterior_layout)})
    moments = _moments(np.array([weight for weight, _ in parts.values()]), own_moments)
    tree = build_tree(slots, {"posterior": posterior}, describe_weights(result.weights))
    if pooled:
        del tree["sample_stats"]

    def of_models() -> Parts:
        if not pooled:
            return parts
        leaders, whole = leading_models(result, LEADING, rng), result.weights.to_series()
        equal = leaders.with_weights([1] * len(leaders.names))
        return {
            m: (whole[m], own) for m, _, _, own in _each_model(equal, quantity, stand_ins, name)
        }

    own = quantity if isinstance(quantity, str) else getattr(quantity, "__name__", "<lambda>")
    label = own if name == "quantity" and own != "<lambda>" else name
    heavy = (values for weight, values in parts.values() if weight >= LEAST_WEIGHT)
    warn_of_switching(switching_entries(label, posterior_layout, heavy))
    models = cache(of_models) if pooled else parts.copy
    return AveragedQuantity(name, tree, moments, parts, models, label)


def _stored(name: str) -> str:
    """A DataTree reads a slash, as in "mg/L", as a level."""
    return name.replace("/", "%2F")


def _every_model(result: Any, rng: np.random.Generator) -> ModelAverage:
    if result.weights.sum() < 1 - 1e-9:
        raise ValueError("There are too many models to give each a quantity. Give one function.")
    return leading_models(result, result.weights.size, rng)


def _each_model(
    result: ModelAverage, quantity: Quantity | Mapping[str, Quantity], absent: Absent, name: str
) -> Iterator[tuple[str, float, xr.DataArray, np.ndarray]]:
    """For each model of any weight: its name, its weight, the layout and (draw, entry) values."""
    per_model = quantity if isinstance(quantity, Mapping) else dict.fromkeys(result.names, quantity)
    check_names(list(per_model), result.names, "quantity")
    if missing := [model for model in result.names if model not in per_model]:
        raise ValueError(f"quantity has no entry for the models {missing}.")
    weights = {m: float(w) for m, w in zip(result.names, result.weights.values) if w > 0}
    alignment = (
        align_all(result.evidences, result.matching, [str(quantity)])[str(quantity)]
        if absent
        else None
    )
    layout = None if alignment is None else alignment.layout
    # Numbers go last: they take their shape from the other models.
    for model in sorted(weights, key=lambda model: isinstance(per_model[model], Real)):
        fit, recipe = result.evidences[model], per_model[model]
        if alignment is not None:
            values = alignment.spread(model, fit, group_of(fit, "posterior"), absent)
        elif isinstance(recipe, Real):
            layout = xr.DataArray(0) if layout is None else layout
            values = np.broadcast_to(recipe, (np.prod(sample_shape(fit)), layout.size))
        else:
            array = _evaluate(recipe, fit, model, name)
            layout = layout_of(array).reset_coords(drop=True) if layout is None else layout
            values = conform(array, layout, f"The quantity of model {model!r}")
        if np.isnan(values).any():
            raise ValueError(
                f"The quantity of model {model!r} is NaN in some draws. Where it is never reached, "
                "make it infinite, as with `.fillna(np.inf)`."
            )
        assert layout is not None
        yield model, weights[model], layout, values.reshape(len(values), -1)


def _own_moments(values: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return part_moments(values)


def _moments(weights: np.ndarray, parts: list[np.ndarray]) -> MixtureMoments:
    """An infinite draw makes the variances infinite, where arithmetic would leave NaN."""
    with np.errstate(invalid="ignore"):
        mean, *variances = mixture_moments(weights[:, None], np.array(parts))
    return MixtureMoments(mean, *(np.where(np.isfinite(mean), own, np.inf) for own in variances))


def _evaluate(recipe: Any, evidence: Evidence, model: str, name: str) -> xr.DataArray:
    """The quantity at all of a model's draws, with `chain` and `draw` leading."""
    if not isinstance(recipe, str) and not callable(recipe):
        raise TypeError(
            f"The quantity of model {model!r} must be a function, a variable's name or a "
            f"number, not {type(recipe).__name__}."
        )
    posterior, shape = evidence.lazy_posterior(), sample_shape(evidence)
    try:
        value = posterior[recipe] if isinstance(recipe, str) else recipe(posterior)
    except Exception as error:
        if any(repr(hidden) in str(error) for hidden in out_of_reach(evidence)):
            source_of(evidence, model, "its deterministics")
        error.add_note(f"This was the quantity of model {model!r}, which has {list(posterior)}.")
        if isinstance(recipe, str):
            error.add_note("To say what it is in the models that lack it, pass `absent`.")
        raise
    if isinstance(value, np.ndarray) and value.shape[:2] == shape:
        dims = [f"{_stored(name)}_dim_{axis}" for axis in range(value.ndim - 2)]
        value = xr.DataArray(value, dims=(*SAMPLE_DIMS, *dims))
    if not isinstance(value, xr.DataArray) or tuple(map(value.sizes.get, SAMPLE_DIMS)) != shape:
        raise ValueError(
            f"The quantity of model {model!r} must be one array with a value for every chain "
            "and draw. Do not reduce over them; give a constant as a plain number."
        )
    return value.transpose(*SAMPLE_DIMS, ...)
