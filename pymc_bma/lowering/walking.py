"""Ways through a PyTensor graph that the translation and the reference share."""

from collections.abc import Container, Sequence
from itertools import zip_longest
from typing import Any

from pytensor.graph import Apply, Constant, Variable, rewrite_graph
from pytensor.tensor.type_other import make_slice

from pymc_bma.lowering.compat import IfElse


def needed_steps(outputs: Sequence[Variable], known: Container[Variable]) -> list[Apply]:
    """The steps from what is known to the outputs, each after those that give its inputs.

    An `ifelse` needs only its condition. Its branches are left to whoever takes that step.
    """
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack = [(v.owner, False) for v in reversed(outputs) if v.owner and v not in known]
    while stack:
        step, is_ready = stack.pop()
        if is_ready:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            stack.append((step, True))
            inputs = step.inputs[:1] if isinstance(step.op, IfElse) else step.inputs
            stack += [(v.owner, False) for v in reversed(inputs) if v.owner and v not in known]
    return order


def branches(step: Apply) -> tuple[Sequence[Variable], Sequence[Variable]]:
    """What an `ifelse` gives if its condition holds, and what if not."""
    count = len(step.outputs)
    return step.inputs[1 : 1 + count], step.inputs[1 + count :]


def detached(step: Apply, inputs: Sequence[Variable]) -> Apply:
    """The same operation on other inputs. Steps of inner graphs cannot clone themselves."""
    return Apply(step.op, inputs, [output.type() for output in step.outputs])


def without_dims(step: Apply, args: Sequence[Any] = ()) -> tuple[list[Variable], list[Variable]]:
    """One operation of `pymc.dims` as a graph of plain tensors: new inputs, and the outputs."""
    fresh = [v if isinstance(v, Constant) else v.type() for v in step.inputs]
    # How an index is lowered depends on its slices.
    inputs = [
        make_slice(arg) if isinstance(arg, slice) else v for v, arg in zip_longest(fresh, args)
    ]
    outputs = detached(step, inputs).outputs
    return fresh, rewrite_graph(outputs, include=("lower_xtensor",), clone=False)
