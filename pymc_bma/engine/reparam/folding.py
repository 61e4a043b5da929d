"""Integrating over one copy of a posterior that repeats: round a circle, or under relabelling.

A periodic coordinate is confined to one turn. Interchangeable labels are confined to one order, and
the density is multiplied by the number of orders (Frühwirth-Schnatter 2004 discusses the bias
without this). The draws get all the orders back.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pymc_bma.engine.settings import Folding
from pymc_bma.engine.target import Relabelling, Target, reweighted


@dataclass(frozen=True)
class Fold:
    """`centres` are the middles of the periodic coordinates' windows. Each relabelling is undone
    by sorting the row of its values that `keys` names."""

    periodic: np.ndarray
    centres: np.ndarray
    relabellings: tuple[Relabelling, ...] = ()
    keys: tuple[int, ...] = ()

    def fold(self, x: np.ndarray) -> np.ndarray:
        x = x.copy()
        offsets = np.mod(x[:, self.periodic] - self.centres + np.pi, 2 * np.pi) - np.pi
        x[:, self.periodic] = self.centres + offsets
        for relabelling, key in zip(self.relabellings, self.keys):
            x = _sorted(x, relabelling, key)
        return x

    def unfold(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        for relabelling in self.relabellings:
            x = _shuffled(x, relabelling, rng)
        return x

    def of(self, target: Target) -> Target:
        """The same integral, over the one copy."""
        if not len(self.periodic) and not self.relabellings:
            return target
        log_copies = sum(special.gammaln(r.plain.shape[1] + 1) for r in self.relabellings)

        def copies(x: np.ndarray) -> np.ndarray:
            inside = (np.abs(x[:, self.periodic] - self.centres) <= np.pi).all(axis=1)
            for relabelling, key in zip(self.relabellings, self.keys):
                inside &= (np.diff(x[:, relabelling.plain[key]]) >= 0).all(axis=1)
            return np.where(inside, log_copies, -np.inf)

        return reweighted(target, copies)


def plain_fold(target: Target) -> Fold:
    return Fold(target.periodic, np.zeros(len(target.periodic)))


def fit_fold(target: Target, x: np.ndarray, rng: np.random.Generator) -> Fold:
    """Centre each window on the particles, and sort where that makes them more compact."""
    centres = np.angle(np.exp(1j * x[:, target.periodic]).sum(axis=0))
    fold = Fold(target.periodic, centres)
    taken = set(target.periodic)
    for relabelling in target.relabellings:
        columns = np.concatenate([relabelling.plain.ravel(), relabelling.simplex.ravel()])
        if not taken.isdisjoint(columns) or not _is_symmetry(target, relabelling, x, rng):
            continue
        keys = range(min(len(relabelling.plain), Folding.KEYS))
        volumes = [_log_volume(_sorted(x, relabelling, key)[:, columns]) for key in keys]
        log_copies = special.gammaln(relabelling.plain.shape[1] + 1)
        shuffled = _shuffled(x, relabelling, rng)
        if min(volumes) + log_copies < _log_volume(shuffled[:, columns]) - Folding.GAIN:
            keys_so_far = (*fold.keys, int(np.argmin(volumes)))
            fold = replace(fold, relabellings=(*fold.relabellings, relabelling), keys=keys_so_far)
            taken.update(columns)
    return fold


def _log_volume(x: np.ndarray) -> float:
    return np.linalg.slogdet(np.atleast_2d(np.cov(x.T)))[1] / 2


def _is_symmetry(
    target: Target, relabelling: Relabelling, x: np.ndarray, rng: np.random.Generator
) -> bool:
    """A swap and a rotation generate every permutation."""
    some = target.at(x[rng.integers(len(x), size=2 * Folding.TRIALS)])
    labels = np.arange(relabelling.plain.shape[1])
    orders = np.tile([np.roll(labels, 1), [1, 0, *labels[2:]]], (Folding.TRIALS, 1))
    after = target.at(_permuted(some.x, relabelling, orders))
    return np.allclose(after.log_density(), some.log_density(), rtol=1e-11, atol=1e-7)


def _sorted(x: np.ndarray, relabelling: Relabelling, key: int) -> np.ndarray:
    return _permuted(x, relabelling, x[:, relabelling.plain[key]].argsort(axis=1))


def _shuffled(x: np.ndarray, relabelling: Relabelling, rng: np.random.Generator) -> np.ndarray:
    order = rng.random((len(x), relabelling.plain.shape[1])).argsort(axis=1)
    return _permuted(x, relabelling, order)


def _permuted(x: np.ndarray, relabelling: Relabelling, order: np.ndarray) -> np.ndarray:
    x, order = x.copy(), order[:, None]
    x[:, relabelling.plain] = np.take_along_axis(x[:, relabelling.plain], order, axis=-1)
    free = x[:, relabelling.simplex]
    whole = np.concatenate([free, -free.sum(axis=-1, keepdims=True)], axis=-1)
    x[:, relabelling.simplex] = np.take_along_axis(whole, order, axis=-1)[..., :-1]
    return x
