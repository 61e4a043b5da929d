"""Terms as formulas name them: `a`, the interaction `a:b`, and the group term `a|subject`."""

from collections.abc import Sequence

import numpy as np

type Key = tuple[tuple[str, ...], tuple[str, ...]]


def term_key(name: str) -> Key:
    """The variables before and after the bar, whatever their order, spacing and quoting."""
    text = str(name).replace("`", "").replace(" ", "")
    if "|" in text and text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    slope, _, groups = text.partition("|")
    return tuple(sorted(slope.split(":"))), tuple(sorted(filter(None, groups.split(":"))))


def is_group_term(name: str) -> bool:
    """Whether a term has a bar."""
    return bool(term_key(name)[1])


def matched_models(terms: Sequence[str], members: np.ndarray, term: int) -> np.ndarray:
    """Flags for the models of (model, term) in pairs that differ in just this term.

    Models with an interaction of higher order that contains the term are left out (Mathôt 2017).
    """
    keys = [term_key(name) for name in terms]
    own, groups = keys[term]
    above = np.array([by == groups and set(own) < set(other) for other, by in keys])
    rest = np.unique(np.delete(members, term, axis=1), axis=0, return_inverse=True)[1]
    paired = np.isin(rest, rest[members[:, term]]) & np.isin(rest, rest[~members[:, term]])
    return paired & ~members[:, above].any(axis=1)
