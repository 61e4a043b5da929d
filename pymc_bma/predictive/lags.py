"""Arrays that hold a response's own earlier values, such as `y[:-1]` or a matrix of lags.

They are recognised by their values, because NumPy slices the data before the model sees them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable

from pymc_bma.predictive.axes import Dimension
from pymc_bma.predictive.graph import FittedGraph

_LEAST_OVERLAP = 8
"""A column that repeats so many values of a response in order is no coincidence."""


class Lags(NamedTuple):
    """Where an array's columns come from.

    Attributes
    ----------
    fitted
        The array as it was fitted, with time on its first axis.
    sources
        For each column that is not constant: which column of the response it repeats, and how
        many of that column's values lie up to its own end.
    """

    response: Variable
    fitted: np.ndarray
    sources: Mapping[int, tuple[int, int]]

    def continued(self, response: np.ndarray, steps: int) -> np.ndarray:
        """The array with more steps, from the response's values so far, which have draws first.

        Where those have run out, their last one stands in.
        """
        columns, series = _columns(self.fitted), response.reshape(*response.shape[:2], -1)
        whole = np.empty((len(response), len(columns) + steps, columns.shape[1]), columns.dtype)
        whole[:] = np.pad(columns, [(0, steps), (0, 0)], "edge")
        for column, (source, end) in self.sources.items():
            places = np.arange(end, end + steps)
            whole[:, -steps:, column] = series[..., source].take(places, axis=1, mode="clip")
        return whole.reshape(*whole.shape[:2], *self.fitted.shape[1:])

    def filling(self, response: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's place among the response's new steps, and the array as far as it is known.

        The places of the entries that are known are negative.
        """
        shape = (1, len(response) + steps, *response.shape[1:])
        places = np.arange(np.prod(shape)).reshape(shape) - response.size
        unfilled = self._replace(fitted=np.full(self.fitted.shape, -1))
        return unfilled.continued(places, steps)[0], self.continued(response[None], steps)[0]


def find_lags(
    graph: FittedGraph, array: Variable, responses: Mapping[Variable, Dimension]
) -> Lags | None:
    """The response of which an array holds nothing but lags and constants, if there is one."""
    for rv, dimension in responses.items():
        if graph.axes.of(array)[:1] == graph.axes.of(rv)[:1] == [dimension]:
            fitted, series = graph.value(array), _columns(graph.point[rv])
            varying = {k: x for k, x in enumerate(_columns(fitted).T) if np.any(x != x[0])}
            matches = {k: _matches(column, series) for k, column in varying.items()}
            if matches and all(len(found) == 1 for found in matches.values()):
                return Lags(rv, fitted, {k: found[0] for k, found in matches.items()})
    return None


def _columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1)


def _matches(column: np.ndarray, series: np.ndarray) -> list[tuple[int, int]]:
    found = []
    for last, source in np.argwhere(series == column[-1]):
        end = last + 1
        overlap = min(end, len(column))
        is_long = overlap >= max(_LEAST_OVERLAP, len(series) / 2)
        if is_long and np.array_equal(column[-overlap:], series[end - overlap : end, source]):
            found.append((source, end))
    return found
