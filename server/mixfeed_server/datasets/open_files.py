"""Reads byte ranges of registered files, and only while they are what was registered.

Files are read with pread, not mapped: a mapped file that someone truncates kills the process.
"""

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from mixfeed.errors import BadData, DatasetChanged
from mixfeed_server.datasets.cache import Cache
from mixfeed_server.datasets.description import File, Stamp, short_hash
from mixfeed_server.datasets.roots import DataRoots
from mixfeed_server.datasets.scattered_reads import Bytes, read_into
from mixfeed_server.datasets.source import Source
from mixfeed_server.lru import Lru
from mixfeed_server.order.hashing import Ints

_MOST_OPEN = 384  # leaves room for sockets under the usual limit of 1,024

_Result = TypeVar("_Result")


class Handle:
    """A descriptor that is closed by its last user, so eviction cannot close it under a reader."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._stamp = Stamp.of(descriptor)

    def read(self, offsets: Iterable[int], counts: Iterable[int]) -> list[bytes]:
        return list(map(os.pread, itertools.repeat(self._descriptor), counts, offsets))

    def read_into(self, out: Bytes, places: Ints, offsets: Ints, counts: Ints) -> None:
        read_into(self._descriptor, out, places, offsets, counts)

    def is_unchanged(self, since: Stamp | None = None) -> bool:
        return Stamp.of(self._descriptor) == (since or self._stamp)


class OpenFiles:
    def __init__(self, roots: DataRoots, cache: Cache) -> None:
        self.roots, self.cache = roots, cache
        self._handles: Lru[tuple[str, str] | str, Handle] = Lru(_MOST_OPEN)
        self._known_changed: Lru[str, bool] = Lru(1024)
        self._locks = [threading.RLock() for _ in range(64)]

    def read(self, file: File, action: Callable[[Handle], _Result]) -> _Result:
        """Return what the action read, provided that the file held its registered contents."""
        key = (file.path, file.digest)
        for _ in range(3):
            handle = self._handles.get(key) or self._handles.put(key, self._open(file))
            try:
                result = action(handle)
                # Checked afterwards, so that a write during the read is seen too.
                if handle.is_unchanged():
                    return result
                problem = "it is being written to"
            except EOFError:
                problem = "it is cut short"
            except OSError as error:
                problem = f"it cannot be read ({error.strerror})"
            self._handles.discard(key)
        raise changed(file, problem)

    def cached(self, key: str, reopen: bool = False) -> Handle:
        """Open a file of the cache. Raises OSError if it is not there."""
        handle = None if reopen else self._handles.get(key)
        return handle or self._handles.put(key, Handle(os.open(self.cache.path(key), os.O_RDONLY)))

    def lock(self, file: File) -> threading.RLock:
        """Keeps many ranks from doing the same slow work on one file."""
        return self._locks[hash(file.path) % len(self._locks)]

    def _open(self, file: File) -> Handle:
        try:
            with Source.open(self.roots, file.path) as source:
                handle = Handle(os.dup(source.file.fileno()))
                if source.stamp != file.stamp:
                    self._verify(file, source)
                if not handle.is_unchanged(since=source.stamp):
                    raise changed(file, "it is being written to")
                return handle
        except BadData as error:
            raise DatasetChanged(f"{error} Put the registered file back.") from None

    def _verify(self, file: File, source: Source) -> None:
        """Accept a file that was touched or copied, if its contents are the same."""
        then, now = file.stamp.byte_count, source.stamp.byte_count
        if now != then:
            raise changed(file, f"it had {then:,} bytes and now has {now:,}")
        key = f"{short_hash([file.path, file.digest, source.stamp])}.verified"
        with self.lock(file):
            if self.cache.path(key).exists():
                return
            if self._known_changed.get(key) or source.digest() != file.digest:
                self._known_changed.put(key, True)
                raise changed(file, "its contents differ")
            with contextlib.suppress(OSError):  # it only saves hashing the file again
                self.cache.path(key).touch()


def changed(file: File, problem: str) -> DatasetChanged:
    return DatasetChanged(
        f"{file.path!r} has changed since it was registered: {problem}. "
        "Put the original back, or add the new files as a new dataset."
    )
