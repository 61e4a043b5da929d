"""A model's variables and data as they were at one moment, so that later changes do no harm."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from pymc.model.core import BaseModel
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Constant, Variable, graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan
from pytensor.tensor.random.type import RandomType

from pymc_bma.arrays.expr import Expr, constant
from pymc_bma.core.errors import EvidenceError
from pymc_bma.lowering.compat import DifferentialEquation, recorded_system
from pymc_bma.lowering.graph import Lowering
from pymc_bma.model import car, compat
from pymc_bma.model.bambi_model import ROWS, BambiModel, as_inputs, is_bambi
from pymc_bma.model.transforms import sampling_transform


class _Memo(dict[Hashable, Any]):
    """Pickled empty, since unpickled expressions are not merged with equal new ones."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Memo, ()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`values` gives each random variable's value variable, or its data.

    `shared` holds copies of the shared variables' values, and `constants` of the constant arrays,
    whose memory PyTensor shares with the user's own. `check` raises if the user's Python code has
    changed since the fit. `memo` serves `for_any_data`.
    """

    free: tuple[Variable, ...]
    observed: tuple[Variable, ...]
    potentials: tuple[Variable, ...]
    deterministics: tuple[Variable, ...]
    data: tuple[Variable, ...]
    values: Mapping[Variable, Variable]
    transforms: Mapping[Variable, Any]
    initial_values: Mapping[Variable, Any]
    dims: Mapping[str, Sequence[str | None]]
    coords: Mapping[str, Any]
    dim_lengths: Mapping[str, Variable]
    shared: Mapping[Variable, Expr]
    constants: Mapping[Variable, Expr]
    bambi: BambiModel | None = None
    check: Callable[[], None] | None = None
    memo: _Memo | None = None

    @classmethod
    def of(cls, model: Any) -> "Snapshot":
        """Of a model, or of the model in a pair `(model, idata)`."""
        model = split_pair(model)[0]
        if is_bambi(model):
            return cls._of_bambi(BambiModel.of(model))
        if not isinstance(model, BaseModel):
            raise TypeError(f"Expected a PyMC or Bambi model, not {type(model).__name__}.")
        graphs = [*model.named_vars.values(), *model.rvs_to_values.values()]
        roots = list(_roots([*graphs, *model.dim_lengths.values()]))
        shared = {
            variable: variable.get_value()
            for variable in roots
            if isinstance(variable, SharedVariable) and not isinstance(variable.type, RandomType)
        }
        snapshot = cls(
            tuple(model.free_RVs),
            tuple(model.observed_RVs),
            tuple(model.potentials),
            tuple(model.deterministics),
            tuple(model.data_vars),
            dict(model.rvs_to_values),
            dict(model.rvs_to_transforms),
            dict(model.rvs_to_initial_values),
            dict(model.named_vars_to_dims),
            dict(model.coords),
            dict(model.dim_lengths),
            Lowering(shared).given,
            {v: constant(v.data) for v in roots if isinstance(v, Constant) and _is_array(v.data)},
        )
        while replacement := car.next_replacement([*snapshot.free, *snapshot.observed]):
            snapshot = snapshot.replacing(replacement)
        own = {rv: sampling_transform(rv, snapshot.transforms[rv]) for rv in snapshot.free}
        return replace(snapshot, transforms={**snapshot.transforms, **own})

    @classmethod
    def _of_bambi(cls, model: BambiModel) -> "Snapshot":
        graph = cls.of(model.spec.backend.model)
        return replace(
            graph,
            deterministics=model.deterministics(),
            # Bambi numbers the rows, which says nothing about which rows they are.
            coords={**graph.coords, ROWS: None},
            bambi=model,
        )

    def with_data_as_inputs(self) -> "Snapshot":
        """The same model, whose log densities hold for any values that `observing` gives it."""
        lower = self.lowering()
        data = {rv: lower(self.values[rv]) for rv in self.observed}
        inputs = {rv: self.values[rv].type(f"{rv.name} data") for rv in self.observed}
        shared = {inputs[rv]: data[rv] for rv in self.observed}
        # The missing and the observed part of a variable may be outputs of one step.
        behind_priors = {variable.owner for variable in ancestors(self.free)}
        memo = _Memo() if behind_priors.isdisjoint(rv.owner for rv in self.observed) else None
        values, shared = {**self.values, **inputs}, {**self.shared, **shared}
        return replace(self, values=values, shared=shared, memo=memo)

    def for_any_data[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` derives from the priors, which is made once if no data set can change it."""
        if self.memo is None:
            return make()
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def observing(self, data: Mapping[str, np.ndarray]) -> "Snapshot":
        """A model from `with_data_as_inputs`, with other values of its observed variables."""
        shared = {self.values[rv]: constant(data[rv.name]) for rv in self.observed}
        return replace(self, shared={**self.shared, **shared})

    def dims_of(self, variable: Variable) -> list[Any]:
        """The name of each of a variable's axes, or None."""
        return [*self.dims.get(variable.name, ()), *[None] * variable.ndim][: variable.ndim]

    def replacing(self, replacements: dict[Variable, Variable]) -> "Snapshot":
        """The same model with other variables in the place of some of its own."""
        old = [*self.free, *self.observed, *self.potentials, *self.deterministics]
        new = dict(zip(old, graph_replace(old, replacements, strict=False)))
        groups = ("free", "observed", "potentials", "deterministics")
        maps = ("values", "transforms", "initial_values")
        changes: dict = {group: tuple(map(new.get, getattr(self, group))) for group in groups}
        changes |= {one: {new[v]: x for v, x in getattr(self, one).items()} for one in maps}
        return replace(self, **changes)

    def widened(self, name: str, factor: float) -> "Snapshot":
        """The model with the scale of the named free variable's prior multiplied by `factor`."""
        (rv,) = (rv for rv in self.free if rv.name == name)
        return self.replacing({rv: compat.rescaled(rv, factor)})

    def lowering(self, given: Mapping[Variable, Any] | None = None) -> Lowering:
        if self.check:
            self.check()
        return Lowering({**self.constants, **self.shared, **(given or {})})

    def conditioned(self) -> Lowering:
        """A lowering in which observed variables stand for their data."""
        lower = self.lowering()
        for rv in self.observed:
            lower.bind(rv, lower(self.values[rv]))
        return lower

    def constant_data(self) -> xr.Dataset:
        if self.bambi:
            columns = self.bambi.predictors() + self.bambi.trials()
            return as_inputs(self.bambi.rows[list(dict.fromkeys(columns))])
        responses = set(ancestors([self.values[rv] for rv in self.observed]))
        lower = self.lowering()
        lowered = {v.name: lower(v) for v in self.data if v not in responses}
        return self.dataset({name: x.param for name, x in lowered.items() if isinstance(x, Expr)})

    def dataset(
        self, arrays: Mapping[str, np.ndarray], samples: Mapping[str, np.ndarray] | None = None
    ) -> xr.Dataset:
        """Arrays under their variables' dims. `samples` labels the axes that lead.

        An array with fewer axes than its variable, like a multivariate log likelihood, takes
        the first dims.
        """
        lead = samples or {}
        variables = {}
        lengths: dict[str, int] = {}
        for name, array in arrays.items():
            own = [*self.dims.get(name, ()), *[None] * array.ndim][: array.ndim - len(lead)]
            dims = [*lead]
            for axis, (dim, length) in enumerate(zip(own, array.shape[len(lead) :])):
                labels = self.coords.get(dim or "")
                if labels is not None and len(labels) != length:
                    raise EvidenceError(
                        f"{name!r} has {length} entries along {dim!r}, which has {len(labels)} "
                        "labels."
                    )
                dims.append(f"{name}_dim_{axis}" if dim is None or dim in dims else dim)
            variables[name] = (dims, array)
            lengths.update(zip(dims, array.shape))
        coords = {dim: _labels(dim, self.coords.get(dim), n) for dim, n in lengths.items()}
        return xr.Dataset(variables, {**coords, **lead})


def split_pair(given: Any) -> tuple[Any, Any]:
    """A model and the draws that came with it, or None."""
    if isinstance(given, xr.DataTree | xr.Dataset):
        raise TypeError(
            "Draws alone do not define an evidence. Pass them with their model, as in "
            "fit({'name': (model, idata)}) or sample_evidence(model, idata)."
        )
    if not isinstance(given, tuple | list) or len(given) != 2:
        return given, None
    first, second = given
    return (second, first) if isinstance(first, xr.DataTree | xr.Dataset) else (first, second)


def _roots(variables: Sequence[Variable]) -> Iterator[Variable]:
    """The constants and other inputs behind the variables, and inside loops and ODEs."""
    for variable in ancestors(variables):
        if variable.owner is None:
            yield variable
        elif variable.index == 0 and isinstance(variable.owner.op, OpFromGraph | Scan):
            yield from (
                v for v in _roots(variable.owner.op.inner_outputs) if isinstance(v, Constant)
            )
        elif isinstance(variable.owner.op, DifferentialEquation):
            roots = _roots(recorded_system(variable.owner.op).outputs)
            yield from (v for v in roots if isinstance(v, Constant | SharedVariable))


def _is_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.ndim > 0 and data.dtype.kind in "biufc"


def _labels(dim: str, labels: Any, length: int) -> tuple[str, Any, dict[str, int]]:
    if labels is None:
        return dim, np.arange(length), {}
    values = np.asarray(pd.Index(labels, tupleize_cols=False))
    # netCDF has no place for tuples, time zones or mixed types.
    if values.dtype.kind not in "biufmM":
        values = np.array([*map(str, labels)])
    return dim, values, {"labelled": 1}
