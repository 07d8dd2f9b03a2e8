"""What every way of running Redis is put through."""

import inspect
import itertools
from contextlib import closing

from mixfeed.errors import Unavailable
from mixfeed_server.store.redis import RedisStore
from tests import test_store_contract
from tests.support.data import rows, write_jsonl
from tests.support.processes import Server, wait_until


def check_contract(url, **options):
    with closing(RedisStore(url, **options)) as store:
        store.check()
        for name, test in inspect.getmembers(test_store_contract, inspect.isfunction):
            if name.startswith("test_"):
                marks = getattr(test, "pytestmark", [])
                for arguments in itertools.product(*(mark.args[1] for mark in marks)):
                    test(store, *arguments)
                    store.drop("s")
        once_available(store.sync)


def check_server(folder, data, url, flags=()):
    """A job, its edit and its cursor must outlive the server. Returns the server's log."""
    with Server(folder / "server", data, url, flags) as server, server.client() as client:
        stock(client, data)
        client.edit_job("run", weights={"web": 1, "code": 3}, at_step=3)
        with client.loader("run", 0) as loader:
            seen = digests(loader, 6)
        server.restart()
        assert peeked(client, 6) == seen
        assert client.get_job("run").cursor >= 5
        client.delete_job("run")
        assert client.list_jobs() == []
        return server.log()


def stock(client, data):
    for name in ("web", "code"):
        client.add_dataset(name, write_jsonl(data / f"{name}.jsonl", rows(name, 50)))
    client.create_job("run", {"web": 2, "code": 1}, global_batch_size=12)


def digests(loader, count):
    return [batch.digest for batch in itertools.islice(loader, count)]


def peeked(client, steps):
    return [client.get_batch("run", 0, step, peek=True).digest for step in range(steps)]


def once_available(call, *arguments):
    def attempt():
        try:
            return [call(*arguments)]
        except Unavailable:
            return None

    return wait_until(attempt, 60)[0]
