"""Opens the store that the flags name."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from mixfeed.errors import Unavailable
from mixfeed_server.store.interface import Store
from mixfeed_server.store.sqlite import SqliteStore

_WAIT_SECONDS = 3  # enough for a Redis that was started at the same moment


@dataclass(frozen=True)
class StoreOptions:
    url: str = field(default="", repr=False)  # empty for SQLite


def open_store(options: StoreOptions, state_dir: Path) -> Store:
    if not options.url:
        return SqliteStore(state_dir / "mixfeed.sqlite")
    from mixfeed_server.store.redis import RedisStore

    store, deadline = RedisStore(options.url), time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            store.check()
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return store
