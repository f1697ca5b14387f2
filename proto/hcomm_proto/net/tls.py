"""Mutual TLS, from a directory laid out as a Kubernetes TLS secret is."""

import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from hcomm_proto.ipc.regions import new_memfd
from hcomm_proto.net.certificates import CERTIFIED_NAME, describe_fault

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
        tls = cls(directory, ca.encode(), certificate.encode(), key.encode())
        if fault := tls.own_fault():  # gRPC would only say that it cannot bind or connect.
            raise ValueError(f"has a {CERTIFICATE_FILE} that peers would refuse: it {describe_fault(fault)}")
        return tls

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)

    def server_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.ca, require_client_auth=True)

    @contextmanager
    def as_files(self) -> Iterator[list[str]]:
        """The paths of the CAs, the certificate and the key, as files in memory. Those on disk may have changed."""
        with ExitStack() as opened:
            paths = []
            for pem in (self.ca, self.certificate, self.key):
                file = opened.enter_context(open(new_memfd("hcomm-tls"), "wb"))
                file.write(pem)
                file.flush()
                paths.append(f"/proc/self/fd/{file.fileno()}")
            yield paths

    def ssl_context(self, *, server_side: bool) -> ssl.SSLContext:
        """A context for mutual TLS. Raises ValueError if the files are damaged."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        with self.as_files() as (ca, certificate, key):
            try:
                context.load_verify_locations(ca)
            except ssl.SSLError:
                complaint = f"has no certificate in {CA_FILE}; put the CA's there, as PEM in ASCII or UTF-8"
                raise ValueError(complaint) from None
            try:
                context.load_cert_chain(certificate, key, password="")
            except ssl.SSLError:
                raise ValueError(
                    f"must hold a certificate in {CERTIFICATE_FILE}, and its own key, with no passphrase, in "
                    f"{KEY_FILE}, both as PEM in ASCII or UTF-8"
                ) from None
        return context

    def own_fault(self) -> str:
        """Why a peer with the same CAs and clock would now refuse this certificate, in OpenSSL's words, or "".

        It runs a handshake in memory, with these files at both ends.
        """
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = self.ssl_context(server_side=False).wrap_bio(back, there, server_hostname=CERTIFIED_NAME)
        server = self.ssl_context(server_side=True).wrap_bio(there, back, server_side=True)
        try:
            for end in (client, server) * 3:
                with suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            return str(getattr(error, "verify_message", error.reason))
        return ""


def _read_pem(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        files = f"{CA_FILE}, {CERTIFICATE_FILE} and {KEY_FILE}"
        raise ValueError(f"must be a directory with {files}, but {path.name} gave: {error.strerror}") from None
