"""Mutual TLS, from a directory laid out as a Kubernetes TLS secret is."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

# Ranks dial addresses that are not known when certificates are made, so every certificate carries this DNS name.
CERTIFIED_NAME = "hcomm"
CA_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"


@dataclass(frozen=True)
class Tls:
    directory: Path
    ca: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Raises ValueError."""
        ca, certificate, key = (_read_pem(directory / name) for name in (CA_FILE, CERTIFICATE_FILE, KEY_FILE))
        # gRPC would only say that it cannot bind or connect.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_verify_locations(cadata=ca)
        except (ssl.SSLError, TypeError, ValueError):
            raise ValueError(f"has no certificate in {CA_FILE}; put the CA's there, as PEM") from None
        try:
            context.load_cert_chain(directory / CERTIFICATE_FILE, directory / KEY_FILE, password="")
        except ssl.SSLError:
            raise ValueError(
                f"must hold a PEM certificate in {CERTIFICATE_FILE}, and its own key, with no passphrase, in {KEY_FILE}"
            ) from None
        return cls(directory, ca.encode(), certificate.encode(), key.encode())

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.ca, require_client_auth=True)


def _read_pem(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        files = f"{CA_FILE}, {CERTIFICATE_FILE} and {KEY_FILE}"
        raise ValueError(f"must be a directory with {files}, but {path.name} gave: {error.strerror}") from None
