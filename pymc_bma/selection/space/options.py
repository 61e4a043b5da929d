"""Check the options that every enumeration or search of a space takes."""

from numbers import Real

from pymc_bma.selection.space.space import Space


def resolve_tolerance(tolerance: float | None, default: float) -> float:
    """The standard error wanted of an inclusion probability."""
    if tolerance is None:
        return default
    if not (isinstance(tolerance, Real) and 0 < tolerance < 1):
        raise ValueError(f"tolerance must lie between 0 and 1, not {tolerance!r}.")
    return float(tolerance)


def enumerates(space: Space, method: str, quick: int, limit: int) -> bool:
    """Whether to visit every model: by default up to `quick` of them, and never past `limit`."""
    if method not in ("auto", "enumerate", "search"):
        raise ValueError(f"method must be 'auto', 'enumerate' or 'search', not {method!r}.")
    if method == "enumerate" and space.count > limit:
        raise ValueError(
            f"There are {space.count:.4g} models, and at most {limit:,} can be enumerated. "
            "Use method='search' or a smaller max_size."
        )
    return method == "enumerate" or (method == "auto" and space.count <= min(quick, limit))
