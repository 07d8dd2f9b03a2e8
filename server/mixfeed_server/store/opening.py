"""Opens the store that the flags name."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from mixfeed.errors import InvalidArgument, Unavailable
from mixfeed_server.store.interface import Store
from mixfeed_server.store.sqlite import SqliteStore

_WAIT_SECONDS = 3  # enough for a Redis that was started at the same moment


@dataclass(frozen=True)
class StoreOptions:
    url: str = field(default="", repr=False)  # empty for SQLite
    prefix: str = "mixfeed"
    password_file: Path | None = None
    replicas: int = 0
    always_waits: bool = False


def open_store(options: StoreOptions, state_dir: Path) -> Store:
    if not options.url:
        return SqliteStore(state_dir / "mixfeed.sqlite")
    from mixfeed_server.store.redis import RedisStore

    store = RedisStore(
        options.url,
        prefix=options.prefix,
        password=_read_password(options.password_file) if options.password_file else "",
        replicas=options.replicas,
        always_waits=options.always_waits,
    )
    deadline = time.monotonic() + _WAIT_SECONDS
    with ExitStack() as on_failure:
        on_failure.callback(store.close)
        while True:
            try:
                store.check()
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
            else:
                on_failure.pop_all()
                return store


def _read_password(path: Path) -> str:
    try:
        if password := path.read_text("utf-8").rstrip("\r\n"):
            return password
        fault = "It is empty"
    except OSError as error:
        fault = error.strerror or "It cannot be read"
    except UnicodeDecodeError:
        fault = "It is not UTF-8"
    raise InvalidArgument(
        f"Cannot use --store-password-file {str(path)!r}: {fault}. Name a file that holds the "
        "password alone."
    )
