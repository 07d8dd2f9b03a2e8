"""Reads from users' files and cache entries alike, and keeps only what was read unchanged."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from mixfeed.errors import MixfeedError
from mixfeed_server.datasets.reading.handles import Handle, most_open
from mixfeed_server.datasets.reading.ranges import Ranges
from mixfeed_server.datasets.reading.scattered_reads import Bytes, read_into
from mixfeed_server.order.hashing import Ints

_Result = TypeVar("_Result")


class Opener(Protocol):
    def open(self) -> Handle:
        """Return a handle whose contents were right when its stamp was taken."""

    def discard(self) -> None:
        """Make the next `open` check the contents again."""

    def failure(self, problem: str) -> MixfeedError: ...


def read_one(opener: Opener, action: Callable[[Handle], _Result]) -> _Result:
    for _ in range(3):
        handle = opener.open()
        try:
            result = action(handle)
            if handle.is_unchanged():
                return result
            problem = "it is being written to"
        # Offsets from a file that is being overwritten can be anything.
        except (EOFError, OverflowError, MemoryError):
            problem = "it is cut short"
        except OSError as error:
            problem = f"it cannot be read ({error.strerror})"
        opener.discard()
    raise opener.failure(problem)


def read_many(opener_of: Callable[[int], Opener], owners: Ints, ranges: Ranges, out: Bytes) -> None:
    """Read each range of bytes from the file that its owner's number stands for.

    A shuffled batch touches about as many files as it has samples, so the work for each file is
    kept to opening and checking it. All else is done for many files at once.
    """
    order = owners.argsort(kind="stable")
    owners, (starts, counts, places) = owners[order], ranges.select(order)
    edges = np.concatenate([[0], (owners[1:] != owners[:-1]).nonzero()[0] + 1, [len(owners)]])
    at_once = most_open() // 8
    for first in range(0, len(edges) - 1 if len(owners) else 0, at_once):
        group = edges[first : first + at_once + 1]
        openers = list(map(opener_of, owners[group[:-1]].tolist()))
        handles, part = [opener.open() for opener in openers], slice(group[0], group[-1])
        descriptors = np.array([handle.descriptor for handle in handles]).repeat(
            group[1:] - group[:-1]
        )
        with suppress(OSError, EOFError):
            read_into(descriptors, out, places[part], starts[part], counts[part])
            if all(handle.is_unchanged() for handle in handles):
                continue
        for opener, own in zip(openers, map(slice, group, group[1:]), strict=False):
            read_one(opener, partial(_read_own, out, places[own], starts[own], counts[own]))


def _read_own(out: Bytes, places: Ints, offsets: Ints, counts: Ints, handle: Handle) -> None:
    read_into(np.full(len(places), handle.descriptor), out, places, offsets, counts)
