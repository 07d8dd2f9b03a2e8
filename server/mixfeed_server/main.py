"""The `mixfeed-server` command."""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from mixfeed.errors import InvalidArgument, MixfeedError, Unavailable, missing_extra
from mixfeed.memory import reuse_large_buffers
from mixfeed_server.datasets.catalog import Catalog
from mixfeed_server.datasets.library import Library
from mixfeed_server.datasets.reading.cache import Cache
from mixfeed_server.datasets.storage.roots import DataRoots
from mixfeed_server.formats.registry import record_formats
from mixfeed_server.jobs.directory import Directory
from mixfeed_server.options import ServerOptions, parse_options
from mixfeed_server.store.interface import Store
from mixfeed_server.store.sqlite import SqliteStore

_log = logging.getLogger(__name__)

_STORE_WAIT_SECONDS = 3  # enough for a Redis that was started at the same moment


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(parse_options(arguments))
    except MixfeedError as error:
        print(f"mixfeed-server: error: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"mixfeed-server: error: {missing_extra(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _run(options: ServerOptions) -> None:
    from mixfeed_server.rpc.server import serve  # needs the [server] extra

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("mixfeed_server").setLevel(options.log_level.upper())
    options.listen.check(options.insecure)
    roots = DataRoots(options.data_roots)
    roots.check()
    record_formats()  # a plug-in that fails to load does so now
    try:
        cache = Cache(options.state_dir / "cache", options.cache_size)
    except OSError as error:
        raise InvalidArgument(
            f"Cannot use the state folder {str(options.state_dir)!r}: {error.strerror}. "
            "Choose another --state-dir."
        ) from None
    reuse_large_buffers()
    with closing(_open_store(options)) as store:
        _log.info("Data roots: %s. State folder: %r.", roots, str(options.state_dir))
        library = Library(Catalog(store), roots, cache)
        asyncio.run(serve(options.listen, library, Directory(store, library)))


def _open_store(options: ServerOptions) -> Store:
    if not options.store:
        return SqliteStore(options.state_dir / "mixfeed.sqlite")
    from mixfeed_server.store.redis import RedisStore

    store, deadline = RedisStore(options.store), time.monotonic() + _STORE_WAIT_SECONDS
    while True:
        try:
            store.check()
        except Unavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return store
