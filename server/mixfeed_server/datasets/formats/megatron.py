"""Megatron's pair of files: tokens in X.bin, and their type and sequences in X.idx.

The index is a header, then N int32 lengths in tokens, N int64 offsets in bytes, D int64 first
sequences of documents and, for multimodal data, N int8 modes.
"""

import os
import struct

import numpy as np

from mixfeed_server.datasets.description import Options
from mixfeed_server.datasets.formats.tokens import TokenLayout
from mixfeed_server.datasets.source import Source

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_BY_CODE = {1: "|u1", 2: "|i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SEQUENCES_AT_ONCE = 2**20


def recognise(source: Source) -> bool:
    return source.path.lower().endswith(".bin") and os.path.lexists(_index_path(source.path))


def layout(source: Source, options: Options) -> TokenLayout:
    with Source.open(source.roots, _index_path(source.path), lambda _: source.on_read(0)) as index:
        dtype, sequences = _read_header(index)
        size = _count_tokens(index, sequences, np.dtype(dtype).itemsize)
        return TokenLayout(dtype, 0, size, index.digest())


def _index_path(path: str) -> str:
    stem, extension = os.path.splitext(path)
    return stem + (".IDX" if extension == ".BIN" else ".idx")


def _read_header(index: Source) -> tuple[str, int]:
    header = index.read(0, _HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise index.error("is in Megatron's old lazy format. Write it with --dataset-impl mmap.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise index.error("does not start with a Megatron index header.")
    _, version, code, sequences, documents = _HEADER.unpack(header)
    if version != 1:
        raise index.error(f"is a Megatron index of version {version}, and only 1 is known.")
    if code not in _DTYPE_BY_CODE:
        raise index.error(f"has dtype code {code}, which is not an integer type.")
    expected = _HEADER.size + 12 * sequences + 8 * documents
    if index.stamp.byte_count not in (expected, expected + sequences):
        raise index.error(
            f"has {index.stamp.byte_count:,} bytes, but its header calls for {expected:,}."
        )
    return _DTYPE_BY_CODE[code], sequences


def _count_tokens(index: Source, sequences: int, item_size: int) -> int:
    """Also makes sure that reading the .bin straight through gives the sequences in order."""
    total = 0
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        count = min(_SEQUENCES_AT_ONCE, sequences - first)
        lengths = np.frombuffer(index.read(_HEADER.size + 4 * first, 4 * count), "<i4")
        offsets = np.frombuffer(
            index.read(_HEADER.size + 4 * sequences + 8 * first, 8 * count), "<i8"
        )
        ends = total + np.cumsum(lengths, dtype=np.int64)
        if (wrong := (lengths < 0) | (offsets != (ends - lengths) * item_size)).any():
            raise index.error(
                f"is damaged: sequence {first + int(wrong.argmax()):,} does not start where the "
                "one before it ends, or has a negative length."
            )
        total = int(ends[-1])
        index.on_read(0)
    return total
