"""One fitted model."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
import xarray as xr

from pymc_bma.core.advice import with_advice
from pymc_bma.core.display import with_error
from pymc_bma.core.lazy import SAMPLE_DIMS, at_positions, is_lazy, lazy_dataset
from pymc_bma.core.pickling import Picklable
from pymc_bma.core.request import Request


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
        self, draws: xr.Dataset, request: Request, rng: np.random.Generator
    ) -> tuple[xr.Dataset, xr.Dataset]:
        """The predictions at new inputs, and those inputs."""

    def inputs(self, var_names: Sequence[str] | None = None) -> frozenset[str]:
        """The names of the inputs that predictions of these variables depend on."""


type FoldTerms = tuple[np.ndarray, np.ndarray | None]
"""Over (draw, fold): the log density of each fold's data and, if that is known, their CDF."""


@runtime_checkable
class ExactLeaveOut(Protocol):
    """A `Source` that may have a closed form for each fold's density given the other folds."""

    def left_out(self, draws: xr.Dataset, name: str, folds: np.ndarray) -> FoldTerms | None:
        """`folds` numbers each entry's fold from zero. None if there is no closed form."""


@runtime_checkable
class ScoresHeldOut(Protocol):
    """A `Source` that scores new rows itself, because it has no graph to refit."""

    def held_out_log_likelihood(
        self, draws: xr.Dataset, data: Any, new_groups: str | None = None
    ) -> np.ndarray:
        """The joint log likelihood of the rows, at each draw."""


class Prior(Protocol):
    """A model's prior, as the evidence integrates it. Draws are laid out as for a `Source`."""

    def log_density(self, draws: xr.Dataset) -> xr.Dataset:
        """Each term of the log prior at these draws."""

    def draw(self, count: int, rng: np.random.Generator) -> xr.Dataset:
        """The free variables, as one chain."""


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Picklable):
    """A model's marginal likelihood and posterior.

    Attributes
    ----------
    log_evidence
        The log marginal likelihood, in nats.
    mcse
        Its Monte Carlo standard error.
    stored
        The part of `idata` that is saved. Its arrays are read-only. `posterior` has the free
        variables only. `point_mass` is 1 where an entry of `observed_data` is scored by a
        probability and 0 where by a density. `smc` records the tempering runs: `log_evidence`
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
    prior
        Computes the groups `prior` and `log_prior`. None where `source` is.

    Examples
    --------
    >>> import pymc as pm, pymc_bma as bma
    >>> with pm.Model():
    ...     y = pm.Normal("y", pm.Normal("level"), observed=[0.0])
    ...     fit = bma.sample_evidence(random_seed=1, progressbar=False)
    >>> round(fit.log_evidence, 1), fit.reliable
    (-1.3, True)
    """

    log_evidence: float
    mcse: float
    stored: xr.DataTree
    source: Source | None = None
    problems: tuple[str, ...] = ()
    ceiling: float = np.inf
    response_scale: str = ""
    prior: Prior | None = None

    def __post_init__(self) -> None:
        for group in self.stored.children.values():
            for name, variable in group.variables.items():
                if name not in group.xindexes and not is_lazy(variable):
                    variable.data = variable.values.view()
                    variable.data.flags.writeable = False

    @property
    def reliable(self) -> bool:
        """Whether every check passed. If not, `problems` says why."""
        return not self.problems

    @property
    def resampled_because(self) -> str | None:
        """Why the draws that came with the model served only as a guide; otherwise None."""
        record = self.stored.children.get("smc")
        verdict = "kept" if record is None else record.attrs.get("supplied_draws", "kept")
        return None if verdict == "kept" else verdict

    @property
    def priors(self) -> dict[str, str]:
        """For a Bambi model, the prior in force for each parameter. Empty for other models."""
        return json.loads(self.stored.attrs.get("priors", "{}"))

    @property
    def idata(self) -> xr.DataTree:
        """The fit as ArviZ takes it: a new tree, which may be edited freely.

        Deterministics, `log_likelihood`, `prior` and `log_prior` are computed when they are read.
        """
        groups = {n: node.to_dataset().copy(deep=True) for n, node in self.stored.children.items()}
        posterior, source, prior = groups["posterior"], self.source, self.prior
        shape = posterior.sizes["chain"], posterior.sizes["draw"]
        if source is not None:
            groups["posterior"] = self.lazy_posterior()
            groups["log_likelihood"] = self._at_draws(source.log_likelihood)
        if source is not None and prior is not None:

            def of_prior(positions: np.ndarray, rng: np.random.Generator) -> xr.Dataset:
                draws = prior.draw(len(positions), rng)
                return draws.assign(source.deterministics(draws))

            groups["prior"] = lazy_dataset(of_prior, self.first_draw, shape)
            groups["log_prior"] = self._at_draws(prior.log_density)
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=self.stored.attrs), **groups})

    def lazy_posterior(self) -> xr.Dataset:
        """A copy of the posterior, in which a deterministic costs nothing until it is read.

        Returns
        -------
        xarray.Dataset
            The free variables and the deterministics.
        """
        posterior = self.stored["posterior"].to_dataset().copy(deep=True)
        for name in map(str, self.first_draw):
            if name not in posterior and self.source is not None:
                compute = partial(self.source.deterministics, var_names=[name])
                posterior = posterior.assign(self._at_draws(compute, self.first_draw[[name]]))
        return posterior

    def _at_draws(
        self, function: Callable[[xr.Dataset], xr.Dataset], example: xr.Dataset | None = None
    ) -> xr.Dataset:
        """A function of the free variables, lazily at all the draws."""
        sizes = self.stored["posterior"].sizes
        example = function(self.take(np.zeros(1, int))) if example is None else example
        shape = sizes["chain"], sizes["draw"]
        return lazy_dataset(lambda positions, _: function(self.take(positions)), example, shape)

    @cached_property
    def first_draw(self) -> xr.Dataset:
        """One draw of the free variables and the deterministics, which shows their layouts."""
        draw = self.take(np.zeros(1, int))
        return draw.assign(self.source.deterministics(draw)) if self.source else draw

    def take(self, index: np.ndarray) -> xr.Dataset:
        """The free variables at some of the draws.

        Parameters
        ----------
        index
            Positions, `chain * draws + draw`.

        Returns
        -------
        xarray.Dataset
            The draws as one chain.
        """
        variables, labels = self._posterior
        picked = {name: (v.dims, at_positions(v, index)) for name, v in variables.items()}
        return xr.Dataset(picked, {**labels, "chain": [0], "draw": np.arange(len(index))})

    @cached_property
    def _posterior(self) -> tuple[Mapping[Any, xr.Variable], Mapping[Any, xr.Variable]]:
        """The stored variables and their labels. The tree is slow to look them up."""
        posterior = self.stored["posterior"].to_dataset()
        labels = {n: v for n, v in posterior.coords.variables.items() if n not in SAMPLE_DIMS}
        return posterior.data_vars.variables, labels

    def __repr__(self) -> str:
        verdict = "" if self.reliable else f", unreliable: {with_advice(self.problems)}"
        if self.resampled_because:
            verdict += f", not with the draws given: {self.resampled_because}"
        return f"Evidence(log_evidence={with_error(self.log_evidence, self.mcse)}{verdict})"
