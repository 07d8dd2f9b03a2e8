"""A Redis Cluster of real processes: three primaries, each with a replica."""

from contextlib import ExitStack

import redis

from tests.support.processes import free_port, wait_until
from tests.support.redis_server import DURABLE, RedisProcess

_SLOTS = [(0, 5460), (5461, 10922), (10923, 16383)]
_FLAGS = ["--cluster-enabled", "yes", "--cluster-node-timeout", "3000"]


def ask(node, *words):
    """Return the reply as Redis gave it."""
    connection = redis.Connection(host="127.0.0.1", port=node.port, protocol=2, socket_timeout=30)
    try:
        connection.send_command(*words)
        return connection.read_response()
    finally:
        connection.disconnect()


class Cluster:
    def __init__(self, folder, binary=None, flags=()):
        self._folder, self._binary = folder, binary
        self._flags = [*DURABLE, *_FLAGS, "--repl-diskless-sync-delay", "0", *flags]

    def __enter__(self):
        with ExitStack() as stack:
            self.nodes = []
            for number in range(6):
                bus = str(free_port())  # the default, 10000 above the port, may not exist
                flags = [*self._flags, "--cluster-port", bus]
                node = RedisProcess(self._folder / f"node-{number}", flags, self._binary)
                self.nodes.append(stack.enter_context(node))
                ask(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
                for earlier in self.nodes[:-1]:
                    ask(earlier, "CLUSTER", "MEET", "127.0.0.1", node.port, bus)
            self.primaries, self.replicas = self.nodes[:3], self.nodes[3:]
            for primary, slots in zip(self.primaries, _SLOTS, strict=True):
                ask(primary, "CLUSTER", "ADDSLOTSRANGE", *slots)
            wait_until(lambda: all(map(_is_whole, self.nodes)), 60)
            for primary, replica in zip(self.primaries, self.replicas, strict=True):
                ask(replica, "CLUSTER", "REPLICATE", ask(primary, "CLUSTER", "MYID"))
            wait_until(lambda: all(map(_follows, self.replicas)), 60)
            wait_until(lambda: all(map(_knows_the_replicas, self.nodes)), 60)
            self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{n.port}" for n in self.nodes[:2])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()


def _is_whole(node):
    return b"cluster_state:ok" in ask(node, "CLUSTER", "INFO")


def _follows(replica):
    return b"master_link_status:up" in ask(replica, "INFO", "replication")


def _knows_the_replicas(node):
    return ask(node, "CLUSTER", "NODES").count(b"slave") == 3
