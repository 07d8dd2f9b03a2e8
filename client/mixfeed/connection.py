"""The channel to the server, and calls that outlast its restarts."""

import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc

from mixfeed import checks
from mixfeed.errors import (
    REASON_METADATA_KEY,
    InvalidArgument,
    MixfeedError,
    Unavailable,
    error_for,
)
from mixfeed.memory import reuse_large_buffers
from mixfeed.patience import Patience, pause_after
from mixfeed_proto.v1 import mixfeed_pb2 as pb
from mixfeed_proto.v1.mixfeed_pb2_grpc import MixfeedStub

DEFAULT_ADDRESS = "127.0.0.1:7447"

_FIRST_ATTEMPT_SECONDS = 30
# These can compute for a while, which is no outage. Pings still notice a server that is frozen.
_SLOW_METHODS = {
    "CreateJob",
    "EditJob",
    "WithdrawEdit",
    "PlanJob",
    "ImportJob",
    "TraceBatch",
    "FindSample",
}
_SLOW_ATTEMPT_SECONDS = 300
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # http_proxy is meant for the internet, not the cluster
    ("grpc.use_local_subchannel_pool", 1),  # or a new client inherits another's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the connect timeout
    # Pings notice a server that is frozen, or whose machine has vanished.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# What gRPC itself reports when a server dies, at one moment of a call or another.
_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
}

_Response = TypeVar("_Response")

_open_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class Connection:
    def __init__(self, address: str, timeout: float) -> None:
        if not (checks.text("address", address) and address.isprintable()) or address.startswith(
            ("http://", "https://")
        ):
            raise InvalidArgument(
                f"address={address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS}."
            )
        self.address, self.timeout = address, checks.seconds("timeout", timeout)
        self._pid, self._is_closed = os.getpid(), False
        for other in list(_open_connections):
            other.check()
        reuse_large_buffers()
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self.stub = _stub(self._channel)
        _open_connections.add(self)

    @property
    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    def check(self) -> None:
        if self.is_inherited:
            raise MixfeedError(
                "This process was forked while a mixfeed Client was open, and gRPC cannot be used "
                "after a fork. Read batches in the parent (for a DataLoader, num_workers=0), or "
                "start workers with the 'spawn' method."
            )
        if self._is_closed:
            raise MixfeedError("The client is closed.")

    def patience(self) -> Patience:
        return Patience(self.address, self.timeout)

    def call(self, method: str, request: object) -> Any:
        """Make a call with one response, again and again until the server answers it."""
        return self.persist(lambda seconds: self.attempt(method, request, seconds))

    def attempt(self, method: str, request: object, seconds: float) -> Any:
        self.check()
        if method in _SLOW_METHODS:
            seconds = max(seconds, _SLOW_ATTEMPT_SECONDS)
        try:
            return getattr(self.stub, method)(request, timeout=seconds)
        except grpc.RpcError as error:
            raise translated(error) from None

    def stream(self, method: str, request: object) -> Iterator[Any]:
        """Yield the responses of a call that may take any time, as long as they keep coming."""
        self.check()
        call = getattr(self.stub, method)(request)
        finished, silence = threading.Event(), self.patience()

        def cancel_when_silent() -> None:
            while not finished.wait(max(silence.seconds_left, 0.5)):
                if silence.seconds_left <= 0:
                    call.cancel()

        threading.Thread(target=cancel_when_silent, name="mixfeed-watchdog", daemon=True).start()
        try:
            for response in call:
                silence.renew()
                yield response
        except grpc.RpcError as error:
            raise (Unavailable("no answer") if call.cancelled() else translated(error)) from None
        finally:
            finished.set()
            call.cancel()

    def persist(
        self, attempt: Callable[[float], _Response], patience: Patience | None = None
    ) -> _Response:
        """Repeat an attempt, which is told how long it may take, while it raises Unavailable."""
        patience, allowance = patience or self.patience(), _FIRST_ATTEMPT_SECONDS
        for failures in itertools.count():
            started = time.monotonic()
            try:
                response = attempt(max(min(allowance, patience.seconds_left), 0.25))
            except Unavailable as error:
                problem = str(error)
            else:
                patience.renew()
                return response
            if time.monotonic() - started >= allowance * 0.9:
                allowance *= 2  # the call may just be a slow one
            patience.endure(problem)
            time.sleep(pause_after(failures))
        raise AssertionError

    def close(self) -> None:
        if not (self._is_closed or self.is_inherited):
            self._is_closed = True
            _open_connections.discard(self)
            self._channel.close()


def _stub(channel: Any) -> Any:
    stub: Any = MixfeedStub(channel)
    # Batches are parsed by `Batch`, which copies less than the generated code.
    stub.GetBatch = channel.unary_unary(
        "/mixfeed.v1.Mixfeed/GetBatch", pb.GetBatchRequest.SerializeToString, memoryview
    )
    stub.StreamBatches = channel.stream_stream(
        "/mixfeed.v1.Mixfeed/StreamBatches", pb.StreamBatchesRequest.SerializeToString
    )
    return stub


def translated(error: Any) -> MixfeedError:
    """Return the mixfeed error for a gRPC one."""
    details, code = error.details() or "", error.code()
    if reason := dict(error.trailing_metadata() or ()).get(REASON_METADATA_KEY):
        return error_for(reason)(details)
    if code in _TRANSIENT:
        return Unavailable(details.rpartition("last error: ")[2].removeprefix("UNKNOWN: "))
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return MixfeedError("The server is not mixfeed, or is too old for this call.")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return InvalidArgument(f"The request is too large: {details}")
    return MixfeedError(f"{code.name}: {details}")
