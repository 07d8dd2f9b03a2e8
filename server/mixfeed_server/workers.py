"""Several servers behind one port, to use several cores. To each other they are just replicas.

The kernel deals out connections. Each worker leaves its metrics in a file every second, which also
shows that it is alive, and ends when the pipe from its supervisor closes.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from mixfeed.errors import MixfeedError
from mixfeed_server.address import Address
from mixfeed_server.monitoring.http import Monitored, serving_http
from mixfeed_server.options import WORKER_VARIABLE, ServerOptions

_log = logging.getLogger(__name__)

_METRICS_VARIABLE = "_MIXFEED_METRICS_FILE"
_REPORT_SECONDS, _RESTART_SECONDS, _STOP_SECONDS, _SILENT_SECONDS = 1, 1, 15, 30


def follow_supervisor(registry: CollectorRegistry, is_live: Callable[[], bool]) -> None:
    """Call this in a worker, once it is listening."""

    def stop_when_orphaned() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    def report() -> None:
        while True:
            with suppress(OSError):
                if is_live():
                    write_to_textfile(os.environ[_METRICS_VARIABLE], registry)
            time.sleep(_REPORT_SECONDS)

    for target in (stop_when_orphaned, report):
        threading.Thread(target=target, name=target.__name__, daemon=True).start()


class _Reports(Collector):
    def __init__(self, folder: Path, count: int) -> None:
        self.paths = [folder / str(number) for number in range(count)]
        self._silences: dict[int, tuple[int, int]] = {}

    def count_silence(self, number: int) -> int:
        """Return how many calls in a row have found this worker's report as it was."""
        try:
            written = self.paths[number].stat().st_mtime_ns
        except FileNotFoundError:  # it is starting
            return 0
        before, count = self._silences.get(number, (0, 0))
        self._silences[number] = written, count + 1 if written == before else 0
        return self._silences[number][1]

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for path in self.paths:
            with suppress(FileNotFoundError):
                for family in text_string_to_metric_families(path.read_text("utf-8")):
                    whole = merged.setdefault(
                        family.name, Metric(family.name, family.documentation, family.type)
                    )
                    for sample in family.samples:
                        whole.add_sample(
                            sample.name, sample.labels | {"worker": path.name}, sample.value
                        )
        return iter(merged.values())


def supervise(options: ServerOptions, arguments: Sequence[str]) -> None:
    stop = threading.Event()
    for kind in (signal.SIGTERM, signal.SIGINT):
        signal.signal(kind, lambda *_: stop.set())
    with ExitStack() as stack:
        address = _reserve(options.listen, stack)
        reports = _Reports(
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mixfeed-"))),
            options.workers,
        )

        def start(number: int) -> subprocess.Popen[bytes]:
            command = [
                sys.executable,
                "-P",
                "-m",
                "mixfeed_server.main",
                *arguments,
                "--listen",
                str(address),
            ]
            variables = {
                WORKER_VARIABLE: str(number),
                _METRICS_VARIABLE: str(reports.paths[number]),
            }
            return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | variables)

        def is_ready() -> bool:
            return not stop.is_set() and any(path.exists() for path in reports.paths)

        if options.metrics_listen:
            stack.enter_context(
                serving_http(options.metrics_listen, Monitored(reports, lambda: True, is_ready))
            )
        workers: list[subprocess.Popen[bytes]] = []
        stack.callback(_stop_all, workers)
        # The first goes alone, so that a mistake in the flags is told once.
        for numbers in (range(1), range(1, options.workers)):
            workers += map(start, numbers)
            while not (all(reports.paths[n].exists() for n in numbers) or stop.wait(0.05)):
                if any(worker.poll() is not None for worker in workers):
                    raise MixfeedError("A worker could not start.")
        _log.info("Listening on %s", address)
        while not stop.wait(_RESTART_SECONDS):
            for number, worker in enumerate(workers):
                if reports.count_silence(number) * _RESTART_SECONDS > _SILENT_SECONDS:
                    worker.kill()
                if (status := worker.poll()) is not None:
                    _log.error(
                        "Worker %d ended with status %d, and is started again.", number, status
                    )
                    worker.communicate()
                    reports.paths[number].unlink(missing_ok=True)
                    workers[number] = start(number)


def _reserve(address: Address, stack: ExitStack) -> Address:
    """Port 0 must become one port for all."""
    if address.port:
        return address
    family, kind, _, _, socket_address = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    holder = stack.enter_context(socket.socket(family, kind))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(socket_address)
    return Address(address.host, holder.getsockname()[1])


def _stop_all(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(max(deadline - time.monotonic(), 0))
        worker.kill()
        worker.communicate()
