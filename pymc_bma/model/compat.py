"""What reading a model assumes of PyMC, pymc-extras and Bambi beyond their public interfaces.

Here are the private names, the matches on names of classes and positions of arguments, and the
differences between versions. A test fails if one of them changes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.distributions import multivariate
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.mixture import _HurdleRV as HurdleRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV as LKJCholeskyCovRV
from pymc.distributions.transforms import _default_transform as default_transform
from pytensor.graph import Apply, Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_bma.lowering.compat import find, truncated_parts

__all__ = ["HurdleRV", "LKJCholeskyCovRV", "default_transform"]

# PyMC 6.3 has neither of these. There, a censored variable with dims is a plain clip.
_DimCensoredRV = find("DimCensoredRV", "pymc.dims.distributions.censored")
_DimSymbolicRV = find("DimSymbolicRandomVariable", "pymc.dims.distributions.core")

RANDOM = (RandomVariable, SymbolicRandomVariable, _DimSymbolicRV)

HAS_FAULTY_LKJ = tuple(map(int, pm.__version__.split(".")[:2])) < (6, 5)
"""PyMC 6.3 gives the LKJ constant the wrong sign, and leaves a Jacobian out of `LKJCorr`."""

_NORMALISED = (
    "pymc.distributions.",
    "pymc.dims.distributions.",
    "pytensor.tensor.random.basic",
    "pymc_extras.distributions.timeseries",
    "pymc_extras.statespace.",
)

_CONSTRAINTS = {
    "DirichletRV": "simplex",
    "StickBreakingWeightsRV": "simplex",
    "ZeroSumNormalRV": "zero sum",
    "WishartRV": "symmetric",
    "LKJCorrRV": "unit rows",
}


def is_hand_written(step: Apply) -> bool:
    """Whether the density is the user's code, rather than a library's or derived by PyMC."""
    op = step.op
    if isinstance(op, CustomSymbolicDistRV) or "Custom" in type(op).__mro__[1].__name__:
        return not is_derived(step)
    is_foreign = isinstance(op, RANDOM) and not type(op).__module__.startswith(_NORMALISED)
    return isinstance(op, CustomDistRV) or is_foreign


def is_derived(step: Apply) -> bool:
    """Whether PyMC works the density out from the operations inside the step."""
    return getattr(step.op, "inline_logprob", False)


def is_censored(step: Apply) -> bool:
    is_clip = isinstance(getattr(step.op, "scalar_op", None), ps.Clip)
    return is_clip or isinstance(step.op, CensoredRV | _DimCensoredRV)


def is_approximated(step: Apply) -> bool:
    """Whether pymc-extras integrates a variable out by Laplace's method."""
    return type(step.op).__name__ == "MarginalLaplaceRV"


def constraint_of(step: Apply) -> str | None:
    """What ties the entries of a distribution's values together, so that they have no volume."""
    return _CONSTRAINTS.get(type(step.op).__name__)


def censored_parts(step: Apply) -> tuple[Variable, Sequence[Variable]]:
    """The variable before censoring, and the two bounds."""
    return step.inputs[0], step.inputs[1:3]


def untruncated(step: Apply) -> Variable:
    return step.op.base_rv_op.make_node(*truncated_parts(step.inputs)[0]).default_output()


def lkj_scales(step: Apply) -> Variable:
    """The `sd_dist` of an `LKJCholeskyCov`."""
    return step.inputs[-1]


def same_kind(transform: Any, other: Any) -> bool:
    """A transform of `pymc.dims` has the class name of its plain counterpart."""
    return type(transform).__name__ == type(other).__name__


def lkj_correction(rv: Variable, value: Variable) -> Variable | None:
    """What must be added to a faulty LKJ log density for it to be that of the variable's draws."""
    step = rv.owner
    is_factor = isinstance(step.op, LKJCholeskyCovRV)
    if not HAS_FAULTY_LKJ or not (is_factor or constraint_of(step) == "unit rows"):
        return None
    n, eta = step.inputs[-3:-1] if is_factor else step.inputs[-2:]
    n = int(pt.get_underlying_scalar_constant_value(n))
    k = np.arange(1, n)
    constant = (n - 1) * pt.gammaln(eta + (n - 1) / 2) - k.sum() * np.log(np.pi) / 2
    constant -= pt.gammaln(eta[..., None] + (n - 1 - k) / 2).sum(axis=-1)
    if is_factor:
        return constant - multivariate._lkj_normalizing_constant(eta, n)
    logs = pt.log(pt.diagonal(value, axis1=-2, axis2=-1))
    powers = 2 * eta[..., None] - 2 + np.arange(n)[::-1]
    return constant + (powers * logs).sum(axis=-1) - pm.LKJCorr.logp(value, n, eta)


def namespaces(environment: Any) -> list[Any]:
    """The mappings in which a formula looks names up."""
    return environment._namespaces
