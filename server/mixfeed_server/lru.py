"""Thread-safe tables that forget: what was used least recently, and locks that no one holds."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Lru(Generic[Key, Value]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Key, Value] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def put(self, key: Key, value: Value) -> Value:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value

    def setdefault(self, key: Key, value: Value) -> Value:
        with self._lock:
            present = self.get(key)
            return self.put(key, value) if present is None else present

    def discard(self, key: Key) -> None:
        with self._lock:
            self._values.pop(key, None)

    def values(self) -> list[Value]:
        with self._lock:
            return list(self._values.values())


class Locks:
    """A lock for each key, which lasts while anyone holds it or waits for it."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()

    def __getitem__(self, key: Hashable) -> "threading.Lock":
        with self._lock:
            return self._locks.setdefault(key, threading.Lock())
