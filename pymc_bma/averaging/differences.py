"""Compare two sets of observations, and say in words how they differ."""

from collections.abc import Callable

import numpy as np

# Generous for float32 values that have been through a transform and its inverse.
ROUND_OFF = 1e-5

TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "log": np.log,
    "log1p": np.log1p,
    "log10": np.log10,
    "sqrt": np.sqrt,
}


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are equal but for round-off, whatever their units."""
    if a.shape != b.shape:
        return False
    kinds = {a.dtype.kind, b.dtype.kind}
    if np.array_equal(a, b):
        return True
    if "f" not in kinds or not kinds <= set("fiub"):
        return False
    a, b = a.astype(float), b.astype(float)
    finite = np.isfinite(a)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return False
    a, b = a[finite], b[finite]
    if not a.size:
        return True
    tolerance = ROUND_OFF * (np.abs(a) + np.median(np.abs(a)) / 10)
    # On data far from zero, such as dates, a relative tolerance would hide real differences.
    return bool((np.abs(a - b) <= np.minimum(tolerance, np.ptp(a) / 1000 or np.inf)).all())


def describe_values(a: np.ndarray, b: np.ndarray, first: str, second: str) -> str:
    """How the observations of two models differ, and the remedy."""
    a, b = a.ravel().astype(float), b.ravel().astype(float)
    if a.size != b.size:
        return (
            f"have other rows, {a.size} values against {b.size}. Fit every model to the same "
            "rows: drop incomplete rows from all of them, and aggregate counts in all or none."
        )
    if same_values(np.sort(a), np.sort(b)):
        return (
            "hold the same values in another order. Sort the rows alike, or label them with "
            "`coords` in both models so that they can be aligned."
        )
    for original, changed, model in ((a, b, second), (b, a, first)):
        for name, transform in TRANSFORMS.items():
            with np.errstate(all="ignore"):
                candidate = transform(original)
            if same_values(candidate, changed):
                return (
                    f"are y and {name} y, with the transform in {model!r}. Declare it with "
                    f"`fit(..., transformed={{{model!r}: {name!r}}})`, or write that "
                    "likelihood for y itself."
                )
    differing = np.flatnonzero(~np.isclose(a, b, rtol=ROUND_OFF, atol=0))
    for clipped, full, model in ((b, a, second), (a, b, first)):
        if np.ptp(clipped) and same_values(full.clip(clipped.min(), clipped.max()), clipped):
            return (
                f"differ only in extreme values, as if censored in {model!r}. Fit every model "
                "to the same rows, with the same censoring."
            )
    steps = np.diff(b[np.argsort(a)])
    if a.size > 2 and np.ptp(b) and ((steps >= 0).all() or (steps <= 0).all()):
        return (
            "look like a response and a transform of it, such as a change of units. Declare the "
            "transform with `fit(..., transformed=...)`, or write both likelihoods on one scale."
        )
    at = differing[0] if differing.size else np.argmax(np.abs(a - b))
    return (
        f"have other values, such as {a[at]} against {b[at]} at position {at}. "
        "Fit every model to the same rows."
    )


def describe_measures(a: np.ndarray, b: np.ndarray, first: str, second: str) -> str:
    """How two models' `point_mass` flags differ, and the remedy."""
    for counts, density, one, other in ((a, b, first, second), (b, a, second, first)):
        if counts.all() and not density.any():
            return (
                f"{one!r} gives the probability of discrete counts and {other!r} a continuous "
                "density. Use discrete likelihoods in all models or in none."
            )
    return (
        f"{first!r} scores {np.count_nonzero(a)} values by a probability and {second!r} "
        f"{np.count_nonzero(b)}, and the rest by a density, as happens with censoring or a "
        "hurdle. Use the same censored or hurdle points in every model. An entry that follows "
        "from the others, as the last of a Dirichlet or ZeroSumNormal does, counts as a "
        "probability: densities on spaces of different dimension cannot be compared."
    )
