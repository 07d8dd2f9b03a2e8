"""Ranges of tokens or bytes to be copied, and how they fall into files and blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixfeed_server.datasets.reading.grouping import slots_by_group
from mixfeed_server.order.hashing import Ints


class Ranges(NamedTuple):
    """`counts` items from `starts` in the source go to `places` in a flat output."""

    starts: Ints
    counts: Ints
    places: Ints

    @classmethod
    def packed(cls, starts: Ints, counts: Ints) -> "Ranges":
        """Return ranges that fill the output end to end."""
        return cls(starts, counts, counts.cumsum() - counts)

    def select(self, slots: Ints | NDArray[np.bool_]) -> "Ranges":
        return Ranges(self.starts[slots], self.counts[slots], self.places[slots])

    def cut(self, edges: Ints) -> tuple[Ints, "Ranges"]:
        """Return the number of the part between two edges that each piece lies in, and the pieces
        with their starts counted from that part's."""
        starts, counts, places = self
        numbers = edges.searchsorted(starts, side="right") - 1
        fitting = np.minimum(counts, edges[numbers + 1] - starts)
        rounds = [(numbers, starts - edges[numbers], fitting, places)]
        while (rest := fitting < counts).any():  # these run on into the next part
            numbers, counts, places = (
                numbers[rest] + 1,
                (counts - fitting)[rest],
                (places + fitting)[rest],
            )
            fitting = np.minimum(counts, edges[numbers + 1] - edges[numbers])
            rounds.append((numbers, np.zeros_like(numbers), fitting, places))
        numbers, *pieces = (
            rounds[0] if len(rounds) == 1 else map(np.concatenate, zip(*rounds, strict=True))
        )
        return numbers, Ranges(*pieces)

    def split(self, edges: Ints) -> Iterator[tuple[int, "Ranges"]]:
        """Yield the number of each part between two edges, with the ranges' pieces within it."""
        numbers, pieces = self.cut(edges)
        return ((number, pieces.select(slots)) for number, slots in slots_by_group(numbers))
