"""Reads users' files, and only while they are what was registered."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from mixfeed.errors import BadData, DatasetChanged, ReadFailed
from mixfeed_server.datasets.description import SAMPLED, Original, Stamp, short_hash
from mixfeed_server.datasets.reading.cache import Cache
from mixfeed_server.datasets.reading.handles import MOST_OPEN, Handle
from mixfeed_server.datasets.storage.digests import HashedSource, sampled_digest
from mixfeed_server.datasets.storage.disk import DiskFile, stamp_of
from mixfeed_server.datasets.storage.roots import DataRoots, OpenFile
from mixfeed_server.formats.source import Source
from mixfeed_server.lru import Locks, Lru

_Result = TypeVar("_Result")


class Originals:
    def __init__(self, roots: DataRoots, cache: Cache) -> None:
        self.roots, self._cache = roots, cache
        # The registered stamp is in each key, as two versions of a file can share a sampled digest.
        self._handles: Lru[tuple[str, str, Stamp], Handle] = Lru(MOST_OPEN)
        self._verdicts: Lru[tuple[str, str, Stamp, Stamp], bool] = Lru(2**18)
        self._locks = Locks()

    def read(self, original: Original, action: Callable[[Handle], _Result]) -> _Result:
        """Return what the action read from a file on a disk."""
        key = (original.path, original.digest, original.stamp)
        for _ in range(3):
            handle = self._handles.get(key) or self._handles.put(key, self._open(original))
            try:
                result = action(handle)
                if handle.is_unchanged():
                    return result
                problem = "it is being written to"
            except EOFError:
                problem = "it is cut short"
            except OSError as error:
                problem = f"it cannot be read ({error.strerror})"
            self._handles.discard(key)
        raise changed(original, problem)

    def check(self, original: Original) -> None:
        """Raise if a file on a disk has changed, though its samples come from the cache."""
        with suppress(OSError):
            if original.is_remote or self._is_known_good(original, stamp_of(original.path)):
                return
        self.stamp(original)

    def stamp(self, original: Original) -> Stamp:
        """Return the present stamp of a file that still has its registered contents."""
        with self._verified(original) as file:
            return file.stamp

    def fetch(self, original: Original, action: Callable[[Source], _Result]) -> _Result:
        """Return what the action read from a file or an object."""
        if original.is_remote:
            # Most likely it is the registered version, and then asking first wastes a request.
            with suppress(BadData), closing(self.roots.open(original.path, original.stamp)) as file:
                return action(Source(original.path, file.stamp.byte_count, file.read))
        with self._verified(original) as file:
            result = action(Source(original.path, file.stamp.byte_count, file.read))
            file.check_unchanged()
            return result

    def _open(self, original: Original) -> Handle:
        with self._verified(original) as file:
            assert isinstance(file, DiskFile)
            handle = Handle(os.dup(file.descriptor))
            file.check_unchanged()
            return handle

    @contextmanager
    def _verified(self, original: Original) -> Iterator[OpenFile]:
        try:
            with closing(self.roots.open(original.path)) as file:
                if not self._is_known_good(original, file.stamp):
                    self._compare(original, file)
                yield file
        except BadData as error:
            raise DatasetChanged(f"{error} Put the registered file back.") from None

    def _is_known_good(self, original: Original, stamp: Stamp) -> bool:
        verdict = stamp == original.stamp or self._verdicts.get(
            (original.path, original.digest, original.stamp, stamp)
        )
        return bool(verdict)

    def _compare(self, original: Original, file: OpenFile) -> None:
        """Accept a file that was touched or copied, if its contents are the same."""
        if problem := original.visible_change(file.stamp):
            raise changed(original, problem)
        identity = (original.path, original.digest, original.stamp, file.stamp)
        with self._locks[identity]:
            if (verdict := self._verdicts.get(identity)) is None:
                verdict = self._verdicts.put(identity, self._has_digest(original, file))
        if not verdict:
            raise changed(original, "its contents differ")

    def _has_digest(self, original: Original, file: OpenFile) -> bool:
        note = short_hash(["verified", original.path, original.digest, file.stamp])
        if self._cache.open(note):
            return True
        source = HashedSource(Source(original.path, file.stamp.byte_count, file.read))
        is_sampled = original.digest.startswith(SAMPLED)
        if (sampled_digest(source) if is_sampled else source.digest()) != original.digest:
            return False
        file.check_unchanged()
        with suppress(ReadFailed):  # it only saves hashing the file after the next restart
            self._cache.put(note, b"")
        return True


def changed(original: Original, problem: str) -> DatasetChanged:
    return DatasetChanged(
        f"{original.path!r} has changed since it was registered: {problem}. "
        "Put the original back, or add the new files as a new dataset."
    )
