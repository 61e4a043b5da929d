"""The arguments of `fit`, checked and put in one form."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from pymc_bma.adapters.declarations import Declarations
from pymc_bma.adapters.snapshot import Snapshot
from pymc_bma.weights.prior import check_names

MOST_DRAWS = 10_000_000
LEAST_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Settings:
    draws: int
    chains: int
    tolerance: float
    cores: int | None
    executor: Executor | None
    progressbar: bool

    def __post_init__(self) -> None:
        counts = {"draws": self.draws, "chains": self.chains}
        for name, count in (
            counts if self.cores is None else {**counts, "cores": self.cores}
        ).items():
            if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")
        if self.draws * self.chains > MOST_DRAWS:
            raise ValueError(
                f"draws * chains is {self.draws * self.chains:,}, and the limit is {MOST_DRAWS:,}. "
                "The evidence's precision is set by tolerance, not by draws."
            )
        if not isinstance(self.tolerance, Real) or not self.tolerance >= LEAST_TOLERANCE:
            raise ValueError(
                f"tolerance must be at least {LEAST_TOLERANCE} nats, not {self.tolerance!r}."
            )
        if self.executor is not None and not isinstance(self.executor, Executor):
            raise TypeError(
                f"executor must be a concurrent.futures.Executor, not {type(self.executor).__name__}. "
                "For Dask, pass client.get_executor()."
            )


def named(models: Any) -> dict[str, Any]:
    """Listed models go by their own names, or else as model_0, model_1 and so on."""
    if isinstance(models, Mapping):
        pairs = list(models.items())
    elif isinstance(models, Iterable) and not isinstance(models, str):
        pairs = [(getattr(m, "name", "") or f"model_{i}", m) for i, m in enumerate(models)]
    else:
        raise TypeError(
            f"models must map names to models, or list them, not be a {type(models).__name__}. "
            "For one model, use sample_evidence or put it in a list."
        )
    if not pairs:
        raise ValueError("There are no models to fit.")
    if odd := [name for name, _ in pairs if not isinstance(name, str) or not name]:
        raise TypeError(f"The names of models must be strings that are not empty, unlike {odd}.")
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"Duplicate model names: {repeated}. Pass a mapping of distinct names.")
    return dict(pairs)


def declarations(
    models: Mapping[str, Snapshot],
    names: Collection[str],
    potentials: Mapping[str, str] | None,
    explains: Mapping[str, Any] | None,
    normalized: str | Collection[str] | None,
    transformed: Mapping[str, Any] | None,
) -> dict[str, Declarations]:
    """Each model's declarations. `names` also has the models that come already fitted."""
    if not isinstance(transformed or {}, Mapping):
        raise TypeError("transformed must map model names to transforms, as in {'name': 'log'}.")
    check_names(list(transformed or {}), list(names), "transformed")
    vouched = [normalized] if isinstance(normalized, str) else list(normalized or ())
    declared = {
        name: Declarations(potentials or {}, explains or {}, vouched, (transformed or {}).get(name))
        for name in models
    }
    if len(models) == len(names):
        for option, given, kind in (
            ("potentials", potentials or {}, "potentials"),
            ("normalized", vouched, "observed"),
        ):
            known = sorted({v.name for model in models.values() for v in getattr(model, kind)})
            if unknown := [name for name in given if name not in known]:
                raise ValueError(
                    f"{option} names {unknown}, which no model has. They have {known}."
                )
    return declared
