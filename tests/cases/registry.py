"""Collects cases that are written as the body of a `with pm.Model()` block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm
from scipy import special

from tests.cases.reference import Case


@dataclass(frozen=True)
class Variant(Case):
    """`options` are the declarations to pass to `sample_evidence`."""

    options: Mapping[str, Any] = field(default_factory=dict)


def solved_in(cases: dict[str, Callable[[], Variant]], **options):
    """For a function that fills a model and returns its exact log evidence."""

    def register(fill):
        def build():
            with pm.Model() as model:
                truth = float(fill())
            return Variant(model, lambda: truth, options=options)

        cases[fill.__name__] = build
        return fill

    return register


def refused_in(cases: dict[str, Callable[[], tuple]], name: str, **options):
    """For a function that fills a model whose refusal must mention `name`."""

    def register(fill):
        def build():
            with pm.Model() as model:
                fill()
            return (model, name, options) if options else (model, name)

        cases[fill.__name__] = build
        return fill

    return register


def on_grid(log_density, low, high, points=20_000):
    """The log of an integral by the midpoint rule. The integrand gets a column of points."""
    width = (high - low) / points
    logs = log_density(low + width * (np.arange(points)[:, None] + 0.5))
    return special.logsumexp(logs) + np.log(width)


def summed(logs):
    """The joint log density of each row, as a column."""
    return logs.sum(axis=-1, keepdims=True)
