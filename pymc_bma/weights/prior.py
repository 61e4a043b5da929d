"""Read one number per model: a prior, or any other weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax

type PerModel = Mapping[str, float] | Sequence[float] | np.ndarray | pd.Series | xr.DataArray


def check_names(names: Sequence[Any], known: Sequence[Any], what: str) -> None:
    """Refuse a name that is repeated or is not a known model's."""
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{what} has duplicate model names: {repeated}.")
    lookup = set(known)
    if unknown := [name for name in names if name not in lookup]:
        raise ValueError(f"{what} names unknown models {unknown}. The models are {list(known)}.")


def labels_of(values: Any) -> list[Any] | None:
    """The model names that `values` carries, or None if it goes by position."""
    if isinstance(values, Mapping):
        return list(values)
    if isinstance(values, xr.DataArray) and values.ndim == 1:
        values = values.to_series()
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex):
        return list(values.index)
    return None


def in_model_order(names: Sequence[Any], values: PerModel, what: str) -> np.ndarray:
    """One float per model, matched by name wherever `values` has names."""
    if not len(names):
        raise ValueError("There are no models. Give at least one.")
    check_names(names, names, "The list of models")
    try:
        numbers = np.array(list(values.values()) if isinstance(values, Mapping) else values, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must hold one number per model, not {values!r}.") from error
    labels = labels_of(values)
    if labels is not None:
        check_names(labels, names, what)
        position = {label: i for i, label in enumerate(labels)}
        if missing := [name for name in names if name not in position]:
            raise ValueError(f"{what} has no value for the models {missing}.")
        numbers = numbers[[position[name] for name in names]]
    if numbers.shape != (len(names),):
        raise ValueError(
            f"{what} must hold one number for each of the {len(names)} models, "
            f"but has shape {numbers.shape}."
        )
    return numbers


def log_shares(names: Sequence[Any], values: PerModel, what: str) -> np.ndarray:
    """The logarithms of non-negative `values`, scaled so that the values sum to one."""
    numbers = in_model_order(names, values, what)
    for name, number in zip(names, numbers):
        if not 0 <= number < np.inf:
            fault = "NaN" if np.isnan(number) else "negative" if number < 0 else "infinite"
            raise ValueError(f"{what} is {fault} for model {name!r}. It must be finite and >= 0.")
    if not numbers.any():
        raise ValueError(f"{what} is zero for all models. At least one must be positive.")
    with np.errstate(divide="ignore"):
        return log_softmax(np.log(numbers))


def log_model_prior(names: Sequence[Any], model_prior: PerModel | None) -> np.ndarray:
    """Normalised log prior probabilities in the order of `names`; equal ones for None."""
    given = np.ones(len(names)) if model_prior is None else model_prior
    return log_shares(names, given, "model_prior")
