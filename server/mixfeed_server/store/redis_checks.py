"""What is checked on each primary at start-up."""

import logging

import redis

from mixfeed_server.store.redis_nodes import Command, Nodes, info_fields
from mixfeed_server.store.redis_url import Endpoint

_log = logging.getLogger(__name__)


def try_commands(nodes: Nodes, primary: Endpoint, scratch_key: str, *more: Command) -> None:
    """Raise if the user may not run a command that the store needs."""
    replies = nodes.send(
        primary,
        ("EVAL", "return 1", 1, scratch_key),
        ("HSET", scratch_key, "trial", ""),
        *[(name, scratch_key, "trial") for name in ("HGET", "HMGET", "HDEL")],
        *[(name, scratch_key) for name in ("HKEYS", "DEL")],
        *more,
    )
    for reply in replies:
        # A Redis that is full, or short of replicas, can still be read.
        if isinstance(reply, redis.exceptions.NoPermissionError):
            raise reply


def warn_of_losses(nodes: Nodes, primary: Endpoint) -> None:
    report, setting = nodes.send(primary, ("INFO",), ("CONFIG", "GET", "appendfsync"))
    info, name = info_fields(report), f"{primary[0]}:{primary[1]}".removesuffix(":0")
    if not info:
        _log.warning("Redis %s refuses INFO, so whether it could lose jobs is not known.", name)
    if info.get("aof_enabled") == "0":
        _log.warning(
            "Redis %s has no append-only file: a crash loses jobs. Set appendonly yes.", name
        )
    elif isinstance(setting, list) and setting[1:] not in ([], [b"always"]):
        _log.warning(
            "Redis %s has appendfsync %s: a crash can lose the last seconds of edits and seals. "
            "Set appendfsync always.",
            *(name, setting[1].decode()),
        )
    if info.get("maxmemory_policy", "noeviction") != "noeviction":
        _log.warning("Redis %s may evict jobs. Set maxmemory-policy noeviction.", name)
