"""Splits a read among the datasets or files that hold its parts."""

import itertools
from collections.abc import Iterator

import numpy as np

from mixfeed_server.order.hashing import Ints


def slots_by_group(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value, with the places at which it stands."""
    slots = groups.argsort(kind="stable")
    ordered = groups[slots]
    edges = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(groups)]
    for start, end in itertools.pairwise(edges if len(groups) else []):
        yield int(ordered[start]), slots[start:end]


def numbered(groups: Ints) -> tuple[Ints, Ints]:
    """Return the distinct values, none of them negative, and each one's place among those."""
    if not len(groups) or (size := groups.max() + 1) > 16 * len(groups):
        return np.unique(groups, return_inverse=True)
    places = np.zeros(size, np.int64)  # a table spares the sort
    places[groups] = 1
    distinct = places.nonzero()[0]
    places[distinct] = np.arange(len(distinct))
    return distinct, places[groups]
