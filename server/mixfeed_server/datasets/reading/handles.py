"""Open files. They are read with pread, not mapped: truncating a mapped file kills its reader."""

import itertools
import os
import weakref
from collections.abc import Iterable

from mixfeed_server.datasets.reading.scattered_reads import Bytes, read_into
from mixfeed_server.datasets.storage.disk import stamp_of
from mixfeed_server.order.hashing import Ints

MOST_OPEN = 256  # of users' files, and as many of the cache's: room remains under a limit of 1,024


class Handle:
    """A descriptor that is closed by its last user, so eviction cannot close it under a reader."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.stamp = stamp_of(descriptor)

    def read(self, offsets: Iterable[int], counts: Iterable[int]) -> list[bytes]:
        return list(map(os.pread, itertools.repeat(self._descriptor), counts, offsets))

    def read_into(self, out: Bytes, places: Ints, offsets: Ints, counts: Ints) -> None:
        read_into(self._descriptor, out, places, offsets, counts)

    def is_unchanged(self) -> bool:
        """Ask after a read, so that a write during it is seen too."""
        return stamp_of(self._descriptor) == self.stamp
