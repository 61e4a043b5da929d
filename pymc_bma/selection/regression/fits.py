"""Draws of a regression as a fit, which the averaging code reads like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import xarray as xr

from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence
from pymc_bma.core.lazy import lazy_arrays
from pymc_bma.selection.regression.coding import Encoder, Rows
from pymc_bma.selection.regression.design import Draws, GroupTerm
from pymc_bma.selection.regression.families import Family
from pymc_bma.selection.regression.families.continuous import Gaussian
from pymc_bma.selection.regression.tables import as_frame, as_rows, row_weights

ROW, CATEGORY, LOG_ODDS = "obs", "category", "log_odds"
RESERVED = (*SAMPLE_DIMS, ROW, "mu")


@dataclass(frozen=True, eq=False)
class GivenWeights:
    """The `weights` option, which is needed to read the formula again: a column, or values."""

    column: str | None
    values: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Regression:
    """The `Source` of every subset of a design: an excluded coefficient is zero in `beta`."""

    family: Family
    encoder: Encoder | None
    weights: GivenWeights | None = None
    drops_bounds: ClassVar[bool] = False

    @property
    def response(self) -> str:
        """The observed variable's name."""
        name = _safe(self.family.design.response)
        return f"{name}_observed" if name in self._reserved else name

    @property
    def beta_axes(self) -> dict[str, tuple[str, ...]]:
        """The dimensions of `beta`, and their labels."""
        return self._predictor_axes | {"coefficient": self.family.design.columns}

    @property
    def _predictor_axes(self) -> dict[str, tuple[str, ...]]:
        design = self.family.design
        return {LOG_ODDS: design.log_odds} if design.categories else {}

    @property
    def _reserved(self) -> tuple[str, ...]:
        """The names that the data cannot keep."""
        return (*RESERVED, CATEGORY, LOG_ODDS) if self.family.design.categories else RESERVED

    @cached_property
    def by_row(self) -> Family:
        """The family at the rows that fits show: weighted rows are repeated, where they can be."""
        return type(self.family)(self.family.design.repeated())

    def as_fit(
        self, draws: Draws, chains: int, log_evidence: float, mcse: float, seed: int
    ) -> Evidence:
        """Arrange draws in chains, with the data. Group effects are drawn when they are read."""
        design, shape = self.by_row.design, (chains, len(draws.values["beta"]) // chains)
        axes = {"Intercept": self._predictor_axes, "beta": self.beta_axes}
        axes |= {group.name: self._predictor_axes | _axes(group) for group in design.groups}
        sizes = {name: tuple(map(len, own.values())) for name, own in axes.items()}

        def effects(positions: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
            found = draws.effects(positions, rng)
            return {name: own.reshape(len(positions), *sizes[name]) for name, own in found.items()}

        arrays = {name: v.reshape(*shape, *v.shape[1:]) for name, v in draws.values.items()}
        examples = {group.name: np.empty(sizes[group.name]) for group in design.groups}
        arrays |= lazy_arrays(effects, examples, shape, seed, keep=True)
        labels = {
            dim: (dim, list(one), {"labelled": 1})
            for own in axes.values()
            for dim, one in own.items()
        }
        posterior = xr.Dataset(
            {
                _safe(name): ((*SAMPLE_DIMS, *axes.get(name, ())), data)
                for name, data in arrays.items()
            },
            {**dict(zip(SAMPLE_DIMS, map(np.arange, shape))), **labels},
        )
        y = design.y.astype(int if self.family.discrete else float)
        mass = np.broadcast_to(self.by_row.point_mass(), y.T.shape).T.astype(np.int8)
        groups = {
            "posterior": posterior,
            "observed_data": self._labelled({self.response: y}, (ROW,)),
            "point_mass": self._labelled({self.response: mass}, (ROW,)),
            "constant_data": self._inputs(design.x),
        }
        if isinstance(self.family, Gaussian):  # Such evidences compare only with each other.
            groups["/"] = xr.Dataset(attrs={"improper_prior": 1})
        return Evidence(log_evidence, mcse, xr.DataTree.from_dict(groups), self)

    def deterministics(
        self, draws: xr.Dataset, var_names: Sequence[str] | None = None
    ) -> xr.Dataset:
        """`mu`, the inverse link of the linear predictor."""
        return self._labelled({"mu": self.family.mean(self._fitted(draws))})

    def log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Of each row, times its weight."""
        values = self.by_row.log_density(self._fitted(draws), self._shape(draws))
        return self._labelled({self.response: values * self.by_row.design.weights})

    def posterior_predictive(self, draws: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        """One response for each draw and row."""
        eta, trials = self._fitted(draws), self.by_row.design.trials
        return self._labelled(
            {self.response: self.family.simulate(eta, self._shape(draws), trials, rng)}
        )

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
        **options: Any,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        """The response and `mu` at new rows, and their predictors.

        The option `same_rows` changes nothing, since a formula reads only the table.
        """
        if unknown := set(var_names or ()) - {self.response, "mu"}:
            raise ValueError(f"Cannot predict {sorted(unknown)}: only {self.response!r} and 'mu'.")
        if unknown := set(coords) - {ROW}:
            raise ValueError(f"coords can label only {ROW!r}, not {sorted(unknown)}.")
        new_groups = options.get("new_groups")
        encoder = self.formula()
        rows = encoder.encode(data, allow_new=new_groups is not None)
        eta = self._linear(draws, rows, rng if new_groups == "draw" else None)
        values = {"mu": self.family.mean(eta)}
        if var_names is None or self.response in var_names:
            trials = rows.trials if encoder.totals is None else encoder.totals_at(data)
            values[self.response] = self.family.simulate(eta, self._shape(draws), trials, rng)
        labels = {dim: (dim, list(given), {"labelled": 1}) for dim, given in coords.items()}
        return self._labelled(values).assign_coords(labels), self._inputs(rows.x).assign_coords(
            labels
        )

    def held_out_log_likelihood(
        self, draws: xr.Dataset, data: Any, new_groups: str | None = None
    ) -> np.ndarray:
        """Of all the rows of a table together, at each draw. They must be in fitted groups."""
        if new_groups is not None:
            raise ValueError("The held-out rows of a result of fit_subsets cannot have new groups.")
        encoder, old, data = self.formula(), self.family.design, as_frame(as_rows(data))
        rows, y = encoder.encode(data), encoder.responses(data)
        new: dict[str, Any] = {
            "y": y,
            "offset": rows.offset,
            "trials": y.sum(axis=1) if y.ndim > 1 else rows.trials,
        }
        # The checks take the fitted rows along, since a few new ones may well be constant.
        both: dict[str, Any] = {
            name: np.concatenate([getattr(old, name), own]) for name, own in new.items()
        }
        type(self.family)(replace(old, frequencies=None, **both)).check()
        if not np.isin(y, getattr(self.family, "categories", y)).all():
            raise ValueError(f"The response {old.response!r} has values that were not fitted.")
        weights = row_weights(data, self.weights and self.weights.column)
        if weights is not None and np.isnan(weights).any():
            raise ValueError("The held-out rows lack some of their weights.")
        family = self.family.at(replace(old, frequencies=weights, **new))
        logs = family.log_density(self._linear(draws, rows, None), self._shape(draws))
        return (logs @ family.design.weights).ravel()

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        """The columns that the formula reads."""
        return frozenset(self.formula().numeric)

    def formula(self) -> Encoder:
        """The encoder, or an error that says how to get it back."""
        if self.encoder is None:
            raise ValueError(
                "The formula is needed for predictions, but the result was loaded without it. "
                "Pass `models=(formula, data)` to `load`."
            )
        return self.encoder

    def _fitted(self, draws: xr.Dataset) -> np.ndarray:
        design = self.by_row.design
        groups = [(group.index, group.z) for group in design.groups]
        return self._linear(draws, Rows(design.x, design.offset, design.trials, groups), None)

    def _linear(self, draws: xr.Dataset, rows: Rows, rng: np.random.Generator | None) -> np.ndarray:
        """New groups' effects come from their prior if there is an `rng`, or else are zero."""
        eta = draws["Intercept"].values[..., None] + draws["beta"].values @ rows.x.T + rows.offset
        for group, (index, z) in zip(self.family.design.groups, rows.groups):
            new = index.max() + 1 - len(group.levels)
            if index.min() < len(group.levels):
                effects = draws[_safe(group.name)].values.reshape(*eta.shape[:-1], -1, z.shape[1])
            else:  # The fitted groups' effects are not needed, and may take seconds to draw.
                effects = np.empty((*eta.shape[:-1], 0, z.shape[1]))
                index = index - len(group.levels)
            if new > 0:
                mixing = self.family.mixing
                size = (*eta.shape[:2], len(mixing), new * group.basis.shape[1])
                scale = draws[_safe(group.scale_name)].values[..., None, None] / group.unit
                free = scale * rng.standard_normal(size) if rng else np.zeros(size)
                free = (mixing @ free).reshape(*eta.shape[:-1], new, -1)
                effects = np.concatenate([effects, free @ group.basis.T], axis=-2)
            for column, values in enumerate(z.T):
                eta += effects[..., index, column] * values
        return eta

    def _shape(self, draws: xr.Dataset) -> list[np.ndarray]:
        return [draws[name].values[..., None] for name in self.family.parameters]

    def _inputs(self, x: np.ndarray) -> xr.Dataset:
        """One variable for each column, as `az.plot_lm` wants them."""
        names = [
            f"{n}_input" if n in self._reserved else _safe(n) for n in self.family.design.columns
        ]
        columns = {name: (ROW, column) for name, column in zip(names, x.T.copy())}
        return xr.Dataset(columns, {ROW: np.arange(len(x))})

    def _labelled(
        self, arrays: Mapping[str, np.ndarray], dims: Sequence[str] = (*SAMPLE_DIMS, ROW)
    ) -> xr.Dataset:
        """Arrays over `dims`. Any further axis is over the response's categories."""
        sizes = next(iter(arrays.values())).shape
        labels: dict[str, Any] = {dim: np.arange(size) for dim, size in zip(dims, sizes)}
        if any(values.ndim > len(dims) for values in arrays.values()):
            labels[CATEGORY] = CATEGORY, list(self.family.design.categories), {"labelled": 1}
        variables = {name: ((*dims, CATEGORY)[: v.ndim], v) for name, v in arrays.items()}
        return xr.Dataset(variables, labels)


def _safe(name: str) -> str:
    """A DataTree reads a slash as a level."""
    return name.replace("/", "%2F")


def _axes(group: GroupTerm) -> dict[str, tuple[str, ...]]:
    """The dimensions of a term's effects, named as in Bambi, and their labels."""
    axes = {f"{_safe(group.factor)}__factor_dim": group.levels}
    if len(group.columns) > 1:
        axes[f"{_safe(group.name)}__expr_dim"] = group.columns
    return axes
