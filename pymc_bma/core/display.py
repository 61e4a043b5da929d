"""A result's table for terminals and notebooks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape

import pandas as pd
import xarray as xr

MAX_ROWS = 20

type Section = tuple[str, pd.DataFrame, Sequence[str]]
"""A title, a table and notes."""


class Shown(ABC):
    """A result whose text and HTML come from the same tables."""

    @abstractmethod
    def _display(self) -> list[Section]: ...

    def __repr__(self) -> str:
        return "\n\n".join(_as_text(*section) for section in self._display())

    def _repr_html_(self) -> str:
        return "".join(_as_html(*section) for section in self._display())


def with_error(value: float, error: float, digits: int = 3) -> str:
    """An estimate and its Monte Carlo error."""
    return f"{value:.{digits}f} ± {_spread(error, digits)}"


def _spread(error: float, digits: int = 3) -> str:
    """An error, which is never rounded to zero."""
    return f"{error:.0e}" if 0 < error < 0.5 * 10.0**-digits else f"{error:.{digits}f}"


def share(value: float, *, exact: bool = True) -> str:
    """A probability or weight, never rounded to 0 or 1.

    Unless it is `exact`, a value of 0 or 1 is itself taken to be the result of rounding.
    """
    if exact and (value == 0 or abs(value - 1) < 1e-15):
        return f"{value:.3f}"
    if value >= 0.9995:
        return ">0.999"
    return "<0.001" if value == 0 else f"{value:.1e}" if value < 0.0005 else f"{value:.3f}"


def share_with_error(value: float, error: float, *, exact: bool = False) -> str:
    """A `share` and its Monte Carlo error, which a bound such as ">0.999" goes without."""
    text = share(value, exact=exact)
    return text if text[0] in "<>" else f"{text} ± {_spread(error)}"


def shares(weights: xr.DataArray) -> dict[str, str]:
    """Each model's weight as text. Evidence makes none of several models certain."""
    exact = weights.name != "probability" or weights.size == 1
    return {name: share(value, exact=exact) for name, value in weights.to_series().items()}


def probabilities(table: pd.DataFrame) -> list[str]:
    """The column `probability` with its errors. Only a certain `prior` makes it certain."""
    return [
        share_with_error(value, error, exact=prior == 0 or prior > 1 - 1e-12)
        for prior, value, error in table[["prior", "probability", "probability_mcse"]].to_numpy()
    ]


def heaviest_rows(table: pd.DataFrame, column: str, most: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The `most` rows with the highest values, in the table's own order, and the other rows."""
    shown = table[column].rank(method="first", ascending=False) <= most
    return table[shown], table[~shown]


def count(models: float) -> str:
    """A number of models, in full unless it is vast."""
    return f"{models:,.0f}" if models < 1e9 else f"{models:.3g}"


def model_table(summary: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A result's `summary` as text, and notes on what is left out."""
    weight = "probability" if "probability" in summary else "weight"
    rows, rest = heaviest_rows(summary, weight, MAX_ROWS)
    columns = {
        "log evidence": list(map(with_error, rows["log_evidence"], rows["log_evidence_mcse"])),
        "log Bayes factor": [f"{value:.3f}" for value in rows["log_bayes_factor"]],
    }
    if weight == "probability":
        columns["prior"] = list(map(share, rows["prior"]))
        columns[weight] = probabilities(rows)
    else:
        columns[weight] = list(map(share, rows[weight]))
    left = share(rest[weight].sum(), exact=weight == "weight")
    notes = [f"{len(rest)} more models share {left}."] if len(rest) else []
    return pd.DataFrame(columns, index=list(rows.index)), notes


def weight_ranges(weights: xr.DataArray) -> pd.DataFrame:
    """Each model's lowest, mean and highest weight over the rows."""
    table = pd.DataFrame(
        weights.values, columns=pd.Index(weights["model"].values.tolist(), name="model")
    )
    return pd.DataFrame({"lowest": table.min(), "mean": table.mean(), "highest": table.max()})


def range_table(ranges: pd.DataFrame) -> pd.DataFrame:
    """`weight_ranges` as text."""
    return ranges.rename(columns={"lowest": "lowest weight"}).rename_axis(None).map(share)


def _as_text(title: str, table: pd.DataFrame, notes: Sequence[str]) -> str:
    """For a terminal. Control characters in names are shown, not obeyed."""
    shown = table.rename(index=lambda name: name if name.isprintable() else repr(name))
    with pd.option_context("display.unicode.east_asian_width", True):
        body = shown.to_string(col_space={name: len(name) + 2 for name in table})
    return "\n".join([title, body, *notes])


def _as_html(title: str, table: pd.DataFrame, notes: Sequence[str]) -> str:
    """For a notebook. Names stay text, for the browser and for MathJax."""
    heading = "<br>".join(map(escape, title.splitlines()))
    footer = "".join(f"<p>{escape(note)}</p>" for note in notes)
    body = f'<div style="white-space: nowrap; overflow-x: auto">{table.to_html(border=0)}</div>'
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p><strong>{heading}</strong></p>{body}{footer}</div>"
    )
