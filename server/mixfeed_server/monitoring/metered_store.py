"""A store whose operations are timed and whose outages are logged."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mixfeed.errors import Unavailable
from mixfeed_server.monitoring.metrics import Metrics
from mixfeed_server.store.interface import Store, Values

_log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 30


class MeteredStore:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        self._logged_at = -float("inf")

    def read(self, space: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._metered("read"):
            return self._store.read(space, keys)

    def keys(self, space: str, prefix: str) -> list[str]:
        with self._metered("keys"):
            return self._store.keys(space, prefix)

    def swap(self, space: str, expected: Values, changes: Values) -> bool:
        with self._metered("swap"):
            return self._store.swap(space, expected, changes)

    def drop(self, space: str) -> None:
        with self._metered("drop"):
            self._store.drop(space)

    def sync(self) -> None:
        with self._metered("sync"):
            self._store.sync()

    def close(self) -> None:
        self._store.close()

    @contextmanager
    def _metered(self, operation: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except Unavailable as error:
            self._metrics.store_errors.inc()
            if started - self._logged_at >= _LOG_EVERY_SECONDS:
                self._logged_at = started
                _log.warning("%s", error)
            raise
        self._metrics.store_seconds.labels(operation).observe(time.monotonic() - started)
