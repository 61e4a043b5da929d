"""A Bambi model at posterior draws: its graph on the fitted rows, and Bambi itself on new ones."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pytensor
import xarray as xr

from pymc_bma.arrays.expr import placeholder
from pymc_bma.core.evidence import SAMPLE_DIMS
from pymc_bma.model.bambi_model import ROWS, BambiModel, as_inputs, name_of
from pymc_bma.model.declarations import Declarations
from pymc_bma.model.observations import Observation
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive import new_data
from pymc_bma.predictive.inputs import check_aligned, rows_in
from pymc_bma.predictive.source import ModelSource


@dataclass(frozen=True, eq=False)
class BambiSource(ModelSource):
    """An `evidence.Source` whose draws have intercepts at predictors of zero, as Bambi's do."""

    @property
    def _bambi(self) -> BambiModel:
        assert self.model.bambi is not None
        return self.model.bambi

    @property
    def drops_bounds(self) -> bool:
        response = self._bambi.spec.response_term
        return response.is_censored or response.is_truncated

    def _in_graph(self, draws: xr.Dataset) -> xr.Dataset:
        return self._bambi.centred(draws)

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        responds = not set(new_data.outputs(self.model, var_names)).isdisjoint(self.model.observed)
        return frozenset(self._bambi.predictors() + self._bambi.trials() * responds)

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        names = [variable.name for variable in new_data.outputs(self.model, var_names)]
        needed = sorted(self.inputs(var_names))
        rows = self._new_rows(data, needed, coords) if len(data) else self._bambi.rows
        self._check_rowwise(draws.isel(chain=[0], draw=[0]))
        responds = not self.observations.keys().isdisjoint(names)
        constrained = self._bambi.spec.response_term.is_constrained
        found = self._by_bambi(draws, rows, rng if responds and not constrained else None)
        if responds and constrained:
            found = self._with_response(found, rng)
        model = replace(self.model, coords={**self.model.coords, ROWS: coords.get(ROWS)})
        arrays = {
            name: found[name].transpose(*SAMPLE_DIMS, *model.dims.get(name, ()), ...).values
            for name in names
        }
        predictions = self._finished(model, arrays, draws)
        labels = {ROWS: predictions[ROWS]} if needed and ROWS in predictions.coords else {}
        return predictions, as_inputs(rows[needed]).assign_coords(labels)

    def _new_rows(
        self, data: Any, needed: Sequence[str], coords: Mapping[str, Sequence[Any]]
    ) -> pd.DataFrame:
        if missing := [name for name in needed if name not in data]:
            raise ValueError(
                f"The new data lack the inputs {missing}. They have {list(data)[:50]}."
            )
        check_aligned({name: data[name] for name in needed})
        columns = {name: np.atleast_1d(data[name]) for name in needed}
        shapes = {name: column.shape for name, column in columns.items()}
        if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
            raise ValueError(f"The inputs must be columns of one length, but have shapes {shapes}.")
        count = rows_in(columns or data) or len(coords.get(ROWS, [0]))
        rows = pd.DataFrame(columns, index=range(count)).infer_objects()
        for name in needed:
            numeric = self._bambi.rows[name].dtype.kind in "biuf"
            if rows[name].isin([np.inf, -np.inf]).any() or rows[name].isna().any():
                raise ValueError(f"The input {name!r} has missing or infinite values.")
            if numeric and rows[name].dtype.kind not in "biuf":
                raise ValueError(f"The input {name!r} must hold numbers, as it did in the fit.")
        # Bambi would make a new group's effect up, or under some settings set it to zero.
        for name in needed:
            unseen = rows[name][~rows[name].isin(self._bambi.rows[name])]
            if len(unseen) and name in self._bambi.factors():
                raise ValueError(
                    f"The input {name!r} has the levels {unseen.unique().tolist()}, which were not "
                    "fitted."
                )
        # Bambi reads a binomial's successes along with its trials.
        return rows.assign(**{name: 0 for name in self._bambi.rows if name not in needed})

    def _by_bambi(
        self, draws: xr.Dataset, rows: pd.DataFrame, rng: np.random.Generator | None
    ) -> xr.Dataset:
        """The posterior at these rows, and with `rng` the response."""
        per_row = [name for name, dims in self.model.dims.items() if ROWS in dims]
        effects = [v.name for v in self.model.deterministics if v.name not in per_row]
        posterior = draws.assign(self.deterministics(draws, effects))
        groups = [dim for dim in posterior.dims if str(dim).endswith("__factor_dim")]
        tree = xr.DataTree.from_dict({"posterior": posterior.transpose(*SAMPLE_DIMS, ..., *groups)})
        kind = "response_params" if rng is None else "response"
        # One call of a NumPy generator is not worth compiling.
        with pytensor.config.change_flags(mode="FAST_COMPILE"), warnings.catch_warnings():
            # Bambi's use of xarray is nothing that a user can change.
            warnings.filterwarnings("ignore", category=FutureWarning, module="bambi")
            self._bambi.spec.predict(tree, kind=kind, data=rows, random_seed=rng)
        return xr.merge([group.to_dataset() for group in tree.children.values()], compat="override")

    def _with_response(self, found: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        """Bambi ignores the seed for a constrained response, so the graph draws that."""
        (rv,), graph = self.model.observed, self._bambi.spec.backend.model
        given = [graph[name_of(component)] for component in self._bambi.components]
        point = {v: placeholder(found[v.name].values[0, 0]) for v in (*self.model.free, *given)}
        lower = new_data.resized(self.model, {}, {rv: found.sizes[ROWS]}, {}).lowering(point)
        drawn = self._evaluated(found, point, {rv.name: lower(rv)}, rng)
        return found.assign({rv.name: ((*SAMPLE_DIMS, ROWS), drawn[rv.name])})

    def _check_rowwise(self, draw: xr.Dataset) -> None:
        """Given as new data, a few of the fitted rows must get their fitted values."""
        names = list(map(name_of, self._bambi.components))
        fitted = self.deterministics(draw, names)
        some = np.arange(len(self._bambi.rows))[1::2][:7]
        found = self._by_bambi(draw, self._bambi.rows.iloc[some], None)
        for name in names:
            ours, theirs = fitted[name][:, :, some].values, found[name].values
            if self._bambi.spec.family.name == "vonmises":
                ours, theirs = np.exp(1j * ours), np.exp(1j * theirs)
            if not np.allclose(theirs, ours, rtol=1e-5, atol=1e-6 * np.abs(ours).max()):
                raise ValueError(
                    f"On some of the fitted rows alone, Bambi does not give {name!r} its fitted "
                    "values, so it would be wrong on new ones. A term such as I(x - np.mean(x)) "
                    "does this: use center(x) or scale(x), or put the term in a column of its own."
                )


def source_for(
    model: Snapshot, observations: Mapping[str, Observation], declared: Declarations
) -> ModelSource:
    """The source of a PyMC or a Bambi model."""
    return (BambiSource if model.bambi else ModelSource)(model, observations, declared)
