"""A data file as a format sees it while it is scanned."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO

import xxhash

from mixfeed.errors import BadData
from mixfeed_server.datasets.description import Stamp
from mixfeed_server.datasets.roots import DataRoots

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    path: str
    stamp: Stamp
    file: FileIO
    roots: DataRoots
    on_read: Callable[[int], None]
    """Is told of every chunk's length, and may raise to end the scan."""

    @classmethod
    @contextmanager
    def open(
        cls, roots: DataRoots, path: str, on_read: Callable[[int], None] = lambda _: None
    ) -> Iterator["Source"]:
        try:
            with roots.open(path) as file:
                yield cls(path, Stamp.of(file.fileno()), file, roots, on_read)
        except OSError as error:
            raise BadData(f"{path!r} cannot be read: {error.strerror}.") from None

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.file.fileno(), count, offset)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.stamp.byte_count, _CHUNK_BYTES):
            chunk = self.read(offset, _CHUNK_BYTES)
            self.on_read(len(chunk))
            yield chunk

    def digest(self) -> str:
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    def is_unchanged(self) -> bool:
        return Stamp.of(self.file.fileno()) == self.stamp

    def error(self, problem: str) -> BadData:
        return BadData(f"{self.path!r} {problem}")
