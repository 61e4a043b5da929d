"""A Bambi model at posterior draws, and at the rows of a new data frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.model.bambi_model import ROWS, BambiModel, as_inputs, name_of
from pymc_bma.model.declarations import Declarations
from pymc_bma.model.observations import Observation
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive import bambi_design, new_data
from pymc_bma.predictive.inputs import Query, check_aligned, rows_in
from pymc_bma.predictive.source import ModelSource


@dataclass(frozen=True, eq=False)
class BambiSource(ModelSource):
    """An `evidence.Source` whose draws have intercepts at predictors of zero, as Bambi's do."""

    @property
    def _bambi(self) -> BambiModel:
        assert self.model.bambi is not None
        return self.model.bambi

    @cached_property
    def _with_inputs(self) -> Snapshot:
        return bambi_design.with_inputs(self.model, self._bambi)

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
        **options: Any,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        query, needed = Query(data, coords, **options), sorted(self.inputs(var_names))
        rows, model = self._new_rows(query, needed), self._with_inputs
        inner = self._in_terms(query, rows, follows=query.follows)
        if self._bambi.trials() and set(self._bambi.trials()) <= set(needed):
            # Bambi reads a binomial's successes along with its trials.
            whole = rows.assign(**{name: 0 for name in self._bambi.rows if name not in needed})
            inner.data.update(self._response_inputs(whole)[1])
        elif self._bambi.spec.response_term.term.kind == "proportion":
            inner.data["trials"] = np.full(len(rows), self._bambi.spec.response_term.data[0, 1])
        inner.data["weights"] = np.ones(len(rows))
        model = bambi_design.without_bounds(model) if self.drops_bounds else model
        predictions, _ = self._predicted(model, draws, inner, var_names, rng)
        labels = {ROWS: predictions[ROWS]} if needed and ROWS in predictions.coords else {}
        return predictions, as_inputs(rows[needed]).assign_coords(labels)

    def held_out_query(self, query: Query) -> tuple[Snapshot, Query]:
        rows = self._new_rows(query, list(self._bambi.rows))
        inner, (rv,) = self._in_terms(query, rows, follows=True), self._with_inputs.observed
        data, inputs = self._response_inputs(rows)
        inner.data.update(inputs)
        values = data if data.ndim == rv.ndim else data[:, 0]
        return self._with_inputs, replace(inner, responses={rv: values})

    def _response_inputs(self, rows: pd.DataFrame) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        data = bambi_design.response_data(self._bambi, rows)
        return data, bambi_design.response_inputs(self._bambi, data)

    def _in_terms(self, query: Query, rows: pd.DataFrame, *, follows: bool) -> Query:
        """The query with the terms' columns as its data, and with labels for new groups."""
        columns = bambi_design.new_design(self._bambi, rows, follows=follows)
        coords = dict(query.coords)
        for component in self._bambi.components:
            for term in component.group_specific_terms.values():
                groups = columns[bambi_design.group_input(component, term)]
                numbers, first = np.unique(groups, return_index=True)
                values = bambi_design.group_levels(
                    term, bambi_design.beside(self._bambi.rows, rows)
                )
                new = list(
                    zip(*(x[-len(rows) :][first[numbers >= len(term.groups)]] for x in values))
                )
                if new and not query.new_groups:
                    raise ValueError(
                        f"The input {term.name.split('|')[-1]!r} has the levels "
                        f"{[key if len(key) > 1 else key[0] for key in new][:20]}, which were not "
                        "fitted. Pass new_groups='draw' to draw their effects from the prior, or "
                        "'typical' to put them at its location."
                    )
                labels = [":".join(map(str, key)) for key in new]
                coords[str(self.model.dims[name_of(term)][0])] = [*term.groups, *labels]
        return Query({ROWS: np.zeros(len(rows)), **columns}, coords, query.new_groups)

    def _new_rows(self, query: Query, needed: Sequence[str]) -> pd.DataFrame:
        data, fitted = query.data, self._bambi.rows
        if query.same_rows or not (len(data) or query.steps or ROWS in query.coords):
            data = {name: data[name] if name in data else fitted[name].array for name in fitted}
        if missing := [name for name in needed if name not in data]:
            raise ValueError(
                f"The new data lack the inputs {missing}. They have {list(data)[:50]}."
            )
        check_aligned({name: data[name] for name in needed})
        columns = {name: np.atleast_1d(data[name]) for name in needed}
        for name in (name for name in needed if query.steps and not np.ndim(data[name])):
            columns[name] = columns[name].repeat(query.steps)
        shapes = {name: column.shape for name, column in columns.items()}
        if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
            raise ValueError(f"The inputs must be columns of one length, but have shapes {shapes}.")
        wanted = len(fitted) if query.same_rows else query.steps
        count = rows_in(columns) or wanted or rows_in(data) or len(query.coords.get(ROWS, [0]))
        if wanted and count != wanted:
            raise ValueError(f"The inputs must have {wanted} rows, not {count}.")
        rows = pd.DataFrame(columns, index=range(count)).infer_objects()
        for name in needed:
            if rows[name].isna().any():
                raise ValueError(f"The input {name!r} has missing values.")
            if fitted[name].dtype.kind in "biuf" and rows[name].dtype.kind not in "biuf":
                raise ValueError(f"The input {name!r} must hold numbers, as it did in the fit.")
            unseen = rows[name][~rows[name].isin(fitted[name])]
            if len(unseen) and name in self._bambi.categories():
                raise ValueError(
                    f"The input {name!r} has the levels {unseen.unique().tolist()}, which were not "
                    "fitted. Only the groups of a term such as (1 | group) can be new."
                )
            if isinstance(fitted[name].dtype, pd.CategoricalDtype) and not len(unseen):
                rows[name] = rows[name].astype(fitted[name].dtype)
        return rows


def source_for(
    model: Snapshot, observations: Mapping[str, Observation], declared: Declarations
) -> ModelSource:
    """The source of a PyMC or a Bambi model."""
    return (BambiSource if model.bambi else ModelSource)(model, observations, declared)
