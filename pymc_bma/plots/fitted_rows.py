"""What a plot of predictions needs to know of the fitted rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.analysis.terms import term_key
from pymc_bma.averaging.matching import whole_name
from pymc_bma.averaging.responses import fitted_inputs
from pymc_bma.core.draws import group_of
from pymc_bma.core.labels import layout_of
from pymc_bma.model.censoring import censoring
from pymc_bma.model.trials import binomial_parts
from pymc_bma.plots.curves import Points
from pymc_bma.predictive.imputation import find_imputed
from pymc_bma.predictive.source import ModelSource, model_source
from pymc_bma.result import ModelAverage
from pymc_bma.selection import SubsetAverage
from pymc_bma.selection.regression.families.categories import Multinomial

MOST_PROPORTIONS = 30  # With more distinct values of the input, yes/no rows are pooled in bins.
BINS = 10

type ByModel = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class FittedRows:
    """The data of a fit.

    Attributes
    ----------
    inputs
        By name and then by model.
    trials, chance
        For binomial data, each row's trials, and the variable that holds its probability.
    factors, groups
        The inputs that a formula takes as levels, and those among them that only name a group.
    from_formula
        Whether the models derive powers and products of the inputs themselves.
    counts
        For a response with unordered categories, each one's count in every row.
    category
        The one of those that is shown, as if it were a binomial response.
    censored
        For each row, as in `Points`.
    columns
        The labels of each matrix's columns, by its name and then by model.
    split
        The matrices that `inputs` holds as single columns, under names such as "X[age]".
    """

    inputs: dict[str, ByModel]
    response: str
    observed: np.ndarray
    weights: np.ndarray
    trials: np.ndarray | None
    chance: str | None
    factors: set[str]
    groups: set[str]
    from_formula: bool
    counts: dict[str, np.ndarray] = field(default_factory=dict)
    category: str | None = None
    censored: np.ndarray | None = None
    columns: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    split: frozenset[str] = frozenset()

    @classmethod
    def of_subsets(cls, result: SubsetAverage) -> "FittedRows":
        """The table that the formula read."""
        family, encoder = result.regression.family, result.regression.formula()
        design, groups = family.design, set(encoder.grouping)
        return cls(
            {name: {"": np.asarray(column)} for name, column in encoder.table.items()},
            result.regression.response,
            design.y,
            design.weights,
            design.trials if family.has_trials else None,
            "mu" if family.has_trials and "psi" not in family.parameters else None,
            set(encoder.factors) | groups,
            groups,
            True,
            dict(zip(design.categories, family.counts)) if isinstance(family, Multinomial) else {},
        )

    def of_category(self, category: Any) -> "FittedRows":
        """With one of the response's categories as the success."""
        if str(category) not in self.counts:
            raise ValueError(
                f"The response has no category {category!r}. It has {list(self.counts)}."
                if self.counts
                else "category is for the categorical and multinomial families of fit_subsets."
            )
        return replace(self, observed=self.counts[str(category)], category=str(category))

    @classmethod
    def of_fits(cls, result: ModelAverage, var_name: str | None) -> "FittedRows":
        """The inputs of all the models. The first model says whether the data are binomial."""
        fits, observed = result.evidences, result.matching.observed
        response = var_name if var_name in observed else str(next(iter(observed)))
        arrays = fitted_inputs(fits, result.matching)
        inputs = {name: {m: a.values for m, a in own.items()} for name, own in arrays.items()}
        terms = [term_key(term) for fit in fits.values() for term in fit.priors]
        variables = {variable for slope, _ in terms for variable in slope}
        groups = {name for _, own in terms for name in own}
        factors = groups | {name for name in inputs if _is_factor(name, variables, result)}
        model, trials, chance = result.names[0], None, None
        source, pair = fits[model].source, result.matching.pairings[model][str(response)]
        snapshot = source.model if isinstance(source, ModelSource) else None
        sides = None if snapshot is None else censoring(snapshot, pair.name)
        if snapshot is not None and (parts := binomial_parts(snapshot, pair.name)):
            own = np.broadcast_to(parts[0], group_of(fits[model], "observed_data")[pair.name].shape)
            trials, chance = pair.flatten(own[None])[0], "p" if terms else parts[1]
            chance = chance if all(chance in fit.first_draw for fit in fits.values()) else None
        is_plain = trials is None and sides is None
        values = (
            with_gaps(result, str(response)) if is_plain else observed[response]
        ).values.ravel()
        in_calls = {name for name in groups if any(name == v or f"({name}" in v for v in variables)}
        return cls(
            inputs,
            str(response),
            values,
            np.ones(len(values)),
            trials,
            chance,
            factors,
            groups - in_calls,
            bool(terms),
            censored=None if sides is None else pair.flatten(sides[None])[0],
            columns={
                name: {m: list(a.get_index(a.dims[1])) for m, a in own.items()}
                for name, own in arrays.items()
                if all(a.ndim == 2 and len(a) == len(values) for a in own.values())
            },
        )

    def with_columns(self, names: Iterable[str]) -> "FittedRows":
        """With the matrices taken apart whose columns are among these names."""
        wanted = set(names).difference(self.inputs)
        split = frozenset(
            matrix
            for matrix, own in self.columns.items()
            if any(f"{matrix}[{label}]" in wanted for labels in own.values() for label in labels)
        )
        taken = replace(self, split=split)
        return replace(taken, inputs=taken.apart(self.inputs))

    def apart(self, data: Any) -> dict[str, Any]:
        """Inputs with each column of the `split` matrices on its own, by model."""
        inputs = {name: data[name] for name in data if name not in self.split}
        for matrix in self.split:
            given = data.get(matrix, data)
            for model, labels in self.columns[matrix].items():
                own = given[model] if isinstance(given, Mapping) and model in given else given
                own = own.to_pandas() if isinstance(own, xr.DataArray) else own
                if isinstance(own, pd.DataFrame | Mapping) and set(labels) <= set(own):
                    own = pd.DataFrame({label: own[label] for label in labels})
                    inputs = {name: v for name, v in inputs.items() if name not in labels}
                if np.shape(own)[1:] != (len(labels),):
                    raise ValueError(f"data needs the matrix {matrix!r}, with columns {labels}.")
                for label, column in zip(labels, np.asarray(own).T):
                    inputs.setdefault(f"{matrix}[{label}]", {})[model] = column
        return inputs

    def together(self, data: Any) -> Any:
        """Inputs as `predict` takes them: the reverse of `apart`."""
        matrices, used = {}, set()
        for matrix in self.split:
            own = {}
            for model, labels in self.columns[matrix].items():
                names = [f"{matrix}[{label}]" for label in labels]
                columns = [
                    data[n][model] if isinstance(data[n], Mapping) else data[n] for n in names
                ]
                own[model] = np.column_stack(columns)
                used.update(names)
            matrices[matrix] = own
        if matrices:
            return {name: data[name] for name in data if name not in used} | matrices
        is_table = self.from_formula and not any(isinstance(data[n], Mapping) for n in data)
        return pd.DataFrame(data) if is_table else data

    def is_factor(self, name: str, shown: np.ndarray) -> bool:
        """Whether an input has levels. An indicator does, unless it is `shown` between them."""
        if name in self.factors or name not in self.inputs:
            return name in self.factors
        levels = pd.unique(next(iter(self.inputs[name].values())).ravel())
        return len(levels) == 2 and bool(np.isin(shown, levels).all())

    def column(self, name: str) -> np.ndarray:
        """One input's fitted values."""
        if name not in self.inputs:
            columns = [f"{m}[{next(iter(own.values()))[0]}]" for m, own in self.columns.items()]
            hint = f" A column of a matrix is named as in {columns[0]!r}." if columns else ""
            raise ValueError(f"There is no input {name!r}. The inputs are {[*self.inputs]}.{hint}")
        return one_column(self.inputs[name], name)

    def trials_at(self, data: Any) -> np.ndarray:
        """The trials of new rows: an input that held them in the fit, or else as they were."""
        assert self.trials is not None
        for name, own in self.inputs.items():
            if name in data and np.array_equal(next(iter(own.values())).ravel(), self.trials):
                return one_column(data[name], name)
        return self.trials if np.ptp(self.trials) else self.trials[:1]

    def by_row(self, x: str) -> dict[str, ByModel]:
        """The other inputs that have a value for each of `x`'s."""
        shape = self.column(x).shape
        return {
            name: own
            for name, own in self.inputs.items()
            if name != x and all(values.shape[:1] == shape for values in own.values())
        }

    def named(self, data: Any) -> dict[str, Any]:
        """The inputs in the user's data. A frame may hold other columns, and those of a matrix."""
        if not isinstance(data, pd.DataFrame):
            return dict(data)
        matrices = {
            matrix: data[labels]
            for matrix, own in self.columns.items()
            if set(labels := next(iter(own.values()))) <= set(data)
        }
        return matrices | {name: data[name] for name in data if name in self.inputs}

    def is_complete(self, x: str, data: Any) -> bool:
        """Whether the data give `x` and every other input of the rows, and not as single values."""
        if x not in self.inputs:
            return True
        given = self.named(data)
        return all(name in given and not np.isscalar(given[name]) for name in [x, *self.by_row(x)])

    def points(self, x: str, rows: Any = slice(None)) -> Points | None:
        """The observations against `x`. Binomial ones are proportions, pooled at equal `x`."""
        if x not in self.inputs or next(iter(self.inputs[x].values())).size != self.observed.size:
            return None
        at = next(iter(self.inputs[x].values())).ravel()[rows]
        if self.trials is None:
            sides = 0 if self.censored is None else self.censored[rows]
            return Points(at, self.observed[rows], sides)
        levels, pool = np.unique(at, return_inverse=True)
        hits, trials = (self.weights * self.observed)[rows], (self.weights * self.trials)[rows]
        if self.is_binned(x, rows):
            pool = pd.factorize(pd.qcut(at, BINS, duplicates="drop"))[0]
            levels = np.bincount(pool, trials * at) / np.bincount(pool, trials)
        with np.errstate(invalid="ignore"):
            return Points(levels, np.bincount(pool, hits) / np.bincount(pool, trials))

    def is_binned(self, x: str, rows: Any = slice(None)) -> bool:
        """Whether the rows are single trials, at too many values of `x` to pool equal ones."""
        at = next(iter(self.inputs.get(x, {}).values()), np.zeros(0)).ravel()
        if self.trials is None or self.trials.max() != 1 or at.size != self.observed.size:
            return False
        return at.dtype.kind in "fiu" and len(np.unique(at[rows])) > MOST_PROPORTIONS


def with_gaps(result: ModelAverage, name: str) -> xr.DataArray:
    """An observed variable, with NaN at any missing values that PyMC split off to impute them."""
    observed, fit = result.matching.observed[name], result.evidences[result.names[0]]
    is_split = whole_name(name) != name and isinstance(fit.source, ModelSource)
    for parts in find_imputed(model_source(fit, "").model) if is_split else ():
        if parts.observed.name == name:
            whole = layout_of(fit.first_draw[whole_name(name)]).astype(float) * np.nan
            whole.values[parts.is_seen] = observed.values
            return whole
    return observed


def one_column(values: Any, name: str) -> np.ndarray:
    """An input, perhaps given by model, as one column."""
    columns = [
        np.asarray(v) for v in (values.values() if isinstance(values, Mapping) else [values])
    ]
    first = columns[0]
    if first.shape[:1] != (first.size,) or any(
        not np.array_equal(first.ravel(), other.ravel()) for other in columns
    ):
        raise ValueError(
            f"The input {name!r} must be one column, the same in every model. "
            f"A matrix's column is '{name}[label]', or '{name}[0]' if it has none."
        )
    return first.ravel()


def _is_factor(name: str, variables: set[str], result: ModelAverage) -> bool:
    """Whether Bambi took a column as levels: it is in `C(...)`, or has a vector of slopes."""
    wrapped = any(
        v[:1] in "CST" and v[1:].startswith((f"({name})", f"({name},")) for v in variables
    )
    slopes = (
        group_of(fit, "posterior").get(name) for fit in result.evidences.values() if fit.priors
    )
    return wrapped or any(slope is not None and slope.ndim > 2 for slope in slopes)
