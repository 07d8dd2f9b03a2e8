"""Reads a file that is a flat run of tokens: in place on a disk, or in chunks from afar."""

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from mixfeed_server.datasets.converting.packing import bitmap
from mixfeed_server.datasets.description import File, Original, short_hash
from mixfeed_server.datasets.reading.fetching import Fetcher, Piece
from mixfeed_server.datasets.reading.handles import Handle
from mixfeed_server.datasets.reading.originals import Originals
from mixfeed_server.datasets.reading.ranges import Ranges, Tokens
from mixfeed_server.formats import megatron
from mixfeed_server.order.hashing import Ints


class FlatFile:
    def __init__(self, file: File, originals: Originals, fetcher: Fetcher) -> None:
        self._file, self._originals, self._fetcher = file, originals, fetcher
        self._item_size = np.dtype(file.dtype).itemsize

    @cached_property
    def edges(self) -> Ints:
        return np.append(np.arange(0, self._file.size, self._file.chunk_size), self._file.size)

    def units(self, most_bytes: int) -> Iterator[tuple[int, int]]:
        for size in np.diff(self.edges).tolist():
            yield size, size * self._item_size

    def pieces(self, number: int) -> list[Piece]:
        chunk = [self._chunk(number)] if self._file.is_remote else []
        return chunk + ([self._documents(self._file.index, number)] if self._file.index else [])

    def read_tokens(self, ranges: Ranges, out: Tokens) -> list[Ints]:
        file = self._file
        if file.is_remote:
            for number, part in ranges.split(self.edges):
                self._copy_from_chunk(number, part, out)
        else:
            self._originals.read(
                file, lambda handle: ranges.copy_tokens(handle, file.data_offset, file.dtype, out)
            )
        if not file.index:
            return []
        self._originals.check(file.index)
        return [
            self._fetcher.read(
                self._documents(file.index, number), partial(part.marked_places, offset=0)
            )
            for number, part in ranges.split(self.edges)
        ]

    def _copy_from_chunk(self, number: int, part: Ranges, out: Tokens) -> None:
        piece, dtype = self._chunk(number), self._file.dtype
        # A sample may run on into a chunk that belongs to another window of the shuffle. Fetching
        # all of that for a few tokens would double the traffic.
        if not part.starts.any() and not self._fetcher.cache.touch(piece.key):
            head = np.frombuffer(self._fetch(number, int(part.counts.max())), dtype)
            for place, count in zip(part.places, part.counts, strict=True):
                out[place : place + count] = head[:count]
        else:
            self._fetcher.read(piece, lambda handle: part.copy_tokens(handle, 0, dtype, out))

    def _chunk(self, number: int) -> Piece:
        key = self._key("tokens", self._file, number)
        count = int(self.edges[number + 1] - self.edges[number])
        return Piece(key, lambda: self._fetcher.cache.put(key, self._fetch(number, count)))

    def _fetch(self, number: int, count: int) -> bytes:
        offset = self._file.data_offset + int(self.edges[number]) * self._item_size
        return self._originals.fetch(
            self._file, lambda source: source.read(offset, count * self._item_size)
        )

    def _documents(self, index: Original, number: int) -> Piece:
        key = self._key("documents", index, number)

        def build() -> Handle:
            first, stop = self._file.documents_before[number : number + 2]
            starts = self._originals.fetch(
                index, lambda source: megatron.Index(source).document_starts(first, stop)
            )
            start, end = self.edges[number : number + 2]
            return self._fetcher.cache.put(key, bitmap(starts - start, end - start))

        return Piece(key, build)

    def _key(self, kind: str, original: Original, number: int) -> str:
        layout = [self._file.data_offset, self._file.dtype, self._file.chunk_size]
        return short_hash([kind, original.path, original.stamp, layout, number])
