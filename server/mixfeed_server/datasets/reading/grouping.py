"""Splits a read among the datasets or files that hold its parts."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from mixfeed_server.order.hashing import Ints


def slots_by_group(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value, with the places at which it stands."""
    slots = groups.argsort(kind="stable")
    ordered = groups[slots]
    edges = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(groups)]
    for start, end in itertools.pairwise(edges):
        yield int(ordered[start]), slots[start:end]


def read_by_group(
    groups: Ints, values: Ints, read: Callable[[int, Ints], list[bytes]]
) -> list[bytes]:
    """Call `read(group, its values)` once per group, and return one result per value."""
    results = np.empty(len(groups), object)
    for group, slots in slots_by_group(groups):
        results[slots] = read(group, values[slots])
    return list(results.tolist())
