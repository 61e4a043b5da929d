"""Everything that reads a PyMC model: its checks, its densities and its predictions."""

from pymc_bma.adapters.attaching import attach

__all__ = ["attach"]
