"""The store that needs no set-up: one SQLite file."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mixfeed.errors import Unavailable
from mixfeed_server.store.interface import Values

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS entries (
        space TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, PRIMARY KEY (space, key)
    );
"""


class SqliteStore:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        with self._locked():
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._database.executescript(_SCHEMA)
            except sqlite3.Error:
                self._database.close()
                raise

    def read(self, space: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._transaction("DEFERRED"):
            return [self._get(space, key) for key in keys]

    def keys(self, space: str, prefix: str) -> list[str]:
        with self._locked():
            rows = self._database.execute("SELECT key FROM entries WHERE space = ?", (space,))
            return sorted(key for (key,) in rows if key.startswith(prefix))

    def swap(self, space: str, expected: Values, changes: Values) -> bool:
        with self._transaction("IMMEDIATE"):
            if any(self._get(space, key) != value for key, value in expected.items()):
                return False
            for key, value in changes.items():
                if value is None:
                    self._database.execute(
                        "DELETE FROM entries WHERE space = ? AND key = ?", (space, key)
                    )
                else:
                    self._database.execute(
                        "REPLACE INTO entries VALUES (?, ?, ?)", (space, key, value)
                    )
            return True

    def drop(self, space: str) -> None:
        with self._locked():
            self._database.execute("DELETE FROM entries WHERE space = ?", (space,))

    def sync(self) -> None:
        """There are no replicas, and every write is on disk when it returns."""

    def close(self) -> None:
        with self._locked():
            self._database.close()

    def _get(self, space: str, key: str) -> bytes | None:
        query = "SELECT CAST(value AS BLOB) FROM entries WHERE space = ? AND key = ?"
        row = self._database.execute(query, (space, key)).fetchone()
        return row[0] if row else None

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        with self._locked(), self._database:
            self._database.execute(f"BEGIN {kind}")
            yield

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise Unavailable(f"The store {str(self._path)!r} cannot be used: {error}.") from None
