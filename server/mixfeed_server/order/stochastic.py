"""The `stochastic` schedule: each position picks its dataset on its own, from a hash.

A position's dataset is known at once, but its draw depends on every earlier position. So the draw
counts are state, and `advance` moves them forward by hashing the positions between.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mixfeed_server.order.hashing import Ints, hash_counters, make_key
from mixfeed_server.order.phases import Phase

# The longest jump that callers should ask for: some seconds of hashing.
MAX_SCAN = 2**30
_SCAN_CHUNK = 2**13  # stays in the processor's cache


@dataclass(frozen=True)
class StochasticPhase(Phase):
    seed: int

    def assign(self, positions: range) -> tuple[Ints, Ints]:
        datasets = self._pick(positions)
        by_dataset = np.argsort(datasets, kind="stable")
        counts = np.bincount(datasets, minlength=len(self.names))
        shifts = self.draws_before(positions.start) - (np.cumsum(counts) - counts)
        draws = np.empty_like(datasets)
        draws[by_dataset] = np.arange(len(datasets)) + np.repeat(shifts, counts)
        return datasets, draws

    def draws_before(self, position: int) -> Ints:
        draws = self._first_draws.copy()
        for start in range(self.start, position, _SCAN_CHUNK):
            datasets = self._pick(range(start, min(start + _SCAN_CHUNK, position)))
            draws += np.bincount(datasets, minlength=len(draws))
        return draws

    def positions_of(self, datasets: Ints, draws: Ints) -> Ints:
        positions, phase = np.full(len(draws), -1), self
        while (positions < 0).any():
            start = phase.start
            picked, phase = (
                self._pick(range(start, start + _SCAN_CHUNK)),
                phase.advance(start + _SCAN_CHUNK),
            )
            found = np.flatnonzero((positions < 0) & (draws < phase._first_draws[datasets]))
            if len(found):
                ends = np.cumsum(np.bincount(picked, minlength=len(self.names)))
                places = (ends - phase._first_draws)[datasets[found]] + draws[found]
                positions[found] = start + np.argsort(picked, kind="stable")[places]
        return positions

    def advance(self, position: int) -> Self:
        return self if position == self.start else self._followed_by(position, self.weights)

    def _followed_by(self, position: int, weights: Mapping[str, int]) -> Self:
        return type(self)(position, weights, self.named_draws_before(position), self.seed)

    def _pick(self, positions: range) -> Ints:
        hashes = hash_counters(self._key, np.arange(positions.start, positions.stop))
        total = np.uint64(self._prefix_sums[-1])
        # NumPy divides by a constant several times faster than it takes a remainder.
        tickets = (hashes - hashes // total * total).view(np.int64)
        return np.searchsorted(self._prefix_sums, tickets, side="right")

    @cached_property
    def _key(self) -> np.uint64:
        return make_key("schedule", self.seed)

    @cached_property
    def _prefix_sums(self) -> Ints:
        return np.cumsum(self._weights)
