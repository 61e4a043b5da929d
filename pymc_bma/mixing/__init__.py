"""For when no model is true: a check, and weights by score, observable, domain or input."""

from pymc_bma.loading import READERS
from pymc_bma.mixing.check import AveragingCheck, check_averaging
from pymc_bma.mixing.domains import DomainAverage, fit_domains, read_domains
from pymc_bma.mixing.hierarchical import (
    HierarchicalStacking,
    hierarchical_stacking,
    read_hierarchical,
)
from pymc_bma.mixing.observables import (
    average_by_observable,
    observable_summary,
    observable_weights,
)
from pymc_bma.mixing.precision import PrecisionMixing, precision_mixing, read_precision
from pymc_bma.mixing.stacking import loo_score, stacking_weights

READERS.update(
    DomainAverage=read_domains,
    HierarchicalStacking=read_hierarchical,
    PrecisionMixing=read_precision,
)

__all__ = [
    "AveragingCheck",
    "DomainAverage",
    "HierarchicalStacking",
    "PrecisionMixing",
    "average_by_observable",
    "check_averaging",
    "fit_domains",
    "hierarchical_stacking",
    "loo_score",
    "observable_summary",
    "observable_weights",
    "precision_mixing",
    "stacking_weights",
]
