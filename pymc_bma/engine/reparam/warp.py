"""A fitted bijector that straightens funnels, bends and skew: a small autoregressive flow.

Each coordinate has a location and a log scale that are regressed on a few conditioning coordinates.
Those come earlier in a fixed order, so the Jacobian is triangular (Papamakarios, Pavlakou and
Murray 2017). What remains goes through a sinh-arcsinh map (Jones and Pewsey 2009).
"""

from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np
from scipy import special

from pymc_bma.engine.mixture import few_valued
from pymc_bma.engine.moments import robust_scale
from pymc_bma.engine.reparam.bijector import Pullback
from pymc_bma.engine.settings import Warping
from pymc_bma.engine.target import Target

_QUANTILES = np.array(Warping.QUANTILES)


@dataclass(frozen=True)
class Warp:
    """`x = centre + unit * h`, with `h = location(h) + exp(log_scale(h)) * bend(u)`.

    Arrays of coefficients have shape (1 + 2 * conditioners, dim): for a constant, each
    conditioner, and a curved function of each. Integers may condition, but are never changed.
    """

    centre: np.ndarray
    unit: np.ndarray
    conditioners: np.ndarray
    rounded: np.ndarray  # for each conditioner, whether it is an integer
    location: np.ndarray
    log_scale: np.ndarray
    bent: np.ndarray
    bends: np.ndarray  # (4, bent): shift, stretch, skew and tail

    @cached_property
    def _conditioned(self) -> list[int]:
        """The conditioners, by rank, that themselves depend on earlier ones."""
        moved = (self.location[1:] != 0).any(axis=0) | (self.log_scale[1:] != 0).any(axis=0)
        return np.flatnonzero(moved[self.conditioners]).tolist()

    def _features(self, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _features(h[:, self.conditioners], self.rounded)

    def forward(self, x: np.ndarray) -> np.ndarray:
        h = (x - self.centre) / self.unit
        for_location, for_scale = self._features(h)
        u = (h - for_location @ self.location) * np.exp(-for_scale @ self.log_scale)
        shift, stretch, skew, tail = self.bends
        u[:, self.bent] = np.sinh(np.arcsinh((u[:, self.bent] - shift) / stretch) / tail - skew)
        return u

    def inverse(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        """The points, the log Jacobian, and what carries a gradient back to `u`."""
        shift, stretch, skew, tail = self.bends
        straight = u[:, self.bent]
        angle, hypotenuse = (np.arcsinh(straight) + skew) * tail, 1 + straight**2
        speed = stretch * tail * np.cosh(angle) / np.sqrt(hypotenuse)
        r = u.copy()
        r[:, self.bent] = shift + stretch * np.sinh(angle)

        given = (
            self.location[0, self.conditioners]
            + np.exp(self.log_scale[0, self.conditioners]) * r[:, self.conditioners]
        )
        for rank in self._conditioned:
            column = self.conditioners[rank]
            for_location, for_scale = _features(given, self.rounded)
            scale = np.exp(for_scale @ self.log_scale[:, column])
            given[:, rank] = for_location @ self.location[:, column] + scale * r[:, column]
        for_location, for_scale = _features(given, self.rounded)
        log_scales = for_scale @ self.log_scale
        scales = np.exp(log_scales)
        r *= scales
        x = self.centre + self.unit * (for_location @ self.location + r)
        log_jacobian = log_scales.sum(axis=1) + np.log(speed).sum(axis=1) + np.log(self.unit).sum()

        def pullback(gradient: np.ndarray) -> np.ndarray:
            g, count = gradient * self.unit, len(self.conditioners)
            hinge = given / np.sqrt(1 + given**2)

            def onto_conditioners(g: np.ndarray, ones: float, columns: slice) -> np.ndarray:
                a = g @ self.location[1:, columns].T
                b = (g * r[:, columns] + ones) @ self.log_scale[1:, columns].T
                return a[:, :count] + 2 * given * a[:, count:] + b[:, :count] + hinge * b[:, count:]

            extra = onto_conditioners(g, 1.0, slice(None))
            for rank in reversed(self._conditioned):
                column = self.conditioners[rank]
                extra += onto_conditioners(extra[:, rank, None], 0.0, slice(column, column + 1))
            g[:, self.conditioners] += extra
            g *= scales
            own = tail * np.tanh(angle) / np.sqrt(hypotenuse) - straight / hypotenuse
            g[:, self.bent] = g[:, self.bent] * speed + own
            return g

        return x, log_jacobian, pullback


def _features(given: np.ndarray, rounded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A log scale may only grow linearly, or it would overflow in the tails."""
    if rounded.any():
        given = np.where(rounded, np.rint(given), given)
    ones, squares = np.ones((len(given), 1)), given**2
    return np.hstack([ones, given, squares]), np.hstack([ones, given, np.sqrt(1 + squares)])


def fit_warp(x: np.ndarray, target: Target) -> Warp:
    x = x[:: 1 + len(x) // Warping.POINTS]
    centre, unit = robust_scale(x)
    centre[target.discrete], unit[target.discrete] = 0, 1
    indicators = few_valued(x, target.discrete)[: Warping.INDICATORS]
    others = target.conditioners[~np.isin(target.conditioners, target.discrete)][
        : Warping.CONDITIONERS
    ]
    conditioners = np.concatenate([indicators, others])
    rounded = np.arange(len(conditioners)) < len(indicators)
    h = (x - centre) / unit

    rank = np.full(target.dim, len(conditioners))
    rank[conditioners] = np.arange(len(conditioners))
    earlier = np.arange(len(conditioners))[:, None] < rank
    allowed = np.vstack([np.ones(target.dim, bool), earlier, earlier & ~rounded[:, None]])
    allowed[:, target.discrete] = False
    for_location, for_scale = _features(h[:, conditioners], rounded)
    location, log_scale = _regress_both(h, for_location, for_scale, allowed)

    residuals = (h - for_location @ location) * np.exp(-for_scale @ log_scale)
    bends = _fit_bends(residuals)
    used = ((location[1:] != 0) | (log_scale[1:] != 0)).any(axis=1).reshape(2, -1).any(axis=0)
    # A conditioner that sets scales has the tails that are hardest to fill, so they err heavy.
    scaling = conditioners[(log_scale[1:] != 0).any(axis=1).reshape(2, -1).any(axis=0)]
    bends[[1, 3], scaling[:, None]] *= Warping.HEAVIER
    bent = np.setdiff1d(np.flatnonzero((bends[2] != 0) | (bends[3] != 1)), target.discrete)
    rows = np.concatenate([[True], used, used])
    return Warp(
        centre,
        unit,
        conditioners[used],
        rounded[used],
        location[rows],
        log_scale[rows],
        bent,
        bends[:, bent],
    )


def _regress_both(
    h: np.ndarray, for_location: np.ndarray, for_scale: np.ndarray, allowed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Alternate a weighted fit of the location with a robust fit of the log scale."""
    log_scale = np.zeros(allowed.shape)
    for iteration in range(Warping.ALTERNATIONS):
        log_scales = np.clip(for_scale @ log_scale, -150, 150)
        precision = np.exp(-log_scales)
        location = _regress(for_location, h, precision**2 if iteration else None, allowed)
        squares = np.square((h - for_location @ location) * precision)
        if iteration:
            # One scoring step. For normal residuals the term has mean -0.15 and slope 0.47.
            working = log_scales + (0.5 * np.log(squares + 0.2) + 0.15) / 0.47
        else:
            # The log of a standard normal's absolute value has mean -0.635.
            working = 0.5 * np.log(squares + 1e-30) + 0.635
        log_scale = _regress(for_scale, working, None, allowed)
    return location, log_scale


def _regress(
    features: np.ndarray, values: np.ndarray, weights: np.ndarray | None, allowed: np.ndarray
) -> np.ndarray:
    """Least squares for each column, keeping only the coefficients that stand out from noise."""
    count, width = features.shape
    if weights is None:
        gram, weighted = (features.T @ features)[None], values
    else:
        weights = weights / weights.max(axis=0)
        gram = np.stack([weights.T @ (features * f[:, None]) for f in features.T], axis=1)
        weighted = weights * values
    moments, eye = (features.T @ weighted).T, np.eye(width)
    kept = allowed.T
    for threshold in (*Warping.SIGNIFICANCE, None):
        masked = np.where(kept[:, :, None] & kept[:, None], gram * (1 + 1e-10 * eye), eye)
        inverse = np.linalg.inv(masked + 1e-200 * eye)
        coefficients = np.einsum("jab,jb->ja", inverse, moments * kept)
        if threshold:
            misfit = np.square(values - features @ coefficients.T)
            noise = (misfit if weights is None else misfit * weights).sum(axis=0) / count
            variance = noise[:, None] * np.einsum("jaa->ja", inverse)
            kept = kept & ((coefficients**2 > threshold**2 * variance) | (np.arange(width) == 0))
    return coefficients.T


@cache
def _shapes() -> tuple[np.ndarray, np.ndarray]:
    """Skews and tails to choose from, the normal's first, with their quantiles."""
    skews = sorted(np.linspace(*Warping.SKEWS).round(2), key=abs)
    pairs = np.array(list(product(skews, Warping.TAILS)))
    angles = (np.arcsinh(special.ndtri(_QUANTILES)) + pairs[:, :1]) * pairs[:, 1:]
    return pairs, np.sinh(angles)


def _fit_bends(residuals: np.ndarray) -> np.ndarray:
    """Match quantiles, each weighted by its precision under the candidate shape."""
    count = len(residuals)
    seen = np.sort(residuals.T.copy())[:, (_QUANTILES * count).astype(int)].T
    pairs, quantiles = _shapes()
    widths = np.gradient(quantiles, axis=1) / np.gradient(_QUANTILES)
    weights = 1 / (widths**2 * _QUANTILES * (1 - _QUANTILES))
    total = weights.sum(axis=1, keepdims=True)
    centres = (weights * quantiles).sum(axis=1, keepdims=True) / total
    spread = (weights * (quantiles - centres) ** 2).sum(axis=1, keepdims=True)
    means = weights @ seen / total
    stretches = np.maximum((weights * (quantiles - centres)) @ seen / spread, 1e-100)
    misfit = (weights @ seen**2 - total * means**2) / stretches**2 - spread
    misfit[0] -= Warping.NORMAL_BONUS / count
    best, columns = np.nan_to_num(misfit, nan=np.inf).argmin(axis=0), np.arange(seen.shape[1])
    stretch = stretches[best, columns]
    return np.array([means[best, columns] - stretch * centres[best, 0], stretch, *pairs[best].T])
