"""Draw through an arviz-plots backend, with its `visuals` convention."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import import_module
from textwrap import wrap
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_base import rcParams
from arviz_plots import PlotCollection
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

GREY, BLACK = "#808080", "#262626"
UNIT = (-0.03, 1.03)
"""The limits of an axis of probabilities."""

TITLE_WIDTH, NAME_WIDTH, AXIS_WIDTH, NOTE_WIDTH = 36, 50, 60, 100
"""In characters. Longer lines would overlap the next panel, or squeeze the axes."""

type Visuals = Mapping[str, Mapping[str, Any] | bool] | None


class Canvas:
    """A grid of panels. Each mark belongs to a named visual that users restyle or turn off."""

    def __init__(
        self,
        keys: Iterable[str],
        visuals: Visuals,
        backend: str | None,
        figure_kwargs: Mapping[str, Any] | None,
        *,
        size: tuple[float, float],
        panels: int = 1,
        columns: int = 1,
        **layout: Any,
    ) -> None:
        self.visuals = dict(visuals or {})
        valid = sorted({*keys, "labels", "ticklabels", "legend", "note"})
        if unknown := sorted(set(self.visuals).difference(valid)):
            raise ValueError(f"Unknown visuals {unknown}. This plot has {valid}.")
        self.name = backend or rcParams["plot.backend"]
        self.backend = import_module(f"arviz_plots.backend.{self.name}")
        if self.name == "matplotlib":
            layout["layout"] = "constrained"
        figure, targets = self.backend.create_plotting_grid(
            panels,
            rows=-(-panels // columns),
            cols=columns,
            squeeze=False,
            **{"figsize": size, **layout, **(figure_kwargs or {})},
        )
        self.targets, self.columns = np.ravel(targets)[:panels], columns
        plot = ("panel", self.targets) if panels > 1 else self.targets.reshape(())
        viz = xr.Dataset({"figure": np.array(figure, dtype=object), "plot": plot})
        self.collection = PlotCollection(xr.Dataset(), xr.DataTree(viz), backend=self.name)

    def colors(self, count: int) -> Sequence[Any]:
        """The first colours of the current style."""
        return self.backend.get_default_aes("color", count, {})

    def literal(self, text: Any) -> str:
        """Users' text, so that the backend reads no mathematics or markup into it."""
        if self.name == "plotly":
            return escape(str(text)).replace("$", "&#36;").replace("\n", "<br>")
        return str(text).replace("$", r"\$") if self.name == "matplotlib" else str(text)

    def style(self, visual: str, defaults: Mapping[str, Any]) -> dict[str, Any] | None:
        """A visual's keywords, or None if it is turned off."""
        given = self.visuals.get(visual, True)
        if isinstance(given, Mapping):
            return {**defaults, **given}
        return dict(defaults) if given else None

    def draw(self, visual: str, mark: str, *data: Any, panel: int = 0, **defaults: Any) -> None:
        """Call the backend's function `mark` on one panel."""
        if (style := self.style(visual, defaults)) is not None:
            getattr(self.backend, mark)(*data, self.targets[panel], **style)

    def label(self, panel: int = 0, **texts: str) -> None:
        """Set a panel's `title`, `xlabel` or `ylabel`."""
        for mark, text in texts.items():
            shown = _wrapped(text, TITLE_WIDTH if mark == "title" else AXIS_WIDTH, 4)
            self.draw("labels", mark, self.literal(shown), panel=panel)

    def title(self, text: str) -> None:
        """Set the title of the whole figure, if there is any text."""
        if text and (style := self.style("labels", {})) is not None:
            figure = self.collection.get_viz("figure")
            self.backend.set_figure_title(figure, self.literal(text), **style)

    def note(self, text: str) -> None:
        """Say under the figure what it shows. A long note breaks after its first sentence."""
        parts = re.split(r"(?<=\.) ", text, maxsplit=1) if len(text) > NOTE_WIDTH else [text]
        wrapped = (
            line for part in parts for line in wrap(part, NOTE_WIDTH, break_long_words=False)
        )
        lines = self.literal("\n".join(wrapped))
        if self.name != "matplotlib":
            self.title(text)
        elif text and (style := self.style("note", {"fontsize": "medium"})) is not None:
            self.collection.get_viz("figure").supxlabel(lines, **style)

    def date_ticks(self, panel: int) -> None:
        """Matplotlib's own labels of dates run into each other."""
        if self.name == "matplotlib":
            locator = AutoDateLocator(minticks=3, maxticks=8)
            self.targets[panel].xaxis.set_major_locator(locator)
            self.targets[panel].xaxis.set_major_formatter(ConciseDateFormatter(locator))

    def rows(self, names: Sequence[str], panel: int = 0) -> np.ndarray:
        """Name the rows of a panel from the top down, and return their heights."""
        heights = -np.arange(len(names), dtype=float)
        labels = [self.literal(_wrapped(name, NAME_WIDTH, 2)) for name in names]
        font = self._font("ticklabels", labels)
        self.draw("ticklabels", "yticks", heights, labels, panel=panel, **font)
        self.backend.ylim((0.4 - len(names), 0.6), self.targets[panel])
        return heights

    def intervals(
        self, centre: np.ndarray, error: np.ndarray, heights: np.ndarray, panel: int = 0
    ) -> None:
        """Estimates with bars of two standard errors on each side."""
        color = self.colors(1)[0]
        for x, width, y in zip(centre, 2 * error, heights):
            self.draw("error_bar", "line", [x - width, x + width], [y, y], panel=panel, color=color)
        self.draw("point_estimate", "scatter", centre, heights, panel=panel, color=color)

    def prior_and_posterior(self, table: pd.DataFrame, heights: np.ndarray) -> None:
        """The columns `prior` and `probability`, the latter with its `probability_mcse`."""
        self.draw("prior", "scatter", table["prior"].values, heights, color=GREY, marker="x")
        self.intervals(table["probability"].values, table["probability_mcse"].values, heights)
        dot = {"color": self.colors(1)[0], "marker": "o"}
        self.legend({"posterior": dot, "prior": {"color": GREY, "marker": "x", "width": 0}})
        self.backend.xlim(UNIT, self.targets[0])

    def legend(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        """A legend from labels and their line properties."""
        labels = [self.literal(_wrapped(name, NAME_WIDTH, 3)) for name in entries]
        if (style := self.style("legend", self._font("legend", labels))) is not None:
            self.backend.legend(self.collection, list(entries.values()), labels, **style)

    def _font(self, visual: str, labels: Sequence[str]) -> dict[str, Any]:
        """Many labels, or long ones, would not fit at the usual size. A user's own style stands."""
        is_crowded = len(labels) > 40 or any("\n" in label for label in labels)
        shrinks = is_crowded and self.name == "matplotlib" and visual not in self.visuals
        return {"fontsize": "small"} if shrinks else {}


def _wrapped(text: Any, width: int, most: int) -> str:
    """Each long line broken at spaces into at most `most`, which are longer if they must be."""
    lines = []
    for line in str(text).split("\n"):
        own, room = [line], max(width, len(line) // most)
        while len(line) > width and len(own := wrap(line, room, break_long_words=False)) > most:
            room += 1
        lines += own
    return "\n".join(lines)
