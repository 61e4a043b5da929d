"""Transforms that stretch every end of a prior's support.

A vague prior can hold most of its mass within rounding error of an end. Only a transform that
stretches that end keeps it.
"""

from typing import Any

from pymc.distributions.transforms import Interval
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable

from pymc_bma.model.compat import default_transform, untruncated

_ENDS = {"log": (0.0, None), "logodds": (0.0, 1.0)}


def stretching(rv: Variable, transform: Any) -> Any:
    """The variable's transform, or one onto the same support that stretches more of its ends."""
    op = rv.owner.op
    if transform is None:
        own = default_transform(op, rv)
        if getattr(own, "name", None) not in (*_ENDS, "interval"):
            return None
        transform = own
    if not isinstance(op, TruncatedRV) or not isinstance(transform, Interval):
        return transform
    whole = untruncated(rv.owner)
    ends = _ENDS.get(getattr(default_transform(op.base_rv_op, whole), "name", ""), (None, None))

    def bounds(*inputs: Variable) -> tuple[Any, ...]:
        stated = transform.args_fn(*inputs)
        return tuple(end if bound is None else bound for bound, end in zip(stated, ends))

    return Interval(bounds_fn=bounds)
