"""Reads a dataset as one sequence of records or tokens: its files, joined in order."""

import itertools
from collections.abc import Iterator

import numpy as np

from mixfeed_server.datasets.description import Files
from mixfeed_server.datasets.reading.fetching import Piece
from mixfeed_server.datasets.reading.flat_files import FlatFile
from mixfeed_server.datasets.reading.grouping import read_by_group
from mixfeed_server.datasets.reading.ranges import Ranges, Tokens
from mixfeed_server.datasets.reading.row_files import RowFile, Supplies
from mixfeed_server.order.hashing import Ints


class Reader:
    def __init__(self, described: Files, supplies: Supplies) -> None:
        filled = [file for file in described.files if file.size]
        self._edges = np.cumsum([0, *(file.size for file in filled)])
        self.uid, self._fetcher = described.uid, supplies.fetcher
        self._files = [
            FlatFile(file, supplies.originals, supplies.fetcher)
            if file.chunk_size
            else RowFile(number, described, supplies)
            for number, file in enumerate(described.files)
            if file.size
        ]
        self.cache_bytes = sum(file.cache_bytes for file in filled)
        self.has_converted_tokens = any(file.dtype and file.blocks for file in filled)
        self.needs_blocks = any(
            file.is_remote or (file.blocks and not file.has_records_in_place) for file in filled
        )

    def records(self, indices: Ints) -> list[bytes]:
        def read(number: int, rows: Ints) -> list[bytes]:
            file = self._files[number]
            assert isinstance(file, RowFile)
            return file.records(rows)

        numbers = self._edges.searchsorted(indices, side="right") - 1
        return read_by_group(numbers, indices - self._edges[numbers], read)

    def read_windows(self, starts: Ints, out: Tokens, rows: Ints) -> list[Ints]:
        """Fill each of these rows of `out` with the tokens from its start on.

        Returns the places in the flattened `out` at which documents start, in no order.
        """
        width = out.shape[1]
        ranges = Ranges(starts, np.full(len(rows), width), rows * width)
        return [
            places
            for number, part in ranges.split(self._edges)
            for places in self._files[number].read_tokens(part, out.ravel())
        ]

    def units(self, most_bytes: int) -> Ints:
        """Return a row of (size, bytes) for each stretch that is best fetched in one go."""
        units = itertools.chain.from_iterable(file.units(most_bytes) for file in self._files)
        return np.array(list(units), np.int64)

    def fetch_ahead(self, start: int, stop: int) -> None:
        """Start to get these records or tokens into the cache."""
        self._fetcher.fetch_ahead(self._pieces(start, stop))

    def _pieces(self, start: int, stop: int) -> Iterator[Piece]:
        for number in _overlapping(self._edges, start, stop):
            file, first = self._files[number], int(self._edges[number])
            for block in _overlapping(file.edges, start - first, stop - first):
                yield from file.pieces(block)


def _overlapping(edges: Ints, start: int, stop: int) -> range:
    first = max(int(edges.searchsorted(start, side="right")) - 1, 0)
    return range(first, min(int(edges.searchsorted(stop)), len(edges) - 1))
