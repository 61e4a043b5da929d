"""Evidence by sequential Monte Carlo, on plain arrays.

`estimate_evidence` explores from the prior and then measures. `estimate_near` measures from a
Gaussian guess, for a posterior that is known to have one mode.
"""

from pymc_bma.engine.estimate import Estimate, estimate_evidence, estimate_near
from pymc_bma.engine.smc.tempering import NoSupport
from pymc_bma.engine.target import Level, Relabelling, Target

__all__ = [
    "Estimate",
    "Level",
    "NoSupport",
    "Relabelling",
    "Target",
    "estimate_evidence",
    "estimate_near",
]
