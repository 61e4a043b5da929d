"""One fitted model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xarray as xr

SAMPLE_DIMS = ("chain", "draw")


class Source(Protocol):
    """What a model computes from posterior draws, with its data as they were when it was fitted.

    `draws` holds the free variables, with `chain` and `draw` leading, and so does every
    result. `Evidence.take` picks draws. Responses are on the scale of `observed_data`.
    """

    @property
    def drops_bounds(self) -> bool:
        """Whether `predict` gives a censored or truncated response without its bounds."""

    def deterministics(
        self, draws: xr.Dataset, var_names: Sequence[str] | None = None
    ) -> xr.Dataset:
        """The named deterministics, or all of them."""

    def log_likelihood(self, draws: xr.Dataset) -> xr.Dataset:
        """Pointwise, for each variable of `observed_data`."""

    def posterior_predictive(self, draws: xr.Dataset, rng: np.random.Generator) -> xr.Dataset:
        """One draw of each variable of `observed_data` that can be simulated."""

    def predict(
        self,
        draws: xr.Dataset,
        data: Any,
        coords: Mapping[str, Sequence[Any]],
        var_names: Sequence[str] | None,
        rng: np.random.Generator,
    ) -> tuple[xr.Dataset, xr.Dataset]:
        """The predictions at new inputs, and those inputs."""

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        """The names of the inputs that predictions of these variables depend on."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """A model's marginal likelihood and posterior.

    Attributes
    ----------
    log_evidence
        The log marginal likelihood, in nats.
    mcse
        Its Monte Carlo standard error.
    stored
        The part of `idata` that is held in memory and saved. `posterior` has the free
        variables only. `point_mass` is 1 where an entry of `observed_data` is scored by a
        probability and 0 where by a density. `smc` records the explorations: `log_evidence`
        over `run`, and `beta`, `ess`, `acceptance` and `log_increment` over `run` and
        `stage`. A run that finished early repeats `beta` 1 with no increment.
    source
        Computes the rest. None for a fit that was loaded without its model.
    problems
        The checks that failed, in words.
    ceiling
        For an unreliable estimate, a generous upper limit on the log evidence.
    response_scale
        Equal for models whose likelihoods are written on the same scale; empty where no
        transformed response was declared.
    """

    log_evidence: float
    mcse: float
    stored: xr.DataTree
    source: Source | None = None
    problems: tuple[str, ...] = ()
    ceiling: float = np.inf
    response_scale: str = ""

    @property
    def reliable(self) -> bool:
        """Whether every check passed. If not, `problems` says why."""
        return not self.problems

    @property
    def priors(self) -> dict[str, str]:
        """For a Bambi model, the prior in force for each parameter. Empty for other models."""
        return json.loads(self.stored.attrs.get("priors", "{}"))

    @cached_property
    def idata(self) -> xr.DataTree:
        """The fit as ArviZ takes it. Deterministics and log likelihood are computed here."""
        tree = self.stored.copy()
        if self.source is not None:
            draws = tree["posterior"].to_dataset()
            tree["posterior"] = draws.assign(self.source.deterministics(draws))
            tree["log_likelihood"] = self.source.log_likelihood(draws)
        return tree

    def take(self, index: np.ndarray) -> xr.Dataset:
        """The free variables at positions `chain * draws + draw`, as one chain."""
        posterior = self.stored["posterior"].to_dataset()
        picked = {
            name: (array.dims, array.values.reshape(-1, *array.shape[2:])[index][None])
            for name, array in posterior.data_vars.items()
        }
        labels = {"chain": [0], "draw": np.arange(len(index))}
        return xr.Dataset(picked, {**posterior.drop_vars(SAMPLE_DIMS).coords, **labels})

    def __repr__(self) -> str:
        verdict = "" if self.reliable else f", unreliable: {'; '.join(self.problems)}"
        return f"Evidence(log_evidence={self.log_evidence:.3f} ± {self.mcse:.3f}{verdict})"
