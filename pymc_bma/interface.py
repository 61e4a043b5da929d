"""What every kind of result can do, with the same arguments."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging import recipe
from pymc_bma.averaging.inputs import read_request
from pymc_bma.averaging.label_switching import switching_variables, warn_of_switching
from pymc_bma.averaging.parameters import Absent, check_absent
from pymc_bma.averaging.slots import Seed, describe_weights
from pymc_bma.core import display
from pymc_bma.core.draws import as_names
from pymc_bma.core.errors import ModelUnavailable, check_counts
from pymc_bma.core.evidence import Evidence
from pymc_bma.core.pickling import Picklable
from pymc_bma.core.request import Coords, NewGroups, Request
from pymc_bma.core.storage import Archive, FilePath, write_archive


class Supplied(Protocol):
    """What the user gave to `load` besides the file. `models` may be None."""

    @property
    def models(self) -> Any: ...

    @property
    def transformed(self) -> Mapping[str, Any] | None: ...

    def attach(self, fits: Mapping[str, Evidence]) -> dict[str, Evidence]:
        """The fits with their models, each checked; unchanged if no models were given."""

    def instead(self, models: Any, transformed: Mapping[str, Any] | None) -> "Supplied":
        """The same for other models, such as those that a builder has made."""


class Result(display.Shown, Picklable):
    """The methods that all results share.

    Every result has `weights`, `summary`, `average`, `predict`, `forecast` and `save`.
    """

    # A kind of result is a frozen dataclass with a field `saved_average`, which implements the
    # abstract methods and has a line in `loading.KINDS`. `result.py` has optional protocols.
    saved_average: xr.DataTree | None = None

    _limit: ClassVar[str] = ""
    """The statistical reason why some functions do not apply, and what to use in their place."""

    @property
    @abstractmethod
    def weights(self) -> xr.DataArray:
        """The weights over `model`, and over the rows too if they vary by row."""

    @abstractmethod
    def summary(self) -> pd.DataFrame:
        """One row for each model."""

    @abstractmethod
    def _average(
        self, var_names: Sequence[str] | None, absent: Absent, rng: np.random.Generator
    ) -> xr.DataTree:
        """A new average, which depends on the arguments alone."""

    @abstractmethod
    def _predict(self, request: Request, rng: np.random.Generator) -> xr.DataTree:
        """A prediction or a forecast."""

    @abstractmethod
    def _archive(self) -> Archive:
        """All that a file holds of this result, but for an average."""

    @classmethod
    @abstractmethod
    def _restore(cls, archive: Archive, supplied: Supplied) -> Self:
        """The result that `_archive` described."""

    def average(
        self,
        var_names: str | Iterable[str] | None = None,
        *,
        absent: Absent | None = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The averaged fit, as ArviZ takes it.

        Large arrays of draws by rows are computed when they are read.

        Parameters
        ----------
        var_names
            The variables of `posterior`. By default, the scalars that all models share and the
            arrays that they share with the same explicit labels. Where weights vary by row
            there is no `posterior`.
        absent
            The value of a variable in the models, or at the labels, that lack it, as in
            `{"beta": 0}`, or the name of the variable that takes its place there. These
            variables are included too.
        random_seed
            Without one, a loaded result keeps the draws of its saved average.

        Returns
        -------
        xarray.DataTree
            A new tree, which may be edited freely.

        Examples
        --------
        >>> import pymc as pm, pymc_bma as bma
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("level"), observed=[0.1, 0.4])
        >>> result = bma.fit({"level": model}, progressbar=False)
        >>> result.average()["posterior_predictive"]["y"].shape
        (4, 1000, 2)
        """
        tree = self._saved_or_new(as_names(var_names), check_absent(absent), random_seed)
        if "posterior" in tree.children:
            warn_of_switching(switching_variables(tree["posterior"].to_dataset()))
        return tree

    def _saved_or_new(self, names: Sequence[str] | None, absent: Absent, seed: Seed) -> xr.DataTree:
        if self.saved_average is None or seed is not None:
            return recipe.drawn(self._average, names, absent, seed)
        tree = self.saved_average.copy(deep=True)
        return tree if names is None and not absent else self._with_variables(tree, names, absent)

    def _with_variables(
        self, saved: xr.DataTree, var_names: Sequence[str] | None, absent: Absent
    ) -> xr.DataTree:
        """The saved average with other variables in `posterior`."""
        return recipe.drawn(self._average, var_names, absent, recipe.seed_of(saved))

    def predict(
        self,
        data: Any,
        *,
        coords: Coords | None = None,
        var_names: str | Iterable[str] | None = None,
        new_groups: NewGroups = None,
        same_rows: bool = False,
        joint: bool = False,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The averaged `predictions` at new inputs.

        Parameters
        ----------
        data
            New `pm.Data` values by name, or a data frame, which may have extra columns, or
            one row of a frame. An input that differs between models takes a mapping from model
            name to values.
        coords
            Labels for the dimensions that change.
        var_names
            Observed variables, deterministics or free variables. By default, the observed ones.
        new_groups
            For groups that were not fitted: "draw" takes their effects from the prior, given
            each posterior draw, and "typical" puts them at the prior's location. By default
            such groups are an error.
        same_rows
            Whether these are the fitted rows with some inputs changed, so that plain arrays and
            the effects of single rows keep their values.
        joint
            Whether each draw must take all its rows from one model, as sums and differences of
            rows need. With one weight for each model it always does. A result of `fit_domains`
            then uses only the models that cover all the rows.
        random_seed
            The same seed gives the same draws.

        Returns
        -------
        xarray.DataTree
            With the groups `predictions` and `predictions_constant_data`.

        Examples
        --------
        >>> import pymc as pm, pymc_bma as bma
        >>> with pm.Model() as model:
        ...     mean = pm.Normal("slope") * pm.Data("x", [1.0, 2.0], dims="row")
        ...     y = pm.Normal("y", mean, observed=[0.9, 2.2], dims="row")
        >>> result = bma.fit({"line": model}, progressbar=False)
        >>> result.predict({"x": [3.0]})["predictions"]["y"].shape
        (4, 1000, 1)
        """
        request = read_request(
            data, coords, var_names, new_groups=new_groups, same_rows=same_rows, joint=joint
        )
        return self._predict(request, np.random.default_rng(random_seed))

    def forecast(
        self,
        steps: int,
        data: Any = None,
        *,
        coords: Coords | None = None,
        var_names: str | Iterable[str] | None = None,
        new_groups: NewGroups = None,
        random_seed: Seed = None,
    ) -> xr.DataTree:
        """The averaged `predictions` of the next steps, with one model for each whole path.

        Parameters
        ----------
        steps
            How many steps follow the fitted ones.
        data
            The inputs at those steps, as for `predict`.
        coords
            Labels for the steps. Regular dates go on by themselves.
        var_names, new_groups, random_seed
            As for `predict`.

        Returns
        -------
        xarray.DataTree
            With the group `predictions`.

        Examples
        --------
        >>> import pymc as pm, pymc_bma as bma
        >>> with pm.Model() as model:
        ...     rho, start = pm.Uniform("rho", -1, 1), pm.Normal.dist()
        ...     y = pm.AR("y", [rho], init_dist=start, observed=[0.9, 0.6, 0.7, 0.2])
        >>> bma.fit({"ar": model}, progressbar=False).forecast(3)["predictions"]["y"].shape
        (4, 1000, 3)
        """
        check_counts(steps=steps)
        data = {} if data is None else data
        request = read_request(
            data, coords, var_names, new_groups=new_groups, joint=True, steps=int(steps)
        )
        return self._predict(request, np.random.default_rng(random_seed))

    def save(
        self, path: FilePath, *, average: xr.DataTree | None = None, random_seed: Seed = None
    ) -> None:
        """Write the result to a netCDF file, whole or not at all.

        An array of the average that is over 256 MiB and has not been read is left out, and
        listed in the attribute `left_out`. `load` with `models=` gives it back unchanged.

        Parameters
        ----------
        path
            The file. One that exists is replaced, and keeps its permissions.
        average
            The average to keep. By default, `self.average(random_seed=random_seed)`. Where
            weights vary by row, or the result lacks a model that a new average needs, none is
            kept unless it or a seed is given.
        random_seed
            For the default average.

        Examples
        --------
        >>> import pathlib, tempfile, pymc as pm, pymc_bma as bma
        >>> with pm.Model() as model:
        ...     y = pm.Normal("y", pm.Normal("level"), observed=[0.1, 0.4])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     bma.fit({"level": model}, progressbar=False).save(pathlib.Path(folder, "fit.nc"))
        ...     bma.load(pathlib.Path(folder, "fit.nc")).names
        ['level']
        """
        if average is None:
            try:
                average = self._default_average(random_seed)
            except ModelUnavailable:
                # The fits are worth keeping without an average.
                if random_seed is not None:
                    raise
        elif not isinstance(average, xr.DataTree) or not _has_weights(average, self.weights):
            raise ValueError("average must come from this result's `average`, with its weights.")
        archive = self._archive()
        if average is not None:
            average = recipe.without_large(average, self._average)
            archive = replace(archive, trees={**archive.trees, "average": average})
        write_archive(path, archive)

    def _default_average(self, random_seed: Seed) -> xr.DataTree | None:
        """The average that `save` keeps unasked."""
        return self._saved_or_new(None, {}, random_seed)


def _has_weights(average: xr.DataTree, weights: xr.DataArray) -> bool:
    """An average by row holds its weights in a group, and any other in an attribute."""
    if "weights" in average.children:
        return average.attrs.get("weight_kind") == weights.attrs["weight_kind"]
    return weights.ndim == 1 and describe_weights(weights).items() <= average.attrs.items()
