"""Budgets of counted work. A time limit would make seeded results depend on the machine.

The unit is a rough nanosecond of one core.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from threading import Lock

import numpy as np

from pymc_bma.engine.settings import Work
from pymc_bma.engine.target import Target

_BUDGET = 7e10  # So that a hopeless model with a cheap density says so within two minutes.
_LEAST_EVALUATIONS = 1e6  # A costly density gets this many evaluations, if that is more work.
_LARGEST_RAISE = 100  # The most by which a fine tolerance multiplies the budget.


class Budget:
    """Charges are whole numbers, so their sum does not depend on the order of threads."""

    def __init__(self, total: float) -> None:
        self.total, self.spent, self._lock = total, 0, Lock()

    def charge(self, work: float) -> None:
        with self._lock:
            self.spent += int(work)

    @property
    def left(self) -> float:
        return max(self.total - self.spent, 0.0)


def metered(target: Target, total: float) -> tuple[Target, Budget]:
    """A new budget, and the target with its work charged to that as well as to earlier ones."""
    budget = Budget(total)

    def counted(
        function: Callable[..., Sequence[np.ndarray]], factor: float
    ) -> Callable[..., Sequence[np.ndarray]]:
        def evaluate(x: np.ndarray, *beta: float) -> Sequence[np.ndarray]:
            budget.charge(factor * (len(x) * target.work + target.overhead) + Work.PER_CALL)
            return function(x, *beta)

        return evaluate

    def charge(work: float) -> None:
        budget.charge(work)
        target.charge(work)

    gradient = target.gradient and counted(target.gradient, Work.PER_GRADIENT)
    return replace(target, terms=counted(target.terms, 1), gradient=gradient, charge=charge), budget


def charged_to(target: Target, payer: Target) -> Target:
    """The target, with its work charged to the budgets of another."""

    def terms(x: np.ndarray) -> Sequence[np.ndarray]:
        payer.charge(len(x) * target.work + target.overhead)
        return target.terms(x)

    return replace(target, terms=terms, charge=payer.charge)


def total_budget(target: Target, tolerance: float) -> float:
    """The counted work that one model may use, over all attempts."""
    usual = max(_BUDGET, _LEAST_EVALUATIONS * target.cost) * 4**target.effort
    return usual * np.clip((Work.USUAL_TOLERANCE / tolerance) ** 2, 1, _LARGEST_RAISE)
