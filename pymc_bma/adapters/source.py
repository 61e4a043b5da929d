"""Deterministics, log likelihood and predictions of a PyMC model at posterior draws."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph import Variable

from pymc_bma.adapters import new_data
from pymc_bma.adapters.lowering import Lowering
from pymc_bma.adapters.observations import Observation, pointwise_graphs
from pymc_bma.adapters.snapshot import Snapshot
from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add
from pymc_bma.arrays.expr import Expr, constant, placeholder
from pymc_bma.arrays.program import Program


@dataclass(frozen=True, eq=False)
class ModelSource:
    """An `evidence.Source`."""

    model: Snapshot
    observations: Mapping[str, Observation]

    def deterministics(
        self, draws: xr.Dataset, var_names: Sequence[str] | None = None
    ) -> xr.Dataset:
        wanted = [v for v in self.model.deterministics if var_names is None or v.name in var_names]
        lower = self.model.conditioned()
        # A Deterministic may hold an unnamed random variable, whose draws should repeat.
        rng = np.random.default_rng(0)
        return self._evaluated(draws, lower, lambda: {v.name: lower(v) for v in wanted}, rng)

    @cached_property
    def _pointwise(self) -> tuple[dict[Variable, Variable], dict[Variable, Variable]]:
        return pointwise_graphs(self.model)

    def log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        inputs, graphs = self._pointwise
        lower = self.model.conditioned()

        def terms() -> dict[str, Expr]:
            for rv, value in inputs.items():
                lower.bind(value, lower(rv))
            logs = {rv.name: lower(graphs[rv]) for rv in self.model.observed}
            logs |= {p.name: lower(p) for p in self.model.potentials if p.name in self.observations}
            return {name: _rescaled(x, self.observations[name]) for name, x in logs.items()}

        return self._evaluated(draws, lower, terms, None)

    def posterior_predictive(self, draws: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        lower = self.model.lowering()
        simulated = new_data.simulable(self.model)
        drawn = self._evaluated(draws, lower, lambda: {v.name: lower(v) for v in simulated}, rng)
        return self._on_own_scale(drawn)

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        wanted = new_data.outputs(self.model, var_names)
        model, inputs = new_data.changed(self.model, wanted, data, coords)
        lower = model.lowering()
        predictions = replace(self, model=model)._evaluated(
            draws, lower, lambda: {v.name: lower(v) for v in wanted}, rng
        )
        return self._on_own_scale(predictions), model.dataset(inputs)

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        wanted = new_data.outputs(self.model, var_names)
        return frozenset(variable.name for variable in new_data.inputs(self.model, wanted))

    def _on_own_scale(self, drawn: xr.Dataset) -> xr.Dataset:
        undone = {
            name: drawn[name].copy(data=seen.response.undo(drawn[name].values)[0])
            for name, seen in self.observations.items()
            if seen.response and name in drawn
        }
        return drawn.assign(undone) if undone else drawn

    def _evaluated(
        self,
        draws: xr.Dataset,
        lower: Lowering,
        outputs: Callable[[], dict[str, Expr]],
        rng: np.random.Generator | None,
    ) -> xr.Dataset:
        """Bind the free variables in the lowering, then build the outputs and run them."""
        lead = (draws.sizes["chain"], draws.sizes["draw"])
        count, arrays, inputs = lead[0] * lead[1], [], []
        for rv in self.model.free:
            array = draws.variables[rv.name].values
            arrays.append(array.reshape(count, *array.shape[2:]))
            inputs.append(
                placeholder(arrays[-1][0] if count else np.ones(array.shape[2:], array.dtype))
            )
            lower.bind(rv, inputs[-1])
        built = outputs()
        results = Program(inputs, list(built.values()))(*arrays, count=count, rng=rng)
        shaped = {
            name: result.reshape(lead + result.shape[1:]) for name, result in zip(built, results)
        }
        labels = {dim: draws.variables[dim].values for dim in ("chain", "draw")}
        return self.model.dataset(shaped, samples=labels)


def _rescaled(log_likelihood: Expr, seen: Observation) -> Expr:
    if log_likelihood.size == seen.values.size:
        log_likelihood = sh.reshape(log_likelihood, seen.values.shape)
    if seen.response is None:
        return log_likelihood
    per_term = seen.log_jacobian.reshape(*log_likelihood.shape, -1).sum(axis=-1)
    return add(log_likelihood, constant(per_term))
