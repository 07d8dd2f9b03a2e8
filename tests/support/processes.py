"""Real server processes on loopback, for tests and benchmarks."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import mixfeed

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def clean_environment(**variables):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("MIXFEED_")}
    return inherited | variables


class Server:
    """A mixfeed-server that can be killed, and started again on the same port and state."""

    def __init__(self, folder, data_root, store=None, flags=(), variables=None, most_files=None):
        self.state_dir, self.log_path = folder / "state", folder / "server.log"
        folder.mkdir(exist_ok=True)
        self.environment = clean_environment(**variables or {})
        limited = ["sh", "-c", f'ulimit -n {most_files}; exec "$@"', "sh"]
        self._launcher = limited if most_files else []
        self.address, self.process = "127.0.0.1:0", None
        self.flags = ["--data-root", data_root, "--state-dir", self.state_dir, *flags]
        self.flags += ["--store", store] if store else []

    def start(self):
        with self.log_path.open("w") as log:
            command = [BIN / "mixfeed-server", "--listen", self.address, *self.flags]
            self.process = subprocess.Popen(
                [*self._launcher, *command], stderr=log, env=self.environment
            )
        self.address = wait_until(self._listening_address)
        return self

    def kill(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        status = self.process.wait(30)
        assert "Traceback" not in self.log(), self.log()
        return status

    def restart(self):
        self.kill()
        self.start()

    def log(self):
        return self.log_path.read_text()

    def client(self, timeout=30, **options):
        return mixfeed.Client(self.address, timeout=timeout, **options)

    def fetch(self, path="/metrics"):
        """Needs the flag --metrics-listen."""
        base = re.search(r"Metrics on (\S+)/metrics", self.log())[1]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(base + path) as page:
            return page.read().decode()

    def metric(self, name):
        found = re.search(rf"^mixfeed_{name} (\S+)", self.fetch(), re.MULTILINE)
        return float(found[1]) if found else 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()

    def _listening_address(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r'Listening on ([^\s"]+)[\n"]', self.log())
        return found and found[1]
