"""Weights that vary by row: over domains, with the inputs, or by precision."""

from pymc_bma.loading import READERS
from pymc_bma.mixing.domains import DomainAverage, fit_domains, read_domains
from pymc_bma.mixing.hierarchical import (
    HierarchicalStacking,
    hierarchical_stacking,
    read_hierarchical,
)
from pymc_bma.mixing.precision import PrecisionMixing, precision_mixing, read_precision

READERS.update(
    DomainAverage=read_domains,
    HierarchicalStacking=read_hierarchical,
    PrecisionMixing=read_precision,
)

__all__ = [
    "DomainAverage",
    "HierarchicalStacking",
    "PrecisionMixing",
    "fit_domains",
    "hierarchical_stacking",
    "precision_mixing",
]
