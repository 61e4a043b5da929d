"""Survey regressions that have no exact evidence: Laplace screens, and SMC measures."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from threadpoolctl import threadpool_limits

from pymc_bma.core.errors import EvidenceError
from pymc_bma.core.evidence import Evidence
from pymc_bma.selection.regression.families import Family
from pymc_bma.selection.regression.glm import Glm
from pymc_bma.selection.space.cached_kernel import cached_kernel
from pymc_bma.selection.space.correction import choose, correct
from pymc_bma.selection.space.posterior import SpacePosterior, enumerate_space, in_threads, locate
from pymc_bma.selection.space.search import SearchSize, search_space
from pymc_bma.selection.space.space import Space
from pymc_bma.weights.gate import check_reliable

BUDGETS = (256, 1024)  # Models to measure; the second if the first falls short of the tolerance.
LEAST_DRAWS = 256


@dataclass(frozen=True, eq=False)
class Samples:
    """Model m's draws are `values[starts[m]:starts[m + 1]]`, laid out as in `Glm.natural`."""

    members: np.ndarray
    starts: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class SampledModels:
    """The posteriors of the measured models."""

    family: Family
    g: float
    samples: Samples

    def draw(self, members: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """One stored draw for each row. None repeats until its model has run out."""
        which, starts = locate(members, self.samples.members), self.samples.starts
        rows = np.empty(len(members), int)
        for model, count in zip(*np.unique(which, return_counts=True)):
            own = np.arange(starts[model], starts[model + 1])
            rows[which == model] = np.resize(rng.permutation(own), count)
        return self._named(self.samples.values[rows])

    def moments(self, members: np.ndarray) -> np.ndarray:
        """The coefficients' means, sds and chances of being positive: (3, model, column)."""
        betas = np.split(self._named(self.samples.values)["beta"], self.samples.starts[1:-1])
        length = self.family.design.unit.length  # Squares could overflow in the data's units.
        rows = [
            (beta.mean(axis=0), (beta * length).std(axis=0) / length, (beta > 0).mean(axis=0))
            for beta in (betas[model] for model in locate(members, self.samples.members))
        ]
        return np.stack(rows, axis=1)

    def fit(
        self, member: np.ndarray, size: int, rng: np.random.Generator
    ) -> tuple[dict[str, np.ndarray], float, float]:
        """Fit one model afresh: its draws, its log evidence and that value's error."""
        values, evidence = _measure(self.family, self.g, member, size, 0.01, rng)
        if not evidence.reliable:
            raise EvidenceError(f"That model's fit is unreliable: {'; '.join(evidence.problems)}.")
        return self._named(values), evidence.log_evidence, evidence.mcse

    def _named(self, values: np.ndarray) -> dict[str, np.ndarray]:
        end = 1 + len(self.family.design.columns)
        others = dict(zip(self.family.parameters, values[:, end:].T))
        return {"Intercept": values[:, 0], "beta": values[:, 1:end], **others}


def explore_sampled(
    family: Family,
    g: float,
    space: Space,
    whole: bool,
    size: int,
    tolerance: float,
    rng: np.random.Generator,
    cores: int,
) -> tuple[SampledModels, SpacePosterior]:
    """The posterior over a space, with enough draws of each model for an average of `size`."""

    def approximate(member: np.ndarray) -> float:
        glm = Glm.of(family, g, member)
        return glm.laplace().log_evidence if glm else -np.inf

    def measure(job: tuple[np.ndarray, float, np.random.Generator]) -> tuple[np.ndarray, Evidence]:
        member, share, rng = job
        # A model's error and draws count in proportion to its share, so most can be rough.
        draws = int(np.clip(2 * share * size, min(LEAST_DRAWS, size), size))
        allowed = np.clip(tolerance / 2 / np.sqrt(max(share, 1e-12)), tolerance, 3 * tolerance)
        return _measure(family, g, member, draws, allowed, rng)

    # The products are small, and their rounding must not depend on the number of threads.
    with threadpool_limits(1, "blas"):
        kernel = cached_kernel(space, approximate)
        if whole:
            screen = enumerate_space(space, kernel.log_evidence, rng, 1)
        else:
            screen = search_space(space, kernel, SearchSize(16, 4), 0.8 * tolerance, rng, 1)
        for budget in BUDGETS:
            chosen, chance = choose(screen, budget, rng)
            members = screen.members[chosen]
            jobs = zip(members, (screen.share / chance)[chosen], rng.spawn(len(chosen)))
            values, evidences = zip(*in_threads(measure, jobs, cores))
            names = map(space.name, members)
            check_reliable(
                dict(zip(names, evidences)), space.log_prior(members) - np.log(chance[chosen])
            )
            log_evidence, mcse = np.transpose([(e.log_evidence, e.mcse) for e in evidences])
            posterior = correct(space, screen, chosen, chance, log_evidence, mcse)
            if posterior.inclusion_mcse.max() <= tolerance or (chance == 1).all():
                break
    samples = Samples(members, np.cumsum([0, *map(len, values)]), np.concatenate(values))
    method = f"{screen.method} and {len(chosen)} SMC evidences"
    return SampledModels(family, g, samples), replace(posterior, method=method).checked(tolerance)


def _measure(
    family: Family,
    g: float,
    member: np.ndarray,
    draws: int,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Evidence]:
    if (glm := Glm.of(family, g, member)) is None:
        raise ValueError("That model's columns are collinear, so it has no g-prior.")
    found = glm.estimate(draws, tolerance, rng)
    verdict = Evidence(
        found.log_evidence, found.mcse, xr.DataTree(), None, found.problems, found.ceiling
    )
    return glm.natural(found.draws), verdict
