"""Mixtures of Student-t distributions, with categorical tables for integers of few values.

They are fitted by a few steps of EM (Peel and McLachlan 2000) from the seeds of k-means++ (Arthur
and Vassilvitskii 2007), with correlations shrunk as by Schäfer and Strimmer (2005).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from pymc_bma.engine.moments import robust_scale, safe_cholesky

_LEVELS = 12  # An integer with more values is treated as continuous.
_PSEUDO_COUNTS = (0.5, 0.02)  # Added to a table, for a value that was seen and one that was not.
# The degrees of freedom to choose from.
_FREEDOMS = (500.0, 150.0, 60.0, 30.0, 15.0, 8.0, 5.0, 3.0)
_TILE_FREEDOM = 4  # Several components get at most this plus 2 * dim degrees of freedom.
_TAIL_BONUS = 0.01  # Added to a fit's score for each factor of e fewer degrees of freedom.
_EM_STEPS = 6  # Further steps of EM gain less than another component does.
_EM_FREEDOM = 10.0  # The degrees of freedom during those steps.
_OUTLIER = 8  # Beyond this many sds, a point counts less.
_LEAST_POINTS = 4  # A component with fewer points is dropped.
_SPIKE = 1e-18  # A component with less than this share of the total variance has collapsed.
_BLUNTED = 1e-4  # The share of the total variance that a collapsed component is given.
_AMPLE = 10  # With this many points per dimension, a small eigenvalue is not due to noise.
_BLOCK_ENTRIES = 2**16  # Points times components that fit in the cache.


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """`logsumexp` over the first axis, without SciPy's overhead."""
    top = np.maximum(values.max(axis=0), -1e300)
    return np.log(np.exp(values - top).sum(axis=0)) + top


def few_valued(x: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    return discrete[np.ptp(x[:, discrete], axis=0) <= _LEVELS]


@dataclass(frozen=True)
class Mixture:
    """A normalised mixture of k components, over s Student-t and t categorical coordinates."""

    log_weights: np.ndarray  # (k,)
    means: np.ndarray  # (k, s)
    roots: np.ndarray  # (k, s, s), square roots of the scale matrices
    freedom: float
    smooth: np.ndarray  # (s,)
    tabled: np.ndarray  # (t,)
    lowest: np.ndarray  # (t,), the value of each table's first level
    log_tables: np.ndarray  # (k, t, levels)

    @classmethod
    def of(cls, means: np.ndarray, roots: np.ndarray, freedom: float) -> "Mixture":
        """Equally weighted components, with no tables."""
        (count, dim), none = means.shape, np.zeros(0, int)
        weights, tables = np.full(count, -np.log(count)), np.zeros((count, 0, 1))
        return cls(weights, means, roots, freedom, np.arange(dim), none, none, tables)

    @property
    def components(self) -> int:
        return len(self.means)

    @cached_property
    def _whitening(self) -> tuple[np.ndarray, np.ndarray]:
        """All components' inverse roots as one matrix, and their means under it."""
        inverses = np.linalg.inv(self.roots)
        offsets = inverses @ (self.means - self.means[0])[..., None]
        return inverses.reshape(self.means.size, -1), offsets.reshape(-1, 1)

    @cached_property
    def _log_scales(self) -> np.ndarray:
        return self.log_weights - np.linalg.slogdet(self.roots)[1]

    def distances(self, x: np.ndarray) -> np.ndarray:
        """Squared Mahalanobis distances, of shape (k, n)."""
        if not len(self.smooth):
            return np.zeros((len(self.means), len(x)))
        inverses, offsets = self._whitening
        z = inverses @ ((x[:, self.smooth] if len(self.tabled) else x) - self.means[0]).T
        if len(self.means) > 1:
            z -= offsets
        z = z.reshape(*self.means.shape, len(x))
        return np.einsum("ksn,ksn->kn", z, z)

    def _radial(self, distances: np.ndarray, freedom: float) -> np.ndarray:
        dim = len(self.smooth)
        normaliser = special.gammaln((freedom + dim) / 2) - special.gammaln(freedom / 2)
        normaliser -= dim / 2 * np.log(freedom * np.pi)
        return normaliser - (freedom + dim) / 2 * np.log1p(distances / freedom)

    def log_components(self, x: np.ndarray, distances: np.ndarray | None = None) -> np.ndarray:
        """Each component's weighted log density, of shape (k, n)."""
        distances = self.distances(x) if distances is None else distances
        logs = self._log_scales[:, None] + self._radial(distances, self.freedom)
        if len(self.tabled):
            levels = np.rint(x[:, self.tabled]) - self.lowest
            inside = (levels >= 0) & (levels < self.log_tables.shape[-1])
            index = np.where(inside, levels, 0).astype(int)
            logs += self.log_tables[:, np.arange(len(self.tabled)), index].sum(axis=-1)
            logs[:, ~inside.all(axis=1)] = -np.inf
        return logs

    def log_density(self, x: np.ndarray) -> np.ndarray:
        # With hundreds of components, all the points at once would not fit in the cache.
        if (blocks := len(x) * len(self.means) // _BLOCK_ENTRIES) > 1:
            return np.concatenate([self.log_density(part) for part in np.array_split(x, blocks)])
        logs = self.log_components(x)
        return logs[0] if len(logs) == 1 else log_sum_exp(logs)

    def shares(self, x: np.ndarray, distances: np.ndarray | None = None) -> np.ndarray:
        logs = self.log_components(x, distances)
        return np.nan_to_num(np.exp(logs - log_sum_exp(logs)))

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        z = rng.standard_normal((count, len(self.smooth)))
        z *= np.sqrt(self.freedom / rng.chisquare(self.freedom, count))[:, None]
        labels = np.cumsum(np.exp(self.log_weights))[:-1].searchsorted(rng.random(count))
        for label in np.bincount(labels).nonzero()[0]:
            rows = labels == label if len(self.means) > 1 else slice(None)
            z[rows] = z[rows] @ self.roots[label].T + self.means[label]
        if not len(self.tabled):
            return z
        x = np.empty((count, len(self.smooth) + len(self.tabled)))
        below = np.exp(self.log_tables).cumsum(axis=-1)[labels, :, :-1]
        levels = (rng.random((count, len(self.tabled), 1)) > below).sum(axis=-1)
        x[:, self.smooth] = z
        x[:, self.tabled] = self.lowest + levels + rng.uniform(-0.5, 0.5, levels.shape)
        return x

    def roots_of(self, columns: np.ndarray) -> np.ndarray:
        """Square roots of the components' scale matrices for some of the smooth columns."""
        if len(columns) == len(self.smooth):
            return self.roots
        roots = self.roots[:, np.searchsorted(self.smooth, columns)]
        return safe_cholesky(roots @ roots.mT)

    def with_tails_of(self, x: np.ndarray) -> "Mixture":
        """The mixture with the degrees of freedom and overall scale that fit the points best."""
        if not len(self.smooth):
            return self
        distances = self.distances(x)
        distances = distances[self.log_components(x, distances).argmax(axis=0), np.arange(len(x))]
        dim, scale, candidates = len(self.smooth), max(np.median(distances), 1e-9), []
        scale /= dim
        # When several components cover one shape, each sees a piece with light tails. They get
        # heavy ones all the same, to reach past the shape's ends.
        most = np.inf if len(self.means) == 1 else _TILE_FREEDOM + 2 * dim
        for freedom in (freedom for freedom in _FREEDOMS if freedom <= most):
            for _ in range(3):
                weight = (freedom + dim) / (freedom + distances / scale)
                scale = (weight @ distances) / (weight.sum() * dim) + 1e-30
            fit = self._radial(distances / scale, freedom).mean() - dim / 2 * np.log(scale)
            # A small bonus for heavy tails: they cost little, and light ones hide mass.
            candidates.append((fit - _TAIL_BONUS * np.log(freedom), freedom, scale))
        _, freedom, scale = max(candidates)
        return replace(self, freedom=freedom, roots=self.roots * np.sqrt(scale))


def fit_mixture(
    x: np.ndarray, discrete: np.ndarray, components: int, rng: np.random.Generator
) -> Mixture:
    shares = _seeded_clusters(x, components, rng) if components > 1 else np.ones((1, len(x)))
    return refine_mixture(x, discrete, shares)


def refine_mixture(x: np.ndarray, discrete: np.ndarray, shares: np.ndarray) -> Mixture:
    """A few steps of EM from memberships of shape (k, n). Tiny components are dropped."""
    tabled = few_valued(x, discrete)
    smooth = np.setdiff1d(np.arange(x.shape[1]), tabled)
    robust_weights = np.ones(shares.shape)
    if len(shares) == 1:
        middle, scale = robust_scale(x[:, smooth])
        extremes = np.abs((x[:, smooth] - middle) / scale).max(axis=1, initial=0)
        robust_weights /= np.maximum(extremes / _OUTLIER, 1) ** 2
    for remaining in reversed(range(_EM_STEPS if len(shares) > 1 else 1)):
        sizes = shares.sum(axis=1)
        kept = sizes >= min(_LEAST_POINTS, sizes.max())
        mixture = _maximised(x, smooth, tabled, shares[kept], robust_weights[kept])
        if remaining:
            distances = mixture.distances(x)
            shares = mixture.shares(x, distances)
            robust_weights = (mixture.freedom + len(smooth)) / (mixture.freedom + distances)
    return mixture.with_tails_of(x)


def _seeded_clusters(x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Memberships of shape (count, n), from the seeding of k-means++."""
    z = np.clip((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300), -_OUTLIER, _OUTLIER)
    distances = np.empty((count, len(x)))
    nearest = np.ones(len(x))
    for index in range(count):
        chosen = np.cumsum(nearest)[:-1].searchsorted(rng.random() * nearest.sum())
        distances[index] = np.square(z - z[chosen]).sum(axis=1)
        nearest = np.minimum(nearest, distances[index]) if index else distances[0]
    return (distances.argmin(axis=0) == np.arange(count)[:, None]).astype(float)


def _maximised(
    x: np.ndarray,
    smooth: np.ndarray,
    tabled: np.ndarray,
    shares: np.ndarray,
    robust_weights: np.ndarray,
) -> Mixture:
    sizes, weights, values = shares.sum(axis=1), shares * robust_weights, x[:, smooth]
    weights /= weights.sum(axis=1, keepdims=True)
    means = weights @ values
    rows = (np.ascontiguousarray(values.T) - means[..., None]) * np.sqrt(weights)[:, None]
    covariances = _shrunk(rows @ rows.mT, sizes)
    if len(sizes) > 1:
        # A component fitted to copies of one point would be so narrow that rounding would spoil the
        # density of its own draws.
        variances, whole = np.einsum("kii->ki", covariances), robust_scale(values)[1] ** 2
        variances += np.where(variances < _SPIKE * whole, _BLUNTED * whole, 0)
    roots = safe_cholesky(covariances)
    # One spare level on each side, in case the points missed a rare value.
    lowest = np.rint(x[:, tabled]).min(axis=0) - 1
    levels = np.rint(x[:, tabled]) - lowest
    members = levels[..., None] == np.arange(levels.max(initial=0) + 2)
    counts = np.tensordot(shares, members, 1) + np.where(members.any(axis=0), *_PSEUDO_COUNTS)
    log_tables = np.log(counts / counts.sum(axis=-1, keepdims=True))
    log_weights = np.log(sizes / sizes.sum())
    return Mixture(log_weights, means, roots, _EM_FREEDOM, smooth, tabled, lowest, log_tables)


def _shrunk(covariances: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Correlations shrink towards zero by the share of them that looks like noise."""
    dim = covariances.shape[-1]
    if dim < 2:
        return covariances + 1e-200
    variances = np.einsum("kii->ki", covariances) + 1e-200
    correlations = covariances / np.sqrt(variances[:, None]) / np.sqrt(variances[..., None])
    squares = np.minimum(correlations**2, 1)
    noise = ((1 - squares) ** 2).sum(axis=(1, 2)) / sizes
    shrinkage = noise / np.maximum(squares.sum(axis=(1, 2)) - dim, noise + 1e-300)
    # With many points a small eigenvalue is real, so shrinkage must not inflate it.
    if (ample := sizes > _AMPLE * dim).any():
        thinnest = np.linalg.eigvalsh(np.nan_to_num(correlations[ample]))[:, 0]
        shrinkage[ample] *= np.clip(3 * thinnest, 0, 1)
    shrunk = covariances * (1 - shrinkage[:, None, None])
    np.einsum("kii->ki", shrunk)[:] = variances
    return shrunk
