"""PyTensor's classes of operations, looked up so that one that has moved costs only speed.

An operation whose class is not found has no translation, and runs by its own `perform`.
"""

from importlib import import_module
from typing import Any


def find(name: str, *modules: str) -> Any:
    """The class from the first module that has it, or else a class of which nothing is one."""
    for module in modules:
        try:
            return getattr(import_module(module), name)
        except (ImportError, AttributeError):
            continue
    return type(name, (), {"is_missing": True})


IfElse = find("IfElse", "pytensor.conditional.op", "pytensor.ifelse")
