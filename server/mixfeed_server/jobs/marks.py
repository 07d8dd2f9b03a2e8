"""Saved draw counts along a job's stream, so that reaching a position walks only from the last.

A mark's key holds the hash of all that decided it. So no edit can make a mark wrong, only unused,
and forks can take their parent's.
"""

import threading
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable
from contextlib import suppress

from mixfeed.errors import Unavailable
from mixfeed_server.jobs.stored import MARK, JobSpace
from mixfeed_server.order import ENDLESS
from mixfeed_server.store.values import Value


class Mark(Value, frozen=True):
    phase_start: int
    draws: dict[str, int]  # before phase_start
    debts: dict[str, int]
    dropped: tuple[str, ...]


class Marks:
    def __init__(self, space: JobSpace | None = None) -> None:
        """The space's marks are found here. New ones stay in memory until they are `saved`."""
        self._space = space
        self._lock = threading.Lock()
        self._positions: list[int] = []
        self._keys: set[str] = set()
        self._unsaved: dict[str, Mark] = {}

    def refresh(self) -> None:
        """Learn of marks that other servers made. A mark only saves time, so this cannot fail."""
        with suppress(Unavailable):
            keys = self._space.keys(MARK) if self._space else []
            with self._lock:
                self._keys.update(keys)
                self._positions = sorted(set(map(_position, self._keys)))

    def add(self, position: int, stream_hash: str, make: Callable[[], Mark]) -> None:
        with self._lock:
            if (key := _key(position, stream_hash)) not in self._keys:
                self._keys.add(key)
                self._unsaved[key] = make()
                insort(self._positions, position)

    def latest(
        self, after: int, last: int, hash_at: Callable[[int], str]
    ) -> tuple[int, Mark] | None:
        """Return the last mark in (after, last] that belongs to the stream with these hashes."""
        with self._lock:
            positions = self._positions
            positions = positions[bisect_right(positions, after) : bisect_right(positions, last)]
        for position in reversed(positions):
            if (key := _key(position, hash_at(position))) in self._keys:
                try:
                    mark = self._unsaved.get(key) or self._stored(key)
                except Unavailable:  # sealed steps outlast the store
                    return None
                if mark:
                    return position, mark
        return None

    def forget_outdated(self, hash_at: Callable[[int], str]) -> list[str]:
        """Return the keys of the marks that belong to another stream."""
        with self._lock:
            self._positions = sorted(set(self._positions))
            outdated = self._keys - {_key(each, hash_at(each)) for each in self._positions}
            self._keys -= outdated
            self._unsaved = {key: mark for key, mark in self._unsaved.items() if key in self._keys}
        return list(outdated)

    def unsaved(self, last: int = ENDLESS) -> dict[str, Mark]:
        with self._lock:
            return {key: mark for key, mark in self._unsaved.items() if _position(key) <= last}

    def saved(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._unsaved.pop(key, None)

    def _stored(self, key: str) -> Mark | None:
        if mark := self._space.read_all([key], Mark).get(key) if self._space else None:
            return mark
        with self._lock:
            self._keys.discard(key)  # another server has removed it
        return None


def _key(position: int, stream_hash: str) -> str:
    return f"{MARK}{position}/{stream_hash}"


def _position(key: str) -> int:
    return int(key.split("/")[1])
