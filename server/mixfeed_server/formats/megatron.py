"""Megatron's pair of files: tokens in X.bin, and their type and sequences in X.idx.

The index is a header, then N int32 lengths in tokens, N int64 offsets in bytes, D int64 first
sequences of documents and, for multimodal data, N int8 modes.
"""

import os
import struct

import numpy as np
from numpy.typing import NDArray

from mixfeed_server.formats.source import Source
from mixfeed_server.formats.tokens import TokenLayout

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_BY_CODE = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_OLD_MAGIC = b"TNTIDX"
_AT_ONCE = 2**20


def index_path(path: str) -> str:
    stem, extension = os.path.splitext(path)
    return stem + (".IDX" if extension == ".BIN" else ".idx")


def data_path(path: str) -> str | None:
    """Return the .bin that would go with this path, if it is named like an index."""
    stem, extension = os.path.splitext(path)
    return {".idx": f"{stem}.bin", ".IDX": f"{stem}.BIN"}.get(extension)


def is_index(source: Source) -> bool:
    return source.read(0, len(_MAGIC)).startswith((_MAGIC, _OLD_MAGIC))


class Index:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._dtype, self._sequences, self._documents = _read_header(source)
        self._item_size = np.dtype(self._dtype).itemsize
        self._offsets_at = _HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences

    def layout(self) -> TokenLayout:
        """Also makes sure that reading the .bin straight through gives the sequences in order."""
        total = 0
        for first in range(0, self._sequences, _AT_ONCE):
            count = min(_AT_ONCE, self._sequences - first)
            lengths = self._array(_HEADER.size, "<i4", first, count)
            offsets = self._array(self._offsets_at, "<i8", first, count)
            ends = total + np.cumsum(lengths, dtype=np.int64)
            if (wrong := (lengths < 0) | (offsets != (ends - lengths) * self._item_size)).any():
                raise self._source.error(
                    f"is damaged: sequence {first + int(wrong.argmax()):,} does not start where "
                    "the one before it ends, or has a negative length."
                )
            total = int(ends[-1])
        return TokenLayout(self._dtype, 0, total)

    def documents_before(self, tokens: NDArray[np.int64]) -> list[int]:
        """Return how many documents start before each of these tokens."""
        counts = np.zeros(len(tokens), np.int64)
        for first in range(0, self._documents, _AT_ONCE):
            # One more than our own, so that the order is checked across the seam too.
            starts = self.document_starts(first, min(first + _AT_ONCE + 1, self._documents))
            counts += starts[:_AT_ONCE].searchsorted(tokens)
        return list(counts.tolist())

    def document_starts(self, first: int, stop: int) -> NDArray[np.int64]:
        """Return the first token of each of these documents, less any that start at the end."""
        sequences = self._array(self._documents_at, "<i8", first, stop - first)
        bounded = np.concatenate([[0], sequences, [self._sequences]])
        if (bounded[1:] < bounded[:-1]).any():  # a difference could overflow
            raise self._source.error("is damaged: its documents are out of order.")
        if not len(sequences := sequences[sequences < self._sequences]):
            return sequences
        lowest, highest = int(sequences[0]), int(sequences[-1])
        offsets = self._array(self._offsets_at, "<i8", lowest, highest + 1 - lowest)
        return offsets[sequences - lowest] // self._item_size

    def _array(self, offset: int, dtype: str, first: int, count: int) -> NDArray[np.int64]:
        size = np.dtype(dtype).itemsize
        return np.frombuffer(self._source.read(offset + first * size, count * size), dtype)


def _read_header(index: Source) -> tuple[str, int, int]:
    header = index.read(0, _HEADER.size)
    if header.startswith(_OLD_MAGIC):
        raise index.error("is in Megatron's old lazy format. Write it with --dataset-impl mmap.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise index.error("does not start with a Megatron index header.")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1:
        raise index.error(f"is a Megatron index of version {version}, and only 1 is known.")
    if code not in _DTYPE_BY_CODE:
        raise index.error(f"has dtype code {code}, which is not an integer type.")
    expected = _HEADER.size + 12 * sequences + 8 * documents
    if index.size not in (expected, expected + sequences):
        raise index.error(f"has {index.size:,} bytes, but its header calls for {expected:,}.")
    return _DTYPE_BY_CODE[code], sequences, documents
