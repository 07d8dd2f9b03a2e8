"""Ranges of tokens to be copied, and how they fall into files and blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixfeed_server.datasets.reading.grouping import slots_by_group
from mixfeed_server.datasets.reading.handles import Handle
from mixfeed_server.order.hashing import Ints

Tokens = NDArray[np.integer]


class Ranges(NamedTuple):
    """`counts` tokens from `starts` in the source go to `places` in a flat output."""

    starts: Ints
    counts: Ints
    places: Ints

    def split(self, edges: Ints) -> Iterator[tuple[int, "Ranges"]]:
        """Yield the number of each part between two edges, with the ranges' pieces within it."""
        starts, counts, places = self
        if len(edges) == 2:
            yield 0, self
            return
        while len(starts):  # once more for the ranges that run on into the next part
            numbers = edges.searchsorted(starts, side="right") - 1
            fitting = np.minimum(counts, edges[numbers + 1] - starts)
            for number, slots in slots_by_group(numbers):
                yield number, Ranges(starts[slots] - edges[number], fitting[slots], places[slots])
            rest = fitting < counts
            starts, places = (starts + fitting)[rest], (places + fitting)[rest]
            counts = (counts - fitting)[rest]

    def copy_tokens(self, handle: Handle, offset: int, dtype: str, out: Tokens) -> None:
        """Copy from tokens of this type that start at this byte of the file."""
        stored = np.dtype(dtype)
        if stored == out.dtype:
            size = stored.itemsize
            offsets = offset + self.starts * size
            handle.read_into(out.view(np.uint8), self.places * size, offsets, self.counts * size)
            return
        tokens, firsts = np.empty(self.counts.sum(), stored), self.counts.cumsum() - self.counts
        self._replace(places=firsts).copy_tokens(handle, offset, dtype, tokens)
        for place, first, count in zip(self.places, firsts, self.counts, strict=True):
            out[place : place + count] = tokens[first : first + count]

    def marked_places(self, handle: Handle, offset: int) -> Ints:
        """Return the places of the tokens whose bit is set, in a bitmap at this byte."""
        shifts = self.starts & 7
        lengths = (shifts + self.counts + 7) >> 3
        firsts, packed = lengths.cumsum() - lengths, np.empty(lengths.sum(), np.uint8)
        handle.read_into(packed, firsts, offset + (self.starts >> 3), lengths)
        bits = np.unpackbits(packed, bitorder="little").view(bool).nonzero()[0]
        owners = firsts.searchsorted(bits >> 3, side="right") - 1
        within = bits - firsts[owners] * 8 - shifts[owners]
        is_inside = (within >= 0) & (within < self.counts[owners])
        places: Ints = (self.places[owners] + within)[is_inside]
        return places
