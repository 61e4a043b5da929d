"""The result of `fit_subsets`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.inputs import as_data
from pymc_bma.averaging.slots import Seed, allocate, describe_weights
from pymc_bma.core.storage import FilePath
from pymc_bma.result import ModelAverage
from pymc_bma.selection.regression.fits import Regression
from pymc_bma.selection.space.result import SpaceAverage

_POOL = "subsets"


class Models(Protocol):
    """The posteriors of a design's subsets. `members` is flags over (model, term)."""

    @property
    def g(self) -> float | str:
        """The width of the coefficients' prior."""

    def draw(self, members: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """One draw from each listed model: `Intercept`, `beta` and the family's parameters."""

    def moments(self, members: np.ndarray) -> np.ndarray:
        """The coefficients' means, sds and chances of being positive: (3, model, column)."""

    def fit(
        self, member: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], float, float]:
        """Draws of any one model, its log evidence and that value's error."""


@dataclass(frozen=True, eq=False, repr=False)
class SubsetAverage(SpaceAverage):
    """Regressions on the subsets of a formula's terms. `fit_subsets` makes one.

    Attributes
    ----------
    shape
        The chains and draws of an average.
    seed
        For the draws in `fits`.
    """

    models: Models
    regression: Regression
    shape: tuple[int, int]
    seed: int

    @property
    def fits(self) -> Mapping[str, xr.DataTree]:
        """Any model's own DataTree, drawn on lookup. Iteration covers those in `summary`."""
        return _Fits(self)

    def coefficients(self) -> pd.DataFrame:
        """Each coefficient, averaged with zero where it is excluded, and given inclusion.

        `sign_certainty` is the probability of its likelier sign, given inclusion. Values given
        inclusion are NaN for a term so improbable that no listed model has it.
        """
        posterior, design = self.posterior, self.regression.family.design
        members, share = (
            posterior.members[posterior.share > 0],
            posterior.share[posterior.share > 0],
        )
        means, sds, positives = self.models.moments(members)
        weights = share[:, None] * design.active(members)
        with np.errstate(invalid="ignore"):
            weights /= weights.sum(axis=0)
        mean, positive = (weights * means).sum(axis=0), (weights * positives).sum(axis=0)
        # By hypot, since squares overflow in extreme units.
        sd = np.hypot.reduce(np.sqrt(weights) * np.hypot(sds, means - mean), axis=0)
        inside, outside = design.active(np.array([posterior.inclusion, posterior.exclusion]))
        columns = {
            "inclusion": inside,
            "mean": np.nan_to_num(inside * mean),
            "sd": np.nan_to_num(np.sqrt(inside) * np.hypot(sd, np.sqrt(outside) * mean)),
            "mean_given_inclusion": mean,
            "sd_given_inclusion": sd,
            "sign_certainty": np.maximum(positive, 1 - positive).clip(max=1),
        }
        return pd.DataFrame(columns, pd.Index(design.columns, name="coefficient"))

    def average(
        self,
        var_names: str | Iterable[str] | None = None,
        *,
        absent: Mapping[str, float] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The average over the whole space, as ArviZ takes it.

        Parameters
        ----------
        var_names
            The variables of `posterior`. By default `Intercept`, `beta` over `coefficient`, and
            the family's parameters. `mu` is the expected response at each row.
        absent
            An excluded coefficient is always zero, so this can only be `{"beta": 0}`.
        random_seed
            Without one or `var_names`, a loaded result returns its saved average.
        """
        if absent and dict(absent) != {"beta": 0}:
            raise ValueError(f"An excluded coefficient is zero, so absent cannot be {absent!r}.")
        if self.saved_average is not None and var_names is None and random_seed is None:
            return self.saved_average.copy(deep=True)
        rng = np.random.default_rng(random_seed)
        pool, drawn = self._pool(rng)
        if var_names is None:
            var_names = ["Intercept", "beta", *self.regression.family.parameters]
        return self._with_sources(pool.average(var_names, random_seed=rng), drawn)

    def predict(
        self,
        data: pd.DataFrame | pd.Series | Mapping[str, Any],
        *,
        coords: Mapping[str, Sequence[Any]] | None = None,
        var_names: str | Iterable[str] | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The `predictions` of the whole space at new rows.

        Parameters
        ----------
        data
            The columns that the formula reads. Others are ignored.
        coords
            Labels for the new rows, as in `{"obs": [...]}`.
        var_names
            The response, which is the default, or its expected value `mu`.
        """
        rng = np.random.default_rng(random_seed)
        pool, drawn = self._pool(rng)
        table = as_data(data)
        if isinstance(table, Mapping):
            table = pd.DataFrame(table if any(map(np.ndim, table.values())) else [table])
        try:
            tree = pool.predict(table, coords=coords, var_names=var_names, random_seed=rng)
        except ValueError as error:  # The pool is no model that the user has heard of.
            raise ValueError(str(error).removeprefix(f"Model {_POOL!r}: ")) from error
        return self._with_sources(tree, drawn)

    def save(self, path: FilePath, *, random_seed: Seed = None) -> None:
        """Write the result, its data and one average to a netCDF file, atomically."""
        from pymc_bma.selection.saving import save_subsets  # It imports this class.

        save_subsets(path, self, self.average(random_seed=random_seed))

    def _as_model_average(self) -> ModelAverage:
        raise TypeError(
            "This needs each model's own fit, which a result of `fit_subsets` does not keep. Use "
            "its `summary`, `inclusion_summary`, `coefficients`, `with_prior`, `average` and "
            "`predict`, or write the models that matter in PyMC or Bambi for `fit`."
        )

    def _pool(self, rng: np.random.Generator) -> tuple[ModelAverage, np.ndarray]:
        """Draws of the whole space as one fit, and the listed model behind each."""
        posterior, (chains, draws) = self.posterior, self.shape
        drawn = allocate(posterior.share, chains * draws, rng)
        values = self.models.draw(posterior.members[drawn], rng)
        fit = self.regression.as_fit(values, chains, posterior.log_total, posterior.log_total_mcse)
        return ModelAverage.from_evidences({_POOL: fit}), drawn

    def _with_sources(self, tree: xr.DataTree, drawn: np.ndarray) -> xr.DataTree:
        source = tree["sample_stats"].to_dataset()["source_draw"]
        members = self.posterior.members[drawn[source.values.ravel()]]
        names = np.reshape([self.space.name(member) for member in members], source.shape)
        included = members.reshape(*source.shape, -1).astype(np.int8)
        tree["sample_stats"] = xr.Dataset(
            {"source_model": (source.dims, names), "included": ((*source.dims, "term"), included)},
            {**source.coords, "term": list(self.space.terms)},
        )
        tree.attrs |= describe_weights(self.weights)
        return tree


@dataclass(frozen=True, eq=False)
class _Fits(Mapping[str, xr.DataTree]):
    result: SubsetAverage

    def __getitem__(self, name: str) -> xr.DataTree:
        result, (chains, draws) = self.result, self.result.shape
        member = result.space.member(name)
        rng = np.random.default_rng([result.seed, *np.flatnonzero(member).tolist()])
        values, log_evidence, mcse = result.models.fit(member, chains * draws, rng)
        return result.regression.as_fit(values, chains, log_evidence, mcse).idata

    def __iter__(self) -> Iterator[str]:
        return iter(self.result.summary().index)

    def __len__(self) -> int:
        return len(self.result.summary())

    def __repr__(self) -> str:
        return f"<mapping of the subsets of {list(self.result.space.terms)}>"
