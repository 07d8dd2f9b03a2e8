"""One global stream of samples: a schedule over a registry's iterators."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mixfeed.errors import EndOfJob
from mixfeed_server.batcher.sources import RanOut, Sources
from mixfeed_server.mix import OnExhausted
from mixfeed_server.order.phases import Phase, first_overdraw
from mixfeed_server.order.weights import whole_weights

_PLAN_SIZE = 4096  # positions planned at once, since a NumPy call costs the same for one
_NO_LIMIT = np.iinfo(np.int64).max


class EndOfStream(EndOfJob, StopIteration):
    """Ends a `for` loop too."""


@dataclass(frozen=True)
class Place:
    """Where a stream stands. It is replaced, never changed."""

    position: int
    phase: Phase
    dropped: frozenset[str] = frozenset()


class Stream:
    """Moves forward from a place. After an error it is useless: start another from an old place."""

    place: Place

    def __init__(
        self, sources: Sources, place: Place, on_exhausted: Callable[[str], OnExhausted]
    ) -> None:
        self._sources = sources
        self._on_exhausted = on_exhausted
        self._iterators: dict[str, Iterator[Any]] = {}
        self._move_to(place)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy opens its own iterators."""
        return type(self), (self._sources, self.place, self._on_exhausted)

    def read(self, count: int) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count:
            before = len(samples)
            try:
                for iterator in self._planned(count - before):
                    samples.append(next(iterator))
            except RanOut as ran_out:
                self._run_out(ran_out.args[0], self.place.position + len(samples) - before)
            else:
                position = self.place.position + len(samples) - before
                self.place = Place(position, self.place.phase, self.place.dropped)
        return samples

    def jump(self, position: int) -> None:
        """Go to `position` without reading what lies between, or to the end if that is sooner."""
        try:
            while (overdraw := self._first_overdraw(position)) is not None:
                (number,), _ = self.place.phase.assign(range(overdraw, overdraw + 1))
                self._run_out(self.place.phase.names[number], overdraw)
        except EndOfStream:
            position = overdraw or 0
        phase = self.place.phase.advance(position)
        lengths = self._sources.lengths
        jumped = frozenset(
            name
            for name, draws in phase.named_draws_before(position).items()
            if draws and name not in lengths.known and self._on_exhausted(name) == "repeat"
        )
        self._sources.lengths = replace(lengths, jumped=jumped)
        self._move_to(replace(self.place, position=position, phase=phase))

    def reweight(self, weights: Mapping[str, int]) -> None:
        """Change the weights from here on. A dataset that was dropped stays out."""
        live = {name: 0 if name in self.place.dropped else w for name, w in weights.items()}
        if not any(live.values()):
            raise EndOfStream("Every dataset with a positive weight has run out.")
        phase = self.place.phase.reweight(self.place.position, whole_weights(live))
        self._move_to(replace(self.place, phase=phase))

    def _move_to(self, place: Place) -> None:
        self.place = place
        self._plan: list[Iterator[Any]] = []
        self._plan_start = place.position

    def _planned(self, most: int) -> list[Iterator[Any]]:
        """Return the iterators that the next positions draw from: at least one, at most `most`."""
        position = self.place.position
        if position == self._plan_start + len(self._plan):
            phase = self.place.phase.advance(position)
            self._move_to(replace(self.place, phase=phase))
            numbers, draws = phase.assign(range(position, position + _PLAN_SIZE))
            iterators = {
                int(number): self._iterator(phase.names[number], int(draws[first]))
                for number, first in zip(*np.unique(numbers, return_index=True), strict=True)
            }
            self._plan = [iterators[number] for number in numbers.tolist()]
        done = position - self._plan_start
        return self._plan[done : done + most]

    def _iterator(self, name: str, draw: int) -> Iterator[Any]:
        if name not in self._iterators:
            repeat = self._on_exhausted(name) == "repeat"
            self._iterators[name] = self._sources.samples(name, draw, repeat)
        return self._iterators[name]

    def _run_out(self, name: str, position: int) -> None:
        if self._on_exhausted(name) == "stop":
            raise EndOfStream(f"Dataset {name!r} has run out, and on_exhausted is 'stop'.")
        weights = self.place.phase.weights
        if not any(weight for other, weight in weights.items() if other != name):
            raise EndOfStream(f"Dataset {name!r} has run out, and it was the last one.")
        self._move_to(Place(position, self.place.phase, self.place.dropped | {name}))
        self.reweight(weights)

    def _first_overdraw(self, end: int) -> int | None:
        phase = self.place.phase
        finite = {name for name in phase.names if self._on_exhausted(name) != "repeat"}
        if not finite:
            return None
        for name, draws in phase.named_draws_before(end).items():
            if name in finite:
                self._sources.find_end_before(name, draws)
        known = self._sources.lengths.known
        limits = [known.get(n, _NO_LIMIT) if n in finite else _NO_LIMIT for n in phase.names]
        return first_overdraw(phase, end, np.array(limits, np.int64))
