"""Draws of a regression as a fit, which the averaging code reads like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence
from pymc_bma.selection.regression.families import Family
from pymc_bma.selection.regression.formulas import Encoder

ROW = "obs"
RESERVED = (*SAMPLE_DIMS, ROW, "mu")


@dataclass(frozen=True, eq=False)
class Regression:
    """The `Source` of every subset of a design: an excluded coefficient is zero in `beta`."""

    family: Family
    encoder: Encoder | None
    drops_bounds: ClassVar[bool] = False

    @property
    def response(self) -> str:
        """The observed variable's name. A DataTree reads a slash as a level."""
        name = self.family.design.response.replace("/", "%2F")
        return f"{name}_observed" if name in RESERVED else name

    def as_fit(
        self, draws: Mapping[str, np.ndarray], chains: int, log_evidence: float, mcse: float
    ) -> Evidence:
        """Arrange draws (draw, ...) in chains, with the data."""
        design = self.family.design
        shaped = {name: v.reshape(chains, -1, *v.shape[1:]) for name, v in draws.items()}
        posterior = xr.Dataset(
            {name: ((*SAMPLE_DIMS, "coefficient")[: v.ndim], v) for name, v in shaped.items()},
            coords={
                **{dim: np.arange(n) for dim, n in zip(SAMPLE_DIMS, shaped["Intercept"].shape)},
                "coefficient": ("coefficient", list(design.columns), {"labelled": 1}),
            },
        )
        rows = {ROW: np.arange(len(design.y))}
        y = design.y.astype(int) if self.family.discrete else design.y.copy()
        mass = np.full(len(y), self.family.discrete, np.int8)
        groups = {
            "posterior": posterior,
            "observed_data": xr.Dataset({self.response: (ROW, y)}, rows),
            "point_mass": xr.Dataset({self.response: (ROW, mass)}, rows),
            "constant_data": self._inputs(design.x),
        }
        return Evidence(log_evidence, mcse, xr.DataTree.from_dict(groups), self)

    def deterministics(
        self, draws: xr.Dataset, var_names: Sequence[str] | None = None
    ) -> xr.Dataset:
        """`mu`, the expected response of one trial."""
        return _over_rows({"mu": self.family.mean(self._fitted(draws))})

    def log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Pointwise."""
        values = self.family.log_density(self._fitted(draws), self._shape(draws))
        return _over_rows({self.response: values})

    def posterior_predictive(self, draws: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        """One response for each draw and row."""
        eta, trials = self._fitted(draws), self.family.design.trials
        return _over_rows(
            {self.response: self.family.simulate(eta, self._shape(draws), trials, rng)}
        )

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        """The response and `mu` at new rows, and their predictors."""
        if unknown := set(var_names or ()) - {self.response, "mu"}:
            raise ValueError(f"Cannot predict {sorted(unknown)}: only {self.response!r} and 'mu'.")
        if unknown := set(coords) - {ROW}:
            raise ValueError(f"coords can label only {ROW!r}, not {sorted(unknown)}.")
        x, offset, trials = self._encoder().encode(data)
        eta = _linear(draws, x, offset)
        values = {"mu": self.family.mean(eta)}
        if var_names is None or self.response in var_names:
            values[self.response] = self.family.simulate(eta, self._shape(draws), trials, rng)
        labels = {dim: (dim, list(given), {"labelled": 1}) for dim, given in coords.items()}
        return _over_rows(values).assign_coords(labels), self._inputs(x).assign_coords(labels)

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        """The columns that the formula reads."""
        return frozenset(self._encoder().numeric)

    def _encoder(self) -> Encoder:
        if self.encoder is None:
            raise ValueError(
                "The formula is needed for predictions, but the result was loaded without it. "
                "Pass `models=(formula, data)` to `load`."
            )
        return self.encoder

    def _fitted(self, draws: xr.Dataset) -> np.ndarray:
        return _linear(draws, self.family.design.x, self.family.design.offset)

    def _shape(self, draws: xr.Dataset) -> list[np.ndarray]:
        return [draws[name].values[..., None] for name in self.family.parameters]

    def _inputs(self, x: np.ndarray) -> xr.Dataset:
        """One variable for each column, as `az.plot_lm` wants them."""
        names = pd.Index(self.family.design.columns).str.replace("/", "%2F")
        names = names.where(~names.isin(RESERVED), names + "_input")
        columns = {name: (ROW, column) for name, column in zip(names, x.T.copy())}
        return xr.Dataset(columns, {ROW: np.arange(len(x))})


def _linear(draws: xr.Dataset, x: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return draws["Intercept"].values[..., None] + draws["beta"].values @ x.T + offset


def _over_rows(arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
    dims = (*SAMPLE_DIMS, ROW)
    labels = {dim: np.arange(size) for dim, size in zip(dims, next(iter(arrays.values())).shape)}
    return xr.Dataset({name: (dims, values) for name, values in arrays.items()}, labels)
