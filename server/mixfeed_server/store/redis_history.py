"""Notices when a failover or a restart may have lost what this server wrote or read."""

import threading
import time
from collections.abc import Mapping, Sequence

Replication = Mapping[str, str]  # a primary's INFO replication

# A sync does not know which writes are its caller's, so a loss fails every call then under way.
_DOUBT_SECONDS = 5


def position(primary: Replication) -> tuple[str, int]:
    return primary["master_replid"], int(primary["master_repl_offset"])


def holds(primary: Replication, stream: str, offset: int) -> bool:
    """Whether a primary has a replication stream up to an offset, as its own or inherited."""
    if stream == primary["master_replid2"]:
        return offset < int(primary["second_repl_offset"])
    return stream == primary["master_replid"] and offset <= position(primary)[1]


class History:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unconfirmed: dict[str, int] = {}
        self._doubted_until = 0.0

    def note(self, primary: Replication) -> None:
        stream, offset = position(primary)
        with self._lock:
            self._unconfirmed[stream] = max(offset, self._unconfirmed.get(stream, 0))

    def unconfirmed(self) -> dict[str, int]:
        with self._lock:
            return dict(self._unconfirmed)

    def confirm(self, positions: Mapping[str, int], primaries: Sequence[Replication]) -> bool:
        """Return whether the primaries hold all these positions, and no loss is recent."""
        with self._lock:
            for stream, offset in positions.items():
                if not any(holds(primary, stream, offset) for primary in primaries):
                    self._doubted_until = time.monotonic() + _DOUBT_SECONDS
                if self._unconfirmed.get(stream) == offset:
                    del self._unconfirmed[stream]
            return time.monotonic() >= self._doubted_until
