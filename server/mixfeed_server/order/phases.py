"""A phase is a stretch of the stream with constant weights, under either schedule.

A phase holds all that the past means for the future, so a stream of any length and any number of
weight changes is resumed from its last phase alone. Phases are immutable.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mixfeed_server.order.hashing import Ints


@dataclass(frozen=True)
class Phase(ABC):
    start: int
    """The first position that this phase can answer for."""

    weights: Mapping[str, int]
    """Every dataset that has entered the stream, in name order. Zero means "not now"."""

    draws: Mapping[str, int]
    """How many samples each dataset gave before `start`. A missing name gave none."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The datasets, in the order in which arrays number them."""
        return tuple(self.weights)

    @abstractmethod
    def assign(self, positions: range) -> tuple[Ints, Ints]:
        """Return each position's dataset number and draw."""

    @abstractmethod
    def draws_before(self, position: int) -> Ints:
        """Return how many samples each dataset gives before `position`."""

    @abstractmethod
    def positions_of(self, datasets: Ints, draws: Ints) -> Ints:
        """Undo `assign`, for draws from `start` on of datasets with a positive weight."""

    @abstractmethod
    def advance(self, position: int) -> Self:
        """Return the phase that continues this stream from `position` at the least cost."""

    def reweight(self, position: int, weights: Mapping[str, int]) -> Self:
        """Return the phase that has these whole weights from `position` on."""
        every_weight = {name: weights.get(name, 0) for name in sorted({*self.weights, *weights})}
        return self if every_weight == self.weights else self._followed_by(position, every_weight)

    def named_draws_before(self, position: int) -> dict[str, int]:
        return dict(zip(self.names, self.draws_before(position).tolist(), strict=True))

    @abstractmethod
    def _followed_by(self, position: int, weights: Mapping[str, int]) -> Self: ...

    @cached_property
    def _first_draws(self) -> Ints:
        return np.array([self.draws.get(name, 0) for name in self.names], np.int64)

    @cached_property
    def _weights(self) -> Ints:
        return np.array(list(self.weights.values()), np.int64)


def first_overdraw(phase: Phase, end: int, limits: Ints) -> int | None:
    """Return the first position below `end` at which a dataset is drawn beyond its limit."""
    if (phase.draws_before(end) <= limits).all():
        return None
    within = phase.start
    while end - within > 1:
        middle = (within + end) // 2
        advanced = phase.advance(middle)
        if (advanced.draws_before(middle) <= limits).all():
            phase, within = advanced, middle
        else:
            end = middle
    return within
