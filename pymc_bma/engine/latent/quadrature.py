"""Adaptive quadrature over small independent blocks, for many blocks at once.

Newton's method finds each block's mode and curvature, and the nodes of a rule are moved there. See
Liu and Pierce (1994), "A note on Gauss-Hermite quadrature". Arrays have the shape (width, blocks,
points), and matrices one more axis in front.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pymc_bma.arrays.expr import Expr
from pymc_bma.engine.latent.graph import Unsuitable
from pymc_bma.engine.latent.integral import LOG_ROOT_TWO_PI, Derivatives
from pymc_bma.engine.latent.peaks import Peaks, SmallBlocks, climbs, is_concave, narrowed, times
from pymc_bma.engine.latent.pieces import Blocks, Piece, find_blocks
from pymc_bma.engine.latent.refining import FINAL_DECREMENT, STEERING_DECREMENT, Refinable
from pymc_bma.engine.latent.repeats import equal_blocks, merged_rows
from pymc_bma.engine.latent.rules import Rule, rules, stretched
from pymc_bma.engine.latent.sections import Section, sections

WIDEST = 3
"""Blocks with more coordinates would need thousands of nodes."""

_WARY_LEVELS = {1: 4, 2: 1, 3: 0}
"""For each width, the rule that steers if blocks are not concave: about twenty nodes."""

_FARTHEST_PEAK = 20.0
"""A second peak within so many of its own and the first's standard deviations is resolved by the
finest lattices."""

_PROPOSAL_SCALE = 0.6
"""The logistic density of this scale is nowhere below 0.9 of the standard normal one."""

_UNMIXED = 2e-3
"""Metropolis steps go on until about this total variation is left, which is under a tenth of the
Monte Carlo error of 4,000 draws."""


class Quadrature(Refinable):
    """Equal blocks are integrated once, but each is drawn by itself."""

    method = "adaptive quadrature"

    def __init__(
        self, theta: Expr, latent: Expr, pieces: Sequence[Piece], blocks: Blocks | None = None
    ) -> None:
        if not (blocks := blocks or find_blocks(pieces, latent, WIDEST)):
            raise Unsuitable("the latent variables do not fall into small blocks")
        pieces, kept = merged_rows(pieces, latent)
        blocks = Blocks(blocks.members, tuple(of[k] for of, k in zip(blocks.of_rows, kept)))
        first, self._kinds = equal_blocks(pieces, latent, blocks)
        self._members, self._counts = blocks.members, np.bincount(self._kinds).astype(float)
        self._all = self._distinct = sections(theta, latent, pieces, blocks, first)
        if len(first) < len(self._kinds):
            self._all = sections(theta, latent, pieces, blocks, np.arange(len(self._kinds)))
        # Three nodes follow a concave peak well enough to steer. Other shapes may change abruptly.
        self._is_concave = all(is_concave(own.density, theta.example) for own in self._distinct)
        self._width = len(blocks.members)
        self._rules = rules(self._width)
        self.levels = len(self._rules)
        self._lattices = [level for level, rule in enumerate(self._rules) if rule.spacing]
        self.level = 0 if self._is_concave else _WARY_LEVELS[self._width]

    @property
    def cost(self) -> float:
        return self._cost(self.level, 2 if self.guess else 5 if self._is_concave else 15)

    @property
    def final_cost(self) -> float:
        return self._cost(2, 2) if self._is_concave else self._cost(self.level + 2, 5)

    def _cost(self, level: int, newton_steps: int) -> float:
        total = 0.0
        for section in self._distinct:
            density, count, width = section.density, len(section.blocks), self._width
            node = density.value.cost + count * (2 + width**2)
            node += density.value.overhead / density.chunk
            step = density.curvature.cost + 15 * count * width**2 + 1e5 / density.chunk
            total += density.given.cost + newton_steps * step + len(self._rules[level].nodes) * node
        return total

    def by_rule(self, theta: np.ndarray, level: int) -> np.ndarray:
        logs = np.zeros(len(theta))
        for section, chunk, peaks in self._peaks(theta, self._distinct):
            counts = self._counts[self._kinds[section.blocks]]
            logs[chunk] += counts @ _integrals(section.density, peaks, self._rules[level])
        return logs

    def by_blocks(self, theta: np.ndarray) -> np.ndarray:
        """Each block's own log integral, of shape (points, blocks), to about 0.001."""
        rule = self._rules[_WARY_LEVELS[self._width] + 1]
        logs = np.empty((len(theta), len(self._counts)))
        for section, chunk, peaks in self._peaks(theta, self._distinct):
            logs[chunk, self._kinds[section.blocks]] = _integrals(section.density, peaks, rule).T
        return logs[:, self._kinds]

    def modes(self, theta: np.ndarray) -> np.ndarray:
        modes = np.empty((len(theta), self._width, len(self._counts)))
        for section, chunk, peaks in self._peaks(theta, self._distinct):
            modes[chunk, :, self._kinds[section.blocks]] = np.moveaxis(peaks.mode, -1, 0)
        return modes

    def _peaks(
        self, theta: np.ndarray, among: Sequence[Section], starts: np.ndarray | None = None
    ) -> Iterator[tuple[Section, slice, Peaks]]:
        for section in among:
            guess = self.guess and self.guess.only(self._kinds[section.blocks])
            own = None if starts is None else starts.T[self._members[:, section.blocks]]
            least = FINAL_DECREMENT if guess else STEERING_DECREMENT
            density = section.density
            for chunk, peaks in climbs(SmallBlocks(density), theta, guess, own, least):
                yield section, chunk, peaks if self._is_concave else narrowed(density, peaks)

    def least_level(self, theta: np.ndarray, starts: np.ndarray) -> int:
        pairs = zip(self._peaks(theta, self._all), self._peaks(theta, self._all, starts))
        rivals = sum(_has_rivals(first, second) for (*_, first), (*_, second) in pairs)
        return self._lattices[1] if rivals else 0

    def checking_level(self, level: int) -> int:
        # In one dimension a lattice is cheap, and it reaches much further than a Gaussian rule.
        return max([super().checking_level(level), *self._lattices[1:2] * (self._width == 1)])

    def draw(self, theta: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        # The last row takes the coordinates that only fill smaller blocks.
        draws, logs = np.empty((self._members.max() + 2, len(theta))), np.zeros(len(theta))
        # Errors add up over the blocks in the integral, but not in a draw.
        rule = self._rules[min([self.fine, *(max(self.level, k) for k in self._lattices[:1])])]
        for section, chunk, peaks in self._peaks(theta, self._all):
            if rule.spacing:
                x, height = _from_lattice(section.density, peaks, rule, rng)
            else:
                x, height = _by_metropolis(section.density, peaks, rng)
            members = self._members[:, section.blocks]
            draws[members, chunk] = x
            spare = (0.5 * x[members < 0] ** 2 + LOG_ROOT_TWO_PI).sum(axis=0)
            logs[chunk] += height.sum(axis=0) + spare
        return draws[:-1].T, logs


def _integrals(density: Derivatives, peaks: Peaks, rule: Rule) -> np.ndarray:
    total = np.zeros(peaks.height.shape)
    for node, log_weight in zip(rule.nodes, rule.log_weights):
        x = peaks.mode + times(peaks.spread, node)
        term = density.value.columns(x, *peaks.given)[0] - peaks.height
        term += log_weight
        # A far node may overflow where the density is as good as zero. `fmax` drops that NaN.
        total += np.exp(np.fmax(term, -700.0, out=term), out=term)
    return np.log(total) + peaks.height + peaks.log_volume


def _has_rivals(first: Peaks, second: Peaks) -> bool:
    """Whether climbs from the prior ended at other peaks. Raises if no rule would see those."""
    gap = second.mode - first.mode
    distance = np.maximum(first.distance(gap), second.distance(gap))
    mass = second.height + second.log_volume - first.height - first.log_volume
    rivals = second.converged & (distance > 1) & (mass > np.log(1e-4))
    if rivals.any() and (len(gap) > 1 or distance[rivals].max() > _FARTHEST_PEAK):
        raise Unsuitable("a block of latent variables has several peaks")
    return bool(rivals.any())


def _at(density: Derivatives, peaks: Peaks, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x = peaks.mode + times(peaks.spread, z)
    return x, np.fmax(density.value.columns(x, *peaks.given)[0], -np.inf)


def _by_metropolis(
    density: Derivatives, peaks: Peaks, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Independent proposals around the mode, for blocks that are nearly normal."""

    def proposal() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        low = rng.random(peaks.mode.shape)
        high = 1 - low
        x, height = _at(density, peaks, _PROPOSAL_SCALE * np.log(low / high))
        return x, height, np.exp(height - peaks.height) / (low * high).prod(axis=0)

    (x, height, weight), left = proposal(), 1.0
    while left > _UNMIXED:
        new_x, new_height, new_weight = proposal()
        accepted = rng.random(weight.shape) * weight <= new_weight
        x, height = np.where(accepted, new_x, x), np.where(accepted, new_height, height)
        weight = np.where(accepted, new_weight, weight)
        # The first proposal is off by about the share of rejections. States of high weight
        # are left less readily than the average one, so each step cuts that by less.
        rejected = 1 - np.count_nonzero(accepted) / accepted.size
        left = min(left, rejected) * np.clip(1.7 * rejected, 0.1, 0.9)
    return x, height


def _from_lattice(
    density: Derivatives, peaks: Peaks, rule: Rule, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """A node of a randomly shifted lattice, by its weight. This is as accurate as the rule."""
    assert rule.lattice is not None
    shift = rule.spacing * (rng.random(peaks.mode.shape) - 0.5)
    x, height, total = peaks.mode, peaks.height, np.zeros(peaks.height.shape)
    for node in rule.lattice:
        z, log_slopes = stretched(node[:, None, None] + shift)
        new_x, new_height = _at(density, peaks, z)
        total += (weight := np.exp(new_height - peaks.height + log_slopes.sum(axis=0)))
        chosen = rng.random(total.shape) * total < weight
        x, height = np.where(chosen, new_x, x), np.where(chosen, new_height, height)
    return x, height
