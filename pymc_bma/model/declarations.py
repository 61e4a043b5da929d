"""What a user says about a model that cannot be read from it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt

from pymc_bma.arrays.expr import placeholder
from pymc_bma.arrays.program import Program
from pymc_bma.core.errors import EvidenceError
from pymc_bma.lowering.graph import Lowering

type Scale = str | Callable[[Any], Any]
"""The name of the transform that was applied to the response, or a function that undoes it."""

ROLES = ("prior", "likelihood")

_INVERSES = {
    "log": pt.exp,
    "log10": lambda z: 10.0**z,
    "log2": pt.exp2,
    "log1p": pt.expm1,
    "logit": pt.sigmoid,
}


@dataclass(frozen=True)
class Declarations:
    """See `fit` for each."""

    potentials: Mapping[str, str] = field(default_factory=dict)
    explains: Mapping[str, Any] = field(default_factory=dict)
    normalized: Collection[str] = ()
    transformed: Scale | Mapping[str, Scale] | None = None

    def __post_init__(self) -> None:
        for option in ("potentials", "explains"):
            if not isinstance(getattr(self, option), Mapping):
                raise TypeError(f"{option} must be a mapping whose keys are names of Potentials.")
        for name, role in self.potentials.items():
            if role not in ROLES:
                raise ValueError(f"The role of {name!r} must be one of {ROLES}, not {role!r}.")
        for name in self.explains:
            if self.potentials.get(name) != "likelihood":
                raise ValueError(
                    f"explains names {name!r}, which is not a likelihood in potentials."
                )

    def responses(self, names: Collection[str]) -> dict[str, "Response"]:
        """The declared transform of each of the named observed variables that has one."""
        scales = self.transformed
        if scales is None:
            return {}
        if not isinstance(scales, Mapping):
            if len(names) != 1:
                raise EvidenceError(
                    f"it observes {list(names)}, so say which is transformed: {{name: transform}}."
                )
            scales = dict.fromkeys(names, scales)
        if unknown := [name for name in scales if name not in names]:
            raise EvidenceError(f"transformed names {unknown}, but it observes {list(names)}.")
        return {name: Response.of(scale) for name, scale in scales.items()}


@dataclass(frozen=True)
class Response:
    """The way back from the scale on which a response is modelled to its own."""

    name: str | None
    program: Program

    @classmethod
    def of(cls, scale: Scale) -> "Response":
        if not callable(scale) and scale not in _INVERSES:
            raise ValueError(
                f"A transform must be one of {list(_INVERSES)}, or the function that undoes it, "
                f"not {scale!r}."
            )
        modelled = pt.dscalar()
        original = scale(modelled) if callable(scale) else _INVERSES[scale](modelled)
        if getattr(original, "ndim", None) != 0:
            raise ValueError("The function that undoes a transform must map a number to a number.")
        x = placeholder(np.array(0.0))
        lower = Lowering({modelled: x})
        outputs = [lower(original), lower(pytensor.grad(original, modelled))]
        return cls(None if callable(scale) else scale, Program([x], outputs))

    @property
    def signature(self) -> str:
        """Equal for equal transforms, whether they were given by name or as a function."""
        return " ".join(f"{value:.9g}" for value in self.undo(np.array([0.25, 0.75]))[0])

    def undo(self, modelled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The original values, and their derivative."""
        original, slope = self.program(modelled.ravel())
        return original.reshape(modelled.shape), slope.reshape(modelled.shape)
