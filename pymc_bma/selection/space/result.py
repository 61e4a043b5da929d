"""What the posterior over a space of models says about its terms."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_bma.averaging.average import EVIDENCE
from pymc_bma.core import display
from pymc_bma.options import check_counts
from pymc_bma.selection.space.correction import with_errors
from pymc_bma.selection.space.posterior import SpacePosterior, enumerate_space
from pymc_bma.selection.space.space import ModelPrior, Space, make_space
from pymc_bma.weights.probabilities import over_models

LISTED = 1_024
SHOWN_TERMS = 50
SHOWN_MODELS = 5


@dataclass(frozen=True, eq=False, repr=False)
class SpaceAverage(display.Shown):
    """The posterior over the subsets of some terms.

    A model is named by its terms, as in "a + b", or "1" if it has none. `saved_average` is
    the average that was in the file, for a result that was loaded.
    """

    space: Space
    posterior: SpacePosterior
    saved_average: xr.DataTree | None = field(default=None, kw_only=True)

    @property
    def reliable(self) -> bool:
        """Whether every check passed. If not, `problems` says why."""
        return not self.problems

    @property
    def problems(self) -> tuple[str, ...]:
        """The checks that failed, in words."""
        return self.posterior.problems

    @property
    def inclusion(self) -> xr.DataArray:
        """The posterior probability that each `term` is in the model."""
        return self._over_terms(self.posterior.inclusion, "inclusion")

    @property
    def inclusion_mcse(self) -> xr.DataArray:
        """The Monte Carlo standard error of `inclusion`."""
        return self._over_terms(self.posterior.inclusion_mcse, "inclusion_mcse")

    @property
    def weights(self) -> xr.DataArray:
        """The probabilities of the models in `summary`. On a large space they sum to under one."""
        table = self.summary()
        weights = over_models(list(table.index), table["probability"].to_numpy(), "probability")
        return weights.assign_attrs(weight_kind=EVIDENCE)

    @property
    def best_model(self) -> str:
        """The most probable model found."""
        return self.space.name(self.posterior.members[0])

    @property
    def median_model(self) -> str:
        """The terms with a probability of a half or more (Barbieri and Berger 2004).

        There may be more of them than `max_size`.
        """
        member = self.posterior.inclusion >= 0.5
        return self.space.name(member | self.space.needs[member].any(axis=0))

    def summary(self, reference: str | None = None, *, top: int = LISTED) -> pd.DataFrame:
        """One unrounded row for each of the `top` models, the most probable first.

        Probabilities are over the whole space, and `attrs["total_probability"]` is their sum.
        Bayes factors are against `reference`, by default the listed model of highest evidence.
        """
        check_counts(top=top)
        posterior = self.posterior
        members, evidence = posterior.members[:top], posterior.log_evidence[:top]
        mcse, log_prior = posterior.log_evidence_mcse[:top], self.space.log_prior(members)
        baseline = (
            posterior.log_evidence.max() if reference is None else self._evidence_of(reference)
        )
        probability = np.exp(evidence + log_prior - posterior.log_total)
        # A model's own error is also part of the total's, where it partly cancels.
        variance = mcse**2 * (1 - 2 * probability) + posterior.log_total_mcse**2
        columns = {
            "log_evidence": evidence,
            "log_evidence_mcse": mcse,
            "log_bayes_factor": evidence - baseline,
            "prior": np.exp(log_prior),
            "probability": probability,
            "probability_mcse": probability * np.sqrt(np.maximum(variance, 0)),
        }
        table = pd.DataFrame(columns, pd.Index(map(self.space.name, members), name="model"))
        table.attrs["total_probability"] = float(probability.sum())
        return table

    def inclusion_summary(self) -> pd.DataFrame:
        """Each term's prior and posterior probability, and the log Bayes factor for including it.

        A term that is in every model, or in none, has no Bayes factor.
        """
        posterior, prior_odds = self.posterior, self.space.prior_log_odds
        with np.errstate(divide="ignore", invalid="ignore"):
            log_bayes_factor = (
                np.log(posterior.inclusion) - np.log(posterior.exclusion) - prior_odds
            )
        columns = {
            "prior": np.exp(-np.logaddexp(0, -prior_odds)),
            "probability": posterior.inclusion,
            "probability_mcse": posterior.inclusion_mcse,
            "log_bayes_factor": log_bayes_factor,
        }
        return pd.DataFrame(columns, pd.Index(self.space.terms, name="term"))

    def size_distribution(self) -> pd.DataFrame:
        """The prior and posterior probability of each number of terms, forced ones included."""
        sizes = pd.Index(self.space.forced.sum() + np.arange(self.space.cap + 1), name="size")
        columns = {"prior": self.space.prior_sizes, "probability": self.posterior.sizes}
        return pd.DataFrame(columns, sizes)

    def occams_window(self, ratio: float = 20.0, *, strict: bool = False) -> pd.DataFrame:
        """The `summary` of the models within `ratio` of the best (Madigan and Raftery 1994).

        `weight` is their probability within the window. `strict` also drops any model that
        contains a more probable one.
        """
        if not 1 <= ratio < np.inf:
            raise ValueError(f"ratio must be finite and at least 1, not {ratio!r}.")
        members = self.posterior.members
        joint = self.posterior.log_evidence + self.space.log_prior(members)
        table = self.summary(top=int((joint >= joint[0] - np.log(ratio)).sum()))
        if table["probability"].iloc[0] / ratio < self.posterior.complete_above:
            warnings.warn(
                f"Models with probabilities under {self.posterior.complete_above:.1g} are not all "
                "listed, so the window may lack some. Use a smaller ratio.",
                stacklevel=2,
            )
        if strict:
            table = table[[members[:m, ~members[m]].any(axis=1).all() for m in range(len(table))]]
        table.attrs["total_probability"] = float(table["probability"].sum())
        return table.assign(weight=table["probability"] / table["probability"].sum())

    def with_prior(self, model_prior: ModelPrior) -> Self:
        """The same models under another model prior, if every one of them is listed."""
        old, posterior = self.space, self.posterior
        if len(posterior.members) < old.count:
            raise ValueError(
                f"Only {len(posterior.members):,} of {old.count:,.0f} models are listed, and another "
                "prior could favour the rest. Fit again with that model_prior."
            )
        forced = [term for term, flag in zip(old.terms, old.forced) if flag]
        space = make_space(old.terms, old.needs, model_prior, forced, old.cap)
        place = posterior.positions
        rng = np.random.default_rng(0)  # Unused: a space that was listed whole is not thinned.
        fresh = enumerate_space(space, lambda block: posterior.log_evidence[place(block)], rng, 1)
        fresh = with_errors(space, fresh, posterior.log_evidence_mcse[place(fresh.members)])
        return replace(
            self,
            space=space,
            posterior=replace(fresh, problems=posterior.problems),
            saved_average=None,
        )

    def _evidence_of(self, name: str) -> float:
        listed = (self.posterior.members == self.space.member(name)).all(axis=1)
        if not listed.any():
            raise ValueError(f"The model {name!r} was not fitted. Choose one from `summary`.")
        return float(self.posterior.log_evidence[listed][0])

    def _over_terms(self, values: np.ndarray, name: str) -> xr.DataArray:
        return xr.DataArray(values.copy(), {"term": list(self.space.terms)}, "term", name)

    def _display(self) -> list[display.Section]:
        terms = self.inclusion_summary().sort_values("probability", ascending=False, kind="stable")
        terms, hidden = terms.iloc[:SHOWN_TERMS], len(terms) - SHOWN_TERMS
        columns = {
            "prior": list(map(display.share, terms["prior"])),
            "inclusion": list(
                map(display.with_error, terms["probability"], terms["probability_mcse"])
            ),
            "log Bayes factor": [
                "" if np.isnan(value) else f"{value:.2f}" for value in terms["log_bayes_factor"]
            ],
        }
        count = display.count(self.space.count)
        title = f"{type(self).__name__} of {count} models, by {self.posterior.method}"
        more = [f"{hidden} more terms are less probable."] if hidden > 0 else []

        best = self.summary(top=SHOWN_MODELS)
        notes = [f"These have a total probability of {display.share(best['probability'].sum())}."]
        if (listed := len(self.posterior.members)) < self.space.count:
            joint = self.posterior.log_evidence + self.space.log_prior(self.posterior.members)
            rest = max(1 - np.exp(joint - self.posterior.log_total).sum(), 0)
            notes.append(
                f"{listed:,} models are listed. The others have {display.share(rest)}, "
                "which inclusion and averages allow for."
            )
        notes += [f"Unreliable: {problem}." for problem in self.problems]
        return [
            (title, pd.DataFrame(columns, list(terms.index)), more),
            ("Most probable models", display.model_table(best)[0], notes),
        ]
