"""Mosaic Streaming's MDS shards. A Cut's place is the number of samples before it.

A shard holds a count of samples, one more offset than that, JSON that describes the columns, and
the samples. A sample holds the sizes of its values that have no fixed size, and then all values.
Counts, offsets and sizes are little-endian uint32.
"""

import itertools
import struct
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from mixfeed.errors import BadData
from mixfeed_server.formats.interface import BadRow, Cut, Options
from mixfeed_server.formats.mds_values import Decoder, decoder_for
from mixfeed_server.formats.source import Source

SUFFIXES = (".mds",)

_WORD = np.dtype("<u4")
_LONGEST_DESCRIPTION = 2**22
_PIECE_BYTES = 2**22


class _Description(msgspec.Struct):
    format: Literal["mds"]
    version: int
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Annotated[int, msgspec.Meta(ge=1)] | None]


def recognise(source: Source) -> bool:
    try:
        # The offsets in the head rule out most other files before anything more is fetched.
        _Shard(source).header(0, min(int.from_bytes(source.head[:4], "little"), 1000))
    except BadData:
        return False
    return True


def read(source: Source, options: Options, start: int, stop: int | None) -> Iterator[object]:
    shard = _Shard(source)
    offsets, description = shard.header(start, stop)
    columns = _Columns(source, description, options.columns)
    for number, (offset, sample) in enumerate(shard.samples(offsets, is_last=stop is None), start):
        if number > start and not source.compression:
            yield Cut(number)
        yield columns.decode(sample, number, offset)


class _Columns:
    def __init__(self, source: Source, description: _Description, wanted: tuple[str, ...]) -> None:
        self._source = source
        self._names, self._sizes = description.column_names, description.column_sizes
        self._encodings = description.column_encodings
        self._check(description.version)
        self._stored_sizes = struct.Struct(f"<{self._sizes.count(None)}I")
        self._decoders = [
            (index, name, self._decoder(name, self._encodings[index]))
            for index, name in enumerate(self._names)
            if not wanted or name in wanted
        ]

    def decode(self, sample: bytes, number: int, offset: int) -> dict[str, object] | BadRow:
        edges = self._edges(sample)
        if not edges or edges[-1] != len(sample):
            raise self._source.error(
                f"is damaged: the values of {_place(number, offset)} do not add up to its "
                f"{len(sample):,} bytes."
            )
        row = {}
        for index, name, decode in self._decoders:
            try:
                row[name] = decode(sample[edges[index] : edges[index + 1]])
            except ValueError as cause:
                what = f"a bad {self._encodings[index]} value in column {name!r}"
                return BadRow(f"{_place(number, offset)} has {what}: {cause}")
        return row

    def _edges(self, sample: bytes) -> list[int]:
        if len(sample) < self._stored_sizes.size:
            return []
        stored = iter(self._stored_sizes.unpack_from(sample))
        sizes = (size or next(stored) for size in self._sizes)
        return list(itertools.accumulate(sizes, initial=self._stored_sizes.size))

    def _check(self, version: int) -> None:
        if version != 2:
            raise self._source.error(f"is of MDS version {version}. Only version 2 can be read.")
        lists = (set(self._names), self._names, self._encodings, self._sizes)
        if len({len(each) for each in lists}) > 1:
            raise self._source.error(
                "has a damaged MDS header: each column needs its own name, an encoding and a size."
            )

    def _decoder(self, name: str, encoding: str) -> Decoder:
        if decoder := decoder_for(encoding):
            return decoder
        problem = (
            "that is pickled, and unpickling can run any code"
            if encoding == "pkl"
            else f"of the unknown encoding {encoding!r}"
        )
        raise self._source.error(
            f"has a column {name!r} {problem}. Leave it out by naming the others in fields=."
        )


class _Shard:
    """Reads a shard's parts in their order, so that a compressed one is decompressed once."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0
        self._stream = source.stream()

    def header(self, start: int, stop: int | None) -> tuple[NDArray[np.uint32], _Description]:
        """Return the offsets that enclose the samples from `start` to `stop`, and the columns."""
        count, first_offset = _words(self._header_bytes(0, 2 * _WORD.itemsize)).tolist()
        description_start = _entry(count + 1)
        if not 0 < first_offset - description_start <= _LONGEST_DESCRIPTION:
            raise self._damaged(f"{count:,} samples cannot start at byte {first_offset:,}")
        stop = count if stop is None else stop
        if not start <= stop <= count:
            raise self._damaged(f"it counts only {count:,} samples")
        offsets = _words(self._header_bytes(_entry(start), _entry(stop + 1)))
        self._check_order(offsets, start, first_offset)
        return offsets, self._describe(self._header_bytes(description_start, first_offset))

    def samples(self, offsets: NDArray[np.uint32], is_last: bool) -> Iterator[tuple[int, bytes]]:
        start, stop = int(offsets[0]), int(offsets[-1])
        if self._source.compression:
            self._skip_to(start)
        else:
            self._stream = self._source.stream(start, None if is_last else stop)
            self._position = start
        for offset, next_offset in itertools.pairwise(map(int, offsets)):
            yield offset, self._take(next_offset - offset)
        # This read also takes a compressed stream to its checksum.
        if is_last and self._stream.read(1):
            raise self._source.error(f"has data after its last sample, from byte {stop:,}.")

    def _check_order(self, offsets: NDArray[np.uint32], start: int, first_offset: int) -> None:
        backward = np.flatnonzero(offsets[1:] < offsets[:-1])
        if len(backward) or offsets[0] < first_offset:
            number = start + (int(backward[0]) if len(backward) else 0)
            raise self._damaged(f"the offsets at byte {_entry(number):,} are out of order")

    def _describe(self, text: bytes) -> _Description:
        try:
            return msgspec.json.decode(text, type=_Description)
        except (msgspec.DecodeError, ValueError, RecursionError) as cause:
            raise self._damaged(f"its description of the columns is unreadable ({cause})") from None

    def _header_bytes(self, start: int, stop: int) -> bytes:
        if stop <= len(self._source.head):
            return self._source.head[start:stop]
        if self._source.compression:
            self._skip_to(start)
            return self._take(stop - start)
        if stop > self._source.size:
            raise self._cut_short(self._source.size, stop)
        return self._source.read(start, stop - start)

    def _skip_to(self, offset: int) -> None:
        while self._position < offset:
            self._take(min(offset - self._position, _PIECE_BYTES))

    def _take(self, count: int) -> bytes:
        # The count is only a claim, so memory is not set aside for all of it at once.
        pieces, stop = [], self._position + count
        while self._position < stop:
            if not (piece := self._stream.read(min(stop - self._position, _PIECE_BYTES))):
                raise self._cut_short(self._position, stop)
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def _cut_short(self, end: int, needed: int) -> BadData:
        return self._source.error(
            f"is cut short at byte {end:,}: as an MDS shard it must go on to byte {needed:,}."
        )

    def _damaged(self, problem: str) -> BadData:
        return self._source.error(f"has a damaged MDS header: {problem}.")


def _words(data: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(data, _WORD)


def _entry(number: int) -> int:
    """Return where the offset of a sample is stored."""
    return (1 + number) * _WORD.itemsize


def _place(number: int, offset: int) -> str:
    return f"sample {number + 1:,} at byte {offset:,}"
