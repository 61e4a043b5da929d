"""The numbers of a regression, and the checks that its models exist."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Standardised(NamedTuple):
    """Centred columns of length one: the original is `centre + length * values`."""

    values: np.ndarray
    centre: np.ndarray
    length: np.ndarray


def standardise(x: np.ndarray) -> Standardised:
    """Centre and scale along the first axis, without overflow in any units."""
    centre = x.mean(axis=0)
    centred = x - centre
    centred -= centred.mean(axis=0)  # What rounding left, if the mean dwarfs the spread.
    largest = np.abs(centred).max(axis=0)
    length = largest * np.linalg.norm(centred / largest, axis=0)
    return Standardised(centred / length, centre, length)


@dataclass(frozen=True, eq=False)
class Design:
    """A response and its candidate predictors. Term j has columns `starts[j]:starts[j + 1]`."""

    response: str
    terms: tuple[str, ...]
    columns: tuple[str, ...]
    starts: np.ndarray
    x: np.ndarray
    y: np.ndarray
    offset: np.ndarray
    trials: np.ndarray
    categorical: bool = False

    @property
    def widths(self) -> np.ndarray:
        """The number of columns of each term."""
        return np.diff(self.starts)

    @cached_property
    def unit(self) -> Standardised:
        """The predictors, free of their units."""
        return standardise(self.x)

    def active(self, members: np.ndarray) -> np.ndarray:
        """Flags over terms (..., term) as flags over columns (..., column)."""
        return np.repeat(members, self.widths, axis=-1)


def is_constant(x: np.ndarray) -> np.ndarray:
    """Whether values differ by no more than rounding, along the first axis."""
    return np.ptp(x, axis=0) <= 1e-14 * np.abs(x).max(axis=0)


def check_design(design: Design, widest: int, forced: np.ndarray, floor: float) -> None:
    """Refuse designs whose models have no g-prior.

    `widest` is the most columns in any model. A column is collinear with others if they leave
    less than `floor` of its variance unexplained.
    """
    rows, names = len(design.y), np.array(design.columns, object)
    constant = [term for term, width in zip(design.terms, design.widths) if not width]
    if constant := constant + list(names[is_constant(design.x)]):
        raise ValueError(f"{constant} are constant, like the intercept. Remove them.")
    if widest > rows - 2:
        big = design.widths.argmax()
        hint = f" {design.terms[big]!r} alone has {design.widths[big]} columns."
        hint = hint if design.widths[big] > 1 else ""
        raise ValueError(
            f"The largest model has {widest} columns, but {rows} rows allow at most "
            f"{max(rows - 2, 0)}. Remove terms or set max_size.{hint}"
        )
    x = design.unit.values
    if len(names) < rows:
        groups = [np.arange(len(names))]
    else:
        # So many columns are bound to be dependent. Only small groups of them need not be.
        base = np.flatnonzero(design.active(forced))
        spans = zip(design.starts, design.starts[1:])
        groups = [np.union1d(base, np.arange(*span)) for span in spans]
        groups += list(np.argwhere(np.triu(np.abs(x.T @ x) > 1 - 1e-6, 1)))
    for group in groups:
        _, values, directions = np.linalg.svd(np.linalg.qr(x[:, group], mode="r"))
        if values[-1] ** 2 < floor:
            involved = names[group[np.abs(directions[-1]) > 1e-4]]
            raise ValueError(
                f"The columns {list(involved)} are collinear, or too nearly so for this method. "
                "Remove one, or centre variables before taking their powers and products."
            )
