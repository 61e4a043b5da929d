"""What a user asks of `predict` or `forecast`, as one value that every result passes on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

type NewGroups = Literal["draw", "typical"] | None
type Coords = Mapping[str, Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of `Result.predict`. A forecast is a prediction that has `steps`."""

    data: Any
    coords: Coords = field(default_factory=dict)
    var_names: Sequence[str] | None = None
    new_groups: NewGroups = None
    same_rows: bool = False
    joint: bool = False
    steps: int | None = None

    @property
    def for_models(self) -> dict[str, Any]:
        """The options that each model has to follow, where they are not at their defaults."""
        given = {"new_groups": self.new_groups, "same_rows": self.same_rows, "steps": self.steps}
        return {name: value for name, value in given.items() if value not in (None, False)}
