"""The package's exceptions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pymc_bma.core.evidence import Evidence


class EvidenceError(ValueError):
    """No evidence exists, none can be vouched for, or the models cannot be compared.

    Attributes
    ----------
    fits
        The models that had finished, by name. `fit` takes them in place of their models.
    """

    def __init__(self, message: str, fits: Mapping[str, "Evidence"] | None = None) -> None:
        super().__init__(message)
        self.fits = dict(fits or {})


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`. `fits` holds the models that had finished, as in `EvidenceError`."""

    def __init__(self, fits: Mapping[str, "Evidence"]) -> None:
        super().__init__(f"The finished fits {list(fits)} are in this exception's `fits`.")
        self.fits = dict(fits)
