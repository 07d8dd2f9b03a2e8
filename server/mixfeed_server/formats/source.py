"""A data file as a format sees it, whether it lies on a disk or in an object store."""

import io
import posixpath
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from mixfeed.errors import BadData
from mixfeed_server.formats import compression

_HEAD_BYTES, _KEPT_BYTES = 2**12, 2**19
_FIRST_READ_BYTES, _LARGEST_READ_BYTES = 2**16, 2**22


class Source:
    """Reads may be requests over a network: make them few, and no longer than is needed.

    Attributes:
        path: The file's path or URL.
        size: Its length in bytes, as stored.
    """

    def __init__(self, path: str, size: int, read: Callable[[int, int], bytes]) -> None:
        self.path, self.size, self._read = path, size, read

    @cached_property
    def compression(self) -> str | None:
        """Either "gzip", "zstd" or None."""
        return compression.recognise(self._start)

    @cached_property
    def suffix(self) -> str:
        """The name's ending in lower case, before any ending that stands for compression."""
        stem, suffix = posixpath.splitext(self.path.lower())
        return posixpath.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix

    @cached_property
    def head(self) -> bytes:
        """The first 4 KiB of the contents, decompressed."""
        return self.stream().read(_HEAD_BYTES) if self.compression else self._start

    def read(self, offset: int, count: int) -> bytes:
        """Return stored bytes. There are fewer than `count` only at the end of the file."""
        count = min(count, self.size - offset)
        if count <= 0 or offset < 0:
            return b""
        if offset > _KEPT_BYTES or not self.compression or offset > len(self._start):
            return self._read(offset, count)
        # A compressed file is looked into before it is read, and a look costs much of a small one.
        known = self._start[offset : offset + count]
        rest = self._read(offset + len(known), count - len(known)) if len(known) < count else b""
        if offset + count <= _KEPT_BYTES:
            self._start += rest
        return known + rest

    def open(self) -> io.RawIOBase:
        """Return the stored bytes as a file that can seek. It has no buffer."""
        return _Seekable(self)

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """Yield the contents, decompressed. Only an uncompressed file can be read in part."""
        stored = self.stored_chunks(start, stop)
        if self.compression:
            return compression.decompress(self.compression, stored, self.error)
        return stored

    def stream(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        """Return `chunks` as a file that reads forward."""
        return as_file(self.chunks(start, stop))

    def stored_chunks(self, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        # A reader that only wants a look pays little, and one that goes on makes few requests.
        count = _FIRST_READ_BYTES if stop is None else _LARGEST_READ_BYTES
        stop = self.size if stop is None else min(stop, self.size)
        while start < stop:
            yield self.read(start, min(count, stop - start))
            start, count = start + count, min(count * 4, _LARGEST_READ_BYTES)

    def error(self, problem: str) -> BadData:
        """Return the error for a problem such as "is cut short at byte 100."."""
        return BadData(f"{self.path!r} {problem}")

    @cached_property
    def _start(self) -> bytes:
        return self._read(0, min(self.size, _HEAD_BYTES)) if self.size else b""


def as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Forward(chunks), _FIRST_READ_BYTES)


class _Forward(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class _Seekable(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def read(self, count: int = -1) -> bytes:
        data = self._source.read(self._position, self._source.size if count < 0 else count)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
