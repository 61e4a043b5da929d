"""A fitted model's evidence for part of its data, by fitting it again without the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from pytensor.graph import graph_replace
from pytensor.graph.traversal import ancestors

from pymc_bma.adapters import new_data
from pymc_bma.adapters.declarations import Declarations
from pymc_bma.adapters.observations import pointwise_graphs
from pymc_bma.adapters.source import ModelSource
from pymc_bma.averaging.draws import source_of
from pymc_bma.errors import EvidenceError
from pymc_bma.evidence import Evidence
from pymc_bma.fitting import measure_models
from pymc_bma.options import Candidate, Settings

type Dropped = Mapping[str, np.ndarray]
"""For some of a model's observed variables, a mask over the flattened entries."""


@dataclass(frozen=True)
class Refitter:
    """The options that all refits of one call share."""

    settings: Settings
    rng: np.random.Generator

    @classmethod
    def of(cls, tolerance: float, cores: int | None, rng: np.random.Generator) -> "Refitter":
        return cls(Settings(100, 1, tolerance, cores, None, False), rng)

    def without(self, fit: Evidence, model: str, dropped: Dropped) -> tuple[float, float]:
        """The log evidence without the likelihood terms of these entries, and its error."""
        observed = fit.stored["observed_data"].data_vars
        masks = {str(n): dropped.get(str(n), np.zeros(a.size, bool)) for n, a in observed.items()}
        if all(mask.all() for mask in masks.values()):
            return 0.0, 0.0
        log_jacobian = 0.0
        if any(mask.any() for mask in masks.values()):
            source = _model_source(fit, model)
            log_jacobian = sum(
                source.observations[name].log_jacobian.ravel()[~mask].sum()
                for name, mask in masks.items()
            )
            candidate = _reduced(source, _kept_terms(fit, model, masks))
            model = f"{model}, on part of its data"
            fit = measure_models({model: candidate}, self.settings, self.rng)[model]
        if not fit.reliable:
            raise EvidenceError(
                f"Model {model!r} has an unreliable evidence: {'; '.join(fit.problems)}. "
                "Reparameterise or simplify it, or leave it out."
            )
        return fit.log_evidence + log_jacobian, fit.mcse


def check_separable(fit: Evidence, model: str, dropped: Dropped) -> None:
    """Dropping a likelihood term integrates its data out only if no other term reads them."""
    snapshot = _model_source(fit, model).model
    for child in (*snapshot.observed, *snapshot.potentials):
        if child.name in dropped and dropped[child.name].all():
            continue
        above = set(ancestors([child])).difference([child])
        read = set(new_data.inputs(snapshot, [child]))
        for rv in (rv for rv in snapshot.observed if rv.name in dropped):
            if rv in above or not read.isdisjoint(ancestors([snapshot.values[rv]])):
                raise EvidenceError(
                    f"Model {model!r}: {child.name!r} depends on the observed {rv.name!r}, so "
                    f"there is no evidence without {rv.name!r} to compare with. Use leave-one-out "
                    "scores instead."
                )


def _model_source(fit: Evidence, model: str) -> ModelSource:
    source = source_of(fit, model, "refitting")
    if not isinstance(source, ModelSource):
        raise ValueError(f"Model {model!r} is not a PyMC or Bambi model, so it cannot be refitted.")
    return source


def _kept_terms(fit: Evidence, model: str, masks: Dropped) -> dict[str, np.ndarray]:
    terms = _model_source(fit, model).log_likelihood(fit.take(np.zeros(1, int)))
    kept = {}
    for name, mask in masks.items():
        count = terms[name].size
        if mask.all() or not mask.any():
            kept[name] = np.arange(0 if mask.all() else count)
            continue
        if mask.size % count or np.ptp(mask.reshape(count, -1).astype(int), axis=1).any():
            raise EvidenceError(
                f"Model {model!r} scores the entries of {name!r} jointly, so it has no evidence "
                "for some of them alone. Give each row a likelihood term of its own."
            )
        kept[name] = np.flatnonzero(~mask[:: mask.size // count])
    return kept


def _reduced(source: ModelSource, kept: Mapping[str, np.ndarray]) -> Candidate:
    """The same prior, with the kept terms of the likelihood as Potentials."""
    model, roles = source.model, dict(source.declared.potentials)
    inputs, graphs = pointwise_graphs(model)
    given = {inputs[rv]: rv for rv in model.free}
    given |= {inputs[rv]: model.values[rv] for rv in model.observed}
    logs = {rv.name: graph_replace(graphs[rv], given, strict=False) for rv in model.observed}
    logs |= {p.name: p for p in model.potentials if p.name in kept}
    potentials = [p for p in model.potentials if p.name not in kept]
    for name, log in logs.items():
        if len(kept[name]):
            # A variable of pymc.dims holds its tensor in `values`.
            term = getattr(log, "values", log).ravel()[kept[name]]
            term.name, roles[name] = name, "likelihood"
            potentials.append(term)
    bare = replace(model, observed=(), potentials=tuple(potentials), deterministics=(), bambi=None)
    return Candidate(bare, Declarations(roles))
