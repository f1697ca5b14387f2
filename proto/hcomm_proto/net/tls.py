"""Mutual TLS, from a directory laid out as a Kubernetes TLS secret is."""

import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

# Ranks dial addresses that are not known when certificates are made, so every certificate carries this DNS name.
CERTIFIED_NAME = "hcomm"
CA_FILE, CERTIFICATE_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"


@dataclass(frozen=True)
class Tls:
    """The certificates and the key from a `tls` directory, as PEM."""

    directory: Path
    ca: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Reads and checks the directory's files. Raises ValueError if they are missing, or peers would refuse them."""
        ca, certificate, key = (_read_pem(directory / name) for name in (CA_FILE, CERTIFICATE_FILE, KEY_FILE))
        _check_against_itself(directory)  # gRPC would only say that it cannot bind or connect.
        return cls(directory, ca.encode(), certificate.encode(), key.encode())

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.ca, require_client_auth=True)


def ssl_context(directory: Path, *, server_side: bool) -> ssl.SSLContext:
    """A context for mutual TLS from the directory's files. Raises ValueError if they cannot be loaded."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(directory / CA_FILE)
    except OSError:
        raise ValueError(f"has no certificate in {CA_FILE}; put the CA's there, as PEM in ASCII or UTF-8") from None
    try:
        context.load_cert_chain(directory / CERTIFICATE_FILE, directory / KEY_FILE, password="")
    except OSError:
        raise ValueError(
            f"must hold a certificate in {CERTIFICATE_FILE}, and its own key, with no passphrase, in {KEY_FILE}, "
            "both as PEM in ASCII or UTF-8"
        ) from None
    return context


def _check_against_itself(directory: Path) -> None:
    """Runs a handshake in memory with these files at both ends. If that fails, it would fail with every peer."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = ssl_context(directory, server_side=False).wrap_bio(back, there, server_hostname=CERTIFIED_NAME)
    server = ssl_context(directory, server_side=True).wrap_bio(there, back, server_side=True)
    try:
        for end in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        raise ValueError(
            f"has a {CERTIFICATE_FILE} that peers would refuse ({getattr(error, 'verify_message', error.reason)}); it "
            f"must come from the CA in {CA_FILE}, be in date, carry the DNS name {CERTIFIED_NAME!r}, and serve for "
            "both clients and servers"
        ) from None


def _read_pem(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        files = f"{CA_FILE}, {CERTIFICATE_FILE} and {KEY_FILE}"
        raise ValueError(f"must be a directory with {files}, but {path.name} gave: {error.strerror}") from None
