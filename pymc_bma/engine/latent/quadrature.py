"""Adaptive quadrature over small independent blocks, for all blocks at once.

Newton's method finds each block's mode and curvature, and the nodes of a rule are moved there. See
Liu and Pierce (1994), "A note on Gauss-Hermite quadrature". Arrays have the shape (width, blocks,
points), and matrices one more axis in front.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Self

import numpy as np

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import add, apply, multiply
from pymc_bma.arrays.expr import Expr, constant, placeholder
from pymc_bma.engine.latent import graph
from pymc_bma.engine.latent.graph import Unsuitable
from pymc_bma.engine.latent.integral import (
    LOG_ROOT_TWO_PI,
    Derivatives,
    Guess,
    Integral,
    Setting,
    chunks,
)
from pymc_bma.engine.latent.peaks import Peaks, climb, is_concave, narrowed, times
from pymc_bma.engine.latent.pieces import Blocks, Piece, find_blocks
from pymc_bma.engine.latent.rules import Rule, rules, stretched

WIDEST = 3
"""Blocks with more coordinates would need thousands of nodes."""

_STEERING_DECREMENT, _FINAL_DECREMENT = 1e-4, 0.05
"""The squared length, in standard deviations, of a last Newton step. A coarse rule needs a good
centre to be smooth in the global parameters. A fine one hardly notices where it is centred."""

_WARY_LEVELS = {1: 4, 2: 1, 3: 0}
"""For each width, the rule that steers if blocks are not concave: about twenty nodes."""

_TRIAL_POINTS = 6
"""The posterior draws at which rules are compared. Their errors vary little between draws."""

_FARTHEST_PEAK = 20.0
"""A second peak within so many of its own and the first's standard deviations is resolved by the
finest lattices."""

_PROPOSAL_SCALE = 0.6
"""The logistic density of this scale is nowhere below 0.9 of the standard normal one."""

_UNMIXED = 2e-3
"""Metropolis steps go on until about this total variation is left, which is under a tenth of the
Monte Carlo error of 4,000 draws."""


class Quadrature(Integral):
    method = "adaptive quadrature"

    def __init__(
        self, theta: Expr, latent: Expr, pieces: Sequence[Piece], blocks: Blocks | None = None
    ) -> None:
        if not (blocks := blocks or find_blocks(pieces, latent, WIDEST)):
            raise Unsuitable("the latent variables do not fall into small blocks")
        x, self._places = placeholder(np.zeros(blocks.members.shape)), blocks.places
        rows = graph.substitute([p.values for p in pieces], {latent: sh.take(x, self._places)})
        sums = blocks.sums(pieces, rows)
        self._spare = blocks.members < 0
        if self._spare.any():
            # Smaller blocks are filled with standard normal coordinates, whose integral is one.
            normal = add(multiply(-0.5, apply(np.square, x)), -LOG_ROOT_TWO_PI)
            sums = add(sums, sh.reduce(np.add, multiply(constant(self._spare * 1.0), normal), [0]))
        self._density, self._shape = Derivatives(theta, x, sums), x.shape
        # Three nodes follow a concave peak well enough to steer. Other shapes may change abruptly.
        self._is_concave = is_concave(self._density, theta.example, x.shape)
        self._rules = rules(x.shape[0])
        self._level = 0 if self._is_concave else _WARY_LEVELS[x.shape[0]]
        self._guess: Guess | None = None
        # Arrays should fit the cache, but with under 8 points NumPy's inner loops are slow.
        self._chunk = int(np.clip(2**17 // self._density.largest, 8, 256))

    @property
    def cost(self) -> float:
        return self._cost(self._level, 2 if self._guess else 5)

    @property
    def final_cost(self) -> float:
        return self._cost(3, 2)

    def _cost(self, level: int, newton_steps: int) -> float:
        density, (width, count) = self._density, self._shape
        node = density.value.cost + count * (2 + width**2) + density.value.overhead / self._chunk
        step = density.curvature.cost + 15 * count * width**2 + 1e5 / self._chunk
        return density.given.cost + newton_steps * step + len(self._rules[level].nodes) * node

    def __call__(self, theta: np.ndarray) -> np.ndarray:
        return self._by_rule(theta, self._level)

    def by_blocks(self, theta: np.ndarray) -> np.ndarray:
        """Each block's own log integral, of shape (points, blocks), to about 0.001."""
        rule = self._rules[_WARY_LEVELS[self._shape[0]] + 1]
        return np.hstack([self._integrals(peaks, rule) for _, peaks in self._peaks(theta)]).T

    def _by_rule(self, theta: np.ndarray, level: int) -> np.ndarray:
        logs = np.empty(len(theta))
        for chunk, peaks in self._peaks(theta):
            logs[chunk] = self._integrals(peaks, self._rules[level]).sum(axis=0)
        return logs

    def _peaks(self, theta: np.ndarray) -> Iterator[tuple[slice, Peaks]]:
        best, highest = np.zeros((*self._shape, 1)), -np.inf
        for chunk in chunks(len(theta), self._chunk):
            given = self._density.given.columns(theta[chunk].T.copy())
            shape = (*self._shape, chunk.stop - chunk.start)
            if self._guess:
                start = self._guess(theta[chunk]).T.reshape(shape).copy()
                yield chunk, self._climb(given, [start], _FINAL_DECREMENT)
                continue
            # Points of a batch are often alike, so the best mode so far is a good start.
            starts = [np.zeros(shape), np.broadcast_to(best, shape)][: 1 + (highest > -np.inf)]
            peaks = self._climb(given, starts, _STEERING_DECREMENT)
            heights = np.nan_to_num(peaks.height.sum(axis=0), nan=-np.inf, neginf=-np.inf)
            if heights.max() > highest:
                best, highest = peaks.mode[..., heights.argmax(), None], heights.max()
            yield chunk, peaks

    def _climb(self, given: Sequence[np.ndarray], starts: list[np.ndarray], least: float) -> Peaks:
        peaks = climb(self._density, given, starts, least)
        return peaks if self._is_concave else narrowed(self._density, peaks)

    def _integrals(self, peaks: Peaks, rule: Rule) -> np.ndarray:
        total = np.zeros(peaks.height.shape)
        for node, log_weight in zip(rule.nodes, rule.log_weights):
            x = peaks.mode + times(peaks.spread, node)
            term = self._density.value.columns(x, *peaks.given)[0] - peaks.height
            term += log_weight
            # A far node may overflow where the density is as good as zero. `fmax` drops that NaN.
            total += np.exp(np.fmax(term, -700.0, out=term), out=term)
        return np.log(total) + peaks.height + peaks.log_volume

    def choose_setting(
        self, theta: np.ndarray, starts: np.ndarray, tolerance: float, rng: np.random.Generator
    ) -> Setting:
        level = 0
        for chunk, peaks in self._peaks(theta):
            start = np.zeros(peaks.mode.shape)
            start.reshape(-1, start.shape[-1])[self._places] = starts[chunk].T
            if self._has_rivals(peaks, self._climb(peaks.given, [start], _STEERING_DECREMENT)):
                level = len(self._rules) - 3
        trial, points = self.using({"level": 0}, theta), theta[:_TRIAL_POINTS]
        values: dict[int, np.ndarray] = {}
        for finer in range(level, len(self._rules)):
            values[finer] = trial._by_rule(points, finer)
            close = [
                k for k, v in values.items() if np.abs(v - values[finer]).max() < tolerance / 4
            ]
            if close and close[0] < finer:
                return {"level": close[0]}
        raise Unsuitable("finer rules of quadrature keep giving other values")

    def _has_rivals(self, first: Peaks, second: Peaks) -> bool:
        """Whether climbs from the prior ended at other peaks. Raises if no rule would see those."""
        gap = second.mode - first.mode
        distance = np.maximum(first.distance(gap), second.distance(gap))
        mass = second.height + second.log_volume - first.height - first.log_volume
        rivals = second.converged & (distance > 1) & (mass > np.log(1e-4))
        if rivals.any() and (len(gap) > 1 or distance[rivals].max() > _FARTHEST_PEAK):
            raise Unsuitable("a block of latent variables has several peaks")
        return bool(rivals.any())

    def using(self, setting: Setting, theta: np.ndarray) -> Self:
        modes = np.concatenate([peaks.mode for _, peaks in self._peaks(theta)], axis=-1)
        accurate = copy(self)
        accurate._level = setting["level"]
        accurate._guess = Guess.fit(theta, modes.reshape(-1, len(theta)).T)
        return accurate

    def shortfall(self, theta: np.ndarray) -> np.ndarray:
        # In one dimension a lattice is cheap, and it reaches much further than a Gaussian rule.
        lattices = [k for k, rule in enumerate(self._rules) if rule.spacing and self._shape[0] == 1]
        finer = min(max([self._level + 2, *lattices[1:2]]), len(self._rules) - 1)
        return self._by_rule(theta, finer) - self(theta)

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        draws, logs = np.empty((len(theta), len(self._places))), np.empty(len(theta))
        sample = self._from_lattice if self._rules[self._level].spacing else self._by_metropolis
        for chunk, peaks in self._peaks(theta):
            x, height = sample(peaks, rng)
            draws[chunk] = x.reshape(-1, x.shape[-1])[self._places].T
            spare = (0.5 * x[self._spare] ** 2 + LOG_ROOT_TWO_PI).sum(axis=0)
            logs[chunk] = height.sum(axis=0) + spare
        return draws, logs

    def _at(self, peaks: Peaks, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x = peaks.mode + times(peaks.spread, z)
        return x, np.fmax(self._density.value.columns(x, *peaks.given)[0], -np.inf)

    def _by_metropolis(
        self, peaks: Peaks, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Independent proposals around the mode, for blocks that are nearly normal."""

        def proposal() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            low = rng.random(peaks.mode.shape)
            high = 1 - low
            x, height = self._at(peaks, _PROPOSAL_SCALE * np.log(low / high))
            return x, height, np.exp(height - peaks.height) / (low * high).prod(axis=0)

        (x, height, weight), left = proposal(), 1.0
        while left > _UNMIXED:
            new_x, new_height, new_weight = proposal()
            accepted = rng.random(weight.shape) * weight <= new_weight
            x, height = np.where(accepted, new_x, x), np.where(accepted, new_height, height)
            weight = np.where(accepted, new_weight, weight)
            # The first proposal is off by about the share of rejections. States of high weight
            # are left less readily than the average one, so each step cuts that by less.
            rejected = 1 - accepted.mean()
            left = min(left, rejected) * np.clip(1.7 * rejected, 0.1, 0.9)
        return x, height

    def _from_lattice(
        self, peaks: Peaks, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """A node of a randomly shifted lattice, by its weight. This is as accurate as the rule."""
        rule = self._rules[self._level]
        assert rule.lattice is not None
        shift = rule.spacing * (rng.random(peaks.mode.shape) - 0.5)
        x, height, total = peaks.mode, peaks.height, np.zeros(peaks.height.shape)
        for node in rule.lattice:
            z, log_slopes = stretched(node[:, None, None] + shift)
            new_x, new_height = self._at(peaks, z)
            total += (weight := np.exp(new_height - peaks.height + log_slopes.sum(axis=0)))
            chosen = rng.random(total.shape) * total < weight
            x, height = np.where(chosen, new_x, x), np.where(chosen, new_height, height)
        return x, height
