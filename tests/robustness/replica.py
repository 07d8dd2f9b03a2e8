"""A server under test, behind a relay."""

import shutil
import signal
import threading

from tests.robustness.relay import Relay
from tests.support.processes import Server

_DURABLE = ["--store-replicas", "1", "--store-wait", "all"]
_EXIT_SECONDS = 60


class Replica:
    """The relay keeps one address, so that a restart need not win back a port."""

    def __init__(self, folder, data_root, store_url):
        self.name, self.relay = folder.name, Relay()
        self.server = Server(folder, data_root, store_url, _DURABLE)
        self.in_fault = threading.Lock()

    def start(self):
        self.server.address = "127.0.0.1:0"
        self.relay.target_port = int(self.server.start().address.rpartition(":")[2])

    def send(self, how):
        if (status := self.server.process.poll()) is not None:
            raise RuntimeError(f"{self.name} exited by itself with {status}: {self.server.log()}")
        self.server.process.send_signal(how)

    def await_exit(self):
        status = self.server.process.wait(_EXIT_SECONDS)
        self.relay.target_port = None
        if status not in (0, -signal.SIGKILL) or "Traceback" in self.server.log():
            raise RuntimeError(f"{self.name} ended with {status}: {self.server.log()}")

    def kill(self):
        self.send(signal.SIGKILL)
        self.await_exit()

    def wipe_cache(self):
        shutil.rmtree(self.server.state_dir / "cache", ignore_errors=True)

    def close(self):
        self.relay.close()
        if process := self.server.process:
            process.kill()
            process.wait()
