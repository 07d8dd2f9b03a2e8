"""Finds the records of a plain JSONL file in place, through an index in the cache.

Each entry carries a checksum of its record, seeded with the row number. So a damaged index is
noticed on the very read that it would spoil, and is built again.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mixfeed.errors import BadData
from mixfeed_server.datasets.cache import Cache
from mixfeed_server.datasets.description import File
from mixfeed_server.datasets.formats import jsonl
from mixfeed_server.datasets.open_files import OpenFiles, changed
from mixfeed_server.datasets.source import Source

_ENTRY = np.dtype([("start", "<i8"), ("length", "<u4"), ("checksum", "<u4")])


def build(source: Source, cache: Cache, digest: str) -> int:
    """Check and index every line, and return the number of records."""
    count = 0
    with cache.draft() as draft:
        for starts, records in jsonl.lines(source):
            entries = np.empty(len(records), _ENTRY)
            entries["start"], entries["length"] = starts, list(map(len, records))
            entries["checksum"] = _checksums(records, range(count, count + len(records)))
            draft.write(entries.tobytes())
            count += len(records)
        draft.publish(_key(digest))
    return count


def read(files: OpenFiles, file: File, rows: Sequence[int]) -> list[bytes]:
    if records := _try_to_read(files, file, rows, reopen=False):
        return records
    with files.lock(file):
        if records := _try_to_read(files, file, rows, reopen=True):
            return records  # another thread has just rebuilt it
        _rebuild(files, file)
        if records := _try_to_read(files, file, rows, reopen=True):
            return records
    raise changed(file, "its records no longer match their checksums")


def _try_to_read(files: OpenFiles, file: File, rows: Sequence[int], reopen: bool) -> list[bytes]:
    size, packed = _ENTRY.itemsize, b""
    with suppress(OSError):
        index = files.cached(_key(file.digest), reopen)
        packed = b"".join(index.read([row * size for row in rows], [size] * len(rows)))
    if len(packed) != size * len(rows):
        return []
    entries = np.frombuffer(packed, _ENTRY)
    starts, lengths = entries["start"].tolist(), entries["length"].tolist()
    end = file.stamp.byte_count
    if min(starts) < 0 or max(starts) > end or max(lengths) > min(end, jsonl.MAX_RECORD_BYTES):
        return []
    records = files.read(file, lambda handle: handle.read(starts, lengths))
    return records if (_checksums(records, rows) == entries["checksum"]).all() else []


def _rebuild(files: OpenFiles, file: File) -> None:
    files.read(
        file, lambda handle: None
    )  # raises the clearest error if the file is gone or resized
    with suppress(BadData), Source.open(files.roots, file.path) as source:
        if source.digest() == file.digest and build(source, files.cache, file.digest) == file.size:
            if source.is_unchanged():
                return
            files.cache.path(_key(file.digest)).unlink(missing_ok=True)
    raise changed(file, "its contents differ")


def _checksums(records: Iterable[bytes], rows: Iterable[int]) -> NDArray[np.uint32]:
    return np.fromiter(map(xxh3_64_intdigest, records, rows), np.uint64).astype(np.uint32)


def _key(digest: str) -> str:
    return f"{digest}.lines"
