"""One job's space in the store. It is named by the job's uid, so that a job that is deleted and
made again shares no key with its namesake."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from mixfeed.errors import NotFound
from mixfeed_server.jobs.log import Entry
from mixfeed_server.store.interface import Store
from mixfeed_server.store.values import Value, decode, encode

RECIPE, HEAD, CURSOR, LOG, MARK = "recipe", "head", "cursor", "log/", "mark/"

_Stored = TypeVar("_Stored", bound=Value)


class Head(Value, frozen=True):
    """What must change together. A step is handed out only under a seal that was read or raised
    along with the history, so no other server can give that step other contents."""

    identity: str  # what running loaders know the job by; unlike the uid, an import keeps it
    log_length: int = 0
    log_hash: str = ""
    seal: int = -1
    has_had_loader: bool = False
    world_size: int = 1


class JobGone(NotFound):
    """The job was deleted while it was in use. Another may have taken its name."""


class JobSpace:
    def __init__(self, store: Store, job_id: str, uid: str) -> None:
        self.job_id, self.uid = job_id, uid
        self._store, self._space = store, f"job/{uid}"

    def read(self, key: str, kind: type[_Stored]) -> tuple[_Stored, bytes]:
        """Return a value, and the bytes to expect when replacing it."""
        (raw,) = self._store.read(self._space, [key])
        if raw is None:
            raise JobGone(f"Job {self.job_id!r} is no longer in the store.")
        return decode(raw, kind, f"job {self.job_id!r}"), raw

    def read_all(self, keys: Sequence[str], kind: type[_Stored]) -> dict[str, _Stored]:
        """Return those of the keys that are there."""
        values = zip(keys, self._store.read(self._space, keys), strict=True)
        return {key: decode(raw, kind, f"job {self.job_id!r}") for key, raw in values if raw}

    def read_log(self, numbers: range) -> list[Entry]:
        any_entry: Any = Entry
        return list(self.read_all([f"{LOG}{number}" for number in numbers], any_entry).values())

    def swap(self, key: str, expected: bytes | None, changes: Mapping[str, Value]) -> bytes | None:
        """Return the bytes that `key` now holds, or None if it did not hold the expected ones."""
        encoded = {name: encode(value) for name, value in changes.items()}
        is_done = self._store.swap(self._space, {key: expected}, encoded)
        return encoded.get(key, expected) if is_done else None

    def discard(self, keys: Sequence[str]) -> None:
        if keys:
            self._store.swap(self._space, {}, dict.fromkeys(keys))

    def keys(self, prefix: str) -> list[str]:
        return self._store.keys(self._space, prefix)

    def drop(self) -> None:
        self._store.drop(self._space)
