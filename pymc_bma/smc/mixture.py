"""Mixtures of Student-t distributions, with tables for integers that take few values."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from pymc_bma.smc.moments import robust_scale, safe_cholesky

_MOST_LEVELS = 12
_FREEDOMS = (3.0, 5.0, 8.0, 15.0, 30.0, 60.0, 150.0, 500.0)


def log_sum_exp(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without SciPy's overhead."""
    top = np.maximum(values.max(axis=0), -1e300)
    return np.log(np.exp(values - top).sum(axis=0)) + top


def few_valued(x: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    return discrete[np.ptp(x[:, discrete], axis=0) <= _MOST_LEVELS]


@dataclass(frozen=True)
class Mixture:
    """A normalised density of k components over s smooth and t tabled coordinates."""

    log_weights: np.ndarray  # (k,)
    means: np.ndarray  # (k, s)
    roots: np.ndarray  # (k, s, s), square roots of the scale matrices
    freedom: float
    smooth: np.ndarray  # (s,)
    tabled: np.ndarray  # (t,)
    lowest: np.ndarray  # (t,), the value of each table's first level
    log_tables: np.ndarray  # (k, t, levels)

    @cached_property
    def _inverses(self) -> np.ndarray:
        return np.linalg.inv(self.roots)

    @cached_property
    def _log_scales(self) -> np.ndarray:
        return self.log_weights - np.linalg.slogdet(self.roots)[1]

    def _distances(self, x: np.ndarray) -> np.ndarray:
        x = x[:, self.smooth] if len(self.tabled) else x
        distances = np.empty((len(self.means), len(x)))
        for distance, mean, inverse in zip(distances, self.means, self._inverses):
            z = (x - mean) @ inverse.T
            np.einsum("ij,ij->i", z, z, out=distance)
        return distances

    def _radial(self, distances: np.ndarray, freedom: float) -> np.ndarray:
        dim = len(self.smooth)
        normaliser = special.gammaln((freedom + dim) / 2) - special.gammaln(freedom / 2)
        normaliser -= dim / 2 * np.log(freedom * np.pi)
        return normaliser - (freedom + dim) / 2 * np.log1p(distances / freedom)

    def log_components(self, x: np.ndarray) -> np.ndarray:
        """Each component's weighted log density, of shape (k, n)."""
        logs = self._log_scales[:, None] + self._radial(self._distances(x), self.freedom)
        if len(self.tabled):
            levels = np.rint(x[:, self.tabled]) - self.lowest
            inside = (levels >= 0) & (levels < self.log_tables.shape[-1])
            index = np.where(inside, levels, 0).astype(int)
            logs += self.log_tables[:, np.arange(len(self.tabled)), index].sum(axis=-1)
            logs[:, ~inside.all(axis=1)] = -np.inf
        return logs

    def log_density(self, x: np.ndarray) -> np.ndarray:
        logs = self.log_components(x)
        return logs[0] if len(logs) == 1 else log_sum_exp(logs)

    def gradient(self, x: np.ndarray) -> np.ndarray:
        logs = self.log_components(x)
        pulls = np.exp(logs - log_sum_exp(logs)) / (self.freedom + self._distances(x))
        result = np.zeros(x.shape)
        for pull, mean, inverse in zip(pulls, self.means, self._inverses):
            result[:, self.smooth] += pull[:, None] * (
                (mean - x[:, self.smooth]) @ inverse.T @ inverse
            )
        return (self.freedom + len(self.smooth)) * result

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        z = rng.standard_normal((count, len(self.smooth)))
        z *= np.sqrt(self.freedom / rng.chisquare(self.freedom, count))[:, None]
        labels = np.cumsum(np.exp(self.log_weights))[:-1].searchsorted(rng.random(count))
        for label, (mean, root) in enumerate(zip(self.means, self.roots)):
            rows = labels == label if len(self.means) > 1 else slice(None)
            z[rows] = z[rows] @ root.T + mean
        if not len(self.tabled):
            return z
        x = np.empty((count, len(self.smooth) + len(self.tabled)))
        below = np.exp(self.log_tables).cumsum(axis=-1)[labels, :, :-1]
        levels = (rng.random((count, len(self.tabled), 1)) > below).sum(axis=-1)
        x[:, self.smooth] = z
        x[:, self.tabled] = self.lowest + levels + rng.uniform(-0.5, 0.5, levels.shape)
        return x

    def local_root(self, columns: np.ndarray) -> np.ndarray:
        """A square root of the typical component's covariance of some smooth columns."""
        roots = self.roots[:, np.searchsorted(self.smooth, columns)]
        return safe_cholesky(np.tensordot(np.exp(self.log_weights), roots @ roots.mT, 1))

    def with_tails_of(self, x: np.ndarray) -> "Mixture":
        """With the degrees of freedom and overall scale that suit the points best."""
        if not len(self.smooth):
            return self
        own = self.log_components(x).argmax(axis=0)
        distances = self._distances(x)[own, np.arange(len(x))]
        dim, scale, candidates = len(self.smooth), max(np.median(distances), 1e-9), []
        scale /= dim
        for freedom in reversed(_FREEDOMS):
            for _ in range(3):
                pull = (freedom + dim) / (freedom + distances / scale)
                scale = (pull @ distances) / (pull.sum() * dim) + 1e-30
            fit = self._radial(distances / scale, freedom).mean() - dim / 2 * np.log(scale)
            # A small bonus for heavy tails: they cost little, and light ones hide mass.
            candidates.append((fit - 0.01 * np.log(freedom), freedom, scale))
        _, freedom, scale = max(candidates)
        return replace(self, freedom=freedom, roots=self.roots * np.sqrt(scale))


def fit_mixture(
    x: np.ndarray, discrete: np.ndarray, components: int, rng: np.random.Generator
) -> Mixture:
    """By a few steps of EM. Components that attract too few points are dropped."""
    tabled = few_valued(x, discrete)
    smooth = np.setdiff1d(np.arange(x.shape[1]), tabled)
    shares = _seeded_clusters(x, components, rng) if components > 1 else np.ones((1, len(x)))
    middle, scale = robust_scale(x[:, smooth])
    extremes = np.abs((x[:, smooth] - middle) / scale).max(axis=1, initial=0)
    pulls = np.broadcast_to(1 / np.maximum(extremes / 8, 1) ** 2, shares.shape)
    if components > 1:
        pulls = np.ones(shares.shape)
    for remaining in reversed(range(8 if components > 1 else 1)):
        sizes = shares.sum(axis=1)
        kept = sizes >= min(4, sizes.max())
        mixture = _maximised(x, smooth, tabled, shares[kept], pulls[kept])
        if remaining:
            logs = mixture.log_components(x)
            shares = np.exp(logs - log_sum_exp(logs))
            pulls = (mixture.freedom + len(smooth)) / (mixture.freedom + mixture._distances(x))
    return mixture.with_tails_of(x)


def _seeded_clusters(x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Memberships of shape (count, n), from the seeding of k-means++."""
    z = np.clip((x - x.mean(axis=0)) / (x.std(axis=0) + 1e-300), -8, 8)
    distances = np.empty((count, len(x)))
    nearest = np.ones(len(x))
    for index in range(count):
        chosen = np.cumsum(nearest)[:-1].searchsorted(rng.random() * nearest.sum())
        distances[index] = np.square(z - z[chosen]).sum(axis=1)
        nearest = np.minimum(nearest, distances[index]) if index else distances[0]
    return (distances.argmin(axis=0) == np.arange(count)[:, None]).astype(float)


def _maximised(
    x: np.ndarray, smooth: np.ndarray, tabled: np.ndarray, shares: np.ndarray, pulls: np.ndarray
) -> Mixture:
    sizes, weights, values = shares.sum(axis=1), shares * pulls, x[:, smooth]
    weights /= weights.sum(axis=1, keepdims=True)
    means = weights @ values
    roots = [
        _shrunk_root((values - mean) * np.sqrt(weight)[:, None], size)
        for mean, weight, size in zip(means, weights, sizes)
    ]
    # One spare level on each side, in case the points missed a rare value.
    lowest = np.rint(x[:, tabled]).min(axis=0) - 1
    levels = np.rint(x[:, tabled]) - lowest
    members = levels[..., None] == np.arange(levels.max(initial=0) + 2)
    counts = np.tensordot(shares, members, 1) + np.where(members.any(axis=0), 0.5, 0.02)
    log_tables = np.log(counts / counts.sum(axis=-1, keepdims=True))
    log_weights = np.log(sizes / sizes.sum())
    return Mixture(log_weights, means, np.array(roots), 10.0, smooth, tabled, lowest, log_tables)


def _shrunk_root(rows: np.ndarray, size: float) -> np.ndarray:
    """Correlations shrink towards zero by the share of them that looks like noise."""
    covariance, dim = rows.T @ rows, rows.shape[1]
    variances = np.diag(covariance) + 1e-200
    if dim > 1:
        scale = np.sqrt(variances)
        squares = np.square(np.minimum(np.abs(covariance) / scale / scale[:, None], 1))
        # Correlations near one are kept whole, and so is the thin direction that they imply.
        noise = 1 / size * (1 - squares) ** 2
        shrinkage = noise.sum() / max(squares.sum() - dim, noise.sum(), 1e-300)
        if size > 30 * dim:
            shrinkage *= min(
                1.0, max(np.linalg.eigvalsh(covariance / scale / scale[:, None])[0], 0)
            )
        covariance = covariance * (1 - shrinkage)
    np.fill_diagonal(covariance, variances)
    return safe_cholesky(covariance)
