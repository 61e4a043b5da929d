"""A density with some variables integrated out, and the way back to all of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pymc_bma.arrays.program import Program
from pymc_bma.marginalize.enumeration.elimination import Elimination
from pymc_bma.marginalize.enumeration.sums import BlockStates
from pymc_bma.marginalize.integral import Integral, Setting, chunks


@dataclass(frozen=True, eq=False)
class Reduction:
    """The reduced log density is the sum of `integral` and of the terms that need none.

    Attributes
    ----------
    methods
        How each latent variable is integrated out, by its number.
    kept, continuous, summed
        The coordinates of the full vector that are global, integrated, and summed over.
    restore
        From the global and the integral's coordinates to the model's own, the log Jacobian of that
        change, and the table that `states` draws from.
    has_sines
        Whether the density has a sine in it, so that a deep trough may hide a higher mode.
    """

    methods: Mapping[int, str]
    kept: np.ndarray
    continuous: np.ndarray
    summed: np.ndarray
    integral: Integral | None
    states: BlockStates | Elimination | None
    restore: Program
    has_sines: bool

    @property
    def size(self) -> int:
        return len(self.kept) + len(self.continuous) + len(self.summed)

    def using(self, setting: Setting) -> "Reduction":
        """The reduction with its accurate integral.

        The setting has the integral's `rule`, the `points` at which that was chosen, and the
        numbers of the `multimodal` blocks.
        """
        if self.integral is None or self.integral.is_exact:
            return self
        integral = self.integral.covering(setting.get("multimodal", []))
        return replace(self, integral=integral.using(setting["rule"], np.array(setting["points"])))

    def complete(
        self, theta: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Full vectors with conditional draws of the latent variables, and their log density.

        That log density omits the terms of the reduced density that are outside the integral.
        """
        x, logs = np.empty((len(theta), self.size)), np.zeros(len(theta))
        x[:, self.kept], latent = theta, x[:, :0]
        table_size = self.states.table_size if self.states else 0
        with np.errstate(all="ignore"):
            if self.integral:
                latent, integrand = self.integral.draw(theta, rng)
                logs += integrand
            for rows in chunks(len(theta), 1 + 2**21 // (1 + table_size)):
                own, log_jacobian, *tables = self.restore(theta[rows], latent[rows])
                x[rows, self.continuous] = own
                logs[rows] -= log_jacobian
                if self.states:
                    x[rows, self.summed], log_probability = self.states.draw(tables[0], rng)
                    logs[rows] += log_probability
        return x, logs
