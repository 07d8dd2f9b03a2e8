"""The server's certificate, which is read again when its files change."""

import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from mixfeed.errors import InvalidArgument

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None

    def credentials(self) -> grpc.ServerCredentials:
        seen = self._read()
        self._check()

        def renewed() -> Any:  # a configuration, or None to keep the last
            nonlocal seen
            try:
                if (now := self._read()) == seen:
                    return None
                seen = now
                self._check()
            except InvalidArgument as error:
                _log.error("The earlier certificate stays in use. %s", error)
                return None
            return _configuration(*seen)

        return grpc.dynamic_ssl_server_credentials(
            _configuration(*seen), renewed, bool(self.client_ca)
        )

    def _read(self) -> tuple[bytes, bytes, bytes | None]:
        try:
            authority = self.client_ca.read_bytes() if self.client_ca else None
            return self.key.read_bytes(), self.cert.read_bytes(), authority
        except OSError as error:
            raise InvalidArgument(f"{error.filename!r} cannot be read: {error.strerror}.") from None

    def _check(self) -> None:
        """gRPC would only say that it cannot bind."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.cert, self.key, password="")
        except OSError:
            raise InvalidArgument(
                f"--tls-cert {str(self.cert)!r} and --tls-key {str(self.key)!r} are not a "
                "certificate and its unencrypted key, in PEM."
            ) from None
        try:
            if self.client_ca:
                context.load_verify_locations(self.client_ca)
        except OSError:
            raise InvalidArgument(
                f"--tls-client-ca {str(self.client_ca)!r} holds no PEM certificate."
            ) from None


def _configuration(
    key: bytes, cert: bytes, client_ca: bytes | None
) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([(key, cert)], client_ca)
