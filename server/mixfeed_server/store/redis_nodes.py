"""Connections to Redis processes. Nothing here sends a command twice."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, MovedError
from redis.retry import Retry

from mixfeed_server.store.redis_url import Endpoint, Login

Command = Sequence[str | bytes | int]

_REDIRECTIONS: dict[str, Any] = {"ASK": AskError, "MOVED": MovedError}


class NotSentError(redis.ConnectionError):
    """No connection could be made, so the commands surely did not run."""


class Nodes:
    def __init__(
        self, login: Login, tls_files: dict[str, str] | None, database: int, timeout: float
    ) -> None:
        self._tls_files = tls_files
        self._idle: dict[Endpoint, deque[Any]] = {}
        self._settings: dict[str, Any] = {
            "username": login.username or None,
            "password": login.password or None,
            "db": database,
            "protocol": 2,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "retry": Retry(NoBackoff(), 0),
        }

    def send(self, node: Endpoint, *commands: Command) -> list[Any]:
        """Run commands on one connection, in one round trip. A refusal is among the replies."""
        idle = self._idle.setdefault(node, deque())
        connection = _still_open(idle) or self._connect(node)
        try:
            connection.send_packed_command(connection.pack_commands(commands))
            replies = [_reply(connection) for _ in commands]
        except BaseException:
            connection.disconnect()
            _disconnect(idle)  # a machine that restarted has forgotten them all, without a word
            raise
        idle.append(connection)
        return replies

    def ask(self, node: Endpoint, *commands: Command) -> list[Any]:
        """Like `send`, but raise the first refusal."""
        return [accepted(reply) for reply in self.send(node, *commands)]

    def disconnect(self, node: Endpoint) -> None:
        _disconnect(self._idle.get(node, deque()))

    def close(self) -> None:
        for node in list(self._idle):
            self.disconnect(node)

    def _connect(self, node: Endpoint) -> Any:
        host, port = node
        kind: Any = redis.Connection
        place: dict[str, object] = {"host": host, "port": port}
        if not port:
            kind, place = redis.UnixDomainSocketConnection, {"path": host}
        elif self._tls_files is not None:
            kind = redis.SSLConnection
            place |= {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **self._tls_files}
        connection = kind(**place, **self._settings)
        try:
            connection.connect()
        except redis.AuthenticationError:
            raise
        except redis.ConnectionError as error:
            raise NotSentError(str(error)) from None
        return connection


def accepted(reply: Any) -> Any:
    if isinstance(reply, redis.ResponseError):
        raise reply
    return reply


def info_fields(reply: Any) -> dict[str, str]:
    """Read the reply to INFO. It has no fields if INFO was refused."""
    lines = reply.decode(errors="replace").splitlines() if isinstance(reply, bytes) else []
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _still_open(idle: deque[Any]) -> Any:
    with suppress(IndexError):
        while True:
            connection = idle.pop()
            with suppress(redis.RedisError, OSError):
                if not connection.can_read():  # all there could be to read is the end
                    return connection
            connection.disconnect()
    return None


def _reply(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as refusal:
        # Older releases of redis-py know redirections only in their Cluster client.
        code, _, target = str(refusal).partition(" ")
        return _REDIRECTIONS[code](target) if code in _REDIRECTIONS else refusal


def _disconnect(idle: deque[Any]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().disconnect()
