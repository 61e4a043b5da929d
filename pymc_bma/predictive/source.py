"""Deterministics, log likelihood and predictions of a PyMC model at posterior draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph import Variable

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add
from pymc_bma.arrays.expr import Expr, constant, placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.core.draws import source_of
from pymc_bma.core.evidence import SAMPLE_DIMS, Evidence
from pymc_bma.lowering.graph import Lowering
from pymc_bma.model.declarations import Declarations
from pymc_bma.model.observations import Observation, pointwise_graphs
from pymc_bma.model.snapshot import Snapshot
from pymc_bma.predictive import new_data


@dataclass(frozen=True, eq=False)
class ModelSource:
    """An `evidence.Source`."""

    model: Snapshot
    observations: Mapping[str, Observation]
    declared: Declarations

    @property
    def drops_bounds(self) -> bool:
        return False

    def deterministics(
        self, draws: xr.Dataset, var_names: Sequence[str] | None = None
    ) -> xr.Dataset:
        wanted = [v for v in self.model.deterministics if var_names is None or v.name in var_names]
        point = self._point(draws)
        lower = self._conditioned(point)
        # A Deterministic may hold an unnamed random variable, whose draws should repeat.
        rng = np.random.default_rng(0)
        arrays = self._evaluated(draws, point, {v.name: lower(v) for v in wanted}, rng)
        return self.model.dataset(arrays, _samples(draws))

    @cached_property
    def _pointwise(self) -> tuple[dict[Variable, Variable], dict[Variable, Variable]]:
        return pointwise_graphs(self.model)

    def log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        inputs, graphs = self._pointwise
        point = self._point(draws)
        lower = self._conditioned(point)
        for rv, value in inputs.items():
            lower.bind(value, lower(rv))
        logs = {rv.name: lower(graphs[rv]) for rv in self.model.observed}
        logs |= {p.name: lower(p) for p in self.model.potentials if p.name in self.observations}
        terms = {name: _rescaled(x, self.observations[name]) for name, x in logs.items()}
        return self.model.dataset(self._evaluated(draws, point, terms, None), _samples(draws))

    def posterior_predictive(self, draws: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        point = self._point(draws)
        lower = self.model.lowering(point)
        simulated = {v.name: lower(v) for v in new_data.simulable(self.model)}
        drawn = self._on_own_scale(self._evaluated(draws, point, simulated, rng))
        return self.model.dataset(drawn, _samples(draws))

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        wanted, point = new_data.outputs(self.model, var_names), self._point(draws)
        model, inputs = new_data.changed(self.model, wanted, data, coords, point)
        lower = model.lowering(point)
        try:
            arrays = self._evaluated(draws, point, {v.name: lower(v) for v in wanted}, rng)
        except ValueError as error:
            raise ValueError(
                f"It is not defined at these values of {list(inputs)}: {error}"
            ) from error
        return self._finished(model, arrays, draws), model.dataset(inputs)

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        wanted = new_data.outputs(self.model, var_names)
        return frozenset(variable.name for variable in new_data.inputs(self.model, wanted))

    def _finished(
        self, model: Snapshot, arrays: Mapping[str, np.ndarray], draws: xr.Dataset
    ) -> xr.Dataset:
        """Predictions under the labels of the model at its new inputs."""
        for name, array in arrays.items():
            if np.isnan(array).any():
                raise ValueError(
                    f"{name!r} is NaN at some values of {sorted(self.inputs([name]))}."
                )
        return model.dataset(self._on_own_scale(arrays), _samples(draws))

    def _on_own_scale(self, drawn: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        undone = {
            name: seen.response.undo(drawn[name])[0]
            for name, seen in self.observations.items()
            if seen.response and name in drawn
        }
        return {**drawn, **undone}

    def _in_graph(self, draws: xr.Dataset) -> xr.Dataset:
        """The draws as the graph's free variables take them."""
        return draws

    def _point(self, draws: xr.Dataset) -> new_data.Point:
        point = {}
        for rv in self.model.free:
            array = draws.variables[rv.name].values
            first = array[0, 0] if array.shape[1] else np.ones(array.shape[2:], array.dtype)
            point[rv] = placeholder(first)
        return point

    def _conditioned(self, point: new_data.Point) -> Lowering:
        lower = self.model.conditioned()
        for rv, x in point.items():
            lower.bind(rv, x)
        return lower

    def _evaluated(
        self,
        draws: xr.Dataset,
        point: new_data.Point,
        outputs: Mapping[str, Expr],
        rng: np.random.Generator | None,
    ) -> dict[str, np.ndarray]:
        """The outputs, which are functions of `point`, at every draw."""
        lead, free = (draws.sizes["chain"], draws.sizes["draw"]), self._in_graph(draws).variables
        count = lead[0] * lead[1]
        arrays = [free[rv.name].values.reshape(count, *x.shape) for rv, x in point.items()]
        program = Program(list(point.values()), list(outputs.values()))
        results = program(*arrays, count=count, rng=rng)
        return {name: x.reshape(lead + x.shape[1:]) for name, x in zip(outputs, results)}


def model_source(fit: Evidence, model: str) -> ModelSource:
    """The source of a fit that is to be fitted again."""
    source = source_of(fit, model, "refitting")
    if not isinstance(source, ModelSource):
        raise ValueError(f"Model {model!r} is not a PyMC or Bambi model, so it cannot be refitted.")
    return source


def _samples(draws: xr.Dataset) -> dict[str, np.ndarray]:
    return {dim: draws.variables[dim].values for dim in SAMPLE_DIMS}


def _rescaled(log_likelihood: Expr, seen: Observation) -> Expr:
    if log_likelihood.size == seen.values.size:
        log_likelihood = sh.reshape(log_likelihood, seen.values.shape)
    if seen.response is None:
        return log_likelihood
    per_term = seen.log_jacobian.reshape(*log_likelihood.shape, -1).sum(axis=-1)
    return add(log_likelihood, constant(per_term))
