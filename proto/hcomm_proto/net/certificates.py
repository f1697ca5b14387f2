"""Says what is wrong with a certificate, given the words of OpenSSL, of gRPC or of a TLS alert.

gRPC gives no code for it, so all three are read as text. Only the wording of an error depends on which fault is found.
"""

import re

# Ranks dial addresses that are not known when certificates are made, so every certificate carries this DNS name.
CERTIFIED_NAME = "hcomm"

_RESTART = "and start the process that has it again"
_FAULTS = {
    "expired": f"has expired ({{}}); renew it or its CA, {_RESTART}, or correct the hosts' clocks",
    "not yet valid": "is not valid yet ({}); correct the hosts' clocks, or wait",
    "hostname|peer name": f"is misnamed ({{}}); it must carry the DNS name {CERTIFIED_NAME!r}",
    "purpose|unsupported certificate": "is for another purpose ({}); it must serve for both clients and servers",
    "issuer|self.signed|signature|unknown ca|decrypt error|no reason given": (
        "is untrusted ({}); give both ends a `tls` from the same CA, with any intermediates in tls.crt"
    ),
}
_ANY_FAULT = (
    "is not valid ({}); both ends need `tls`, with certificates from the same CA that are in date by both hosts' "
    f"clocks, and carry the DNS name {CERTIFIED_NAME!r}"
)
_REFUSALS = re.compile("alert.(.*certificate|unknown.ca|decrypt.error)", re.IGNORECASE)
# For a port that has closed the connection with no alert, although the certificate passes this end's own checks.
NO_REASON = "no reason given, but it is in date by this host's clock"


def describe_fault(reason: str) -> str:
    """What is wrong and how to mend it, to follow "the certificate"."""
    words = reason.lower().replace("_", " ")
    return next((text for sign, text in _FAULTS.items() if re.search(sign, words)), _ANY_FAULT).format(reason)


def is_refusal(reason: str) -> bool:
    """Whether a connection failed with an alert by which the other end refused this one's certificate."""
    return bool(_REFUSALS.search(reason))


def explain(reason: str) -> str:
    """The message for a handshake that gRPC could not complete, for any reason."""
    if is_refusal(reason):
        return explain_being_refused(reason)
    if re.search("CERTIFICATE|Peer name|Hostname", reason):
        return explain_refusing(reason)
    return f"TLS failed ({reason}); both ends need `tls`"


def explain_refusing(reason: str) -> str:
    """The message for the end that has refused the other's certificate."""
    return f"its TLS certificate {describe_fault(reason)}"


def explain_being_refused(reason: str) -> str:
    """The message for the end whose certificate was refused."""
    return f"it does not accept this rank's TLS certificate, which {describe_fault(reason)}"
