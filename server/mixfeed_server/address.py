"""An address to listen on."""

import errno
import ipaddress
import socket
from typing import NamedTuple

from mixfeed import checks
from mixfeed.errors import InvalidArgument


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, flag: str, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
            raise InvalidArgument(
                f"{flag} {checks.show(text)} is not HOST:PORT, such as 127.0.0.1:7447."
            )
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def check(self, is_guarded: bool) -> None:
        """gRPC says little when it cannot bind, and is content with one of a name's addresses."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise InvalidArgument(f"Cannot listen on {str(self)!r}: the host is unknown.") from None
        if not is_guarded and not all(
            ipaddress.ip_address(each[4][0]).is_loopback for each in found
        ):
            raise InvalidArgument(
                f"{self} is not a loopback address. Anyone who can reach it could read the data "
                "roots and change jobs. Give --tls-cert, --tls-key and --tokens-file, or add "
                "--insecure if the network is trusted."
            )
        for family, kind, _, _, socket_address in found:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(socket_address)
            except OSError as error:
                # "localhost" may have an IPv6 address on a machine without IPv6.
                if error.errno == errno.EADDRINUSE or len(found) == 1:
                    raise InvalidArgument(
                        f"Cannot listen on {self}: {error.strerror}. Choose another --listen."
                    ) from None
