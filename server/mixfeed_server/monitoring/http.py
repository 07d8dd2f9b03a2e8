"""/metrics, /livez and /readyz in plain HTTP, since Kubernetes cannot probe gRPC over TLS."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from mixfeed.errors import InvalidArgument
from mixfeed_server.address import Address

_log = logging.getLogger(__name__)


class Monitored(NamedTuple):
    metrics: Collector
    is_live: Callable[[], bool]
    is_ready: Callable[[], bool]


@contextmanager
def serving_http(address: Address, monitored: Monitored) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            status, body = _answer(self.path.partition("?")[0], monitored)
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments: object) -> None:
            """Probes would drown the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

        def handle_error(self, request: object, client_address: object) -> None:
            _log.debug("A scrape or a probe failed.", exc_info=True)

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise InvalidArgument(
            f"Cannot listen on {address}: {error.strerror}. Choose another --metrics-listen."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="http", daemon=True).start()
        _log.info("Metrics on http://%s/metrics", Address(address.host, server.server_port))
        try:
            yield
        finally:
            server.shutdown()


def _answer(path: str, monitored: Monitored) -> tuple[HTTPStatus, bytes]:
    if path == "/metrics":
        return HTTPStatus.OK, generate_latest(monitored.metrics)
    if probe := {"/livez": monitored.is_live, "/readyz": monitored.is_ready}.get(path):
        return (HTTPStatus.OK, b"ok\n") if probe() else (HTTPStatus.SERVICE_UNAVAILABLE, b"no\n")
    return HTTPStatus.NOT_FOUND, b"Try /metrics, /livez or /readyz.\n"
