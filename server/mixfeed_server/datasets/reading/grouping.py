"""Splits a read among the datasets or files that hold its parts."""

import itertools
from collections.abc import Iterator

from mixfeed_server.order.hashing import Ints


def slots_by_group(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value, with the places at which it stands."""
    slots = groups.argsort(kind="stable")
    ordered = groups[slots]
    edges = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(groups)]
    for start, end in itertools.pairwise(edges if len(groups) else []):
        yield int(ordered[start]), slots[start:end]
