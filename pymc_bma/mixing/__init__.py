"""Weights that vary by row: over domains, with the inputs, or by precision."""

from pymc_bma.mixing.domain_average import DomainAverage
from pymc_bma.mixing.domains import fit_domains
from pymc_bma.mixing.hierarchical import HierarchicalStacking, hierarchical_stacking
from pymc_bma.mixing.precision import PrecisionMixing, precision_mixing

__all__ = [
    "DomainAverage",
    "HierarchicalStacking",
    "PrecisionMixing",
    "fit_domains",
    "hierarchical_stacking",
    "precision_mixing",
]
