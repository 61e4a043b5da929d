"""How the terms of a formula become columns, at the fitted rows and at new ones."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulae.terms import Term
from scipy.linalg import helmert

from pymc_bma.selection.regression.tables import column_names, new_table, refuse_unseen


class Rows(NamedTuple):
    """Rows of a design. `groups` holds each group term's `index` and `z`.

    An index past the fitted levels is a new group.
    """

    x: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    groups: Sequence[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class AnovaTerm:
    """A term with one column for each level, or combination of levels, of its factors.

    It stands in for a formulae `Term`. Numbers are multiplied in after subtracting `centres`.
    """

    term: Term
    centres: Sequence[np.ndarray | float]

    @classmethod
    def of(cls, term: Term, weights: np.ndarray | None) -> "AnovaTerm":
        """From a term evaluated with all levels. Numbers are centred if the rows have weights."""
        centres = [
            np.average(part.value, 0, weights) if weights is not None and is_number(part) else 0.0
            for part in term.components
        ]
        return cls(term, centres)

    @property
    def name(self) -> str:
        """As in the formula."""
        return self.term.name

    @property
    def labels(self) -> list[str]:
        """The names of the columns."""
        own = [
            part.labels if is_number(part) else [f"{part.name}[{level}]" for level in part.levels]
            for part in self.term.components
        ]
        return [":".join(labels) for labels in product(*own)]

    @property
    def basis(self) -> np.ndarray:
        """Orthonormal columns that span the effects which sum to zero over each factor."""
        own = [
            np.eye(len(part.labels)) if is_number(part) else helmert(len(part.levels)).T
            for part in self.term.components
        ]
        return reduce(np.kron, own)

    @property
    def data(self) -> np.ndarray:
        """The columns at the fitted rows."""
        return self._multiply(part.value for part in self.term.components)

    def eval_new_data(self, table: pd.DataFrame) -> np.ndarray:
        """The columns at new rows."""
        return self._multiply(part.eval_new_data(table) for part in self.term.components)

    def _multiply(self, values: Iterable[np.ndarray]) -> np.ndarray:
        result = np.ones((1, 1))
        for part, value, centre in zip(self.term.components, values, self.centres):
            block = np.reshape(value, (len(value), -1)) - centre
            if not is_number(part):  # Whatever contrasts the formula asked for are undone.
                block = (block @ np.linalg.inv(part.contrast_matrix.matrix)).round()
            result = (result[:, :, None] * block[:, None, :]).reshape(len(block), -1)
        return result


def is_number(part: Any) -> bool:
    """Whether one variable of a term is continuous, and not a factor."""
    return part.kind != "categoric"


@dataclass(frozen=True, eq=False)
class GroupCoding:
    """A group term: its slope, which is None for an intercept, and its factor's levels."""

    slope: Term | AnovaTerm | None
    levels: pd.MultiIndex

    def index(self, table: pd.DataFrame) -> np.ndarray:
        """The position of each row's level, or -1 if it was not fitted."""
        return self.levels.get_indexer(self._keys(table))

    def encode(self, table: pd.DataFrame, *, allow_new: bool) -> tuple[np.ndarray, np.ndarray]:
        """The `index` and `z` of new rows."""
        keys, index = self._keys(table), self.index(table)
        if (new := index < 0).any():
            if not allow_new:
                unseen, known = (
                    [level if len(level) > 1 else level[0] for level in levels]
                    for levels in (keys[new].unique(), self.levels)
                )
                advice = ' For new groups, pass new_groups="draw" or "typical".'
                refuse_unseen(":".join(self.levels.names), unseen, known, advice)
            index[new] = len(self.levels) + keys[new].factorize()[0]
        if self.slope is None:
            return index, np.ones((len(table), 1))
        return index, finite(self.slope.name, self.slope.eval_new_data(table))

    def _keys(self, table: pd.DataFrame) -> pd.MultiIndex:
        return pd.MultiIndex.from_arrays([table[name].to_numpy() for name in self.levels.names])


@dataclass(frozen=True, eq=False)
class Encoder:
    """Makes a fitted formula's columns from new rows, with the levels and scalings of the fit.

    Attributes
    ----------
    table
        The fitted values of the columns that predictions read.
    numeric, levels
        Whether each of those must hold numbers, and the levels of the fixed factors among them.
    totals
        For a response with a count of each category, the distinct totals of the fitted rows.
    """

    terms: tuple[Term | AnovaTerm, ...]
    groups: tuple[GroupCoding, ...]
    offsets: tuple[Term, ...]
    response: Term
    table: pd.DataFrame
    numeric: dict[str, bool]
    levels: dict[str, pd.Index]
    response_columns: tuple[str, ...]
    totals: np.ndarray | None

    @property
    def grouping(self) -> list[str]:
        """The columns that only say which group a row is in."""
        names = dict.fromkeys(name for group in self.groups for name in group.levels.names)
        return [name for name in names if name not in self.levels and not self.numeric[name]]

    def encode(self, data: pd.DataFrame, *, allow_new: bool = False) -> Rows:
        """The design's rows for a table of inputs."""
        table = new_table(data, self.numeric, self.levels, self.grouping)
        with np.errstate(all="ignore"):
            x = [finite(term.name, term.eval_new_data(table)) for term in self.terms]
            offsets = [finite(term.name, term.eval_new_data(table)) for term in self.offsets]
            groups = [group.encode(table, allow_new=allow_new) for group in self.groups]
        counted = self.response.kind == "proportion"
        trials = self.response.eval_new_data(table) if counted else np.ones(len(table))
        size = len(table)
        return Rows(
            side_by_side(x, size),
            side_by_side(offsets, size).sum(axis=1),
            np.asarray(trials, float),
            groups,
        )

    def responses(self, data: pd.DataFrame) -> np.ndarray:
        """The response at new rows, coded as in the fit."""
        term, part = self.response, self.response.components[0]
        table = new_table(data, dict.fromkeys(self.response_columns, is_number(part)), {}, ())
        if term.kind == "proportion":
            return finite(term.name, part.call.eval(table, part.env).eval())[:, 0]
        if getattr(part, "reference", None) is not None:  # As in y['yes'].
            return np.asarray(table[part.name] == part.reference, float)
        with np.errstate(all="ignore"):
            values = finite(term.name, term.eval_new_data(table))
        if not is_number(part):
            return values.argmax(axis=1).astype(float)
        return values[:, 0] if self.totals is None else values

    def totals_at(self, data: pd.DataFrame) -> np.ndarray:
        """The totals of new rows' counts: their own, or else the one that all fitted rows had."""
        assert self.totals is not None
        names = list(self.response_columns)
        if set(names) <= set(column_names(data)):
            totals = self.responses(data).sum(axis=1)
            if ((totals < 0) | (totals % 1 > 0)).any():
                raise ValueError(f"The columns {names} must be whole numbers, 0 or more.")
            return totals
        if len(self.totals) > 1:
            raise ValueError(
                f"To predict counts, the new rows need the columns {names}, of which only the "
                "total is used. For the probabilities alone, pass var_names='mu'."
            )
        return np.full(len(data), self.totals[0])


def finite(name: str, values: Any) -> np.ndarray:
    """A term's values as (row, column) floats."""
    block = np.asarray(values, float).reshape(len(values), -1)
    if bad := np.count_nonzero(~np.isfinite(block).all(axis=1)):
        raise ValueError(f"{name!r} is infinite or undefined in {bad} of {len(block)} rows.")
    return block


def side_by_side(blocks: Sequence[np.ndarray], rows: int) -> np.ndarray:
    """Blocks of columns, of which there may be none."""
    return np.hstack([np.empty((rows, 0)), *blocks])
