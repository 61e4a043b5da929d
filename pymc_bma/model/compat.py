"""Every private name of PyMC or Bambi that the package uses. A test fails if one moves."""

from typing import Any

from pymc.distributions.mixture import _HurdleRV as HurdleRV
from pymc.distributions.multivariate import _LKJCholeskyCovRV as LKJCholeskyCovRV
from pymc.distributions.transforms import _default_transform as default_transform

__all__ = ["HurdleRV", "LKJCholeskyCovRV", "default_transform", "namespaces"]


def namespaces(environment: Any) -> list[Any]:
    """The mappings in which a formula looks names up."""
    return environment._namespaces
