"""Markov chains over models whose evidences are costly, so that each is computed only once."""

from collections.abc import Callable
from math import exp, inf

import numpy as np

from pymc_bma.selection.space.search import Chains, Kernel
from pymc_bma.selection.space.space import Space


def cached_kernel(space: Space, evaluate: Callable[[np.ndarray], float]) -> Kernel:
    """The moves of `gibbs.run_chains`, for any function from a model's flags to its evidence."""
    known: dict[bytes, tuple[float, float]] = {}
    terms = len(space.terms)

    def look_up(key: bytes) -> tuple[float, float]:
        """A model's log evidence and log prior."""
        if key not in known:
            member = np.frombuffer(key, bool)
            known[key] = (-inf, -inf)
            if space.admits(member):
                known[key] = evaluate(member), float(space.log_prior(member[None])[0])
        return known[key]

    def log_evidence(members: np.ndarray) -> np.ndarray:
        return np.array([look_up(member.tobytes())[0] for member in members])

    def move(
        origins: np.ndarray, beta: float, kept: int, thin: int, rng: np.random.Generator
    ) -> Chains:
        states, totals = [], [0.0] * (2 * terms + space.cap + 1)

        def height(member: bytearray) -> float:
            score, log_prior = look_up(bytes(member))
            return beta * score + log_prior if score > -inf else -inf

        for origin in origins:
            member = bytearray(origin.tobytes())
            current = height(member)
            for scan in range(kept * thin):
                # A few swaps: each that is new costs an evidence, and most are refused.
                pairs = rng.integers(terms, size=(1 + terms // 4, 2)).tolist()
                moves = [[term] for term in range(terms)] + pairs
                for flips, uniform in zip(moves, rng.random(len(moves)).tolist()):
                    if len(flips) == 2 and member[flips[0]] == member[flips[1]]:
                        continue
                    proposal = member.copy()
                    for term in flips:
                        proposal[term] ^= 1
                    proposed = height(proposal)
                    odds = exp(min(proposed - current, 700.0))
                    if len(flips) == 1:
                        totals[flips[0] + terms * proposal[flips[0]]] += 1 / (1 + odds)
                        odds /= 1 + odds
                        totals[flips[0] + terms * member[flips[0]]] += odds
                    if uniform < odds:
                        member, current = proposal, proposed
                totals[2 * terms + sum(member) - int(space.forced.sum())] += 1
                if (scan + 1) % thin == 0:
                    states.append(np.frombuffer(bytes(member), bool))
        members = np.array(states)
        return members, log_evidence(members), np.array(totals)

    return Kernel(log_evidence, move)
