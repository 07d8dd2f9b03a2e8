"""The store for servers that share their state: one Redis hash per space."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from mixfeed.errors import InvalidArgument, Unavailable
from mixfeed_server.store.interface import Values

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5

# ARGV: how many keys are expected, then (key, 1 or 0 for present, value) for those and for the
# changes. Redis refuses a script for lack of memory only before its first write, so it is atomic.
_SWAP = """
local first_change = 2 + 3 * tonumber(ARGV[1])
for i = 2, first_change - 1, 3 do
    local expected = ARGV[i + 1] == '1' and ARGV[i + 2]
    if redis.call('HGET', KEYS[1], ARGV[i]) ~= expected then return 0 end
end
for i = first_change, #ARGV, 3 do
    if ARGV[i + 1] == '1' then
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2])
    else
        redis.call('HDEL', KEYS[1], ARGV[i])
    end
end
return 1
"""


class RedisStore:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme != "unix" and not (parts.path.strip("/") or "0").isdecimal():
                raise ValueError  # redis-py would quietly use database 0
            self._redis: Any = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                max_connections=256,
                # A lost reply goes back to the client, which repeats the whole call.
                retry=Retry(NoBackoff(), 0),
            )
            self._redis.connection_pool.make_connection()  # checks the URL's options
        except (ValueError, TypeError):
            # The cause is left out, since it can quote the password.
            raise InvalidArgument(
                "The store is not a Redis URL. Write redis://[USER:PASSWORD@]HOST[:PORT][/DB], "
                "with any special characters in the password percent-encoded."
            ) from None
        self._address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._swap = self._redis.register_script(_SWAP)

    def check(self) -> None:
        """Raise unless Redis answers, and warn if its settings could lose jobs."""
        with self._reaching():
            self._redis.exists(_hash_name("catalog"))
            try:
                info = self._redis.info()
            except redis.ResponseError:  # INFO can be forbidden
                return
        if info.get("aof_enabled") == 0:
            _log.warning("Redis has no append-only file: a crash loses jobs. Set appendonly yes.")
        if info.get("maxmemory_policy", "noeviction") != "noeviction":
            _log.warning("Redis may evict jobs. Set maxmemory-policy noeviction.")

    def read(self, space: str, keys: Sequence[str]) -> list[bytes | None]:
        with self._reaching():
            return list(self._redis.hmget(_hash_name(space), keys)) if keys else []

    def keys(self, space: str, prefix: str) -> list[str]:
        with self._reaching():
            keys = map(bytes.decode, self._redis.hkeys(_hash_name(space)))
        return sorted(key for key in keys if key.startswith(prefix))

    def swap(self, space: str, expected: Values, changes: Values) -> bool:
        arguments: list[int | str | bytes] = [len(expected)]
        for key, value in (*expected.items(), *changes.items()):
            arguments += [key, int(value is not None), value or b""]
        with self._reaching():
            return bool(self._swap(keys=[_hash_name(space)], args=arguments))

    def drop(self, space: str) -> None:
        with self._reaching():
            self._redis.delete(_hash_name(space))

    def sync(self) -> None:
        """No replicas are waited for."""

    def close(self) -> None:
        self._redis.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise Unavailable(f"The store {self._address} cannot be used: {error}") from None


def _hash_name(space: str) -> str:
    return f"mixfeed:{{{space}}}"
