"""The inputs of a plotted curve: a grid along its axis, with the other inputs held."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_bma.plots.curves import as_text
from pymc_bma.plots.fitted_rows import FittedRows, one_column


def inputs_along(
    known: FittedRows, x: str, points: int | None, given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Inputs at which only `x` varies, and in words what each of the others does.

    A number runs over so many `points`. None keeps the fitted rows, for models that cannot
    take others. Inputs that are `given` keep those values.
    """
    fitted, by_row = known.column(x), known.by_row(x)
    derived = [] if known.from_formula else [n for n in by_row if _follows(known, n, fitted)]
    rows = (
        np.arange(len(fitted))
        if points is None
        else np.sort(np.unique(fitted, return_index=True)[1])
    )
    grid = fitted[rows]
    continuous = fitted.dtype.kind in ("fiu" if known.from_formula else "f")
    if x in given:
        grid = one_column(np.atleast_1d(given[x]) if np.isscalar(given[x]) else given[x], x)
    elif continuous and points and not (derived or known.is_factor(x, grid)):
        grid = _grid(np.sort(grid).astype(float), points)
    # A Gaussian process takes even one input as a matrix.
    data: dict[str, Any] = {x: grid.reshape(-1, *next(iter(known.inputs[x].values())).shape[1:])}
    held = {
        name: _held(name, next(iter(own.values())), "as fitted")
        for name, own in known.inputs.items()
        if name != x
    }
    for name, own in by_row.items():
        if name in given or (name in derived and x in given):
            del held[name]  # A function of new values of x cannot be held, and must be given.
            continue
        if name in derived:
            values = {model: array[rows] for model, array in own.items()}
            held[name] = f"{name} following {x}"
        else:
            one = {
                m: _new_level(a) if name in known.groups else _typical(a) for m, a in own.items()
            }
            values = {model: np.repeat(value, len(grid), axis=0) for model, value in one.items()}
            distinct = np.unique([str(value.tolist()) for value in one.values()])
            held[name] = (
                f"a typical {name}"
                if name in known.groups
                else _held(name, next(iter(one.values())), "at each column's median")
                if len(distinct) == 1
                else f"{name} at its medians"
            )
        first = next(iter(values.values()))
        data[name] = first if all(np.array_equal(first, v) for v in values.values()) else values
    for name, value in ((name, value) for name, value in given.items() if name != x):
        is_single = not isinstance(value, Mapping) and np.size(value) == 1
        held[name] = _held(name, np.asarray(value), "as given") if is_single else f"{name} as given"
        data[name] = np.repeat(value, len(grid)) if is_single and name in by_row else value
    return data, held


def _follows(known: FittedRows, name: str, x: np.ndarray) -> bool:
    """Whether an input is a smooth function of x, such as its square or a Fourier basis.

    In the order of x, such a column rises and falls a few times, or is a sinusoid. Another
    predictor goes up and down by about a quarter of its range at every row.
    """
    _, first, which = np.unique(x, return_index=True, return_inverse=True)
    turns = max(2, min(len(first) / 4, 4), len(first) / 20)
    for values in known.inputs[name].values():
        if values.dtype.kind != "f" or not np.allclose(values, values[first][which]):
            return False
        if known.trials is not None and np.array_equal(values, known.trials):
            return False
        if not np.isfinite(values).all():
            return False
        if _are_sinusoids(values[first].reshape(len(first), -1)):
            continue
        travel, span = (
            np.abs(np.diff(values[first], axis=0)).sum(axis=0),
            np.ptp(values, axis=0),
        )
        if not np.any(span) or np.any(travel > turns * span * (1 + 1e-9)):
            return False
    return True


def _grid(fitted: np.ndarray, points: int) -> np.ndarray:
    """Half of the points spread over the range, and half go where the sorted values are dense."""
    # On an even grid, a periodic curve can pass for a smooth one of a longer period.
    places = np.arange(points) + np.r_[0, np.arange(1, points - 1) ** 2 * 0.618 % 0.7, 0]
    shares = (fitted - fitted[0]) / (np.ptp(fitted) or 1) + np.linspace(0, 1, len(fitted))
    return np.interp(places / (points - 1), shares / 2, fitted)


def _are_sinusoids(columns: np.ndarray) -> bool:
    """At even steps, the sum of a sinusoid's two neighbours is a multiple of its value."""
    if len(columns) < 8 or len(np.unique(columns.round(9))) < 4:  # So is that of 1, -1, 1, -1.
        return False
    middle, around = columns[1:-1], columns[2:] + columns[:-2]
    factor = (middle * around).sum(axis=0) / np.maximum((middle**2).sum(axis=0), 1e-300)
    return bool(np.allclose(around, factor * middle, atol=1e-6 * np.abs(columns).max()))


def _held(name: str, value: np.ndarray, otherwise: str) -> str:
    return f"{name} = {as_text(value.ravel()[0])}" if value.size == 1 else f"{name} {otherwise}"


def _typical(values: np.ndarray) -> np.ndarray:
    """As one row: the most common level, or a median that is one of the values."""
    if values.dtype.kind in "OUS":
        return pd.Series(values.ravel()).mode().to_numpy()[:1]
    return np.sort(values, axis=0)[[(len(values) - 1) // 2]]


def _new_level(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "fiu":
        return np.array([values.max() + 1])
    return np.array([f"{max(map(str, values), key=len)}_new"], object)
