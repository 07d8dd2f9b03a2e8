"""The store for servers that share their state: one Redis hash per space."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import redis
from redis.exceptions import AskError, MovedError, NoPermissionError, ReadOnlyError

from mixfeed.errors import InvalidArgument, Unavailable
from mixfeed_server.store import redis_checks
from mixfeed_server.store.interface import Values
from mixfeed_server.store.redis_history import History, Replication, holds, position
from mixfeed_server.store.redis_nodes import Command, Nodes, NotSentError, accepted, info_fields
from mixfeed_server.store.redis_primaries import Primaries
from mixfeed_server.store.redis_url import Endpoint, parse_url

_TIMEOUT_SECONDS = 5
_REPLICA_WAIT_MILLISECONDS = 2000
_TRIES = 3  # enough for a Cluster's MOVED and then its ASK
_REPLICATION = ("INFO", "replication")
_FAILED_OVER = "The primary changed or restarted, and may have lost the latest writes."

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
    def __init__(
        self,
        url: str,
        *,
        prefix: str = "mixfeed",
        password: str = "",
        replicas: int = 0,
        always_waits: bool = False,
    ) -> None:
        self._url = parse_url(url, password)
        self._prefix, self._replicas, self._always_waits = prefix, replicas, always_waits
        self._nodes = Nodes(
            self._url.login, self._url.tls_files, self._url.database, _TIMEOUT_SECONDS
        )
        self._primaries, self._history = Primaries(self._url), History()

    def check(self) -> None:
        """Raise unless every primary can be used, and warn if its settings could lose jobs."""
        more: list[Command] = [_REPLICATION] if self._url.kind or self._replicas else []
        more += [("WAIT", 0, 1)] if self._replicas else []
        more += [("ASKING",)] if self._url.kind == "cluster" else []
        with self._reaching(when_refused=InvalidArgument):
            self._primaries.refresh()
            primaries = self._primaries.all()
            for primary in primaries:
                redis_checks.try_commands(self._nodes, primary, self._scratch_key(primary), *more)
            self._run(self._key("catalog"), ("HGET", self._key("catalog"), ""), is_read=True)
            for primary in primaries:
                redis_checks.warn_of_losses(self._nodes, primary)

    def read(self, space: str, keys: Sequence[str]) -> list[bytes | None]:
        name = self._key(space)
        return list(self._call(name, ("HMGET", name, *keys), is_read=True)) if keys else []

    def keys(self, space: str, prefix: str) -> list[str]:
        name = self._key(space)
        keys = map(bytes.decode, self._call(name, ("HKEYS", name), is_read=True))
        return sorted(key for key in keys if key.startswith(prefix))

    def swap(self, space: str, expected: Values, changes: Values) -> bool:
        arguments: list[int | str | bytes] = [len(expected)]
        for key, value in (*expected.items(), *changes.items()):
            arguments += [key, int(value is not None), value or b""]
        name = self._key(space)
        return bool(self._call(name, ("EVAL", _SWAP, 1, name, *arguments), is_read=False))

    def drop(self, space: str) -> None:
        name = self._key(space)
        self._call(name, ("DEL", name), is_read=False)

    def sync(self) -> None:
        if not self._replicas:
            return
        positions = self._history.unconfirmed()
        with self._reaching():
            primaries = [self._replicated(primary) for primary in self._primaries.all()]
            if not self._history.confirm(positions, primaries):
                raise redis.RedisError(_FAILED_OVER)

    def close(self) -> None:
        self._primaries.close()
        self._nodes.close()

    def _call(self, key: str, command: Command, is_read: bool) -> Any:
        with self._reaching():
            reply, primary, state = self._run(key, command, is_read)
            if self._replicas:
                if not state:
                    raise NoPermissionError("INFO was refused")
                self._history.note(state)
                # Reads wait too, or steps could be served under a seal whose own wait failed.
                if self._always_waits and not holds(self._replicated(primary), *position(state)):
                    raise redis.RedisError(_FAILED_OVER)
            return reply

    def _run(self, key: str, command: Command, is_read: bool) -> tuple[Any, Endpoint, Replication]:
        """Return the reply, the primary that gave it, and that primary's state just after.

        A write is sent again only if it surely did not run. The second copy of a swap that
        succeeded would fail, and tell its caller that nothing was changed.
        """
        node, tries_left = self._primaries.of(key), _TRIES
        before: list[Command] = []
        while True:
            tries_left -= 1
            try:
                *_, reply, report = self._nodes.send(node, *before, command, _REPLICATION)
                state = info_fields(report)
                if accepted(reply) and not is_read and state.get("role") == "slave":
                    raise redis.RedisError(_FAILED_OVER)
                _require_primary(state)
            except (AskError, MovedError) as redirection:
                if self._url.kind != "cluster":
                    raise redis.RedisError("It is a Cluster. Write redis+cluster://.") from None
                if not tries_left:
                    raise
                node = (redirection.host or node[0], redirection.port)
                before = [] if isinstance(redirection, MovedError) else [("ASKING",)]
            except (redis.ConnectionError, ReadOnlyError) as error:
                if not tries_left or not (
                    is_read or isinstance(error, NotSentError | ReadOnlyError)
                ):
                    raise
                self._nodes.disconnect(node)  # its host name may lead elsewhere by now
                self._primaries.refresh()
                node, before = self._primaries.of(key), []
            else:
                return reply, node, state

    def _replicated(self, primary: Endpoint) -> Replication:
        """Wait until the replicas have all that a primary has, and return its state."""
        # WAIT covers what came before its own connection's last write, so make one.
        key = self._scratch_key(primary)
        *_, count, report = self._nodes.ask(
            primary,
            ("HSET", key, "sync", ""),
            ("HDEL", key, "sync"),
            ("WAIT", self._replicas, _REPLICA_WAIT_MILLISECONDS),
            _REPLICATION,
        )
        state = info_fields(report)
        _require_primary(state)
        if count < self._replicas:
            raise redis.RedisError(
                f"Only {count} replicas of {primary[0]}:{primary[1]} have the latest writes, and "
                f"--store-replicas is {self._replicas}. Bring the others back."
            )
        return state

    def _key(self, space: str) -> str:
        return f"{self._prefix}:{{{space}}}"

    def _scratch_key(self, primary: Endpoint) -> str:
        return self._key(self._primaries.tag_on(primary))

    @contextmanager
    def _reaching(self, when_refused: type[Exception] = Unavailable) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            raise when_refused(
                self._failure(
                    "The user name or password is wrong or missing. Check --store and "
                    "--store-password-file."
                )
            ) from None
        except NoPermissionError as error:
            raise when_refused(
                self._failure(
                    f"An ACL permission is missing: {error}. Allow the keys {self._prefix}:* and "
                    "the commands that docs/redis.md lists."
                )
            ) from None
        except redis.RedisError as error:
            raise Unavailable(self._failure(str(error))) from None

    def _failure(self, cause: str) -> str:
        # A Redis that does not know a command, even AUTH, quotes its arguments.
        cause = cause.partition(", with args beginning with")[0]
        return f"The store {self._url.shown} cannot be used: {cause}"


def _require_primary(state: Replication) -> None:
    if state.get("role") == "slave":
        raise ReadOnlyError("It is a replica, not the primary.")
