"""Listens, serves, and drains when told to stop."""

import asyncio
import logging
import signal

import grpc
from google.protobuf.message import Message
from grpc_reflection.v1alpha import reflection

from mixfeed.errors import InvalidArgument
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_server.datasets.library import Library
from mixfeed_server.jobs.directory import Directory
from mixfeed_server.rpc.address import Address
from mixfeed_server.rpc.service import Service

_log = logging.getLogger(__name__)

_SERVICE = pb.DESCRIPTOR.services_by_name["Mixfeed"]
_DRAIN_SECONDS = 10
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.max_receive_message_length", 2**25),
    ("grpc.max_send_message_length", -1),
    # Clients ping to notice a hung server, and the server pings to free dead clients' streams.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
]


async def serve(address: Address, library: Library, jobs: Directory) -> None:
    """Serve until SIGTERM or SIGINT, then let the calls in progress finish."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    server = grpc.aio.server(options=_OPTIONS)
    service = Service(library, jobs)
    server.add_generic_rpc_handlers([_handlers(service)])
    reflection.enable_server_reflection([_SERVICE.full_name, reflection.SERVICE_NAME], server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise InvalidArgument(f"Cannot listen on {address}. Choose another --listen.") from None
    await server.start()
    _log.info("Listening on %s", Address(address.host, port))

    await stop.wait()
    _log.info("Draining")
    service.drain()
    await server.stop(_DRAIN_SECONDS)
    service.close()
    _log.info("Stopped")


def _handlers(service: Service) -> grpc.GenericRpcHandler:
    """Bind each RPC as the generated code would, but let a handler serialise its own response."""
    handlers = {}
    for method in _SERVICE.methods:
        takes = "stream" if method.client_streaming else "unary"
        gives = "stream" if method.server_streaming else "unary"
        handlers[method.name] = getattr(grpc, f"{takes}_{gives}_rpc_method_handler")(
            getattr(service, method.name),
            getattr(pb, method.input_type.name).FromString,
            _serialise,
        )
    return grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)


def _serialise(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
