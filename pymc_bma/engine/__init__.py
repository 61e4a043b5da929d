"""Samplers that estimate the evidence, on plain arrays.

`estimate_evidence` starts from the prior and assumes nothing. `estimate_near` starts from a normal
approximation, for a posterior with one mode. `estimate_from` starts from draws of a similar
density.
"""

from pymc_bma.engine.estimate import estimate_evidence, estimate_from, estimate_near
from pymc_bma.engine.record import Estimate, with_usable_error
from pymc_bma.engine.region import PATIENCE
from pymc_bma.engine.smc.support import NoSupport
from pymc_bma.engine.target import Intervals, Level, Marginal, Target

__all__ = [
    "PATIENCE",
    "Estimate",
    "Intervals",
    "Level",
    "Marginal",
    "NoSupport",
    "Target",
    "estimate_evidence",
    "estimate_from",
    "estimate_near",
    "with_usable_error",
]
