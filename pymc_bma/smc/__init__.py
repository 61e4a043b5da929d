"""Evidence by sequential Monte Carlo, on plain arrays.

`estimate` explores from the prior and then measures. `estimate_near` measures from a Gaussian
guess, for a posterior that is known to have one mode.
"""

from pymc_bma.smc.engine import Estimate, estimate, estimate_near
from pymc_bma.smc.target import Level, Relabelling, Target
from pymc_bma.smc.tempering import NoSupport

__all__ = ["Estimate", "Level", "NoSupport", "Relabelling", "Target", "estimate", "estimate_near"]
