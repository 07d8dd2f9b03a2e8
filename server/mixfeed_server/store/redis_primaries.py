"""Knows which Redis process is the primary for a key: the only one, Sentinel's, or a Cluster's."""

import itertools
import threading
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from dataclasses import dataclass

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from mixfeed_server.store.redis_nodes import Nodes
from mixfeed_server.store.redis_url import Endpoint, RedisUrl

_LOOKUP_TIMEOUT_SECONDS = 1
_WATCH_SECONDS = 0.5


@dataclass(frozen=True)
class Shard:
    slots: range
    primary: Endpoint


class Primaries:
    """Keeps looking, because a primary that was replaced can be the last to know."""

    def __init__(self, url: RedisUrl) -> None:
        self._closed = threading.Event()
        self._shards = [] if url.kind else [_whole(url.endpoints[0])]
        self._lookup = _LOOKUPS[url.kind](url) if url.kind else None
        self._watcher = threading.Thread(target=self._watch, name="redis-primaries", daemon=True)
        self._watcher.start()

    def of(self, key: str) -> Endpoint:
        slot = key_slot(key.encode())
        for shard in self._known():
            if slot in shard.slots:
                return shard.primary
        raise redis.ConnectionError(f"No node of the Cluster serves slot {slot}.")

    def all(self) -> list[Endpoint]:
        return sorted({shard.primary for shard in self._known()})

    def tag_on(self, primary: Endpoint) -> str:
        """Return a hash tag whose keys this primary holds."""
        ranges = [shard.slots for shard in self._known() if shard.primary == primary]
        if not ranges:
            raise redis.ConnectionError("The primary has just changed.")
        tags = (f"scratch/{number}" for number in itertools.count())
        return next(tag for tag in tags if any(key_slot(tag.encode()) in r for r in ranges))

    def refresh(self) -> None:
        """Look again. If nobody can tell, the last answer stands."""
        if self._lookup:
            with suppress(redis.RedisError):
                self._shards = self._lookup.shards()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()

    def _known(self) -> list[Shard]:
        if self._lookup and not self._shards:
            self._shards = self._lookup.shards()
        return self._shards

    def _watch(self) -> None:
        if self._lookup:
            with closing(self._lookup.nodes):
                while not self._closed.wait(_WATCH_SECONDS):
                    self.refresh()


class _Lookup(ABC):
    nodes: Nodes

    @abstractmethod
    def shards(self) -> list[Shard]: ...


class _SentinelLookup(_Lookup):
    def __init__(self, url: RedisUrl) -> None:
        self._url = url
        self.nodes = Nodes(url.sentinel_login, url.tls_files, 0, _LOOKUP_TIMEOUT_SECONDS)

    def shards(self) -> list[Shard]:
        """Ask every sentinel, since one that was cut off still names the old primary."""
        answers, failure = [], ""
        for sentinel in self._url.endpoints:
            try:
                answers.append(self._epoch_and_primary(sentinel))
            except redis.AuthenticationError:
                failure = "The login was refused. Check the URL's option sentinel_password."
            except redis.RedisError as error:
                failure = failure or str(error)
        if not answers:
            raise redis.ConnectionError(f"No sentinel names a primary: {failure}")
        return [_whole(max(answers)[1])]

    def _epoch_and_primary(self, sentinel: Endpoint) -> tuple[int, Endpoint]:
        # During a failover only the second command has the new address.
        state, address = self.nodes.ask(
            sentinel,
            ("SENTINEL", "MASTER", self._url.master),
            ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._url.master),
        )
        if not address:
            raise redis.ResponseError("No such master with that name")
        epoch = dict(zip(state[::2], state[1::2], strict=True))[b"config-epoch"]
        return int(epoch), (address[0].decode(), int(address[1]))


class _ClusterLookup(_Lookup):
    def __init__(self, url: RedisUrl) -> None:
        self._seeds = self._members = url.endpoints
        self.nodes = Nodes(url.login, url.tls_files, 0, _LOOKUP_TIMEOUT_SECONDS)

    def shards(self) -> list[Shard]:
        """Take the view of the first node that finds the Cluster whole: it is not cut off."""
        failure: redis.RedisError = redis.ConnectionError("The Cluster is down.")
        for node in dict.fromkeys([*self._members, *self._seeds]):
            try:
                state, ranges = self.nodes.ask(node, ("CLUSTER", "INFO"), ("CLUSTER", "SLOTS"))
            except redis.RedisError as error:
                failure = error
                continue
            if b"cluster_state:ok" in state:
                shards, members = [], [node]
                for first, last, *holders in ranges:
                    # No host stands for that of the node that was asked.
                    found = [(h.decode() if h else node[0], port) for h, port, *_ in holders]
                    shards.append(Shard(range(first, last + 1), found[0]))
                    members += found
                self._members = members
                return shards
        raise failure


_LOOKUPS: dict[str, type[_SentinelLookup | _ClusterLookup]] = {
    "sentinel": _SentinelLookup,
    "cluster": _ClusterLookup,
}


def _whole(primary: Endpoint) -> Shard:
    return Shard(range(REDIS_CLUSTER_HASH_SLOTS), primary)
